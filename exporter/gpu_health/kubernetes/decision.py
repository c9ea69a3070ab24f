"""Decides a node's condition, taint and Events, from the node as it is now and from its exporter's answer.

The exporter decides whether the node is fit. This module only decides what to do about that, and it writes nothing.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from gpu_health.common.text import duration, listed, parse_time, printable
from gpu_health.kubernetes import incidents
from gpu_health.kubernetes.objects import Node, Taint
from gpu_health.kubernetes.reading import Reading, faults_in, unknowns_in, why_no_verdict
from gpu_health.kubernetes.record import Fault, NodeCondition, PendingEvent, Record, TaintRecord
from gpu_health.model import fitness
from gpu_health.model.status import ProbeStatus
from gpu_health.status import findings, resume_rules
from gpu_health.status.devices import all_parts
from gpu_health.status.findings import Card

_TAINT_VALUE = "auto"  # if an admin changes this value, the controller no longer treats the taint as its own
# Every new node and every MIG change shows these reasons for a while. Pods can't be given such a GPU anyway.
_SETUP_REASONS = ("driver_not_loaded", "mig_no_instances")
_MAX_PENDING_EVENTS = 40  # all annotations of a node together can have at most 256 KiB

# The exporter's answer, or a condition that says why there is no usable answer, or None after a short silence.
PollResult = Reading | NodeCondition | None


class TaintPolicy(NamedTuple):
    """The values of the --taint flags."""

    enabled: bool
    key: str
    share: float  # the largest share of the GPU nodes that may be tainted
    setup_grace: float
    patience: float  # how long to wait for a passed probe before asking for an admin

    @property
    def taint(self) -> Taint:
        return Taint(self.key, _TAINT_VALUE, "NoSchedule")

    def limit(self, gpu_nodes: int) -> int:
        """Returns how many nodes may be tainted."""
        return fitness.most_nodes_to_take_out(gpu_nodes, self.share)


class TaintBudget(NamedTuple):
    """What the state of the rest of the cluster allows for this node's taint."""

    allows: Literal["anything", "no_new_taint", "no_change"] = "anything"
    suspend_for: str = ""  # a repairing DaemonSet that needs a pod on the node, and doesn't tolerate the taint


class Plan(NamedTuple):
    """What the node should look like."""

    record: Record
    taints: tuple[Taint, ...]
    is_cordoned: bool

    def changes_spec_of(self, node: Node) -> bool:
        return (self.taints, self.is_cordoned) != (node.taints, node.is_cordoned)


def decide(node: Node, owner: str, polled: PollResult, policy: TaintPolicy, budget: TaintBudget, now: float) -> Plan:
    """Returns what the node should look like after this poll. `now` is used only for the times of Events."""
    previous = replace(node.record, owner=owner) if node.record else Record(owner)
    record, events, reading = previous, list[PendingEvent](), None
    if isinstance(polled, Reading):
        if no_verdict := why_no_verdict(polled.status, record.has_gpus):
            record = replace(record, verdict=no_verdict)
        else:
            reading = polled
            record, events = _apply_reading(record, reading)
    # The cause of a silence may change with every poll. The first cause is kept, to avoid a write each time.
    elif polled and not (record.verdict and record.verdict.reason == polled.reason):
        record = replace(record, verdict=polled)

    taints, is_cordoned = node.taints, node.is_cordoned
    if budget.allows != "no_change":
        record, taints, taint_events = _decide_taint(record, previous.faults, taints, reading, policy, budget)
        record, is_cordoned = _decide_cordon(record, is_cordoned)
        events += taint_events
    dated = (
        replace(event, time=min(event.time or now, now), id=f"{node.uid} {node.version} {number}")
        for number, event in enumerate(events)
    )
    pending = (*record.pending_events, *dated)[-_MAX_PENDING_EVENTS:]
    return Plan(replace(record, pending_events=pending), taints, is_cordoned)


def node_condition(record: Record) -> NodeCondition | None:
    """Returns the condition to show on the node: the exporter's verdict, with a remark about the taint."""
    verdict, taint = record.verdict, record.taint
    if not verdict:
        return None
    if taint and taint.suspended_for:
        cordon = {
            "ours": " The controller has cordoned the node instead.",
            "removed": " Someone has uncordoned the node.",
        }
        remark = f"The taint is off until {taint.suspended_for} has a pod on this node.{cordon.get(record.cordon, '')}"
    elif taint and verdict.status == "False":
        reason = "NeedsAdmin" if taint.needs_admin else "AwaitingEvidence"
        why = taint.obstacle or "the controller is waiting for a passed probe"
        message = f"Still tainted for {_describe(taint.faults)}. The fault is over, but {why}."
        return NodeCondition("False", reason, message)
    elif taint and verdict.status == "Unknown":
        remark = f"Still tainted for {_describe(taint.faults)}."
    elif record.withheld:
        remark = "The node is not tainted, because the limit is reached."
    elif record.overruled and not taint:
        remark = "Someone else removed or changed the taint."
    else:
        return verdict
    return replace(verdict, message=f"{verdict.message} {remark}")


