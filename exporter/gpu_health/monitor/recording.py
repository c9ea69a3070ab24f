"""Turns what happens on the node into history entries, and makes sure that each event is recorded once."""

from __future__ import annotations

import functools
import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_health.history import findings, incidents
from gpu_health.history.changes import Change, find_changes
from gpu_health.history.entries import FINDINGS_BY_WEIGHT, BootProgress, Entry, Gap
from gpu_health.history.pending import PendingEntries, RepeatedEntry
from gpu_health.model import fitness, xids
from gpu_health.model.facts import (
    NODE,
    Facts,
    Gpu,
    Identity,
    KernelLine,
    KernelRecord,
    ProbeFailure,
    XidCount,
)
from gpu_health.model.incidents import IncidentLog
from gpu_health.model.qualification import Qualification
from gpu_health.model.snapshot import Event, Snapshot
from gpu_health.model.verdicts import Condition
from gpu_health.monitor.faults import Moment, ReceivedXid
from gpu_health.monitor.job_recording import JobRecorder
from gpu_health.monitor.node import NodeState
from gpu_health.monitor.state_format import Saved
from gpu_health.verdict import cuda_rules, history_rules
from gpu_health.verdict.hardware_rules import MEMORY_FLAGS

MAX_CHANGES = 200
_LOST_RECORDS = "gpu_exporter_kmsg_lost_records_total"
_MAX_INCIDENT_EVENTS = 100  # more than the Slurm hooks ever keep in their log
# Repeats that are at most this many seconds apart become one entry. The first number is for Xids and kernel records,
# and the second is for failed probes.
_STORM_GAP, _PROBE_GAP = 60.0, 3600.0
# The entry for a fault also stores the GPU's readings whose keys contain one of these words.
_COUNTERS = ("ecc", "remap", "retired", "sram", "replays", "link_width", "nvlink_errors", "temperature_celsius")
_COUNTED_WITHOUT_HISTORY = (
    "This Xid was counted while no history was kept, so only the time of its last occurrence is known"
)


def _counter_name(address: str, count: XidCount) -> str:
    """Returns the name of an Xid counter in `BootProgress.xids`."""
    return f"{address} {count.xid} {count.severity}"


def _counts_towards(counter: str, entry: Entry) -> bool:
    return counter == f"{entry.gpu.address} {'other' if entry.xid is None else entry.xid} {entry.severity}"


