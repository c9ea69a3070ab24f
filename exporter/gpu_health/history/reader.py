"""Answers a query from the history file."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_health.history import answer, coverage, incidents, rows, selecting
from gpu_health.history.entries import FINDINGS, FINDINGS_BY_WEIGHT, Finding, Gap, UnknownReason
from gpu_health.history.query import USUAL_LIMIT, Query
from gpu_health.history.selecting import IS_HARDWARE_FAULT, Where
from gpu_health.model.history import HistoryDocument, HistoryEvent
from gpu_health.model.reasons import HARDWARE_REASONS

_XID_LEADS_BY = 60.0  # An Xid at most this many seconds before a fault on the same GPU is the cause of that fault.
# The events that give each finding to a card or a node, strongest first. Earlier releases stored some hardware faults
# as "unclear", if it was not known which job they had hit.
_FINDINGS_OF_CARDS: tuple[tuple[Finding, str], ...] = (
    ("hardware", f"finding = {FINDINGS.index('hardware')}"),
    ("hardware", f"finding = {FINDINGS.index('unclear')} AND kind = 'fault' AND reason IN {HARDWARE_REASONS!r}"),
    ("unclear", f"finding = {FINDINGS.index('unclear')}"),
    ("own_code", f"finding = {FINDINGS.index('own_code')}"),
)


class Selection(NamedTuple):
    """The answer to a query, before its events are read."""

    document: HistoryDocument  # its list of events is still empty
    ids: Sequence[int]  # the ids of the events, oldest first


def read(db: sqlite3.Connection, query: Query, names: bool, now_gap: Gap | None, unix: float) -> HistoryDocument:
    """Returns the history document that answers a query.

    `now_gap` is the reason why nothing is being recorded now, if that is known. If `names` is false, the names of users
    and processes are removed.
    """
    document, ids = select(db, query, names, now_gap, unix)
    return {**document, "events": rows.events(db, ids, query, names)}


def stream(db: sqlite3.Connection, ids: Sequence[int], query: Query, names: bool) -> Iterator[HistoryEvent]:
    """Yields the events, and reads only a few of them at a time.

    The file is not locked between two reads, so a slow reader of the output never keeps the daemon from writing.
    """
    db.commit()
    for first in range(0, len(ids), USUAL_LIMIT):
        yield from rows.events(db, ids[first : first + USUAL_LIMIT], query, names)


def select(db: sqlite3.Connection, query: Query, names: bool, now_gap: Gap | None, unix: float) -> Selection:
    """Finds the answer to a query, and the events that belong to it. The answer does not depend on the limit."""
    covered = coverage.of_query(db, query, now_gap, unix)
    where = selecting.events(db, covered.query)
    finding, evidence_id = first_cause(db, where) if query.subject else _latest_cause(db, where)
    unknown_reason: UnknownReason | None = None
    if finding == "unknown" or (finding == "nothing" and covered.hole):
        finding, unknown_reason = "unknown", covered.hole or "unseen_gpu"
    evidence = rows.events(db, [evidence_id], query, names)[0] if evidence_id else None
    ids = newest_ids(db, where, query.limit + 1)
    sentences = [answer.in_words(query, finding, evidence, unknown_reason or "")]
    if not evidence:
        sentences += answer.warnings_for_empty_answer(query, where.unknown_gpus)
    if query.gpus and finding != "hardware" and (reason := _last_fault_of_the_node(db, query)):
        sentences.append(f"The node as a whole had the fault {reason}. Ask again without --gpus to see that fault.")
    document: HistoryDocument = {
        "finding": finding,
        "answer": " ".join(sentences),
        "unknown_reason": unknown_reason or "",
        "was_seen": covered.was_seen or bool(query.subject and ids),
        "evidence": evidence,
        "cut_short": len(ids) > query.limit,
        "events": [],
        "unwatched": covered.unwatched,
    }
    return Selection(document, ids[-query.limit :])


def newest_ids(db: sqlite3.Connection, where: Where, limit: int) -> list[int]:
    """Returns the ids of the newest events, oldest first.

    Each event of the Slurm hooks is moved back to its own time, because the hooks may report an event late. All other
    events stay in the order in which they were recorded, which is right even if the clock was set back.
    """
    is_from_hooks = f"kind = 'repair' AND reason IN {(*incidents.SUMMARIES,)!r}"
    newest = f"SELECT id, time, {is_from_hooks} FROM events WHERE {where.clause} ORDER BY id DESC LIMIT {limit}"
    ordered: list[tuple[float, int]] = []
    for event_id, time, may_be_late in db.execute(f"SELECT * FROM ({newest}) ORDER BY id", where.values):
        place = len(ordered)
        while may_be_late and place and ordered[place - 1][0] > time:
            place -= 1
        ordered.insert(place, (time, event_id))
    return [event_id for _, event_id in ordered]


def first_cause(db: sqlite3.Connection, where: Where) -> tuple[Finding, int | None]:
    """Returns the finding of a job or pod, and the id of the earliest event that has this finding.

    Something that was already there when the job came is the cause only if nothing as serious began under the job.
    """
    weights = " ".join(f"WHEN {FINDINGS.index(each)} THEN {weight}" for weight, each in enumerate(FINDINGS_BY_WEIGHT))
    order = f"CASE finding {weights} END DESC, kind = 'job', time, id"
    select = f"SELECT finding, id FROM events WHERE {where.clause} AND finding != 0 ORDER BY {order} LIMIT 1"
    row = db.execute(select, where.values).fetchone()
    return (FINDINGS[row["finding"]], row["id"]) if row else ("nothing", None)


def _latest_cause(db: sqlite3.Connection, where: Where) -> tuple[Finding, int | None]:
    """Returns the finding of a card or a node, and the id of the latest event that has this finding."""
    for finding, clause in _FINDINGS_OF_CARDS:
        latest = f"SELECT * FROM events WHERE {where.clause} AND {clause} {{}} ORDER BY id DESC LIMIT 1"
        if row := db.execute(latest.format(""), where.values).fetchone():
            its_xid = latest.format("AND kind = 'xid' AND pci_bus_id = :address AND last_time >= :earliest")
            values = {**where.values, "address": row["pci_bus_id"], "earliest": row["time"] - _XID_LEADS_BY}
            return finding, (db.execute(its_xid, values).fetchone() or row)["id"]
    return "nothing", None


def _last_fault_of_the_node(db: sqlite3.Connection, query: Query) -> str:
    """Returns the reason of the latest hardware fault of the whole node, or "" if there is none.

    Such a fault affects every card, but is not among the entries of any card.
    """
    clause, values, _ = selecting.events(db, query._replace(gpus=()))
    faults = f"{IS_HARDWARE_FAULT} AND kind = 'fault' AND pci_bus_id = ''"
    row = db.execute(f"SELECT reason FROM events WHERE {clause} AND {faults} ORDER BY id DESC LIMIT 1", values)
    return str(found["reason"]) if (found := row.fetchone()) else ""


def with_old_faults(db: sqlite3.Connection, query: Query, unix: float) -> HistoryDocument:
    """Returns the document for a bundle. Hardware faults have a limit of their own, so that no flood hides them."""
    document, ids = select(db, query, names=False, now_gap=None, unix=unix)
    if document["cut_short"]:
        clause, values, _ = selecting.events(db, query)
        faults = newest_ids(db, Where(f"{clause} AND {IS_HARDWARE_FAULT}", values), query.limit)
        ids = [*sorted(set(faults) - set(ids)), *ids]
    return {**document, "events": rows.events(db, ids, query, names=False)}


def of_the_node(db: sqlite3.Connection, limit: int) -> list[HistoryEvent]:
    """Returns the latest events that are about the node and not about one GPU, without user and process names."""
    ids = newest_ids(db, Where(f"pci_bus_id = '' AND {selecting.IS_ABOUT_A_CARD}", {}), limit)
    return rows.events(db, ids, Query(), names=False)
