"""Turns failed probes into conditions: for one GPU, or for the node if cuInit fails the same way on every GPU."""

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
_UNAVAILABLE = 46  # CUDA's error "busy or unavailable"
_NODE_WIDE_ERRORS = (802, 803, 804)  # the fabric is not ready, or libcuda is the wrong one


class BrokenGpu(NamedTuple):
    """A GPU that is lost or needs a reset, with the condition that says so."""

    gpu: Gpu
    why: Condition


def stops_others(gpu: Gpu, found: Condition) -> bool:
    """Says whether this condition of one GPU can make cuInit fail for every GPU.

    An Xid can do that only if it stops the GPU's firmware.
    """
    has_no_firmware = any(fault.kind == "xid" and fault.code in xids.STOPS_THE_FIRMWARE for fault in gpu.faults)
    return found.traits.stops_others or (found.reason == "xid_fault" and has_no_firmware)


class CudaInitSummary(NamedTuple):
    """The results of cuInit on all GPUs of the node."""

    shared: ProbeRecord | None = None  # the failure that every GPU gives
    undecided: bool = False  # some GPUs fail, and the others have not been probed since the failures began
    visible: int | None = None  # how many GPUs CUDA lists; None unless that is known for every GPU


def describe(failure: ProbeFailure) -> str:
    """Describes a probe's failure, as a part of a sentence."""
    if failure.error == "timeout":
        return f"the probe timed out in the {failure.phase} phase"
    if failure.error == "crash":
        return f"the probe crashed in the {failure.phase} phase with {failure.detail}"
    if not failure.code:
        return failure.detail
    return f"{failure.detail} gives {failure.error} ({failure.code}) in the {failure.phase} phase"


def init_error(record: ProbeRecord) -> str | None:
    """Returns the name of the error, if the last probe failed while it started CUDA."""
    return record.failure.error if record.failure and record.failure.phase == "init" else None


def is_confirmed(record: ProbeRecord, policy: Policy) -> bool:
    """Says whether the probes have failed often enough to raise a condition."""
    if not record.failure:
        return False
    # Probes on demand all start at once and slow each other down, so one timeout among them proves nothing.
    one_is_enough = policy.out_of_time and record.has_timed_out and not record.is_on_demand
    return record.streak >= FAILURES_FOR_A_VERDICT or one_is_enough


def awaits_second_try(record: ProbeRecord, policy: Policy) -> bool:
    """Says whether the target has timed out once, and no job has worked on it since.

    Under Slurm's default limits, a Prolog never waits as long as `probe.timeout`. So probes that were cut short count
    as one timeout once their time adds up to that.
    """
    if record.streak >= FAILURES_FOR_A_VERDICT:
        return False
    return (record.has_timed_out and record.streak > 0) or record.cut_short_seconds >= policy.probe_timeout


def summarise_cuda_init(facts: Facts, explained: Collection[str], policy: Policy, now: float) -> CudaInitSummary:
    """Compares the results of cuInit on all GPUs, to tell a failure of the node from a failure of one GPU.

    `explained` has the keys of the GPUs whose own conditions would make CUDA fail.
    """
    if not policy.probes or facts.paused or facts.driver.count is None or facts.driver.trouble:
        return CudaInitSummary()
    by_gpu = {
        gpu.key: [gpu.probes.get(target) for target in poll.targets()]
        for gpu in facts.gpus
        if (poll := probe_safety.reachable(gpu, facts, policy, now)) and poll.targets()
    }
    # A record is None where `check --gpus` leaves its GPU out.
    records = [record for of_gpu in by_gpu.values() for record in of_gpu]
    all_are_known = all(record and record.visible is not None for record in records)
    visible = (
        sum(any(record and record.visible for record in found) for found in by_gpu.values()) if all_are_known else None
    )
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
    if any((record.checked_at or 0) >= began for record in others):  # a GPU has given a different answer since
        return CudaInitSummary(visible=visible)
    code = newest.failure.code if newest.failure else 0
    confirmed = [
        key
        for key, found in failing.items()
        if any(is_confirmed(record, policy) and (key in explained or record.excuse != "condition") for record in found)
    ]
    has_enough_answers = len(tried) == len(records) or len(confirmed) > 1 or code in _NODE_WIDE_ERRORS
    if not (has_enough_answers and all(map(init_error, others))):
        awaited = (record for record in records if record and init_error(record) != init_error(newest))
        # A GPU whose probes are paused or can't start may never answer. Waiting for it would hide the failure of
        # another GPU.
        will_answer = any(record.owes != "start" and not record.obstacle for record in awaited)
        return CudaInitSummary(undecided=all(records) and will_answer and not policy.out_of_time, visible=visible)
    concerns_one_gpu = len(failing) == 1 and (code == probe_safety.NO_DEVICE or len(facts.gpus) > 1)
    has_other_cause = concerns_one_gpu or all(key in explained for key in failing)
    return CudaInitSummary(
        newest if confirmed and (code in _NODE_WIDE_ERRORS or not has_other_cause) else None, visible=visible
    )


