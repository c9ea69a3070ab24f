"""Builds the JSON document of `doctor --job`, and writes that document as a short text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import get_args

from typing_extensions import TypedDict

from gpu_health.common.text import counted, duration, iso_time, listed, printable
from gpu_health.doctor import log_answers
from gpu_health.doctor.job.case import Blame, Conclusion
from gpu_health.doctor.job.model import Inquiry, JobRecord, Run
from gpu_health.history import fleet
from gpu_health.model.history import HistoryEvent, NodeFinding
from gpu_health.model.status import StepStatus
from gpu_health.model.verdicts import as_one_line
from gpu_health.outputs import status_document, terminal

_WHOSE_FAULT: dict[Blame, str] = {
    "hardware": "The hardware's, not your program's.",
    "node": "The node's, not your program's.",
    "unclear": "Unclear. It may be your program's or the cluster's.",
    "program": "Your program's, or that of the job's settings.",
    "unknown": "Can't tell.",
    "scheduler": "Nobody's. Slurm ended the job.",
    "none": "Nobody's.",
}
_WHAT_HAPPENED = {
    "PENDING": "is waiting",
    "RUNNING": "is still running",
    "COMPLETING": "is ending",
    "COMPLETED": "completed",
    "FAILED": "failed",
    "CANCELLED": "was cancelled",
    "REQUEUED": "was requeued",
    "PREEMPTED": "was preempted",
    "TIMEOUT": "ran out of time",
    "DEADLINE": "ran out of time",
    "OUT_OF_MEMORY": "ran out of memory",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "lost a node",
}


class TaskAnswer(TypedDict):
    job: str
    blame: Blame
    cause: str


class JobAnswer(TaskAnswer):
    """The JSON document that `doctor --job` prints. A key may be added, but never removed or changed."""

    state: str
    summary: str  # what Slurm says about the job, in a sentence
    finding: str  # what the nodes' history alone says, as in the `history` command
    bad_nodes: list[str]  # the nodes that were, or may have been, at fault
    evidence: HistoryEvent | None
    next_step: str
    steps: list[StepStatus]
    notes: list[str]  # what could not be found out, and what was found but is not the cause
    nodes: list[NodeFinding]
    logs: list[str]
    errors: list[str]  # the known errors in the logs, the cause first
    other_tasks: list[TaskAnswer]  # the other failed tasks of an array that were examined


def document(answers: Sequence[tuple[Inquiry, Conclusion]], runs: Sequence[Run], notes: Sequence[str]) -> JobAnswer:
    """Returns the document for the most urgent of the answers. `runs` has every task that Slurm knows of the job."""
    (inquiry, conclusion), *others = sorted(answers, key=lambda answer: get_args(Blame).index(answer[1].blame))
    history, record = inquiry.history, inquiry.run.main
    return {
        "job": record.id,
        "state": record.state,
        "summary": " ".join([*_about_the_array(runs, len(answers)), _about_the_run(inquiry)]),
        "finding": history["finding"] if history else "unknown",
        "blame": conclusion.blame,
        "cause": conclusion.cause,
        "bad_nodes": list(conclusion.nodes),
        "evidence": conclusion.event,
        "next_step": as_one_line(conclusion.steps),
        "steps": list(map(status_document.step_status, conclusion.steps)),
        "notes": [*notes, *_about_the_nodes(inquiry, conclusion), *_about_the_logs(inquiry, conclusion)],
        "nodes": history["nodes"] if history else [],
        "logs": [printable(path, 4096) for path in inquiry.logs.paths],
        "errors": [error.name for error in inquiry.logs.reported.all_errors],
        "other_tasks": [{"job": each.run.main.id, "blame": its.blame, "cause": its.cause} for each, its in others],
    }


def _about_the_array(runs: Sequence[Run], examined: int) -> Iterator[str]:
    if len(runs) > 1 and (died := sum(run.main.has_died for run in runs)):
        which = f" The first {examined} were examined." if examined < died else ""
        yield f"In array {runs[0].main.array_id}, {counted(died, 'task')} did not complete.{which}"


def _about_the_run(inquiry: Inquiry) -> str:
    record, nodes = inquiry.run.main, [node.name for node in inquiry.nodes]
    what = _WHAT_HAPPENED.get(record.state) or (
        f"has the state {record.state}" if record.state else "is not known to Slurm"
    )
    words = [
        f"Job {record.id}",
        f"({printable(record.name, 40)})" if record.name else "",
        what,
        _exit_code(record),
        f"at {iso_time(record.end)}" if record.end else "",
        f"after {duration(record.end - record.start)}" if record.end and record.start and record.node_list else "",
        f"on {listed(nodes) if len(nodes) <= 4 else counted(len(nodes), 'node')}" if nodes else "",
    ]
    return f"{' '.join(filter(None, words))}."


def _exit_code(record: JobRecord) -> str:
    if record.state != "FAILED":
        return ""
    return f"with signal {record.signal}" if record.signal else f"with exit code {record.exit_status}"


def _about_the_nodes(inquiry: Inquiry, conclusion: Conclusion) -> Iterator[str]:
    answers = inquiry.history["nodes"] if inquiry.history else []
    yield from fleet.about_unknown_nodes(answers)
    if inquiry.may_lack_nodes:
        yield "Slurm no longer lists all nodes of this run, and not all of them were found. Name them with --nodes."
    if conclusion.blame in ("hardware", "node"):
        hit = [
            each["node"] for each in answers if each["finding"] == "own_code" and each["node"] not in conclusion.nodes
        ]
        if hit:
            yield f"The job also had an Xid on {listed(hit)}. A process gets such an Xid when another rank is lost."
        also = [
            each["node"] for each in answers if each["finding"] == "hardware" and each["node"] not in conclusion.nodes
        ]
        if also:
            yield f"A hardware fault was also recorded on {listed(also)}."
    elif inquiry.history and (event := inquiry.history["evidence"]) and not conclusion.event:
        yield f"Also recorded on {event['node']} at {event['time']}: {event['summary']}."


def _about_the_logs(inquiry: Inquiry, conclusion: Conclusion) -> Iterator[str]:
    logs = inquiry.logs
    # A job that the Prolog stopped has no log.
    yield from () if inquiry.run.requeued_as and conclusion.event else logs.problems
    if conclusion.event and conclusion.blame in ("hardware", "node") and logs.reported.errors:
        if results := [repr(error.name) for error in logs.reported.errors if error.name not in conclusion.cause]:
            yield f"The log has {listed(results)}, which the cause below can explain."
        yield from logs.reported.gaps
    else:
        yield from log_answers.remarks(logs.reported)


def text(answer: JobAnswer) -> Iterator[str]:
    yield terminal.paragraph(answer["summary"])
    answered = sum(each["unknown_reason"] != "no_answer" for each in answer["nodes"])
    sources = [f"the history of {counted(answered, 'node')}"] * bool(answered) + answer["logs"]
    if sources:
        yield terminal.paragraph(f"Read {listed(sources)}.")
    yield from map(terminal.paragraph, answer["notes"])
    for blame in dict.fromkeys(task["blame"] for task in answer["other_tasks"]):
        tasks = listed((task["job"] for task in answer["other_tasks"] if task["blame"] == blame), most=10)
        yield terminal.paragraph(f"Whose fault for {tasks}: {_WHOSE_FAULT[blame]} Give a task's id for its answer.")
    yield ""
    yield terminal.paragraph(f"Cause: {answer['cause']}")
    yield terminal.paragraph(f"Whose fault: {_WHOSE_FAULT[answer['blame']]}")
    yield terminal.line(f"Next step: {answer['next_step']}")  # This line is never wrapped, so a command can be pasted.
