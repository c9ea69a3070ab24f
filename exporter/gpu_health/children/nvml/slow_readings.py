"""Takes the readings whose NVML calls are slow, on a separate thread. Later polls include the values."""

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
    """The slow readings of one card. It is replaced when another card takes the GPU's index."""

    def __init__(self, caller: NvmlCaller) -> None:
        self.device = NvmlDevice(caller)
        self.latest: tuple[float, dict[ReadingKey, float]] = (0, {})
        self.wants_late = False  # whether to take the "late" readings, which are taken only once
        self._slow = Telemetry(self.device, scheduled("slow"))
        self._late: dict[ReadingKey, float] | None = None

    def read(self) -> None:
        try:
            values = self._slow.read_all()
            if self.wants_late and self._late is None:
                self._late = {}
                # These calls read flash memory, so they get as much time as a first call.
                self.device.caller.starting = True
                self._late = Telemetry(self.device, scheduled("late")).read_all()
        except NvmlRefused:  # the GPU is lost or needs a reset, which the next poll will report
            values = {}
        self.device.caller.starting = False
        self.latest = time.monotonic(), values | (self._late or {})


class SlowReadings:
    """The thread that takes the slow readings of one GPU, and their latest values."""

    def __init__(self, index: int, turns: QueryTurns) -> None:
        self.caller = NvmlCaller(index)
        self.bug: Exception | None = None  # the exception that the latest round of readings raised
        self._turns = turns
        self._wakeup = Wakeup()
        self._card = _Card(self.caller)
        self.caller.start(self._run)

    def new_card(self) -> None:
        """Forgets all values, because another card now has this index."""
        self._card = _Card(self.caller)

    def refresh(self, handle: Any, include_late: bool) -> None:
        """Asks the thread to take the readings again, and does not wait for them."""
        self._card.device.handle, self._card.wants_late = handle, include_late
        self._wakeup.set()

    def read_all_now(self, handle: Any) -> None:
        """Takes the slow and late readings on the calling thread. This is safe only before the first `refresh`."""
        self._card.device.handle, self._card.wants_late = handle, True
        self._card.read()

    def values(self, max_age: float) -> dict[ReadingKey, float]:
        """Returns the latest values, or no values if they are more than `max_age` seconds old."""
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
