"""Works out when the daemon was not watching, and whether that leaves a hole in the answer to a query."""

from __future__ import annotations

import itertools
import math
import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_health.common.text import iso_time
from gpu_health.history import selecting
from gpu_health.history.database import number
from gpu_health.history.entries import Gap, UnknownReason
from gpu_health.history.pending import HEARTBEAT
from gpu_health.history.query import Query
from gpu_health.model.history import Unwatched


class Period(NamedTuple):
    """A period in which the daemon was not watching. A start or end that is not known is infinite."""

    since: float
    until: float
    reason: Gap

    def overlaps(self, began: float, ended: float) -> bool:
        # The end is before the start if the clock was set back meanwhile.
        return min(self.since, self.until) <= ended and began <= max(self.since, self.until)

    def as_unwatched(self) -> Unwatched:
        since, until = (iso_time(moment) if math.isfinite(moment) else None for moment in (self.since, self.until))
        return {"since": since, "until": until, "reason": self.reason}


class Coverage(NamedTuple):
    """How much the history knows about the time of a query."""

    unwatched: list[Unwatched]
    hole: UnknownReason | None  # why an answer without events is not good news
    was_seen: bool = False  # whether the query's job or pod has a stay here


def of_query(db: sqlite3.Connection, query: Query, now_gap: Gap | None, unix: float) -> Coverage:
    """Returns the coverage of a query. `now_gap` is the reason why nothing is being recorded now, if that is known."""
    until = query.until or math.inf
    gaps = [gap for gap in _gaps(db, now_gap, unix) if gap.overlaps(query.since, until)]
    unwatched = [gap.as_unwatched() for gap in gaps]
    # Entries that wait for the disk may be about anything that is asked.
    is_unwritten = any(gap.reason == "unwritten" and gap.until == math.inf for gap in gaps)
    if not query.subject:
        whole_time = (gap.reason for gap in gaps if gap.since <= query.since and gap.until >= until)
        return Coverage(unwatched, "unwritten" if is_unwritten else next(whole_time, None))
    clause, values, _ = selecting.stays(query)
    stays = db.execute(f"SELECT began, until FROM stays WHERE {clause}", values).fetchall()
    if not stays:
        return Coverage(unwatched, "unwritten" if is_unwritten else _why_never_seen(gaps, query))
    began = min(stay["began"] for stay in stays)
    ended = max(math.inf if stay["until"] is None else stay["until"] for stay in stays)
    return Coverage(unwatched, next((gap.reason for gap in gaps if gap.overlaps(began, ended)), None), was_seen=True)


def _why_never_seen(gaps: Sequence[Period], query: Query) -> UnknownReason:
    """Returns why the history does not know a job. A gap counts only if it is in the job's time."""
    has_the_jobs_time = query.since and query.until
    return next((gap.reason for gap in gaps if has_the_jobs_time or gap.reason == "damaged"), "never_seen")


def _gaps(db: sqlite3.Connection, now_gap: Gap | None, unix: float) -> Iterator[Period]:
    """Yields each period in which the daemon was not watching, oldest first."""
    watches = db.execute("SELECT * FROM watches ORDER BY id").fetchall()
    before_the_first: Gap = "damaged" if number(db, "follows_damage") else "not_started"
    if not watches:
        yield Period(-math.inf, math.inf, now_gap if now_gap == "unwritten" else before_the_first)
        return
    dropped_until = number(db, "dropped_until")
    yield Period(-math.inf, max(dropped_until, watches[0]["began"]), "dropped" if dropped_until else before_the_first)
    for before, after in itertools.pairwise(watches):
        reason: Gap = "reboot" if before["boot"] != after["boot"] else before["ended_by"] or "stopped"
        if after["began"] >= dropped_until:
            yield Period(before["until"], after["began"], reason)
    last = watches[-1]
    if last["ended_by"] or now_gap or unix - last["until"] > 2 * HEARTBEAT:
        yield Period(last["until"], math.inf, now_gap or last["ended_by"] or "unwritten")
