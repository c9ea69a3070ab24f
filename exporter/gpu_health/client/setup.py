"""Chooses whether a command works on the real node or on a simulated node, and prepares the settings for that node."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from gpu_health.children.channel import FOLLOW_VARIABLE
from gpu_health.children.launcher import Launcher
from gpu_health.config.settings import Settings
from gpu_health.monitor.role import CHECK, Role
from gpu_health.sources import host
from gpu_health.state import daemon_policy

if TYPE_CHECKING:
    from gpu_health.simulator.demo import Demo


class NodeSetup(NamedTuple):
    """Everything that a monitor needs to run on the chosen node."""

    settings: Settings
    launcher: Launcher
    role: Role
    demo: Demo | None = None
    slurm_job: str = ""  # the id of the Slurm job that this process runs in, if any


@contextlib.contextmanager
def set_up_node(settings: Settings, launcher: Launcher, role: Role = CHECK) -> Iterator[NodeSetup]:
    """Prepares the real node, or the simulated node with --demo, for the length of a `with` block.

    `role` says how the monitor behaves. Inside a Slurm job, it is changed so that the monitor expects only that job's
    GPUs. A command other than the daemon also takes the running daemon's settings for judging GPUs.
    """
    if not settings.demo:
        if job := host.own_slurm_job(settings.path_procfs):
            role = role._replace(sees_whole_node=False)
        if not role.is_daemon:
            settings = daemon_policy.inherit(settings, not role.sees_whole_node, role.needs_allocations)
        yield NodeSetup(settings, _for_role(launcher, role), role, slurm_job=job)
        return
    from gpu_health.simulator.demo import open_demo

    with open_demo() as demo:
        yield NodeSetup(demo.adapt(settings), _for_role(demo.node.launcher(), role), role, demo)


def _for_role(launcher: Launcher, role: Role) -> Launcher:
    """Makes the children of a command end when the command is suspended."""
    return launcher if role.is_daemon else launcher._replace(environment={**launcher.environment, FOLLOW_VARIABLE: "1"})
