"""Chooses `doctor`'s conclusion: the one cause that best explains the user's problem, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_health.common.text import counted, describe_process, listed, size
from gpu_health.doctor import log_answers, log_ranking, mask_rules, recent_xids, start_rules
from gpu_health.doctor.diagnosis import Diagnosis, PossibleCause, usage_of
from gpu_health.doctor.job_log import ReportedErrors
from gpu_health.doctor.known_errors import KnownError
from gpu_health.doctor.observations import Environment
from gpu_health.doctor.recent_xids import RecentXid
from gpu_health.model.facts import Usage
from gpu_health.model.reasons import ReasonName
from gpu_health.model.verdicts import Condition, Step

EXCLUSIVE_ADVICE = (
    "A second process on an exclusive GPU will fail with 'CUDA-capable device(s) is/are busy or unavailable'. "
    "Without an admin, you can:",
    "- Run one process for each GPU. In each, call torch.cuda.set_device(local_rank) before any other CUDA call, "
    "so that they do not all open cuda:0. The local rank is your function's first argument with mp.spawn, "
    "$LOCAL_RANK with torchrun, and $SLURM_LOCALID with srun (0 if each task sees only one GPU).",
    "- Keep CUDA out of the parent that starts the ranks, and load checkpoints with map_location='cpu'.",
    "- Keep CUDA out of data loader processes: no .cuda() and no pinning (.pin_memory()) in a Dataset or "
    "collate_fn. If the job still fails, try pin_memory=False or num_workers=0.",
    "- Keep CUDA out of every other helper process too, such as a multiprocessing pool, an evaluator or a logger. "
    'Start the helper with CUDA_VISIBLE_DEVICES="", and send it CPU tensors. If it needs the GPU, make it a thread.',
)
_FOLLOW_THE_ADVICE = Step(
    "Run one process for each GPU, set its device first, and keep CUDA out of helper processes, as advised above"
)
_TELL_ADMIN = Step("Use another GPU or node, and send your admin the lines above")
# A user can work around these conditions, but only an admin can fix them.
_ALSO_FOR_ADMIN: tuple[ReasonName, ...] = ("exclusive_mode", "cuda_init_failed", "no_visible_devices")
_ERRORS_WITHOUT_A_GPU = {34, 35, 100}  # the codes for a stub library, no driver, and no device
_EITHER = "the cause may be either your program or the GPU."
_BY_BLAME = {
    "hardware": (
        "If your job failed at that time, the hardware ended it, not your program.",
        Step("Run the job again, and send your admin the lines above. If the job fails again, use another GPU"),
    ),
    "either": (
        f"If your job failed at that time, {_EITHER}",
        Step("Run the job on another GPU. If it works there, send your admin the lines above"),
    ),
    "program": (
        "If that was your job, a bug in one of its kernels is the usual cause, and not the GPU.",
        Step("To find the kernel, run the job again with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer"),
    ),
}


class Explanation(NamedTuple):
    """A cause in words, and the steps that the user should take."""

    cause: str
    steps: tuple[Step, ...]
    reason: ReasonName | None = None
    limit: start_rules.LimitAdvice | None = None  # the resource limit that the cause names


_NOTHING_HERE = Explanation(
    "Nothing here stops CUDA work.",
    (Step("If your program still fails, run doctor again with --error 'ITS MESSAGE' or --log FILE"),),
)


class Conclusion(NamedTuple):
    """What `doctor` tells the user at the end of its report."""

    works: bool  # whether `doctor` found nothing that stops CUDA work
    proven: bool  # whether, in addition, a kernel ran on each device that the user asked about
    answer: Explanation
    advice: tuple[str, ...]
    for_admin: tuple[str, ...]
    from_log_only: bool = False  # whether the answer is only about the user's text, since there is no GPU to try


def conclude(diagnosis: Diagnosis, seen: Environment, reported: ReportedErrors | None, unix: float) -> Conclusion:
    """Draws the conclusion from the diagnosis, the recent Xids, and the errors that the user gave."""
    xids = recent_xids.of(diagnosis.verdict, seen, unix)
    reported = reported and log_ranking.at_site(reported, diagnosis.policy)
    error = reported.errors[0] if reported and reported.errors else None
    if diagnosis.facts.paused:
        return _during_a_pause(diagnosis, error)
    has_no_gpu = bool(diagnosis.causes) and start_rules.has_no_gpu_to_try(seen, diagnosis.facts)
    if reported and has_no_gpu:
        answer = _without_a_gpu(reported, _for_cause(diagnosis.causes[0], seen, ()))
        return Conclusion(False, False, answer, tuple(log_answers.remarks(reported)), (), from_log_only=True)
    if diagnosis.causes:
        cause = _best_cause(diagnosis.causes, error)
        if cause.condition.reason == "device_out_of_range" and diagnosis.absent:
            cause = PossibleCause(diagnosis.absent[0])
        answer = _for_cause(cause, seen, xids)
        if has_no_gpu:
            answer = answer._replace(cause=f"{answer.cause} {start_rules.ASK_ABOUT_A_JOB.text}.")
    else:
        answer = _for_error(error, diagnosis, seen, xids) if error else next(_remarks(diagnosis, seen, xids))
    if reported and not error:
        step = log_answers.step_for_the_ending(reported) if answer == _NOTHING_HERE else None
        cause_text = f"{answer.cause} {log_answers.without_a_cause(reported)}"
        answer = answer._replace(cause=cause_text, steps=(step,) if step else answer.steps)
    return Conclusion(
        not diagnosis.causes,
        not diagnosis.causes and all(device.tried for device in seen.asked_devices),
        answer,
        tuple(_advice(diagnosis, seen, reported, answer)),
        tuple(_for_admin(diagnosis, seen, xids)),
    )


def _during_a_pause(diagnosis: Diagnosis, error: KnownError | None) -> Conclusion:
    paused = next(found for found in diagnosis.verdict.conditions if found.reason == "paused")
    cause = f"{paused.message} An admin may be resetting a GPU, which fails while any process has the driver open."
    wait = Step("Run doctor again when the pause has ended, or use another node. If the pause stays, ask your admin")
    admin_steps = (step.with_text(f"For the admin: {step.text}") for step in paused.steps)
    advice = (f"About '{error.name}': {error.meaning}",) if error else ()
    return Conclusion(False, False, Explanation(cause, (wait, *admin_steps), "paused"), advice, ())


def _without_a_gpu(reported: ReportedErrors, here: Explanation) -> Explanation:
    """Explains the user's text on a machine such as a login node. `here` says why CUDA does not work on it."""
    ask = start_rules.ASK_ABOUT_A_JOB
    if not reported.errors:
        step = log_answers.step_for_the_ending(reported)
        return Explanation(log_answers.without_a_cause(reported), (step, ask) if step and step != ask else (ask,))
    error = reported.errors[0]
    cause = f"About '{error.name}': {error.meaning}"
    steps = [error.step, ask] if error.blame != "program" or error.after_xid else [error.step]
    if set(error.codes) & _ERRORS_WITHOUT_A_GPU:
        cause += " The program also gets this error if it runs on this machine, which has no GPU for it."
        steps += [step.with_text(f"If it ran here: {step.text}") for step in here.steps[:1]]
    return Explanation(cause, tuple(steps))


