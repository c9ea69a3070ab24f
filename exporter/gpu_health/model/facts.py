"""What is known of the node: frozen values that every layer may import.

Times are on the monotonic clock, which all processes of a boot share, unless the name says `unix`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, NewType, get_args

from gpu_health.model.qualification import Qualification, QualifyRun
from gpu_health.model.reading_keys import ReadingKey

MIB = 2**20
STARTUP_FACTOR = 4  # first calls set the GPUs up, so they get this many times poll.timeout
MAX_GPUS = 256
# A target is what a process can open: a MIG instance, named by its UUID, or else the whole GPU.
WHOLE_GPU = ""
NODE = ""  # in place of a GPU's address, for what belongs to no one GPU

ComputeMode = Literal["default", "exclusive_process", "prohibited"]
Severity = Literal["critical", "warning", "application", "info"]
Phase = Literal["init", "context", "memory", "kernel", "verify"]
Skip = Literal["exclusive", "in_use", "settling", "unavailable", "paused", "killed"]
DriverEvent = Literal[
    "sxid", "fallen_off_bus", "init_failed", "api_mismatch", "soft_lockup", "hung_task", "reset_required"
]
InterconnectEvent = Literal["nccl_segfault", "peermem_invalid_context", "nic_power", "nic_overheat"]
KernelEvent = Literal[DriverEvent, InterconnectEvent]  # these are counted in the metrics
# Kernel lines that are remembered for what they say of a GPU, and not counted.
NoteName = Literal["lost", "pcie_unrecovered", "reboot_required"]
CauseName = NewType("CauseName", str)  # likewise: the name of a row in `kernel_causes`
# Why a probe's failure raises no condition: another condition explains it, or it is part of a node-wide cuInit failure.
Excuse = Literal["condition", "node_cuinit"]
# What the caller of a probe on demand promises: nothing, that a job is about to start, or that the GPU is its own.
Claim = Literal["none", "before_job", "reserved"]

COMPUTE_MODES: tuple[ComputeMode, ...] = get_args(ComputeMode)
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
PHASES: tuple[Phase, ...] = get_args(Phase)
SKIPS: tuple[Skip, ...] = get_args(Skip)
DRIVER_EVENTS: tuple[KernelEvent, ...] = get_args(DriverEvent)
INTERCONNECT_EVENTS: tuple[KernelEvent, ...] = get_args(InterconnectEvent)

GPU_IS_LOST, RESET_REQUIRED = 15, 16  # NVML's error codes

# CUDA numbers them alike. 1 is the obsolete exclusive-thread mode, which shuts others out as well.
NVML_COMPUTE_MODES: dict[int, ComputeMode] = {
    0: "default",
    1: "exclusive_process",
    2: "prohibited",
    3: "exclusive_process",
}


# What the sources see


@dataclass(frozen=True)
class Identity:
    """A GPU. Whatever can't be known is empty."""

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
    reserved: int | None = None  # None where the driver counts its reserve as used


@dataclass(frozen=True)
class Owner:
    slurm_job: str = ""
    pod_uid: str = ""
    pod_namespace: str = ""
    pod_name: str = ""
    user: str = ""
    process: str = ""
    container: str = ""  # known only of a pod's allocation


@dataclass(frozen=True)
class Process:
    pid: int
    memory: int | None = None
    owner: Owner = Owner()
    mps_server: bool = False
    is_identified: bool = True  # else the driver's pid may mean another process here, or none

    @property
    def known_pid(self) -> int | None:
        """The pid that may be shown."""
        return self.pid if self.is_identified else None


@dataclass(frozen=True)
class Usage:
    """Who uses a GPU or a MIG instance. Our own probe is left out, and so is `qualify`."""

    mode: ComputeMode | None = None
    memory: Memory | None = None
    processes: tuple[Process, ...] | None = None  # compute processes; None if the driver won't list them
    unexplained: int | None = None  # bytes; 0 below the noise of an idle GPU, None if it can't be worked out
    unexplained_since: float | None = None
    changed_at: float | None = None  # when a process last left or a mode last changed
    sibling_in_use: bool = False  # another compute instance, which shares this one's memory
    drives_desktop: bool = False
    other_probe: bool = False  # another command of ours has a context there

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
    first_slice: int | None = None  # of the GPU's memory


@dataclass(frozen=True)
class Trend:
    """What one poll can get wrong, followed from poll to poll. Each count is of polls in a row."""

    counted_at: float | None = None
    lanes: float | None = None  # PCIe lanes when the link was last awake
    hw_slowdown: int = 0
    sw_thermal: int = 0
    low_clock: int = 0  # under load, with no clock event to explain it
    loaded: int = 0  # under load, with the PCIe link at this generation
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
        return {mig.uuid: mig.usage for mig in self.instances} if self.mig else {WHOLE_GPU: self.usage}


