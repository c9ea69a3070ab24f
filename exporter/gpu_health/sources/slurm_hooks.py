"""Reads what the Slurm hooks report to the daemon, through files in the state folder.

A hook exits with status 0 even when it could not check the GPUs, so a broken hook looks fine to Slurm. Each hook
therefore keeps a file that is empty after a good run. After a bad run it holds one line that says what went wrong.

One more file says what the hooks have done with the node, and another is the log of its incidents.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from gpu_health.common.files import read_text
from gpu_health.common.text import printable
from gpu_health.model.facts import SourceStatus
from gpu_health.model.incidents import IncidentLog
from gpu_health.model.slurm_report import SlurmReport

HOOKS = ("healthcheck", "prolog", "epilog")
NOT_STARTED = "the exporter did not start"  # the first words of the line that slurm/run-hook writes
REPORT_FILE, INCIDENTS_FILE = "slurm-report.json", "slurm-incidents.json"
_MAX_AGE = 3600.0  # After this many seconds without news, Slurm may no longer call the hook.
_READ_INTERVAL = 2.0
_LARGEST_LOG = 2**20  # bytes
_EMPTY_LOG = IncidentLog()
_LATEST_TIME = 2**35  # This Unix time is in the year 3058. A report with a later time is damaged.


def file_name(hook: str) -> str:
    return f"slurm-{hook}.trouble"


def read_status(folder: Path, unix_now: float) -> SourceStatus | None:
    """Returns the first recent problem of any hook, or a good status if a hook's last run was good.

    Returns None if there is neither, as on a node where no hook has run.
    """
    status = None
    for hook in HOOKS:
        with contextlib.suppress(OSError):
            file = os.lstat(path := folder / file_name(hook))
            if not file.st_size:
                status = SourceStatus(True)
            elif unix_now - file.st_mtime < _MAX_AGE:
                return SourceStatus(False, printable(f"{hook}: {read_text(path, 1024).strip()}", 400))
    return status


@functools.cache
def _report_parser() -> TypeAdapter[SlurmReport]:
    """Returns the parser of the report. It is built late, because most nodes have no report."""
    return TypeAdapter(SlurmReport)


def read_report(folder: Path) -> SlurmReport | None:
    """Returns the hooks' last report about the node, or None if there is no readable report."""
    if not (text := read_text(folder / REPORT_FILE)):
        return None
    try:
        report = _report_parser().validate_json(text, strict=True)
    except ValidationError:
        return None
    times = (report.written_at, report.drained_since, report.waiting_since, report.over_limit_at)
    return report if all(0 <= (each or 0) < _LATEST_TIME for each in times) else None


@functools.cache
def _incidents_parser() -> TypeAdapter[IncidentLog]:
    return TypeAdapter(IncidentLog)


def read_incidents(folder: Path) -> IncidentLog | None:
    """Returns the log of the node's incidents, or None if there is no readable log."""
    if not (text := read_text(folder / INCIDENTS_FILE, _LARGEST_LOG)):
        return None
    try:
        log = _incidents_parser().validate_json(text, strict=True)
    except ValidationError:
        return None
    events = (*log.events, *filter(None, [log.planned]))
    numbers = [log.fault_at or 0, *log.counts.values(), *log.outage_seconds.values()]
    numbers += [number for event in events for number in (event.at, event.outage_seconds)]
    return log if all(0 <= number < _LATEST_TIME for number in numbers) else None


def as_of(report: SlurmReport | None, unix_now: float) -> SlurmReport | None:
    """Returns what a report still means at this time.

    Slurm runs no health check on a node that it can't reach or whose registration is invalid. If the hooks have left
    such a node drained, only an admin can bring it back. A report from the future counts as old too, because the clock
    may have been set back.
    """
    if not report or abs(unix_now - report.written_at) < _MAX_AGE:
        return report
    if report.drained_since is None:
        return None
    return replace(report, waiting_since=report.waiting_since or report.written_at)


class SlurmHooks:
    """Caches what the hooks report, so that their files are not read for every snapshot."""

    def __init__(self, folder: Path, reads_incidents: bool) -> None:
        self._folder, self._reads_incidents = folder, reads_incidents
        self._next_read_at = 0.0
        self._status: SourceStatus | None = None
        self._report: SlurmReport | None = None
        self._incidents: IncidentLog | None = None
        self._incidents_version: object = None

    def read(self, now: float) -> tuple[SourceStatus | None, SlurmReport | None, IncidentLog | None]:
        """Returns whether the hooks work, what they have done with the node, and their log of incidents."""
        if now >= self._next_read_at:
            unix_now, self._next_read_at = time.time(), now + _READ_INTERVAL
            self._status = read_status(self._folder, unix_now)
            self._report = as_of(read_report(self._folder), unix_now)
            if self._reads_incidents:
                self._follow_incidents()
        return self._status, self._report, self._incidents

    def _follow_incidents(self) -> None:
        """Reads the log if it has changed.

        If the hooks have run but have written no log yet, the log is empty, so that its counters start at 0. A damaged
        log is None, because counters that fell to 0 and came back would look like new events.
        """
        try:
            file = os.stat(self._folder / INCIDENTS_FILE)
        except OSError:
            self._incidents_version, self._incidents = None, _EMPTY_LOG if self._status or self._report else None
            return
        if (version := (file.st_ino, file.st_ctime_ns, file.st_size)) != self._incidents_version:
            self._incidents_version, self._incidents = version, read_incidents(self._folder)
