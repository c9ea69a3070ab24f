"""A command's end of the daemon's socket.

What is said on the daemon's socket: one JSON line in, and one out.
"""

from __future__ import annotations

import contextlib
import json
import socket
import time
from collections.abc import Iterator
from typing import BinaryIO, Literal

from typing_extensions import NotRequired, TypedDict

from gpu_health.common.errors import CannotTell, UserError
from gpu_health.common.text import printable
from gpu_health.model.facts import Claim
from gpu_health.model.status import Outcome, Status
from gpu_health.state.folder import StateFolder

# A probe takes a while, so the daemon sends this line first. Without it, the caller does the work itself.
ACCEPTED = b"{}\n"


class PausesChanged(TypedDict):
    do: Literal["heed_pauses"]
    gpus: NotRequired[list[str]]  # of the new pause, to be checked


class Clear(TypedDict):
    do: Literal["clear"]
    gpus: list[str]


class Probe(TypedDict):
    do: Literal["probe"]
    gpus: list[str]
    claim: Claim
    deadline: float  # on the monotonic clock


class QualifyChanged(TypedDict):
    """A run has begun or ended, or there are new results. The state folder has the rest."""

    do: Literal["heed_qualify"]


Request = PausesChanged | Clear | Probe | QualifyChanged


class Answer(TypedDict, total=False):
    error: str
    held_by: list[int]  # our children that should have ended, and are stuck in the driver
    cleared: int
    saved: bool
    results: list[int]  # the numbers of the results of qualify among what was cleared
    outcomes: dict[str, Outcome]
    status: Status


_STARTING = 3.0  # a daemon takes the folder's lock a moment before it listens
_ANSWER = 15.0
_ACCEPTING = 2.0
_ENDING_PROBES = 3.0  # past the deadline: TERM, KILL, and the wait after each


@contextlib.contextmanager
def _send(folder: StateFolder, request: Request, timeout: float) -> Iterator[tuple[socket.socket, BinaryIO]]:
    with socket.socket(socket.AF_UNIX) as connection, folder.socket_path() as path:
        connection.settimeout(timeout)
        connection.connect(path)
        connection.sendall(json.dumps(request).encode() + b"\n")
        with connection.makefile("rb") as lines:
            yield connection, lines


def _silent(folder: StateFolder) -> str:
    return f"the daemon that uses {printable(folder.path, 4096)} does not answer"


def ask(folder: StateFolder, request: Request) -> Answer | None:
    """The daemon's answer; None if no daemon uses the folder."""
    deadline = time.monotonic() + _STARTING
    while folder.has_daemon():
        try:
            with _send(folder, request, _ANSWER) as (_, lines):
                answer: Answer = json.loads(lines.readline())
                return answer
        except (FileNotFoundError, ConnectionError, BlockingIOError, TimeoutError, ValueError):
            if time.monotonic() > deadline:
                raise UserError(_silent(folder)) from None
            time.sleep(0.05)
    return None


def ask_to_probe(folder: StateFolder, request: Probe) -> Answer | None:
    """None if no daemon takes the request: there is none, we may not reach it, or it is stopped or too old."""
    accepted = False
    time_left = request["deadline"] - time.monotonic()
    try:
        with _send(folder, request, max(0.1, min(_ACCEPTING, time_left / 2))) as (connection, lines):
            if not (accepted := lines.readline() == ACCEPTED):
                return None
            connection.settimeout(max(0, request["deadline"] - time.monotonic()) + _ENDING_PROBES)
            answer: Answer = json.loads(lines.readline())
            return answer
    except (OSError, ValueError):
        if accepted:
            raise CannotTell(_silent(folder)) from None
        return None


def tell_of_qualify(folder: StateFolder, timeout: float) -> bool:
    """Whether a daemon has taken note. One that is too old hangs up."""
    try:
        with _send(folder, {"do": "heed_qualify"}, timeout) as (_, lines):
            return bool(lines.readline())
    except OSError:
        return False
