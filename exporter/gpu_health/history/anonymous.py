"""Answers a query without showing any job id, pod or pid, for the setting `owners.hide`.

The answer for a job is the same whatever the job's id, or a client could find out which jobs ran here by trying ids.
"""

from __future__ import annotations

import sqlite3

from gpu_health.history import answer, coverage, reader, rows, selecting
from gpu_health.history.entries import KINDS_FOR_JOBS, Gap
from gpu_health.history.query import Query
from gpu_health.model.history import HistoryDocument, HistoryEvent
from gpu_health.model.reasons import REASONS

WITHHELD = "The message is withheld, because it may name a job or a process."
_NAME_PROCESSES = [name for name, reason in REASONS.items() if reason.names_processes]
_HIDDEN = answer.why_unknown("hidden")


def may_name_a_process(summary: str) -> bool:
    """Says whether the messages of a change of state may name a process. The summary lists the change's reasons."""
    return any(reason in summary for reason in _NAME_PROCESSES)


def read(db: sqlite3.Connection, query: Query, now_gap: Gap | None, unix: float) -> HistoryDocument:
    """Returns the history document for a query, without owners."""
    if query.subject:
        return _for_some_job(db, query._replace(job="", sluid="", pod=""), now_gap, unix)
    document = reader.read(db, query, False, now_gap, unix)
    evidence = document["evidence"] and _without_owners(document["evidence"])
    return {**document, "evidence": evidence, "events": list(map(_without_owners, document["events"]))}


def _for_some_job(db: sqlite3.Connection, query: Query, now_gap: Gap | None, unix: float) -> HistoryDocument:
    """Answers for a job from what happened on the whole node in the job's time, if the query gives that time."""
    document = answer.unknown("hidden", f"Can't tell: {_HIDDEN}. Use doctor --job, or give the job's start as --since.")
    document["unwatched"] = coverage.of_query(db, query, now_gap, unix).unwatched
    if not query.since:
        return document
    if first_id := reader.first_cause(db, selecting.events(db, query, of_every_job=True))[1]:
        event = _without_owners(rows.events(db, [first_id], query, names=False)[0])
        # Such an entry tells of another job's start, so it is shown as the plain condition.
        if event["kind"] in KINDS_FOR_JOBS:
            event["kind"] = "state"
        words = f"In that time there was {answer.describe(event)}, but {_HIDDEN}."
        return {**document, "finding": "unclear", "answer": words, "evidence": event, "events": [event]}
    # A fault from before that time may still have stood, so even a quiet time clears no job.
    return {**document, "answer": f"Can't tell: no fault began in that time, but {_HIDDEN}."}


def _without_owners(event: HistoryEvent) -> HistoryEvent:
    is_safe = event["kind"] in ("xid", "probe") or (
        event["kind"] in ("state", "fault") and not may_name_a_process(event["summary"])
    )
    return {
        **event,
        "detail": event["detail"] if is_safe or not event["detail"] else WITHHELD,
        "line": "",
        "pid": None,
        "owners": [],
        "slurm_job": "",
        "pod_uid": "",
        "pod_namespace": "",
        "pod_name": "",
    }
