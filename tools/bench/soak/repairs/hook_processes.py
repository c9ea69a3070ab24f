"""Finds the processes of the hooks and of a background reset, by their command lines."""

import os
from collections.abc import Callable

from tools.bench.slurm_node.node import SlurmNode
from tools.bench.soak.repairs.scripts import Victim


def _is_nvidia_smi(words: list[str]) -> bool:
    return "pause" not in words and any(word.endswith("/nvidia-smi") for word in words)


def _is_hook(words: list[str]) -> bool:
    return "slurm" in words or any(word.endswith(("/run-hook", "/healthcheck")) for word in words)


_MATCHES: dict[Victim, Callable[[list[str]], bool]] = {
    "hooks": lambda words: "slurm" in words and words[0] != "timeout",  # only the exporter, as the OOM killer would
    "the reset's shell": lambda words: "gpu-health-reset" in words,
    "the reset's timeout": lambda words: "pause" in words and words[0] == "timeout",
    "the reset's pause": lambda words: "pause" in words and os.path.basename(words[0]).startswith("python"),
    "nvidia-smi": _is_nvidia_smi,
    "the whole reset": lambda words: "pause" in words or _is_nvidia_smi(words),
}


def find(node: SlurmNode, victim: Victim) -> list[int]:
    """Returns the victim's pids.

    A job starts unchecked if its Prolog is killed, because a broken hook must not stop the cluster. So the Prolog is
    spared while it is all that keeps a job away from a reset or a test.
    """
    spares_prolog = node.is_resetting or node.is_testing
    found = node.software.processes().items()
    return [pid for pid, words in found if _MATCHES[victim](words) and not (spares_prolog and "prolog" in words)]


def bring_to_rest(node: SlurmNode) -> bool:
    """Puts off the next health check, and returns whether no hook is between reading the node's state and acting."""
    node.put_off_next_check()  # On a slow machine, one health check would follow another without a gap.
    # Slurm drains a node just after its Prolog has failed. After a resume in between, that drain would be Slurm's own.
    if any(job.state == "RUNNING" and not job.has_steps for job in node.slurm.jobs):
        return False
    commands = node.software.processes().values()
    return not any(_is_hook(words) or ("pause" in words and not node.is_resetting) for words in commands)
