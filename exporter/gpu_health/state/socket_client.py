"""Sends a command's request to the daemon's socket. A request is one line of JSON, and so is its answer."""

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

# A probe takes a while, so the daemon first sends this line to accept the request. If the line does not come, the
# command runs the probe itself.
ACCEPTED = b"{}\n"

_WAIT_FOR_START = 3.0  # A daemon locks the folder a moment before it starts to listen.
_WAIT_FOR_ANSWER = 15.0
_WAIT_FOR_ACCEPTANCE = 2.0
# The extra seconds after a probe's deadline, in which the daemon sends SIGTERM and SIGKILL and waits after each.
_WAIT_FOR_PROBES_TO_END = 3.0


class PausesChanged(TypedDict):
    do: Literal["heed_pauses"]
    gpus: NotRequired[list[str]]  # the GPUs that the new pause names; the daemon checks that they exist
    spare: NotRequired[str]  # the spare folder that holds the new pause; the daemon checks that it sees that folder


class Clear(TypedDict):
    do: Literal["clear"]
    gpus: list[str]
    recurring: NotRequired[bool]  # whether the count towards `fault_recurring` starts again too


class Probe(TypedDict):
    do: Literal["probe"]
    gpus: list[str]
    claim: Claim
    deadline: float  # on the monotonic clock


class QualifyChanged(TypedDict):
    """Says that a run of `qualify` has begun or ended, or has new results. The details are in the state folder."""

    do: Literal["heed_qualify"]


class WriteHistory(TypedDict):
    """Asks the daemon to write what is pending, because a command is about to read the history file."""

    do: Literal["write_history"]


class GetStatus(TypedDict):
    """Asks for the status document with its jobs, pods and pids, which `owners.hide` keeps off the port."""

    do: Literal["status"]


Request = PausesChanged | Clear | Probe | QualifyChanged | WriteHistory | GetStatus


class Answer(TypedDict, total=False):
    error: str
    held_by: list[int]  # the pids of the daemon's children that should have ended, but are stuck in the driver
    cleared: int
    saved: bool
    results: list[int]  # the numbers of the qualify results that were cleared
    recurring: list[str]  # the names of the cleared GPUs that still have `fault_recurring`
    outcomes: dict[str, Outcome]
    status: Status


@contextlib.contextmanager
def _send(folder: StateFolder, request: Request, timeout: float) -> Iterator[tuple[socket.socket, BinaryIO]]:
    with socket.socket(socket.AF_UNIX) as connection, folder.socket_path() as path:
        connection.settimeout(timeout)
        connection.connect(path)
        connection.sendall(json.dumps(request).encode() + b"\n")
        with connection.makefile("rb") as lines:
            yield connection, lines


def _no_answer_message(folder: StateFolder) -> str:
    return f"the daemon that uses {printable(folder.path, 4096)} does not answer"


def ask(folder: StateFolder, request: Request) -> Answer | None:
    """Sends the request and returns the daemon's answer, or None if no daemon uses the folder.

    Raises UserError if the daemon does not answer.
    """
    deadline = time.monotonic() + _WAIT_FOR_START
    while folder.has_daemon():
        try:
            with _send(folder, request, _WAIT_FOR_ANSWER) as (_, lines):
                answer: Answer = json.loads(lines.readline())
                return answer
        except (FileNotFoundError, ConnectionError, BlockingIOError, TimeoutError, ValueError):
            if time.monotonic() > deadline:
                raise UserError(_no_answer_message(folder)) from None
            time.sleep(0.05)
    return None


def ask_to_probe(folder: StateFolder, request: Probe) -> Answer | None:
    """Asks the daemon to probe, and returns its answer.

    Returns None if no daemon accepts the request: none runs, this user may not use its socket, or it is suspended.
    Raises CannotTell if the daemon accepts the request but does not answer.
    """
    accepted = False
    time_left = request["deadline"] - time.monotonic()
    try:
        with _send(folder, request, max(0.1, min(_WAIT_FOR_ACCEPTANCE, time_left / 2))) as (connection, lines):
            if not (accepted := lines.readline() == ACCEPTED):
                return None
            connection.settimeout(max(0, request["deadline"] - time.monotonic()) + _WAIT_FOR_PROBES_TO_END)
            answer: Answer = json.loads(lines.readline())
            return answer
    except (OSError, ValueError):
        if accepted:
            raise CannotTell(_no_answer_message(folder)) from None
        return None


def ask_once(folder: StateFolder, request: Request, timeout: float) -> Answer | None:
    """Sends the request, and returns the answer. Returns None if no daemon answers in time, for whatever reason."""
    try:
        with _send(folder, request, timeout) as (_, lines):
            answer: Answer = json.loads(lines.readline())
            return answer
    except (OSError, ValueError):
        return None


def notify_qualify_changed(folder: StateFolder, timeout: float) -> bool:
    """Notifies the daemon of a change in the runs or results of `qualify`. Returns whether a daemon confirmed."""
    return ask_once(folder, {"do": "heed_qualify"}, timeout) is not None
