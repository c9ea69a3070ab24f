"""Rules for when CUDA can't start or create a context because of this process's environment, and not a GPU fault."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from gpu_health.common.text import counted, describe_owner, listed, printable, size
from gpu_health.doctor import mask_rules
from gpu_health.doctor.observations import DEFAULT_MPS_PIPE, Environment, LimitName, VisibleDevice
from gpu_health.model.facts import Facts, Gpu, ProbeFailure, Process, Usage
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import cuda_rules, driver, fixes, probe_safety

OUT_OF_MEMORY, DEVICE_UNAVAILABLE, INVALID_DEVICE, REFUSED, UNKNOWN = 2, 46, 101, 304, 999
_WSL_LIBRARIES = "/usr/lib/wsl/"
_BYPASS_MPS = Step("To bypass MPS, use an empty pipe folder", 'export CUDA_MPS_PIPE_DIRECTORY="$(mktemp -d)"')
_START_WITH_GPUS = Step("Start the container with its GPUs: docker run --gpus all, or nvidia.com/gpu for a pod")
ASK_ABOUT_A_JOB = Step(
    "To learn whether the hardware failed under a Slurm job, run gpu-health-exporter doctor --job ID"
)


class _LimitRule(NamedTuple):
    flag: str  # the limit's flag for ulimit
    codes: tuple[int, ...]  # The CUDA errors that the limit can cause. Any limit can also keep a probe from starting.
    is_size: bool = False


_LIMIT_RULES: dict[LimitName, _LimitRule] = {
    "address space": _LimitRule("-v", (OUT_OF_MEMORY,), is_size=True),
    "data size": _LimitRule("-d", (OUT_OF_MEMORY,), is_size=True),
    "open files": _LimitRule("-n", (REFUSED, UNKNOWN)),
    "processes": _LimitRule("-u", (REFUSED,)),
}


class LimitAdvice(NamedTuple):
    """A description of a low resource limit, and the step that raises it."""

    message: str
    step: Step


def limit_behind(code: int | None, seen: Environment) -> LimitAdvice | None:
    """Returns advice on a low resource limit that could cause the CUDA error with this code.

    If `code` is None, returns advice on the first low limit.
    """
    for name, limit in seen.limits.items():
        flag, codes, is_size = _LIMIT_RULES[name]
        if code is None or code in codes:
            message = f"The limit on {name} (ulimit {flag}) is {size(limit.value) if is_size else limit.value}."
            if name == "address space":
                message += " CUDA reserves far more address space than the memory that it uses."
            if limit.can_be_lifted:
                lift = f'ulimit -S {flag} "$(ulimit -H {flag})"'
                return LimitAdvice(message, Step("Raise the limit before your program starts", lift))
            where = "your job script or shell profile, or ask your admin to raise it"
            return LimitAdvice(message, Step(f"This is a hard limit. Remove ulimit {flag} from {where}"))
    return None


def mps_server(usage: Usage | None) -> Process | None:
    """Returns the MPS server that holds an exclusive-mode GPU, if any. Only that server's clients can use the GPU."""
    exclusive = usage is not None and usage.mode == "exclusive_process"
    return next((found for found in usage.processes or () if found.mps_server), None) if usage and exclusive else None


def _comes_from_mps(failure: ProbeFailure | None, works_without_mps: bool) -> bool:
    return failure is not None and (works_without_mps or failure.code in probe_safety.MPS_ERRORS)


def mps_has_failed(seen: Environment) -> bool:
    """Says whether MPS kept CUDA from starting, or kept a device from making a context."""
    on_devices = (_comes_from_mps(device.failure, device.works_without_mps) for device in seen.devices)
    return _comes_from_mps(seen.failure, seen.works_without_mps) or any(on_devices)


def _explain_mps_failure(
    what: str, seen: Environment, works_without: bool, server: Process | None
) -> tuple[str, tuple[Step, ...]]:
    """Returns the message and the steps for a failure that MPS caused. `what` describes the failure."""
    pipe = seen.mps_pipe or printable(seen.variables.get("CUDA_MPS_PIPE_DIRECTORY", DEFAULT_MPS_PIPE))
    pipe_problem = (
        "is stale: its daemon is gone" if seen.mps_is_stale else "belongs to an MPS daemon that refuses this process"
    )
    message = f"{what}. The MPS pipe in {pipe} {pipe_problem}."
    if not server:
        return message + (" Without MPS, CUDA works, so the GPU is fine." if works_without else ""), (_BYPASS_MPS,)
    holder = describe_owner(vars(server.owner), server.pid)
    return f"{message} The MPS server, {holder}, holds the GPU in exclusive mode, so MPS can't be bypassed.", (
        Step(
            "Ask the server's owner to see server.log in /var/log/nvidia-mps or $CUDA_MPS_LOG_DIRECTORY and restart MPS"
        ),
        Step("See whether the MPS daemon answers", "echo get_server_list | timeout 10 nvidia-cuda-mps-control"),
    )


