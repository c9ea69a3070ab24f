"""Turns a query into the SQL that selects its events and its stays."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_health.history.entries import FINDINGS, KINDS_FOR_JOBS
from gpu_health.history.query import Query
from gpu_health.model import selection
from gpu_health.model.facts import Identity

IS_ABOUT_A_CARD = f"kind NOT IN {KINDS_FOR_JOBS!r}"
IS_HARDWARE_FAULT = f"finding = {FINDINGS.index('hardware')} AND {IS_ABOUT_A_CARD}"
# Since Slurm 26.05, a job has two names. The stays show which names belong together.
_IS_THE_JOB = """slurm_job != '' AND slurm_job IN (
    SELECT :job UNION SELECT :sluid
    UNION SELECT CASE slurm_job WHEN :job THEN sluid ELSE slurm_job END FROM stays WHERE :job IN (slurm_job, sluid))"""
_IS_THE_POD = ":pod IN (pod_uid, pod_name, pod_namespace || '/' || pod_name)"


class Where(NamedTuple):
    """An SQL WHERE clause, and the values of its parameters."""

    clause: str
    values: dict[str, object]
    unknown_gpus: tuple[str, ...] = ()  # the names in the query that match no card in the history


def _owner_clauses(query: Query) -> list[str]:
    return [clause for clause, name in ((_IS_THE_JOB, query.job), (_IS_THE_POD, query.pod)) if name]


def _values(query: Query) -> dict[str, object]:
    return {name: getattr(query, name) for name in ("job", "sluid", "pod", "since", "until")}


def stays(db: sqlite3.Connection, query: Query) -> list[sqlite3.Row]:
    """Returns every stay of the query's job or pod, at whatever time, oldest first."""
    clause = " AND ".join(_owner_clauses(query))
    return db.execute(f"SELECT * FROM stays WHERE {clause} ORDER BY id", _values(query)).fetchall()


def events(db: sqlite3.Connection, query: Query, of_every_job: bool = False) -> Where:
    """Selects the query's events. With `of_every_job`, the entries that are meant for any one job are included."""
    clauses, values = ["last_time >= :since", *["time <= :until"] * bool(query.until)], _values(query)
    clauses += [f"events.id IN (SELECT event FROM owners WHERE {owner})" for owner in _owner_clauses(query)]
    if not (query.subject or of_every_job):
        clauses.append(IS_ABOUT_A_CARD)
    if not query.gpus:
        return Where(" AND ".join(clauses), values)
    chosen, choices = _chosen_cards(db, query.gpus), []
    for column in ("uuid", "pci_bus_id"):
        wanted = {value for pairs in chosen.values() for each, value in pairs if each == column}
        parameters = {f"{column}{place}": value for place, value in enumerate(wanted)}
        choices.append(f"{column} IN ({', '.join(f':{name}' for name in parameters)})")
        values |= parameters
    unknown = tuple(name for name, pairs in chosen.items() if not pairs)
    return Where(" AND ".join([*clauses, f"({' OR '.join(choices)})"]), values, unknown)


def cards(db: sqlite3.Connection) -> Iterator[Identity]:
    """Yields one identity for each card, slot, index and device file in the history. The latest comes first."""
    columns = "pci_bus_id, gpu, minor, uuid, serial"
    return map(card_of, db.execute(f"SELECT DISTINCT {columns} FROM events WHERE pci_bus_id != '' ORDER BY id DESC"))


def card_of(row: sqlite3.Row) -> Identity:
    return Identity(row["pci_bus_id"], row["gpu"], row["uuid"], serial=row["serial"], minor=row["minor"])


def _chosen_cards(db: sqlite3.Connection, names: Sequence[str]) -> dict[str, list[tuple[str, str]]]:
    """Returns, for each GPU's name, the values of the columns `uuid` and `pci_bus_id` that select its events.

    An index or a device file selects the card that last had that index or file. A PCI address selects the slot.
    The history is searched at most once, however many names there are.
    """
    chosen: dict[str, list[tuple[str, str]]] = {name: [] for name in names}
    open_names = set(names)
    for card in cards(db):
        for name in [name for name in open_names if selection.matches(card, name)]:
            is_slot = bool(selection.address_start(name))
            chosen[name].append(("uuid", card.uuid) if card.uuid and not is_slot else ("pci_bus_id", card.address))
            # Only the start of a UUID can match another card too.
            if not name.lower().startswith("gpu-") or len(name) == len(card.uuid):
                open_names.remove(name)
        if not open_names:
            break
    return chosen
