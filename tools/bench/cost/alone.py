"""Measures the exporter without the peer, always on the simulator: the time of a probe, and the cost of large nodes."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from gpu_health.simulator.node import SimulatedNode
from gpu_health.sources.cuda import Probe, pinned_environment
from tests.support.daemon_process import PATIENCE
from tools.bench.cost import nodes
from tools.bench.cost.measure import Row

PROBES = 15
POLL_INTERVAL, POLLS, SCRAPES = 2, 12, 200
GROWTH = 8  # Each larger node has eight times as many GPUs, if MIG instances are counted as GPUs.


async def _probe_ms(simulator: SimulatedNode) -> float:
    """Returns the time from starting a probe until it has passed, without the time spent in the simulated driver."""
    launcher = simulator.launcher()._replace(probe="tools.bench.cost.timed_probe:main")
    probe = Probe(launcher, pinned_environment(simulator.gpus[0]["uuid"]), PATIENCE)
    passed = await probe.list_devices() and await probe.exercise(0)
    took = time.monotonic() - probe.began
    await probe.child.ended()
    if not passed:
        raise RuntimeError(f"the probe failed: {probe.failure} {list(probe.child.stderr_tail)}")
    return 1000 * (took - float(probe.child.stderr_tail[-1]))


def _costs(simulator: SimulatedNode) -> dict[str, float]:
    with nodes.on(simulator).exporter(f"--poll.interval={POLL_INTERVAL}", "--probe.interval=0") as exporter:
        exporter.scrape_ms()
        time.sleep(1.5 * POLL_INTERVAL)  # Skip the first polls, which cost more than later polls.
        before = exporter.cpu_seconds()
        time.sleep(POLLS * POLL_INTERVAL)
        return {
            "CPU a poll (ms)": 1000 * (exporter.cpu_seconds() - before) / POLLS,
            "scrape, median (ms)": statistics.median(exporter.scrape_ms() for _ in range(SCRAPES)),
            "memory (MiB PSS)": exporter.pss_mib(),
        }


def rows(folder: Path) -> Iterator[Row]:
    idle = SimulatedNode(folder / "idle", 1)
    times = [asyncio.run(_probe_ms(idle)) for _ in range(PROBES)]
    yield Row("one probe less the driver's time *, median (ms)", statistics.median(times), target=30)

    usual = _costs(nodes.busy(folder / "usual", 8))
    yield from (Row(f"8 GPUs *: {name}", cost) for name, cost in usual.items())
    larger = {
        "64 GPUs": nodes.busy(folder / "many", 64),
        "56 instances, 500 processes": nodes.partitioned(folder / "mig", gpus=8, instances=7, jobs=500),
    }
    for title, simulator in larger.items():
        for name, cost in _costs(simulator).items():
            yield Row(f"{title} *: {name}", cost, target=GROWTH * usual[name])
