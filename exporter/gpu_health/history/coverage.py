"""Works out when the daemon was not watching, and whether that leaves a hole in the answer to a query."""

from __future__ import annotations

import itertools
import math
import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

from gpu_health.common.text import iso_time
from gpu_health.history import selecting
from gpu_health.history.database import number
from gpu_health.history.entries import Gap, UnknownReason
from gpu_health.history.pending import HEARTBEAT
from gpu_health.history.query import Query
from gpu_health.model.history import Unwatched

_NOTICED_WITHIN = 100.0  # A fault that hit a job may be recorded so many seconds after the job has left.


class Period(NamedTuple):
    """A period in which the daemon was not watching. A start or end that is not known is infinite."""

    since: float
    until: float
    reason: Gap

    def as_unwatched(self) -> Unwatched:
        since, until = (iso_time(moment) if math.isfinite(moment) else None for moment in (self.since, self.until))
        return {"since": since, "until": until, "reason": self.reason}


class Coverage(NamedTuple):
    """How much the history knows about the time of a query."""

    # The query, with a time that includes the whole stay of its job or pod. The asker's clock may differ from this one.
    query: Query
    unwatched: list[Unwatched]
    hole: UnknownReason | None  # why an answer without events is not good news
    was_seen: bool = False  # whether the query's job or pod has a stay here


def of_query(db: sqlite3.Connection, query: Query, now_gap: Gap | None, unix: float) -> Coverage:
    """Returns the coverage of a query. `now_gap` is the reason why nothing is being recorded now, if that is known."""
    watches, until = db.execute("SELECT * FROM watches ORDER BY id").fetchall(), query.until or math.inf
    all_gaps, dropped_until = _gaps(db, watches, now_gap, unix), number(db, "dropped_until")
    gaps = [gap for gap in all_gaps if gap.since <= until and max(query.since, dropped_until) <= gap.until]
    unwatched = [gap.as_unwatched() for gap in gaps]
    # Entries that wait for the disk may be about anything that is asked.
    is_unwritten = any(gap.reason == "unwritten" and gap.until == math.inf for gap in gaps)
    if not query.subject:
        whole_time = (gap.reason for gap in gaps if gap.since <= query.since and gap.until >= until)
        return Coverage(query, unwatched, "unwritten" if is_unwritten else next(whole_time, None))
    ends = ((stay, _end_of(stay, watches)) for stay in selecting.stays(db, query))
    stays = [(stay, end) for stay, end in ends if stay["began"] <= until and end >= query.since]
    if not stays:
        return Coverage(query, unwatched, "unwritten" if is_unwritten else _why_never_seen(gaps, query))
    last = max(until, *(end + _NOTICED_WITHIN for _, end in stays))
    whole = query._replace(
        since=min(query.since, *(stay["began"] for stay, _ in stays)), until=0 if last == math.inf else last
    )
    hole = _hole_in([stay for stay, _ in stays], watches, all_gaps, number(db, "dropped_age"))
    return Coverage(whole, unwatched, hole, was_seen=True)


def _end_of(stay: sqlite3.Row, watches: Sequence[sqlite3.Row]) -> float:
    """Returns the Unix time at which a stay ended. A stay whose end was not seen ended with its boot."""
    if stay["until"] is not None:
        return max(float(stay["until"]), float(stay["began"]))
    if not watches or watches[-1]["boot"] == stay["boot"]:
        return math.inf
    return max([float(stay["began"]), *(each["until"] + HEARTBEAT for each in watches if each["boot"] == stay["boot"])])


def _hole_in(
    stays: Sequence[sqlite3.Row], watches: Sequence[sqlite3.Row], gaps: Sequence[Period], dropped_age: float
) -> Gap | None:
    """Returns why some of the time from the first stay to the last was not watched, or None if all of it was.

    This uses each boot's monotonic clock, so a wrong wall clock neither hides a gap nor makes one.
    """
    first, last = stays[0], stays[-1]
    if dropped_age and first["first_age"] <= dropped_age:
        return "dropped"
    in_the_boot = [place for place, watch in enumerate(watches) if watch["boot"] == first["boot"]]
    timed = (place for place in in_the_boot if watches[place]["began_at"] is not None)
    earlier = [place for place in timed if watches[place]["began_at"] <= first["began_at"]]
    if not earlier:
        return gaps[in_the_boot[0]].reason if in_the_boot else "no_source" if watches else gaps[0].reason
    if (place := earlier[-1]) + 1 == len(gaps):  # The daemon has been watching ever since.
        return None
    ended = max(math.inf if stay["until_at"] is None else stay["until_at"] for stay in stays)
    return None if last["boot"] == first["boot"] and ended <= watches[place]["until_at"] else gaps[place + 1].reason


def _why_never_seen(gaps: Sequence[Period], query: Query) -> UnknownReason:
    """Returns why the history does not know a job. A gap counts only if it is in the job's time."""
    has_the_jobs_time = query.since and query.until
    return next((gap.reason for gap in gaps if has_the_jobs_time or gap.reason == "damaged"), "never_seen")


def _gaps(db: sqlite3.Connection, watches: Sequence[sqlite3.Row], now_gap: Gap | None, unix: float) -> list[Period]:
    """Returns the period before each watch, and then the period after the last watch if there is one."""
    before_the_first: Gap = "damaged" if number(db, "follows_damage") else "not_started"
    if not watches:
        return [Period(-math.inf, math.inf, now_gap if now_gap == "unwritten" else before_the_first)]
    dropped_until = number(db, "dropped_until")
    gaps = [
        Period(-math.inf, max(dropped_until, watches[0]["began"]), "dropped" if dropped_until else before_the_first)
    ]
    for before, after in itertools.pairwise(watches):
        reason: Gap = "reboot" if before["boot"] != after["boot"] else before["ended_by"] or "stopped"
        gaps.append(Period(before["until"], after["began"], reason))
    last = watches[-1]
    if last["ended_by"] or now_gap or unix - last["until"] > 2 * HEARTBEAT:
        gaps.append(Period(last["until"], math.inf, now_gap or last["ended_by"] or "unwritten"))
    return gaps
