"""Gets the history, either from the file in the state folder or from a daemon."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from urllib.parse import SplitResult

from gpu_health.client import remote
from gpu_health.client.remote import CredentialFiles, Endpoint
from gpu_health.client.shape import Shape
from gpu_health.common.errors import CannotTell
from gpu_health.common.text import printable
from gpu_health.config.settings import Settings
from gpu_health.config.values import Address
from gpu_health.history import database, reader
from gpu_health.history.query import Query
from gpu_health.model.history import HistoryDocument
from gpu_health.state.folder import StateFolder

_LARGEST_STATE = 4 * 2**20
_ALL_ADDRESSES = ("", "0.0.0.0", "::")


def fetch(endpoint: Endpoint, query: Query, timeout: float) -> HistoryDocument:
    """Asks a daemon for its history. Raises CannotTell."""
    base = endpoint.url.path.removesuffix("/status.json").removesuffix("/history.json")
    url = endpoint.url._replace(path=f"{base}/history.json", query=query.as_url())
    return remote.fetch(endpoint._replace(url=url), Shape(HistoryDocument), timeout)


def read(folder: StateFolder, query: Query) -> HistoryDocument:
    """Reads the history file, including the names of users and processes.

    Raises PermissionError if this user may not read the file, and CannotTell for any other failure.
    """
    path, is_running = folder.path / database.FILE_NAME, True
    with contextlib.suppress(OSError):
        is_running = folder.has_daemon()
    try:
        with database.reading(path) as db:
            return reader.read(db, query, names=True, now_gap=None if is_running else "stopped", unix=time.time())
    except PermissionError:
        raise
    except (OSError, database.Damaged) as error:
        problem = getattr(error, "strerror", None) or error
        raise CannotTell(f"{printable(path, 4096)} can't be read: {printable(problem)}") from None


def of_this_node(settings: Settings, credentials: CredentialFiles, query: Query, timeout: float) -> HistoryDocument:
    """Reads this node's history file. If this user can't find or read the file, asks this node's daemon instead."""
    if settings.is_demo_without_folder:
        from gpu_health.simulator.demo import open_demo

        with open_demo() as demo:
            return read(StateFolder(demo.with_past()), query)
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
        return fetch(Endpoint(_local_url(settings, folder), credentials), query, timeout)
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
