"""What a node should look like, from what it has now and what its exporter said. It touches nothing.

While the taint is off for a repairing pod, a cordon stands in for it.

Every DaemonSet's pods tolerate a cordon, and a job's don't. Without one, the scheduler would give the dead GPU to a
waiting pod at once, before the repairing pod has even been made. A cordon has no owner, so the record says whose it is.

When a node gets our taint, and when it loses it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from gpu_health.common.text import duration, listed, parse_time, printable
from gpu_health.kubernetes import incidents
from gpu_health.kubernetes import reading as readings
from gpu_health.kubernetes.objects import Node, Taint
from gpu_health.kubernetes.reading import Reading
from gpu_health.kubernetes.record import Fault, Hold, Notice, Record, Summary
from gpu_health.model.status import ProbeStatus
from gpu_health.status import findings, resume_rules
from gpu_health.status.devices import all_parts
from gpu_health.status.findings import Card


def decide_cordon(record: Record, is_cordoned: bool) -> tuple[Record, bool]:
    """The record, and whether the node is to be cordoned."""
    if not (record.hold and record.hold.suspended_for):
        return replace(record, cordon=""), is_cordoned and record.cordon != "ours"
    if is_cordoned:
        return record, True
    # The GPU Operator uncordons nodes too, so this is no admin's word against the taint.
    if record.cordon:
        return replace(record, cordon="removed"), False
    return replace(record, cordon="ours"), True


_VALUE = "auto"  # whoever changes it takes the taint over
# Every new node and every MIG change passes through these, and meanwhile the node has no such GPU to give a pod.
_SETTING_UP = ("driver_not_loaded", "mig_no_instances")


class Policy(NamedTuple):
    enabled: bool
    key: str
    share: float
    setup_grace: float
    patience: float  # for evidence, before an admin is called

    @property
    def taint(self) -> Taint:
        return taint_of(self.key)

    def limit(self, gpu_nodes: int) -> int:
        return max(1, int(gpu_nodes * self.share + 1e-9))


class Leeway(NamedTuple):
    """What the rest of the cluster allows."""

    allows: Literal["anything", "no_new_hold", "no_change"] = "anything"
    awaited: str = ""  # a repairing DaemonSet that lacks its pod on the node, and doesn't tolerate the taint


class Outcome(NamedTuple):
    record: Record
    taints: tuple[Taint, ...]
    notices: list[Notice]


def taint_of(key: str) -> Taint:
    return Taint(key, _VALUE, "NoSchedule")


def without_ours(taints: Iterable[Taint], keys: Iterable[str]) -> tuple[Taint, ...]:
    ours = [taint_of(key)[:3] for key in keys]
    return tuple(taint for taint in taints if taint[:3] not in ours)


def describe(faults: Iterable[Fault]) -> str:
    return findings.describe(fault.finding for fault in faults)


def decide_taint(
    record: Record,
    before: Iterable[Fault],
    taints: tuple[Taint, ...],
    reading: Reading | None,
    policy: Policy,
    leeway: Leeway,
) -> Outcome:
    """`record.faults` are as of the reading, and `before` as of the last one. Without a reading there is no verdict."""
    if leeway.allows == "no_change":
        return Outcome(record, taints, [])
    hold, notices = record.hold, []
    others = without_ours(taints, [policy.key, hold.key if hold else policy.key])
    is_tainted = others != taints
    if not policy.enabled:
        notices += [Notice("GPUTaintLifted", "Tainting is turned off.", is_warning=False)] * is_tainted
        return Outcome(replace(record, hold=None, withheld=False, overruled=()), others, notices)

    # Kubernetes allows one taint of a key and an effect.
    is_taken_over = any((taint.key, taint.effect) == (policy.key, "NoSchedule") for taint in others)
    overruled = record.overruled
    if hold and (is_taken_over or not (is_tainted or hold.suspended_for)):
        message = "Someone else removed or changed the taint. Only a new fault will bring it back."
        notices.append(Notice("GPUTaintOverruled", message, is_warning=False))
        hold, overruled = None, tuple(before)
    elif is_tainted and not hold:  # its record was lost, so any GPU may be why
        hold = Hold(policy.key, record.faults or (Fault("an earlier fault"),))
    overruled = tuple(fault for fault in overruled if fault.key in _keys(record.faults))

    withheld = record.withheld
    if reading:
        due = _due(reading, policy)
        # A node that never had a GPU gets no GPU pods anyway, and a taint would only keep its other pods away.
        may_taint = record.has_gpus and not is_taken_over
        wanted = [fault for fault in due if may_taint and fault.key not in _keys(overruled)]
        withheld = bool(wanted) and not hold and leeway.allows == "no_new_hold"
        if hold:
            hold = _follow(hold, due, before, reading, policy, notices)
        elif wanted and not withheld:
            hold = _follow(Hold(policy.key, ()), due, before, reading, policy, notices)
        elif withheld and not record.withheld:
            message = f"Not tainted for {describe(wanted)}, as the limit on tainted nodes is reached."
            notices.append(Notice("GPUTaintLimit", message))

    if hold and leeway.awaited and not hold.suspended_for:
        message = f"A cordon stands in until {leeway.awaited} has its pod here. Give it a toleration for {policy.key}."
        notices.append(Notice("GPUTaintSuspended", message))
    elif hold and not leeway.awaited and not is_tainted:
        notices.append(Notice("GPUTainted", f"New pods are kept off, for {describe(hold.faults)}."))
    hold = hold and replace(hold, key=policy.key, suspended_for=leeway.awaited)
    wanted_taints = (*others, policy.taint) if hold and not leeway.awaited else others
    is_same = {taint[:3] for taint in taints} == {taint[:3] for taint in wanted_taints}
    record = replace(record, hold=hold, withheld=withheld, overruled=overruled)
    return Outcome(record, taints if is_same else wanted_taints, notices)


def _keys(faults: Iterable[Fault]) -> set[tuple[str, str]]:
    return {fault.key for fault in faults}


def _due(reading: Reading, policy: Policy) -> list[Fault]:
    """The faults that are worth a taint by now."""

    def is_early(fault: Fault) -> bool:
        gpu = fault.card and fault.card.find(reading.status["gpus"])
        conditions = (gpu or reading.status)["conditions"]
        ages = (reading.time - parse_time(each["since"]) for each in conditions if each["reason"] == fault.reason)
        return fault.reason in _SETTING_UP and any(age < policy.setup_grace for age in ages)

    return [fault for fault in readings.faults(reading.status) if not is_early(fault)]


def _follow(
    hold: Hold, due: list[Fault], before: Iterable[Fault], reading: Reading, policy: Policy, notices: list[Notice]
) -> Hold | None:
    """The hold after this reading, or None once there is evidence. It adds to `notices`."""
    status = reading.status
    new = [fault for fault in due if fault.key not in _keys(hold.faults)]
    if hold.since is None or new or _keys(due) - _keys(before):
        cards = hold.cards or tuple(Card.of(gpu) for gpu in status["gpus"] if gpu["uuid"])
        return Hold(hold.key, (*hold.faults, *new), cards, reading.time, suspended_for=hold.suspended_for)
    if readings.faults(status) or any(readings.unknowns(status)):
        return hold

    drain = resume_rules.Drain(tuple(fault.finding for fault in hold.faults), cards=hold.cards)
    suspects = all_parts(resume_rules.to_probe(drain, status["gpus"]))
    outcomes = {part.name: _outcome(part.status["probe"], hold.since) for part in suspects}
    # Jobs end, but an exclusive GPU is never probed unasked.
    obstacle = resume_rules.obstacle(drain, status, outcomes, len(hold.cards), "exclusive" not in outcomes.values())
    if not obstacle:
        message = "Each GPU that took the node out has passed a probe since."
        notices.append(Notice("GPUTaintLifted", message, is_warning=False))
        return None
    mended_at = reading.time if hold.mended_at is None else hold.mended_at
    is_overdue = reading.time - mended_at >= policy.patience
    needs_admin = hold.needs_admin or obstacle.needs_admin or is_overdue
    if needs_admin and not hold.needs_admin:
        waited = "" if obstacle.needs_admin else f" after {duration(policy.patience)}"
        message = f"The fault is over, but the taint stays{waited}: {obstacle.text}. To let pods on, remove {hold.key}."
        notices.append(Notice("GPUNeedsAdmin", message))
    return replace(hold, mended_at=mended_at, obstacle=obstacle.text, needs_admin=needs_admin)


def _outcome(probe: ProbeStatus | None, since: float) -> str:
    if probe and probe["error"]:
        return "failed"
    if probe and probe["last_success"] and parse_time(probe["last_success"]) > since:
        return "passed"
    # A probe that was skipped as unavailable met the fault itself.
    return probe["skipped"] if probe and probe["skipped"] and probe["skipped"] != "unavailable" else "none since"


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

    record, taints, more = decide_taint(record, before.faults, node.taints, reading, policy, leeway)
    is_cordoned = node.is_cordoned
    if leeway.allows != "no_change":
        record, is_cordoned = decide_cordon(record, is_cordoned)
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
    has_gpus = before.has_gpus or bool(reading.status["gpus"])
    return replace(record, summary=_summary(faults, unknowns), has_gpus=has_gpus, faults=(*faults, *hidden)), notices


def _summary(faults: Sequence[Fault], unknowns: Sequence[Fault]) -> Summary:
    """It leaves out the exporter's messages, which may change with every poll."""
    if not (found := faults or unknowns):
        return Summary("False", "GPUsAreUsable", "Every GPU is fit for jobs.")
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
