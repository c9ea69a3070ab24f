"""Finds the conditions of a GPU that is lost, hangs, needs a reset or has had a critical Xid."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_health.common.text import duration, listed
from gpu_health.model import xids
from gpu_health.model.facts import GPU_IS_LOST, RESET_REQUIRED, WHOLE_GPU, Facts, Fault, Gpu, NoteName, Poll, Trouble
from gpu_health.model.policy import Policy
from gpu_health.model.reasons import Action
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import access_rules, cuda_rules, driver, fixes, install_rules, startup_causes

_ACTION_ORDER: tuple[Action, ...] = ("reboot", "reset", "investigate")
_LOSSES = {
    "fallen_off_bus": "The kernel log says that the GPU has fallen off the bus.",
    "lost": "The kernel log says that the GPU is lost.",
    "pcie_unrecovered": "The kernel could not recover the GPU's link after a fatal PCIe error (see its AER lines).",
}


def describe_loss(fault: Fault) -> str | None:
    """Returns a sentence that says how the GPU was lost, or None if this fault does not mean a lost GPU."""
    if (fault.kind, fault.code) == ("xid", xids.FELL_OFF_THE_BUS):
        return "The GPU has fallen off the bus (Xid 79)."
    return _LOSSES.get(fault.kind)


def hung(trouble: Trouble, policy: Policy) -> Condition:
    limit = policy.first_call_timeout if trouble.starting else policy.poll_timeout
    return condition(
        "driver_hung",
        f"The NVIDIA driver is hung: {trouble.call} has not returned within {duration(limit)}. New jobs and "
        "nvidia-smi will hang too.",
        Step("Save the kernel log", "dmesg -T", needs_root=True),
        fixes.REBOOT,
        since=trouble.since,
    )


def conditions(gpu: Gpu, poll: Poll | None, facts: Facts, policy: Policy, now: float) -> Iterator[Condition]:
    trouble = driver.established(gpu.trouble, policy, now)
    faults = [
        fault
        for fault in gpu.faults
        if fault.kind != "xid" or xids.severity(fault.code, fault.fatal, policy) == "critical"
    ]
    if lost := _lost(gpu, trouble, faults, facts) or _dead(gpu, facts, policy, now):
        yield lost  # for a lost GPU, a hang or a request for a reset would add nothing
    else:
        if reset := _reset_required(gpu, poll, trouble, faults, facts):
            yield reset
        if trouble and trouble.kind == "hung":
            yield hung(trouble, policy)
    if critical := [fault for fault in faults if fault.kind == "xid" and not describe_loss(fault)]:
        yield _xid_fault(gpu, critical)


def _lost(gpu: Gpu, trouble: Trouble | None, faults: list[Fault], facts: Facts) -> Condition | None:
    for fault in faults:
        if message := describe_loss(fault):
            return condition("gpu_lost", message, fixes.POWER_CYCLE, since=fault.first_at)
    if trouble and trouble.code == GPU_IS_LOST:
        return condition("gpu_lost", f"{driver.describe(trouble)}.", fixes.POWER_CYCLE)
    if trouble and trouble.kind == "unlisted":
        return _unlisted(gpu, facts)
    error = trouble or facts.driver.trouble
    is_bound = not gpu.pci or gpu.pci.driver == "nvidia"
    if error and is_bound and driver.may_be_dead(error) and (cause := startup_causes.of_gpu(gpu, facts)):
        message = f"The GPU didn't start, and {driver.describe(error)}. {cause.says}"
        return condition("gpu_lost", message, *cause.steps, action=cause.action)
    return None


def _unlisted(gpu: Gpu, facts: Facts) -> Condition:
    if not gpu.pci:
        return condition("gpu_lost", "NVML no longer lists the GPU, and it is not on the PCI bus.", fixes.POWER_CYCLE)
    message = "The GPU is on the PCI bus, but NVML doesn't list it."
    if cause := startup_causes.of_gpu(gpu, facts):
        return condition("gpu_lost", f"{message} {cause.says}", *cause.steps, action=cause.action)
    steps = [fixes.READ_KERNEL_LOG, fixes.POWER_CYCLE]
    if failed := startup_causes.failed_start(gpu, facts):
        code = f" ({failed.detail})" if failed.detail else ""
        message += f" The kernel log says that RmInitAdapter failed{code}, but does not say why."
    elif not gpu.pci.driver:
        message += " No driver is bound to the GPU, and the cause is not known."
    elif not_given := access_rules.of_gpu(gpu, facts) or install_rules.of_unlisted_gpu(facts):
        return not_given
    elif facts.machine.pod:
        steps[:0] = install_rules.IF_THE_NODE_LISTS_IT
    elif facts.driver.count:
        steps.insert(0, fixes.expect_fewer(facts.driver.count))
    return condition("gpu_lost", message, *steps)


def _unexplained_error(gpu: Gpu, facts: Facts) -> Trouble | None:
    """Returns the GPU's unspecific NVML error. If the node has only one GPU, an error of all NVML counts too."""
    trouble = gpu.trouble or (facts.driver.trouble if len(facts.gpus) == 1 else None)
    return trouble if driver.may_be_dead(trouble) else None


