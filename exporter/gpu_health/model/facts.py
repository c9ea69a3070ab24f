"""The facts that are known about the node, as immutable values that every layer may import.

Times are on the monotonic clock, which all processes of a boot share, unless the name says `unix`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NewType, get_args

from gpu_health.model.qualification import Qualification, QualifyRun
from gpu_health.model.reading_keys import ReadingKey

MIB = 2**20
STARTUP_FACTOR = 4  # the first NVML calls set the GPUs up, so they may take this many times poll.timeout
MAX_GPUS = 256
# A "target" is a device that a process can use: a MIG instance, named by its UUID, or a whole GPU, named by this value.
WHOLE_GPU = ""
NODE = ""  # used in place of a GPU's address, for what belongs to the whole node

ComputeMode = Literal["default", "exclusive_process", "prohibited"]
Severity = Literal["critical", "warning", "application", "info"]
Phase = Literal["init", "context", "memory", "kernel", "verify"]
Skip = Literal["exclusive", "in_use", "settling", "unavailable", "paused", "killed"]
DriverEvent = Literal[
    "sxid", "fallen_off_bus", "init_failed", "api_mismatch", "soft_lockup", "hung_task", "reset_required"
]
InterconnectEvent = Literal["nccl_segfault", "peermem_invalid_context", "nic_power", "nic_overheat"]
KernelEvent = Literal[DriverEvent, InterconnectEvent]  # the kernel events that the metrics count
# Kernel lines that are not counted, but are remembered because they say something about a GPU.
NoteName = Literal["lost", "pcie_unrecovered", "reboot_required"]
CauseName = NewType("CauseName", str)  # the name of a row in `kernel_causes`; also remembered and not counted
# Why a failed probe raises no condition of its own. "condition" means that another condition explains the failure.
# "node_cuinit" means that cuInit fails on the whole node.
Excuse = Literal["condition", "node_cuinit"]
# What the caller of `probe` promises: nothing, that a job is about to start, or that it has reserved the GPU.
Claim = Literal["none", "before_job", "reserved"]

COMPUTE_MODES: tuple[ComputeMode, ...] = get_args(ComputeMode)
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
PHASES: tuple[Phase, ...] = get_args(Phase)
SKIPS: tuple[Skip, ...] = get_args(Skip)
DRIVER_EVENTS: tuple[KernelEvent, ...] = get_args(DriverEvent)
INTERCONNECT_EVENTS: tuple[KernelEvent, ...] = get_args(InterconnectEvent)

GPU_IS_LOST, RESET_REQUIRED = 15, 16  # NVML's error codes

# CUDA uses the same numbers. 1 is the obsolete exclusive-thread mode, which also keeps other processes out.
NVML_COMPUTE_MODES: dict[int, ComputeMode] = {
    0: "default",
    1: "exclusive_process",
    2: "prohibited",
    3: "exclusive_process",
}


# What the sources see


@dataclass(frozen=True)
class Identity:
    """The names and numbers that identify a GPU. Unknown values are empty."""

    address: str = ""  # 0000:1a:00.0
    index: int | None = None
    uuid: str = ""
    name: str = ""
    serial: str = ""
    vbios: str = ""
    minor: int | None = None
    part_number: str = ""

    def __str__(self) -> str:
        return f"GPU {self.number_or_address}"

    @property
    def number_or_address(self) -> str:
        return self.address if self.index is None else str(self.index)


@dataclass(frozen=True)
class Memory:
    total: int
    used: int
    free: int
    reserved: int | None = None  # None if the driver counts its reserved memory as used


@dataclass(frozen=True)
class Owner:
    """The job, pod, user or process that something belongs to. Unknown values are empty."""

    slurm_job: str = ""
    pod_uid: str = ""
    pod_namespace: str = ""
    pod_name: str = ""
    user: str = ""
    process: str = ""
    container: str = ""  # known only for a pod's allocation


@dataclass(frozen=True)
class Process:
    pid: int
    memory: int | None = None
    owner: Owner = Owner()
    mps_server: bool = False
    is_identified: bool = True  # false if the driver's pid may mean another process here, or no process

    @property
    def known_pid(self) -> int | None:
        """Returns the pid, or None if it may mean another process and so must not be shown."""
        return self.pid if self.is_identified else None


@dataclass(frozen=True)
class Usage:
    """Who uses a GPU or a MIG instance. The exporter's own probes and `qualify` are left out."""

    mode: ComputeMode | None = None
    memory: Memory | None = None
    processes: tuple[Process, ...] | None = None  # compute processes; None if the driver won't list them
    # Bytes in use that no listed process explains. This is 0 within the normal noise, and None if it can't be
    # calculated.
    unexplained: int | None = None
    unexplained_since: float | None = None
    changed_at: float | None = None  # when a process last left or a mode last changed
    sibling_in_use: bool = False  # another compute instance that shares this instance's memory is in use
    drives_desktop: bool = False
    other_probe: bool = False  # only probes of other commands, of any user, have a context on the device

    @property
    def is_open(self) -> bool:
        return bool(self.processes or self.unexplained)

    @property
    def in_use(self) -> bool:
        return self.is_open or self.sibling_in_use


