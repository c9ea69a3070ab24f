"""Watches the GPUs while they are tested: their readings, and whether a job has come to one of them."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpu_health.children.stress.measurements import OpenContext, Stage
from gpu_health.model.facts import MIB, Facts, Gpu, Poll, Usage
from gpu_health.model.verdicts import Verdict
from gpu_health.monitor.monitor import Monitor
from gpu_health.qualify import admission, conditions, health, surroundings
from gpu_health.qualify.counters import CounterLog
from gpu_health.qualify.model import HealthReadings, QualifyTarget
from gpu_health.qualify.readings import HealthReadingsLog
from gpu_health.sources import host

# The memory in use may grow by this much before the growth counts as a job. A job's context takes more than this. The
# test's own context grows by less than this when it launches kernels.
_DRIFT = 128 * MIB
# This replaces _DRIFT where the process list shows every job, because the memory is then only a second check.
_DRIFT_WITH_FULL_LIST = 448 * MIB
_PAGE_TABLES = 1 / 512  # the share of allocated memory that page tables add, with the smallest pages
# How many records of the test's own contexts are kept. They cover one minute, which is longer than any poll stays
# valid.
_HISTORY_LENGTH = 600
_LINGERING = 0.5  # seconds for which the driver may still list a child that has ended
_UNLISTED_WITHIN = 3.0  # seconds after which the driver has certainly stopped listing that child
_FREED_WITHIN = 15.0  # seconds after which the child's memory is free; the driver wipes it first
_RETRY_INTERVAL = 0.1
_NEIGHBOURS_ANSWER_WITHIN = 1.0  # seconds; a GPU that is not under test must not delay the end for long


class Visibility(NamedTuple):
    """What this process can see of the other processes on a GPU."""

    lists_every_process: bool
    pids_are_the_drivers: bool
    unified_memory: bool = False


class OwnUsage(NamedTuple):
    """What the test's own children use in the memory of one GPU or GPU instance."""

    pids: frozenset[int] = frozenset()
    contexts: int = 0
    held: int | None = 0  # bytes that the children allocated, without the contexts' own memory; None while changing

    @classmethod
    def of(cls, open_contexts: Sequence[OpenContext]) -> OwnUsage:
        held = sum(each.bytes for each in open_contexts) if all(each.steady for each in open_contexts) else None
        return cls(frozenset(each.pid for each in open_contexts), len(open_contexts), held)

    @classmethod
    def over(cls, moments: Sequence[OwnUsage]) -> OwnUsage:
        """Combines the usage at several moments into the most that a poll at any of these moments could have seen."""
        return cls(
            frozenset().union(*(moment.pids for moment in moments)),
            max(moment.contexts for moment in moments),
            moments[0].held if len(set(moments)) == 1 else None,
        )


class _ReasonToStop(NamedTuple):
    message: str
    # The cause may be a child of the test that has just ended. If so, the reason goes away within this many seconds.
    ends_within: float = _UNLISTED_WITHIN


class _Watched(NamedTuple):
    """One target, with the objects that watch it."""

    target: QualifyTarget
    sharing: list[str]  # the instances that share the target's memory
    detector: JobDetector
    log: HealthReadingsLog

    def usages(self, poll: Poll) -> list[Usage]:
        targets = poll.targets()
        return [targets[instance] for instance in self.sharing if instance in targets]