@dataclass(frozen=True)
class Trouble:
    """Why NVML has no answer."""

    kind: Literal["error", "hung", "crash", "unlisted", "bug"]  # a bug is our own
    call: str = ""
    code: int = 0  # NVML's, for an error
    since: float = 0
    starting: bool = False  # a first call, which may take longer
    detail: str = ""
    pids: tuple[int, ...] = ()  # of a hang: the workers that can't be killed, if they are why no other is started
    is_remembered: bool = False  # of a hang: an earlier worker met it, and the running one has no answer yet


@dataclass(frozen=True)
class PciDevice:
    address: str
    driver: str = ""
    model: str = ""  # its PCI device id
    is_vga: bool = False  # a card with display outputs, by its PCI class
    slot_lanes: int | None = None  # what the port above it offers
    slot_generation: int | None = None


@dataclass(frozen=True)
class Pod:
    """The exporter's own pod."""

    name: str
    namespace: str = ""
    node: str = ""
    privileged: bool = False  # so its nvidia-smi may change a GPU
    has_driver_pod: bool = False  # the node's driver is known to run in the GPU Operator's pod
    asks_for_every_gpu: bool = False  # so the runtime gave it each one that the node's NVML listed
    first_driver: str | None = None  # the module's version when it got its libraries; only the daemon knows


@dataclass(frozen=True)
class Machine:
    """What kind of machine this is, so that advice can suit it. With nothing set, it is bare metal."""

    guest: bool = False  # a virtual machine, other than WSL2's
    vgpu: bool = False  # a guest that has a share of a GPU
    wsl: bool = False
    confidential: bool = False  # confidential computing
    container: bool = False  # this process runs in one
    own_image: bool = False  # that container is the exporter's own, so the host has no gpu-health-exporter command
    pod: Pod | None = None  # if Kubernetes runs that container
    own_command: str = "gpu-health-exporter"  # as root can run it; empty if root has neither it nor a daemon to pause
    masks_mig: bool = False  # the container is not shown which MIG instances the kernel module has
    rack_scale: bool = False  # its NVLink switches are in other trays, as on a GB200 NVL72
    unified_memory: bool = False  # the operating system manages the GPU's memory


@dataclass(frozen=True)
class KernelRecord:
    """A line of the kernel log that bears on the GPUs."""

    kind: KernelEvent | NoteName | CauseName | Literal["xid", "driver_loaded", "bars_assigned"]
    at: float = 0
    address: str = ""
    code: int = 0  # the Xid or SXid
    fatal: bool = False
    recovery_action: int | None = None  # the new value in Xid 154
    pid: int | None = None
    detail: str = ""


class KernelLine(NamedTuple):
    """Where a record came from. Its text may name a process, so only the history keeps it."""

    text: str
    sequence: int
    is_live: bool  # it was written just now, and not before we began to read
    times: int = 1  # in a storm, it stands for the like records that came right after it


@dataclass(frozen=True)
class ProbeFailure:
    phase: Phase
    error: str  # a CUDA error's name, "timeout", "crash" or "wrong_result"
    code: int = 0
    detail: str = ""
    library: str = ""  # the path of the libcuda that it loaded
    missing_file: str = ""  # a device file that CUDA needs, and that our sandbox keeps it from making


@dataclass(frozen=True)
class ProbeRecord:
    """How the probes of one GPU or MIG instance have gone."""

    failure: ProbeFailure | None = None  # of the last probe
    streak: int = 0  # failures in a row
    failing_since: float | None = None  # with this error
    checked_at: float | None = None  # when the last probe that got an answer from cuInit began
    visible: bool | None = None  # whether CUDA listed it then
    obstacle: ProbeFailure | None = None  # what keeps probes from running, through no fault of the GPU
    success: bool | None = None
    passed_at: float | None = None  # when the last probe that passed began
    failed_at: float | None = None  # when the last probe that failed began
    last_skip: Skip | None = None  # why the last probe made no context, if it made none
    attempts: int = 0
    failures: Mapping[Phase, int] = field(default_factory=dict)
    skips: Mapping[Skip, int] = field(default_factory=dict)
    durations: Mapping[Phase, float] = field(default_factory=dict)
    excuse: Excuse | None = None  # a failure that had one must be seen again before it counts
    stuck_pid: int | None = None  # the last probe's, for as long as that outlives SIGKILL
    # What the plan goes by.
    began: float | None = None  # the last probe, also if it was skipped
    ended: float | None = None
    owes: Literal["start", "context"] | None = None  # what the last probe was not allowed
    wanted: bool = False  # something has happened that calls for a new probe
    cut_short_seconds: float = 0  # that probes in a row had spent on a context when their callers gave up
    after_xid_at: float | None = None  # when the last probe began that an Xid asked for

    @property
    def has_timed_out(self) -> bool:
        return self.failure is not None and self.failure.error == "timeout"


NEVER_PROBED = ProbeRecord()


@dataclass(frozen=True)
class Proof:
    """That a new context worked."""

    at: float
    by: Literal["probe", "job", "qualify"]


# What the monitor remembers


