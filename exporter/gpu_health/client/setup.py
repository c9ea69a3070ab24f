"""Which node a command works on, the real one or the demo's, and with which settings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from gpu_health.children.launcher import Launcher
from gpu_health.config.settings import Settings
from gpu_health.monitor.role import CHECK, Role
from gpu_health.sources import host
from gpu_health.state import daemon_policy

if TYPE_CHECKING:
    from gpu_health.simulator.demo import Demo


class NodeSetup(NamedTuple):
    settings: Settings
    launcher: Launcher
    role: Role
    demo: Demo | None = None
    slurm_job: str = ""  # the one that we run in


@contextlib.contextmanager
def set_up_node(settings: Settings, launcher: Launcher, role: Role = CHECK) -> Iterator[NodeSetup]:
    """Inside a job, any role sees only that job's GPUs."""
    if not settings.demo:
        if job := host.own_slurm_job(settings.path_procfs):
            role = role._replace(sees_whole_node=False)
        if not role.keeps_watch:
            settings = daemon_policy.inherit(settings, not role.sees_whole_node, role.needs_allocations)
        yield NodeSetup(settings, launcher, role, slurm_job=job)
        return
    from gpu_health.simulator.demo import open_demo

    with open_demo() as demo:
        yield NodeSetup(demo.adapt(settings), demo.node.launcher(), role, demo)
