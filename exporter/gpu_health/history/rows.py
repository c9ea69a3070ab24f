"""Turns the rows of the history file into the events of the history document, and of the status page."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Sequence
from typing import cast

from gpu_health.common.text import iso_time
from gpu_health.history.entries import FINDINGS, FIT, OWNER_KEYS, UNFIT, without_names
from gpu_health.history.query import Query
from gpu_health.history.selecting import IS_HARDWARE_FAULT, card_of
from gpu_health.model import fitness
from gpu_health.model.facts import Owner
from gpu_health.model.history import HistoryEvent
from gpu_health.model.reasons import REASONS
from gpu_health.model.snapshot import Event
from gpu_health.model.status import OwnerStatus
from gpu_health.model.verdicts import Step, condition

_WITHHELD = "The message is withheld, because it names a user or a process."
_AS_STORED = ("kind", "count", "gpu", "uuid", "serial", "pci_bus_id", "xid", "reason", "pid", "summary")


def events(db: sqlite3.Connection, ids: Sequence[int], query: Query, names: bool) -> list[HistoryEvent]:
    """Returns the events that have these ids, in the same order. If `names` is false, names are removed."""
    listed_ids = ",".join(map(str, ids))
    select = f"SELECT events.*, boot_id FROM events JOIN boots ON boots.id = boot WHERE events.id IN ({listed_ids})"
    rows = {row["id"]: row for row in db.execute(select)}
    owners: dict[int, list[dict[str, str]]] = {each: [] for each in ids}
    for event, *values in db.execute(
        f"SELECT event, {', '.join(OWNER_KEYS)} FROM owners WHERE event IN ({listed_ids}) ORDER BY event, place"
    ):
        owners[event].append({key: str(value) for key, value in zip(OWNER_KEYS, values, strict=True) if value})
    return [_event(rows[each], owners[each], query, names) for each in ids if each in rows]


def last_changes(db: sqlite3.Connection, limit: int, names: bool) -> list[Event]:
    """Returns the latest changes of state, oldest first, for the status page."""
    rows = db.execute("SELECT * FROM events WHERE kind IN ('state', 'fault') ORDER BY id DESC LIMIT ?", [limit])
    return [Event(float(row["time"]), card_of(row), str(row["summary"]), _detail(row, names)) for row in rows][::-1]


def xids_of_other_boots(db: sqlite3.Connection, boot_id: str, limit: int) -> list[Event]:
    """Returns the last time that each GPU had each Xid before this boot, oldest first, for the status page."""
    earlier = """SELECT pci_bus_id, xid, id FROM events WHERE kind = 'xid' AND xid IS NOT NULL
        AND boot NOT IN (SELECT id FROM boots WHERE boot_id = ?) ORDER BY id"""
    # GROUP BY would sort all rows in memory, and the daemon's memory is limited.
    latest = {(address, xid): event_id for address, xid, event_id in db.execute(earlier, [boot_id])}
    select = f"""SELECT * FROM events LEFT JOIN owners ON event = id AND place = 0
        WHERE id IN ({",".join(map(str, latest.values()))}) ORDER BY ({IS_HARDWARE_FAULT}) DESC, id DESC LIMIT ?"""
    return [
        Event(
            float(row["last_time"]),
            card_of(row),
            str(row["summary"]),
            str(row["detail"]),
            int(row["xid"]),
            Owner(*(str(row[key] or "") for key in OWNER_KEYS)),
        )
        for row in sorted(db.execute(select, [limit]), key=lambda row: row["id"])
    ]


def _detail(row: sqlite3.Row, names: bool) -> str:
    return _WITHHELD if row["has_names"] and not names else str(row["detail"])


def _event(row: sqlite3.Row, owners: list[dict[str, str]], query: Query, names: bool) -> HistoryEvent:
    owner = next((owner for owner in owners if _is_asked_for(owner, query)), owners[0] if owners else {})
    event = {
        "time": iso_time(row["time"]),
        "timestamp": round(row["time"], 3),
        "last_time": iso_time(row["last_time"]),
        **{name: row[name] for name in _AS_STORED},
        "finding": FINDINGS[row["finding"]],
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
    return owner.get("slurm_job") in (query.job, query.sluid) or query.pod in pod_names