class HistoryRecorder:
    """Builds the history entries, and keeps them in `pending` until they are written."""

    def __init__(self, node: NodeState, at_start: Saved, key_prefix: str, longest_start: float) -> None:
        self._node, self._at_start, self.boot_id = node, at_start, at_start.boot_id
        self.pending = PendingEntries(key_prefix)
        self.jobs = JobRecorder(node, self.pending, self.boot_id, longest_start)
        self._progress = BootProgress()
        self._lost_records = 0.0  # how many records of the kernel log had been lost at the last snapshot
        self._earlier_progress: dict[str, BootProgress] = {}
        # The entries for NVML events whose kernel records may still arrive.
        self._unmatched: dict[tuple[str, int], RepeatedEntry] = {}
        self._named: set[tuple[str, str]] = set()  # the address and UUID of each card that was identified
        # Pairs of a GPU and one of its memory health readings, for the readings that an earlier snapshot has shown.
        self._read_before: set[tuple[str, str]] = set()
        self._has_resumed = False
        self._recorded_log: IncidentLog | None = None  # the last log of the Slurm hooks that was recorded in full
        # One change more than the limit is kept, to show that older changes exist.
        self.changes: deque[Event] = deque(maxlen=MAX_CHANGES + 1)

    def resume(
        self, stored: Mapping[str, BootProgress], changes: Sequence[Event], earlier: Saved | None, unix: float
    ) -> None:
        """Continues from what the history file already holds.

        `earlier` is the previous boot's state. It is given only at the first start after a reboot.
        """
        self.changes = deque([*changes, *self.changes], maxlen=MAX_CHANGES + 1)
        own, progress = self._progress, stored.get(self.boot_id, BootProgress())
        self._drop_overlap(progress)
        self._add_missing_counts(self._at_start, progress)
        self._progress = BootProgress(
            progress.xids | own.xids,
            max(progress.kmsg_position, own.kmsg_position),
            progress.states | own.states,
            progress.faults | own.faults,
            sorted({name for boot in stored.values() for name in boot.incidents}),
        )
        self._has_resumed = True
        if earlier:
            self._earlier_progress[earlier.boot_id] = stored.get(earlier.boot_id, BootProgress())
            self._add_missing_counts(earlier, self._earlier_progress[earlier.boot_id])
            for card in (card.identity for card in earlier.cards if card.failing_since is not None):
                entry = Entry("repair", unix, "The node was rebooted", card, reason="reboot")
                self.pending.add(entry, key=f"{self.boot_id} {card.address} reboot")

    def start_over(self) -> None:
        """Starts the recording again after the history file was removed or emptied.

        The new file gets this boot's Xid counts and the current states.
        """
        waiting = {name: self.pending.count(functools.partial(_counts_towards, name)) for name in self._progress.xids}
        self._progress = BootProgress(waiting, self._progress.kmsg_position, incidents=self._progress.incidents)
        self._add_missing_counts(self._node.saved(-1, None), self._progress)
        self._unmatched.clear()
        self.pending.stop_merging_repeats()
        self.pending.forget_watches()
        self.jobs.start_over()

    def _drop_overlap(self, stored: BootProgress) -> None:
        """Drops the pending Xids that the history file already has.

        The file may be opened late, for example after another daemon owned the folder and recorded the same Xids.
        """
        errors = self._at_start.errors
        at_start = {_counter_name(address, count): count.count for address in errors for count in errors[address].xids}
        for counter, count in self._progress.xids.items():
            if (overlap := min(count, stored.xids.get(counter, 0)) - at_start.get(counter, 0)) > 0:
                self.pending.subtract(functools.partial(_counts_towards, counter), overlap)

    def _add_missing_counts(self, saved: Saved, progress: BootProgress) -> None:
        """Adds entries for Xids that the state file has counted but the history lacks.

        This happens after an upgrade, or after a damaged history was set aside.
        """
        cards = {gpu.identity.address: gpu.identity for gpu in saved.gpus}
        for address, errors in saved.errors.items():
            for count in errors.xids:
                if (missing := count.count - progress.xids.get(_counter_name(address, count), 0)) <= 0:
                    continue
                progress.xids[_counter_name(address, count)] = count.count
                xid, card = int(count.xid) if count.xid.isdecimal() else None, cards.get(address, Identity(address))
                entry = findings.xid_entry(xid, count.severity, count.last_unix, card, not card.uuid, ())
                detail = f"{entry.detail} {_COUNTED_WITHOUT_HISTORY}.".strip()
                self.pending.add(replace(entry, detail=detail, reason="carried", count=missing, boot_id=saved.boot_id))

    def progress(self) -> dict[str, str]:
        """Returns how much of each boot has been recorded, as JSON by boot id."""
        boots = {**self._earlier_progress, self.boot_id: self._progress}
        return {boot_id: json.dumps(vars(progress)) for boot_id, progress in boots.items()}

    # Events

    def identified(self, card: Identity, replaced: Identity | None, unix: float) -> None:
        """Records a card's identity, and a repair if the card replaces another card."""
        if not card.uuid or ((card.address, card.uuid) in self._named and not replaced):
            return
        self._named.add((card.address, card.uuid))
        self.pending.name(card)
        if replaced:
            self.pending.stop_merging_repeats()
            detail = f"The new card replaces {replaced.uuid} (serial {replaced.serial or 'unknown'})."
            entry = Entry("repair", unix, "A new card was put in", card, detail=detail, reason="replaced")
            self.pending.add(entry, key=f"{self.boot_id} {card.address} {card.uuid}")

    def card_was_swapped(self, address: str) -> None:
        """Forgets the Xid counts of a slot whose card was swapped in this boot, because its counters start again."""
        self._progress.xids = {name: count for name, count in self._progress.xids.items() if name.split()[0] != address}

    def xid(self, xid: ReceivedXid, line: KernelLine | None) -> None:
        """Records an Xid. `line` is its line in the kernel log, or None for an NVML event."""
        record, progress, times = xid.record, self._progress, xid.times
        place, code = (record.address, record.code), record.code if self._has_own_row(xid) else None
        owners = () if self.pending.is_full and xid.severity != "critical" else xid.owners
        finding = findings.of_xid(code or 0, xid.severity, len(owners), xid.is_certain)
        self.jobs.xid(xid)
        if xid.counted:
            counter = _counter_name(record.address, xid.counted)
            # The previous daemon may have been killed after it saved this Xid in the history, but before it saved the
            # state file.
            if line and not line.is_live:
                times = min(times, xid.counted.count - progress.xids.get(counter, 0))
            if times <= 0:
                return
            progress.xids[counter] = xid.counted.count
        elif (event := self._unmatched.get(place)) and event.count and line:
            if (event.entry.owners, event.entry.severity, event.entry.finding) == (owners, xid.severity, finding):
                if not event.entry.line:
                    self.pending.amend(event, replace(event.entry, line=line.text, pid=record.pid), event.count)
                return
            # The kernel's record has better owners and severity than the NVML event, so the record replaces the event.
            self.pending.amend(event, event.entry, event.count - 1)
        else:
            return
        repeat_key = (record.address, code, xid.severity, owners, finding)
        if not (run := self.pending.repeat(repeat_key, _STORM_GAP, record.at, xid.unix, times)):
            card, is_guess = self._node.card_in(record.address)
            entry = findings.xid_entry(code, xid.severity, xid.unix, card, is_guess, owners, xid.is_certain)
            run = self.pending.begin(repeat_key, replace(entry, pid=record.pid, count=times), record.at)
        if line and not run.entry.line:
            self.pending.amend(run, replace(run.entry, line=line.text, pid=record.pid), run.count)
        if not line and code is not None:
            self._unmatched[place] = run

    @staticmethod
    def _has_own_row(xid: ReceivedXid) -> bool:
        """Says whether the Xid gets an entry under its own number, and not under "Other Xids".

        "Other Xids" is used only for an unknown number on a GPU that already has `MAX_XIDS` different Xids. That
        happens only if the log holds garbage.
        """
        return xid.record.code in xids.XIDS or not xid.counted or xid.counted.xid != "other"

    def kernel_record(self, record: KernelRecord, line: KernelLine, moment: Moment) -> None:
        """Records a line of the kernel log that is not an Xid."""
        if not line.is_live and line.sequence <= self._progress.kmsg_position:
            return
        self._progress.kmsg_position = line.sequence
        unix, repeat_key = moment.unix - moment.now + record.at, (record.kind, record.address, record.code)
        if self.pending.repeat(repeat_key, _STORM_GAP, record.at, unix):
            return
        summary = f"SXid {record.code}" if record.kind == "sxid" else record.kind.replace("_", " ").capitalize()
        card, is_guess = self._node.card_in(record.address)
        entry = Entry("kernel", unix, summary, card, is_guess, reason=record.kind, pid=record.pid, line=line.text)
        self.pending.begin(
            repeat_key, replace(entry, kind="repair") if record.kind == "driver_loaded" else entry, record.at
        )

    def probe_failed(self, gpu: Identity, target: str, failure: ProbeFailure, moment: Moment) -> None:
        repeat_key = ("probe", gpu.address, target, failure.phase, failure.error)
        if not self.pending.repeat(repeat_key, _PROBE_GAP, moment.now, moment.unix):
            detail = ": ".join(filter(None, [target, cuda_rules.describe(failure)]))
            card, is_guess = self._node.card_in(gpu.address)
            entry = Entry("probe", moment.unix, "A probe failed", card, is_guess, detail, reason=failure.error)
            self.pending.begin(repeat_key, entry, moment.now)

    def qualified(self, card: Identity, result: Qualification) -> None:
        self.pending.add(findings.qualify_entry(card, result), key=f"qualify {result.number}")

    def cleared(self, addresses: Sequence[str] | None, unix: float, recurring: bool = False) -> None:
        # An event after a repair is not a repeat of an event before the repair.
        self.pending.stop_merging_repeats()
        failing = (card.identity.address for card in self._node.cards.saved() if card.failing_since is not None)
        summary = "Faults were cleared on request" + ", and the fault count starts again" * recurring
        for address in [NODE, *failing] if addresses is None else addresses:
            card, is_guess = self._node.card_in(address)
            self.pending.add(Entry("repair", unix, summary, card, is_guess, reason="clear"))

    def incidents_read(self, log: IncidentLog | None) -> None:
        """Records the new events in the Slurm hooks' log.

        The log keeps its events, so they can wait until the history file has been read and there is room for them.
        """
        if not log or log is self._recorded_log or not self._has_resumed:
            return
        events = {incidents.name_of(event): event for event in log.events[-_MAX_INCIDENT_EVENTS:]}
        recorded = self._progress.incidents = [name for name in self._progress.incidents if name in events]
        for name, event in events.items():
            if name in recorded:
                continue
            for key, entry in incidents.entries(event, self._node.card_in):
                if self.pending.is_full:
                    return
                self.pending.add(entry, key)
            # An Xid after a step of a repair is not a repeat of an Xid before that step.
            self.pending.stop_merging_repeats()
            recorded.append(name)
        self._recorded_log = log

    def judged(self, snapshot: Snapshot) -> None:
        """Records what has changed since the last verdict, and whether the daemon would notice an Xid now."""
        for change in find_changes(snapshot.verdict, self._progress.states, snapshot.ready):
            entry = self._change_entry(change, snapshot)
            self.pending.add(entry)
            self.changes.append(
                Event(entry.unix, change.gpu.identity if change.gpu else None, entry.summary, entry.detail)
            )
        for gpu in snapshot.facts.gpus:
            if gpu.poll:
                self._read_before.update((gpu.key, key) for _, key, _ in MEMORY_FLAGS if key in gpu.poll.telemetry)
        self.jobs.judged(snapshot)
        lost_before, self._lost_records = self._lost_records, snapshot.counters.get(_LOST_RECORDS, 0)
        gap = _gap(snapshot.facts, has_lost_records=self._lost_records > lost_before)
        self.pending.watch(gap, snapshot.at, snapshot.unix)

    def _change_entry(self, change: Change, snapshot: Snapshot) -> Entry:
        """Returns the entry for a change. For a new serious condition, the entry names the jobs that were affected."""
        gpu = change.gpu
        gpus = [gpu] if gpu else snapshot.facts.gpus
        card, is_guess = self._node.card_in(gpu.identity.address) if gpu else (Identity(), False)
        entry = Entry("state", snapshot.unix, change.summary, card, is_guess, change.detail)
        if change.new:
            entry = _with_condition(change.new[0], entry)
        entry = replace(entry, has_names=_names_someone(entry.detail, gpus))
        # A condition that was not visible for a while after a restart comes back with its old start time, and is not
        # new.
        dates = {f"{gpu.key if gpu else NODE} {found.reason}": found for found in change.serious}
        new_conditions = [found for key, found in dates.items() if self._progress.faults.get(key) != found.since]
        self._progress.faults |= {key: found.since or 0 for key, found in dates.items()}
        if not new_conditions:
            return entry
        undated = self._found_at_first_reading(gpu)

        def weight(found: Condition) -> tuple[int, bool]:
            return FINDINGS_BY_WEIGHT.index(findings.of_condition(found, gpu)), found.reason not in undated

        finding = findings.of_condition(worst := max(new_conditions, key=weight), gpu)
        # A condition that may be older than the jobs does not name them. They get entries of their own.
        owners = () if finding == "nothing" or worst.reason in undated else self.jobs.hit_by(worst, gpu, snapshot)
        self.jobs.note_tied(owners, gpu.identity.address if gpu else NODE, (found.reason for found in new_conditions))
        entry = replace(_with_condition(worst, entry), owners=owners, finding=finding)
        if not history_rules.is_fault(worst):
            return entry
        readings = gpu.poll.telemetry if gpu and gpu.poll else {}
        counters = {str(key): value for key, value in readings.items() if any(word in key for word in _COUNTERS)}
        return replace(entry, kind="fault", counters=counters)

    def _found_at_first_reading(self, gpu: Gpu | None) -> set[str]:
        """Returns the reasons for memory damage that the GPU already showed when it was first read.

        Such damage may be much older than the job that is on the GPU now.
        """
        if not (gpu and gpu.poll):
            return set()
        raised = ((reason, key) for reason, key, _ in MEMORY_FLAGS if gpu.poll.telemetry.get(key))
        return {reason for reason, key in raised if (gpu.key, key) not in self._read_before}


def _with_condition(found: Condition, entry: Entry) -> Entry:
    return replace(entry, reason=found.reason, makes_unfit=fitness.makes_unfit(found))


def _names_someone(text: str, gpus: Sequence[Gpu]) -> bool:
    """Says whether the text contains the name of a user or a process that is on one of the GPUs."""
    owners = (process.owner for gpu in gpus if gpu.poll for process in gpu.poll.usage.processes or ())
    return any(name and name in text for owner in owners for name in (owner.user, owner.process))


def _gap(facts: Facts, has_lost_records: bool) -> Gap | None:
    """Returns the reason why an Xid or a fault could go unnoticed now, or None if the daemon would notice."""
    if facts.paused:
        return "paused"
    sources = map(facts.sources.get, ["nvml_events"] if has_lost_records else ["kmsg", "nvml_events"])
    return None if any(source and source.up for source in sources) else "no_source"
