"""What one run of `qualify` knows of each GPU or MIG instance, and what it makes of that."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_health.children.stress.measurements import Measurements
from gpu_health.model.facts import Identity, Severity
from gpu_health.model.qualification import Qualification, SpeedFactors


class Refusal(NamedTuple):
    cause: str  # one word, for scripts
    message: str


class SeenXid(NamedTuple):
    xid: str  # a number, or "other"
    severity: Severity


@dataclass(frozen=True)
class HealthReadings:
    """What NVML and the kernel log said of the card while it was tested. None is a reading that it doesn't have."""

    hottest: float | None = None  # Celsius
    hottest_memory: float | None = None
    power: float | None = None  # watts; this and the clock are medians over the compute pass
    clock: float | None = None  # of the multiprocessors, in hertz
    slowdowns: tuple[str, ...] = ()  # why the clocks were held down, other than by the power limit
    corrected: int | None = None  # new ECC errors
    uncorrected: int | None = None
    xids: tuple[SeenXid, ...] = ()
    lost: str = ""  # how the driver said that it has lost the GPU
    needs_reset: str = ""  # and how it said that
    upset: str = ""  # what happened elsewhere on the node, that gives healthy GPUs errors too
    power_limit_fell: bool = False
    unseen: str = ""  # why there is no reading from after the test


@dataclass(frozen=True)
class QualifyTarget:
    """Either it was refused, or it has measurements."""

    gpu: Identity
    instance: str = ""  # the MIG instance's UUID
    setting: SpeedFactors = field(default_factory=SpeedFactors)
    nvlinks: float | None = None
    refusal: Refusal | None = None
    measured: Measurements = field(default_factory=lambda: Measurements(""))
    vitals: HealthReadings = HealthReadings()
    past: tuple[Qualification, ...] = ()  # its earlier passes
    standing: tuple[Qualification, ...] = ()  # the failures and slow runs that a pass would end
    least_memory: int = 0  # bytes that a pass must cover, where what is free depends on the host
    is_vgpu: bool = False
    has_card_to_itself: bool = True  # else a job on another MIG instance, or another guest, may have slowed it
    way_to_host: tuple[str, ...] | None = ()  # the PCIe links above it; None if copies over them can't be compared
    # For a run that has not come to its end:
    is_at_work: bool = False  # it is past its start, and nothing has stopped it
    faulty_for: float = 0  # seconds since something first spoke against it

    @property
    def uuid(self) -> str:
        return self.instance or self.gpu.uuid

    @property
    def has_hung(self) -> bool:
        failures = (self.measured.failure, *(link.failure for link in self.measured.peers))
        return bool(self.vitals.unseen) or any(failure and failure.kind == "timeout" for failure in failures)

    def __str__(self) -> str:
        return f"{self.gpu} ({self.instance})" if self.instance else str(self.gpu)


@dataclass(frozen=True)
class RunResult:
    trials: tuple[QualifyTarget, ...] = ()
    seconds: float = 0  # for which they were tested
    refusal: str = ""  # why nothing on this node was tested, as a clause
    interruption: str = ""  # why it was cut short, as a clause
    has_every_gpu: bool = False  # of the node, so that each met all its peers
    stuck: tuple[int, ...] = ()  # our children that have outlived SIGKILL
    notes: tuple[str, ...] = ()


class JudgedTarget(NamedTuple):
    trial: QualifyTarget
    result: Qualification
