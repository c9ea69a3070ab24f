"""Answers a query from the history file."""

from __future__ import annotations

import itertools
import json
import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from gpu_health.common.text import iso_time
from gpu_health.history import answer, incidents
from gpu_health.history.database import number
from gpu_health.history.entries import FINDINGS, FINDINGS_BY_WEIGHT, FIT, OWNER_KEYS, UNFIT, Gap, without_names
from gpu_health.history.pending import HEARTBEAT
from gpu_health.history.query import Query
from gpu_health.model import fitness, selection
from gpu_health.model.facts import Identity
from gpu_health.model.history import HistoryDocument, HistoryEvent, Unwatched
from gpu_health.model.reasons import HARDWARE_REASONS, REASONS
from gpu_health.model.snapshot import Event
from gpu_health.model.status import OwnerStatus
from gpu_health.model.verdicts import Step, condition

_EVENTS = "SELECT events.*, boot_id FROM events JOIN boots ON boots.id = boot"
_WITHHELD = "The message is withheld, because it names a user or a process."


class Where(NamedTuple):
    """An SQL WHERE clause, and the values of its parameters."""

    clause: str
    values: dict[str, object]


def read(db: sqlite3.Connection, query: Query, names: bool, now_gap: Gap | None, unix: float) -> HistoryDocument:
    """Returns the history document that answers a query.

    `now_gap` is the reason why nothing is being recorded now, if that is known. If `names` is false, the names of users
    and processes are removed.
    """
    where, values = _where(db, query)
    rows = db.execute(f"{_EVENTS} WHERE {where} ORDER BY events.id DESC LIMIT {query.limit + 1}", values).fetchall()
    strongest = max(rows, key=lambda row: (_weight(row), row["kind"] == "xid"), default=None)
    # The answer must not depend on the limit, so the older events are searched too.
    if (cut_short := len(rows) > query.limit) and strongest:
        strongest = _latest_stronger_event(db, where, values, _weight(strongest)) or strongest
    finding = FINDINGS[strongest["finding"] if strongest else 0]
    if (
        finding != "hardware"
        and not (query.job or query.pod)
        and (fault := _hardware_fault_with_unknown_job(db, where, values))
    ):
        finding, strongest = "hardware", fault
    unwatched = [gap for gap, until in _gaps(db, now_gap, unix) if until >= query.since]
    evidence = _events(db, [strongest], query, names)[0] if strongest else None
    sentences = [answer.in_words(query, finding, evidence, _was_watched(unwatched, query.since))]
    if finding == "nothing":
        unknown = [] if rows else [name for name in dict.fromkeys(query.gpus) if not _is_known(db, name)]
        sentences += answer.warnings_for_empty_answer(query, unknown)
    if query.gpus and finding != "hardware" and (reason := _last_fault_of_the_node(db, query)):
        sentences.append(f"The node as a whole had the fault {reason}. Ask again without --gpus to see that fault.")
    return {
        "finding": finding,
        "answer": " ".join(sentences),
        "evidence": evidence if finding != "nothing" else None,
        "cut_short": cut_short,
        "events": _events(db, _in_order(rows[: query.limit][::-1]), query, names),
        "unwatched": unwatched,
    }


def _in_order(rows: Sequence[sqlite3.Row]) -> list[sqlite3.Row]:
    """Moves each event of the Slurm hooks back to its own time, because the hooks may report an event late.

    All other rows stay in the order in which they were recorded, which is right even if the clock was set back.
    """
    ordered: list[sqlite3.Row] = []
    for row in rows:
        place = len(ordered)
        if row["kind"] == "repair" and row["reason"] in incidents.SUMMARIES:
            while place and ordered[place - 1]["time"] > row["time"]:
                place -= 1
        ordered.insert(place, row)
    return ordered


def _weight(row: sqlite3.Row) -> int:
    """Returns how strong the event's finding is: its position in FINDINGS_BY_WEIGHT."""
    return FINDINGS_BY_WEIGHT.index(FINDINGS[row["finding"]])


def _latest_stronger_event(
    db: sqlite3.Connection, where: str, values: dict[str, object], weight: int
) -> sqlite3.Row | None:
    """Looks for events whose finding is stronger than `weight`, and returns the strongest, or None.

    Among equally strong events, the latest is returned.
    """
    for finding in reversed(FINDINGS_BY_WEIGHT[weight + 1 :]):
        latest = f"{_EVENTS} WHERE {where} AND finding = {FINDINGS.index(finding)} ORDER BY events.id DESC LIMIT 1"
        row: sqlite3.Row | None = db.execute(latest, values).fetchone()
        if row:
            return row
    return None


