"""Which readings a poll takes. Each call takes a lock that jobs need too, so most are not made at every poll.

A *thorough* poll reads everything. That is the first, a look, and two in a row after a sign of trouble: an Xid,
a change in one of `readings.SIGNS`, or a reading that begins or ceases to give errors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpu_health.children.nvml.calls import NvmlDevice
from gpu_health.children.nvml.telemetry import Keys, Telemetry
from gpu_health.model.readings import READINGS, SIGNS, scheduled

if TYPE_CHECKING:
    from gpu_health.children.nvml.protocol import Options
    from gpu_health.model.readings import Schedule as ScheduleName

OCCASIONAL = 6  # polls from one occasional or slow reading to the next
_AFTER_A_SIGN = 2  # thorough polls; the driver may set a flag a moment after the sign
_ALL: tuple[ScheduleName, ...] = ("every_poll", "scraped", "occasional")
_URGENT = [(row.key, row.urgent) for row in READINGS if row.urgent]


class DaemonRequests:
    """What the daemon has told the worker. The main thread counts, and each GPU compares with what it last saw."""

    def __init__(self) -> None:
        self.scrapes = 0  # rounds of polls that were the last before a scrape
        self.alarms = 0


class Schedule:
    """For one card, for as long as it has its index."""

    def __init__(self, gpu: NvmlDevice, options: Options, demand: DaemonRequests) -> None:
        self.telemetry = Telemetry(gpu, scheduled(*_ALL))
        self._options, self._demand = options, demand
        # Fewer where polls are far apart, so that no reading goes stale between two of its turns.
        self._every = max(1, min(OCCASIONAL, int(options["timeout"] / options["interval"])))
        self._scrapes, self._alarms = demand.scrapes, demand.alarms
        self._signs: object = None
        self._thorough_polls_left = 1
        self.regular_polls = self._scraped_in_poll = 0
        self.scraped_at = self._occasional_at = 0.0  # when the readings on those schedules were taken
        self.took_scraped = self.took_occasional = False  # in the latest poll

    @property
    def is_a_sixth_poll(self) -> bool:
        return self.regular_polls % self._every == 0

    def read_all_next(self) -> None:
        self._thorough_polls_left = max(1, self._thorough_polls_left)

    def read(self, now: float, is_regular: bool) -> None:
        """Brings the telemetry up to date, as far as this poll needs it."""
        telemetry, due = self.telemetry, self._due(now, is_regular)
        keys = telemetry.scheduled(*due)
        self._read(keys)
        urgent = frozenset(key for key, is_urgent in _URGENT if key not in keys and is_urgent(telemetry.values))
        self._read(urgent)
        if self._signs != self._current_signs():
            if self._signs is not None:
                self._thorough_polls_left, due = _AFTER_A_SIGN, _ALL
                self._read(telemetry.scheduled(*_ALL) - keys - urgent)
            self._signs = self._current_signs()
        if is_regular and self._thorough_polls_left:
            self._thorough_polls_left -= 1
        self.took_scraped, self.took_occasional = "scraped" in due, "occasional" in due
        if self.took_scraped:
            self.scraped_at = now
            self._scraped_in_poll = self.regular_polls if is_regular else self.regular_polls - 1
        if self.took_occasional:
            self._occasional_at = now

    def _read(self, keys: Keys) -> None:
        if keys:
            self.telemetry.read(keys)

    def _current_signs(self) -> object:
        return list(map(self.telemetry.values.get, SIGNS)), set(self.telemetry.erring)

    def _due(self, now: float, is_regular: bool) -> tuple[ScheduleName, ...]:
        if not is_regular:
            return _ALL
        scrapes, alarms = self._demand.scrapes, self._demand.alarms
        if alarms != self._alarms:
            self._thorough_polls_left = _AFTER_A_SIGN
        is_scraped = scrapes != self._scrapes or not self._options["follows_scrapes"]
        self._scrapes, self._alarms = scrapes, alarms
        # Polls that were slow or refused have not kept the rhythm.
        if self._thorough_polls_left or now - min(self.scraped_at, self._occasional_at) > self._stale_after:
            return _ALL
        due: tuple[ScheduleName, ...] = ("every_poll",)
        if is_scraped or self.regular_polls - self._scraped_in_poll >= self._every:
            due += ("scraped",)
        return (*due, "occasional") if self.is_a_sixth_poll else due

    @property
    def _stale_after(self) -> float:
        return self._options["interval"] + self._options["timeout"]
