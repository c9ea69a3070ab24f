"""Decides which readings a poll takes.

Each NVML call takes a lock that jobs also need, so most readings are not taken at every poll.

A *thorough* poll takes all readings except the slow ones. The first poll is thorough, and so is any extra poll that the
daemon requests. So are the two polls after a sign of trouble: an Xid, a change in one of `readings.SIGNS`, or a reading
that starts or stops giving errors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpu_health.children.nvml.calls import NvmlDevice
from gpu_health.children.nvml.telemetry import Keys, Telemetry
from gpu_health.model.readings import READINGS, SIGNS, scheduled, slow_counters

if TYPE_CHECKING:
    from gpu_health.children.nvml.protocol import Options
    from gpu_health.model.readings import Schedule as ScheduleName

OCCASIONAL = 6  # occasional and slow readings are taken once in this many polls
_THOROUGH_POLLS_AFTER_SIGN = 2  # more than one, because the driver may set a flag a moment after the sign of trouble
_ALL: tuple[ScheduleName, ...] = ("every_poll", "scraped", "occasional")
_URGENT = [(row.key, row.urgent) for row in READINGS if row.urgent]


class DaemonRequests:
    """Counts the daemon's requests.

    The main thread raises the counts. Each GPU's schedule notices a request by comparing with the counts it last saw.
    """

    def __init__(self) -> None:
        self.scrapes = 0  # rises by one whenever the coming round of polls is the last before a scrape
        self.alarms = 0


class Schedule:
    """Takes the readings that are due at each poll of one card. It is replaced when another card takes the index."""

    def __init__(self, gpu: NvmlDevice, options: Options, requests: DaemonRequests) -> None:
        more = slow_counters() if options.get("polls_slow_counters") else []
        self.telemetry = Telemetry(gpu, [*scheduled(*_ALL), *more])
        self._options, self._requests = options, requests
        # If polls are far apart, fewer polls are skipped, so that no reading goes stale before it is taken again.
        self._occasional_every = max(1, min(OCCASIONAL, int(options["timeout"] / options["interval"])))
        self._scrapes, self._alarms = requests.scrapes, requests.alarms
        self._signs: object = None
        self._thorough_polls_left = 1
        self.regular_polls = self._scraped_in_poll = 0
        self.scraped_at = self._occasional_at = 0.0  # when the "scraped" and "occasional" readings were last taken
        self.took_scraped = self.took_occasional = False  # whether the latest poll took those readings

    @property
    def is_occasional_poll(self) -> bool:
        """Says whether the occasional and slow readings are due in this poll."""
        return self.regular_polls % self._occasional_every == 0

    def read_all_next(self) -> None:
        """Makes the next poll thorough."""
        self._thorough_polls_left = max(1, self._thorough_polls_left)

    def read(self, now: float, is_regular: bool) -> None:
        """Takes the readings that are due in this poll, and all the others too if there is a sign of trouble."""
        telemetry, due = self.telemetry, self._due(now, is_regular)
        keys = telemetry.scheduled(*due)
        self._read(keys)
        urgent = frozenset(key for key, is_urgent in _URGENT if key not in keys and is_urgent(telemetry.values))
        self._read(urgent)
        if self._signs != self._current_signs():
            if self._signs is not None:
                self._thorough_polls_left, due = _THOROUGH_POLLS_AFTER_SIGN, _ALL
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
        """Returns the schedules whose readings this poll must take."""
        if not is_regular:
            return _ALL
        scrapes, alarms = self._requests.scrapes, self._requests.alarms
        if alarms != self._alarms:
            self._thorough_polls_left = _THOROUGH_POLLS_AFTER_SIGN
        is_scraped = scrapes != self._scrapes or not self._options["follows_scrapes"]
        self._scrapes, self._alarms = scrapes, alarms
        # After slow or failed polls, readings can be stale before their regular turn comes.
        if self._thorough_polls_left or now - min(self.scraped_at, self._occasional_at) > self._stale_after:
            return _ALL
        due: tuple[ScheduleName, ...] = ("every_poll",)
        if is_scraped or self.regular_polls - self._scraped_in_poll >= self._occasional_every:
            due += ("scraped",)
        return (*due, "occasional") if self.is_occasional_poll else due

    @property
    def _stale_after(self) -> float:
        return self._options["interval"] + self._options["timeout"]
