"""The shape of the status document. The JSON Schema in the docs is generated from these classes.

Released programs read the document, so a key may be added but never removed or changed.
"""

from typing import Literal

from typing_extensions import NotRequired, TypedDict  # pydantic needs these before Python 3.12

from gpu_health.model.facts import ComputeMode, Identity, Phase, Severity, Skip
from gpu_health.model.qualification import QualifyOutcome, Speed
from gpu_health.model.reasons import Action, Effect, ReasonName
from gpu_health.model.slurm_report import RepairStage
from gpu_health.model.verdicts import State


class StepStatus(TypedDict):
    """One step of a fix. If the step has a command, the command can be pasted into a shell as it is."""

    text: str
    command: NotRequired[str]


class ConditionStatus(TypedDict):
    steps: list[StepStatus]
    runbook: str
    reason: ReasonName
    effect: Effect
    action: Action
    makes_unfit: bool
    needs_bus_reset: NotRequired[bool]  # present if the fix is a reset of the GPU's PCIe bus
    since: str
    message: str
    fix: str


class OwnerStatus(TypedDict, total=False):
    """The job, pod, user or process that something belongs to. Only the known keys are present."""

    slurm_job: str
    pod_uid: str
    pod_namespace: str
    pod_name: str
    user: str
    process: str
    container: str


class ProcessStatus(OwnerStatus):
    pid: int | None  # None if the driver's pid may mean another process here
    memory_bytes: int | None
    mps_server: bool


class MemoryStatus(TypedDict):
    total_bytes: int
    used_bytes: int
    free_bytes: int
    reserved_bytes: int | None


class ProbeError(TypedDict):
    phase: Phase
    error: str


class ProbeStatus(TypedDict):
    success: bool | None
    last_success: str | None
    error: ProbeError | None
    skipped: Skip | None
    seconds: dict[Phase, float]


class ProofStatus(TypedDict):
    """When a new context was last known to work, and what showed it."""

    time: str
    by: Literal["probe", "job", "qualify"]


class QualifyStatus(TypedDict):
    """The last result of `qualify`. Transfers are in bytes a second, and fp32 and tensor in operations a second."""

    time: str
    outcome: QualifyOutcome
    cause: str
    message: str
    seconds: float
    speeds: dict[Speed, float]
    power_limit_watts: float | None
    pci_bus_id: str
    slot_lanes: int | None
    slot_generation: int | None


class DeviceStatus(TypedDict):
    """What a whole GPU and a MIG instance have in common."""

    proof: ProofStatus | None
    qualify: QualifyStatus | None
    state: State
    available: bool | None
    fit: bool | None  # whether a scheduler should send a job; None if that is unknown
    conditions: list[ConditionStatus]
    compute_mode: ComputeMode | None
    memory: MemoryStatus | None
    unexplained_memory_bytes: int | None
    processes: list[ProcessStatus]
    has_graphics_work: NotRequired[bool]  # present while a desktop or another graphics program uses the device
    allocations: list[OwnerStatus]
    probe: ProbeStatus | None


class InstanceStatus(DeviceStatus):
    mig_uuid: str
    profile: str
    gpu_instance: int | None
    compute_instance: int | None


class XidStatus(TypedDict):
    xid: str
    severity: Severity
    count: int
    last: str


class GpuNames(TypedDict):
    gpu: int | None
    uuid: str
    pci_bus_id: str


def gpu_label(gpu: GpuNames) -> str:
    """Returns the name by which people know a GPU: its index, or its PCI address while it has no index."""
    return Identity(gpu["pci_bus_id"], gpu["gpu"]).number_or_address


class GpuStatus(GpuNames, DeviceStatus):
    probes_paused: bool
    name: str
    serial: str
    minor: int | None
    mig_enabled: bool | None
    mig_instances: list[InstanceStatus]
    xids: list[XidStatus]
    telemetry: dict[str, float]


class EventStatus(GpuNames):
    time: str
    summary: str
    detail: str


class XidEventStatus(EventStatus, OwnerStatus):
    """The last time that a GPU had this Xid, and the job or pod that it hit."""

    xid: int


class DriverStatus(TypedDict):
    up: bool | None
    version: str
    cuda_version: str


class SourceState(TypedDict):
    up: bool
    detail: str


class SlurmStatus(TypedDict):
    """What the Slurm hooks have done with the node. The entry is absent while they have nothing to report."""

    drained_since: str | None
    waiting_since: str | None  # since when the drained node has waited for an admin
    over_drain_limit: bool  # whether the node is unfit, and `drain-limit` keeps it in service
    dry_run: bool
    repair_stage: NotRequired[RepairStage | None]  # null if the node has no repair; absent in earlier releases


class Status(TypedDict):
    """What /status.json serves, and what `check` and `doctor` print with --format json. Times are ISO 8601, in UTC."""

    history_cut_short: bool
    node: str  # $NODE_NAME; empty where that is not set
    version: str
    demo: bool
    time: str
    ready: bool
    fit: bool | None
    driver: DriverStatus
    seen_by: dict[str, int]
    probes_paused: bool
    sees_host_processes: bool
    sources: dict[str, SourceState]
    conditions: list[ConditionStatus]
    gpus: list[GpuStatus]
    history: list[EventStatus]
    recent_xids: list[XidEventStatus]
    earlier_xids: NotRequired[list[XidEventStatus]]  # the same for earlier boots; absent if there are none
    hides_owners: NotRequired[bool]  # present if `owners.hide` has removed the jobs, pods and pids
    recent_probes: list[EventStatus]
    slurm: NotRequired[SlurmStatus]


# How a probe on demand ended; "timeout" means that the caller's time ran out first.
Outcome = Literal["passed", "failed", "timeout", Skip]
