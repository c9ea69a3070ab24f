"""Tells when a new job has really worked on a GPU or MIG instance.

That the driver lists a process is not enough, because a process that hangs while it makes its context may be listed.
"""

from __future__ import annotations

from gpu_health.model.facts import MIB, Usage
from gpu_health.monitor.usage import OWN_CONTEXT

SMALLEST_CONTEXT = 100 * MIB  # a process with less memory has no whole context yet
_UNLISTED = -1  # stands for the pid of the jobs that show only as unexplained memory


class JobStarts:
    """Follows each new job on one target, until the job has worked or has left."""

    def __init__(self, longest_start: float) -> None:
        """A job that stays for `longest_start` seconds with no sign of work may have hung."""
        self._longest_start = longest_start
        self._sizes: dict[int, int | None] | None = None  # each job's memory at the last poll
        self._starting: dict[int, float] = {}  # when each job that has not worked yet was first seen

    def update(self, usage: Usage, utilisation: float | None, now: float) -> bool:
        """Takes in a poll, and returns whether it is the first to show that some new job has worked."""
        sizes = {process.pid: process.memory for process in usage.processes or ()}
        if usage.unexplained:
            sizes[_UNLISTED] = usage.unexplained
        before, self._sizes = sizes if self._sizes is None else self._sizes, sizes
        newcomers = sizes.keys() - before.keys()
        # Beside a listed process, or just after one has left, unexplained memory may be that process's.
        if (sizes.keys() | before.keys()) - {_UNLISTED}:
            newcomers.discard(_UNLISTED)
        starting = self._starting | dict.fromkeys(newcomers, now)

        def has_worked(pid: int) -> bool:
            size = sizes[pid] if pid in sizes else before[pid]
            # Where the driver hides a figure, the job is believed, so that a healthy GPU is never condemned.
            if size is None or size > OWN_CONTEXT:
                return True
            # A little unexplained memory that soon goes may be what was left of a probe.
            has_ended_soon = pid != _UNLISTED and pid not in sizes and now - starting[pid] < self._longest_start
            return size >= SMALLEST_CONTEXT and (has_ended_soon or utilisation != 0)

        worked = set(filter(has_worked, starting))
        self._starting = {pid: since for pid, since in starting.items() if pid in sizes and pid not in worked}
        return bool(worked)
