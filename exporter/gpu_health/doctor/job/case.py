"""Prepares an inquiry for the rules that find the cause, and holds the words and steps that those rules share."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from gpu_health.common.text import listed
from gpu_health.doctor.job.model import Inquiry, JobRecord
from gpu_health.doctor.known_errors import KnownError
from gpu_health.doctor.log_answers import ASK_FOR_MORE_TIME
from gpu_health.history import answer
from gpu_health.model.history import HistoryEvent, NodeFinding
from gpu_health.model.verdicts import Step

# Whose fault it was, the most urgent first. "node" is the node's set-up or its crash, and "scheduler" is a limit or a
# person's request. "unclear" has two suspects, and "unknown" has none.
Blame = Literal["hardware", "node", "unclear", "program", "unknown", "scheduler", "none"]
# The states of a job that Slurm has ended, with the cause and the step for each.
ENDED_BY_SLURM: dict[str, tuple[str, Step]] = {
    "TIMEOUT": ("The job reached its time limit.", ASK_FOR_MORE_TIME),
    "DEADLINE": ("The job reached its deadline.", Step("Submit the job again with a later deadline")),
    "PREEMPTED": ("Slurm preempted the job for another job.", Step("Submit the job again")),
    "CANCELLED": ("Someone cancelled the job.", Step("Submit the job again if you still need it")),
}
# Slurm's signals reach a job at most so many seconds before the time that it gives as the end.
_KILL_BEGINS_WITHIN = 5.0
_MOST_EXCLUDED = 16


class Conclusion(NamedTuple):
    """The answer for one run."""

    blame: Blame
    cause: str
    steps: tuple[Step, ...]
    nodes: tuple[str, ...] = ()  # the nodes that were, or may have been, at fault
    event: HistoryEvent | None = None  # the event behind the cause


class Case(NamedTuple):
    """An inquiry, without the errors and events that came only from the job's end."""

    inquiry: Inquiry
    finding: str  # from the history of all nodes
    event: HistoryEvent | None  # the earliest event that has this finding
    error: KnownError | None  # the error that ended the job, by its log

    @classmethod
    def of(cls, inquiry: Inquiry) -> Case:
        history, reported, job = inquiry.history, inquiry.logs.reported, inquiry.run.main
        case = (
            cls(inquiry, history["finding"], history["evidence"], None)
            if history
            else cls(inquiry, "unknown", None, None)
        )
        error = reported.errors[0] if reported.errors else None
        # A program that only warned about an error did not die of it, if Slurm knows of another end.
        if reported.handled and job.state not in ("FAILED", "COMPLETING"):
            error = None
        if job.state not in ENDED_BY_SLURM:
            return case._replace(error=error)
        # A process that is being killed can give almost any error, and an application Xid too.
        event, killed_at = case.event, (job.end or math.inf) - _KILL_BEGINS_WITHIN
        if event and event["severity"] == "application" and event["timestamp"] > killed_at:
            case = case._replace(finding="unknown" if case.unknown_nodes else "nothing", event=None)
        return case._replace(error=error if error and (error.blame == "hardware" or is_programs_own(error)) else None)

    @property
    def job(self) -> JobRecord:
        return self.inquiry.run.main

    @property
    def answers(self) -> list[NodeFinding]:
        return self.inquiry.history["nodes"] if self.inquiry.history else []

    @property
    def events(self) -> list[HistoryEvent]:
        return self.inquiry.history["events"] if self.inquiry.history else []

    @property
    def unknown_nodes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each["node"] for each in self.answers if each["finding"] == "unknown"))

    @property
    def is_cleared(self) -> bool:
        """Says whether every node has watched the whole job, and has seen no trouble."""
        return self.finding == "nothing" and not self.inquiry.may_lack_nodes

    @property
    def likeliest_nodes(self) -> tuple[str, ...]:
        """Returns the nodes that a failure without an event can have been on, if there are few enough to avoid."""
        names = tuple(node.name for node in self.inquiry.nodes)
        return names if len(names) == 1 else self.unknown_nodes if len(self.unknown_nodes) < len(names) else ()

    @property
    def about_the_gpus(self) -> str:
        """Says what the history shows, for an answer that names no event."""
        if self.is_cleared:
            return "No GPU fault was recorded."
        if self.answers and all(each["unknown_reason"] == "never_seen" for each in self.answers):
            return "The job was never seen on a GPU."
        return "The history can't rule out a GPU fault."

    def steps_to_avoid(self, nodes: tuple[str, ...]) -> tuple[Step, ...]:
        """Returns the steps for a job that these nodes have failed. The last step runs the job again."""
        later = self.inquiry.run.requeued_as
        if later and "held" in later.reason.lower():
            again = Step("Slurm has requeued the job and holds it. Release the job", f"scontrol release {later.id}")
        elif later:
            again = Step("Slurm has already requeued the job, so there is no need to submit it again")
        else:
            start = "Submit the job again" if self.job.has_died else "If the job has stopped working, submit it again"
            again = Step(f"{start} with --exclude={','.join(nodes[:_MOST_EXCLUDED])}" if nodes else start)
        if nodes and all(node.is_out_of_service for node in self.inquiry.nodes if node.name in nodes):
            return Step(f"Slurm has taken {listed(nodes)} out of service"), again
        return Step("Send this answer to your admin"), again

    def blaming(self, blame: Blame, event: HistoryEvent, before: str = "") -> Conclusion:
        """Returns the conclusion whose cause is this event."""
        nodes = (event["node"],)
        if any(each["kind"] == "prolog" for each in self.events):
            before = "The Prolog did not let the job start. It found this:"
        return Conclusion(blame, f"{before} {describe(event)}".strip(), self.steps_to_avoid(nodes), nodes, event)


def is_programs_own(error: KnownError) -> bool:
    """Says whether the error is one that only a program causes, and that no GPU fault looks like."""
    return error.blame == "program" and not error.after_xid


def describe(event: HistoryEvent) -> str:
    place, detail = answer.place_of(event), event["detail"]
    if event["kind"] == "prolog":
        return f"{event['reason']} on {place}. {detail}".strip()
    if event["kind"] == "job":
        return f"{event['summary']}: {place} at {event['time']}. {detail}".strip()
    return f"{answer.describe(event)}. {'' if event['xid'] else detail}".strip()


def from_log(error: KnownError) -> str:
    return f"The log ends with '{error.name}'. {error.meaning}"
