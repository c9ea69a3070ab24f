"""Which probes to start now, and when to look again: a pure function of the facts and the time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpu_health.model.facts import NEVER_PROBED, WHOLE_GPU, Claim, Facts, Gpu, ProbeRecord, Skip
from gpu_health.model.policy import Policy
from gpu_health.monitor.probing.records import TargetKey
from gpu_health.verdict import access_rules, clearing, cuda_rules, driver, probe_safety

MAX_AT_ONCE = 2
RETRY = 1.0  # after a first failure, and the least time between a target's probes
RETRY_WHILE_FAILING = 60.0
AFTER_XID = 5.0  # the least time between the probes that Xids ask for


class RunnerLoad(NamedTuple):
    """What the runner is doing."""

    running: Collection[TargetKey] = ()
    is_stuck: bool = False  # so many probes have outlived SIGKILL that no more may start
    lingering: Collection[TargetKey] = ()  # whose last probe won't die; trying these again starts no process
    repeats: bool = True  # else each target is probed until there is a verdict on it, and no longer


class Plan(NamedTuple):
    start: list[TargetKey]
    skip: dict[TargetKey, Skip]  # due, but not to be started
    wake_at: float
    is_incomplete: bool  # the verdict still waits for a probe


class _Next(NamedTuple):
    at: float
    is_awaited: bool


def targets(gpu: Gpu) -> Collection[str]:
    if not gpu.poll or driver.may_be_dead(gpu.trouble):
        return (WHOLE_GPU,)
    return gpu.poll.targets() or (WHOLE_GPU,)


def awaits_poll(gpu: Gpu, facts: Facts, policy: Policy, now: float) -> bool:
    """Whether NVML has yet to answer or fail: at the start, between two workers, or after we were stopped."""
    troubles = [trouble for trouble in (gpu.trouble, facts.driver.trouble) if trouble]
    if facts.paused or not all(trouble.is_remembered for trouble in troubles):
        return False
    if troubles:
        return True
    if facts.driver.opened_at is None or not gpu.poll:
        return True
    return now - gpu.poll.at > policy.stale_after >= now - facts.awake_since


def why_no_start(gpu: Gpu, target: str, facts: Facts, policy: Policy, now: float, claim: Claim = "none") -> Skip | None:
    if probe_safety.is_paused(gpu, target, facts, claim):
        return "paused"
    if gpu.qualify_run(target):
        return "in_use"
    if driver.may_be_dead(gpu.trouble):  # cuInit tells a dead GPU from one that only NVML can't read
        can_tell = driver.a_neighbour_answers(gpu, facts, policy, now) and not access_rules.missing_file(gpu, facts)
        return None if can_tell else "unavailable"
    poll = probe_safety.reachable(gpu, facts, policy, now)
    return None if poll and target in poll.targets() else "unavailable"


def awaits_xid_probe(gpu: Gpu, record: ProbeRecord) -> bool:
    return gpu.xid_heard_at is not None and record.began is not None and gpu.xid_heard_at > record.began


def plan(gpus: Iterable[Gpu], facts: Facts, policy: Policy, load: RunnerLoad, now: float) -> Plan:
    """For those of the node's GPUs that are to be probed."""
    busy = {key.address for key in load.running}  # a GPU has one routine probe at a time
    due: list[tuple[float, TargetKey]] = []
    skip: dict[TargetKey, Skip] = {}
    wake_at, is_incomplete = math.inf, bool(load.running)
    for gpu in gpus:
        for target in () if gpu.identity.address in busy else targets(gpu):
            key, record = TargetKey(gpu.identity.address, target), gpu.probes.get(target, NEVER_PROBED)
            if awaits_poll(gpu, facts, policy, now):
                is_incomplete |= _routine(gpu, record, policy, load).is_awaited
                continue
            refusal = why_no_start(gpu, target, facts, policy, now)
            if not refusal and load.is_stuck and key not in load.lingering:
                refusal = "unavailable"
            at, is_awaited = _routine(gpu, record, policy, load)
            if not refusal and (reason_at := _earliest_reason(gpu, target, facts, policy, now)) < math.inf:
                at, is_awaited = min(at, max(reason_at, _rested_at(record, policy))), is_awaited or reason_at <= now
            is_incomplete |= is_awaited
            if at > now:
                wake_at = min(wake_at, at)
            elif refusal:
                skip[key] = refusal
            else:
                # A retry goes first, except after cuInit, whose meaning depends on the other GPUs.
                is_retry = record.streak == 1 and not cuda_rules.init_error(record)
                due.append((-math.inf if is_retry else at, key))
    start: list[TargetKey] = []
    for _, key in sorted(due, key=lambda waiting: waiting[0]):
        if key.address not in busy and len(load.running) + len(start) < MAX_AT_ONCE:
            busy.add(key.address)
            start.append(key)
    return Plan(start, skip, wake_at, is_incomplete)


def _rested_at(record: ProbeRecord, policy: Policy) -> float:
    return 0 if record.ended is None else record.ended + min(RETRY, policy.probe_interval)


def _routine(gpu: Gpu, record: ProbeRecord, policy: Policy, load: RunnerLoad) -> _Next:
    """The next probe as far as the last one decides it."""
    if record.began is None or record.ended is None:
        return _Next(0, True)
    has_just_failed = record.failure is not None and record.failed_at == record.began
    if record.wanted or (has_just_failed and record.streak == 1):
        return _Next(_rested_at(record, policy), True)
    if not load.repeats:
        return _Next(math.inf, False)
    at = record.began + policy.probe_interval
    if record.last_skip == "killed":  # an epilog is at work
        at = min(at, record.ended + max(RETRY, policy.probe_settle))
    elif has_just_failed or record.obstacle or driver.may_be_dead(gpu.trouble):
        at = record.ended + min(policy.probe_interval, RETRY_WHILE_FAILING)
    return _Next(at, False)


def _earliest_reason(gpu: Gpu, target: str, facts: Facts, policy: Policy, now: float) -> float:
    """When something that has happened since the last probe calls for another."""
    record = gpu.probes.get(target, NEVER_PROBED)
    if (began := record.began) is None or record.owes == "start":
        return now
    reasons = [math.inf]
    if awaits_xid_probe(gpu, record):
        reasons.append(now if record.after_xid_at is None else record.after_xid_at + AFTER_XID)
    if gpu.trouble or not gpu.poll:  # NVML's errors began after the last probe, if a poll has worked since
        return now if gpu.poll and gpu.poll.at > began else min(reasons)
    changed_at = gpu.poll.targets()[target].changed_at or -math.inf
    skip = probe_safety.why_no_context(gpu, target, facts, policy, now)
    if skip == "settling":
        reasons.append(changed_at + policy.probe_settle)
    elif skip is None:
        if record.owes == "context" or changed_at > began:
            reasons.append(now)
        ripe = (clearing.ripe_at(fault, gpu, facts, policy, now) for fault in gpu.faults)
        reasons += [at for at in ripe if at is not None and at > began]
    return min(reasons)
