"""Counts Xids and kernel events, and keeps the faults that they cause."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpu_health.model import xids
from gpu_health.model.facts import (
    DRIVER_EVENTS,
    INTERCONNECT_EVENTS,
    MAX_GPUS,
    Fault,
    KernelEvent,
    KernelRecord,
    Owner,
    Severity,
    XidCount,
    XidHit,
)
from gpu_health.model.kernel_causes import BAR_UNASSIGNED, KERNEL_CAUSES
from gpu_health.model.policy import Policy
from gpu_health.monitor.state_format import Saved, SavedErrors
from gpu_health.monitor.tenants import NOBODY
from gpu_health.monitor.xid_merger import Channel, Sighting, XidMerger
from gpu_health.verdict import clearing

# The most distinct Xids counted for one GPU. Further Xids are counted as "other", unless they are critical.
MAX_XIDS = 32
# The most hits kept for one GPU. A hit is a pair of an Xid and a job or pod that the Xid affected.
MAX_HITS = 48
_MAX_NOTES = 8 * MAX_GPUS  # the most kernel records kept as evidence for the verdict
_COUNTED: dict[str, KernelEvent] = {event: event for event in (*DRIVER_EVENTS, *INTERCONNECT_EVENTS)}


class Moment(NamedTuple):
    """One point in time, on the monotonic clock (`now`) and on the wall clock (`unix`)."""

    now: float
    unix: float


class ReceivedXid(NamedTuple):
    """An Xid that NVML or the kernel log has reported."""

    record: KernelRecord
    severity: Severity
    unix: float
    # The Xid's counter after this report. It is None if the other source has already reported the same error.
    counted: XidCount | None
    owners: tuple[Owner, ...] = ()
    times: int = 1
    is_certain: bool = True  # False if a process of someone other than `owners` may have raised the Xid


@dataclass
class ErrorCounts:
    """The Xid counts and the faults of one GPU, or of the node."""

    # For each Xid and severity: the count, and the Unix time of the last occurrence.
    counts: dict[tuple[str, Severity], tuple[int, float]] = field(default_factory=dict)
    last_xid: int = 0
    xid_heard_at: float | None = None
    faults: dict[tuple[str, int, str], Fault] = field(default_factory=dict)
    hits: dict[tuple[int, Owner], XidHit] = field(default_factory=dict)  # which owners each Xid hit, oldest first
    # The hits that the latest NVML event overwrote. They are restored if the kernel's record of the same error arrives.
    _overwritten_hits: dict[tuple[int, Owner], XidHit | None] = field(default_factory=dict)

    def count(self, xid: int, severity: Severity, unix: float, times: int = 1) -> XidCount:
        """Counts an Xid, and returns the new value of its counter."""
        key = (str(xid), severity)
        if key not in self.counts and severity != "critical":
            named = {name for name, _ in self.counts} - {"other"}
            if len(named) >= MAX_XIDS and key[0] not in named:
                key = ("other", severity)
        count, last = self.counts.get(key, (0, unix))
        self.counts[key] = count + times, max(last, unix)
        self.last_xid = xid
        return XidCount(*key, *self.counts[key])

    def note_hits(self, xid: ReceivedXid) -> None:
        """Records which jobs or pods an Xid hit.

        An NVML event names no process, so at first it counts as a hit on every owner of the GPU. When the kernel's
        record of the same error arrives, the owners from that record replace this guess.
        """
        code, hits = xid.record.code, self.hits
        for key, earlier in self._overwritten_hits.items():
            if not xid.counted and key[0] == code:
                hits.pop(key, None)
                hits.update({key: earlier} if earlier else {})
        self._overwritten_hits = {}
        for owner in reversed(xid.owners or [NOBODY]):
            earlier = hits.pop((code, owner), None)
            hits[code, owner] = XidHit(code, xid.severity, xid.unix, owner, xid.record.pid)
            if xid.counted and xid.record.pid is None:
                self._overwritten_hits[code, owner] = earlier
        while len(hits) > MAX_HITS:
            del hits[next(iter(hits))]

    def add_fault(self, fault: Fault) -> None:
        """Adds a fault, or merges it with an earlier fault of the same kind."""
        key = (fault.kind, fault.code if fault.kind == "xid" else 0, fault.target)
        if earlier := self.faults.get(key):
            first_at, last_at = min(earlier.first_at, fault.first_at), max(earlier.last_at, fault.last_at)
            # The first fatal SXid is the cause of the later ones, so the first is kept.
            kept = earlier if fault.kind == "sxid" else fault
            fault = replace(kept, first_at=first_at, last_at=last_at, fatal=earlier.fatal or fault.fatal)
        self.faults[key] = fault

    def drop_faults(self, should_drop: Callable[[Fault], bool]) -> list[Fault]:
        return [self.faults.pop(key) for key, fault in list(self.faults.items()) if should_drop(fault)]

    def frozen(self) -> SavedErrors:
        counts = tuple(XidCount(*key, *value) for key, value in self.counts.items())
        return SavedErrors(counts, self.last_xid, tuple(self.faults.values()), tuple(self.hits.values()))


def _hits_from_counts(counts: Sequence[XidCount]) -> list[XidHit]:
    """Builds hits from Xid counts, because the first release's state file has only counts."""
    numbered = (count for count in counts if count.xid.isdecimal())
    return [XidHit(int(count.xid), count.severity, count.last_unix) for count in numbered]