@dataclass(frozen=True)
class MigInstance:
    uuid: str
    profile: str = ""
    gpu_instance: int | None = None
    compute_instance: int | None = None
    usage: Usage = Usage()
    telemetry: Mapping[ReadingKey, float] = field(default_factory=dict)
    first_slice: int | None = None  # the first slice of the GPU's memory that the instance uses


@dataclass(frozen=True)
class Trend:
    """Readings that are followed over several polls, because one poll can mislead. Counts are of polls in a row."""

    counted_at: float | None = None
    lanes: float | None = None  # PCIe lanes when the link was last awake
    hw_slowdown: int = 0
    sw_thermal: int = 0
    low_clock: int = 0  # polls with a low clock under load, and no clock event to explain it
    loaded: int = 0  # polls under load, with the PCIe link at `generation`
    generation: float = 0


@dataclass(frozen=True)
class Poll:
    """NVML's answers about one GPU."""

    at: float
    usage: Usage = Usage()
    mig: bool | None = None  # None if the GPU has no MIG
    mig_pending: bool | None = None
    instances: tuple[MigInstance, ...] = ()
    telemetry: Mapping[ReadingKey, float] = field(default_factory=dict)  # by `Reading.key`, in base units
    took: float = 0
    erring: frozenset[ReadingKey] = frozenset()  # the readings whose calls gave an error
    trend: Trend = Trend()

    def targets(self) -> dict[str, Usage]:
        """Returns the usage of each MIG instance by its UUID, or without MIG the usage of the whole GPU."""
        return {mig.uuid: mig.usage for mig in self.instances} if self.mig else {WHOLE_GPU: self.usage}


@dataclass(frozen=True)
class Trouble:
    """Why NVML has no answer."""

    kind: Literal["error", "hung", "crash", "unlisted", "bug"]  # "bug" means a bug in the exporter
    call: str = ""
    code: int = 0  # NVML's error code, for an error
    since: float = 0
    starting: bool = False  # the call is a first call, which may take longer
    detail: str = ""
    # For a hang: the workers that can't be killed, if they are the reason that no new worker is started.
    pids: tuple[int, ...] = ()
    # For a hang: true if an earlier worker found the hang, and the current worker has not confirmed or ended it yet.
    is_remembered: bool = False


@dataclass(frozen=True)
class PciDevice:
    address: str
    driver: str = ""
    model: str = ""  # the PCI device id
    is_vga: bool = False  # a card with display outputs, by its PCI class
    slot_lanes: int | None = None  # the lanes that the upstream port offers
    slot_generation: int | None = None


@dataclass(frozen=True)
class Pod:
    """The exporter's own pod."""

    name: str
    namespace: str = ""
    node: str = ""
    privileged: bool = False  # nvidia-smi in the pod may change a GPU
    has_driver_pod: bool = False  # the node's driver is known to run in the GPU Operator's pod
    asks_for_every_gpu: bool = False  # the runtime gave the pod every GPU that the node's NVML listed
    # The kernel module's version when the pod got its libraries. Only the daemon knows this.
    first_driver: str | None = None


@dataclass(frozen=True)
class Machine:
    """What kind of machine this is, so that advice can suit it. With nothing set, it is bare metal."""

    guest: bool = False  # a virtual machine, other than WSL2's
    vgpu: bool = False  # a guest that has a share of a GPU
    wsl: bool = False
    confidential: bool = False  # confidential computing
    container: bool = False  # this process runs in a container
    own_image: bool = False  # the container runs the exporter's image, so the host has no exporter command
    pod: Pod | None = None  # set if Kubernetes runs the container
    # The command that fixes tell root to use for the exporter. It is empty inside a job on a node without a
    # daemon: there is nothing to pause, and root must not run a user's copy of the program.
    own_command: str = "gpu-health-exporter"
    masks_mig: bool = False  # the container is not shown which MIG instances the kernel module has
    rack_scale: bool = False  # the NVLink switches are in other trays, as on a GB200 NVL72
    unified_memory: bool = False  # the operating system manages the GPU's memory


@dataclass(frozen=True)
class KernelRecord:
    """A line of the kernel log that concerns the GPUs."""

    kind: KernelEvent | NoteName | CauseName | Literal["xid", "driver_loaded", "bars_assigned"]
    at: float = 0
    address: str = ""
    code: int = 0  # the Xid or SXid
    fatal: bool = False
    recovery_action: int | None = None  # the new value in Xid 154
    pid: int | None = None
    detail: str = ""


