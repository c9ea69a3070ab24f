"""Gets a command that watches a node going: on the real one, or on the demo's."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpu_health import logs
from gpu_health.config.settings import Settings
from gpu_health.control import daemon_policy
from gpu_health.control.state_folder import StateFolder
from gpu_health.launcher import Launcher
from gpu_health.monitor.monitor import Monitor
from gpu_health.monitor.role import CHECK, Role
from gpu_health.sources import cgroups

if TYPE_CHECKING:
    from gpu_health.simulator.demo import Demo


class Stage(NamedTuple):
    settings: Settings
    launcher: Launcher
    role: Role
    demo: Demo | None = None
    slurm_job: str = ""  # the one that we run in


@contextlib.contextmanager
def stage(settings: Settings, launcher: Launcher, role: Role = CHECK) -> Iterator[Stage]:
    """Inside a job, any role sees only that job's GPUs."""
    if not settings.demo:
        if job := cgroups.own_slurm_job(settings.path_procfs):
            role = role._replace(sees_whole_node=False)
        if not role.keeps_watch:
            settings = daemon_policy.inherit(settings, not role.sees_whole_node, role.needs_allocations)
        yield Stage(settings, launcher, role, slurm_job=job)
        return
    from gpu_health.simulator.demo import open_demo

    with open_demo() as demo:
        yield Stage(demo.adapt(settings), demo.node.launcher(), role, demo)


@contextlib.asynccontextmanager
async def watching(staged: Stage, timeout: float, names: Sequence[str] = ()) -> AsyncIterator[Monitor]:
    """A monitor for a command, once it has settled or the time is up."""
    settings = staged.settings
    if "log_level" in settings.model_fields_set:
        logs.set_up(settings.log_level, settings.log_format)
    else:  # the command's own output says it all
        logging.disable()
    settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def on_snapshot(_: object) -> None:
        if monitor.settled and not settled.done():
            settled.set_result(None)

    monitor = Monitor(settings, staged.launcher, StateFolder(settings.state_path), on_snapshot, staged.role, names)
    running = asyncio.create_task(monitor.run())
    try:
        await asyncio.wait([running, settled], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        yield monitor
        if running.done():  # a part of it failed meanwhile, so nothing that it said can be trusted
            running.result()
    finally:
        running.cancel()
        await monitor.close(timeout=0.2)