@dataclass(frozen=True)
class Fault:
    """Something that happened once and holds until it clears."""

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
    """The last time that an Xid hit a job or pod. The owner is empty where none was known."""

    xid: int
    severity: Severity
    unix: float
    owner: Owner = Owner()
    pid: int | None = None


@dataclass(frozen=True)
class Gpu:
    identity: Identity
    poll: Poll | None = None  # the last one, however old
    trouble: Trouble | None = None  # since that poll
    calm_since: float | None = None  # since when it has answered, and asked for no recovery
    pci: PciDevice | None = None
    faults: tuple[Fault, ...] = ()
    xids: tuple[XidCount, ...] = ()
    last_xid: int = 0
    probes: Mapping[str, ProbeRecord] = field(default_factory=dict)  # by target
    best: Mapping[str, float] = field(default_factory=dict)  # the most lanes and links it has had
    allocations: Mapping[str, tuple[Owner, ...]] = field(default_factory=dict)  # by target
    proofs: Mapping[str, Proof] = field(default_factory=dict)  # by target
    probes_paused: frozenset[str] = frozenset()  # the targets; WHOLE_GPU stands for its instances too
    xid_heard_at: float | None = None
    hidden_instances: int | None = 0  # MIG instances that NVML doesn't show us; None if they can't be counted
    xid_hits: tuple[XidHit, ...] = ()  # oldest first
    card_faults: tuple[float, ...] = ()  # when each of this card's hardware faults began, in earlier boots too
    qualifying: Mapping[str, QualifyRun] = field(default_factory=dict)  # by target
    qualified: Mapping[str, Qualification] = field(default_factory=dict)  # each target's last result, of any boot
    qualify_findings: tuple[Qualification, ...] = ()  # the failures and slow runs that still hold, oldest first

    def qualify_run(self, target: str) -> QualifyRun | None:
        return self.qualifying.get(target) or self.qualifying.get(WHOLE_GPU)

    def proof(self, target: str) -> Proof | None:
        """A GPU that MIG has split has the latest proof of any of its instances."""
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
    trouble: Trouble | None = None  # of the calls that concern no one GPU
    count: int | None = None
    version: str = ""
    cuda_version: str = ""
    module_version: str = ""  # of the loaded kernel module
    library_version: str = ""  # of the NVML library
    hosts_library: str = ""  # the version that has replaced our container's on the host
    opened_at: float | None = None  # when the running worker opened NVML


@dataclass(frozen=True)
class Access:
    """What of the driver this process can reach. It is read only in a pod, and while NVML lacks something."""

    missing_control_file: str = ""  # /dev/nvidiactl, if the module is loaded and our sandbox keeps it from being made
    gpu_minors: frozenset[int] | None = None  # each N for which we may open /dev/nvidiaN; None without /dev/nvidiactl
    is_confined: bool = False  # a job may have device files that we may neither make nor open
    driver_may_load: bool = False  # our sandbox can't load the module, and nothing shows yet that a job couldn't


@dataclass(frozen=True)
class SourceStatus:
    up: bool
    detail: str = ""


@dataclass(frozen=True)
class Pause:
    probes_only: bool
    until: float | None  # None: while a command runs
    gpus: tuple[str, ...] = ()  # as the user named them; none means all


@dataclass(frozen=True)
class Facts:
    gpus: tuple[Gpu, ...] = ()
    driver: Driver = Driver()
    pci_count: int | None = None
    faults: tuple[Fault, ...] = ()  # the node's own
    kernel_events: Mapping[KernelEvent, int] = field(default_factory=dict)
    last_kernel_event: Mapping[KernelEvent, KernelRecord] = field(default_factory=dict)
    sources: Mapping[str, SourceStatus] = field(default_factory=dict)
    pause: Pause | None = None  # what the pauses of the whole node come to
    sees_host_processes: bool = False
    first_start: float = 0  # of the daemon, in this boot
    driver_loaded_at: float = 0  # as far as the kernel log has said
    notes: tuple[KernelRecord, ...] = ()  # the latest of each kind for each address, and for none
    has_nvswitch: bool = False  # on the PCI bus
    access: Access = Access()
    stuck_probes: tuple[int, ...] = ()  # their pids, once so many have outlived SIGKILL that no more are started
    awake_since: float = 0  # since when we have run without being stopped
    machine: Machine = Machine()
    excluded_gpus: int = 0  # how many the kernel module was told to hide
    passed_through: int = 0  # GPUs on the bus that are set aside for virtual machines
    absent_cards: tuple[Identity, ...] = ()  # those that had a fault in an earlier boot, and have not come back

    def gpu(self, address: str) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.identity.address == address), None)

    @property
    def troubles(self) -> list[Trouble]:
        """The driver's trouble and each GPU's, where there is one."""
        return [trouble for trouble in (self.driver.trouble, *(gpu.trouble for gpu in self.gpus)) if trouble]

    @property
    def paused(self) -> bool:
        return self.pause is not None and not self.pause.probes_only
