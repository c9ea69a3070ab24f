"""Names the one cause of a job's death, says whose fault it was, and says what to do.

The rules are tried in the order of `_RULES`. What proves a cause comes before what only suggests one, and an error that
a failure elsewhere can cause comes last. The program is blamed only on evidence, and never for lack of another cause.
"""

from __future__ import annotations

from collections.abc import Callable

from gpu_health.common.text import listed
from gpu_health.doctor.job.case import ENDED_BY_SLURM, Case, Conclusion, describe, from_log, is_programs_own
from gpu_health.doctor.job.model import Inquiry
from gpu_health.history.findings import of_reason
from gpu_health.model.history import HistoryEvent
from gpu_health.model.reasons import REASONS
from gpu_health.model.verdicts import Step

# A program's own error is a second suspect if the job went on for more than so many seconds after a hardware fault.
_OUTLIVED_AFTER = 600.0
_UNAVAILABLE = {name for name, reason in REASONS.items() if reason.effect == "unavailable"}
_FIND_THE_KERNEL = Step(
    "Fix the program. To find the kernel, run the job with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer"
)
_READ_THE_LOG = Step("Read the end of the job's log, and fix the error that it shows")
_IF_IT_SHOWS_NONE = Step("If the program is not at fault, submit the job again, and tell your admin")
_EXCEPTIONS = {
    "other_error": "The program ended with an exception that is not a known GPU error.",
    "outside_error": "The program ended with an exception about a file, the network or CUDA.",
}


def conclude(inquiry: Inquiry) -> Conclusion:
    case = Case.of(inquiry)
    return next(filter(None, (rule(case) for rule in _RULES)), None) or _without_a_cause(case)


def _is_fatal(event: HistoryEvent) -> bool:
    """Says whether the event made the GPU unavailable. Work can go on beside a GPU that is only degraded."""
    return event["reason"] in _UNAVAILABLE or event["severity"] == "critical"


def _hardware_fault(case: Case) -> Conclusion | None:
    if not (case.finding == "hardware" and (event := case.event)):
        return None
    end, error = case.job.end, case.error
    was_outlived = event["kind"] == "job" or bool(end and end - event["timestamp"] > _OUTLIVED_AFTER)
    if was_outlived and not _is_fatal(event):
        if not (case.job.has_died or error):
            return None
        if error and is_programs_own(error):
            found = case.blaming("unclear", event, f"{from_log(error)} There was also an earlier hardware fault.")
            return found._replace(steps=(error.step, Step(f"If the job fails again, avoid {event['node']}")))
    return case.blaming("hardware", event)


def _hardware_error_in_the_log(case: Case) -> Conclusion | None:
    if not ((error := case.error) and error.blame == "hardware"):
        return None
    event = case.event
    # Only an event that can give this error shows where the error was.
    if event and (event["finding"] == "hardware" or event["severity"] == "warning" or event["reason"] in error.reasons):
        return case.blaming("hardware", event, from_log(error))
    # An error without a CUDA code is a line from the kernel or from nvidia-smi, which a script may have copied.
    if not error.codes and case.finding in ("nothing", "own_code"):
        cause = f"The log has '{error.name}', but no node recorded that during the job. The line may be older."
        return Conclusion("unclear", cause, (_READ_THE_LOG, _IF_IT_SHOWS_NONE))
    nodes = case.likeliest_nodes
    where = f"It was probably on {listed(nodes)}." if nodes else "No node's history shows where it was."
    return Conclusion("hardware", f"{from_log(error)} {where}", case.steps_to_avoid(nodes), nodes)


def _node_failure(case: Case) -> Conclusion | None:
    if case.job.state not in ("NODE_FAIL", "BOOT_FAIL") and case.inquiry.logs.reported.ending != "node_failure":
        return None
    silent = {each["node"] for each in case.answers if each["unknown_reason"] in ("no_answer", "reboot")}
    down = {node.name for node in case.inquiry.nodes if node.is_out_of_service}
    # A site may have no daemon on any node, and then a node's silence shows nothing.
    nodes = (
        tuple(sorted(silent & down or (silent if len(silent) < len(case.answers) else down))) or case.likeliest_nodes
    )
    where = f" That was probably {listed(nodes)}." if nodes else ""
    return Conclusion("node", f"Slurm ended the job because a node failed.{where}", case.steps_to_avoid(nodes), nodes)


def _unusable_gpu(case: Case) -> Conclusion | None:
    """Finds a job that could not use its GPU, for a reason that need not be the hardware."""
    if not (case.finding == "unclear" and (event := case.event) and event["slurm_job"]):
        return None
    explains_the_log = case.error and event["reason"] in case.error.reasons and not case.error.secondary
    is_certain = event["kind"] == "prolog" or (case.job.has_died and (_is_fatal(event) or explains_the_log))
    return case.blaming("node", event) if is_certain and of_reason(event["reason"]) != "hardware" else None