def _hardware_fault_with_unknown_job(
    db: sqlite3.Connection, where: str, values: dict[str, object]
) -> sqlite3.Row | None:
    """Returns the latest hardware fault whose finding is "unclear" because the affected job is not known."""
    reasons = ", ".join(f"'{reason}'" for reason in HARDWARE_REASONS)
    faults = f"finding = {FINDINGS.index('unclear')} AND kind = 'fault' AND reason IN ({reasons})"
    found = db.execute(f"{_EVENTS} WHERE {where} AND {faults} ORDER BY events.id DESC LIMIT 1", values)
    return next(found, None)


def _last_fault_of_the_node(db: sqlite3.Connection, query: Query) -> str:
    """Returns the reason of the latest hardware fault of the whole node, or "" if there is none.

    Such a fault affects every card, but is not among the entries of any card.
    """
    where, values = _where(db, query._replace(gpus=()))
    faults = f"finding = {FINDINGS.index('hardware')} AND kind = 'fault' AND pci_bus_id = ''"
    row = db.execute(f"{_EVENTS} WHERE {where} AND {faults} ORDER BY events.id DESC LIMIT 1", values).fetchone()
    return str(row["reason"]) if row else ""


def of_the_node(db: sqlite3.Connection, limit: int) -> list[HistoryEvent]:
    """Returns the latest events that are about the node and not about one GPU, without user and process names."""
    rows = db.execute(f"{_EVENTS} WHERE pci_bus_id = '' ORDER BY events.id DESC LIMIT ?", [limit]).fetchall()
    return _events(db, rows[::-1], Query(), names=False)


def last_changes(db: sqlite3.Connection, limit: int, names: bool) -> list[Event]:
    """Returns the latest changes of state, oldest first, for the status page."""
    rows = db.execute("SELECT * FROM events WHERE kind IN ('state', 'fault') ORDER BY id DESC LIMIT ?", [limit])
    return [Event(float(row["time"]), _card(row), str(row["summary"]), _detail(row, names)) for row in rows][::-1]


def cards(db: sqlite3.Connection) -> list[Identity]:
    """Returns one identity for each card, slot and index in the history. The most recently seen comes last."""
    latest = "SELECT max(id) FROM events WHERE pci_bus_id != '' GROUP BY uuid, pci_bus_id, gpu"
    return [_card(row) for row in db.execute(f"SELECT * FROM events WHERE id IN ({latest}) ORDER BY id")]


def _card(row: sqlite3.Row) -> Identity:
    return Identity(row["pci_bus_id"], row["gpu"], row["uuid"], serial=row["serial"], minor=row["minor"])


def _where(db: sqlite3.Connection, query: Query) -> Where:
    values: dict[str, object] = {"since": query.since, "job": query.job, "pod": query.pod}
    clauses = ["last_time >= :since"]
    if query.job:
        clauses.append("events.id IN (SELECT event FROM owners WHERE slurm_job = :job)")
    if query.pod:
        pod = ":pod IN (pod_uid, pod_name, pod_namespace || '/' || pod_name)"
        clauses.append(f"events.id IN (SELECT event FROM owners WHERE {pod})")
    if query.gpus:
        choices = []
        for place, name in enumerate(dict.fromkeys(query.gpus)):
            column, pattern = _card_or_slot(db, name)
            choices.append(f"{column} LIKE :gpu{place}" if pattern else "0")
            values[f"gpu{place}"] = pattern
        clauses.append(f"({' OR '.join(choices)})")
    return Where(" AND ".join(clauses), values)


def _card_or_slot(db: sqlite3.Connection, name: str) -> tuple[str, str | None]:
    """Returns the column and the LIKE pattern that select the events for a GPU's name.

    An index or a device file selects the card that last had that index or file. A PCI address selects the slot.
    """
    if start := selection.address_start(name):
        return "pci_bus_id", f"{start}%"
    if name.lower().startswith("gpu-"):
        return "uuid", f"{name}%" if name.replace("-", "").isalnum() else None
    column, digits = ("gpu", name) if name.isdecimal() else ("minor", name.lower().removeprefix("/dev/nvidia"))
    latest = f"SELECT uuid, pci_bus_id FROM events WHERE {column} = ? ORDER BY id DESC LIMIT 1"
    uuid, address = db.execute(latest, [digits]).fetchone() or ("", None)
    return ("uuid", uuid) if uuid else ("pci_bus_id", address)