def node_conditions(cuda_init: CudaInitSummary, broken: BrokenGpu | None, facts: Facts) -> Iterator[Condition]:
    """Yields the node's conditions that come from probes: CUDA can't start anywhere, or probes can't run."""
    if cuda_init.shared and cuda_init.shared.failure:
        stuck = _stuck_probes((record for gpu in facts.gpus for record in gpu.probes.values()), facts)
        yield _init_failed(cuda_init.shared.failure, broken, facts, "on every GPU", stuck)
    obstacles = (record.obstacle for gpu in facts.gpus for record in gpu.probes.values())
    if (obstacle := next(filter(None, obstacles), None)) and not (facts.paused or facts.driver.trouble):
        yield probes_unavailable(obstacle)


def init_failed(
    failure: ProbeFailure, facts: Facts, policy: Policy, where: str, stuck_pid: int | None = None
) -> Condition:
    """Returns the condition for a failed cuInit, for a caller that has tried cuInit itself."""
    stuck = _stuck_probes([ProbeRecord(failure, stuck_pid=stuck_pid)], facts)
    return machine_fixes.adapt(_init_failed(failure, None, facts, where, stuck), facts.machine, policy)


def _stuck_probes(records: Iterable[ProbeRecord], facts: Facts) -> Cause | None:
    """Returns the cause "a probe is stuck in the driver", if a probe has timed out and can't be killed.

    A probe that answered in time does not count, because it may only be slow to exit.
    """
    if not (pids := [record.stuck_pid for record in records if record.stuck_pid and record.has_timed_out]):
        return None
    save_stack = Step("Save the kernel stack of the probe", f"cat /proc/{pids[0]}/stack", needs_root=True)
    says = f"The probe (pid {listed(pids)}) is stuck in the driver and can't be killed. A GPU reset can't fix that."
    is_hosts_pid = facts.sees_host_processes  # a pid from inside a container means another process on the host
    return Cause(says, (save_stack, fixes.REBOOT) if is_hosts_pid else (fixes.REBOOT,), "reboot")


def _init_failed(
    failure: ProbeFailure, broken: BrokenGpu | None, facts: Facts, where: str, stuck: Cause | None = None
) -> Condition:
    if misinstalled := install_rules.of_cuda(failure, describe(failure), facts):
        return misinstalled
    cause = _from_a_broken_gpu(broken, facts) if cuda_causes.may_come_from_a_broken_gpu(failure, facts) else None
    cause = stuck or cause
    says, steps, action = cause or cuda_causes.explain(failure, facts)
    if failure.code == probe_safety.SYSTEM_NOT_READY:
        message = f"The GPUs are not ready for CUDA: {where}, {describe(failure)}. {says}"
        return condition("fabric_not_ready", message, *steps, action=action)
    library = f"The library is {failure.library} and the driver is {facts.driver.version}." if failure.library else ""
    message = " ".join(
        filter(None, [f"CUDA can't start: {where}, {describe(failure)}.", "" if cause else library, says])
    )
    return condition("cuda_init_failed", message, *steps, action=action)


def _from_a_broken_gpu(broken: BrokenGpu | None, facts: Facts) -> Cause | None:
    """Returns the cause "one broken GPU stops the others", if there is such a GPU.

    cuInit opens every GPU, even those that it will hide. So one GPU that can't start makes cuInit fail for all.
    """
    if broken:
        name, cause = fixes.name(broken.gpu.identity), Cause(broken.why.message, broken.why.steps, broken.why.action)
    elif unseen := startup_causes.of_unseen_gpu(facts):
        name, cause = unseen
    else:
        return None
    steps = cause.steps
    if cause.action == "configure" and broken and broken.gpu.pci and broken.gpu.pci.driver == "nvidia":
        text = "To use the other GPUs in the meantime, stop nvidia-persistenced and hide the broken card from CUDA"
        steps += (fixes.paused(Step(text, f"nvidia-smi drain -p {name} -m 1", "gpu")),)
    return Cause(
        f"One broken GPU can stop CUDA on all the others, and GPU {name} is broken. {cause.says}", steps, cause.action
    )


