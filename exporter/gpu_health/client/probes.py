"""Has GPUs probed now, for `probe` and the Slurm hooks: by the daemon where one runs, else by this process."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpu_health.children.launcher import Launcher
from gpu_health.model.facts import Claim
from gpu_health.model.status import Outcome, Status
from gpu_health.state import qualify_runs, socket_client
from gpu_health.state.folder import StateFolder

if TYPE_CHECKING:
    from gpu_health.config.settings import Settings

_ENDING_CONTEXTS = 1.0  # of the time, kept for ending the probes that are still running
_SHARE_FOR_QUALIFY = 0.75  # of the time; the rest is for saying how things stand if it won't end


class ProbeAnswer(NamedTuple):
    status: Status  # the whole node's, after the probes
    outcomes: dict[str, Outcome]  # by GPU or MIG UUID, or by PCI address where that is not known
    held_by: list[int]  # our probes, and runs of qualify, that have a context and won't end
    is_from_daemon: bool


def probe_now(
    folder: StateFolder | None,
    load_settings: Callable[[], Settings],
    launcher: Launcher,
    names: Sequence[str],
    claim: Claim,
    deadline: float,
) -> ProbeAnswer:
    """No names means every GPU. Raises CannotTell if a daemon takes the request and then goes silent."""
    now = time.monotonic()
    cut_at = deadline - min(_ENDING_CONTEXTS, max(0, deadline - now) / 4)
    qualifying = []
    if folder and claim != "none":
        who = "a job that is about to start" if claim == "before_job" else "a probe that reserves the GPUs"
        until = now + (cut_at - now) * _SHARE_FOR_QUALIFY
        # A GPU that may be shared may be that of the job in which qualify runs.
        qualifying = qualify_runs.end(folder, names, who, until, spare_jobs=claim == "before_job")
    if answer := folder and socket_client.ask_to_probe(
        folder, {"do": "probe", "gpus": [*names], "claim": claim, "deadline": cut_at}
    ):
        return ProbeAnswer(answer["status"], answer["outcomes"], qualifying + answer["held_by"], True)
    from gpu_health.client.local import probe_alone  # slow to import, and a Prolog is waiting

    status, outcomes, held_by = probe_alone(load_settings(), launcher, names, claim, cut_at)
    return ProbeAnswer(status, outcomes, qualifying + held_by, False)