def without_own_taints(taints: Iterable[Taint], keys: Iterable[str]) -> tuple[Taint, ...]:
    """Returns the taints, without those that the controller would set under one of these keys."""
    own = [(key, _TAINT_VALUE, "NoSchedule") for key in keys]
    return tuple(taint for taint in taints if taint.identity not in own)


def _describe(faults: Iterable[Fault]) -> str:
    return findings.describe(fault.finding for fault in faults)


def _keys(faults: Iterable[Fault]) -> set[tuple[str, str]]:
    return {fault.key for fault in faults}


def _apply_reading(previous: Record, reading: Reading) -> tuple[Record, list[PendingEvent]]:
    """Returns the record with the reading's verdict and faults, and the Events for faults that began or ended."""
    record, events = incidents.new_fault_events(previous, reading)
    faults, unknowns = faults_in(reading.status), unknowns_in(reading.status)
    # The card id "" means that the exporter can see no GPU of the node.
    shown, unseen_cards = _keys(faults), {each.card_id for each in unknowns}
    # A fault has not ended just because the exporter can't see its GPU.
    hidden = [
        fault
        for fault in previous.faults
        if fault.key not in shown and unknowns and (not fault.card or unseen_cards & {"", fault.card_id})
    ]
    if previous.faults and not (faults or hidden):
        message = f"These faults have ended: {_describe(previous.faults)}."
        events.append(PendingEvent("GPUFaultEnded", message, is_warning=False))
    verdict = _verdict(reading.status["fit"], faults, unknowns)
    has_gpus = previous.has_gpus or bool(reading.status["gpus"])
    return replace(record, verdict=verdict, has_gpus=has_gpus, faults=(*faults, *hidden)), events


def _verdict(fit: bool | None, faults: Sequence[Fault], unknowns: Sequence[Fault]) -> NodeCondition:
    """Puts the exporter's verdict into words. The exporter's own messages are left out, as they change every poll."""
    if fit:
        return NodeCondition("False", "GPUsAreUsable", "Every GPU is fit for jobs.")
    causes = faults or unknowns or [Fault("unknown")]
    cards = dict.fromkeys(each.card.uuid or each.card.address for each in causes if each.card)
    message = f"{_describe(causes)}{f' ({listed(cards, most=8)})' if cards else ''}."
    reason = causes[0].reason.title().replace("_", "").replace("Gpu", "GPU")
    return NodeCondition("True" if faults else "Unknown", reason, printable(message, 800))


def _decide_taint(
    record: Record,
    previous_faults: Sequence[Fault],
    taints: tuple[Taint, ...],
    reading: Reading | None,
    policy: TaintPolicy,
    budget: TaintBudget,
) -> tuple[Record, tuple[Taint, ...], list[PendingEvent]]:
    """Returns the new record, all taints that the node should have, and the Events about the controller's taint.

    `reading` is None if the exporter gave no verdict. Then no fault can cause a new taint, and no probe can lift one.
    """
    taint, events = record.taint, []
    other_taints = without_own_taints(taints, [policy.key, taint.key if taint else policy.key])
    is_tainted = other_taints != taints
    if not policy.enabled:
        if is_tainted:
            message = "The taint was removed, because tainting is turned off."
            events.append(PendingEvent("GPUTaintLifted", message, is_warning=False))
        return replace(record, taint=None, withheld=False, overruled=()), other_taints, events

    # Kubernetes allows only one taint with the same key and effect.
    is_taken_over = any((other.key, other.effect) == (policy.key, "NoSchedule") for other in other_taints)
    overruled = record.overruled
    if taint and (is_taken_over or not (is_tainted or taint.suspended_for)):
        message = "Someone else removed or changed the taint. The node will be tainted again only for a new fault."
        events.append(PendingEvent("GPUTaintOverruled", message, is_warning=False))
        taint, overruled = None, tuple(previous_faults)
    elif is_tainted and not taint:  # the record was lost, so any GPU may have caused the taint
        taint = TaintRecord(policy.key, record.faults or (Fault("an earlier fault"),))
    overruled = tuple(fault for fault in overruled if fault.key in _keys(record.faults))

    withheld = record.withheld
    if reading:
        faults = _faults_past_grace(reading, policy)
        # A node that never had a GPU gets no GPU pods anyway. A taint would only keep its other pods away.
        may_taint = record.has_gpus and not is_taken_over
        causes = [fault for fault in faults if may_taint and fault.key not in _keys(overruled)]
        withheld = bool(causes) and not taint and budget.allows == "no_new_taint"
        if taint or (causes and not withheld):
            taint = _update_taint(
                taint or TaintRecord(policy.key, ()), faults, previous_faults, reading, policy, events
            )
        elif withheld and not record.withheld:
            message = f"The node is not tainted for {_describe(causes)}, because the limit on tainted nodes is reached."
            events.append(PendingEvent("GPUTaintLimit", message))

    if taint and budget.suspend_for and not taint.suspended_for:
        message = (
            f"A cordon replaces the taint until the DaemonSet {budget.suspend_for} has a pod on this node. "
            f"To avoid this, give the DaemonSet a toleration for {policy.key}."
        )
        events.append(PendingEvent("GPUTaintSuspended", message))
    elif taint and not budget.suspend_for and not is_tainted:
        message = f"The node is tainted to keep new pods off it, because of {_describe(taint.faults)}."
        events.append(PendingEvent("GPUTainted", message))
    taint = taint and replace(taint, key=policy.key, suspended_for=budget.suspend_for)
    wanted = (*other_taints, policy.taint) if taint and not budget.suspend_for else other_taints
    is_same = {each.identity for each in taints} == {each.identity for each in wanted}
    return replace(record, taint=taint, withheld=withheld, overruled=overruled), taints if is_same else wanted, events


