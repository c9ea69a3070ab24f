"""Gets the history, from the file in the state folder, from a daemon, or from many daemons."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult

from gpu_health.client import remote
from gpu_health.client.fleet import NoAnswer, Patience, ask_each
from gpu_health.client.remote import CredentialFiles, Endpoint
from gpu_health.client.shape import Shape
from gpu_health.client.targets import DaemonTarget
from gpu_health.common.errors import CannotTell
from gpu_health.common.text import printable
from gpu_health.config.settings import Settings
from gpu_health.config.values import Address
from gpu_health.history import database, fleet, reader
from gpu_health.history.entries import Gap
from gpu_health.history.query import Query
from gpu_health.model.history import HistoryDocument, HistoryEvent
from gpu_health.state import socket_client
from gpu_health.state.folder import StateFolder

_LARGEST_STATE = 4 * 2**20
_ALL_ADDRESSES = ("", "0.0.0.0", "::")
_WAIT_FOR_WRITE = 2.0  # seconds for the daemon to write what is pending
# The most events that are fetched from all nodes together, unless that leaves fewer than so many for each node.
MAX_FLEET_EVENTS, _LEAST_PER_NODE = 20_000, 10


class History(NamedTuple):
    """The answer to a query. The events are apart from the document, so that they can be printed as they are read."""

    document: HistoryDocument
    events: Iterable[HistoryEvent]

    @classmethod
    def of(cls, document: HistoryDocument) -> History:
        """Returns the history for a document that already has its events."""
        return cls(document, document["events"])


def _history_url(url: SplitResult, query: Query) -> SplitResult:
    base = url.path.removesuffix("/status.json").removesuffix("/history.json")
    return url._replace(path=f"{base}/history.json", query=query.as_url())


def fetch(endpoint: Endpoint, query: Query, timeout: float) -> HistoryDocument:
    """Asks a daemon for its history. Raises CannotTell."""
    return remote.fetch(endpoint._replace(url=_history_url(endpoint.url, query)), Shape(HistoryDocument), timeout)


def fetch_many(
    questions: Sequence[tuple[DaemonTarget, Query]], credentials: CredentialFiles, patience: Patience
) -> list[HistoryDocument]:
    """Asks each daemon its query. Returns a document for each question in the same order, even without an answer."""
    shape, most = Shape(HistoryDocument), max(_LEAST_PER_NODE, MAX_FLEET_EVENTS // max(1, len(questions)))
    targets = [
        target._replace(url=_history_url(target.url, query._replace(limit=min(query.limit, most))))
        for target, query in questions
    ]
    answers = ask_each(
        targets, credentials, lambda client, each, timeout: client.get(each.url, shape, timeout), patience
    )
    return [fleet.without_answer(each.cause) if isinstance(each, NoAnswer) else each for each in answers]


def read(folder: StateFolder, query: Query) -> History:
    """Reads the history file, including the names of users and processes.

    Raises PermissionError if this user may not read the file, and CannotTell for any other failure.
    """
    path, now_gap = folder.path / database.FILE_NAME, _why_not_up_to_date(folder)
    with _reading(path) as db:
        document, ids = reader.select(db, query, names=True, now_gap=now_gap, unix=time.time())

    def events() -> Iterator[HistoryEvent]:
        with _reading(path) as db:
            yield from reader.stream(db, ids, query, names=True)

    return History(document, events())


def _why_not_up_to_date(folder: StateFolder) -> Gap | None:
    """Has the daemon write what is pending. Returns why the file may lack the latest events, or None."""
    with contextlib.suppress(OSError):
        if not folder.has_daemon():
            return "stopped"
    answer = socket_client.ask_once(folder, {"do": "write_history"}, _WAIT_FOR_WRITE)
    return None if answer and answer.get("saved") else "unwritten"


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    try:
        with database.reading(path) as db:
            yield db
    except PermissionError:
        raise
    except (OSError, database.Damaged) as error:
        problem = getattr(error, "strerror", None) or error
        raise CannotTell(f"{printable(path, 4096)} can't be read: {printable(problem)}") from None


def read_whole(folder: Path, query: Query) -> HistoryDocument:
    """Reads the answer with all its events at once, from a folder that no daemon uses, such as the demo's."""
    with _reading(folder / database.FILE_NAME) as db:
        return reader.read(db, query, names=True, now_gap=None, unix=time.time())


def of_this_node(settings: Settings, credentials: CredentialFiles, query: Query, timeout: float) -> History:
    """Reads this node's history file. If this user can't find or read the file, asks this node's daemon instead."""
    if settings.is_demo_without_folder:
        from gpu_health.simulator.demo import open_demo

        with open_demo() as demo:
            return History.of(read_whole(demo.with_past(), query))
    folder = StateFolder(settings.state_path)
    path = folder.path / database.FILE_NAME
    try:
        if settings.state_dir or os.path.exists(path):
            return read(folder, query)
        # The daemon may use another state folder, for example in a container.
        reason = f"there is no {printable(path, 4096)}"
    except PermissionError as error:
        reason = f"{printable(path, 4096)}: {error.strerror}"
    try:
        return History.of(fetch(Endpoint(_local_url(settings, folder), credentials), query, timeout))
    except CannotTell as error:
        raise CannotTell(f"{reason}, and {error}; give the daemon's --url or its --state.dir") from None


def _local_url(settings: Settings, folder: StateFolder) -> SplitResult:
    """Returns the address of this node's daemon. The settings come first, then the state file, then the default."""
    url = remote.parse_url(f"http://0.0.0.0:{remote.DEFAULT_PORT}")
    read_errors = (OSError, RecursionError, LookupError, TypeError, AttributeError, ValueError)
    with contextlib.suppress(*read_errors), folder.state_file.open("rb") as file:
        url = remote.parse_url(json.loads(file.read(_LARGEST_STATE))["url"])
    host, port = url.hostname or "", url.port or remote.DEFAULT_PORT
    if "web_listen_address" in settings.model_fields_set:
        host, port = settings.web_listen_address[0]
    if host in _ALL_ADDRESSES:  # HTTPS needs the node's name, because the certificate is issued for that name.
        host = socket.gethostname() if url.scheme == "https" else "127.0.0.1"
    return url._replace(netloc=str(Address(host, port)))
