"""The nodes on which the exporter is measured: this machine's driver, or a simulated one."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from gpu_health.simulator.node import SimulatedNode
from tests.support import processes
from tests.support.daemon_process import PATIENCE, Daemon, paths_of, until
from tools.bench.cost.measure import Subject


class Node(NamedTuple):
    """A real or simulated node, and the way to start the exporter on it."""

    folder: Path
    arguments: list[str]  # the arguments after `python -m` that start the exporter
    environment: Mapping[str, str] = {}  # the variables that make another program use this node

    @property
    def kmsg(self) -> Path:
        return self.folder / "kmsg"

    @contextlib.contextmanager
    def exporter(self, *flags: str) -> Iterator[Subject]:
        """Runs the exporter on this node, and yields it once it has a verdict."""
        with contextlib.suppress(FileNotFoundError):
            (self.folder / "state/state.json").unlink()  # Make every start look like the first start after a boot.
        daemon = Daemon([*self.arguments, *flags], self.folder / "exporter.log")
        try:
            daemon.wait_until_ready()
            yield Subject(daemon.pid, daemon.port)
        finally:
            family = processes.family(daemon.pid)
            daemon.kill()
            until(lambda: not any(map(processes.alive, family)), "the exporter's children to end")


def nvml_answers() -> bool:
    question = "import pynvml; pynvml.nvmlInit(); assert pynvml.nvmlDeviceGetCount()"
    return not subprocess.run([sys.executable, "-c", question], capture_output=True, timeout=PATIENCE).returncode


def real(folder: Path) -> Node:
    """Returns this machine as a node. Its kernel log is a private file, so that nobody else sees the fake Xids."""
    folder.mkdir()
    (folder / "kmsg").touch()
    return Node(folder, ["gpu_health", f"--kmsg.path={folder / 'kmsg'}", f"--state.dir={folder / 'state'}"])


def on(simulator: SimulatedNode) -> Node:
    """Returns the node that runs the exporter on this simulator."""
    arguments = ["gpu_health.simulator", str(simulator.folder), *paths_of(simulator)]
    return Node(simulator.folder, arguments, simulator.launcher().environment)


def busy(folder: Path, gpus: int) -> SimulatedNode:
    """Returns a simulated node with a job on every GPU."""
    simulator = SimulatedNode(folder, gpus)
    job = os.getpid()  # The pid must exist, because the peer looks processes up in the real /proc.
    simulator.process(job, "python")
    for slot in range(gpus):
        simulator.set(slot, processes=[(job, 30000, None)], readings={"utilization": 90})
    return simulator


def partitioned(folder: Path, gpus: int, instances: int, jobs: int) -> SimulatedNode:
    """Returns a simulated node with this many MIG instances on each GPU, and jobs spread over all instances."""
    simulator = SimulatedNode(folder, gpus)
    for slot in range(gpus):
        pids = range(50000 + slot, 50000 + jobs, gpus)
        for pid in pids:
            simulator.process(pid, "python", f"0::/system.slice/slurmstepd.scope/job_{pid}/step_0/user/task_0")
        job_processes = [(pid, 500, place % instances) for place, pid in enumerate(pids)]
        simulator.set(slot, mig=True, instances=instances, processes=job_processes)
    return simulator