class FaultTracker:
    """Holds the errors of every GPU and of the node, from NVML's events and the kernel log."""

    def __init__(self, policy: Policy, saved: Saved) -> None:
        self._policy = policy
        self.kernel_events = dict(saved.kernel_events)
        self.last_kernel_event = dict(saved.last_kernel_event)
        self.notes = {(note.kind, note.address): note for note in saved.notes}
        self.driver_loaded_at = saved.driver_loaded_at
        self.errors: dict[str, ErrorCounts] = {}  # by PCI address, or NODE
        for address, kept in saved.errors.items():
            errors = self.errors[address] = ErrorCounts(last_xid=kept.last_xid)
            errors.counts = {(count.xid, count.severity): (count.count, count.last_unix) for count in kept.xids}
            errors.hits = {(hit.xid, hit.owner): hit for hit in kept.hits or _hits_from_counts(kept.xids)}
            for fault in kept.faults:
                errors.add_fault(fault)
        self.merger = XidMerger()
        for sighting in saved.unpaired:
            self.merger.keep(sighting)

    def of(self, address: str) -> ErrorCounts:
        """Returns the errors of the PCI address or of NODE, and starts a record for a new address."""
        if address not in self.errors:
            # Only garbage in the log names this many addresses, so further addresses are not stored.
            if len(self.errors) > 2 * MAX_GPUS:
                return ErrorCounts()
            self.errors[address] = ErrorCounts()
        return self.errors[address]

    def nvml_xid(self, address: str, xid: int, earliest: float, moment: Moment) -> ReceivedXid:
        """Handles an Xid event from NVML. `earliest` is the earliest time at which the error can have happened."""
        record = KernelRecord("xid", moment.now, address, xid)
        self._raise_faults(record)
        return self._count_xid(record, "nvml", moment.now, max(0, moment.now - earliest), moment)

    def kernel_record(self, record: KernelRecord, live: bool, moment: Moment, times: int = 1) -> ReceivedXid | None:
        """Handles a record from the kernel log. If the record is an Xid, returns that Xid."""
        self._raise_faults(record)
        if record.kind == "xid":
            heard_at = moment.now if live else record.at
            return self._count_xid(record, "kernel", heard_at, max(0, heard_at - record.at), moment, times)
        if record.kind == "driver_loaded":
            self._driver_loaded(record.at)
            return None
        if record.kind == "bars_assigned":
            self.notes.pop((BAR_UNASSIGNED, record.address), None)
            return None
        if event := _COUNTED.get(record.kind):
            self.kernel_events[event] = self.kernel_events.get(event, 0) + 1
            self.last_kernel_event[event] = record
        if (record.address or not event) and len(self.notes) < _MAX_NOTES:
            self.notes[record.kind, record.address] = record
        return None

    def clear(self, is_cleared: Callable[[str], bool]) -> int:
        """Forgets the faults of the chosen addresses, and returns how many faults there were."""
        self.notes = {
            key: note for key, note in self.notes.items() if note.kind in KERNEL_CAUSES or not is_cleared(note.address)
        }
        chosen = (errors for address, errors in self.errors.items() if is_cleared(address))
        return sum(len(errors.drop_faults(lambda _: True)) for errors in chosen)

    def forget_card(self, address: str) -> None:
        self.errors.pop(address, None)

    def _raise_faults(self, record: KernelRecord) -> None:
        for address, fault in clearing.faults_of(record, self._policy):
            self.of(address).add_fault(fault)
        if clearing.withdraws_recovery(record):
            self.of(record.address).drop_faults(lambda fault: fault.kind == "recovery_action")

    def _count_xid(
        self, record: KernelRecord, channel: Channel, heard_at: float, delay: float, moment: Moment, times: int = 1
    ) -> ReceivedXid:
        severity = xids.severity(record.code, record.fatal, self._policy)
        unix = round(moment.unix - moment.now + record.at, 3)
        if not self.merger.is_new(Sighting(record.address, record.code, channel, heard_at, times, delay)):
            return ReceivedXid(record, severity, unix, None)
        errors = self.of(record.address)
        errors.xid_heard_at = moment.now
        return ReceivedXid(record, severity, unix, errors.count(record.code, severity, unix, times), times=times)

    def _driver_loaded(self, at: float) -> None:
        """Drops the faults and kernel records that the loading of the driver has ended."""
        for errors in self.errors.values():
            errors.drop_faults(lambda fault: fault.last_at <= at + 0.001)
        kept = (note for note in self.notes.values() if clearing.outlasts_loading(note, at, self.driver_loaded_at))
        self.notes = {(note.kind, note.address): note for note in kept}
        self.last_kernel_event.clear()
        self.driver_loaded_at = at
