"""Runs a monitor for as long as a command needs one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Sequence

from gpu_health import logs
from gpu_health.commands.setup import Stage
from gpu_health.control.state_folder import StateFolder
from gpu_health.monitor.monitor import Monitor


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
