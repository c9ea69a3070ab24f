"""Which faults the node and its pods have yet to hear of.

The status shows a fault at once. The exporter's history adds the pods whose processes it ended, and the faults that
came and went while no controller looked.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpu_health.common.text import listed, parse_time, printable
from gpu_health.history import answer
from gpu_health.kubernetes.reading import Entry, Reading
from gpu_health.kubernetes.record import Fault, Notice, PodName, Record, Told
from gpu_health.model.reasons import REASONS
from gpu_health.model.status import ConditionStatus, gpu_label
from gpu_health.status.devices import Device, all_devices
from gpu_health.status.findings import Card

LOOK_BACK = 86400.0
_AT_FIRST_SIGHT = 600.0  # a new controller doesn't dig up the past
_MAX_TOLD, _MAX_PODS = 400, 64
_LONGEST_TEXT = 640  # an Event's message takes 1 KiB
# Reports this close together are of one fault. A pod hears once of an Xid and the condition that follows it.
_SAME_FOR_NODE, _SAME_FOR_POD = 2.0, 60.0
_UNAVAILABLE = {name for name, reason in REASONS.items() if reason.effect == "unavailable"}
_SPARES_GPUS = {name for name, reason in REASONS.items() if reason.spares_gpus}


class _Incident(NamedTuple):
    fault: Fault
    first: float  # it began between these times
    last: float
    text: str
    pods: tuple[PodName, ...]
    on_node: bool = True


def _pods(owners: Iterable[Mapping[str, Any]]) -> tuple[PodName, ...]:
    names = (PodName(*(each.get(key, "") for key in ("pod_uid", "pod_namespace", "pod_name"))) for each in owners)
    return tuple(dict.fromkeys(name for name in names if str(name)))[:_MAX_PODS]


def _from_status(reading: Reading) -> Iterator[_Incident]:
    def incident(condition: ConditionStatus, card: Card | None, hit: Iterable[Device]) -> _Incident:
        owners = (owner for each in hit for owner in (*each.status["processes"], *each.status["allocations"]))
        fault, text = Fault(condition["reason"], card), f"{condition['message']} {condition['fix']}"
        if len(text) > _LONGEST_TEXT:  # a command that is cut short may do something else
            text = f"{condition['message']} Its exporter's status page has the fix."
        return _Incident(fault, parse_time(condition["since"]), reading.time, text, _pods(owners))

    gpus = reading.status["gpus"]
    for condition in reading.status["conditions"]:
        if condition["effect"] == "unavailable":
            yield incident(condition, None, () if condition["reason"] in _SPARES_GPUS else all_devices(gpus))
    for device in all_devices(gpus):
        for condition in device.status["conditions"]:
            if condition["effect"] == "unavailable":
                hit = [device] if device.instance else all_devices([device.gpu])
                yield incident(condition, Card.of(device.gpu), hit)


def _from_history(entry: Entry) -> _Incident | None:
    label = gpu_label(entry)
    card = Card(label, entry["uuid"], entry["pci_bus_id"]) if label else None
    time, pods = parse_time(entry["time"]), _pods(entry["owners"])
    # A site may have made a reason harmless. A GPU's entry begins with its state.
    took_it_out = entry["reason"] in _UNAVAILABLE and (not card or entry["summary"].startswith("unavailable"))
    if entry["kind"] == "fault" or (entry["kind"] == "state" and took_it_out):
        return _Incident(Fault(entry["reason"], card), time, time, entry["detail"], pods)
    xid = entry["xid"] or 0
    if entry["kind"] == "xid" and (entry["severity"] == "critical" or answer.of_xid(xid, "warning", 1) == "hardware"):
        return _Incident(Fault(f"Xid {xid}", card), time, time, entry["detail"], pods, on_node=False)
    return None


def _subject(*parts: str) -> str:
    """Short, and it keeps pods' names off the Node."""
    return f"{zlib.crc32(' '.join(parts).encode()):08x}"


def _is_news(subjects: list[str], incident: _Incident, slack: float, told: list[Told]) -> bool:
    """Adds it to `told` if so."""
    first, last = incident.first - slack, incident.last + slack
    if any(each.subject in subjects and first <= each.last and each.first <= last for each in told):
        return False
    told += [Told(subject, incident.first, incident.last) for subject in subjects]
    return True


def _notice(incident: _Incident, on_node: bool, pods: tuple[PodName, ...]) -> Notice:
    card = incident.fault.card
    where = f"GPU {card.label} ({card.uuid or card.address})" if card else "The node's GPUs"
    hit = f"Pods hit: {printable(listed(incident.pods), 250)}. " if on_node and incident.pods else ""
    message = printable(f"{where}: {incident.fault.reason}. {incident.text[:_LONGEST_TEXT]}", 760)
    return Notice("GPUFault", message, on_node=on_node, pods=pods, time=incident.first, node_prefix=hit)


def tell(record: Record, reading: Reading) -> tuple[Record, list[Notice]]:
    """`record.faults` are those of the last reading."""
    told, notices = list(record.told), []
    told_until = reading.time - _AT_FIRST_SIGHT if record.told_until is None else record.told_until
    told_until = min(told_until, reading.time)  # the node's clock may have been set back
    known = {fault.key for fault in record.faults}
    current = list(_from_status(reading))
    standing = {each.fault.key: each.first for each in current if each.fault.key in known}
    earliest = max(told_until, reading.time - LOOK_BACK)
    past = [each for each in map(_from_history, reading.history) if each and each.first > earliest]
    past.sort(key=lambda each: not each.on_node)  # a condition says more than the Xid before it

    for incident in [*(each for each in current if each.fault.key not in known), *past]:
        reason, card = incident.fault.key
        on_node = incident.on_node and _is_news([_subject(card, reason)], incident, _SAME_FOR_NODE, told)
        # The history has a fault again each time that a pause or a restart has hidden it.
        on_node &= incident.first < standing.get(incident.fault.key, float("inf")) - _SAME_FOR_NODE
        pods = tuple(
            pod
            for pod in incident.pods
            if _is_news(
                [_subject(card, name) for name in sorted({pod.uid, str(pod)} - {""})], incident, _SAME_FOR_POD, told
            )
        )
        if on_node or pods:
            notices.append(_notice(incident, on_node, pods))

    if len(told) > len(record.told):  # only now, since forgetting would otherwise be a write of its own
        shown = {_subject(*reversed(each.fault.key)) for each in current}
        told = [each for each in told if each.last > reading.time - LOOK_BACK - _SAME_FOR_POD or each.subject in shown]
        told.sort(key=lambda each: each.last)
        told_until = max([told_until, *(each.last + _SAME_FOR_POD for each in told[:-_MAX_TOLD])])
    return replace(record, told=tuple(told[-_MAX_TOLD:]), told_until=told_until), notices
