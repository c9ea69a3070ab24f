"""`history`: what happened to a GPU, a job or a pod, from the state folder or from a daemon."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import socket
import time
from pathlib import Path
from typing import NamedTuple, cast
from urllib.parse import SplitResult

from gpu_health.children.launcher import Launcher
from gpu_health.client import remote
from gpu_health.client.targets import DEFAULT_PORT
from gpu_health.common.errors import CannotTell
from gpu_health.common.text import printable
from gpu_health.config.arguments import Parser, checked
from gpu_health.config.values import Address, default_state_folder
from gpu_health.history import database, reader
from gpu_health.history.query import USUAL_LIMIT, Query, parse_job, parse_limit, parse_owner, parse_since
from gpu_health.model.history import HistoryDocument
from gpu_health.outputs import history_text
from gpu_health.state.folder import StateFolder

_LARGEST_STATE = 4 * 2**20
_ALL_ADDRESSES = ("", "0.0.0.0", "::")
_PATH_FLAG = re.compile(r"--(state\.dir|kmsg\.path|path\.procfs|path\.sysfs)=(/\S*)")
_NOT_OURS = "the answer is not this exporter's history"


def _parser() -> Parser:
    parser = Parser(
        "history",
        epilog="A user who may not read the history file is answered by this node's daemon, over HTTP.\n"
        "Exit status: 0; 2 for bad flags; 3 if the history can't be read.",
    )
    parser.add_argument("--job", type=checked(parse_job), metavar="ID", help="Only this Slurm job's.")
    parser.add_argument("--pod", type=checked(parse_owner), metavar="POD",
                        help="Only this pod's, by uid, name or namespace/name.")  # fmt: skip
    parser.add_gpus("Only these cards; a PCI address means every card that the slot has held.")
    parser.add_argument("--since", type=checked(lambda text: parse_since(text, time.time())), default=0, metavar="WHEN",
                        help="How long ago, such as 12h, or a time, such as 2026-01-05T03:00.")  # fmt: skip
    parser.add_argument("--limit", type=checked(parse_limit), default=USUAL_LIMIT, metavar="COUNT",
                        help=f"Only so many of the newest. Default, and a daemon's most: {USUAL_LIMIT}.")  # fmt: skip
    parser.add_timeout()
    parser.add_format()
    remote.add_flags(parser)
    return parser


class _Place(NamedTuple):
    """The settings that say where the history is."""

    state_dir: Path | None = None
    listens_at: Address | None = None  # if that was given
    demo: bool = False


def _parse(argv: list[str]) -> tuple[argparse.Namespace, _Place]:
    """Loading the settings takes longer than any query, so it is spared where only plain paths are given."""
    if not {"-h", "--help"} & {*argv} and not any(name.startswith("GPU_HEALTH_") for name in os.environ):
        arguments, others = _parser().parse_known_args(argv)
        paths = [_PATH_FLAG.fullmatch(word) for word in others]
        if all(paths):
            state_dir = {path[1]: Path(path[2]) for path in paths if path}.get("state.dir")
            return arguments, _Place(state_dir)
    from gpu_health.config import loading

    loading.add_flags(parser := _parser(), shown=False)
    arguments = parser.parse_args(argv)
    settings = loading.load(arguments)
    listens_at = settings.web_listen_address[0] if "web_listen_address" in settings.model_fields_set else None
    return arguments, _Place(settings.state_dir, listens_at, settings.demo)


def run(argv: list[str], launcher: Launcher) -> int:
    arguments, place = _parse(argv)
    query = Query(arguments.job or "", arguments.pod or "", tuple(arguments.gpus), arguments.since, arguments.limit)
    if arguments.url:
        document = ask_daemon(arguments, arguments.url, query, arguments.timeout)
    elif place.demo and not place.state_dir:
        from gpu_health.simulator.demo import open_demo

        with open_demo() as demo:
            document = read(StateFolder(demo.with_past()), query)
    else:
        document = _of_this_node(arguments, place, query)
    try:
        text = (
            json.dumps(document, indent=2) if arguments.format == "json" else "\n".join(history_text.report(document))
        )
    except remote.WRONG_SHAPE:
        raise CannotTell(_NOT_OURS) from None
    print(text)
    return 0


def _of_this_node(arguments: argparse.Namespace, place: _Place, query: Query) -> HistoryDocument:
    folder = StateFolder(place.state_dir or default_state_folder())
    path = folder.path / database.FILE_NAME
    try:
        if place.state_dir or os.path.exists(path):
            return read(folder, query)
        reason = f"there is no {printable(path, 4096)}"  # the daemon may keep its folder elsewhere, as in a container
    except PermissionError as error:
        reason = f"{printable(path, 4096)}: {error.strerror}"
    try:
        return ask_daemon(arguments, _local_url(folder, place.listens_at), query, arguments.timeout)
    except CannotTell as silence:
        raise CannotTell(f"{reason}, and {silence}; give the daemon's --url or its --state.dir") from None


def read(folder: StateFolder, query: Query) -> HistoryDocument:
    """Whoever may read the file may see the names in it. Anyone else gets a PermissionError."""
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


def _local_url(folder: StateFolder, given: Address | None) -> SplitResult:
    """Where the settings say that the daemon listens, else where it has said so itself, else where it usually does."""
    url = remote.parse_url(f"http://0.0.0.0:{DEFAULT_PORT}")
    with contextlib.suppress(OSError, RecursionError, *remote.WRONG_SHAPE), folder.state_file.open("rb") as file:
        url = remote.parse_url(json.loads(file.read(_LARGEST_STATE))["url"])
    host, port = given or (url.hostname or "", url.port or DEFAULT_PORT)
    if host in _ALL_ADDRESSES:  # a certificate is for the node's name
        host = socket.gethostname() if url.scheme == "https" else "127.0.0.1"
    return url._replace(netloc=str(Address(host, port)))


def ask_daemon(flags: argparse.Namespace, url: SplitResult, query: Query, timeout: float) -> HistoryDocument:
    """`flags` are those of `check_remote`, for logins and certificates."""
    url = url._replace(path=url.path.removesuffix("/status.json").removesuffix("/history.json") + "/history.json")
    asking = argparse.Namespace(**vars(flags) | {"url": url._replace(query=query.as_url())})
    try:
        document: object = remote.fetch_status(asking, timeout)
    except remote.NoStatus as error:
        if error.cause.startswith("answers 404"):
            raise CannotTell(f"{error}; a daemon of the first release keeps no history") from None
        raise
    if not (isinstance(document, dict) and document.keys() >= HistoryDocument.__required_keys__):
        raise CannotTell(_NOT_OURS)
    return cast(HistoryDocument, document)
