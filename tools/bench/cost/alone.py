"""What is measured on the simulator whatever the machine has: a probe's own time, and larger nodes."""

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
GROWTH = 8  # each larger node has eight times the GPUs, or the GPUs and instances together


async def _probe_ms(simulator: SimulatedNode) -> float:
    """From starting the child to hearing that it passed."""
    launcher = simulator.launcher()._replace(probe="tools.bench.cost.timed_probe:main")
    probe = Probe(launcher, pinned_environment(simulator.gpus[0]["uuid"]), PATIENCE)
    passed = await probe.list_devices() and await probe.exercise(0)
    took = time.monotonic() - probe.began
    await probe.child.ended()
    if not passed:
        raise RuntimeError(f"the probe failed: {probe.failure} {list(probe.child.last_words)}")
    return 1000 * (took - float(probe.child.last_words[-1]))


def _costs(simulator: SimulatedNode) -> dict[str, float]:
    with nodes.on(simulator).exporter(f"--poll.interval={POLL_INTERVAL}", "--probe.interval=0") as ours:
        ours.scrape_ms()
        time.sleep(1.5 * POLL_INTERVAL)  # past the costlier first polls
        before = ours.cpu_seconds()
        time.sleep(POLLS * POLL_INTERVAL)
        return {
            "CPU a poll (ms)": 1000 * (ours.cpu_seconds() - before) / POLLS,
            "scrape, median (ms)": statistics.median(ours.scrape_ms() for _ in range(SCRAPES)),
            "memory (MiB PSS)": ours.pss_mib(),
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