def _faults_past_grace(reading: Reading, policy: TaintPolicy) -> list[Fault]:
    """Returns the reading's faults, without those that are normal while a node is being set up."""

    def is_within_grace(fault: Fault) -> bool:
        gpu = fault.card and fault.card.find(reading.status["gpus"])
        conditions = (gpu or reading.status)["conditions"]
        ages = (reading.time - parse_time(each["since"]) for each in conditions if each["reason"] == fault.reason)
        return fault.reason in _SETUP_REASONS and any(age < policy.setup_grace for age in ages)

    return [fault for fault in faults_in(reading.status) if not is_within_grace(fault)]


def _update_taint(
    taint: TaintRecord,
    faults: list[Fault],
    previous_faults: Iterable[Fault],
    reading: Reading,
    policy: TaintPolicy,
    events: list[PendingEvent],
) -> TaintRecord | None:
    """Returns the taint's record after this reading, or None if the taint can be lifted. It appends to `events`."""
    status = reading.status
    new_faults = [fault for fault in faults if fault.key not in _keys(taint.faults)]
    if taint.last_fault_at is None or new_faults or _keys(faults) - _keys(previous_faults):
        cards = taint.cards or tuple(Card.of(gpu) for gpu in status["gpus"] if gpu["uuid"])
        all_faults = (*taint.faults, *new_faults)
        return TaintRecord(taint.key, all_faults, cards, reading.time, suspended_for=taint.suspended_for)
    if not status["fit"]:
        return taint

    drain = resume_rules.Drain(tuple(fault.finding for fault in taint.faults), cards=taint.cards)
    suspects = all_parts(resume_rules.to_probe(drain, status["gpus"]))
    outcomes = {part.name: _probe_outcome(part.status["probe"], taint.last_fault_at) for part in suspects}
    # A busy GPU is probed when its job ends. But a GPU in exclusive mode is probed only when an admin asks.
    obstacle = resume_rules.obstacle(drain, status, outcomes, len(taint.cards), "exclusive" not in outcomes.values())
    if not obstacle:
        message = "The taint was removed, because each GPU that caused it has passed a probe since its fault."
        events.append(PendingEvent("GPUTaintLifted", message, is_warning=False))
        return None
    ended_at = reading.time if taint.faults_ended_at is None else taint.faults_ended_at
    is_overdue = reading.time - ended_at >= policy.patience
    needs_admin = taint.needs_admin or obstacle.needs_admin or is_overdue
    if needs_admin and not taint.needs_admin:
        waited = "" if obstacle.needs_admin else f" after {duration(policy.patience)}"
        message = (
            f"The fault is over, but the node is still tainted{waited}: {obstacle.text}. "
            f"To allow new pods on the node, remove the taint {taint.key}."
        )
        events.append(PendingEvent("GPUNeedsAdmin", message))
    return replace(taint, faults_ended_at=ended_at, obstacle=obstacle.text, needs_admin=needs_admin)


def _probe_outcome(probe: ProbeStatus | None, fault_at: float) -> str:
    """Returns how a device's probes have gone since the fault: passed, failed, or why there was none."""
    if probe and probe["error"]:
        return "failed"
    if probe and probe["last_success"] and parse_time(probe["last_success"]) > fault_at:
        return "passed"
    # The skip reason "unavailable" dates from the fault itself, so it says nothing about the time after the fault.
    if probe and probe["skipped"] and probe["skipped"] != "unavailable":
        return probe["skipped"]
    return "none since the fault"


def _decide_cordon(record: Record, is_cordoned: bool) -> tuple[Record, bool]:
    """Returns the new record, and whether the node should be cordoned.

    While the taint is suspended for a repairing pod, a cordon replaces the taint. The pods of DaemonSets tolerate a
    cordon and other pods don't, so a waiting job can't take the broken GPU meanwhile.
    """
    if not (record.taint and record.taint.suspended_for):
        return replace(record, cordon=""), is_cordoned and not record.owns_cordon
    if is_cordoned:
        return record, True
    # Someone removed the controller's cordon. That may have been the GPU Operator and not an admin, so the taint does
    # not count as overruled.
    if record.cordon:
        return replace(record, cordon="removed"), False
    return replace(record, cordon="ours"), True
