"""Decides which probes to start now, and when to plan again. Only the facts and the time are used."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpu_health.model.facts import NEVER_PROBED, WHOLE_GPU, Claim, Facts, Gpu, ProbeRecord, Skip
from gpu_health.model.policy import Policy
from gpu_health.monitor.probing.records import TargetKey
from gpu_health.verdict import access_rules, clearing, cuda_rules, driver, probe_safety

MAX_AT_ONCE = 2
# The seconds before a first failure is retried. It is also the least time between two probes of a target.
RETRY = 1.0
RETRY_WHILE_FAILING = 60.0  # the most seconds between the probes of a failing target
AFTER_XID = 5.0  # the least seconds between two probes that Xids cause


class RunnerLoad(NamedTuple):
    """The state of the runner, as far as the plan depends on it."""

    running: Collection[TargetKey] = ()
    is_stuck: bool = False  # whether so many probes have survived SIGKILL that no more may start
    # The targets whose last probe has not exited. They are probed even if `is_stuck`, because such a probe only waits
    # for the old process and starts no new one.
    still_alive: Collection[TargetKey] = ()
    repeats: bool = True  # if false, each target is probed only until there is a verdict on it
    has_lone_probe: bool = False  # whether a probe on demand must run alone, so that no other may start


class Plan(NamedTuple):
    """What the runner should do now."""

    start: list[TargetKey]
    skip: dict[TargetKey, Skip]  # the probes that are due but may not start, each with the reason
    wake_at: float  # when to plan again
    is_incomplete: bool  # whether the verdict still waits for a probe


class _NextProbe(NamedTuple):
    """When a target's next probe is due, and whether the verdict waits for that probe."""

    at: float
    is_awaited: bool


def targets(gpu: Gpu) -> Collection[str]:
    """Returns the GPU's targets to probe: its MIG instances if they are known, or else the whole GPU."""
    if not gpu.poll or driver.may_be_dead(gpu.trouble):
        return (WHOLE_GPU,)
    return gpu.poll.targets() or (WHOLE_GPU,)


def awaits_poll(gpu: Gpu, facts: Facts, policy: Policy, now: float) -> bool:
    """Says whether NVML has neither answered nor failed for the GPU yet.

    That is so at start-up, while the worker is being replaced, and just after this process was stopped for a while.
    """
    troubles = [trouble for trouble in (gpu.trouble, facts.driver.trouble) if trouble]
    if facts.paused or not all(trouble.is_remembered for trouble in troubles):
        return False
    if troubles:
        return True
    if facts.driver.opened_at is None or not gpu.poll:
        return True
    return now - gpu.poll.at > policy.stale_after >= now - facts.awake_since


def why_no_start(gpu: Gpu, target: str, facts: Facts, policy: Policy, now: float, claim: Claim = "none") -> Skip | None:
    """Returns the reason why no probe of the target may start now, or None if a probe may start."""
    if probe_safety.is_paused(gpu, target, facts, claim):
        return "paused"
    if gpu.qualify_run(target):
        return "in_use"
    if driver.may_be_dead(gpu.trouble):  # cuInit shows whether the GPU is dead, or only NVML can't read it
        can_tell = driver.a_neighbour_answers(gpu, facts, policy, now) and not access_rules.missing_file(gpu, facts)
        return None if can_tell else "unavailable"
    poll = probe_safety.reachable(gpu, facts, policy, now)
    return None if poll and target in poll.targets() else "unavailable"


def awaits_xid_probe(gpu: Gpu, record: ProbeRecord) -> bool:
    """Says whether the GPU has had an Xid since the target's last probe began."""
    return gpu.xid_heard_at is not None and record.began is not None and gpu.xid_heard_at > record.began


