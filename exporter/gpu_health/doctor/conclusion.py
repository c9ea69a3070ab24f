"""`doctor`'s last words: the one cause that best answers this user, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_health.common.text import counted, describe_process, listed, size
from gpu_health.doctor import known_errors, mask_rules, recent_xids, start_rules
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
    "- Run one process for each GPU, and have each call torch.cuda.set_device(local_rank) before any other CUDA call, "
    "so that none touches cuda:0. The local rank is your function's first argument with mp.spawn, "
    "$LOCAL_RANK with torchrun, and $SLURM_LOCALID with srun (0 if each task sees only one GPU).",
    "- Keep CUDA out of the parent that starts the ranks, and load checkpoints with map_location='cpu'.",
    "- Keep CUDA out of data loader processes: no .cuda() and no pinning (.pin_memory()) in a Dataset or "
    "collate_fn. If it still fails, try pin_memory=False or num_workers=0.",
    "- Keep it out of every other helper process too, such as a multiprocessing pool, an evaluator or a logger: "
    'start it with CUDA_VISIBLE_DEVICES="", and send it CPU tensors. If it needs the GPU, make it a thread.',
)
_FOLLOW_THE_ADVICE = Step(
    "Run one process for each GPU, set its device first, and keep CUDA out of helper processes, as advised above"
)
_TELL_ADMIN = Step("Use another GPU or node, and send your admin the lines above")
# A user can get round these, but only an admin can end them.
_ALSO_FOR_ADMIN: tuple[ReasonName, ...] = ("exclusive_mode", "cuda_init_failed", "no_visible_devices")
_BY_BLAME = {
    "hardware": (
        "If your job failed then, the hardware ended it, not your program.",
        Step("Run the job again, and send your admin the lines above. If it happens again, use another GPU"),
    ),
    "either": (
        "If your job failed then, the cause may be either your program or the GPU.",
        Step("Run the job on another GPU. If it works there, send your admin the lines above"),
    ),
    "program": (
        "If that was your job, a bug in one of its kernels is the usual cause, and not the GPU.",
        Step("Run it again with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer, to find the kernel"),
    ),
}


class Explanation(NamedTuple):
    cause: str
    steps: tuple[Step, ...]
    reason: ReasonName | None = None
    limit: start_rules.LimitAdvice | None = None  # the resource limit that the cause names


class Conclusion(NamedTuple):
    works: bool  # nothing is known to stop CUDA work
    proven: bool  # and a kernel has run on each device that was asked about
    answer: Explanation
    advice: tuple[str, ...]
    for_admin: tuple[str, ...]


def conclude(diagnosis: Diagnosis, seen: Environment, complaint: ReportedErrors | None, unix: float) -> Conclusion:
    xids = recent_xids.of((gpu.gpu for gpu in diagnosis.verdict.gpus), unix)
    error = known_errors.explained(complaint.errors[0], diagnosis.policy) if complaint and complaint.errors else None
    if diagnosis.causes:
        cause = _best_cause(diagnosis.causes, error)
        if cause.condition.reason == "device_out_of_range" and diagnosis.absent:
            cause = PossibleCause(diagnosis.absent[0])
        answer = _for_cause(cause, seen, xids)
    else:
        answer = _for_error(error, diagnosis, seen, xids) if error else next(_remarks(diagnosis, seen, xids))
    if complaint and not error:
        answer = answer._replace(cause=f"{answer.cause} What you gave has no CUDA error that doctor knows.")
    return Conclusion(
        not diagnosis.causes,
        not diagnosis.causes and all(device.tried for device in seen.asked_devices),
        answer,
        tuple(_advice(diagnosis, seen, complaint, answer)),
        tuple(_for_admin(diagnosis, seen, xids)),
    )


# Where CUDA work would fail


def _best_cause(causes: Sequence[PossibleCause], error: KnownError | None) -> PossibleCause:
    """The root, unless the user's error points to another. A mere symptom never outranks what explains it."""
    reasons = error.reasons if error else ()
    matching = (cause for cause in causes if cause.condition.reason in reasons and not cause.condition.traits.symptom)
    return next(matching, causes[0])


