"""Writes entries to the history file, and keeps the file within its limits of age and size."""

from __future__ import annotations

import json
import sqlite3
from typing import NamedTuple

from gpu_health.history.database import number, pragma
from gpu_health.history.entries import FINDINGS, FIT, OWNER_KEYS, UNFIT, Batch, Entry, JobStay
from gpu_health.history.selecting import IS_HARDWARE_FAULT

_PRUNE_EVERY = 3600.0
_HIGH_WATER = 0.95  # the share of the size limit that the file may use; the rest is for SQLite's journal
_SHARE_DROPPED = 0.05  # the share of the events that is deleted at a time to make room
_MAX_BOOTS_WITH_PROGRESS, _MAX_WATCHES = 4, 2000
SIZE_PER_STAY = 1024  # One stay is kept for so many bytes of the size limit. Stays then take about a seventh of it.


class HistoryLimits(NamedTuple):
    """The greatest age of an entry in seconds, and the greatest size of the file in bytes."""

    seconds: float
    size: int


def write(db: sqlite3.Connection, batch: Batch, elapsed: float, limits: HistoryLimits) -> None:
    """Writes a batch, and deletes what exceeds the limits. `elapsed` is the seconds since the daemon's last write."""
    clock = number(db, "age_clock") + elapsed
    _set(db, "age_clock", clock)
    boot = _boot(db, batch.boot_id)
    for key, entry in batch.entries:
        _store(db, key, entry, _boot(db, entry.boot_id) if entry.boot_id else boot, clock)
    for card in batch.named:
        db.execute(
            "UPDATE events SET uuid = ?, serial = ?, gpu = ?, minor = ?, is_guess = 0"
            " WHERE is_guess AND boot = ? AND pci_bus_id = ?",
            (card.uuid, card.serial, card.index, card.minor, boot, card.address),
        )
    for watch in batch.watches:
        values = {**watch._asdict(), "boot": boot, "age_clock": clock}
        _update_or_insert(db, "watches", values, ("until", "until_at", "ended_by", "age_clock"))
    for stay in batch.stays:
        if newest := _store_stay(db, stay, boot, clock):
            db.execute("DELETE FROM stays WHERE id <= ? AND until IS NOT NULL", [newest - limits.size // SIZE_PER_STAY])
    if batch.follows_damage:
        _set(db, "follows_damage", 1)
    for boot_id, progress in batch.progress.items():
        db.execute("UPDATE boots SET progress = ? WHERE id = ?", (progress, _boot(db, boot_id)))
    if batch.cards:
        _set(db, "cards", batch.cards)
    if clock - number(db, "pruned_at") >= min(_PRUNE_EVERY, limits.seconds / 10):
        _set(db, "pruned_at", clock)
        _drop_old(db, clock - limits.seconds, boot)
    while _bytes_used(db) > _HIGH_WATER * limits.size and _make_room(db):
        pass


def _set(db: sqlite3.Connection, name: str, value: float | str) -> None:
    db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (name, value))


def _boot(db: sqlite3.Connection, boot_id: str) -> int:
    """Returns the row id of a boot, and adds the row if it is missing."""
    db.execute("INSERT OR IGNORE INTO boots (boot_id) VALUES (?)", [boot_id])
    return int(db.execute("SELECT id FROM boots WHERE boot_id = ?", [boot_id]).fetchone()[0])


def _update_or_insert(
    db: sqlite3.Connection, table: str, values: dict[str, object], changing: tuple[str, ...]
) -> int | None:
    """Updates the row that has the same key, or else inserts a row. Returns the row's id only if it is new."""
    changes = ", ".join(f"{name} = :{name}" for name in changing)
    if db.execute(f"UPDATE {table} SET {changes} WHERE key = :key", values).rowcount:
        return None
    return db.execute(f"INSERT INTO {table} ({', '.join(values)}) VALUES (:{', :'.join(values)})", values).lastrowid


def _store(db: sqlite3.Connection, key: str, entry: Entry, boot: int, clock: float) -> None:
    if not entry.count:
        db.execute("DELETE FROM events WHERE key = ?", [key])
        return
    same_names = "kind count is_guess reason xid pid summary has_names detail line".split()  # noqa: SIM905
    gpu = entry.gpu
    values = {name: getattr(entry, name) for name in same_names} | {
        "key": key,
        "boot": boot,
        "age_clock": clock,
        "finding": FINDINGS.index(entry.finding),
        "severity": entry.severity if entry.makes_unfit is None else UNFIT if entry.makes_unfit else FIT,
        "time": entry.unix,
        "last_time": entry.last_unix or entry.unix,
        "pci_bus_id": gpu.address,
        "uuid": gpu.uuid,
        "serial": gpu.serial,
        "gpu": gpu.index,
        "minor": gpu.minor,
        "counters": json.dumps(entry.counters) if entry.counters else "",
    }
    if event := _update_or_insert(db, "events", values, ("count", "last_time", "age_clock", "pid", "line")):
        db.executemany(
            "INSERT INTO owners VALUES (?, ?, ?, ?, ?, ?)",
            [
                (event, place, *(getattr(owner, name) for name in OWNER_KEYS))
                for place, owner in enumerate(entry.owners)
            ],
        )


def _store_stay(db: sqlite3.Connection, stay: JobStay, boot: int, clock: float) -> int | None:
    """Stores a stay, and returns its row's id if the row is new."""
    until_at = None if stay.until is None else stay.until - stay.unix_offset
    times = {"began": stay.began, "until": stay.until, "began_at": stay.began - stay.unix_offset, "until_at": until_at}
    values = {name: getattr(stay.owner, name) for name in OWNER_KEYS} | times
    values |= {"key": stay.key, "sluid": stay.sluid, "boot": boot, "age_clock": clock, "first_age": clock}
    return _update_or_insert(db, "stays", values, (*times, "age_clock"))


def _bytes_used(db: sqlite3.Connection) -> int:
    return (pragma(db, "page_count") - pragma(db, "freelist_count")) * pragma(db, "page_size")


def _drop(db: sqlite3.Connection, where: str, *values: float) -> int:
    """Deletes events, and returns how many. The time of the latest is stored, so that a query can report the gap."""
    newest = f"SELECT last_time, age_clock FROM events WHERE {where} ORDER BY age_clock DESC, id DESC LIMIT 1"
    latest = db.execute(newest, values).fetchone()
    if latest and latest["age_clock"] >= number(db, "dropped_age"):  # A spared fault goes after newer events have.
        _set(db, "dropped_until", latest["last_time"])
        _set(db, "dropped_age", latest["age_clock"])
    return db.execute(f"DELETE FROM events WHERE {where}", values).rowcount


def _drop_old(db: sqlite3.Connection, before: float, this_boot: int) -> None:
    _drop(db, "age_clock < ?", before)
    db.execute("DELETE FROM stays WHERE age_clock < ?", [before])
    db.execute(
        "DELETE FROM watches WHERE age_clock < ? OR id <= (SELECT max(id) FROM watches) - ?", (before, _MAX_WATCHES)
    )
    # Entries of earlier boots may be recorded late, so this boot's row is not always the newest.
    old_boots = f"id <= (SELECT max(id) FROM boots) - {_MAX_BOOTS_WITH_PROGRESS} AND id != {this_boot}"
    db.execute(f"UPDATE boots SET progress = '{{}}' WHERE {old_boots}")
    used = " UNION ".join(f"SELECT boot FROM {table}" for table in ("events", "watches", "stays"))
    db.execute(f"DELETE FROM boots WHERE {old_boots} AND id NOT IN ({used})")


def _make_room(db: sqlite3.Connection) -> bool:
    """Deletes some of the oldest events, and returns whether there were any.

    Any user can fill the history with Xids, and that must not push out the hardware faults. So those faults are spared
    as long as they are less than half of all events.
    """
    total, faults = db.execute(f"SELECT count(*), total({IS_HARDWARE_FAULT}) FROM events").fetchone()
    spared = IS_HARDWARE_FAULT if faults < total / 2 else "0"
    oldest = f"id IN (SELECT id FROM events WHERE NOT ({spared}) ORDER BY id LIMIT ?)"
    return _drop(db, oldest, int(total * _SHARE_DROPPED) + 1) > 0
