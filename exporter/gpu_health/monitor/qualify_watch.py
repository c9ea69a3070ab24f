"""Reads what `qualify` leaves in the state folder: the runs that are under way, and the results."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterable
from pathlib import Path

from gpu_health.common.text import printable
from gpu_health.model.qualification import Qualification, QualifyRun
from gpu_health.state import qualify_results, qualify_runs
from gpu_health.state.folder import StateFolder
from gpu_health.state.qualify_runs import AnnouncedRun

# A run is ignored `_OVERDUE_AFTER` seconds after its deadline, or `_CHILDREN_END_WITHIN` seconds after its end. Its
# children then count as ordinary processes, so that a stuck child is noticed and raises an alert.
_OVERDUE_AFTER = 300.0
_CHILDREN_END_WITHIN = 10.0

Runs = dict[str, dict[str, QualifyRun]]  # by the card's UUID, then by target

log = logging.getLogger(__name__)


class QualifyWatch:
    """Follows the `qualify` runs and their results."""

    def __init__(self, folder: StateFolder, poll_timeout: float) -> None:
        self._folder, self._poll_timeout = folder, poll_timeout
        self._runs: dict[Path, AnnouncedRun] = {}
        self._ended_at: dict[Path, float] = {}  # when each run was first seen to be over
        # The runs that recently ended or became overdue, each with the time at which that was noticed. A slow poll may
        # still have seen them.
        self._recently_ended: list[tuple[AnnouncedRun, float]] = []
        self._read_at = -math.inf
        self._version: object = None
        self._results: dict[str, list[Qualification]] = {}
        self.trouble = ""

    def runs(self, now: float) -> Runs:
        """Returns the runs that are under way now."""
        self._read_runs(now)
        return _by_card(self._runs.values())

    def runs_during(self, began: float, ended: float, now: float) -> Runs:
        """Returns the runs that may have been under way during a poll.

        The polls of one round arrive together, so the folder is read only once for all of them.
        """
        if self._read_at < ended:
            self._read_runs(now)
        return _by_card([*(run for run, at in self._recently_ended if began < at), *self._runs.values()])

    def _read_runs(self, now: float) -> None:
        found, self._read_at = qualify_runs.current(self._folder, tidy=self._folder.claimed), now
        self._ended_at = {run.path: self._ended_at.get(run.path, now) for run in found if not run.is_running}
        before, self._runs = self._runs, {run.path: run for run in found if self._still_counts(run, now)}
        self._recently_ended = [(run, at) for run, at in self._recently_ended if now - at < self._poll_timeout]
        self._recently_ended += [(run, now) for path, run in before.items() if path not in self._runs]

    def _still_counts(self, run: AnnouncedRun, now: float) -> bool:
        return now < min(run.facts.until + _OVERDUE_AFTER, self._ended_at.get(run.path, now) + _CHILDREN_END_WITHIN)

    def results(self) -> dict[str, list[Qualification]]:
        """Returns the results by the card's UUID, oldest first. The file is read again only when it has changed."""
        path = self._folder.path / qualify_results.FILE_NAME
        try:
            stat = os.stat(path)
            version: object = stat.st_ino, stat.st_ctime_ns, stat.st_size
        except OSError:
            version = None
        if version != self._version:
            self._version, self._results, self.trouble = version, {}, ""
            try:
                for result in qualify_results.read(self._folder):
                    self._results.setdefault(result.uuid, []).append(result)
            except (OSError, ValueError) as error:
                self.trouble = f"{path} is damaged or unreadable ({printable(error)})"
                log.warning("the results of qualify are damaged or unreadable", extra={"path": path, "error": error})
        return self._results


def _by_card(runs: Iterable[AnnouncedRun]) -> Runs:
    by_card: Runs = {}
    for run in runs:
        for gpu, instance in run.targets:
            by_card.setdefault(gpu.uuid, {})[instance] = run.facts
    return by_card
