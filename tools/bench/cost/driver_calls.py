"""How often each exporter calls NVML. On a real node, each call takes the driver's lock."""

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

GPUS, POLLS = 8, 6  # six polls hold one round of the occasional readings


async def _calls_a_minute(tally: Path) -> float:
    """From between two polls, after the first ones, which also find out what is supported."""
    await asyncio.sleep(2.5 * POLL_INTERVAL)
    before = tally.stat().st_size
    await asyncio.sleep(POLLS * POLL_INTERVAL)
    return (tally.stat().st_size - before) / GPUS * 60 / (POLLS * POLL_INTERVAL)


async def _keep_scraping(nvml: NvmlSupervisor) -> None:
    """Tells the worker what the daemon tells it after each scrape."""
    await asyncio.sleep(POLL_INTERVAL / 2)
    while True:
        nvml.expect_scrape(time.monotonic() + SCRAPE_INTERVAL)
        await asyncio.sleep(SCRAPE_INTERVAL)


async def _both(launcher: Launcher, tallies: list[Path]) -> list[float]:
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
    ours, theirs = tallies = [folder / "our-calls", folder / "peer-calls"]
    for tally in tallies:
        tally.touch()
    launcher = Launcher("tools.bench.cost.counted:worker", environment={**environment, TALLY_VARIABLE: str(ours)})
    with peer.running(POLL_INTERVAL, {**environment, TALLY_VARIABLE: str(theirs)}, folder / "counted-peer.log"):
        calls = asyncio.run(_both(launcher, tallies))
    if not all(calls):
        raise RuntimeError("an exporter made no NVML call, so it was not running")
    yield Row("NVML calls a minute for each GPU *", round(calls[0]), round(calls[1]), round(calls[1]))
