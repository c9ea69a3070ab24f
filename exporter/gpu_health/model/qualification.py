"""The result of `qualify` for one GPU or MIG instance. Results are stored, so a new field needs a default."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

# "slow" means that all data was correct, but a speed was too low. "cant_tell" neither raises nor ends a condition.
QualifyOutcome = Literal["passed", "slow", "failed", "cant_tell"]
# Transfers are in bytes a second. "peer" is the speed to the GPU's fastest peer.
Transfer = Literal["memory", "host_to_gpu", "gpu_to_host", "peer"]
Arithmetic = Literal["fp32", "tensor"]  # in floating-point operations a second
Speed = Literal[Transfer, Arithmetic]

TRANSFERS: tuple[Speed, ...] = get_args(Transfer)
ARITHMETIC: tuple[Speed, ...] = get_args(Arithmetic)


def describe_speeds(speeds: Mapping[Speed, float]) -> str:
    """Returns the speeds as text, such as "memory 2650 GB/s, host to GPU 51.2 GB/s"."""
    parts = []
    for name, speed in speeds.items():
        value, unit = (speed / 1e9, "GB/s") if name in TRANSFERS else (speed / 1e12, "TFLOP/s")
        parts.append(
            f"{name.replace('_', ' ').replace('gpu', 'GPU')} {value:{'.0f' if value >= 100 else '.3g'}} {unit}"
        )
    return ", ".join(parts)


@dataclass(frozen=True)
class SpeedFactors:
    """What affects the speeds besides the card itself. Two results are compared only if their factors are equal."""

    power_limit_watts: float | None = None
    slot_lanes: int | None = None
    slot_generation: int | None = None
    mig_profile: str = ""
    mig_load: str = ""  # the profiles of the instances that were tested together, and so shared the card's power
    driver_branch: str = ""  # the driver compiles the test's kernels
    ecc: str = ""  # "on" or "off", or empty without ECC; on GDDR memory, ECC lowers the bandwidth


@dataclass(frozen=True)
class Qualification:
    uuid: str  # the card's UUID, also for a MIG instance
    address: str  # the card's PCI address
    outcome: QualifyOutcome
    target: str = ""  # the MIG instance's UUID; empty for the whole GPU
    cause: str = ""  # one word for scripts, such as "memory"; empty for a pass
    message: str = ""  # what was found, in whole sentences that don't name the GPU
    seconds: float = 0  # how long the test ran
    speeds: Mapping[Speed, float] = field(default_factory=dict)  # only the speeds that were measured
    setting: SpeedFactors = SpeedFactors()
    # If the card lost PCIe lanes or NVLinks: how many it had before, by the reading's key. It needs as many to pass.
    lost_links: Mapping[str, float] = field(default_factory=dict)
    is_only_below_floor: bool = False  # whether a slow card was slow only against its own ratings
    is_in_slow_pair: bool = False  # whether copies between a slow card and a peer were slower than other pairs' copies
    # The fields below are filled in when the result is recorded.
    number: int = 0  # rises with each result of the node, even if the clock goes back
    unix: float = 0
    boot_id: str = ""
    at: float = 0  # the time on the monotonic clock of that boot
    cleared: bool = False  # whether `clear` has cleared the result

    @property
    def proves(self) -> bool:
        """Says whether the test showed that the device computes correctly."""
        return self.outcome in ("passed", "slow")

    @property
    def is_finding(self) -> bool:
        """Says whether the test found something that stands until the device passes, or until `clear`."""
        return self.outcome in ("failed", "slow") or bool(self.lost_links)


@dataclass(frozen=True)
class QualifyRun:
    """A run of `qualify` that is in progress."""

    until: float  # when the run plans to end
    children: frozenset[int] = frozenset()
    pids_are_listed: bool = True  # false where the driver may list the children under other pids, as in a container
    is_ours: bool = False  # whether this process runs the test; only then does unexplained memory count as a job
