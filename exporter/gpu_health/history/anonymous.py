"""Answers a query without showing any job id, pod or pid, for the setting `owners.hide`.

The answer for a job is the same whatever the job's id, or a client could find out which jobs ran here by trying ids.
"""

from __future__ import annotations

import sqlite3

from gpu_health.history import answer, coverage, reader, rows, selecting
from gpu_health.history.entries import FINDINGS, Gap
from gpu_health.history.query import Query
from gpu_health.model.history import HistoryDocument, HistoryEvent
from gpu_health.model.reasons import REASONS

WITHHELD = "The message is withheld, because it may name a job or a process."
_NAME_PROCESSES = [name for name, reason in REASONS.items() if reason.names_processes]
_HARDWARE, _UNCLEAR, _OWN_CODE = map(FINDINGS.index, ("hardware", "unclear", "own_code"))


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
    unwatched = coverage.of_query(db, query, now_gap, unix).unwatched
    document: HistoryDocument = {
        "finding": "unknown",
        "answer": f"Can't tell: {answer.why_unknown('hidden')}. Use doctor --job, or give the job's start as --since.",
        "unknown_reason": "hidden",
        "was_seen": False,
        "evidence": None,
        "cut_short": False,
        "events": [],
        "unwatched": unwatched,
    }
    if not query.since:
        return document
    clause, values, _ = selecting.events(db, query, of_every_job=True)
    order = f"finding = {_HARDWARE} DESC, finding = {_UNCLEAR} DESC, finding = {_OWN_CODE} DESC, kind = 'job', time"
    first = db.execute(f"SELECT id FROM events WHERE {clause} AND finding != 0 ORDER BY {order} LIMIT 1", values)
    if found := [_without_owners(event) for event in rows.events(db, [row["id"] for row in first], query, False)]:
        # Such an entry tells of another job's start, so it is shown as the plain condition.
        event: HistoryEvent = {**found[0], "kind": "state"} if found[0]["kind"] in ("job", "prolog") else found[0]
        words = f"In that time there was {answer.describe(event)}, but {answer.why_unknown('hidden')}."
        return {**document, "finding": "unclear", "answer": words, "evidence": event, "events": [event]}
    # A fault from before that time may still have stood, so even a quiet time clears no job.
    return {**document, "answer": f"Can't tell: no fault began in that time, but {answer.why_unknown('hidden')}."}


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
