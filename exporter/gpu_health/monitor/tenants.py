"""Tracks the tenants of a GPU: the jobs and pods that are on the GPU, or have just left it.

A Slurm job is a tenant from its Prolog to its Epilog. Any job or pod is also a tenant while it has a process on the
GPU, or has been allocated the GPU. Tenants that have left matter because an Xid often ends its process before the
kernel's record is read.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_health.model.facts import Owner, Process
from gpu_health.monitor.job_starts import SMALLEST_CONTEXT
from gpu_health.monitor.state_format import SavedTenant

MAX_OWNERS = 16  # the most jobs or pods that one event is tied to
JUST_LEFT = 15.0  # the seconds after leaving a GPU in which a tenant has "just left"
_MAX_STAYS, _MAX_PIDS = 128, 16  # the most tenants kept for one GPU, and the most pids kept for one tenant
# A kernel record that names a pid may arrive this many seconds after that process left the GPU.
_REMEMBERED_FOR = 600.0
NOBODY = Owner()  # the owner of a process that is in no job or pod


def job_or_pod(owner: Owner) -> Owner:
    """Returns the owner without the user name and the process name, which are never stored."""
    return Owner(owner.slurm_job, owner.pod_uid, owner.pod_namespace, owner.pod_name)


@dataclass
class Stay:
    """The time that one tenant has spent on the GPU."""

    since: float
    pids: tuple[int, ...] = ()  # the tenant's latest pids; empty if it was allocated the GPU but ran nothing
    until: float | None = None
    gone_by: float = 0  # If the tenant left while no daemon ran, `until` is a guess, and this is the latest time.
    is_listed: bool = False  # whether the last poll showed a process or an allocation of the tenant
    is_allocated: bool = False  # whether the GPU was given to the tenant
    is_held: bool = False  # whether the job's Prolog has begun, and its Epilog has not
    is_released: bool = False  # whether the job's Epilog has begun, so that `until` is exact
    has_context: bool = False  # whether a process of the tenant has had enough memory for a whole CUDA context
    memory: int = 0  # the bytes that the tenant's processes used at the last poll
    starting_since: float | None = None  # since when the tenant has had only processes without a whole context


class XidOwners(NamedTuple):
    """The jobs or pods that an Xid hit."""

    owners: tuple[Owner, ...] = ()
    is_certain: bool = True  # False if a process of someone else may have raised the Xid


class Tenants:
    """The current and recent tenants of one GPU."""

    def __init__(self, saved: Iterable[SavedTenant], stale_after: float, now: float) -> None:
        self.stays = {tenant.owner: Stay(tenant.since, tenant.pids, is_listed=True) for tenant in saved}
        self._stale_after = stale_after
        self.polled_at = self.polled_before = now  # the times of the last two polls
        self._has_been_polled = False
        self._mps_servers: set[int] = set()
        self._memory = 0  # the bytes that all tenants used at the last poll
        self._last: tuple[Sequence[Process], Sequence[Owner]] | None = None

    def resume(self, still_running: Iterable[Owner], stopped_at: float, now: float) -> None:
        """Updates the saved tenants after a restart.

        A tenant that has ended meanwhile is assumed to have left at `stopped_at`, when the previous daemon stopped.
        """
        running = set(still_running)
        for owner, stay in self.stays.items():
            if owner not in running:
                stay.until, stay.gone_by, stay.is_listed = stopped_at, now, False

    def update(self, processes: Sequence[Process], allocations: Sequence[Owner], at: float) -> None:
        """Records who is on the GPU at a poll, from the GPU's processes and allocations."""
        before = self.polled_before = self.polled_at
        # Whoever is there at the first poll came at an unknown time, so the stay must not begin after the daemon did.
        came_after = max(before, at - self._stale_after) if self._has_been_polled else min(before, at)
        self.polled_at, self._has_been_polled = at, True
        if (processes, allocations) == self._last:
            return
        self._last = processes, allocations
        # An MPS server works for all of its clients, so it is not a tenant.
        self._mps_servers = {process.pid for process in processes if process.mps_server} or self._mps_servers
        smallest_context = 0 if self._mps_servers else SMALLEST_CONTEXT  # The server holds its clients' contexts.
        present: dict[Owner, list[Process]] = {}
        for process in (process for process in processes if not process.mps_server):
            present.setdefault(job_or_pod(process.owner), []).append(process)
        for given in map(job_or_pod, allocations):
            if not any(_is_same(given, owner) for owner in present):
                present[given] = []
        for owner, stay in list(self.stays.items()):
            if owner in present:
                continue
            stay.is_listed, stay.starting_since, stay.memory = False, None, 0
            if stay.until is None and not stay.is_held:
                stay.until = min(at, before + self._stale_after)
            # The same pod appears as a new owner once the kubelet has given the pod's name.
            if any(_is_same(owner, other) for other in present):
                del self.stays[owner]
        self._forget_old_stays(at)
        self._memory = sum(each.memory or 0 for own in present.values() for each in own)
        for owner, own in itertools.islice(present.items(), _MAX_STAYS):
            stay, pids = self.stays.setdefault(owner, Stay(came_after)), [process.pid for process in own]
            departed = [pid for pid in stay.pids if pid not in pids]
            stay.pids, stay.until, stay.is_listed = tuple(departed + pids)[-_MAX_PIDS:], None, True
            stay.memory = sum(each.memory or 0 for each in own)
            stay.is_allocated |= any(_is_same(job_or_pod(given), owner) for given in allocations)
            stay.has_context |= any(each.memory is None or each.memory >= smallest_context for each in own)
            stay.starting_since = None if stay.has_context or not own else stay.starting_since or at

    def hold(self, job: Owner, at: float) -> None:
        """Records that the job's Prolog began at this time."""
        self._forget_old_stays(at)
        stay = self.stays.setdefault(job, Stay(at))
        stay.since, stay.until, stay.gone_by = min(stay.since, at), None, 0
        stay.is_allocated, stay.is_held, stay.is_released = True, True, False

    def forget_earlier_run(self, job: Owner, at: float) -> None:
        """Forgets the job's stay if it ended before this time, because a requeued job may come to the node again."""
        if (stay := self.stays.get(job)) and stay.until is not None and max(stay.until, stay.gone_by) < at:
            del self.stays[job]

    def release(self, job_id: str, at: float) -> None:
        """Records that the job had ended at this time. A process that the job has left behind stays a tenant."""
        for owner, stay in self.stays.items():
            if owner.slurm_job == job_id and stay.since <= at and not stay.is_released:
                stay.until = max(at, self.polled_at) if stay.is_listed and self._has_been_polled else at
                stay.is_held, stay.is_released, self._last = False, True, None

    def _forget_old_stays(self, now: float) -> None:
        for owner, stay in list(self.stays.items()):
            if stay.until is not None and (now - stay.until > _REMEMBERED_FOR or len(self.stays) > _MAX_STAYS):
                del self.stays[owner]

    def owner_of(self, pid: int) -> Owner | None:
        """Returns the owner of a pid: NOBODY if the process is in no job or pod, and None if it was never seen."""
        return next((owner for owner, stay in reversed(self.stays.items()) if pid in stay.pids), None)

    def memory_of_others(self, stay: Stay) -> int:
        """Returns the bytes that processes use which certainly do not belong to the tenant of this stay."""
        # A process in no job may be the tenant's own, unless the tenant's processes can be recognised.
        doubtful = self.stays[NOBODY].memory if NOBODY in self.stays and not stay.pids else 0
        return self._memory - stay.memory - doubtful

    def _ends(self, when: float) -> Iterator[tuple[Owner, float]]:
        """Yields each tenant that had come by the given time, and when that tenant left."""
        # If the GPU stops answering, nothing shows when a tenant leaves. So the current tenants count as present only
        # until `stale_after` seconds after the last poll.
        known_until = self.polled_at + self._stale_after
        for owner, stay in self.stays.items():
            if stay.since <= when:
                yield owner, math.inf if stay.is_held else known_until if stay.until is None else stay.until

    def present(self, when: float) -> list[Owner]:
        """Returns the jobs and pods that were on the GPU at the given time."""
        return [owner for owner, end in self._ends(when) if when <= end and owner != NOBODY]

    def at(self, when: float, earliest: float = math.inf) -> tuple[Owner, ...]:
        """Returns the tenants that an event hit. If there were none, returns the tenants that had just left.

        `earliest` is given for an event whose time is not exact: it happened between that time and `when`.
        """
        ends = {owner: end for owner, end in self._ends(when) if owner != NOBODY}
        present = [owner for owner, end in ends.items() if when <= end or earliest < end]
        just_left = (owner for owner, end in ends.items() if when <= end + JUST_LEFT)
        return tuple(present or [owner for owner in just_left if not self.stays[owner].is_released])[:MAX_OWNERS]

    def hit_by(self, when: float, pid: int | None, culprit: Owner | None, hits_everyone: bool) -> XidOwners:
        """Returns the tenants that an Xid hit. `culprit` owns the process `pid` of the kernel's record, if known."""
        tenants = self.at(when)
        if culprit is None or pid in self._mps_servers:
            has_strangers = any(owner == NOBODY and when <= end + JUST_LEFT for owner, end in self._ends(when))
            # A process that no poll has seen is taken to be the tenant's only if the GPU was given to that tenant.
            is_known = not pid or pid in self._mps_servers or all(self.stays[each].is_allocated for each in tenants)
            return XidOwners(tenants, is_certain=not tenants or (is_known and not has_strangers))
        if hits_everyone:
            others = (owner for owner in tenants if not _is_same(owner, culprit))
            return XidOwners(tuple(owner for owner in (culprit, *others) if owner != NOBODY)[:MAX_OWNERS])
        if culprit != NOBODY:
            return XidOwners((culprit,))
        # The culprit's cgroup shows no job or pod. It may still belong to a tenant that has no known process.
        unseen = tuple(owner for owner in tenants if not self.stays[owner].pids)
        return XidOwners(unseen, is_certain=not unseen)

    def saved(self) -> tuple[SavedTenant, ...]:
        stays = ((owner, stay) for owner, stay in self.stays.items() if stay.until is None and owner != NOBODY)
        return tuple(SavedTenant(owner, stay.since, stay.pids) for owner, stay in stays)


def _is_same(one: Owner, other: Owner) -> bool:
    """Says whether two owners are the same job or pod.

    The two may differ in their fields, because a cgroup gives a pod's uid and the kubelet gives the pod's name.
    """
    if one.pod_uid and other.pod_uid:
        return one.pod_uid == other.pod_uid
    return replace(one, pod_uid="") == replace(other, pod_uid="") and bool(one.slurm_job or one.pod_name)
