"""What failed probes mean: for one GPU, or for the node when every GPU fails to start CUDA alike."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gpu_health.common.text import duration, listed
from gpu_health.model import xids
from gpu_health.model.facts import WHOLE_GPU, Facts, Gpu, Poll, ProbeFailure, ProbeRecord
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import cuda_causes, fixes, install_rules, machine_fixes, probe_safety, startup_causes
from gpu_health.verdict.startup_causes import Cause

FAILURES_FOR_A_VERDICT = 2
_UNAVAILABLE = 46
_NEVER_ONE_GPUS = (802, 803, 804)  # the fabric, and the wrong libcuda


class SickGpu(NamedTuple):
    """A GPU that is lost or awaits a reset."""

    gpu: Gpu
    why: Condition


def stops_others(gpu: Gpu, found: Condition) -> bool:
    """Whether it can make cuInit fail for every GPU. Of the Xids, those do that leave the GPU without its firmware."""
    has_no_firmware = any(fault.kind == "xid" and fault.code in xids.STOPS_THE_FIRMWARE for fault in gpu.faults)
    return found.traits.stops_others or (found.reason == "xid_fault" and has_no_firmware)


class CudaInitSummary(NamedTuple):
    """How cuInit goes across the node."""

    shared: ProbeRecord | None = None  # the failure that every GPU gives
    undecided: bool = False  # some GPUs fail, and the others have not been tried since
    visible: int | None = None


def describe(failure: ProbeFailure) -> str:
    if failure.error == "timeout":
        return f"the probe timed out in phase {failure.phase}"
    if failure.error == "crash":
        return f"the probe crashed in phase {failure.phase} with {failure.detail}"
    if not failure.code:
        return failure.detail
    return f"{failure.detail} gives {failure.error} ({failure.code}) in phase {failure.phase}"


def init_error(record: ProbeRecord) -> str | None:
    return record.failure.error if record.failure and record.failure.phase == "init" else None


def is_confirmed(record: ProbeRecord, policy: Policy) -> bool:
    """Whether the probes have failed often enough for a verdict."""
    if not record.failure:
        return False
    return record.streak >= FAILURES_FOR_A_VERDICT or (policy.out_of_time and record.has_timed_out)


def summarise_cuda_init(facts: Facts, explained: Collection[str], policy: Policy, now: float) -> CudaInitSummary:
    """`explained` has the keys of the GPUs whose own conditions would make CUDA fail."""
    if not policy.probes or facts.paused or facts.driver.count is None or facts.driver.trouble:
        return CudaInitSummary()
    by_gpu = {
        gpu.key: [gpu.probes.get(target) for target in poll.targets()]
        for gpu in facts.gpus
        if (poll := probe_safety.reachable(gpu, facts, policy, now)) and poll.targets()
    }
    records = [record for of_gpu in by_gpu.values() for record in of_gpu]  # None where `check --gpus` leaves one out
    counted = all(record and record.visible is not None for record in records)
    visible = sum(any(record and record.visible for record in found) for found in by_gpu.values()) if counted else None
    failing = {key: [record for record in found if record and init_error(record)] for key, found in by_gpu.items()}
    failing = {key: found for key, found in failing.items() if found}
    if not failing:
        return CudaInitSummary(visible=visible)

    newest = max(
        (record for found in failing.values() for record in found), key=lambda record: record.failing_since or 0
    )
    tried = [record for record in records if record and record.checked_at is not None]
    began = min((record.failing_since or 0 for record in tried if init_error(record) == init_error(newest)), default=0)
    others = [record for record in tried if init_error(record) != init_error(newest)]
    if any((record.checked_at or 0) >= began for record in others):  # since then, one has given another answer
        return CudaInitSummary(visible=visible)
    code = newest.failure.code if newest.failure else 0
    confirmed = [
        key
        for key, found in failing.items()
        if any(is_confirmed(record, policy) and (key in explained or record.excuse != "condition") for record in found)
    ]
    heard_enough = len(tried) == len(records) or len(confirmed) > 1 or code in _NEVER_ONE_GPUS
    if not (heard_enough and all(map(init_error, others))):
        awaited = (record for record in records if record and init_error(record) != init_error(newest))
        # A GPU whose probes are paused or can't start may never answer, and must not hide another's failure.
        will_answer = any(record.owes != "start" and not record.obstacle for record in awaited)
        return CudaInitSummary(undecided=all(records) and will_answer and not policy.out_of_time, visible=visible)
    one_gpus_affair = len(failing) == 1 and (code == probe_safety.NO_DEVICE or len(facts.gpus) > 1)
    has_other_cause = one_gpus_affair or all(key in explained for key in failing)
    return CudaInitSummary(
        newest if confirmed and (code in _NEVER_ONE_GPUS or not has_other_cause) else None, visible=visible
    )


def node_conditions(census: CudaInitSummary, sick: SickGpu | None, facts: Facts) -> Iterator[Condition]:
    if census.shared and census.shared.failure:
        stuck = _stuck_probes((record for gpu in facts.gpus for record in gpu.probes.values()), facts)
        yield _init_failed(census.shared.failure, sick, facts, "on every GPU", stuck)
    obstacles = (record.obstacle for gpu in facts.gpus for record in gpu.probes.values())
    if (obstacle := next(filter(None, obstacles), None)) and not (facts.paused or facts.driver.trouble):
        yield probes_unavailable(obstacle)


def init_failed(
    failure: ProbeFailure, facts: Facts, policy: Policy, where: str, stuck_pid: int | None = None
) -> Condition:
    """For a caller that has tried cuInit itself."""
    stuck = _stuck_probes([ProbeRecord(failure, stuck_pid=stuck_pid)], facts)
    return machine_fixes.adapt(_init_failed(failure, None, facts, where, stuck), facts.machine, policy)


def _stuck_probes(records: Iterable[ProbeRecord], facts: Facts) -> Cause | None:
    """A probe that gave its answer in time may only be slow to die."""
    if not (pids := [record.stuck_pid for record in records if record.stuck_pid and record.has_timed_out]):
        return None
    save_stack = Step("Save the place where it is stuck", f"cat /proc/{pids[0]}/stack", needs_root=True)
    says = f"The probe (pid {listed(pids)}) is stuck in the driver and can't be killed, which no GPU reset can end."
    is_hosts_pid = facts.sees_host_processes  # else the host has another process under that number
    return Cause(says, (save_stack, fixes.REBOOT) if is_hosts_pid else (fixes.REBOOT,), "reboot")


def _init_failed(
    failure: ProbeFailure, sick: SickGpu | None, facts: Facts, where: str, stuck: Cause | None = None
) -> Condition:
    if misinstalled := install_rules.of_cuda(failure, describe(failure), facts):
        return misinstalled
    cause = _from_a_sick_gpu(sick, facts) if cuda_causes.may_come_from_a_sick_gpu(failure, facts) else None
    cause = stuck or cause
    says, steps, action = cause or cuda_causes.explain(failure, facts)
    if failure.code == probe_safety.SYSTEM_NOT_READY:
        message = f"The GPUs are not ready for CUDA: {where}, {describe(failure)}. {says}"
        return condition("fabric_not_ready", message, *steps, action=action)
    library = f"The library is {failure.library} and the driver {facts.driver.version}." if failure.library else ""
    message = " ".join(
        filter(None, [f"CUDA can't start: {where}, {describe(failure)}.", "" if cause else library, says])
    )
    return condition("cuda_init_failed", message, *steps, action=action)


def _from_a_sick_gpu(sick: SickGpu | None, facts: Facts) -> Cause | None:
    """cuInit opens every GPU, even those that it will hide, so one that can't start stops them all."""
    if sick:
        name, cause = fixes.name(sick.gpu.identity), Cause(sick.why.message, sick.why.steps, sick.why.action)
    elif unseen := startup_causes.of_unseen_gpu(facts):
        name, cause = unseen
    else:
        return None
    steps = cause.steps
    if cause.action == "configure" and sick and sick.gpu.pci and sick.gpu.pci.driver == "nvidia":
        text = "To use the other GPUs until then, stop nvidia-persistenced and hide that card"
        steps += (fixes.paused(Step(text, f"nvidia-smi drain -p {name} -m 1", "gpu")),)
    return Cause(f"One sick GPU can do that to the rest, and GPU {name} is one. {cause.says}", steps, cause.action)