# Explanations for when CUDA work would fail


def _best_cause(causes: Sequence[PossibleCause], error: KnownError | None) -> PossibleCause:
    """Returns the first cause that can explain the user's error, or else the root cause.

    A cause that is only a symptom is never preferred to the root cause.
    """
    reasons = error.reasons if error else ()
    matching = (cause for cause in causes if cause.condition.reason in reasons and not cause.condition.traits.symptom)
    return next(matching, causes[0])


def _for_cause(cause: PossibleCause, seen: Environment, xids: Sequence[RecentXid]) -> Explanation:
    found, device = cause.condition, cause.device
    text, steps = f"cuda:{device.cuda} ({device.gpu}): {found.message}" if device else found.message, found.steps
    if cause.needs_admin:
        first, *rest = steps
        # Outside a cluster, the user is often the admin too.
        admin_steps = () if seen.scheduler.name else (first.with_text(f"For the admin: {first.text}"), *rest)
        steps = (_TELL_ADMIN, *admin_steps)
        if (xid := recent_xids.likeliest(xids, recent_xids.SHOWN_FOR)) and xid.blame == "hardware":
            text += f" {xid}. {_BY_BLAME['hardware'][0]}"
    elif found.reason == "exclusive_held" and device:
        steps = (Step("If your own program holds the GPU, follow the advice above"), *steps)
    return Explanation(text, steps, found.reason)