def probe_could_not_run(failure: ProbeFailure, seen: Environment) -> Condition:
    """Returns the condition for a probe that could not run at all.

    For the daemon, such an obstacle only stops probes. Here it would stop the user's program too.
    """
    found = replace(cuda_rules.probes_unavailable(failure), effect="unavailable")
    limit = limit_behind(None, seen)
    if failure.error == "not_started":
        check = Step("Check this job's limits on memory and processes, and run doctor again", "ulimit -a")
        message = " ".join([found.message, *([limit.message] if limit else []), "The GPUs may still be fine."])
        return replace(found, message=message, steps=(limit.step if limit else check,))
    if limit and "failed to map segment" in failure.detail:
        return replace(found, message=f"{found.message} {limit.message}", steps=(limit.step,))
    return found


def init_failure_from_environment(failure: ProbeFailure, seen: Environment, gpus: Iterable[Gpu]) -> Condition | None:
    """Returns the condition for a failure of cuInit, if the cause is known to be in the user's environment."""
    what = f"CUDA can't start: {cuda_rules.describe(failure)}"
    if probe_safety.is_obstacle(failure):
        return probe_could_not_run(failure, seen)
    if _comes_from_mps(failure, seen.works_without_mps):
        server = next(filter(None, (mps_server(gpu.poll.usage) for gpu in gpus if gpu.poll)), None)
        message, steps = _explain_mps_failure(what, seen, seen.works_without_mps, server)
        return condition("cuda_init_failed", message, *steps, action="configure")
    if limit := limit_behind(failure.code, seen):
        return condition("cuda_init_failed", f"{what}. {limit.message}", limit.step, action="configure")
    return None


def cannot_start(failure: ProbeFailure, seen: Environment, facts: Facts, policy: Policy) -> Condition:
    """Returns the condition for any other failure of cuInit. It names the device files if they can be the cause."""
    found = cuda_rules.init_failed(failure, facts, policy, "in this environment", seen.stuck_pid)
    if seen.file_problems and failure.code in (REFUSED, UNKNOWN):
        message = f"CUDA can't start: {cuda_rules.describe(failure)}, and {listed(map(str, seen.file_problems))}."
        return replace(found, message=message, steps=(_device_files_step(seen, facts),), action="configure")
    return found


def _device_files_step(seen: Environment, facts: Facts) -> Step:
    if all(problem.exists for problem in seen.file_problems):
        return Step("Ask your admin to add you to the group that owns the files", "ls -l /dev/nvidia*")
    if facts.machine.container:
        return Step(f"{_START_WITH_GPUS.text}. If the host lacks the files too, run nvidia-modprobe -u -c0 there")
    return Step("Create the device files", "nvidia-modprobe -u -c0", "driver", needs_root=True)


def none_visible(seen: Environment, facts: Facts, policy: Policy) -> Condition:
    """Returns the condition for when CUDA sees no device, although CUDA_VISIBLE_DEVICES does not hide the GPUs."""
    count = facts.driver.count
    steps: tuple[Step, ...]
    if facts.machine.wsl and seen.library and not seen.library.startswith(_WSL_LIBRARIES):
        why = f"on WSL2 libcuda must come from /usr/lib/wsl/lib, but it was loaded from {printable(seen.library)}"
        steps = (fixes.USE_WSL_LIBRARIES,)
    elif not count and facts.gpus:
        why, steps = "every GPU failed to start", (Step("Read what this report says about each GPU"),)
    elif not count and seen.scheduler.name:
        why, steps = "this job was given no GPU", (mask_rules.ask_for_a_gpu(seen),)
    elif not count and seen.scheduler.launch_command:
        why, steps = (
            "only jobs may open the GPUs here",
            (Step("Start a job with a GPU", seen.scheduler.launch_command),),
        )
    elif not count and facts.machine.container:
        why, steps = "this container was given no GPU", (_START_WITH_GPUS,)
    elif not count:
        why, steps = "NVML lists no GPU either", (fixes.READ_KERNEL_LOG,)
    elif any(gpu.poll and gpu.poll.mig and not gpu.poll.instances for gpu in facts.gpus):
        why, steps = "a GPU with MIG on and no instance can't be used", (Step("Use another GPU, or tell your admin"),)
    elif seen.file_problems:
        why = f"NVML lists {counted(count, 'GPU')}, but {listed(map(str, seen.file_problems))}"
        steps = (_device_files_step(seen, facts),)
    else:
        why = f"NVML lists {counted(count, 'GPU')}, but CUDA does not"
        steps = cuda_rules.init_failed(seen.failure or probe_safety.NOT_LISTED, facts, policy, "here").steps
    return condition("no_visible_devices", f"CUDA sees no device: {why}.", *steps)


