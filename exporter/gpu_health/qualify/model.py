"""The data that a run of `qualify` collects about each GPU or MIG instance, and the result."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from gpu_health.children.stress.measurements import Measurements
from gpu_health.model.facts import Identity, Severity
from gpu_health.model.qualification import Qualification, SpeedFactors
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.verdicts import Condition

# The parts of a card that have error counters. Each name is also the cause of a failure.
CardPart = Literal["ecc", "memory_wear", "pcie", "nvlink"]
PARTS: tuple[CardPart, ...] = get_args(CardPart)


class Refusal(NamedTuple):
    """The reason why a GPU or MIG instance was not tested."""

    cause: str  # one word, for scripts
    message: str


class SeenXid(NamedTuple):
    xid: str  # a number, or "other"
    severity: Severity


class Excess(NamedTuple):
    """A counter that grew past its limit, or links that were lost."""

    part: CardPart
    message: str


@dataclass(frozen=True)
class CounterFindings:
    """What a card's error counters and links did during the test."""

    growth: Mapping[ReadingKey, int] = field(default_factory=dict)  # of each counter that the card has
    excesses: tuple[Excess, ...] = ()
    lost_links: Mapping[str, float] = field(default_factory=dict)  # as in `Qualification`
    unknown: tuple[ReadingKey, ...] = ()  # the readings that the card gave, but whose change is not known
    unread: tuple[ReadingKey, ...] = ()  # the readings that never worked: they gave only errors, or are full


@dataclass(frozen=True)
class HealthReadings:
    """What NVML and the kernel log reported about a card during the test. None means "no such reading"."""

    hottest: float | None = None  # Celsius
    hottest_memory: float | None = None
    power: float | None = None  # watts, as the median over the compute pass
    clock: float | None = None  # the multiprocessors' clock in hertz, as the median over the compute pass
    slowdowns: tuple[str, ...] = ()  # what lowered the clocks, apart from the power limit
    shortfalls: tuple[str, ...] = ()  # a sentence for each clock or link that was below the floor
    share_by_setting: float = 1  # the share of its rated clocks to which a power limit or a clock lock held the card
    counters: CounterFindings = CounterFindings()
    other_end: str = ""  # another GPU that may be the cause of this card's NVLink trouble
    xids: tuple[SeenXid, ...] = ()
    lost: str = ""  # how the driver reported that the GPU is lost
    needs_reset: str = ""  # how the driver reported that the GPU needs a reset
    fault_elsewhere: str = ""  # a fault elsewhere on the node that gives healthy GPUs errors too
    power_limit_fell: bool = False
    why_no_final_reading: str = ""  # why there is no reading from after the test


@dataclass(frozen=True)
class QualifyTarget:
    """One GPU or MIG instance in a run. It has either a refusal or measurements."""

    gpu: Identity
    instance: str = ""  # the MIG instance's UUID
    setting: SpeedFactors = field(default_factory=SpeedFactors)
    nvlinks: float | None = None
    is_on_switches: bool = False  # whether the card's NVLinks go to NVSwitches, and not directly to other GPUs
    refusal: Refusal | None = None
    measured: Measurements = field(default_factory=lambda: Measurements(""))
    readings: HealthReadings = HealthReadings()
    # The conditions that make the target unfit and that a pass does not end, before the test and at its end.
    unfit_before: tuple[Condition, ...] = ()
    unfit: tuple[Condition, ...] = ()
    degraded_links: tuple[Condition, ...] = ()  # the conditions about missing lanes or NVLinks at the test's end
    earlier_passes: tuple[Qualification, ...] = ()  # the results of earlier runs that this target passed
    # Earlier results that found something, which are cleared if the target passes now.
    uncleared_results: tuple[Qualification, ...] = ()
    least_memory: int = 0  # the fewest bytes that must be tested, where the GPU uses the host's memory
    is_vgpu: bool = False
    # False if a job on another MIG instance, or another virtual machine, may have slowed the card.
    has_card_to_itself: bool = True
    has_whole_bus: bool = True  # whether all of the tested memory lies behind the card's full memory bus
    # The PCIe links from the card to the CPU; None if its host copies can't be compared.
    way_to_host: tuple[str, ...] | None = ()
    # These two fields matter only for a run that has not finished.
    is_at_work: bool = False  # whether the target has started its passes and has not been stopped
    faulty_for: float = 0  # seconds since the first sign of a fault

    @property
    def uuid(self) -> str:
        return self.instance or self.gpu.uuid

    @property
    def was_loaded(self) -> bool:
        return self.measured.memory is not None

    @property
    def has_hung(self) -> bool:
        failures = (self.measured.failure, *(link.failure for link in self.measured.peers))
        return bool(self.readings.why_no_final_reading) or any(
            failure and failure.kind == "timeout" for failure in failures
        )

    def __str__(self) -> str:
        return f"{self.gpu} ({self.instance})" if self.instance else str(self.gpu)


@dataclass(frozen=True)
class RunResult:
    """Everything that a run found, before it is judged."""

    targets: tuple[QualifyTarget, ...] = ()
    seconds: float = 0  # how long the targets were tested
    refusal: str = ""  # why nothing on this node was tested, as a clause
    interruption: str = ""  # why the run stopped early, as a clause
    has_every_gpu: bool = False  # whether every GPU of the node took part, so that each met all its peers
    stuck: tuple[int, ...] = ()  # the pids of children that still exist after SIGKILL
    notes: tuple[str, ...] = ()


class Evidence(NamedTuple):
    """A sign of a fault. It fails the GPU, unless the cause may be common to all GPUs or lie elsewhere on the node."""

    cause: str
    message: str
    # Says whether a target completed the same test without this sign. It is None if only the card can be the cause.
    passed_by: Callable[[QualifyTarget], bool] | None
    spreads: bool = False  # whether a healthy GPU shows this sign too, after a fault elsewhere on the node
    needs_witness: bool = False  # whether even a single GPU fails only if another target passed the same test


class Doubt(NamedTuple):
    """A reason why a GPU can neither pass nor fail."""

    cause: str
    message: str


class JudgedTarget(NamedTuple):
    target: QualifyTarget
    result: Qualification
