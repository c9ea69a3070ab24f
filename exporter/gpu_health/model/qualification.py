"""What `qualify` found on one GPU or MIG instance. It is stored, so add fields with defaults only."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

# "slow" means that all data was right. "cant_tell" condemns nothing, and ends nothing.
QualifyOutcome = Literal["passed", "slow", "failed", "cant_tell"]
Transfer = Literal["memory", "host_to_gpu", "gpu_to_host", "peer"]  # in bytes a second; "peer" is the best of its peers
Arithmetic = Literal["fp32", "tensor"]  # in floating-point operations a second
Speed = Literal[Transfer, Arithmetic]

TRANSFERS: tuple[Speed, ...] = get_args(Transfer)
ARITHMETIC: tuple[Speed, ...] = get_args(Arithmetic)


def describe_speeds(speeds: Mapping[Speed, float]) -> str:
    """Such as: memory 2650 GB/s, host to GPU 51.2 GB/s."""
    said = []
    for name, speed in speeds.items():
        value, unit = (speed / 1e9, "GB/s") if name in TRANSFERS else (speed / 1e12, "TFLOP/s")
        said.append(f"{name.replace('_', ' ').replace('gpu', 'GPU')} {value:{'.0f' if value >= 100 else '.3g'}} {unit}")
    return ", ".join(said)


@dataclass(frozen=True)
class SpeedFactors:
    """What speeds depend on besides the card. They compare only where this is equal."""

    power_limit_watts: float | None = None
    slot_lanes: int | None = None
    slot_generation: int | None = None
    mig_profile: str = ""
    mig_load: str = ""  # the profiles of the card's instances that were tested at once, since they share its power
    driver_branch: str = ""  # it compiles the kernels
    ecc: str = ""  # "on" or "off", if it has any; on GDDR it costs bandwidth


@dataclass(frozen=True)
class Qualification:
    uuid: str  # the card's, also for a MIG instance
    address: str  # its slot
    outcome: QualifyOutcome
    target: str = ""  # the MIG instance's UUID; empty for the whole GPU
    cause: str = ""  # one word for scripts, such as "memory"; empty for a pass
    message: str = ""  # what was found, in whole sentences that don't name the GPU
    seconds: float = 0  # for how long it was tested
    speeds: Mapping[Speed, float] = field(default_factory=dict)  # only those that were measured
    setting: SpeedFactors = SpeedFactors()
    # These are filled in when it is recorded.
    number: int = 0  # each result of a node has a higher one than the last, whatever the clock does
    unix: float = 0
    boot_id: str = ""
    at: float = 0  # on that boot's monotonic clock
    cleared: bool = False  # by `clear`

    @property
    def proves(self) -> bool:
        """That the data was right."""
        return self.outcome in ("passed", "slow")


@dataclass(frozen=True)
class QualifyRun:
    """One that is under way."""

    until: float  # when it means to end
    children: frozenset[int] = frozenset()
    pids_are_listed: bool = True  # else, as in a container, the driver may know them by other pids
    is_ours: bool = False  # this very process runs it, and must see all that might be a job