def context_failure(device: VisibleDevice, usage: Usage | None, seen: Environment) -> Condition | None:
    """Returns the condition for a device's failure, if the cause is known to be in the user's environment."""
    if not (failure := device.failure):
        return None
    what = f"On cuda:{device.cuda}, {cuda_rules.describe(failure)}"
    if failure.phase == "init" and probe_safety.is_obstacle(failure):
        return probe_could_not_run(failure, seen)
    server = mps_server(usage)
    if server and failure.code in (DEVICE_UNAVAILABLE, INVALID_DEVICE):
        holder = describe_owner(vars(server.owner), server.pid)
        return condition(
            "exclusive_held",
            f"{what}. The MPS server, {holder}, holds the GPU in exclusive mode, and doesn't serve this process.",
            Step("Set CUDA_MPS_PIPE_DIRECTORY to that server's pipe folder. In a container, also mount that folder"),
            Step("If the server belongs to another user, wait or use another GPU"),
        )
    if _comes_from_mps(failure, device.works_without_mps):
        message, steps = _explain_mps_failure(what, seen, device.works_without_mps, server)
        return condition("cuda_init_failed", message, *steps, action="configure")
    if not (usage and probe_safety.crowded_out(failure, usage)) and (limit := limit_behind(failure.code, seen)):
        return condition("cuda_init_failed", f"{what}. {limit.message}", limit.step, action="configure")
    return None


def for_this_user(found: Condition, seen: Environment, facts: Facts) -> Condition | None:
    """Rewords a condition of the node for a user, if it means something different to a user than to an admin.

    Returns None if the condition needs no change.
    """
    trouble = facts.driver.trouble or next((gpu.trouble for gpu in facts.gpus if gpu.trouble), None)
    if found.reason == "driver_not_loaded":
        if trouble and trouble.code == driver.LIBRARY_NOT_FOUND and seen.devices:
            return replace(found, effect="notice")  # A container can work with CUDA and without NVML.
        return _no_gpu_here(found, seen, facts)
    is_cut_off = found.reason == "query_failed" and found.action != "reboot" and trouble and trouble.kind == "error"
    if trouble and is_cut_off and trouble.code not in driver.OF_THE_HARDWARE and not seen.devices:
        if facts.machine.container:
            meaning = "This container has lost its GPUs, for example after systemctl daemon-reload on its host."
            step = Step("If nvidia-smi works on the host, restart this container or pod; the GPUs are not at fault")
        else:
            meaning = (
                "A container gets this error when it loses its GPUs, such as after systemctl daemon-reload on its host."
            )
            step = Step("If this is a container, restart it. Otherwise, send your admin this report")
        return replace(found, message=f"{driver.describe(trouble)}. {meaning}", steps=(step,))
    return None


def _no_gpu_here(found: Condition, seen: Environment, facts: Facts) -> Condition | None:
    """Rewords "the driver is not loaded" for a machine that has no NVIDIA GPU at all, such as a login node."""
    scheduler = seen.scheduler
    if not _has_no_gpu(seen, facts):
        return None
    if scheduler.on_submit_host:
        where = "This shell is still on the login node, which is normal after salloc."
        step = Step("Run your program on the job's node", "srun --pty bash")
    elif scheduler.name:
        where, step = "The job runs on a node without a GPU.", mask_rules.ask_for_a_gpu(seen)
    elif scheduler.launch_command:
        where, step = (
            "It looks like a login node.",
            Step("Run doctor inside a job with a GPU", scheduler.launch_command),
        )
    else:
        where, step = "", Step("Use a machine with a GPU. If this is a cluster's login node, run doctor inside a job")
    return replace(found, message=f"This machine has no NVIDIA GPU. {where}".rstrip(), steps=(step,))


def _has_no_gpu(seen: Environment, facts: Facts) -> bool:
    bus = seen.bus
    return bool(bus and not (bus.gpus or bus.passed_through or facts.machine.wsl or facts.driver.module_version))


def has_no_gpu_to_try(seen: Environment, facts: Facts) -> bool:
    """Says whether this is a machine such as a login node, whose state says nothing about why a job failed.

    It has no GPU, or it keeps its GPUs for jobs and this process is in none.
    """
    if seen.devices or (facts.gpus and not facts.driver.trouble):
        return False
    if seen.bus and not (seen.bus.gpus or seen.bus.passed_through or facts.machine.wsl):
        return True
    is_outside_a_job = seen.scheduler.on_submit_host or bool(seen.scheduler.launch_command and not seen.scheduler.name)
    has_no_driver = facts.driver.trouble is not None and facts.driver.trouble.code == driver.LIBRARY_NOT_FOUND
    return (is_outside_a_job and facts.driver.count == 0) or (not seen.bus and has_no_driver)
