"""Gets a status or a probe without a daemon, by running a monitor for as long as a command needs one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Sequence

from gpu_health.children.launcher import Launcher
from gpu_health.client.setup import NodeSetup, set_up_node
from gpu_health.common import logs
from gpu_health.config.settings import Settings
from gpu_health.model.facts import Claim
from gpu_health.model.status import Outcome, Status
from gpu_health.monitor.monitor import Monitor
from gpu_health.monitor.role import PROBE
from gpu_health.outputs import status_document
from gpu_health.state.folder import StateFolder


@contextlib.asynccontextmanager
async def watching(staged: NodeSetup, timeout: float, names: Sequence[str] = ()) -> AsyncIterator[Monitor]:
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


def take_look(settings: Settings, launcher: Launcher, names: list[str], deadline: float) -> tuple[Status, bool]:
    """The status document, and whether the probes were done in time."""

    async def look(staged: NodeSetup) -> tuple[Status, bool]:
        async with watching(staged, deadline - time.monotonic(), names) as monitor:
            snapshot = await monitor.last_word()
            complete = monitor.has_probed and "kmsg" in snapshot.facts.sources
            return status_document.document(snapshot, staged.launcher.simulated), complete

    # The report stays on this node, so it may name users and processes.
    with set_up_node(settings.model_copy(update={"owners_names": True}), launcher) as staged:
        return asyncio.run(look(staged))


def probe_alone(
    settings: Settings, launcher: Launcher, names: Sequence[str], claim: Claim, deadline: float
) -> tuple[Status, dict[str, Outcome], list[int]]:
    """The status document, each probe's outcome, and the pids of the probes that won't end."""

    async def probe(staged: NodeSetup) -> tuple[Status, dict[str, Outcome], list[int]]:
        async with watching(staged, deadline - time.monotonic(), names) as monitor:
            answer, _ = await monitor.probe(names, claim, deadline)
            return status_document.document(await monitor.last_word(), staged.launcher.simulated), *answer

    with set_up_node(settings.model_copy(update={"owners_names": True}), launcher, PROBE) as staged:
        return asyncio.run(probe(staged))