def _is_known(db: sqlite3.Connection, name: str) -> bool:
    column, pattern = _card_or_slot(db, name)
    return bool(pattern and db.execute(f"SELECT 1 FROM events WHERE {column} LIKE ? LIMIT 1", [pattern]).fetchone())


def _was_watched(unwatched: Sequence[Unwatched], since: float) -> bool:
    """Says whether the daemon was watching at any moment after `since`."""
    return not any(gap["until"] is None and (gap["since"] or "") < iso_time(since) for gap in unwatched)


def _detail(row: sqlite3.Row, names: bool) -> str:
    return _WITHHELD if row["has_names"] and not names else str(row["detail"])


def _events(db: sqlite3.Connection, rows: Sequence[sqlite3.Row], query: Query, names: bool) -> list[HistoryEvent]:
    owners: dict[int, list[dict[str, str]]] = {row["id"]: [] for row in rows}
    ids = ",".join(map(str, owners))
    for event, *values in db.execute(
        f"SELECT event, {', '.join(OWNER_KEYS)} FROM owners WHERE event IN ({ids}) ORDER BY event, place"
    ):
        owners[event].append({key: str(value) for key, value in zip(OWNER_KEYS, values, strict=True) if value})
    return [_event(row, owners[row["id"]], query, names) for row in rows]


def _event(row: sqlite3.Row, owners: list[dict[str, str]], query: Query, names: bool) -> HistoryEvent:
    owner = next((owner for owner in owners if _is_asked_for(owner, query)), owners[0] if owners else {})
    as_stored = ("kind", "count", "gpu", "uuid", "serial", "pci_bus_id", "xid", "reason", "pid", "summary")
    event = {
        "time": iso_time(row["time"]),
        "last_time": iso_time(row["last_time"]),
        **{name: row[name] for name in as_stored},
        "severity": "" if row["severity"] in (UNFIT, FIT) else row["severity"],
        "makes_unfit": _makes_unfit(row),
        "detail": _detail(row, names),
        "line": row["line"] if names else without_names(row["line"]),
        **{key: owner.get(key, "") for key in OWNER_KEYS},
        "owners": cast(Sequence[OwnerStatus], owners),
        "counters": json.loads(row["counters"]) if row["counters"] else {},
        "boot_id": row["boot_id"],
    }
    if bytes in map(type, event.values()):
        raise ValueError("a row holds bytes in place of text")
    return cast(HistoryEvent, event)


def _makes_unfit(row: sqlite3.Row) -> bool:
    """Says whether the event's condition made its GPU or the node unfit."""
    if row["kind"] not in ("state", "fault") or row["reason"] not in REASONS:
        return False
    if row["severity"]:
        return bool(row["severity"] == UNFIT)
    # Earlier releases did not store this, so the reason's usual effect and action decide.
    return fitness.makes_unfit(condition(row["reason"], "", Step("")))


def _is_asked_for(owner: dict[str, str], query: Query) -> bool:
    pod_names = (owner.get("pod_uid"), owner.get("pod_name"), f"{owner.get('pod_namespace')}/{owner.get('pod_name')}")
    return query.job == owner.get("slurm_job") or query.pod in pod_names


def _gaps(db: sqlite3.Connection, now_gap: Gap | None, unix: float) -> Iterator[tuple[Unwatched, float]]:
    """Yields each period in which the daemon was not watching, together with the Unix time of its end.

    A `since` of None means "from the beginning", and an `until` of None means "until now".
    """

    def gap(since: float | None, until: float | None, reason: Gap) -> tuple[Unwatched, float]:
        times = [None if moment is None else iso_time(moment) for moment in (since, until)]
        return {"since": times[0], "until": times[1], "reason": reason}, float("inf") if until is None else until

    watches = db.execute("SELECT * FROM watches ORDER BY id").fetchall()
    if not watches:
        yield gap(None, None, now_gap if now_gap == "unwritten" else "not_started")
        return
    dropped_until = number(db, "dropped_until")
    yield gap(None, max(dropped_until, watches[0]["began"]), "dropped" if dropped_until else "not_started")
    for before, after in itertools.pairwise(watches):
        reason: Gap = "reboot" if before["boot"] != after["boot"] else before["ended_by"] or "stopped"
        if after["began"] >= dropped_until:
            yield gap(before["until"], after["began"], reason)
    last = watches[-1]
    if last["ended_by"] or now_gap or unix - last["until"] > 2 * HEARTBEAT:
        yield gap(last["until"], None, now_gap or last["ended_by"] or "unwritten")
