"""When a fault clears by itself.

Which faults a kernel record or an Xid raises, and how long a record is remembered.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from gpu_health.model import xids
from gpu_health.model.facts import NEVER_PROBED, NODE, Facts, Fault, Gpu, KernelRecord, ProbeRecord
from gpu_health.model.kernel_causes import KERNEL_CAUSES
from gpu_health.model.policy import Policy
from gpu_health.verdict import driver, probe_safety

_LOADING_TAKES = 120.0
_FAULTS_OF_A_GPU: Final = ("fallen_off_bus", "lost", "pcie_unrecovered", "reset_required", "reboot_required")


def faults_of(record: KernelRecord, policy: Policy) -> Iterator[tuple[str, Fault]]:
    """Each fault, with its GPU's address or NODE. A line that names no GPU raises none for a GPU."""
    kind, at = record.kind, record.at
    if kind == "xid":
        if xids.severity(record.code, record.fatal, policy) == "critical":
            yield record.address, Fault("xid", record.code, at, at, record.fatal)
        if record.recovery_action in driver.RECOVERY_ACTIONS:
            yield record.address, Fault("recovery_action", record.recovery_action or 0, at, at)
    elif kind in ("soft_lockup", "hung_task"):
        task = f"{record.detail}, " if record.detail else ""
        yield NODE, Fault("lockup", 0, at, at, detail=f"a {kind.replace('_', ' ')} ({task}pid {record.pid})")
    elif kind == "sxid" and record.fatal:
        yield NODE, Fault("sxid", record.code, at, at, True, record.detail)
    elif record.address:
        yield from ((record.address, Fault(name, 0, at, at)) for name in _FAULTS_OF_A_GPU if name == kind)


def outlasts_loading(note: KernelRecord, loaded_at: float, last_loaded_at: float) -> bool:
    """The driver prints its "loading" line only after it has tried each card, so that load's lines must stay."""
    cause = KERNEL_CAUSES.get(note.kind)
    stage = cause.stage if cause else "start" if note.kind == "init_failed" else None
    if stage == "boot":
        return True
    # After an earlier "loading" line, a GPU that failed to start may have done so under that driver.
    is_of_this_load = stage == "probe" or (stage == "start" and not last_loaded_at)
    return is_of_this_load and note.at > max(last_loaded_at or float("-inf"), loaded_at - _LOADING_TAKES)


def withdraws_recovery(record: KernelRecord) -> bool:
    """Xid 154 also says when the driver no longer asks for a reset."""
    return record.recovery_action is not None and record.recovery_action not in driver.RECOVERY_ACTIONS


def has_expired(fault: Fault, policy: Policy, now: float) -> bool:
    """Of the node's own faults, only a lockup ends with time alone."""
    return fault.kind == "lockup" and now - fault.last_at >= policy.fault_hold


def ripe_at(fault: Fault, gpu: Gpu, facts: Facts, policy: Policy, now: float) -> float | None:
    """From when a probe's pass would clear the fault; None while nothing would."""
    poll = driver.trusted_poll(gpu, facts, policy, now)
    if not poll or gpu.calm_since is None:
        return None
    # A driver that can't say whether it has recovered gets the benefit of the doubt only for old history.
    if driver.recovery_action(poll) is None and fault.last_at >= facts.first_start:
        return None
    return max(fault.last_at + policy.fault_hold, gpu.calm_since)


def has_cleared(fault: Fault, gpu: Gpu, facts: Facts, policy: Policy, now: float) -> bool:
    ripe = ripe_at(fault, gpu, facts, policy, now)
    if ripe is None or not gpu.poll or gpu.poll.at < ripe or gpu.qualifying:  # a probe will follow that
        return False
    if fault.kind == "wrong_result":  # only a right result can disprove it
        targets = [fault.target] if fault.target in gpu.poll.targets() else list(gpu.poll.targets())
        return bool(targets) and all(_has_passed(gpu.probes.get(target), ripe) for target in targets)
    if not policy.probes:
        return True
    for target in gpu.poll.targets():
        record = gpu.probes.get(target, NEVER_PROBED)
        probe_will_come = probe_safety.why_no_context(gpu, target, facts, policy, now) in (None, "settling", "paused")
        if probe_will_come and not (_has_passed(record, ripe) or record.obstacle):
            return False
        if record.failure and record.failure.phase == "init":  # which is tried even where no context is
            return False
    return True


def _has_passed(record: ProbeRecord | None, since: float) -> bool:
    return record is not None and not record.failure and record.passed_at is not None and record.passed_at >= since


def failure_has_lapsed(gpu: Gpu, target: str, facts: Facts, policy: Policy, now: float) -> bool:
    """A failed probe ends with a driver reload, or after `fault.hold` where no probe may follow it."""
    record = gpu.probes[target]
    if not record.failure or record.failed_at is None or record.stuck_pid:
        return False
    if record.failed_at <= facts.driver_loaded_at:
        return True
    if now - record.failed_at < policy.fault_hold or gpu.qualify_run(target):
        return False
    if not policy.probes:
        return True
    no_context = probe_safety.why_no_context(gpu, target, facts, policy, now) in ("exclusive", "in_use")
    return no_context and record.failure.phase != "init"  # cuInit is always tried again
