"""Follows who uses a GPU or MIG instance from poll to poll. The exporter's probes and `qualify` are left out."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from gpu_health.model.facts import MIB, Process, Usage
from gpu_health.model.qualification import QualifyRun
from gpu_health.monitor.probing.records import OwnContext
from gpu_health.sources.nvml_messages import RawUsage
from gpu_health.verdict import memory

OWN_CONTEXT = 1024 * MIB  # more GPU memory than a probe ever uses
# The driver lists a process before its context is made. On an H200 such a process had 14 MiB.
_UNFINISHED_CONTEXT = 32 * MIB


class HostProcesses(NamedTuple):
    """Look-ups on the host for the processes that the driver lists."""

    lists_every_process: bool
    is_probe: Callable[[int], bool]  # whether a pid is a probe of the daemon or of another command
    exists: Callable[[int], bool]
    # Whether a pid has the name of one of our children, as that of any user's `doctor` has. A name is easy to fake, so
    # such a process is still shown, and still counts as a use of the GPU. But it is no proof, and it stops no Prolog.
    is_named_like_ours: Callable[[int], bool] = lambda pid: False


class UsageTracker:
    """Turns each poll's process list and memory figures into the `Usage` of one target."""

    def __init__(
        self, host: HostProcesses, is_instance: bool, was_in_use: bool = False, changed_at: float | None = None
    ) -> None:
        self._host, self._is_instance = host, is_instance
        self._reserve = 0 if is_instance else memory.RESERVE_ALLOWANCE
        self._was_in_use = was_in_use  # whether the target was in use when the previous daemon ended
        self._last: Usage | None = None
        # New pids that had already ended when they were checked, so they may have been probes.
        self._possible_probes: set[int] = set()
        self._making_context: set[int] = set()  # new pids that do not have a whole context yet
        # The listed pids that are probes of other commands, and those that have the name of one of our children.
        self._other_probes: set[int] = set()
        self._named_like_ours: set[int] = set()
        self._qualifying: set[int] = set()  # the children of `qualify` that the driver still lists
        self.changed_at = changed_at  # when a process last left the target, or a mode last changed
        self.job_appeared = False  # whether the last poll found a new job

    @property
    def in_use(self) -> bool:
        return self._last.in_use if self._last else self._was_in_use

    def update(
        self,
        raw: RawUsage,
        own: Collection[OwnContext],
        describe: Callable[[int, int | None], Process],
        now: float,
        qualify: QualifyRun | None = None,
    ) -> Usage:
        """Returns the target's usage at a new poll, without the probes in `own` and the children of `qualify`."""
        last = self._last or Usage(raw.mode)
        last_pids = {process.pid for process in last.processes or ()}
        jobs = dict(raw.processes or {})
        desktop = memory.drives_desktop(jobs, raw.graphics)
        # In exclusive mode, even a desktop compositor's context keeps other processes out, so it counts as a job.
        if raw.mode != "exclusive_process":
            for pid in memory.compositors(jobs, raw.graphics):
                del jobs[pid]
        unexplained = self._unexplained(raw, desktop)
        own_pids = {context.pid for context in own}
        self._qualifying &= jobs.keys()
        # `qualify` allocates and frees memory between NVML's reading of the process list and of the used memory. So
        # unexplained memory is ignored during a run, except by the run itself, which must notice any job.
        if qualify:
            children = _children_of(qualify, {*jobs, *raw.siblings})
            own_pids |= children
            self._qualifying |= children
            jobs = {pid: size for pid, size in jobs.items() if pid not in children}
            unexplained = unexplained if qualify.is_ours else unexplained and 0
        for context in own:
            # The process list and the memory are read one after the other, so a probe's context may show only in the
            # memory.
            if _remove_own_probe(context, jobs, last_pids) is None:
                growth = (unexplained or 0) - (last.unexplained or 0)
                if (unexplained is None and not jobs) or 0 < growth <= OWN_CONTEXT * len(own):
                    unexplained = last.unexplained
        self._note_other_probes(jobs, last_pids)
        for pid in self._other_probes:
            del jobs[pid]
        sibling_in_use = any(pid not in own_pids and not self._host.is_probe(pid) for pid in raw.siblings)

        in_use = bool(jobs or unexplained or sibling_in_use)
        has_work = unexplained or sibling_in_use or jobs.keys() - self._named_like_ours.intersection(_small(jobs))
        if qualify or last_pids - jobs.keys() or raw.mode != last.mode or (self.in_use and not in_use):
            self.changed_at = now
        newcomers = jobs.keys() - last_pids - self._qualifying - self._named_like_ours
        self._note_newcomers(newcomers if last.processes is not None else set(), jobs)
        provably_unowned = unexplained and raw.processes is not None and not (raw.os_managed or desktop)
        self._last = Usage(
            raw.mode,
            raw.memory,
            None if raw.processes is None else tuple(describe(pid, size) for pid, size in jobs.items()),
            unexplained,
            (last.unexplained_since or now) if provably_unowned else None,
            self.changed_at,
            sibling_in_use,
            desktop,
            bool(self._other_probes or jobs) and not has_work,
        )
        return self._last

    def _note_other_probes(self, jobs: memory.Sizes, last_pids: set[int]) -> None:
        """Finds the probes of other commands. One that has ended since the driver listed it is still recognised."""
        host, known = self._host, self._named_like_ours & jobs.keys()
        self._named_like_ours = known | set(filter(host.is_named_like_ours, jobs.keys() - last_pids - known))
        self._other_probes = {
            pid
            for pid in _small_newcomers(jobs, last_pids)
            if host.is_probe(pid) or (pid in self._other_probes and not host.exists(pid))
        }

    def _note_newcomers(self, newcomers: set[int], jobs: memory.Sizes) -> None:
        """Decides whether a new job has appeared, which proves that a context can be made.

        A new pid that has already ended may have been a failed probe. It counts only if the next poll lists it too.
        A process that is still making its context counts only once it has made it.
        """
        newcomers = newcomers | self._making_context.intersection(jobs)
        self._making_context = {pid for pid in newcomers if 0 < (jobs[pid] or 0) < _UNFINISHED_CONTEXT}
        newcomers -= self._making_context
        stayed = self._possible_probes.intersection(jobs)
        self._possible_probes = {pid for pid in newcomers if not self._host.exists(pid)}
        self.job_appeared = bool(stayed or newcomers - self._possible_probes)

    def _unexplained(self, raw: RawUsage, desktop: bool) -> int | None:
        """Returns the bytes of used memory that no listed process explains, or None if that is unknown."""
        list_is_complete = raw.processes is not None and self._host.lists_every_process
        if list_is_complete and (raw.os_managed or raw.memory is None):
            # The used memory is unknown, or means nothing because the operating system manages the GPU's memory. But
            # the process list is complete, so no process can be hidden.
            return 0
        reserve = 0
        if raw.memory and raw.memory.reserved is None:
            reserve = self._reserve = min(self._reserve, raw.memory.used)
        sizes = {**raw.graphics, **raw.siblings, **(raw.processes or {})}
        jobs = (raw.processes or {}).keys() - memory.compositors(raw.processes or {}, raw.graphics)
        is_working = bool(jobs or raw.siblings) or (desktop and list_is_complete)
        return memory.unexplained(raw.memory, reserve, memory.Users(sizes.values(), self._is_instance, is_working))


def _children_of(run: QualifyRun, listed: set[int]) -> set[int]:
    """Returns the listed pids that belong to a `qualify` run.

    Where pids can't be matched, as in a container, all listed pids are assumed to belong to the run. That is safe,
    because the run itself stops if a job appears.
    """
    return listed & run.children or (set() if run.is_ours or run.pids_are_listed else listed)


def _small(sizes: memory.Sizes) -> list[int]:
    """Returns the pids that use so little memory that they could be probes."""
    return [pid for pid, size in sizes.items() if (size or 0) <= OWN_CONTEXT]


def _small_newcomers(sizes: memory.Sizes, last_pids: set[int]) -> list[int]:
    return [pid for pid in _small(sizes) if pid not in last_pids]


def _remove_own_probe(own: OwnContext, sizes: dict[int, int | None], last_pids: set[int]) -> int | None:
    """Removes the exporter's own probe from `sizes`, which gives the GPU memory of each pid.

    Returns the probe's memory, or None if the driver did not list the probe or its memory.
    """
    if own.pid in sizes:
        return sizes.pop(own.pid)
    newcomers = [] if own.pid_is_listed else _small_newcomers(sizes, last_pids)
    return sizes.pop(newcomers[0]) if newcomers else None