class KernelLine(NamedTuple):
    """The raw line behind a record. The text may name a process, so only the history stores it."""

    text: str
    sequence: int
    is_live: bool  # the line was written just now, and not before the exporter began to read
    times: int = 1  # how many lines this one stands for; in a flood, similar lines in a row are joined


@dataclass(frozen=True)
class ProbeFailure:
    phase: Phase
    error: str  # a CUDA error's name, "timeout", "crash" or "wrong_result"
    code: int = 0
    detail: str = ""
    library: str = ""  # the path of the libcuda that the probe loaded
    missing_file: str = ""  # a device file that CUDA needs, and can't create in the exporter's sandbox


@dataclass(frozen=True)
class ProbeRecord:
    """The results of the probes of one GPU or MIG instance."""

    failure: ProbeFailure | None = None  # the failure of the last probe
    streak: int = 0  # failures in a row
    failing_since: float | None = None  # since when the probes have failed with this error
    checked_at: float | None = None  # when the last probe that got an answer from cuInit began
    visible: bool | None = None  # whether CUDA listed the device in that probe
    obstacle: ProbeFailure | None = None  # what keeps probes from running, through no fault of the GPU
    success: bool | None = None
    passed_at: float | None = None  # when the last probe that passed began
    failed_at: float | None = None  # when the last probe that failed began
    last_skip: Skip | None = None  # why the last probe made no context, if it made none
    attempts: int = 0
    failures: Mapping[Phase, int] = field(default_factory=dict)
    skips: Mapping[Skip, int] = field(default_factory=dict)
    durations: Mapping[Phase, float] = field(default_factory=dict)
    excuse: Excuse | None = None  # a failure that had an excuse must happen again before it counts
    stuck_pid: int | None = None  # the pid of the last probe, for as long as that probe survives SIGKILL
    # The fields below decide when the next probe is due.
    began: float | None = None  # when the last probe began, even if it was skipped
    ended: float | None = None
    # What the last probe had to skip, so that a later probe must do it: starting at all, or creating a context.
    owes: Literal["start", "context"] | None = None
    wanted: bool = False  # something has happened that calls for a new probe
    is_on_demand: bool = False  # whether a caller asked for the last probe
    # The total time that cancelled probes have waited for a context, since a probe last answered or a job last worked.
    cut_short_seconds: float = 0
    after_xid_at: float | None = None  # the start of the last probe that an Xid triggered

    @property
    def has_timed_out(self) -> bool:
        return self.failure is not None and self.failure.error == "timeout"


NEVER_PROBED = ProbeRecord()


@dataclass(frozen=True)
class Proof:
    """The evidence that a new context worked: when, and what showed it."""

    at: float
    by: Literal["probe", "job", "qualify"]


# What the monitor remembers


@dataclass(frozen=True)
class Fault:
    """Something that happened once, and that counts until it clears."""

    kind: Literal[
        "xid", "fallen_off_bus", "lost", "pcie_unrecovered", "reset_required", "reboot_required", "recovery_action",
        "wrong_result", "lockup", "sxid",
    ]  # fmt: skip
    code: int  # the Xid, SXid or recovery action
    first_at: float
    last_at: float
    fatal: bool = False
    detail: str = ""
    target: str = ""  # the MIG instance that gave a wrong result


@dataclass(frozen=True)
class XidCount:
    xid: str  # a number, or "other"
    severity: Severity
    count: int
    last_unix: float


@dataclass(frozen=True)
class XidHit:
    """The last time that an Xid hit a job or pod. The owner is empty if it was not known."""

    xid: int
    severity: Severity
    unix: float
    owner: Owner = Owner()
    pid: int | None = None