class JobDetector:
    """Detects a job on a GPU under test, and does not mistake the test's own children for a job.

    The detector reads the process list. That list can hide processes, so the detector also checks the memory in use. In
    the methods, `usages` has the usage of the GPU, or of each MIG instance that shares the target's memory.
    """

    def __init__(self, idle: Usage, visibility: Visibility, shared_overheads: dict[int, int] | None = None) -> None:
        """Takes the usage of the idle GPU as the baseline.

        An overhead is the memory that the test's contexts take by themselves. The detectors of identical GPUs share
        `shared_overheads`. For each number of contexts, it has the smallest overhead seen on any of those GPUs.
        """
        self._shared_overheads = {} if shared_overheads is None or idle.other_probe else shared_overheads
        list_says_all = visibility.lists_every_process and idle.processes is not None
        # With unified memory, the host's page cache changes the memory in use, so a complete process list is used
        # alone.
        self._idle_used = (
            idle.memory.used if idle.memory and not (list_says_all and visibility.unified_memory) else None
        )
        self._drift = _DRIFT_WITH_FULL_LIST if list_says_all else _DRIFT
        self._pids_are_the_drivers = visibility.pids_are_the_drivers
        # The smallest overhead seen so far, by the pids of the children that had the contexts.
        self._overheads: dict[frozenset[int], int] = {}

    def listed_newcomer(self, usages: Sequence[Usage], own: OwnUsage) -> str:
        """Describes the listed processes that are not the test's own, or returns "" if there are none."""
        processes = {process.pid: process for usage in usages for process in usage.processes or ()}
        strangers = [process for pid, process in processes.items() if pid not in own.pids]
        # In another pid namespace, each of the test's contexts may be listed under an unknown pid.
        unmatched = 0 if self._pids_are_the_drivers else max(0, own.contexts - len(own.pids & processes.keys()))
        if len(strangers) <= unmatched:
            return ""
        return "another process" if unmatched else admission.describe_processes(strangers)

    def has_unseen_newcomer(self, usages: Sequence[Usage], own: OwnUsage, is_usual: bool = False) -> bool:
        """Says whether more memory is in use than the test explains, which means that a hidden job has started.

        If a job starts while the test allocates memory, the job's memory looks like a part of the test's context. Such
        a job shows only when the context is compared with one on an identical GPU, or in an earlier round. That
        comparison is made only if `is_usual` is true, which means that the contexts are those of the single-GPU passes.
        """
        memory = usages[0].memory
        if self._idle_used is None or own.held is None or not memory or any(usage.other_probe for usage in usages):
            return False
        overhead = memory.used - self._idle_used - own.held
        if overhead < -self._drift:  # Some memory counts only once it is touched, or a child is exiting.
            return False
        expected = max(0, min(overhead, self._overheads.get(own.pids, own.contexts * admission.LARGEST_CONTEXT)))
        least = min(expected, self._shared_overheads.get(own.contexts, expected)) if is_usual else expected
        # Share only the first reading of these children. A later one may show a half-freed context, which is too small.
        if is_usual and own.pids not in self._overheads:
            self._shared_overheads[own.contexts] = least
        self._overheads[own.pids] = expected = least
        return overhead > expected + self._drift + own.held * _PAGE_TABLES


