"""Watches the GPUs while they are tested: their readings, and whether a job has come to one of them."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_health.children.stress.measurements import OpenContext, Stage
from gpu_health.model.facts import MIB, Facts, Gpu, Poll, Usage
from gpu_health.monitor.monitor import Monitor
from gpu_health.qualify import admission, surroundings
from gpu_health.qualify.model import HealthReadings, QualifyTarget
from gpu_health.qualify.readings import HealthReadingsLog
from gpu_health.sources import host

_DRIFT = 128 * MIB  # less than a job's context, and more than ours grows by when it launches kernels
_DRIFT_BESIDE_A_LIST = 448 * MIB  # where every job is listed, memory alone needs to say more to end a run
_PAGE_TABLES = 1 / 512  # of what is allocated, with the smallest pages
_REMEMBERED = 600  # of our own footprints: a minute's, which outlasts any poll that still counts
_LINGERING = 0.5  # the driver may list a child for so long after its end
_UNLISTED_WITHIN = 3.0  # at the very most
_FREED_WITHIN = 15.0  # and this is for its memory, which the driver wipes first
_LOOK_AGAIN = 0.1


class Visibility(NamedTuple):
    """How much this process can see."""

    lists_every_process: bool
    pids_are_the_drivers: bool
    unified_memory: bool = False


class OwnUsage(NamedTuple):
    """What our own children have in one GPU's or GPU instance's memory."""

    pids: frozenset[int] = frozenset()
    contexts: int = 0
    held: int | None = 0  # bytes, besides the contexts themselves; None while that changes

    @classmethod
    def of(cls, holdings: Sequence[OpenContext]) -> OwnUsage:
        held = sum(each.bytes for each in holdings) if all(each.steady for each in holdings) else None
        return cls(frozenset(each.pid for each in holdings), len(holdings), held)

    @classmethod
    def over(cls, moments: Sequence[OwnUsage]) -> OwnUsage:
        """The most that a poll could have seen, if it was made at any of those moments."""
        return cls(
            frozenset().union(*(moment.pids for moment in moments)),
            max(moment.contexts for moment in moments),
            moments[0].held if len(set(moments)) == 1 else None,
        )


class _ReasonToLeave(NamedTuple):
    message: str
    ends_within: float = _UNLISTED_WITHIN  # seconds, if it is only what our own last child left behind


class _Watched(NamedTuple):
    trial: QualifyTarget
    sharing: list[str]  # the targets that have the same memory
    lookout: JobDetector
    log: HealthReadingsLog

    def usages(self, poll: Poll) -> list[Usage]:
        targets = poll.targets()
        return [targets[target] for target in self.sharing if target in targets]


class JobDetector:
    """Tells a job from our own children, by the process list and, since that can be blind, by the memory in use.

    The usages that it is given are of the targets that share one memory.
    """

    def __init__(self, idle: Usage, sight: Visibility, of_its_like: dict[int, int] | None = None) -> None:
        """Like GPUs share `of_its_like`: by the number of contexts, the least that they took on any, in any round."""
        self._of_its_like = {} if of_its_like is None or idle.other_probe else of_its_like
        list_says_all = sight.lists_every_process and idle.processes is not None
        # Where the host manages the memory, its page cache comes and goes there.
        self._idle_used = idle.memory.used if idle.memory and not (list_says_all and sight.unified_memory) else None
        self._drift = _DRIFT_BESIDE_A_LIST if list_says_all else _DRIFT
        self._pids_are_the_drivers = sight.pids_are_the_drivers
        self._overheads: dict[frozenset[int], int] = {}  # the least that those children's contexts were seen to take

    def listed_newcomer(self, usages: Sequence[Usage], ours: OwnUsage) -> str:
        """Who has come; empty if nobody has."""
        processes = {process.pid: process for usage in usages for process in usage.processes or ()}
        strangers = [process for pid, process in processes.items() if pid not in ours.pids]
        # From another pid namespace, each of our contexts may be listed under a number that we don't know.
        unmatched = 0 if self._pids_are_the_drivers else max(0, ours.contexts - len(ours.pids & processes.keys()))
        if len(strangers) <= unmatched:
            return ""
        return "another process" if unmatched else admission.described(strangers)

    def has_unseen_newcomer(self, usages: Sequence[Usage], ours: OwnUsage, is_usual: bool = False) -> bool:
        """A job that came while we allocated looks like a part of our context, but for what that takes elsewhere."""
        memory = usages[0].memory
        if self._idle_used is None or ours.held is None or not memory or any(usage.other_probe for usage in usages):
            return False
        overhead = memory.used - self._idle_used - ours.held
        if overhead < -self._drift:  # memory that counts only once it is touched, or a child that is dying
            return False
        expected = max(0, min(overhead, self._overheads.get(ours.pids, ours.contexts * admission.LARGEST_CONTEXT)))
        least = min(expected, self._of_its_like.get(ours.contexts, expected)) if is_usual else expected
        if is_usual and ours.pids not in self._overheads:  # a later reading may be of a context that is half freed
            self._of_its_like[ours.contexts] = least
        self._overheads[ours.pids] = expected = least
        return overhead > expected + self._drift + ours.held * _PAGE_TABLES


class GpuWatcher:
    def __init__(
        self, monitor: Monitor, idle: Facts, trials: Sequence[QualifyTarget], procfs: Path, own_job: str
    ) -> None:
        """`idle` are the facts by which the trials were let in."""
        self._monitor, self._own_job = monitor, own_job
        self._past: deque[tuple[float, Mapping[str, OpenContext]]] = deque([(0.0, {})], maxlen=_REMEMBERED)
        self._watched: dict[str, _Watched] = {}
        sight = Visibility(host.lists_every_process(procfs), host.in_host_pid_namespace(), idle.machine.unified_memory)
        self._in_own_passes: set[str] = set()
        self.busy_cards: set[str] = set()  # the addresses of those that others have used at any time in the run
        least: dict[tuple[str, str], dict[int, int]] = {}
        for trial in trials:
            gpu = idle.gpu(trial.gpu.address)
            assert gpu and gpu.poll
            usage = gpu.poll.targets()[trial.instance]
            lookout = JobDetector(usage, sight, least.setdefault((trial.gpu.name, trial.setting.mig_profile), {}))
            sharing = admission.sharing_memory(gpu.poll, trial.instance)
            self._watched[trial.uuid] = _Watched(
                trial, sharing, lookout, HealthReadingsLog(gpu, idle, time.monotonic())
            )

    def why_give_way(self, holdings: Mapping[str, OpenContext], stages: Mapping[str, Stage]) -> str:
        """Takes in the latest readings. Empty while the GPUs are still ours alone."""
        now, facts = time.monotonic(), self._monitor.refresh()
        self.note(holdings)
        self._in_own_passes = {uuid for uuid, stage in stages.items() if stage != "peers"}
        self.busy_cards |= surroundings.busy_cards(facts, self._watched)
        reasons = []
        for uuid, watched in self._watched.items():
            if gpu := facts.gpu(watched.trial.gpu.address):
                watched.log.note(gpu, facts, is_computing=uuid in holdings and stages.get(uuid) == "compute")
                reasons.append(self._why_leave(watched, gpu, uuid in holdings, now))
        return next((reason.message for reason in reasons if reason), "")

    async def why_no_context(self, uuid: str, holdings: Callable[[], Mapping[str, OpenContext]]) -> str | None:
        """After a fresh poll: empty if it is still free, and None if NVML doesn't answer for it."""
        watched = self._watched[uuid]
        address, asked_at = watched.trial.gpu.address, time.monotonic()
        while await self._monitor.look(address):
            gpu, now = self._monitor.refresh().gpu(address), time.monotonic()
            if not (gpu and gpu.poll):
                break
            self.note(holdings())
            reason = self._why_leave(watched, gpu, by_memory_too=True, now=now, lingering=0)
            if not reason:
                return ""
            if now - asked_at > reason.ends_within:
                return reason.message
            await asyncio.sleep(_LOOK_AGAIN)  # it may be what our last child left
        return None

    async def last_readings(self, timeout: float) -> dict[str, HealthReadings]:
        """Once the children have ended, so that the errors of their last moments count too. 0 asks for none."""
        since = time.monotonic() if timeout else 0
        addresses = {watched.trial.gpu.address for watched in self._watched.values()}
        looks = [asyncio.create_task(self._monitor.look(address)) for address in addresses]
        await asyncio.wait(looks, timeout=timeout)
        for look in looks:
            look.cancel()
        self.why_give_way({}, {})
        return self.readings(since)

    def readings(self, since: float = 0) -> dict[str, HealthReadings]:
        return {uuid: watched.log.vitals(since) for uuid, watched in self._watched.items()}

    def note(self, holdings: Mapping[str, OpenContext]) -> None:
        self._past.append((time.monotonic(), holdings))

    def hottest(self) -> float | None:
        return max(filter(None, (watched.log.temperature for watched in self._watched.values())), default=None)

    def _why_leave(
        self, watched: _Watched, gpu: Gpu, by_memory_too: bool, now: float, lingering: float = _LINGERING
    ) -> _ReasonToLeave | None:
        trial, poll = watched.trial, gpu.poll
        if given := admission.given_to_others(gpu, trial.instance, self._own_job):
            return _ReasonToLeave(f"{trial} was given to {given}")
        if not poll:
            return None
        if now - poll.at > self._monitor.policy.poll_timeout:
            # No job can start on a GPU that is lost, and the other GPUs' run should not be lost with it.
            is_blind = by_memory_too and not watched.log.has_seen_it_fail
            return _ReasonToLeave(f"NVML no longer says who uses {trial}") if is_blind else None
        if not (usages := watched.usages(poll)):
            return _ReasonToLeave(f"the MIG instances of {trial.gpu} were changed")
        ours = self._footprint(watched, poll.at - poll.took - lingering)
        if newcomer := watched.lookout.listed_newcomer(usages, ours):
            return _ReasonToLeave(f"{newcomer} came to {trial}")
        is_usual = trial.uuid in self._in_own_passes  # the child that joins the peers has other things in its contexts
        if by_memory_too and watched.lookout.has_unseen_newcomer(usages, ours, is_usual):
            return _ReasonToLeave(f"a process that can't be seen came to {trial}", _FREED_WITHIN)
        return None

    def _footprint(self, watched: _Watched, since: float) -> OwnUsage:
        uuids = [target or watched.trial.gpu.uuid for target in watched.sharing]
        moments = []
        for at, holdings in reversed(self._past):
            moments.append(OwnUsage.of([holdings[uuid] for uuid in uuids if uuid in holdings]))
            if at < since:
                break
        return OwnUsage.over(moments)
