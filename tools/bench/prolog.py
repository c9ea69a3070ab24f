"""Times Slurm's Prolog on a simulated node with eight GPUs in exclusive mode. Exits 1 if a target is missed."""

import asyncio
import math
import os
import resource
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from gpu_health.simulator.node import SimulatedNode
from gpu_health.sources.cuda import Probe, pinned_environment
from tests.support.daemon_process import PATIENCE, ROOT, Daemon, paths_of
from tools.bench.cost.measure import Row, Subject

GPUS, RUNS = 8, 9
_ONE_LINE = f"NodeName=gpu[0001-2000] Gres=gpu:{GPUS}\n"
# The node on which the Prolog runs comes last.
_LINE_FOR_EACH = "".join(f"NodeName=other{n} CPUs=96 Gres=gpu:{GPUS}\n" for n in range(10_000)) + _ONE_LINE


def _write_settings(node: SimulatedNode, url: str, nodes: str) -> Path:
    (node.folder / "slurm.conf").write_text(f"TaskPlugin=task/cgroup\n{nodes}")
    (node.folder / "cgroup.conf").write_text("ConstrainDevices=yes\n")
    (node.folder / "gres.conf").write_text(f"Name=gpu File=/dev/nvidia[0-{GPUS - 1}]\n")
    settings = {
        "exporter": shlex.join([sys.executable, "-m", "gpu_health.simulator", str(node.folder)]),
        "daemon-flags": shlex.join(paths_of(node)),
        "slurm-conf": node.folder / "slurm.conf",
        "url": url,
        "accept-demo": "yes",
        "prolog-timeout": PATIENCE,
    }
    (file := node.folder / "slurm-hooks.conf").write_text(
        "".join(f"{key} = {value}\n" for key, value in settings.items())
    )
    return file


async def _simulator_ms(node: SimulatedNode) -> float:
    """Returns the time that one probe spends inside the simulated driver."""
    launcher = node.launcher()._replace(probe="tools.bench.cost.timed_probe:main")
    probe = Probe(launcher, pinned_environment(node.gpus[0]["uuid"]), PATIENCE)
    passed = await probe.list_devices() and await probe.exercise(0)
    await probe.child.ended()
    if not passed:
        raise RuntimeError(f"the probe failed: {probe.failure}")
    return 1000 * float(probe.child.stderr_tail[-1])


def _cpu_seconds(daemon: Daemon | None) -> float:
    """Returns the CPU time used so far by the hooks that have ended, and by the daemon and its children."""
    hooks = resource.getrusage(resource.RUSAGE_CHILDREN)
    return hooks.ru_utime + hooks.ru_stime + (Subject(daemon.pid, daemon.port).cpu_seconds() if daemon else 0)


def _prolog_ms(node: SimulatedNode, gpus: int, daemon: Daemon | None, nodes: str) -> tuple[float, float]:
    """Runs the Prolog once. Returns the time from its start to its exit, and the CPU time used meanwhile."""
    settings = _write_settings(node, f"http://127.0.0.1:{daemon.port}" if daemon else "", nodes)
    job = {"SLURMD_NODENAME": "gpu1000", "SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": ",".join(map(str, range(gpus)))}
    launches, cpu, began = len(node.journal("launch")), _cpu_seconds(daemon), time.monotonic()
    done = subprocess.run([ROOT / "slurm/prolog", settings], env=job, capture_output=True, text=True, check=True)
    took, used = time.monotonic() - began, _cpu_seconds(daemon) - cpu
    if done.stderr or len(node.journal("launch")) - launches != gpus:
        raise RuntimeError(f"the Prolog did not probe each of its {gpus} GPUs once: {done.stderr}")
    return 1000 * took, 1000 * used


def rows(folder: Path) -> Iterator[Row]:
    node = SimulatedNode(folder / "prolog", GPUS, journal=True)
    for slot in range(GPUS):
        node.set(slot, mode="exclusive_process")
    # This time is subtracted below. The smallest value is taken, so that the Prolog does not look faster than it is.
    simulator_ms = min(asyncio.run(_simulator_ms(node)) for _ in range(RUNS))

    def measure(
        name: str, gpus: int, target: float, daemon: Daemon | None = None, nodes: str = _ONE_LINE
    ) -> Iterator[Row]:
        times, cpu = zip(*(_prolog_ms(node, gpus, daemon, nodes) for _ in range(RUNS)), strict=True)
        rounds = math.ceil(gpus / len(os.sched_getaffinity(0)))  # The simulator needs one core for each probe.
        yield Row(f"Prolog *, {name}: time (ms)", statistics.median(times) - rounds * simulator_ms, target=target)
        yield Row(f"Prolog *, {name}: CPU (ms)", statistics.median(cpu) - gpus * simulator_ms)

    yield from measure("no GPU", 0, 50)
    yield from measure(f"{GPUS} GPUs, no daemon", GPUS, 500)
    daemon = Daemon(["gpu_health.simulator", str(node.folder), *paths_of(node)], folder / "prolog.log")
    try:
        daemon.wait_until_ready()
        yield from measure("1 GPU", 1, 500, daemon)
        yield from measure(f"{GPUS} GPUs", GPUS, 500, daemon)
        yield from measure(f"{GPUS} GPUs, 10,000 nodes", GPUS, 500, daemon, _LINE_FOR_EACH)
    finally:
        daemon.kill()


def main() -> int:
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}.")
    missed = 0
    with tempfile.TemporaryDirectory(prefix="prolog-") as name:
        for row in rows(Path(name)):
            target = f"  target {row.target:.0f}{'  missed' * row.missed}" if row.target else ""
            print(f"{row.name:52}{row.value:8.0f}{target}", flush=True)
            missed += row.missed
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
