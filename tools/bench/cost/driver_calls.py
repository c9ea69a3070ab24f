"""Counts how often each exporter calls NVML. This matters because each call takes the lock of a real driver."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import Mock

from gpu_health.children.launcher import Launcher
from gpu_health.sources.nvml import NvmlSupervisor
from tools.bench.cost import nodes, peer
from tools.bench.cost.beside_peer import POLL_INTERVAL, SCRAPE_INTERVAL
from tools.bench.cost.counted import TALLY_VARIABLE
from tools.bench.cost.measure import Row

GPUS, POLLS = 8, 6  # Six polls include one round of the occasional readings.


async def _calls_a_minute(tally: Path) -> float:
    """Returns the calls per minute for each GPU.

    Counting starts between two polls. It skips the first polls, which make extra calls to find out what is supported.
    """
    await asyncio.sleep(2.5 * POLL_INTERVAL)
    before = tally.stat().st_size
    await asyncio.sleep(POLLS * POLL_INTERVAL)
    return (tally.stat().st_size - before) / GPUS * 60 / (POLLS * POLL_INTERVAL)


async def _keep_scraping(nvml: NvmlSupervisor) -> None:
    """Tells the worker when to expect the next scrape, as the daemon does after each scrape."""
    await asyncio.sleep(POLL_INTERVAL / 2)
    while True:
        nvml.expect_scrape(time.monotonic() + SCRAPE_INTERVAL)
        await asyncio.sleep(SCRAPE_INTERVAL)


async def _both(launcher: Launcher, tallies: list[Path]) -> list[float]:
    """Runs the exporter's worker, and returns the rates of calls of the worker and of the running peer."""
    nvml = NvmlSupervisor(launcher, POLL_INTERVAL, 30, Mock(), follows_scrapes=True)
    running = asyncio.gather(nvml.run(), _keep_scraping(nvml))
    try:
        return await asyncio.gather(*map(_calls_a_minute, tallies))
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
        await asyncio.gather(*(child.ended() for child in nvml.children))


def rows(folder: Path) -> Iterator[Row]:
    environment = nodes.busy(folder / "counted", GPUS).launcher().environment
    exporter_tally, peer_tally = tallies = [folder / "our-calls", folder / "peer-calls"]
    for tally in tallies:
        tally.touch()
    launcher = Launcher(
        "tools.bench.cost.counted:worker", environment={**environment, TALLY_VARIABLE: str(exporter_tally)}
    )
    with peer.running(POLL_INTERVAL, {**environment, TALLY_VARIABLE: str(peer_tally)}, folder / "counted-peer.log"):
        calls = asyncio.run(_both(launcher, tallies))
    if not all(calls):
        raise RuntimeError("an exporter made no NVML call, so it was not running")
    yield Row("NVML calls a minute for each GPU *", round(calls[0]), round(calls[1]), round(calls[1]))