def _logged_without_address(kind: NoteName, facts: Facts) -> bool:
    return any(note.kind == kind and not note.address for note in facts.notes)


def _dead(gpu: Gpu, facts: Facts, policy: Policy, now: float) -> Condition | None:
    """Returns `gpu_lost` if NVML gives an unspecific error, and the kernel log or a probe confirms the loss.

    The error alone proves nothing, because a container that has lost its devices gets the same error for every GPU. If
    a missing device file explains the error, the result is `no_permission`.
    """
    if not (trouble := _unexplained_error(gpu, facts)):
        return None
    if out_of_reach := access_rules.of_gpu(gpu, facts):
        return out_of_reach
    if _logged_without_address("lost", facts):
        message = f"{driver.describe(trouble)}, and the kernel log says that a GPU is lost."
        return condition("gpu_lost", message, fixes.POWER_CYCLE)
    record = gpu.probes.get(WHOLE_GPU)
    cuinit_fails = record and cuda_rules.init_error(record) and cuda_rules.is_confirmed(record, policy)
    if record and record.failure and cuinit_fails and driver.a_neighbour_answers(gpu, facts, policy, now):
        message = f"{driver.describe(trouble)} while other GPUs answer, and {cuda_rules.describe(record.failure)}."
        return condition("gpu_lost", message, fixes.POWER_CYCLE)
    return None


def _reset_required(
    gpu: Gpu, poll: Poll | None, trouble: Trouble | None, faults: list[Fault], facts: Facts
) -> Condition | None:
    requests: list[tuple[Action, str]] = []
    if poll and (asked := driver.RECOVERY_ACTIONS.get(driver.recovery_action(poll))):
        requests.append((asked[0], f"The driver asks for {asked[1]}."))
    if trouble and trouble.code == RESET_REQUIRED:
        requests.append(("reset", f"{driver.describe(trouble)}."))
    if _unexplained_error(gpu, facts) and _logged_without_address("reboot_required", facts):
        requests.append(("reboot", "NVML gives errors for the GPU, and the kernel log says that a reboot is needed."))
    logged = [fault for fault in faults if fault.kind in ("recovery_action", "reset_required", "reboot_required")]
    for fault in logged:
        if asked := driver.RECOVERY_ACTIONS.get(fault.code):
            requests.append((asked[0], f"The driver asks for {asked[1]} (Xid 154)."))
        elif fault.kind == "reboot_required":
            requests.append(("reboot", "The kernel log says that only a reboot recovers the GPU."))
        else:
            requests.append(("reset", "The kernel log says that the GPU needs a reset."))
    if not requests:
        return None
    action, message = min(requests, key=lambda request: _ACTION_ORDER.index(request[0]))
    codes = {poll and driver.recovery_action(poll), *(fault.code for fault in logged)}
    fix = fixes.recover(action, gpu.identity, then_clear=bool(faults), bus=driver.BUS_RESET in codes)
    since = min((fault.first_at for fault in logged), default=None)
    return condition("reset_required", message, fix, action=action, since=since)


def _xid_fault(gpu: Gpu, faults: list[Fault]) -> Condition:
    action = min((xids.action(fault.code, fault.fatal) for fault in faults), key=_ACTION_ORDER.index)
    named = listed((f"Xid {fault.code} ({xids.summary(fault.code)})" for fault in faults), most=8)
    bus = any(xids.needs_bus_reset(fault.code) for fault in faults)
    return condition(
        "xid_fault",
        f"The GPU has had {named}, and is not yet known to have recovered.",
        fixes.recover(action, gpu.identity, then_clear=True, bus=bus),
        action=action,
        since=min(fault.first_at for fault in faults),
    )