# Explanations for when CUDA works now


def _conditions(diagnosis: Diagnosis, seen: Environment) -> Iterator[tuple[str, Condition]]:
    """Yields the conditions of the node, the environment and the GPUs that the user asked about.

    Each comes with a prefix that names its GPU, if it has one.
    """
    yield from (("", found) for found in diagnosis.verdict.conditions)
    asked = {device.gpu.address for device in seen.asked_devices if device.gpu}
    for gpu in (gpu for gpu in diagnosis.verdict.gpus if gpu.gpu.key in asked):
        yield from ((f"{gpu.gpu.identity}: ", found) for found in gpu.conditions)


def _for_reasons(reasons: Sequence[ReasonName], diagnosis: Diagnosis, seen: Environment) -> Iterator[Explanation]:
    """Yields an explanation for each current condition that has one of these reasons, in the order of the reasons."""
    for reason in reasons:
        for name, found in (pair for pair in _conditions(diagnosis, seen) if pair[1].reason == reason):
            if reason == "exclusive_mode":
                if _accepts_only_one_process(diagnosis, seen):
                    cause = "One process works, but the GPU is in exclusive mode and will refuse a second process."
                    yield Explanation(cause, (_FOLLOW_THE_ADVICE,), reason)
            else:
                user_can_fix = found.traits.users_own or found.traits.scope == "doctor"
                yield Explanation(name + found.message, found.steps if user_can_fix else (_TELL_ADMIN,), reason)


def _accepts_only_one_process(diagnosis: Diagnosis, seen: Environment) -> bool:
    """Says whether any visible GPU accepts only one process. An exclusive-mode GPU with an MPS server accepts many."""
    usages = (usage_of(device, diagnosis.facts) for device in seen.devices)
    return any(usage and usage.mode == "exclusive_process" and not start_rules.mps_server(usage) for usage in usages)


def _for_xid(xid: RecentXid) -> Explanation:
    meaning, step = _BY_BLAME[xid.blame]
    return Explanation(f"{xid}. {meaning}", (step,))


def _for_error(error: KnownError, diagnosis: Diagnosis, seen: Environment, xids: Sequence[RecentXid]) -> Explanation:
    """Explains the error that the user gave, when CUDA works now."""
    xid = recent_xids.likeliest(xids, recent_xids.SHOWN_FOR) if error.after_xid else None
    found = next(_for_reasons(error.reasons, diagnosis, seen), None)
    meaning, step = f"{error.meaning} {error.if_cuda_works}".rstrip(), error.step_if_cuda_works or error.step
    if xid and xid.blame == "hardware" and (not found or found.reason != "exclusive_mode"):
        answer = _for_xid(xid)
    elif "device_out_of_range" in error.reasons and diagnosis.absent:
        answer = _for_cause(PossibleCause(diagnosis.absent[0]), seen, ())
    elif found:
        answer = found
    elif error.after_xid and error.blame != "hardware" and (doubt := _doubt(diagnosis, seen, xid)):
        answer = Explanation(f"{doubt}. So {_EITHER}", (_BY_BLAME["either"][1],))
    elif limit := next(filter(None, (start_rules.limit_behind(code, seen) for code in error.codes)), None):
        answer = Explanation(
            f"{meaning} A resource limit can cause this error too. {limit.message}",
            (limit.step, step),
            limit=limit,
        )
    else:
        answer = Explanation(" ".join([meaning, *_error_details(error, diagnosis, seen, xid)]), (step,))
    return answer._replace(cause=f"About '{error.name}': {answer.cause}")