class GpuWatcher:
    """Collects the readings of all targets during a run, and says when the run must stop for a job."""

    def __init__(
        self, monitor: Monitor, idle: Facts, targets: Sequence[QualifyTarget], procfs: Path, own_job: str
    ) -> None:
        """Starts from `idle`, the facts from before the test, which showed that the targets were free."""
        self._monitor, self._own_job = monitor, own_job
        self._context_history: deque[tuple[float, Mapping[str, OpenContext]]] = deque(
            [(0.0, {})], maxlen=_HISTORY_LENGTH
        )
        self._watched: dict[str, _Watched] = {}
        visibility = Visibility(
            host.lists_every_process(procfs), host.in_host_pid_namespace(), idle.machine.unified_memory
        )
        self._in_own_passes: set[str] = set()
        # The addresses of the cards that had other work at any time in the run.
        self.busy_cards: set[str] = set()
        # Every card is followed, also those that are not tested, because an NVLink has two ends.
        self._counters = {
            gpu.identity.address: (gpu.identity, CounterLog(gpu.poll, health.lost_links(gpu)))
            for gpu in idle.gpus
            if gpu.poll
        }
        self._silent_link_ends: set[str] = set()  # the cards with NVLinks for which NVML stopped answering
        least: dict[tuple[str, str], dict[int, int]] = {}
        for target in targets:
            gpu = idle.gpu(target.gpu.address)
            assert gpu and gpu.poll
            usage = gpu.poll.targets()[target.instance]
            detector = JobDetector(
                usage, visibility, least.setdefault((target.gpu.name, target.setting.mig_profile), {})
            )
            sharing = admission.sharing_memory(gpu.poll, target.instance)
            self._watched[target.uuid] = _Watched(
                target, sharing, detector, HealthReadingsLog(gpu, idle, time.monotonic())
            )

    def why_interrupt(self, open_contexts: Mapping[str, OpenContext], stages: Mapping[str, Stage]) -> str:
        """Records the latest readings, and says why the run must stop. Returns "" while only the test uses the GPUs."""
        now, facts = time.monotonic(), self._monitor.refresh()
        self.note(open_contexts)
        self._in_own_passes = {uuid for uuid, stage in stages.items() if stage != "peers"}
        self.busy_cards |= surroundings.busy_cards(facts, self._watched)
        for address, (_, counters) in self._counters.items():
            if (gpu := facts.gpu(address)) and gpu.poll:
                counters.note(gpu.poll)
            if (not gpu or gpu.trouble) and counters.had_nvlinks:
                self._silent_link_ends.add(address)
        reasons = []
        for uuid, watched in self._watched.items():
            if gpu := facts.gpu(watched.target.gpu.address):
                watched.log.note(gpu, facts, is_computing=uuid in open_contexts and stages.get(uuid) == "compute")
                reasons.append(self._why_stop(watched, gpu, uuid in open_contexts, now))
        return next((reason.message for reason in reasons if reason), "")

    async def why_no_context(self, uuid: str, open_contexts: Callable[[], Mapping[str, OpenContext]]) -> str | None:
        """Polls the GPU again, and says why the test must not create a context on it.

        Returns "" if the GPU is still free, and None if NVML does not answer for it.
        """
        watched = self._watched[uuid]
        address, asked_at = watched.target.gpu.address, time.monotonic()
        while await self._monitor.poll_now(address):
            gpu, now = self._monitor.refresh().gpu(address), time.monotonic()
            if not (gpu and gpu.poll):
                break
            self.note(open_contexts())
            reason = self._why_stop(watched, gpu, by_memory_too=True, now=now, lingering=0)
            if not reason:
                return ""
            if now - asked_at > reason.ends_within:
                return reason.message
            # The cause may be the test's last child, which the driver is still removing.
            await asyncio.sleep(_RETRY_INTERVAL)
        return None

    async def last_readings(self, timeout: float) -> dict[str, HealthReadings]:
        """Polls each GPU once more and returns its readings. A timeout of 0 does not wait for the polls.

        Call this after the children have ended, so that the errors of their last moments count too.
        """
        since = time.monotonic() if timeout else 0
        addresses = {watched.target.gpu.address for watched in self._watched.values()}
        polls = {address: asyncio.create_task(self._monitor.poll_now(address)) for address in self._counters}
        await asyncio.wait([polls[address] for address in addresses], timeout=timeout)
        await asyncio.wait(polls.values(), timeout=min(timeout, _NEIGHBOURS_ANSWER_WITHIN))
        for poll in polls.values():
            poll.cancel()
        self.why_interrupt({}, {})
        return self.readings(since)

    def readings(self, since: float = 0) -> dict[str, HealthReadings]:
        counters = {address: log.findings() for address, (_, log) in self._counters.items()}
        troubled = [
            gpu
            for address, (gpu, _) in self._counters.items()
            if address in self._silent_link_ends or any(each.part == "nvlink" for each in counters[address].excesses)
        ]
        return {
            uuid: replace(
                watched.log.readings(since),
                counters=counters[watched.target.gpu.address],
                other_end=health.other_end(watched.target, troubled, in_job=bool(self._own_job)),
            )
            for uuid, watched in self._watched.items()
        }

    def verdict_after_a_pass(self) -> Verdict:
        return conditions.verdict_after_a_pass(self._monitor.refresh(), self._monitor.policy, time.monotonic())

    def note(self, open_contexts: Mapping[str, OpenContext]) -> None:
        """Records which contexts the test has open now, to compare with later polls."""
        self._context_history.append((time.monotonic(), open_contexts))

    def hottest(self) -> float | None:
        return max(filter(None, (watched.log.temperature for watched in self._watched.values())), default=None)

    def _why_stop(
        self, watched: _Watched, gpu: Gpu, by_memory_too: bool, now: float, lingering: float = _LINGERING
    ) -> _ReasonToStop | None:
        target, poll = watched.target, gpu.poll
        if given := admission.given_to_others(gpu, target.instance, self._own_job):
            return _ReasonToStop(f"{target} was given to {given}")
        if not poll:
            return None
        if now - poll.at > self._monitor.policy.poll_timeout:
            # The polls of this GPU have stopped. If the GPU has failed, no job can start on it, so the test of the
            # other GPUs continues.
            is_blind = by_memory_too and not watched.log.has_seen_it_fail
            return _ReasonToStop(f"NVML no longer says who uses {target}") if is_blind else None
        if not (usages := watched.usages(poll)):
            return _ReasonToStop(f"the MIG instances of {target.gpu} were changed")
        own = self._own_usage(watched, poll.at - poll.took - lingering)
        if newcomer := watched.detector.listed_newcomer(usages, own):
            return _ReasonToStop(f"{newcomer} appeared on {target}")
        is_usual = target.uuid in self._in_own_passes  # The contexts of the peer child have a different size.
        if by_memory_too and watched.detector.has_unseen_newcomer(usages, own, is_usual):
            return _ReasonToStop(f"a process that can't be seen appeared on {target}", _FREED_WITHIN)
        return None

    def _own_usage(self, watched: _Watched, since: float) -> OwnUsage:
        """Returns the most that the test's own children used in the target's memory at any time from `since` on."""
        uuids = [instance or watched.target.gpu.uuid for instance in watched.sharing]
        moments = []
        for at, open_contexts in reversed(self._context_history):
            moments.append(OwnUsage.of([open_contexts[uuid] for uuid in uuids if uuid in open_contexts]))
            if at < since:
                break
        return OwnUsage.over(moments)