def probes_unavailable(obstacle: ProbeFailure) -> Condition:
    install = fixes.INSTALL_LIBRARIES
    if obstacle.error == "not_started":
        message = f"A probe can't be started: {obstacle.detail}."
        return condition("probes_unavailable", message, fixes.RAISE_LIMITS)
    if obstacle.missing_file:
        message = f"CUDA needs {obstacle.missing_file}, which our sandbox lets us neither open nor make. Jobs may."
        command = "nvidia-smi -L" if "nvidia-caps" in obstacle.missing_file else "nvidia-modprobe -u -c 0"
        step = Step("Have the device file made", command, "driver", needs_root=True)
        return condition("probes_unavailable", message, step, fixes.ALLOW_THE_FILE)
    if obstacle.error == "no_library":
        return condition("probes_unavailable", f"libcuda.so.1 can't be loaded: {obstacle.detail}.", install)
    if obstacle.phase == "init":
        message = f"{obstacle.library or 'libcuda.so.1'} is the toolkit's stub, not the driver's library."
        return condition("probes_unavailable", message, fixes.DROP_STUBS)
    message = f"The driver's JIT (libnvidia-ptxjitcompiler) is missing or won't take the kernel: {describe(obstacle)}."
    return condition("probes_unavailable", message, install)


def failed_probe(gpu: Gpu, target: str, census: CudaInitSummary, facts: Facts, policy: Policy) -> Condition | None:
    record = gpu.probes.get(target)
    if not (record and record.failure and is_confirmed(record, policy)):
        return None
    # What explained this failure has ended, so it counts only if it comes again. But where cuInit still works for no
    # GPU, the node-wide condition has ended only because too few GPUs are left to compare.
    if record.excuse and not (record.excuse == "node_cuinit" and census.visible == 0):
        return None
    failure, identity = record.failure, gpu.identity
    if failure.phase == "init" and (census.shared or census.undecided):
        return None
    if failure.phase == "init" and failure.code == probe_safety.NO_DEVICE:
        return _invisible(gpu, target, failure, facts)
    if failure.phase == "init" and (misinstalled := install_rules.of_cuda(failure, describe(failure), facts)):
        return misinstalled
    says, steps, action = cause = cuda_causes.explain(failure, facts, identity)
    # The driver prints this line, with no address, when it refuses a context on a GPU that awaits a reset.
    request = facts.last_kernel_event.get("reset_required")
    # A job may have met that before our probe did.
    since = (record.failing_since or 0) - (policy.fault_hold if failure.code == _UNAVAILABLE else 0)
    if stuck := _stuck_probes([record], facts):
        says, steps, action = stuck
    elif request and not request.address and request.at >= since:
        says, steps, action = "The kernel log says that a reset is required.", (fixes.reset(identity),), "reset"
    elif cause is cuda_causes.UNKNOWN:
        steps += (fixes.SEND_BACK.with_text("Keep this report for NVIDIA or the vendor, before any reset"),)
    return condition("probe_failed", f"CUDA probes keep failing: {describe(failure)}. {says}", *steps, action=action)