def _doubt(diagnosis: Diagnosis, seen: Environment, xid: RecentXid | None) -> str:
    """Returns why the program can't be blamed for an error that a GPU's fault can cause too, or else nothing."""
    if xid and xid.doubt:
        return str(xid)
    asked = {device.gpu.address for device in seen.asked_devices if device.gpu}
    gpus = (gpu for gpu in diagnosis.verdict.gpus if gpu.gpu.key in asked)
    found = next((trouble for gpu in gpus for trouble in recent_xids.troubles(gpu, diagnosis.verdict)), "")
    return found and f"A fault of a GPU can cause this error, as a bug can. {found}"


def _error_details(error: KnownError, diagnosis: Diagnosis, seen: Environment, xid: RecentXid | None) -> Iterator[str]:
    """Yields sentences about this node that add detail to the error's general meaning."""
    if "device_out_of_range" in error.reasons:
        yield f"CUDA shows {counted(len(seen.devices), 'device')} here, so the last is cuda:{len(seen.devices) - 1}."
    if start_rules.OUT_OF_MEMORY in error.codes:
        for device in seen.asked_devices[:8]:
            if (usage := usage_of(device, diagnosis.facts)) and usage.in_use:
                yield f"On cuda:{device.cuda}, {_memory_in_use(usage)}."
    kernel_log = diagnosis.facts.sources.get("kmsg")
    if xid:
        yield f"{xid}."
    elif error.after_xid and kernel_log and not kernel_log.up:
        yield "The kernel log can't be read here, so doctor knows only the Xids that the exporter's daemon saw."


def _memory_in_use(usage: Usage | None) -> str:
    processes = usage.processes or () if usage else ()
    users = listed(describe_process(vars(process.owner), process.known_pid) for process in processes)
    users = users or "a process that can't be seen, such as another container's or a killed job's data loader,"
    memory = usage.memory if usage else None
    return f"{users} leaves {size(memory.free)} of {size(memory.total)} free" if memory else f"{users} is running"


def _remarks(diagnosis: Diagnosis, seen: Environment, xids: Sequence[RecentXid]) -> Iterator[Explanation]:
    """Yields what to tell a user who gave no known error, when CUDA works now. The most useful remark comes first."""
    xid = recent_xids.likeliest(xids, recent_xids.FRESH_FOR)
    if xid and xid.blame == "hardware":
        yield _for_xid(xid)
    for device in seen.asked_devices:
        if device.skipped == "other_probes":
            cause = f"cuda:{device.cuda} was not tried, since other GPU health probes kept the device busy."
            yield Explanation(cause, (Step("Run doctor again when no other probe or doctor is running"),))
        elif device.skipped == "qualifying":
            cause = f"cuda:{device.cuda} was not tried, since gpu-health-exporter qualify is testing it."
            yield Explanation(cause, (Step("Run doctor again when qualify has ended"),))
        elif not device.tried:
            cause = f"cuda:{device.cuda} was not tried, since {_memory_in_use(usage_of(device, diagnosis.facts))}."
            yield Explanation(cause, (Step("Your job may run out of memory there. Use another GPU, or wait"),))
    if any(device.failure for device in seen.devices):
        cause = "CUDA works, but the driver's JIT compiler doesn't, so only kernels built for this GPU model can run."
        yield Explanation(cause, (Step("If your program fails, ask your admin to install libnvidia-ptxjitcompiler"),))
    yield from _for_reasons(("driver_lockup", "visible_devices_invalid", "exclusive_mode"), diagnosis, seen)
    if xid:
        yield _for_xid(xid)
    if seen.asked is None:
        yield from (_for_cause(PossibleCause(found), seen, ()) for found in diagnosis.absent)
    yield from _for_reasons(("torch_without_cuda",), diagnosis, seen)
    degraded = [found.reason for _, found in _conditions(diagnosis, seen) if found.effect == "degraded"]
    yield from _for_reasons(degraded, diagnosis, seen)
    if seen.asked is None and mask_rules.hides_gpus(seen, diagnosis.facts):
        yield from _for_reasons(("visible_devices_masks",), diagnosis, seen)
    yield _NOTHING_HERE


