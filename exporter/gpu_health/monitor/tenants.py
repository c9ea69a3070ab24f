"""Tracks the tenants of a GPU: the jobs and pods that are on the GPU, or have just left it.

Tenants that have left matter because an Xid often ends its process before the kernel's record is read.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from gpu_health.model.facts import Owner, Process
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
class _Stay:
    """The time that one tenant has spent on the GPU."""

    since: float
    pids: tuple[int, ...] = ()  # the tenant's latest pids; empty if it was allocated the GPU but ran nothing
    until: float | None = None


class Tenants:
    """The current and recent tenants of one GPU."""

    def __init__(self, saved: Iterable[SavedTenant], stale_after: float) -> None:
        self._stays = {tenant.owner: _Stay(tenant.since, tenant.pids) for tenant in saved}
        self._stale_after = stale_after
        self._seen_at: float | None = None
        self._last: tuple[Sequence[Process], Sequence[Owner]] | None = None

    def resume(self, still_running: Iterable[Owner], stopped_at: float, now: float) -> None:
        """Updates the saved tenants after a restart.

        A tenant that has ended meanwhile is assumed to have left at `stopped_at`, when the previous daemon stopped.
        """
        running = set(still_running)
        for owner, stay in self._stays.items():
            stay.until = None if owner in running else stopped_at
        self._seen_at = now

    def update(self, processes: Sequence[Process], allocations: Sequence[Owner], at: float) -> None:
        """Records who is on the GPU at a poll, from the GPU's processes and allocations."""
        before, self._seen_at = at if self._seen_at is None else self._seen_at, at
        if (processes, allocations) == self._last:
            return
        self._last = processes, allocations
        present: dict[Owner, list[int]] = {}
        for process in processes:
            if not process.mps_server:  # an MPS server works for all of its clients, so it is not a tenant
                present.setdefault(job_or_pod(process.owner), []).append(process.pid)
        for given in map(job_or_pod, allocations):
            if not any(_is_same(given, owner) for owner in present):
                present[given] = []
        for owner, stay in list(self._stays.items()):
            if owner in present:
                continue
            if stay.until is None:
                stay.until = min(at, before + self._stale_after)
            # The same pod appears as a new owner once the kubelet has given the pod's name.
            is_renamed = any(_is_same(owner, other) for other in present)
            if is_renamed or at - stay.until > _REMEMBERED_FOR or len(self._stays) > _MAX_STAYS:
                del self._stays[owner]
        for owner, pids in itertools.islice(present.items(), _MAX_STAYS):
            stay = self._stays.setdefault(owner, _Stay(max(before, at - self._stale_after)))
            departed = [pid for pid in stay.pids if pid not in pids]
            stay.pids, stay.until = tuple(departed + pids)[-_MAX_PIDS:], None

    def owner_of(self, pid: int) -> Owner | None:
        """Returns the owner of a pid: NOBODY if the process is in no job or pod, and None if it was never seen."""
        return next((owner for owner, stay in reversed(self._stays.items()) if pid in stay.pids), None)

    def at(self, when: float) -> tuple[Owner, ...]:
        """Returns the tenants at the given time. If there were none, returns the tenants that had just left."""
        # If the GPU stops answering, nothing shows when a tenant leaves. So the current tenants count as present only
        # until `stale_after` seconds after the last poll.
        known_until = (self._seen_at or 0) + self._stale_after
        ends = {
            owner: known_until if stay.until is None else stay.until
            for owner, stay in self._stays.items()
            if owner != NOBODY and stay.since <= when
        }
        present = [owner for owner, end in ends.items() if when <= end]
        return tuple(present or [owner for owner, end in ends.items() if when <= end + JUST_LEFT])[:MAX_OWNERS]

    def hit_by(self, when: float, culprit: Owner | None, hits_everyone: bool) -> tuple[Owner, ...]:
        """Returns the tenants that an Xid hit. `culprit` owns the process that the kernel's record names, if any."""
        if culprit is None:
            return self.at(when)
        # Only the culprit is hit. If the culprit's cgroup shows no job or pod, the Xid is tied to the tenants that were
        # allocated the GPU and have no known process.
        if not hits_everyone:
            given = (owner for owner in self.at(when) if not self._stays[owner].pids)
            return tuple(given) if culprit == NOBODY else (culprit,)
        others = (owner for owner in self.at(when) if not _is_same(owner, culprit))
        return tuple(owner for owner in (culprit, *others) if owner != NOBODY)[:MAX_OWNERS]

    def saved(self) -> tuple[SavedTenant, ...]:
        stays = ((owner, stay) for owner, stay in self._stays.items() if stay.until is None and owner != NOBODY)
        return tuple(SavedTenant(owner, stay.since, stay.pids) for owner, stay in stays)


def _is_same(one: Owner, other: Owner) -> bool:
    """Says whether two owners are the same job or pod.

    The two may differ in their fields, because a cgroup gives a pod's uid and the kubelet gives the pod's name.
    """
    if one.pod_uid and other.pod_uid:
        return one.pod_uid == other.pod_uid
    return replace(one, pod_uid="") == replace(other, pod_uid="") and bool(one.slurm_job or one.pod_name)