def plan(gpus: Iterable[Gpu], facts: Facts, policy: Policy, load: RunnerLoad, now: float) -> Plan:
    """Returns the plan for `gpus`, which are the GPUs that get routine probes."""
    busy = {key.address for key in load.running}  # a GPU runs one routine probe at a time
    due: list[tuple[float, TargetKey]] = []
    skip: dict[TargetKey, Skip] = {}
    wake_at, is_incomplete = math.inf, bool(load.running)
    for gpu in gpus:
        for target in () if gpu.identity.address in busy else targets(gpu):
            key, record = TargetKey(gpu.identity.address, target), gpu.probes.get(target, NEVER_PROBED)
            if awaits_poll(gpu, facts, policy, now):
                is_incomplete |= _next_routine_probe(gpu, record, policy, load).is_awaited
                continue
            refusal = why_no_start(gpu, target, facts, policy, now)
            if not refusal and load.is_stuck and key not in load.still_alive:
                refusal = "unavailable"
            at, is_awaited = _next_routine_probe(gpu, record, policy, load)
            if not refusal and (reason_at := _due_after_event(gpu, target, facts, policy, now)) < math.inf:
                at, is_awaited = (
                    min(at, max(reason_at, _earliest_next_probe(record, policy))),
                    is_awaited or reason_at <= now,
                )
            is_incomplete |= is_awaited
            if at > now:
                wake_at = min(wake_at, at)
            elif refusal:
                skip[key] = refusal
            else:
                # A retry goes first. The exception is a cuInit failure, whose meaning depends on the other GPUs'
                # probes.
                is_retry = record.streak == 1 and not cuda_rules.init_error(record)
                due.append((-math.inf if is_retry else at, key))
    start: list[TargetKey] = []
    room = 0 if load.has_lone_probe else MAX_AT_ONCE - len(load.running)
    for _, key in sorted(due, key=lambda waiting: waiting[0]):
        if key.address not in busy and len(start) < room:
            busy.add(key.address)
            start.append(key)
    return Plan(start, skip, wake_at, is_incomplete)


def _earliest_next_probe(record: ProbeRecord, policy: Policy) -> float:
    """Returns the earliest time at which the target may be probed again."""
    return 0 if record.ended is None else record.ended + min(RETRY, policy.probe_interval)


def _next_routine_probe(gpu: Gpu, record: ProbeRecord, policy: Policy, load: RunnerLoad) -> _NextProbe:
    """Returns when the next probe is due, judging only by the last probe."""
    if record.began is None or record.ended is None:
        return _NextProbe(0, True)
    has_just_failed = record.failure is not None and record.failed_at == record.began
    if record.wanted or (has_just_failed and record.streak == 1):
        return _NextProbe(_earliest_next_probe(record, policy), True)
    if not load.repeats:
        return _NextProbe(math.inf, False)
    at = record.began + policy.probe_interval
    if record.last_skip == "killed":  # the last probe was probably killed by a Slurm Epilog that is cleaning up
        at = min(at, record.ended + max(RETRY, policy.probe_settle))
    elif has_just_failed or record.obstacle or driver.may_be_dead(gpu.trouble):
        at = record.ended + min(policy.probe_interval, RETRY_WHILE_FAILING)
    return _NextProbe(at, False)


def _due_after_event(gpu: Gpu, target: str, facts: Facts, policy: Policy, now: float) -> float:
    """Returns when a probe is due because of an event since the last probe, or infinity if there is no event."""
    record = gpu.probes.get(target, NEVER_PROBED)
    if (began := record.began) is None or record.owes == "start":
        return now
    reasons = [math.inf]
    if awaits_xid_probe(gpu, record):
        reasons.append(now if record.after_xid_at is None else record.after_xid_at + AFTER_XID)
    # NVML has no answer for the GPU. If the last good poll is newer than the last probe, the GPU has not been probed
    # since its trouble began, so a probe is due now.
    if gpu.trouble or not gpu.poll:
        return now if gpu.poll and gpu.poll.at > began else min(reasons)
    changed_at = gpu.poll.targets()[target].changed_at or -math.inf
    skip = probe_safety.why_no_context(gpu, target, facts, policy, now)
    if skip == "settling":
        reasons.append(changed_at + policy.probe_settle)
    elif skip is None:
        if record.owes == "context" or changed_at > began:
            reasons.append(now)
        clearable = (clearing.clearable_from(fault, gpu, facts, policy, now) for fault in gpu.faults)
        reasons += [at for at in clearable if at is not None and at > began]
    return min(reasons)