def probes_unavailable(obstacle: ProbeFailure) -> Condition:
    """Returns the condition that says why probes can't run."""
    install = fixes.INSTALL_LIBRARIES
    if obstacle.error == "not_started":
        message = f"A probe can't be started: {obstacle.detail}."
        return condition("probes_unavailable", message, fixes.RAISE_LIMITS)
    if obstacle.missing_file:
        message = (
            f"CUDA needs {obstacle.missing_file}, which the exporter's sandbox can't open or create. Jobs may "
            "still work."
        )
        command = "nvidia-smi -L" if "nvidia-caps" in obstacle.missing_file else "nvidia-modprobe -u -c 0"
        step = Step("Create the device file", command, "driver", needs_root=True)
        return condition("probes_unavailable", message, step, fixes.ALLOW_THE_FILE)
    if obstacle.error == "no_library":
        return condition("probes_unavailable", f"libcuda.so.1 can't be loaded: {obstacle.detail}.", install)
    if obstacle.phase == "init":
        message = f"{obstacle.library or 'libcuda.so.1'} is the toolkit's stub, not the driver's library."
        return condition("probes_unavailable", message, fixes.DROP_STUBS)
    message = (
        "The driver's JIT compiler (libnvidia-ptxjitcompiler) is missing or rejects the probe's kernel: "
        f"{describe(obstacle)}."
    )
    return condition("probes_unavailable", message, install)


def failed_probe(gpu: Gpu, target: str, cuda_init: CudaInitSummary, facts: Facts, policy: Policy) -> Condition | None:
    """Returns the condition for a GPU or MIG instance whose probes keep failing.

    Returns None if a condition of the node already reports the failure.
    """
    record = gpu.probes.get(target)
    if not (record and record.failure and is_confirmed(record, policy)):
        return None
    # Another condition explained this failure, and has now ended. So the failure counts only if it happens again.
    # There is one exception. A node-wide cuInit failure also ends when too few GPUs are left to compare. If CUDA then
    # still lists no GPU, nothing has recovered, and the failure counts at once.
    if record.excuse and not (record.excuse == "node_cuinit" and cuda_init.visible == 0):
        return None
    failure, identity = record.failure, gpu.identity
    # A hang does not wait for the other GPUs' answers. They may take as long, and a job may be about to start.
    if failure.phase == "init" and (cuda_init.shared or (cuda_init.undecided and not record.has_timed_out)):
        return None
    if failure.phase == "init" and failure.code == probe_safety.NO_DEVICE:
        return _invisible(gpu, target, failure, facts)
    if failure.phase == "init" and (misinstalled := install_rules.of_cuda(failure, describe(failure), facts)):
        return misinstalled
    says, steps, action = cause = cuda_causes.explain(failure, facts, identity)
    # The driver logs "reset required", without an address, when it refuses a context on a GPU that needs a reset.
    request = facts.last_kernel_event.get("reset_required")
    # A job may have caused that line before the probe failed.
    since = (record.failing_since or 0) - (policy.fault_hold if failure.code == _UNAVAILABLE else 0)
    if stuck := _stuck_probes([record], facts):
        says, steps, action = stuck
    elif request and not request.address and request.at >= since:
        says, steps, action = "The kernel log says that a reset is required.", (fixes.reset(identity),), "reset"
    elif cause is cuda_causes.UNKNOWN:
        steps += (fixes.SEND_BACK.with_text("Before any reset, save a bug report for NVIDIA or the vendor"),)
    return condition("probe_failed", f"CUDA probes keep failing: {describe(failure)}. {says}", *steps, action=action)


def _invisible(gpu: Gpu, target: str, failure: ProbeFailure, facts: Facts) -> Condition:
    message = f"NVML lists {target or gpu.identity.uuid}, but CUDA doesn't: {describe(failure)}."
    if facts.machine.wsl:
        says, steps, action = cuda_causes.explain(failure, facts, gpu.identity)
        return condition("cuda_invisible", f"{message} {says}", *steps, action=action)
    device = f"/dev/nvidia{'*' if gpu.identity.minor is None else gpu.identity.minor}"
    check = Step(
        "Check that the GPU's device file exists, and that this user is allowed to open it",
        f"ls -l {device}",
        "beside_exporter",
        needs_shell=gpu.identity.minor is None,
    )
    return condition("cuda_invisible", message, check, fixes.READ_KERNEL_LOG)


def wrong_result(gpu: Gpu, target: str, poll: Poll | None, policy: Policy) -> Condition | None:
    """Returns `probe_failed` if a probe has computed a wrong result on this GPU or MIG instance.

    If that MIG instance no longer exists, the fault belongs to the whole GPU, because a new instance may use the same
    hardware.
    """
    for fault in gpu.faults:
        faulty_target = fault.target if poll and fault.target in poll.targets() else WHOLE_GPU
        if fault.kind == "wrong_result" and target == faulty_target:
            return condition(
                "probe_failed",
                f"A probe's kernel gave a wrong result ({fault.detail}), so jobs may compute wrong results too. "
                f"This condition lasts for at least {duration(policy.fault_hold)}, and until a probe has passed.",
                Step("Replace the GPU if this has happened before"),
                fixes.reset(gpu.identity, then_clear=True),
                action="reset",
                since=fault.first_at,
            )
    return None