def _job_that_has_not_died(case: Case) -> Conclusion | None:
    if case.job.has_died:
        return None
    if not (case.job.has_ended or case.job.start):
        return Conclusion("none", "The job has not started yet.", (Step("Wait for the job to start"),))
    # A script's last command can hide a failure from Slurm, and a job can hang after a failure.
    if error := case.error:
        cause = f"Slurm shows no failure, but the log has '{error.name}' near its end. {error.meaning}"
        return Conclusion("unknown", cause, (error.step.with_text(error.step.text_after("If the work has failed,")),))
    gpus = "" if case.event else case.about_the_gpus
    return Conclusion("none", f"Slurm shows no failure. {gpus}".strip(), (Step("There is nothing to do"),))


def _out_of_host_memory(case: Case) -> Conclusion | None:
    if case.job.state != "OUT_OF_MEMORY" and (case.error or case.inquiry.logs.reported.ending != "host_memory"):
        return None
    cause = "The job used more of the node's main memory than it had asked for. This is not the GPU's memory."
    return Conclusion("program", cause, (Step("Ask for more memory with --mem, or make the program use less"),))


def _programs_own_error(case: Case) -> Conclusion | None:
    if not ((error := case.error) and is_programs_own(error)):
        return None
    if neighbour := next((event for event in case.events if event["reason"] in error.reasons), None):
        found = case.blaming("unclear", neighbour, from_log(error))
        return found._replace(
            steps=(found.steps[-1], error.step.with_text(error.step.text_after("If it fails again,")))
        )
    return Conclusion("program", from_log(error), (error.step,))


def _suspect_event(case: Case) -> Conclusion | None:
    if not (case.finding == "unclear" and (event := case.event)):
        return None
    if event["finding"] == "own_code" and case.unknown_nodes:
        nodes, others = case.likeliest_nodes, listed(case.unknown_nodes)
        cause = f"{describe(event)} A bug in the program causes that, but so would a failure of {others}."
    else:
        nodes, is_application = (event["node"],), event["severity"] == "application"
        doubt = "Another process may have raised it." if is_application else "That may have hit the job."
        cause = " ".join(filter(None, [_plain_ending(case), describe(event), doubt]))
    compare = Step("If it fails in the same way on other nodes, fix the program. If not, tell your admin")
    return Conclusion("unclear", cause, (case.steps_to_avoid(nodes)[-1], compare), nodes, event)


def _plain_ending(case: Case) -> str:
    """Says how the job ended, by its log or by Slurm, or returns "" if neither says."""
    if case.error:
        return f"The log ends with '{case.error.name}'."
    if case.job.state in ENDED_BY_SLURM:
        return ENDED_BY_SLURM[case.job.state][0]
    return _EXCEPTIONS.get(case.inquiry.logs.reported.ending or "", "")


def _own_xid(case: Case) -> Conclusion | None:
    if not (case.finding == "own_code" and (event := case.event)):
        return None
    cause = f"A process of the job raised {describe(event)} No node recorded a hardware fault."
    return Conclusion("program", cause, (_FIND_THE_KERNEL,), event=event)


def _other_error_in_the_log(case: Case) -> Conclusion | None:
    if not (error := case.error):
        return None
    nodes = case.likeliest_nodes
    if error.blame == "node":
        return Conclusion("node", from_log(error), case.steps_to_avoid(nodes), nodes)
    if error.after_xid and not case.is_cleared:
        cause = f"{from_log(error)} A GPU fault can cause this error too, and the history can't rule one out."
        return Conclusion("unclear", cause, (case.steps_to_avoid(nodes)[-1], error.step))
    cause = f"{from_log(error)} {case.about_the_gpus}"
    return Conclusion("program" if error.blame == "program" else "unclear", cause, (error.step,))


def _ended_by_slurm(case: Case) -> Conclusion | None:
    if case.job.state not in ENDED_BY_SLURM:
        return None
    cause, step = ENDED_BY_SLURM[case.job.state]
    if case.inquiry.logs.reported.ending in _EXCEPTIONS:
        cause += " The log also has an exception. If that came first, the job may have hung after it."
    return Conclusion("scheduler", f"{cause} {case.about_the_gpus}" if case.job.node_list else cause, (step,))


def _exception(case: Case) -> Conclusion | None:
    if (ending := case.inquiry.logs.reported.ending) not in _EXCEPTIONS:
        return None
    cause = f"{_plain_ending(case)} {case.about_the_gpus}"
    if ending == "other_error" and case.is_cleared:
        return Conclusion("program", cause, (_READ_THE_LOG,))
    return Conclusion("unclear", cause, (_READ_THE_LOG, _IF_IT_SHOWS_NONE))


def _without_a_cause(case: Case) -> Conclusion:
    if case.inquiry.run.requeued_as:
        cause = f"Nothing shows why Slurm requeued the job. {case.about_the_gpus}"
        return Conclusion("unknown", cause, case.steps_to_avoid(())[-1:])
    return Conclusion("unknown", f"No cause was found. {case.about_the_gpus}", (_READ_THE_LOG, _IF_IT_SHOWS_NONE))


_RULES: tuple[Callable[[Case], Conclusion | None], ...] = (
    _hardware_fault,
    _hardware_error_in_the_log,
    _node_failure,
    _unusable_gpu,
    _job_that_has_not_died,
    _out_of_host_memory,
    _programs_own_error,
    _suspect_event,
    _own_xid,
    _other_error_in_the_log,
    _ended_by_slurm,
    _exception,
)
