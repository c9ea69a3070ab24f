"""Sends requests to this node's daemon, through the socket in its state folder.

A probe request also works when no daemon is running.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from typing_extensions import TypedDict

from gpu_health.children.launcher import Launcher
from gpu_health.client.shape import Shape, WrongShape
from gpu_health.common.errors import BadSetting, CannotTell, UserError
from gpu_health.common.text import printable
from gpu_health.config.settings import Settings
from gpu_health.model.facts import Claim
from gpu_health.model.status import Outcome, Status
from gpu_health.state import qualify_runs, socket_client
from gpu_health.state.folder import StateFolder

_TIME_TO_STOP_PROBES = 1.0  # seconds before the deadline that are kept for stopping unfinished probes
# The share of the remaining time to spend waiting for a running `qualify` to stop. The rest is kept for getting the
# status, even if `qualify` does not stop.
_SHARE_FOR_QUALIFY = 0.75


class ProbeAnswer(NamedTuple):
    """The result of a request to probe GPUs."""

    status: Status  # the status of the whole node after the probes
    outcomes: Mapping[str, Outcome]  # by GPU or MIG UUID, or by PCI address if the UUID is unknown
    held_by: Sequence[int] = ()  # pids of probes and `qualify` runs that hold a CUDA context and do not end
    is_from_daemon: bool = False


class _DaemonProbeAnswer(TypedDict):
    """The keys that the daemon's answer to a probe request must have."""

    status: Status
    outcomes: dict[str, Outcome]
    held_by: list[int]


def daemon_folder(settings: Settings) -> StateFolder:
    """Returns the state folder of the daemon that the settings describe."""
    if settings.is_demo_without_folder:
        raise BadSetting(
            "--demo: also give the demo's --state.dir; you can copy it from a command on the demo's status page"
        )
    return StateFolder(settings.state_path)


@contextlib.contextmanager
def plain_errors(folder: StateFolder) -> Iterator[None]:
    """Turns an OSError into one line that says what is wrong with the state folder."""
    try:
        yield
    except OSError as error:
        hint = "; run this as root or as the daemon's user" if isinstance(error, PermissionError) else ""
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror or error
        raise UserError(f"the state folder {printable(folder.path, 4096)}: {reason}{hint}") from None


def ask(folder: StateFolder, request: socket_client.Request) -> socket_client.Answer | None:
    """Returns the daemon's answer, or None if no daemon uses the folder. Raises UserError if the daemon refuses."""
    with plain_errors(folder):
        answer = socket_client.ask(folder, request)
    if answer and "error" in answer:
        raise UserError(printable(answer["error"], 1024))
    return answer


def probe_now(
    settings: Settings, launcher: Launcher, names: Sequence[str], claim: Claim, deadline: float
) -> ProbeAnswer:
    """Probes the named GPUs, or every GPU if none is named.

    The daemon runs the probes. If no daemon accepts the request, this process runs them. Raises CannotTell if a daemon
    accepts the request and then gives no usable answer.
    """
    now = time.monotonic()
    probe_deadline = deadline - min(_TIME_TO_STOP_PROBES, max(0, deadline - now) / 4)
    folder = None if settings.is_demo_without_folder else StateFolder(settings.state_path)
    qualifying = []
    if folder and claim != "none":
        requester = "a job that is about to start" if claim == "before_job" else "a probe that reserves the GPUs"
        until = now + (probe_deadline - now) * _SHARE_FOR_QUALIFY
        # The claim "before_job" means that another job may share the GPU. So a `qualify` that runs inside a job is not
        # stopped.
        qualifying = qualify_runs.end(folder, names, requester, until, spare_jobs=claim == "before_job")
    if folder and (answer := _ask_to_probe(folder, names, claim, probe_deadline)):
        return ProbeAnswer(answer["status"], answer["outcomes"], qualifying + answer["held_by"], is_from_daemon=True)
    from gpu_health.client.local import probe_without_daemon  # It is slow to import, and a Prolog may be waiting.

    status, outcomes, held_by = probe_without_daemon(settings, launcher, names, claim, probe_deadline)
    return ProbeAnswer(status, outcomes, qualifying + held_by)


def _ask_to_probe(
    folder: StateFolder, names: Sequence[str], claim: Claim, deadline: float
) -> _DaemonProbeAnswer | None:
    answer = socket_client.ask_to_probe(folder, {"do": "probe", "gpus": [*names], "claim": claim, "deadline": deadline})
    try:
        return None if answer is None else Shape(_DaemonProbeAnswer).check(answer)
    except WrongShape as error:
        raise CannotTell(f"{printable(folder.path, 4096)}: {error}") from None