# The advice and the lines for the admin, which are printed above the conclusion


def _advice(
    diagnosis: Diagnosis, seen: Environment, reported: ReportedErrors | None, answer: Explanation
) -> Iterator[str]:
    """Yields advice that is worth giving besides the cause."""
    if _accepts_only_one_process(diagnosis, seen):
        yield from EXCLUSIVE_ADVICE
    answer_names_the_pipe = answer.reason == "cuda_init_failed" and start_rules.mps_has_failed(seen)
    if seen.mps_is_stale and not diagnosis.causes:
        yield f"An MPS daemon has ended and left a stale MPS pipe in {seen.mps_pipe}. CUDA worked in spite of the pipe."
    elif seen.mps_pipe and not seen.mps_is_stale and not answer_names_the_pipe:
        yield f"An MPS daemon has its pipe in {seen.mps_pipe}, so CUDA goes through MPS here."
    if not diagnosis.causes and (limit := start_rules.limit_behind(None, seen)) and limit != answer.limit:
        yield f"{limit.message} CUDA worked just now, but a larger program may reach the limit."
    if reported:
        if reported.errors and diagnosis.causes and answer.reason not in reported.errors[0].reasons:
            yield f"Your error is '{reported.errors[0].name}'. Fix the cause below first."
        yield from log_answers.remarks(reported)


def _for_admin(diagnosis: Diagnosis, seen: Environment, xids: Sequence[RecentXid]) -> Iterator[str]:
    """Yields the lines that the user should send to an admin."""
    verdict = diagnosis.verdict
    reworded = {cause.condition for cause in diagnosis.causes if cause.reworded}
    conditions_by_name = [("The node", verdict.conditions)]
    for gpu in verdict.gpus:
        identity = gpu.gpu.identity
        conditions_by_name.append((f"{identity} ({identity.uuid})" if identity.uuid else str(identity), gpu.conditions))
    for name, conditions in conditions_by_name:
        for found in (found for found in conditions if found not in reworded):
            is_trouble = found.effect in ("unavailable", "degraded") or (found.effect == "unknown" and not seen.devices)
            if found.reason in _ALSO_FOR_ADMIN or (is_trouble and PossibleCause(found).needs_admin):
                yield f"{name} has {found.reason}. {found.message}"
                if found.reason == "exclusive_mode" or PossibleCause(found).needs_admin:
                    yield f"  {found.fix}"
    for found in () if any(cause.condition.reason == "gpu_lost" for cause in diagnosis.causes) else diagnosis.absent:
        yield from (found.message, f"  {found.fix}")
    if mask_rules.has_host_numbers(seen, diagnosis.facts):
        yield f"The job may open only its own GPUs, but CUDA_VISIBLE_DEVICES={seen.mask} uses the host's numbers."
        if seen.scheduler.name == "Slurm":
            yield "  If Slurm set the variable, Slurm needs ConstrainDevices=yes in cgroup.conf to number GPUs from 0."
    yield from (f"{xid}." for xid in xids if xid.blame in ("hardware", "either"))
