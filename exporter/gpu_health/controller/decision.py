"""What a node should look like, from what it has now and what its exporter said. It touches nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpu_health.controller import cordoning, incidents, tainting
from gpu_health.controller import reading as readings
from gpu_health.controller.objects import Node, Taint
from gpu_health.controller.reading import Reading
from gpu_health.controller.record import Fault, Notice, Record, Summary
from gpu_health.controller.tainting import Leeway, Policy, describe
from gpu_health.text import listed, printable

_MAX_OUTBOX = 40  # a node's annotations may take 256 KiB in all

# An answer, a lasting cause for having none, or nothing new.
Look = Reading | Summary | None


class Plan(NamedTuple):
    record: Record
    taints: tuple[Taint, ...]
    is_cordoned: bool

    def changes_spec_of(self, node: Node) -> bool:
        return (self.taints, self.is_cordoned) != (node.taints, node.is_cordoned)


def decide(node: Node, owner: str, look: Look, policy: Policy, leeway: Leeway, now: float) -> Plan:
    """`now` only dates the Events."""
    before = replace(node.record, owner=owner) if node.record else Record(owner)
    record, notices, reading = before, list[Notice](), None
    if isinstance(look, Reading) and not (blind := readings.why_no_verdict(look.status, record.has_gpus)):
        record, notices = _take_in(record, reading := look)
    elif isinstance(look, Reading):
        record = replace(record, summary=blind)
    elif look and not (record.summary and record.summary.reason == look.reason):  # a silence's cause may waver
        record = replace(record, summary=look)

    record, taints, more = tainting.decide(record, before.faults, node.taints, reading, policy, leeway)
    is_cordoned = node.is_cordoned
    if leeway.allows != "no_change":
        record, is_cordoned = cordoning.decide(record, is_cordoned)
    dated = (
        replace(notice, time=min(notice.time or now, now), id=f"{node.uid} {node.version} {place}")
        for place, notice in enumerate([*notices, *more])
    )
    return Plan(replace(record, outbox=(*record.outbox, *dated)[-_MAX_OUTBOX:]), taints, is_cordoned)


def _take_in(before: Record, reading: Reading) -> tuple[Record, list[Notice]]:
    record, notices = incidents.tell(before, reading)
    faults, unknowns = readings.faults(reading.status), list(readings.unknowns(reading.status))
    shown, unseen = {fault.key for fault in faults}, {each.key[1] for each in unknowns}
    # A fault has not ended just because its GPU can't be seen.
    hidden = [
        fault
        for fault in before.faults
        if fault.key not in shown and unseen and ("" in unseen or not fault.card or fault.key[1] in unseen)
    ]
    if before.faults and not (faults or hidden):
        notices.append(Notice("GPUFaultEnded", f"Over: {describe(before.faults)}.", is_warning=False))
    return replace(record, summary=_summary(faults, unknowns), has_gpus=True, faults=(*faults, *hidden)), notices


def _summary(faults: Sequence[Fault], unknowns: Sequence[Fault]) -> Summary:
    """It leaves out the exporter's messages, which may change with every poll."""
    if not (found := faults or unknowns):
        return Summary("False", "GPUsAreUsable", "No GPU is unavailable.")
    cards = dict.fromkeys(each.card.uuid or each.card.address for each in found if each.card)
    message = f"{describe(found)}{f' ({listed(cards, most=8)})' if cards else ''}."
    reason = found[0].reason.title().replace("_", "").replace("Gpu", "GPU")
    return Summary("True" if faults else "Unknown", reason, printable(message, 800))


def condition(record: Record) -> Summary | None:
    """The node condition: the verdict, and what became of the taint."""
    summary, hold = record.summary, record.hold
    if not summary:
        return None
    if hold and hold.suspended_for:
        instead = {"ours": " The controller has cordoned the node instead.", "removed": " Someone has uncordoned it."}
        remark = f"The taint is off until {hold.suspended_for} has its pod here.{instead.get(record.cordon, '')}"
    elif hold and summary.status == "False":
        reason = "NeedsAdmin" if hold.needs_admin else "AwaitingEvidence"
        return Summary(
            "False", reason, f"Still tainted for {describe(hold.faults)}; {hold.obstacle or 'a probe is awaited'}."
        )
    elif hold and summary.status == "Unknown":
        remark = f"Still tainted for {describe(hold.faults)}."
    elif record.withheld:
        remark = "Not tainted: the limit is reached."
    elif record.overruled and not hold:
        remark = "Someone else removed or changed the taint."
    else:
        return summary
    return replace(summary, message=f"{summary.message} {remark}")