@dataclass(frozen=True)
class Gpu:
    """Everything that is known about one GPU."""

    identity: Identity
    poll: Poll | None = None  # the last poll, however old
    trouble: Trouble | None = None  # why NVML has given no answer since the last poll
    trouble_free_since: float | None = None  # since when the GPU has answered without asking for a reset or reboot
    pci: PciDevice | None = None
    faults: tuple[Fault, ...] = ()
    xids: tuple[XidCount, ...] = ()
    last_xid: int = 0
    probes: Mapping[str, ProbeRecord] = field(default_factory=dict)  # by target
    best: Mapping[str, float] = field(default_factory=dict)  # the most PCIe lanes and NVLinks that the GPU has had
    allocations: Mapping[str, tuple[Owner, ...]] = field(default_factory=dict)  # by target
    proofs: Mapping[str, Proof] = field(default_factory=dict)  # by target
    probes_paused: frozenset[str] = frozenset()  # the paused targets; WHOLE_GPU includes the MIG instances
    xid_heard_at: float | None = None
    hidden_instances: int | None = 0  # how many MIG instances NVML hides from the exporter; None if unknown
    xid_hits: tuple[XidHit, ...] = ()  # oldest first
    card_faults: tuple[float, ...] = ()  # when each of this card's hardware faults began, in earlier boots too
    has_recurred: bool = False  # whether those faults raised `fault_recurring`; they then count however old they are
    qualifying: Mapping[str, QualifyRun] = field(default_factory=dict)  # by target
    qualified: Mapping[str, Qualification] = field(default_factory=dict)  # each target's last result, of any boot
    qualify_findings: tuple[Qualification, ...] = ()  # the results that found something that stands, oldest first

    def qualify_run(self, target: str) -> QualifyRun | None:
        return self.qualifying.get(target) or self.qualifying.get(WHOLE_GPU)

    def proof(self, target: str) -> Proof | None:
        """Returns a target's proof. The proof of a GPU in MIG mode is the latest proof of any of its instances."""
        if target != WHOLE_GPU:
            return self.proofs.get(target)
        return max(self.proofs.values(), key=lambda proof: proof.at, default=None)

    def is_paused(self, target: str) -> bool:
        return bool(self.probes_paused & {WHOLE_GPU, target})

    @property
    def key(self) -> str:
        return self.identity.address or f"#{self.identity.index}"


@dataclass(frozen=True)
class Driver:
    trouble: Trouble | None = None  # the trouble of the calls that are not about a single GPU
    count: int | None = None
    version: str = ""
    cuda_version: str = ""
    module_version: str = ""  # the version of the loaded kernel module
    library_version: str = ""  # the version of the NVML library
    # The host's new NVML version, if the host was upgraded while the exporter's container kept the old library.
    hosts_library: str = ""
    opened_at: float | None = None  # when the running worker opened NVML


@dataclass(frozen=True)
class Access:
    """Which parts of the driver this process can reach.

    In a pod, these facts are always read. Elsewhere they are read only while NVML has not answered yet, gives errors,
    or lists fewer GPUs than the PCI bus.
    """

    # /dev/nvidiactl, if the module is loaded but the exporter's sandbox prevents the file from being created.
    missing_control_file: str = ""
    # Each N for which the exporter may open /dev/nvidiaN. This is None without /dev/nvidiactl.
    gpu_minors: frozenset[int] | None = None
    is_confined: bool = False  # the exporter can't create or open some device files, although a job might
    driver_may_load: bool = False  # the exporter's sandbox can't load the module, but a job may still be able to


@dataclass(frozen=True)
class SourceStatus:
    up: bool
    detail: str = ""


@dataclass(frozen=True)
class Pause:
    probes_only: bool
    until: float | None  # None if the pause lasts while a command runs
    gpus: tuple[str, ...] = ()  # the GPUs as the user named them; empty means all GPUs


@dataclass(frozen=True)
class Facts:
    """Everything that is known about the node at one moment."""

    gpus: tuple[Gpu, ...] = ()
    driver: Driver = Driver()
    pci_count: int | None = None
    faults: tuple[Fault, ...] = ()  # the faults of the node, without those of its GPUs
    kernel_events: Mapping[KernelEvent, int] = field(default_factory=dict)
    last_kernel_event: Mapping[KernelEvent, KernelRecord] = field(default_factory=dict)
    sources: Mapping[str, SourceStatus] = field(default_factory=dict)
    pause: Pause | None = None  # the combined effect of all pauses of the whole node
    sees_host_processes: bool = False
    first_start: float = 0  # when the daemon first started in this boot
    driver_loaded_at: float = 0  # when the driver last loaded, according to the kernel log
    # The latest kernel record of each kind for each PCI address. Records that have no address form one more group.
    notes: tuple[KernelRecord, ...] = ()
    has_nvswitch: bool = False  # there is an NVSwitch on the PCI bus
    access: Access = Access()
    # The pids of the probes that survived SIGKILL, once there are so many that no more probes are started.
    stuck_probes: tuple[int, ...] = ()
    awake_since: float = 0  # since when the exporter has run without being stopped
    machine: Machine = Machine()
    excluded_gpus: int = 0  # how many GPUs the kernel module was told to hide
    passed_through: int = 0  # GPUs on the bus that are set aside for virtual machines
    absent_cards: tuple[Identity, ...] = ()  # cards that had a fault in an earlier boot, and have not come back

    def gpu(self, address: str) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.identity.address == address), None)

    @property
    def troubles(self) -> list[Trouble]:
        """Returns all current NVML troubles: the driver's, and those of single GPUs."""
        return [trouble for trouble in (self.driver.trouble, *(gpu.trouble for gpu in self.gpus)) if trouble]

    @property
    def paused(self) -> bool:
        return self.pause is not None and not self.pause.probes_only
