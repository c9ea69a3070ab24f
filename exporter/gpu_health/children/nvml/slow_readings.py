"""Readings whose calls sleep, made on a thread of their own. The polls that follow carry their answers."""

from __future__ import annotations

import time
from typing import Any

from gpu_health.children.nvml.calls import NvmlCaller, NvmlDevice, NvmlRefused
from gpu_health.children.nvml.messages import QueryTurns
from gpu_health.children.nvml.pool import Wakeup
from gpu_health.children.nvml.telemetry import Telemetry
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.readings import scheduled


class _Card:
    """The slow readings of one card, for as long as it has this index."""

    def __init__(self, caller: NvmlCaller) -> None:
        self.device = NvmlDevice(caller)
        self.latest: tuple[float, dict[ReadingKey, float]] = (0, {})
        self.wants_late = False
        self._slow = Telemetry(self.device, scheduled("slow"))
        self._late: dict[ReadingKey, float] | None = None

    def read(self) -> None:
        try:
            values = self._slow.read_all()
            if self.wants_late and self._late is None:
                self._late = {}
                self.device.caller.starting = True  # it reads flash memory, so it gets as long as a first call
                self._late = Telemetry(self.device, scheduled("late")).read_all()
        except NvmlRefused:  # the GPU is lost or needs a reset, which the next poll will report
            values = {}
        self.device.caller.starting = False
        self.latest = time.monotonic(), values | (self._late or {})


class SlowReadings:
    def __init__(self, index: int, turns: QueryTurns) -> None:
        self.caller = NvmlCaller(index)
        self.bug: Exception | None = None  # what the last round raised
        self._turns = turns
        self._wakeup = Wakeup()
        self._card = _Card(self.caller)
        self.caller.start(self._run)

    def new_card(self) -> None:
        self._card = _Card(self.caller)

    def refresh(self, handle: Any, late_too: bool) -> None:
        self._card.device.handle, self._card.wants_late = handle, late_too
        self._wakeup.set()

    def read_all_now(self, handle: Any) -> None:
        """On the calling thread, so only before the first refresh."""
        self._card.device.handle, self._card.wants_late = handle, True
        self._card.read()

    def values(self, max_age: float) -> dict[ReadingKey, float]:
        at, values = self._card.latest
        return values if time.monotonic() - at <= max_age else {}

    def _run(self) -> None:
        while self._wakeup.wait():
            try:
                if (card := self._card).device.handle:
                    with self._turns.take(self.caller):
                        card.read()
                self.bug = None
            except Exception as error:
                self.bug = error
