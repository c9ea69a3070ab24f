"""Records what the history needs to answer for one job or pod: when it was here, and what it met on its GPUs.

An event that begins under a job names that job itself. The entries made here are for everything else: a condition that
was already there, a start that may have hung, and a job that the Prolog stopped.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from gpu_health.common.text import printable, size
from gpu_health.history import findings
from gpu_health.history.changes import is_serious
from gpu_health.history.entries import Entry, Finding, JobStay
from gpu_health.history.pending import PendingEntries, RepeatedEntry
from gpu_health.model import xids
from gpu_health.model.facts import NODE, Gpu, Owner
from gpu_health.model.job_notices import JobNotice
from gpu_health.model.snapshot import Snapshot
from gpu_health.model.verdicts import Condition, GpuVerdict
from gpu_health.monitor.faults import Moment, ReceivedXid
from gpu_health.monitor.node import NodeState
from gpu_health.monitor.tenants import MAX_OWNERS, NOBODY, Stay
from gpu_health.verdict import cuda_rules

_MAX_STOP_CAUSES, _LONGEST_MESSAGE = 16, 1024
_LARGE_SHARE = 0.1  # of the memory of a GPU


class _Subject(NamedTuple):
    """What an entry is about. A tenant gets one entry for each subject."""

    owner: Owner
    address: str
    reason: str
    # An entry about the "start" is withdrawn if the doubt ends while the tenant is still there. An entry about a GPU
    # that "may" be the job's is withdrawn once the job turns out to have other GPUs.
    doubt: Literal["", "start", "may"] = ""


class _Encounter(NamedTuple):
    """Something that a tenant has met."""

    subject: _Subject
    finding: Finding
    summary: str
    detail: str = ""


class JobRecorder:
    """Adds the stays and the entries of jobs and pods to `pending`."""

    def __init__(self, node: NodeState, pending: PendingEntries, boot_id: str, longest_start: float) -> None:
        """A process that has no whole context after `longest_start` seconds may have hung."""
        self._node, self._pending, self._boot_id, self._longest_start = node, pending, boot_id, longest_start
        self._stays: dict[Owner, tuple[str, float, float]] = {}  # the key, start and end that were last recorded
        self._recorded: dict[_Subject, RepeatedEntry | None] = {}  # None if another entry names the tenant

    def start_over(self) -> None:
        """Records everything again, because the history file is new."""
        self._stays, self._recorded = {}, {}

    def hit_by(self, found: Condition, gpu: Gpu | None, snapshot: Snapshot) -> tuple[Owner, ...]:
        """Returns the jobs and pods that were there when a condition of this GPU, or of the node, began."""
        facts = snapshot.facts
        began = snapshot.at if found.since is None else found.since
        is_exact = any(fault.first_at == began for fault in (*facts.faults, *(gpu.faults if gpu else ())))
        silent = {each.identity.address for each in facts.gpus if each.trouble or facts.driver.trouble}
        owners: list[Owner] = []
        for address, tenants in self._node.tenants.by_address.items():
            if not gpu or address == gpu.identity.address != NODE:
                # A condition that a poll has found began at some time after the last poll that was still good.
                last_good_poll = tenants.polled_at if address in silent else tenants.polled_before
                owners += tenants.at(began, math.inf if is_exact or address == NODE else last_good_poll)
        return tuple(dict.fromkeys(owners))[: 4 * MAX_OWNERS]

    def note_tied(self, owners: Iterable[Owner], address: str, reasons: Iterable[str]) -> None:
        """Notes that another entry has already tied these conditions to these tenants."""
        self._recorded |= {_Subject(owner, address, reason): None for reason in reasons for owner in owners}

    def stopped(self, notice: JobNotice, moment: Moment) -> None:
        """Records why the Prolog did not let a job start."""
        for cause in notice.causes[:_MAX_STOP_CAUSES]:
            reason, address = printable(cause.reason, 64), printable(cause.address, 32)
            entry = Entry(
                "prolog",
                moment.unix - moment.now + notice.at,
                "The Prolog did not let the job start",
                *self._node.card_in(address),
                detail=printable(cause.message, _LONGEST_MESSAGE),
                reason=reason,
                owners=(Owner(notice.job),),
                finding=findings.of_reason(reason),
            )
            self._pending.add(entry, f"prolog {self._boot_id} {notice.at!r} {address} {reason}")

    def xid(self, xid: ReceivedXid) -> None:
        """Records an Xid for the jobs that it is not tied to, but that it may have affected."""
        record, tenants = xid.record, self._node.tenants
        address, reason, detail = record.address, f"xid_{record.code}", f"{xids.summary(record.code)}."
        if xids.casts_doubt(xid.severity) and address in tenants.by_address:
            for owner in (owner for owner in tenants.of(address).present(record.at) if owner not in xid.owners):
                summary = f"Another process on the GPU had Xid {record.code}"
                self._add(_Encounter(_Subject(owner, address, reason), "unclear", summary, detail), xid.unix)
        is_someone_elses = xid.severity == "application" and xid.owners and record.pid and xid.is_certain
        for owner in () if xid.severity == "info" or is_someone_elses else tenants.unplaced(address, record.at):
            found = _Encounter(_Subject(owner, address, reason), "unclear", f"The GPU had Xid {record.code}", detail)
            self._add(_on_possible_gpu(found), xid.unix)

    def judged(self, snapshot: Snapshot) -> None:
        self._record_stays(snapshot)
        if not self._stays:
            return
        current = {found.subject: found for found in self._encounters(snapshot)}
        for found in current.values():
            self._add(found, snapshot.unix)
        for subject, run in list(self._recorded.items()):
            if run and subject.doubt and snapshot.ready and self._is_settled(subject, subject in current):
                self._pending.amend(run, run.entry, 0)
                del self._recorded[subject]

    def _is_settled(self, subject: _Subject, is_current: bool) -> bool:
        """Says whether a doubt has turned out to be unfounded."""
        owner, tenants = subject.owner, self._node.tenants
        if subject.doubt == "start":
            return not is_current and owner in self._stays and self._stays[owner][2] == math.inf
        notice, gpus = tenants.running.get(owner.slurm_job), tenants.gpus_of(owner)
        return bool(notice and len(gpus) >= max(1, notice.count) and subject.address not in gpus)

    def _add(self, found: _Encounter, unix: float) -> None:
        owner, address, reason, doubt = subject = found.subject
        if subject not in self._recorded:
            card, is_guess = self._node.card_in(address)
            entry = Entry("job", unix, found.summary, card, is_guess, found.detail, reason=reason)
            entry = replace(entry, owners=(owner,), finding=found.finding)
            # With this key, a restarted daemon finds the same entry.
            key = f"job {self._stays[owner][0]} {address} {reason} {doubt}" if owner in self._stays else ""
            self._recorded[subject] = self._pending.add(entry, key)

    def _record_stays(self, snapshot: Snapshot) -> None:
        """Records one stay for each tenant of the node, from its first GPU to its last."""
        spans: dict[Owner, tuple[float, float]] = {}
        for tenants in self._node.tenants.by_address.values():
            for owner, stay in tenants.stays.items():
                since, until = spans.get(owner, (math.inf, 0))
                end = math.inf if stay.until is None else max(stay.until, stay.gone_by)
                spans[owner] = min(since, stay.since), max(until, end)
        spans.pop(NOBODY, None)
        # A tenant that comes again after its stay has ended, such as a requeued job, starts afresh.
        recorded = {owner: stay for owner, stay in self._stays.items() if owner in spans and spans[owner][0] <= stay[2]}
        if len(recorded) < len(self._stays):
            self._recorded = {subject: run for subject, run in self._recorded.items() if subject.owner in recorded}
        self._stays = {}
        for owner, (since, until) in spans.items():
            name = owner.slurm_job or owner.pod_uid or owner.pod_name
            key, first, _ = before = recorded.get(owner) or (f"{self._boot_id[:8]} {name} {since:.3f}", since, 0)
            self._stays[owner] = key, min(first, since), until
            if self._stays[owner] != before:
                began, end = snapshot.unix_time(min(first, since)), snapshot.unix_time(until)
                sluid = self._node.tenants.sluid_of(owner.slurm_job)
                self._pending.stay(
                    JobStay(key, owner, sluid, began, end if until < math.inf else None, snapshot.unix - snapshot.at)
                )

    def _encounters(self, snapshot: Snapshot) -> Iterator[_Encounter]:
        """Yields what each current tenant has on its GPUs and on the node."""
        verdict, tenants = snapshot.verdict, self._node.tenants
        present = {address: each.present(snapshot.at) for address, each in tenants.by_address.items()}
        for found in filter(is_serious, verdict.conditions):
            for address, owners in present.items():
                for owner in owners:
                    yield from _of_condition(found, None, owner, tenants.of(address).stays[owner])
        for gpu in (gpu for gpu in verdict.gpus if gpu.gpu.identity.address):
            address = gpu.gpu.identity.address
            for owner in present.get(address, ()):
                yield from self._on_gpu(gpu, owner, tenants.of(address).stays[owner], snapshot.at)
            for owner in tenants.unplaced(address, snapshot.at):
                yield from map(_on_possible_gpu, self._on_gpu(gpu, owner, tenants.of(NODE).stays[owner], snapshot.at))

    def _on_gpu(self, judged: GpuVerdict, owner: Owner, stay: Stay, now: float) -> Iterator[_Encounter]:
        gpu = judged.gpu
        for found in filter(is_serious, judged.conditions):
            yield from _of_condition(found, gpu, owner, stay)
        memory = judged.poll.usage.memory if judged.poll and not judged.poll.mig else None
        others = self._node.tenants.of(gpu.identity.address).memory_of_others(stay)
        if memory and others > _LARGE_SHARE * memory.total:
            # A shared GPU is no fault, but it can explain why a job ran out of memory.
            subject = _Subject(owner, gpu.identity.address, "memory_full")
            yield _Encounter(subject, "nothing", f"Processes of others used {size(others)} of the GPU's memory")
        if not stay.has_context:
            yield from self._doubts_about_start(gpu, owner, stay, now)

    def _doubts_about_start(self, gpu: Gpu, owner: Owner, stay: Stay, now: float) -> Iterator[_Encounter]:
        """Yields the signs that a tenant without a CUDA context could not make one."""
        hung = _Subject(owner, gpu.identity.address, "no_context", "start")
        subject = hung._replace(reason="no_probe_context")
        # This doubt stays after the process has been killed.
        if hung in self._recorded or now - (stay.starting_since or now) > self._longest_start:
            yield _Encounter(hung, "unclear", "A process did not finish making its CUDA context")
        if failure := next(filter(None, (record.failure for record in gpu.probes.values())), None):
            yield _Encounter(subject, "unclear", "A probe could not use CUDA", f"{cuda_rules.describe(failure)}.")
        elif any(record.cut_short_seconds for record in gpu.probes.values()):
            yield _Encounter(subject, "unclear", "The Prolog's probe did not finish making its CUDA context")


def _of_condition(found: Condition, gpu: Gpu | None, owner: Owner, stay: Stay) -> Iterator[_Encounter]:
    if (finding := findings.for_tenant(found, gpu)) != "nothing":
        was_there = found.since is not None and found.since < stay.since
        summary = f"The {'GPU' if gpu else 'node'} {'already had' if was_there else 'had'} {found.reason}"
        subject = _Subject(owner, gpu.identity.address if gpu else NODE, found.reason)
        yield _Encounter(subject, finding, summary, found.message)


def _on_possible_gpu(found: _Encounter) -> _Encounter:
    """Rewords an encounter for a GPU that is not known to be the job's."""
    subject = found.subject._replace(reason=f"maybe_{found.subject.reason}", doubt=found.subject.doubt or "may")
    finding = "unclear" if found.finding == "hardware" else found.finding
    return _Encounter(subject, finding, f"{found.summary}, and the GPU may have been the job's", found.detail)
