"""Sums up a card's readings over a run of `qualify`, in memory that doesn't grow with its length."""

from __future__ import annotations

import statistics
from collections import deque

from gpu_health.model.facts import Facts, Gpu
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.trials import SeenXid, Vitals
from gpu_health.verdict import driver, qualify_losses

_KEPT = 2400  # readings under load: the latest twenty minutes or so, when the card is at its warmest
_SAME_LIMIT = 0.98  # where the firmware shares out power, the limit in force wavers
_SLOWDOWNS: dict[ReadingKey, str] = {
    "gpu_clock_event_active:sw_thermal": "heat",
    "gpu_clock_event_active:hw_thermal": "heat",
    "gpu_clock_event_active:power_brake": "the power brake",
    "gpu_clock_event_active:hw_slowdown": "a hardware slowdown",
}


class VitalsLog:
    def __init__(self, before: Gpu, node: Facts, began: float) -> None:
        self._before, self._latest, self._began = before, before, began
        self._node_before, self._node = node, node
        self._polled_at = 0.0
        self._limit_fell = False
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
        vitals = self.vitals()
        return bool(vitals.lost or vitals.needs_reset) or any(seen.severity == "critical" for seen in vitals.xids)

    def vitals(self, read_since: float = 0) -> Vitals:
        """A GPU that has no poll from `read_since` on has not been seen to the end."""
        gpu, highest = self._latest, self._highest
        earlier = {(count.xid, count.severity): count.count for count in self._before.xids}
        trouble = gpu.trouble
        unseen = driver.describe(trouble) if trouble and trouble.kind == "error" else "NVML doesn't answer for it"
        return Vitals(
            highest.get("gpu_temperature_celsius"),
            highest.get("gpu_memory_temperature_celsius"),
            self._median("gpu_power_watts"),
            self._median("gpu_clock_hertz:sm"),
            tuple(dict.fromkeys(cause for key, cause in _SLOWDOWNS.items() if highest.get(key))),
            self._growth("gpu_ecc_errors_total:corrected"),
            self._growth("gpu_ecc_errors_total:uncorrected"),
            tuple(
                SeenXid(count.xid, count.severity)
                for count in gpu.xids
                if count.count > earlier.get((count.xid, count.severity), 0)
            ),
            qualify_losses.how_lost(gpu, self._began),
            qualify_losses.why_reset(gpu, self._began),
            qualify_losses.upset(gpu.identity.address, self._node_before, self._node, self._began),
            self._limit_fell,
            unseen if self._polled_at < read_since else "",
        )

    def _median(self, key: ReadingKey) -> float | None:
        return statistics.median_high(self._loaded[key]) if self._loaded[key] else None

    def _growth(self, key: ReadingKey) -> int | None:
        return int(max(0, self._highest[key] - self._first[key])) if key in self._highest else None
