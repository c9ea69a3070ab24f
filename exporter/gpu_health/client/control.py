"""Gives orders to this node's daemon, through the socket in its state folder. A probe also works without a daemon."""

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

_ENDING_CONTEXTS = 1.0  # of the time, kept for ending the probes that are still running
_SHARE_FOR_QUALIFY = 0.75  # of the time; the rest is for saying how things stand if it won't end


class ProbeAnswer(NamedTuple):
    status: Status  # the whole node's, after the probes
    outcomes: Mapping[str, Outcome]  # by GPU or MIG UUID, or by PCI address where that is not known
    held_by: Sequence[int] = ()  # our probes, and runs of qualify, that have a context and won't end
    is_from_daemon: bool = False


class _DaemonsProbes(TypedDict):
    """The keys that the daemon's answer to a probe request must have."""

    status: Status
    outcomes: dict[str, Outcome]
    held_by: list[int]


def daemon_folder(settings: Settings) -> StateFolder:
    """Returns the state folder of the daemon that the settings describe."""
    if settings.is_demo_without_folder:
        raise BadSetting("--demo: give the demo's --state.dir too, as the fixes on its page do")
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
    """Has the daemon probe the named GPUs, or every GPU. Where no daemon takes the request, this process probes them.

    Raises CannotTell if a daemon takes the request, and then gives no answer that we can use.
    """
    now = time.monotonic()
    cut_at = deadline - min(_ENDING_CONTEXTS, max(0, deadline - now) / 4)
    folder = None if settings.is_demo_without_folder else StateFolder(settings.state_path)
    qualifying = []
    if folder and claim != "none":
        who = "a job that is about to start" if claim == "before_job" else "a probe that reserves the GPUs"
        until = now + (cut_at - now) * _SHARE_FOR_QUALIFY
        # A GPU that may be shared may be that of the job in which qualify runs.
        qualifying = qualify_runs.end(folder, names, who, until, spare_jobs=claim == "before_job")
    if folder and (answer := _ask_to_probe(folder, names, claim, cut_at)):
        return ProbeAnswer(answer["status"], answer["outcomes"], qualifying + answer["held_by"], is_from_daemon=True)
    from gpu_health.client.local import probe_alone  # slow to import, and a Prolog is waiting

    status, outcomes, held_by = probe_alone(settings, launcher, names, claim, cut_at)
    return ProbeAnswer(status, outcomes, qualifying + held_by)


def _ask_to_probe(folder: StateFolder, names: Sequence[str], claim: Claim, deadline: float) -> _DaemonsProbes | None:
    answer = socket_client.ask_to_probe(folder, {"do": "probe", "gpus": [*names], "claim": claim, "deadline": deadline})
    try:
        return None if answer is None else Shape(_DaemonsProbes).check(answer)
    except WrongShape as error:
        raise CannotTell(f"{printable(folder.path, 4096)}: {error}") from None
