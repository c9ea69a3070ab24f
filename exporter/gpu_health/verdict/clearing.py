"""Decides which faults a kernel record raises, and when faults, records and failed probes stop counting."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from gpu_health.model import xids
from gpu_health.model.facts import NEVER_PROBED, NODE, Facts, Fault, Gpu, KernelRecord, ProbeRecord
from gpu_health.model.kernel_causes import KERNEL_CAUSES
from gpu_health.model.policy import Policy
from gpu_health.verdict import driver, probe_safety

_LONGEST_DRIVER_LOAD = 120.0  # the most seconds that the driver is taken to need to load
_FAULTS_OF_A_GPU: Final = ("fallen_off_bus", "lost", "pcie_unrecovered", "reset_required", "reboot_required")


def faults_of(record: KernelRecord, policy: Policy) -> Iterator[tuple[str, Fault]]:
    """Yields each fault that the record raises, with the address of its GPU or with NODE.

    A line that names no GPU raises no fault for any GPU.
    """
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
    """Says whether a kernel record still counts after the driver has loaded again at `loaded_at`.

    The driver prints its "loading" line only after it has tried each card. So the records just before that line belong
    to the new load, and must be kept.
    """
    cause = KERNEL_CAUSES.get(note.kind)
    stage = cause.stage if cause else "start" if note.kind == "init_failed" else None
    if stage == "boot":
        return True
    # If the driver has loaded before, a GPU's failure to start may belong to that earlier load.
    is_of_this_load = stage == "probe" or (stage == "start" and not last_loaded_at)
    return is_of_this_load and note.at > max(last_loaded_at or float("-inf"), loaded_at - _LONGEST_DRIVER_LOAD)


def withdraws_recovery(record: KernelRecord) -> bool:
    """Says whether the record is an Xid 154 by which the driver stops asking for a reset or reboot."""
    return record.recovery_action is not None and record.recovery_action not in driver.RECOVERY_ACTIONS


def has_expired(fault: Fault, policy: Policy, now: float) -> bool:
    """Says whether a fault of the node has ended with time alone. Only a lockup does."""
    return fault.kind == "lockup" and now - fault.last_at >= policy.fault_hold


def clearable_from(fault: Fault, gpu: Gpu, facts: Facts, policy: Policy, now: float) -> float | None:
    """Returns the time from which a passed probe would clear the fault, or None while nothing can clear it."""
    poll = driver.trusted_poll(gpu, facts, policy, now)
    if not poll or gpu.trouble_free_since is None:
        return None
    # Some drivers can't say whether the GPU has recovered. With such a driver, a fault clears by itself only if it
    # happened before the daemon's first start in this boot.
    if driver.recovery_action(poll) is None and fault.last_at >= facts.first_start:
        return None
    return max(fault.last_at + policy.fault_hold, gpu.trouble_free_since)


def has_cleared(fault: Fault, gpu: Gpu, facts: Facts, policy: Policy, now: float) -> bool:
    """Says whether a GPU's fault is over: enough time has passed, and the probes that can run have passed."""
    clearable_at = clearable_from(fault, gpu, facts, policy, now)
    # A probe follows each run of `qualify`, so the fault waits for that probe.
    if clearable_at is None or not gpu.poll or gpu.poll.at < clearable_at or gpu.qualifying:
        return False
    if fault.kind == "wrong_result":  # only a correct result clears this fault
        targets = [fault.target] if fault.target in gpu.poll.targets() else list(gpu.poll.targets())
        return bool(targets) and all(_has_passed(gpu.probes.get(target), clearable_at) for target in targets)
    if not policy.probes:
        return True
    for target in gpu.poll.targets():
        record = gpu.probes.get(target, NEVER_PROBED)
        probe_will_come = probe_safety.why_no_context(gpu, target, facts, policy, now) in (None, "settling", "paused")
        if probe_will_come and not (_has_passed(record, clearable_at) or record.obstacle):
            return False
        if record.failure and record.failure.phase == "init":  # even a probe without a context tries cuInit
            return False
    return True


def _has_passed(record: ProbeRecord | None, since: float) -> bool:
    return record is not None and not record.failure and record.passed_at is not None and record.passed_at >= since


def failure_has_lapsed(gpu: Gpu, target: str, facts: Facts, policy: Policy, now: float) -> bool:
    """Says whether a failed probe no longer counts, although no probe has passed since.

    That is so after the driver has loaded again, or after `fault.hold` if no new probe is allowed.
    """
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