def _invisible(gpu: Gpu, target: str, failure: ProbeFailure, facts: Facts) -> Condition:
    message = f"NVML lists {target or gpu.identity.uuid}, but CUDA doesn't: {describe(failure)}."
    if facts.machine.wsl:
        says, steps, action = cuda_causes.explain(failure, facts, gpu.identity)
        return condition("cuda_invisible", f"{message} {says}", *steps, action=action)
    device = f"/dev/nvidia{'*' if gpu.identity.minor is None else gpu.identity.minor}"
    check = Step(
        "Check that its device file exists and may be opened here",
        f"ls -l {device}",
        "beside_exporter",
        needs_shell=gpu.identity.minor is None,
    )
    return condition("cuda_invisible", message, check, fixes.READ_KERNEL_LOG)


def wrong_result(gpu: Gpu, target: str, poll: Poll | None, policy: Policy) -> Condition | None:
    """Once its MIG instance is gone, the fault is the whole GPU's: any new one may have the same silicon."""
    for fault in gpu.faults:
        holder = fault.target if poll and fault.target in poll.targets() else WHOLE_GPU
        if fault.kind == "wrong_result" and target == holder:
            return condition(
                "probe_failed",
                f"A probe's kernel gave a wrong result ({fault.detail}), so jobs may compute wrong results too. "
                f"That holds for at least {duration(policy.fault_hold)}, and until a probe has passed.",
                Step("Replace the GPU if this has happened before"),
                fixes.reset(gpu.identity, then_clear=True),
                action="reset",
                since=fault.first_at,
            )
    return None