def _for_cause(cause: PossibleCause, seen: Environment, xids: Sequence[RecentXid]) -> Explanation:
    found, device = cause.condition, cause.device
    text, steps = f"cuda:{device.cuda} ({device.gpu}): {found.message}" if device else found.message, found.steps
    if cause.needs_admin:
        first, *rest = steps
        # Outside a cluster, the user is often the admin too.
        own_machine = () if seen.scheduler.name else (first.with_text(f"For the admin: {first.text}"), *rest)
        steps = (_TELL_ADMIN, *own_machine)
        if (xid := recent_xids.likeliest(xids, recent_xids.SHOWN_FOR)) and xid.blame == "hardware":
            text += f" {xid}. {_BY_BLAME['hardware'][0]}"
    elif found.reason == "exclusive_held" and device:
        steps = (Step("If the holder is a process of your own program, follow the advice above"), *steps)
    return Explanation(text, steps, found.reason)


# Where it wouldn't


def _conditions(diagnosis: Diagnosis, seen: Environment) -> Iterator[tuple[str, Condition]]:
    """Those of the node, the environment and the devices asked about, each with the words that introduce it."""
    yield from (("", found) for found in diagnosis.verdict.conditions)
    asked = {device.gpu.address for device in seen.asked_devices if device.gpu}
    for gpu in (gpu for gpu in diagnosis.verdict.gpus if gpu.gpu.key in asked):
        yield from ((f"{gpu.gpu.identity}: ", found) for found in gpu.conditions)


def _about(reasons: Sequence[ReasonName], diagnosis: Diagnosis, seen: Environment) -> Iterator[Explanation]:
    for reason in reasons:
        for name, found in (pair for pair in _conditions(diagnosis, seen) if pair[1].reason == reason):
            if reason == "exclusive_mode":
                if _is_one_at_a_time(diagnosis, seen):
                    cause = "One process works, but the GPU is in exclusive mode and will refuse a second."
                    yield Explanation(cause, (_FOLLOW_THE_ADVICE,), reason)
            else:
                is_users = found.traits.users_own or found.traits.scope == "doctor"
                yield Explanation(name + found.message, found.steps if is_users else (_TELL_ADMIN,), reason)


def _is_one_at_a_time(diagnosis: Diagnosis, seen: Environment) -> bool:
    """With an MPS server on it, an exclusive GPU takes many clients."""
    usages = (usage_of(device, diagnosis.facts) for device in seen.devices)
    return any(usage and usage.mode == "exclusive_process" and not start_rules.mps_server(usage) for usage in usages)


def _for_xid(xid: RecentXid) -> Explanation:
    meaning, step = _BY_BLAME[xid.blame]
    return Explanation(f"{xid}. {meaning}", (step,))


def _for_error(error: KnownError, diagnosis: Diagnosis, seen: Environment, xids: Sequence[RecentXid]) -> Explanation:
    xid = recent_xids.likeliest(xids, recent_xids.SHOWN_FOR) if error.after_xid else None
    found = next(_about(error.reasons, diagnosis, seen), None)
    if xid and xid.blame == "hardware" and (not found or found.reason != "exclusive_mode"):
        answer = _for_xid(xid)
    elif "device_out_of_range" in error.reasons and diagnosis.absent:
        answer = _for_cause(PossibleCause(diagnosis.absent[0]), seen, ())
    elif found:
        answer = found
    elif limit := next(filter(None, (start_rules.limit_behind(code, seen) for code in error.codes)), None):
        answer = Explanation(
            f"{error.meaning} A limit can cause it too. {limit.message}", (limit.step, error.step), limit=limit
        )
    else:
        answer = Explanation(" ".join([error.meaning, *_particulars(error, diagnosis, seen, xid)]), (error.step,))
    return answer._replace(cause=f"About '{error.name}': {answer.cause}")


def _particulars(error: KnownError, diagnosis: Diagnosis, seen: Environment, xid: RecentXid | None) -> Iterator[str]:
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
        yield "The kernel log can't be read here, so an Xid would be known only if the exporter's daemon saw it."


def _memory_in_use(usage: Usage | None) -> str:
    processes = usage.processes or () if usage else ()
    users = listed(describe_process(vars(process.owner), process.known_pid) for process in processes)
    users = users or "a process that can't be seen, such as another container's or a killed job's data loader,"
    memory = usage.memory if usage else None
    return f"{users} leaves {size(memory.free)} of {size(memory.total)} free" if memory else f"{users} is running"


