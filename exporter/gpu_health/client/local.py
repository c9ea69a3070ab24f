"""Gets a status or probe results without a daemon, by running a monitor inside the command's own process."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence

from gpu_health.children.launcher import Launcher
from gpu_health.client import suspension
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
async def watching(node_setup: NodeSetup, timeout: float, names: Sequence[str] = ()) -> AsyncIterator[Monitor]:
    """Runs a monitor for the length of a `with` block.

    The block begins when the monitor has finished its first polls and probes, or when the timeout has passed.
    """
    settings = node_setup.settings
    if "log_level" in settings.model_fields_set:
        logs.set_up(settings.log_level, settings.log_format)
    else:  # The log is switched off, because it would only repeat the command's output.
        logging.disable()
    settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def on_snapshot(_: object) -> None:
        if monitor.is_complete and not settled.done():
            settled.set_result(None)

    monitor = Monitor(
        settings, node_setup.launcher, StateFolder(settings.state_path), on_snapshot, node_setup.role, names
    )
    running = asyncio.create_task(monitor.run())
    try:
        await asyncio.wait([running, settled], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        yield monitor
        if running.done():  # The monitor failed during the block, so its results can't be trusted.
            running.result()
    finally:
        running.cancel()
        await monitor.close(timeout=0.2)


def _deadlines(first: float) -> Iterator[float]:
    """Yields the deadline of each try. A command that starts again after a suspension gets its whole time again."""
    seconds = first - time.monotonic()
    yield first
    while True:
        yield time.monotonic() + seconds


def check_without_daemon(
    settings: Settings, launcher: Launcher, names: list[str], deadline: float
) -> tuple[Status, bool]:
    """Checks the node once. Returns the status document, and whether the check was complete by the deadline."""
    deadlines = _deadlines(deadline)

    async def check(node_setup: NodeSetup) -> tuple[Status, bool]:
        async with watching(node_setup, next(deadlines) - time.monotonic(), names) as monitor:
            snapshot = await monitor.final_snapshot()
            complete = monitor.has_probed and "kmsg" in snapshot.facts.sources
            return status_document.document(snapshot, node_setup.launcher.simulated), complete

    # The report is not sent over the network, so it may name users and processes.
    with set_up_node(settings.model_copy(update={"owners_names": True}), launcher) as node_setup:
        return suspension.run(lambda: check(node_setup))


def probe_without_daemon(
    settings: Settings, launcher: Launcher, names: Sequence[str], claim: Claim, deadline: float
) -> tuple[Status, dict[str, Outcome], list[int]]:
    """Probes GPUs without a daemon. Returns the status document, each probe's outcome, and the pids of stuck probes.

    A caller's claim may no longer be true after a suspension, so such a probe is not repeated, and raises CannotTell.
    """
    deadlines = _deadlines(deadline)

    async def probe(node_setup: NodeSetup) -> tuple[Status, dict[str, Outcome], list[int]]:
        until = next(deadlines)
        async with watching(node_setup, until - time.monotonic(), names) as monitor:
            answer, _ = await monitor.probe(names, claim, until)
            return status_document.document(await monitor.final_snapshot(), node_setup.launcher.simulated), *answer

    with set_up_node(settings.model_copy(update={"owners_names": True}), launcher, PROBE) as node_setup:
        return suspension.run(lambda: probe(node_setup), may_repeat=claim == "none")
