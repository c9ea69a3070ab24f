"""The faults that drain a Slurm node, each with the weakest remedy that really ends it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gpu_health.simulator.node import SimulatedNode


@dataclass(frozen=True)
class Fault:
    """One kind of fault. What the driver asks for may be less than what the fault needs."""

    name: str
    ended_by: Literal["reset", "reboot", "nothing"]
    xid: int | None = None
    readings: Mapping[str, int] = field(default_factory=dict)
    errors: Mapping[str, int] = field(default_factory=dict)  # the driver's calls that fail
    asks_for_replacement: bool = False
    damages_memory: bool = False  # whether a stuck bit stays behind, which only `qualify` finds

    def begin(self, gpus: SimulatedNode, slot: int) -> None:
        gpus.set(slot, readings=dict(self.readings), faults=dict(self.errors))
        if self.damages_memory:
            gpus.set(slot, stuck_bit=(40000, 3, 1))
        if self.xid:
            gpus.xid(slot, self.xid)

    def end(self, gpus: SimulatedNode, slot: int) -> None:
        gpus.set(slot, readings={}, faults={})


_ASKS_FOR_RESET = {"recovery_action": 1}
NEEDS_RESET = Fault("a GSP timeout", "reset", 119, _ASKS_FOR_RESET)
NEEDS_REBOOT = Fault("a GPU falls off the bus", "reboot", 79, errors={"nvml": 15, "cuda": 999})
OUTLASTS_RESET = Fault("a fault that outlasts a reset", "reboot", 119, _ASKS_FOR_RESET)
FAULTS = (
    NEEDS_RESET,
    NEEDS_REBOOT,
    OUTLASTS_RESET,
    Fault("a pending row remap", "reset", readings={"remap_pending": 1}),
    Fault("an uncorrected ECC error", "reset", 48, {"ecc_uncorrected": 1, **_ASKS_FOR_RESET}),
    Fault("the driver asks for a reboot", "reboot", readings={"recovery_action": 2}),
    Fault("a fault that outlasts a reboot", "nothing", readings=_ASKS_FOR_RESET),
    Fault("a fault that leaves a stuck bit", "reset", 119, _ASKS_FOR_RESET, damages_memory=True),
    Fault("a failed row remap", "nothing", readings={"remap_failed": 1, **_ASKS_FOR_RESET}, asks_for_replacement=True),
)
