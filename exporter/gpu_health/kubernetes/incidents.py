"""Finds the faults for which a node or its pods have not had a GPUFault Event yet.

The exporter's status shows a fault at once. The exporter's history adds the pods whose processes the fault ended, and
the faults that began and ended while no controller was running.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpu_health.common.text import listed, parse_time, printable
from gpu_health.kubernetes.reading import Entry, Reading
from gpu_health.kubernetes.record import Fault, PendingEvent, PodName, Record, SentEvent
from gpu_health.model import xids
from gpu_health.model.status import ConditionStatus, gpu_label
from gpu_health.status.devices import Device, all_devices
from gpu_health.status.findings import Card, conditions_of_every_gpu

LOOK_BACK = 86400.0  # the seconds of history that are read
_FIRST_LOOK_BACK = 600.0  # for a node without a record, so that a new controller does not report old faults
_MAX_SENT_EVENTS, _MAX_PODS = 400, 64
_LONGEST_TEXT = 640  # an Event's message can have at most 1 KiB
# Reports that are within so many seconds of each other are about the same fault. The time is longer for a pod, so that
# the pod gets one Event for an Xid and the condition that follows the Xid.
_SAME_FOR_NODE, _SAME_FOR_POD = 2.0, 60.0


class _Incident(NamedTuple):
    """One report of a fault, from the status or from the history."""

    fault: Fault
    earliest: float  # the fault began between this time and `latest`
    latest: float
    text: str
    pods: tuple[PodName, ...]
    on_node: bool = True  # False if only the pods get an Event


def _pods(owners: Iterable[Mapping[str, Any]]) -> tuple[PodName, ...]:
    names = (PodName(*(each.get(key, "") for key in ("pod_uid", "pod_namespace", "pod_name"))) for each in owners)
    return tuple(dict.fromkeys(name for name in names if str(name)))[:_MAX_PODS]


def _from_status(reading: Reading) -> Iterator[_Incident]:
    """Yields an incident for each condition that makes the node, a GPU or a MIG instance unfit."""

    def incident(condition: ConditionStatus, card: Card | None, affected: Iterable[Device]) -> _Incident:
        owners = (owner for each in affected for owner in (*each.status["processes"], *each.status["allocations"]))
        fault, text = Fault(condition["reason"], card), f"{condition['message']} {condition['fix']}"
        # The fix may contain a shell command, which is dangerous if cut short, so the whole fix is left out.
        if len(text) > _LONGEST_TEXT:
            text = f"{condition['message']} The fix is on the status page of the node's exporter."
        return _Incident(fault, parse_time(condition["since"]), reading.time, text, _pods(owners))

    gpus, of_every_gpu = reading.status["gpus"], conditions_of_every_gpu(reading.status)
    for condition in reading.status["conditions"]:
        if condition["makes_unfit"]:
            yield incident(condition, None, all_devices(gpus) if condition in of_every_gpu else ())
    for device in all_devices(gpus):
        for condition in device.status["conditions"]:
            if condition["makes_unfit"]:
                affected = [device] if device.instance else all_devices([device.gpu])
                yield incident(condition, Card.of(device.gpu), affected)


def _from_history(entry: Entry) -> _Incident | None:
    """Returns the incident that an entry of the history reports, or None if the entry deserves no Event."""
    label = gpu_label(entry)
    card = Card(label, entry["uuid"], entry["pci_bus_id"]) if label else None
    time, pods = parse_time(entry["time"]), _pods(entry["owners"])
    if entry["kind"] == "fault" or (entry["kind"] == "state" and entry["makes_unfit"]):
        return _Incident(Fault(entry["reason"], card), time, time, entry["detail"], pods)
    xid = entry["xid"] or 0
    if entry["severity"] and xids.blame(xid, entry["severity"]) == "hardware":
        return _Incident(Fault(f"Xid {xid}", card), time, time, entry["detail"], pods, on_node=False)
    return None


def _subject(card_id: str, reason_or_pod: str) -> str:
    """Returns a checksum of what an Event was about.

    The record stores the checksum because it is short, and because it keeps pods' names out of the Node object.
    """
    return f"{zlib.crc32(f'{card_id} {reason_or_pod}'.encode()):08x}"


def _add_if_new(sent: list[SentEvent], subjects: list[str], incident: _Incident, tolerance: float) -> bool:
    """Adds the incident to `sent`, unless one of the subjects already had an Event for it. Says whether it did."""
    earliest, latest = incident.earliest - tolerance, incident.latest + tolerance
    if any(each.subject in subjects and earliest <= each.latest and each.earliest <= latest for each in sent):
        return False
    sent += [SentEvent(subject, incident.earliest, incident.latest) for subject in subjects]
    return True


def _event(incident: _Incident, on_node: bool, pods: tuple[PodName, ...]) -> PendingEvent:
    card = incident.fault.card
    where = f"GPU {card.label} ({card.uuid or card.address})" if card else "The node's GPUs"
    prefix = f"Affected pods: {printable(listed(incident.pods), 250)}. " if on_node and incident.pods else ""
    message = printable(f"{where}: {incident.fault.reason}. {incident.text[:_LONGEST_TEXT]}", 750)
    return PendingEvent("GPUFault", message, on_node=on_node, pods=pods, time=incident.earliest, node_prefix=prefix)


def new_fault_events(record: Record, reading: Reading) -> tuple[Record, list[PendingEvent]]:
    """Returns the updated record, and the GPUFault Events that have not been created yet.

    `record.faults` must still have the faults of the previous poll.
    """
    sent, events = list(record.sent_events), []
    cutoff = reading.time - _FIRST_LOOK_BACK if record.history_cutoff is None else record.history_cutoff
    cutoff = min(cutoff, reading.time)  # the node's clock may have been set back
    known = {fault.key for fault in record.faults}
    current = list(_from_status(reading))
    ongoing_since = {each.fault.key: each.earliest for each in current if each.fault.key in known}
    oldest = max(cutoff, reading.time - LOOK_BACK)
    past = [each for each in map(_from_history, reading.history) if each and each.earliest > oldest]
    past.sort(key=lambda each: not each.on_node)  # conditions go first, because they say more than the Xids before them

    for incident in [*(each for each in current if each.fault.key not in known), *past]:
        reason, card_id = incident.fault.key
        on_node = incident.on_node and _add_if_new(sent, [_subject(card_id, reason)], incident, _SAME_FOR_NODE)
        # After each pause or restart of the exporter, the history lists an ongoing fault again.
        on_node &= incident.earliest < ongoing_since.get(incident.fault.key, float("inf")) - _SAME_FOR_NODE
        pods = []
        for pod in incident.pods:
            subjects = [_subject(card_id, name) for name in sorted({pod.uid, str(pod)} - {""})]
            if _add_if_new(sent, subjects, incident, _SAME_FOR_POD):
                pods.append(pod)
        if on_node or pods:
            events.append(_event(incident, on_node, tuple(pods)))

    # Old entries are dropped only when new ones are added, so that dropping them never causes a write of its own.
    if len(sent) > len(record.sent_events):
        ongoing = {_subject(each.fault.card_id, each.fault.reason) for each in current}
        keep_after = reading.time - LOOK_BACK - _SAME_FOR_POD
        sent = [each for each in sent if each.latest > keep_after or each.subject in ongoing]
        sent.sort(key=lambda each: each.latest)
        cutoff = max([cutoff, *(each.latest + _SAME_FOR_POD for each in sent[:-_MAX_SENT_EVENTS])])
    return replace(record, sent_events=tuple(sent[-_MAX_SENT_EVENTS:]), history_cutoff=cutoff), events
