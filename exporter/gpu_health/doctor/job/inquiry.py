"""Finds the nodes of each run, and asks all of them at once for the run's history."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpu_health.common import host_list
from gpu_health.common.errors import CannotTell
from gpu_health.common.text import parse_time
from gpu_health.doctor.job.model import Inquiry, JobRecord, Run, SlurmNode
from gpu_health.doctor.job.slurm_commands import Slurm
from gpu_health.history import fleet
from gpu_health.history.query import Query
from gpu_health.model.history import HistoryDocument

# Slurm reuses ids, so only the job's own time is asked for. These seconds are added before and after, because clocks
# differ. They are fewer than the 2 minutes that Slurm waits before it runs a requeued job again.
BEFORE_THE_START, AFTER_THE_END = 60.0, 60.0
LOOK_BACK = 30 * 86400.0  # how far back the history is searched for a run whose time is not known
_EVENTS_PER_NODE = 20


class Question(NamedTuple):
    """What one node is asked."""

    node: SlurmNode
    query: Query
    is_guess: bool = False  # True if the job may never have been on the node


AskNodes = Callable[[Sequence[Question]], Sequence[HistoryDocument]]


def query_for(part: JobRecord, run: Run) -> Query:
    since = part.start - BEFORE_THE_START if part.start else time.time() - LOOK_BACK
    next_start = run.requeued_as.start if run.requeued_as else None
    until = part.end + AFTER_THE_END if part.end else next_start - 1 if next_start else 0
    return Query(part.raw_id, since=since, until=until, sluid=part.sluid, limit=_EVENTS_PER_NODE)


def questions_for(run: Run, slurm: Slurm) -> list[Question]:
    """Returns a question for each node of the run that has GPUs."""
    questions = [question for part in run.parts for question in _for_part(part, run, slurm)]
    # If no node has GPUs in Slurm, the site may not have told Slurm about them.
    return [question for question in questions if question.node.has_gpus] or questions


def _for_part(part: JobRecord, run: Run, slurm: Slurm) -> Iterator[Question]:
    query = query_for(part, run)
    try:
        names = list(host_list.expand(part.node_list))
    except ValueError as error:
        raise CannotTell(f"the node list of job {part.id} can't be used: {error}") from None
    listed: dict[str, SlurmNode] = {}
    # Slurm forgets the nodes of a job that it requeues, and of a job that is ending it lists only those that are still
    # busy. Then every node of the partition is asked whether it knows the job.
    if part.state in ("REQUEUED", "COMPLETING") and len(names) < max(1, part.node_count):
        with contextlib.suppress(CannotTell):
            listed = {node.name: node for node in slurm.nodes(partitions=part.partitions)}
        yield from (Question(listed[name], query, is_guess=True) for name in sorted(listed.keys() - set(names)))
    elif names:
        with contextlib.suppress(CannotTell):  # Without Slurm's addresses, a node's name is its address.
            listed = {node.name: node for node in slurm.nodes(part.node_list)}
    yield from (Question(listed.get(name) or SlurmNode(name, name, has_gpus=True), query) for name in names)


def ask(plans: Sequence[tuple[Run, Sequence[Question]]], ask_nodes: AskNodes) -> Iterator[Inquiry]:
    """Asks all questions of all runs together, and yields what each run's nodes have answered."""
    answers = iter(ask_nodes([question for _, questions in plans for question in questions]))
    for run, questions in plans:
        own = [(question, next(answers)) for question in questions]
        known = [
            (each.node, _for_whole_run(answer, run)) for each, answer in own if answer["was_seen"] or not each.is_guess
        ]
        query = Query(run.main.id, limit=5 * _EVENTS_PER_NODE)
        history = fleet.joined(query, [(node.name, answer) for node, answer in known]) if known else None
        nodes = tuple(dict.fromkeys(node for node, _ in known))
        is_searched = any(each.is_guess for each in questions)
        yield Inquiry(run, nodes, history, may_lack_nodes=is_searched and len(nodes) < run.main.node_count)


def _for_whole_run(answer: HistoryDocument, run: Run) -> HistoryDocument:
    """Withdraws a node's finding "nothing" if the daemon missed a part of the run.

    Without the Slurm hooks, the node knows only the time in which it saw a process of the job.
    """
    start, end = run.main.start, run.main.end or math.inf
    for gap in answer["unwatched"] if start and answer["finding"] == "nothing" else ():
        # The node has seen the job, so a gap can't span the whole run. Such a gap comes from a wrong clock.
        if any((start or 0) < parse_time(moment) < end for moment in (gap["since"], gap["until"]) if moment):
            return {**answer, "finding": "unknown", "unknown_reason": gap["reason"]}
    return answer