def _remarks(diagnosis: Diagnosis, seen: Environment, xids: Sequence[RecentXid]) -> Iterator[Explanation]:
    """What a user whose job has failed would most want to hear, first."""
    xid = recent_xids.likeliest(xids, recent_xids.FRESH_FOR)
    if xid and xid.blame == "hardware":
        yield _for_xid(xid)
    for device in seen.asked_devices:
        if device.skipped == "other_probes":
            cause = f"cuda:{device.cuda} was not tried, since other health probes kept it busy."
            yield Explanation(cause, (Step("Run this again, one at a time"),))
        elif device.skipped == "qualifying":
            cause = f"cuda:{device.cuda} was not tried, since gpu-health-exporter qualify is testing it."
            yield Explanation(cause, (Step("Run this again when that has ended"),))
        elif not device.tried:
            cause = f"cuda:{device.cuda} was not tried, since {_memory_in_use(usage_of(device, diagnosis.facts))}."
            yield Explanation(cause, (Step("Your job may run out of memory there. Use another GPU, or wait"),))
    if any(device.failure for device in seen.devices):
        cause = "Contexts work, but the driver's JIT doesn't, so only kernels built for this very GPU will run."
        yield Explanation(cause, (Step("If your program fails, have the driver's libnvidia-ptxjitcompiler installed"),))
    yield from _about(("driver_lockup", "visible_devices_invalid", "exclusive_mode"), diagnosis, seen)
    if xid:
        yield _for_xid(xid)
    if seen.asked is None:
        yield from (_for_cause(PossibleCause(found), seen, ()) for found in diagnosis.absent)
    yield from _about(("torch_without_cuda",), diagnosis, seen)
    degraded = [found.reason for _, found in _conditions(diagnosis, seen) if found.effect == "degraded"]
    yield from _about(degraded, diagnosis, seen)
    if seen.asked is None and mask_rules.hides_gpus(seen, diagnosis.facts):
        yield from _about(("visible_devices_masks",), diagnosis, seen)
    step = Step("If your program still fails, run this again with --error 'ITS MESSAGE' or --log FILE")
    yield Explanation("Nothing here stops CUDA work.", (step,))


# Beside the last words


def _advice(
    diagnosis: Diagnosis, seen: Environment, complaint: ReportedErrors | None, answer: Explanation
) -> Iterator[str]:
    if _is_one_at_a_time(diagnosis, seen):
        yield from EXCLUSIVE_ADVICE
    answer_names_the_pipe = answer.reason == "cuda_init_failed" and start_rules.mps_has_failed(seen)
    if seen.mps_is_stale and not diagnosis.causes:
        yield f"There is a stale MPS pipe in {seen.mps_pipe}. It did no harm just now."
    elif seen.mps_pipe and not seen.mps_is_stale and not answer_names_the_pipe:
        yield f"An MPS daemon has its pipe in {seen.mps_pipe}, so CUDA goes through it here."
    if not diagnosis.causes and (limit := start_rules.limit_behind(None, seen)) and limit != answer.limit:
        yield f"{limit.message} It did no harm just now, but a larger program may run into it."
    if complaint:
        yield from complaint.gaps
        if complaint.errors and diagnosis.causes and answer.reason not in complaint.errors[0].reasons:
            yield f"Your error is '{complaint.errors[0].name}'. Deal with the cause below first."
        if later := complaint.errors[1:]:
            yield f"There is also {listed(repr(error.name) for error in later)}, which may only follow from it."


def _for_admin(diagnosis: Diagnosis, seen: Environment, xids: Sequence[RecentXid]) -> Iterator[str]:
    verdict = diagnosis.verdict
    users_own = {cause.condition for cause in diagnosis.causes if cause.reworded}
    holders = [("The node", verdict.conditions)]
    for gpu in verdict.gpus:
        identity = gpu.gpu.identity
        holders.append((f"{identity} ({identity.uuid})" if identity.uuid else str(identity), gpu.conditions))
    for name, conditions in holders:
        for found in (found for found in conditions if found not in users_own):
            is_trouble = found.effect in ("unavailable", "degraded") or (found.effect == "unknown" and not seen.devices)
            if found.reason in _ALSO_FOR_ADMIN or (is_trouble and PossibleCause(found).needs_admin):
                yield f"{name} has {found.reason}. {found.message}"
                if found.reason == "exclusive_mode" or PossibleCause(found).needs_admin:
                    yield f"  {found.fix}"
    for found in () if any(cause.condition.reason == "gpu_lost" for cause in diagnosis.causes) else diagnosis.absent:
        yield from (found.message, f"  {found.fix}")
    if mask_rules.has_host_numbers(seen, diagnosis.facts):
        yield f"The job may open only its own GPUs, but CUDA_VISIBLE_DEVICES={seen.mask} has the host's numbers."
        if seen.scheduler.name == "Slurm":
            yield "  If Slurm set that, it needs ConstrainDevices=yes in cgroup.conf to number them from 0."
    yield from (f"{xid}." for xid in xids if xid.blame in ("hardware", "either"))
