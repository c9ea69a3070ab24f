"""Sums up a card's readings over a run of `qualify`, in memory that doesn't grow with the run's length.

This module also finds out whether a GPU was lost, or came to need a reset or a reboot, since the run began.
"""

from __future__ import annotations

import statistics
from collections import deque

from gpu_health.model.facts import GPU_IS_LOST, RESET_REQUIRED, Facts, Gpu
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.qualify.floor import FloorLog
from gpu_health.qualify.model import HealthReadings, SeenXid
from gpu_health.verdict import driver, fault_rules

_KEPT = 2400  # how many readings under load are kept: about the last twenty minutes, when the card is warmest
# The power limit counts as unchanged down to this share of its first value, because some firmware moves power between
# parts all the time.
_SAME_LIMIT = 0.98
_SLOWDOWNS: dict[ReadingKey, str] = {
    "gpu_clock_event_active:sw_thermal": "heat",
    "gpu_clock_event_active:hw_thermal": "heat",
    "gpu_clock_event_active:power_brake": "the power brake",
    "gpu_clock_event_active:hw_slowdown": "a hardware slowdown",
}


class HealthReadingsLog:
    """The readings of one card, collected during a run."""

    def __init__(self, before: Gpu, node: Facts, began: float) -> None:
        self._before, self._latest, self._began = before, before, began
        self._node_before, self._node = node, node
        self._polled_at = 0.0
        self._limit_fell = False
        self._floor = FloorLog(before, node.machine)
        self._highest: dict[ReadingKey, float] = {}
        self._first = dict(before.poll.telemetry) if before.poll else {}
        self._loaded: dict[ReadingKey, deque[float]] = {
            "gpu_power_watts": deque(maxlen=_KEPT),
            "gpu_clock_hertz:sm": deque(maxlen=_KEPT),
        }

    def note(self, gpu: Gpu, node: Facts, is_computing: bool) -> None:
        self._latest, self._node = gpu, node
        if not gpu.poll or gpu.poll.at == self._polled_at:
            return
        self._polled_at = gpu.poll.at
        self._floor.note(gpu.poll.telemetry, is_computing)
        for key, value in gpu.poll.telemetry.items():
            self._first.setdefault(key, value)
            self._highest[key] = max(value, self._highest.get(key, value))
            self._limit_fell |= key == "gpu_power_limit_watts" and value < _SAME_LIMIT * self._first[key]
            if is_computing and key in self._loaded:
                self._loaded[key].append(value)

    @property
    def temperature(self) -> float | None:
        return self._latest.poll.telemetry.get("gpu_temperature_celsius") if self._latest.poll else None

    @property
    def has_seen_it_fail(self) -> bool:
        readings = self.readings()
        return bool(readings.lost or readings.needs_reset) or any(seen.severity == "critical" for seen in readings.xids)

    def readings(self, read_since: float = 0) -> HealthReadings:
        """Returns the summary so far. A GPU with no poll since `read_since` is marked as lacking a final reading."""
        gpu, highest = self._latest, self._highest
        earlier = {(count.xid, count.severity): count.count for count in self._before.xids}
        trouble = gpu.trouble
        why_no_final_reading = (
            driver.describe(trouble) if trouble and trouble.kind == "error" else "NVML doesn't answer for this GPU"
        )
        return HealthReadings(
            highest.get("gpu_temperature_celsius"),
            highest.get("gpu_memory_temperature_celsius"),
            self._median("gpu_power_watts"),
            self._median("gpu_clock_hertz:sm"),
            tuple(dict.fromkeys(cause for key, cause in _SLOWDOWNS.items() if highest.get(key))),
            tuple(self._floor.shortfalls()),
            self._floor.share_by_setting,
            xids=tuple(
                SeenXid(count.xid, count.severity)
                for count in gpu.xids
                if count.count > earlier.get((count.xid, count.severity), 0)
            ),
            lost=how_lost(gpu, self._began),
            needs_reset=why_reset(gpu, self._began),
            fault_elsewhere=fault_elsewhere(gpu.identity.address, self._node_before, self._node, self._began),
            power_limit_fell=self._limit_fell,
            why_no_final_reading=why_no_final_reading if self._polled_at < read_since else "",
        )

    def _median(self, key: ReadingKey) -> float | None:
        return statistics.median_high(self._loaded[key]) if self._loaded[key] else None


def how_lost(gpu: Gpu, began: float) -> str:
    """Returns a clause that says how the GPU was reported lost since `began`, or "" if it was not."""
    if gpu.trouble and gpu.trouble.kind == "error" and gpu.trouble.code == GPU_IS_LOST:
        return driver.describe(gpu.trouble)
    is_logged = any(fault_rules.describe_loss(fault) for fault in gpu.faults if fault.last_at >= began)
    return "the kernel log says so" if is_logged else ""


def why_reset(gpu: Gpu, began: float) -> str:
    """Returns a clause that says why the GPU needs a reset, or "" if it needs none.

    The recovery action "reboot" does not count, because the driver sets it on every GPU of the node.
    """
    if gpu.trouble and gpu.trouble.kind == "error" and gpu.trouble.code == RESET_REQUIRED:
        return driver.describe(gpu.trouble)
    if any(fault.kind in ("reset_required", "reboot_required") for fault in gpu.faults if fault.last_at >= began):
        return "the kernel log says so"
    asked = _requests(gpu, began).get("reset")
    return f"the driver asks for {asked}" if asked else ""


def fault_elsewhere(address: str, before: Facts, facts: Facts, began: float) -> str:
    """Returns a clause that names a fault elsewhere on the node that gives healthy GPUs errors too, or "".

    A lost GPU or switch takes its NVLinks down, and after a fatal error nvidia-uvm refuses the work of every GPU.
    """
    gone = {gpu.key for gpu in before.gpus if how_lost(gpu, 0)}
    others = [gpu for gpu in facts.gpus if gpu.identity.address != address]
    if lost := next((gpu for gpu in others if gpu.key not in gone and how_lost(gpu, began)), None):
        return f"{lost.identity} was lost"
    if any(fault.kind == "sxid" and fault.last_at >= began for fault in facts.faults):
        return "an NVSwitch had a fatal error"
    is_logged = any(note.kind == "reboot_required" and note.at >= began for note in facts.notes)
    if others and (is_logged or any("reboot" in _requests(gpu, began) for gpu in facts.gpus)):
        return "the driver now needs a reboot, which any of the node's GPUs can cause"
    return ""


def _requests(gpu: Gpu, began: float) -> dict[str, str]:
    """Returns the recovery actions that the driver asks for, each with its description.

    The driver made each of these requests during the run, because a GPU that already had one is not tested.
    """
    codes: list[float | None] = [driver.recovery_action(gpu.poll) if gpu.poll else None]
    codes += [fault.code for fault in gpu.faults if fault.kind == "recovery_action" and fault.last_at >= began]
    return dict(driver.RECOVERY_ACTIONS[code] for code in codes if code in driver.RECOVERY_ACTIONS)
