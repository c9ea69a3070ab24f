"""Names the one cause of a job's death, says whose fault it was, and says what to do.

The rules are tried in the order of `_RULES`. What proves a cause comes before what only suggests one, and an error that
a failure elsewhere can cause comes last.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from gpu_health.common.text import listed
from gpu_health.doctor.job.model import Inquiry
from gpu_health.doctor.known_errors import KnownError
from gpu_health.history import answer
from gpu_health.history.findings import of_reason
from gpu_health.model.history import HistoryEvent
from gpu_health.model.reasons import REASONS
from gpu_health.model.verdicts import Step

# Whose fault it was, the most urgent first. "node" is the node's set-up or its crash, and "scheduler" is a limit or a
# person's request. "unclear" has two suspects, and "unknown" has none.
Blame = Literal["hardware", "node", "unclear", "program", "unknown", "scheduler", "none"]
# A program's own error is a second suspect if the job went on for more than so many seconds after a hardware fault.
_OUTLIVED_AFTER = 600.0
_UNAVAILABLE = {name for name, reason in REASONS.items() if reason.effect == "unavailable"}
_FIND_THE_KERNEL = Step(
    "Fix the program. To find the kernel, run the job with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer"
)
_READ_THE_LOG = Step("Read the end of the job's log, and fix the error that it shows")
_SUBMIT_AGAIN = Step("Submit the job again")
_BY_STATE: dict[str, tuple[str, Step]] = {
    "TIMEOUT": (
        "The job reached its time limit.",
        Step("If the job was still making progress, ask for more time, or go on from a checkpoint"),
    ),
    "DEADLINE": ("The job reached its deadline.", Step("Submit the job again with a later deadline")),
    "PREEMPTED": ("Slurm preempted the job for another job.", _SUBMIT_AGAIN),
    "CANCELLED": ("Someone cancelled the job.", Step("Submit the job again if you still need it")),
}


class Conclusion(NamedTuple):
    """The answer for one run."""

    blame: Blame
    cause: str
    steps: tuple[Step, ...]
    nodes: tuple[str, ...] = ()  # the nodes that were, or may have been, at fault
    event: HistoryEvent | None = None  # the event behind the cause


class _Case(NamedTuple):
    """An inquiry, with what the rules need most."""

    inquiry: Inquiry
    finding: str  # from the history of all nodes
    event: HistoryEvent | None  # the earliest event that has this finding
    error: KnownError | None  # the error that ended the job, by its log
    unknown_nodes: tuple[str, ...]

    @property
    def state(self) -> str:
        return self.inquiry.run.main.state


def conclude(inquiry: Inquiry) -> Conclusion:
    history, reported = inquiry.history, inquiry.logs.reported
    # A program that only warned about an error did not die of it, if Slurm knows of another end.
    was_survived = reported.handled and inquiry.run.main.state not in ("FAILED", "COMPLETING")
    case = _Case(
        inquiry,
        history["finding"] if history else "unknown",
        history["evidence"] if history else None,
        reported.errors[0] if reported.errors and not was_survived else None,
        tuple(
            dict.fromkeys(
                each["node"] for each in (history["nodes"] if history else ()) if each["finding"] == "unknown"
            )
        ),
    )
    return next(filter(None, (rule(case) for rule in _RULES)), None) or _without_a_cause(case)


# Words and steps that several rules share


def _describe(event: HistoryEvent) -> str:
    place, detail = answer.place_of(event), event["detail"]
    if event["kind"] == "prolog":
        return f"{event['reason']} on {place}. {detail}".strip()
    if event["kind"] == "job":
        return f"{event['summary']}: {place} at {event['time']}. {detail}".strip()
    return f"{answer.describe(event)}. {'' if event['xid'] else detail}".strip()


def _from_log(error: KnownError) -> str:
    return f"The log ends with '{error.name}'. {error.meaning}"


def _avoid(case: _Case, nodes: tuple[str, ...]) -> tuple[Step, ...]:
    """Returns the steps for a job that these nodes have failed. If no node is given, the node is not known."""
    later = case.inquiry.run.requeued_as
    in_service = [node.name for node in case.inquiry.nodes if node.name in nodes and not node.is_out_of_service]
    if later and "held" in later.reason.lower():
        again = Step("Slurm has requeued the job and holds it. Release the job", f"scontrol release {later.id}")
    elif later:
        again = Step("Slurm has already requeued the job, so there is no need to submit it again")
    else:
        start = "Submit the job again" if case.inquiry.run.main.has_ended else "Cancel the job, and submit it again"
        again = Step(f"{start} with --exclude={','.join(nodes[:16])}" if nodes else start)
    if nodes and not in_service:
        return Step(f"Slurm has taken {listed(nodes)} out of service"), again
    return Step("Send this answer to your admin"), again


def _was_stopped(case: _Case) -> bool:
    """Says whether the Prolog kept the job from starting."""
    return any(event["kind"] == "prolog" for event in (case.inquiry.history["events"] if case.inquiry.history else ()))


def _blaming(blame: Blame, case: _Case, event: HistoryEvent, before: str = "") -> Conclusion:
    nodes = (event["node"],)
    if _was_stopped(case):
        before = "The Prolog did not let the job start. It found this:"
    return Conclusion(blame, f"{before} {_describe(event)}".strip(), _avoid(case, nodes), nodes, event)


def _likeliest_nodes(case: _Case) -> tuple[str, ...]:
    """Returns the nodes that a failure without an event can have been on, if there are few enough to avoid them."""
    names = tuple(node.name for node in case.inquiry.nodes)
    return names if len(names) == 1 else case.unknown_nodes if len(case.unknown_nodes) < len(names) else ()


def _is_programs_own(error: KnownError | None) -> bool:
    """Says whether the error is one that only a program causes, and that no GPU fault looks like."""
    return bool(error and error.blame == "program" and not error.after_xid)


# The rules


def _hardware_fault(case: _Case) -> Conclusion | None:
    if not (case.finding == "hardware" and (event := case.event)):
        return None
    end = case.inquiry.run.main.end
    was_outlived = event["kind"] == "job" or bool(end and end - event["timestamp"] > _OUTLIVED_AFTER)
    # Work can go on beside a degraded GPU, but not on a GPU that is unavailable.
    is_fatal = event["reason"] in _UNAVAILABLE or event["severity"] == "critical"
    if was_outlived and not is_fatal and case.error and _is_programs_own(case.error):
        found = _blaming("unclear", case, event, f"{_from_log(case.error)} There was also an earlier hardware fault.")
        return found._replace(steps=(case.error.step, Step(f"If the job fails again, avoid {event['node']}")))
    return _blaming("hardware", case, event)


def _hardware_error_in_the_log(case: _Case) -> Conclusion | None:
    if not (case.error and case.error.blame == "hardware"):
        return None
    if (event := case.event) and event["finding"] != "own_code" and event["severity"] != "application":
        return _blaming("hardware", case, event, _from_log(case.error))
    nodes = _likeliest_nodes(case)
    where = f"It was probably on {listed(nodes)}." if nodes else "No node's history shows where it was."
    return Conclusion("hardware", f"{_from_log(case.error)} {where}", _avoid(case, nodes), nodes)


def _node_failure(case: _Case) -> Conclusion | None:
    if case.state not in ("NODE_FAIL", "BOOT_FAIL") and case.inquiry.logs.reported.ending != "node_failure":
        return None
    answers = case.inquiry.history["nodes"] if case.inquiry.history else []
    silent = {each["node"] for each in answers if each["unknown_reason"] in ("no_answer", "reboot")}
    down = {node.name for node in case.inquiry.nodes if node.is_out_of_service}
    # A site may have no daemon on any node, and then a node's silence shows nothing.
    nodes = tuple(sorted(silent & down or (silent if len(silent) < len(answers) else down))) or _likeliest_nodes(case)
    where = f" That was probably {listed(nodes)}." if nodes else ""
    return Conclusion("node", f"Slurm ended the job because a node failed.{where}", _avoid(case, nodes), nodes)


def _unusable_gpu(case: _Case) -> Conclusion | None:
    """Finds a job that could not use its GPU, for a reason that need not be the hardware."""
    if not (case.finding == "unclear" and (event := case.event) and event["slurm_job"]):
        return None
    explains_the_log = case.error and event["reason"] in case.error.reasons and not case.error.secondary
    is_certain = event["kind"] == "prolog" or event["reason"] in _UNAVAILABLE or explains_the_log
    return _blaming("node", case, event) if is_certain and of_reason(event["reason"]) != "hardware" else None


def _out_of_host_memory(case: _Case) -> Conclusion | None:
    if case.state != "OUT_OF_MEMORY" and (case.error or case.inquiry.logs.reported.ending != "host_memory"):
        return None
    cause = "The job used more of the node's main memory than it had asked for. This is not the GPU's memory."
    return Conclusion("program", cause, (Step("Ask for more memory with --mem, or make the program use less"),))


def _programs_own_error(case: _Case) -> Conclusion | None:
    if case.error and _is_programs_own(case.error):
        return Conclusion("program", _from_log(case.error), (case.error.step,))
    return None


def _suspect_event(case: _Case) -> Conclusion | None:
    if not (case.finding == "unclear" and (event := case.event)):
        return None
    if event["finding"] == "own_code":
        nodes, others = _likeliest_nodes(case), listed(case.unknown_nodes)
        cause = f"{_describe(event)} A bug in the program causes that, but so would a failure of {others}."
    else:
        nodes = (event["node"],)
        doubt = (
            "Another process may have raised it."
            if event["severity"] == "application"
            else "That may have hit the job."
        )
        cause = " ".join(filter(None, [_plain_ending(case), _describe(event), doubt]))
    again = _avoid(case, nodes)[-1]
    steps = (again, Step("If it fails in the same way on other nodes, fix the program. If not, tell your admin"))
    return Conclusion("unclear", cause, steps, nodes, event)


def _own_xid(case: _Case) -> Conclusion | None:
    if not (case.finding == "own_code" and (event := case.event)):
        return None
    cause = f"A process of the job raised {_describe(event)} No node recorded a hardware fault."
    return Conclusion("program", cause, (_FIND_THE_KERNEL,), event=event)


def _other_error_in_the_log(case: _Case) -> Conclusion | None:
    if not (error := case.error):
        return None
    if error.blame == "node":
        nodes = _likeliest_nodes(case)
        return Conclusion("node", _from_log(error), _avoid(case, nodes), nodes)
    if case.finding != "nothing" and error.after_xid:
        cause = f"{_from_log(error)} A GPU fault can cause this error too, and the history can't rule one out."
        return Conclusion("unclear", cause, (_avoid(case, _likeliest_nodes(case))[-1], error.step))
    cleared = " No GPU fault was recorded." if case.finding == "nothing" else ""
    return Conclusion("program" if error.blame == "program" else "unclear", _from_log(error) + cleared, (error.step,))


def _plain_ending(case: _Case) -> str:
    """Says how the job ended, by its log or by Slurm, or returns "" if neither says."""
    if case.error:
        return f"The log ends with '{case.error.name}'."
    if case.inquiry.logs.reported.ending == "other_error":
        return "The program ended with an exception that is not a known GPU error."
    return _BY_STATE[case.state][0] if case.state in _BY_STATE else ""


def _without_a_cause(case: _Case) -> Conclusion:
    """Returns the answer for a job in which no GPU trouble was found."""
    run, is_cleared = case.inquiry.run, case.finding == "nothing" and not case.inquiry.may_lack_nodes
    gpus = "No GPU fault was recorded." if is_cleared else "The history can't rule out a GPU fault."
    if not (run.main.has_ended or run.main.start):
        return Conclusion("none", "The job has not started yet.", (Step("Wait for the job to start"),))
    if case.inquiry.logs.reported.ending == "other_error" and run.main.has_died:
        # Such an exception can also come from a rank whose neighbour was lost.
        is_own = is_cleared or (len(case.inquiry.nodes) == 1 and not case.inquiry.may_lack_nodes)
        return Conclusion("program" if is_own else "unclear", f"{_plain_ending(case)} {gpus}", (_READ_THE_LOG,))
    if case.state in _BY_STATE:
        cause, step = _BY_STATE[case.state]
        return Conclusion("scheduler", f"{cause} {gpus}" if run.main.node_list else cause, (step,))
    if not run.main.has_died:
        return Conclusion("none", f"The job has not failed. {gpus}", (Step("There is nothing to do"),))
    if run.requeued_as:
        return Conclusion("unknown", f"Nothing shows why Slurm requeued the job. {gpus}", _avoid(case, ())[-1:])
    if is_cleared:
        blame: Blame = "program" if run.main.exit_status and not run.main.signal else "unknown"
        return Conclusion(blame, f"{gpus} No log shows a known GPU error.", (_READ_THE_LOG,))
    steps = (_READ_THE_LOG, Step("If it shows none, submit the job again, and send this answer to your admin"))
    return Conclusion("unknown", f"No cause was found. {gpus}", steps)


_RULES: tuple[Callable[[_Case], Conclusion | None], ...] = (
    _hardware_fault,
    _hardware_error_in_the_log,
    _node_failure,
    _unusable_gpu,
    _out_of_host_memory,
    _programs_own_error,
    _suspect_event,
    _own_xid,
    _other_error_in_the_log,
)
