"""Times the repair of a simulated Slurm node, from empty to back in service. Exits 1 if a target is missed."""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_health.slurm import drain_reason
from gpu_health.slurm.drain_reason import Note
from gpu_health.status.findings import Card, Finding
from tests.support.daemon_process import PATIENCE
from tools.bench.cost.measure import Row
from tools.bench.slurm_node import faults
from tools.bench.slurm_node.node import Event, Kind, SlurmNode

TARGET, RUNS = 2.0, 9
_FILES_OF_A_PROCESS = 20
# Each path has its fault, and the steps that the repair must take.
PATHS: dict[str, tuple[faults.Fault, list[Kind]]] = {
    "reset": (faults.NEEDS_RESET, ["reset_began"]),
    "reboot": (faults.NEEDS_REBOOT, ["reboot_requested"]),
    "reset, then reboot": (faults.OUTLASTS_RESET, ["reset_began", "reboot_requested"]),
}
# The events that begin and end the reset, the boot and the test. The target leaves their time out.
_STEP_BEGINS: tuple[Kind, ...] = ("reset_began", "reboot_requested", "test_began")
_STEP_ENDS: tuple[Kind, ...] = ("reset_ended", "slurmd_started", "test_passed", "test_failed")
# At the worst phase of the interval, a health check has just been missed at each of these events.
_JUST_MISSED: tuple[Kind, ...] = ("job_ended", "reset_ended", "registered", "test_passed")


class Size(NamedTuple):
    """The size of the node and of its cluster."""

    gpus: int
    nodes: int
    waiting: int  # the other nodes that wait for a place under `repair-limit`
    processes: int

    def __str__(self) -> str:
        return f"{self.gpus} GPUs, {self.processes} processes, {self.nodes} nodes of which {self.waiting} wait"

    def other_nodes(self, free_places: int) -> list[str]:
        """Returns the reasons of the other nodes. Some are under repair, so that only these places are left."""
        found = [Finding("reset_required", Card("0"))]
        repairing = drain_reason.write(found, Note("resetting GPU 0", True, ("reset",)))
        waiting = drain_reason.write(found, Note("a reset of GPU 0 follows once repair-limit allows it"))
        drained = [repairing] * (max(1, self.nodes // 20) - free_places) + [waiting] * self.waiting
        return drained + [""] * (self.nodes - 1 - len(drained))


SIZES = {"small": Size(2, 10, 0, 50), "large": Size(8, 5000, 1000, 5000)}


class Times(NamedTuple):
    """The seconds from the empty node to its resume, besides the reset, the boot and the test."""

    waiting: float  # for Slurm's next health check
    own: float  # the rest, in which the hooks work or wait for the daemon


def split_time(events: Sequence[Event]) -> Times:
    """Divides the time from the first event to the last."""
    waiting = own = 0.0
    is_in_a_step = False
    for earlier, event in itertools.pairwise(events):
        is_in_a_step = earlier.kind in _STEP_BEGINS or (is_in_a_step and earlier.kind not in _STEP_ENDS)
        if is_in_a_step:
            continue
        if event.kind == "check_began":
            waiting += event.at - earlier.at
        else:
            own += event.at - earlier.at
    return Times(waiting, own)


@contextlib.contextmanager
def _running_node(size: Size) -> Iterator[SlurmNode]:
    """Yields a node with the default settings, except that repair is on and `qualify` is short."""
    with tempfile.TemporaryDirectory(prefix="repair-") as folder:
        settings = {"require-pass": "qualify --for 2s"}
        with contextlib.closing(SlurmNode(Path(folder), size.gpus, settings)) as node:
            node.slurm.set_other_nodes(size.other_nodes(free_places=1))
            for pid in range(1000, 1000 + size.processes):
                node.gpus.process(pid, "bash")
                (files := node.gpus.procfs / f"{pid}/fd").mkdir()
                for number in range(_FILES_OF_A_PROCESS):
                    (files / str(number)).symlink_to("/dev/null")
            node.start()
            try:
                yield node
            except Exception:
                print(node.software.hooks_log.read_text(), file=sys.stderr)
                raise


def _check_ms(node: SlurmNode) -> float:
    began = time.monotonic()
    node.run_hook("healthcheck")
    return 1000 * (time.monotonic() - began)


def _drain(node: SlurmNode, fault: faults.Fault) -> None:
    node.cause(fault, slot=0)
    deadline = time.monotonic() + PATIENCE
    while "drain" not in node.slurm.flags:
        if time.monotonic() > deadline:
            raise RuntimeError(f"the node was not drained for {fault.name}")
        node.run_hook("healthcheck")


def _health_check_rows(size: Size) -> Iterator[Row]:
    with _running_node(size) as node:
        times: dict[str, list[float]] = {"no": [], "reset, reboot": []}
        for _, setting in itertools.product(range(RUNS), times):
            node.software.configure({"repair": setting})
            times[setting].append(_check_ms(node))
        if not node.slurm.takes_jobs or "did nothing" in node.software.hooks_log.read_text():
            raise RuntimeError("the health check did not find a healthy node")
        for setting, took in times.items():
            yield Row(f"health check, healthy, repair = {setting} (ms)", statistics.median(took))
        node.slurm.set_other_nodes(size.other_nodes(free_places=0))
        _drain(node, faults.NEEDS_RESET)
        median = statistics.median(_check_ms(node) for _ in range(RUNS))
        if "repair-limit" not in node.slurm.reason:
            raise RuntimeError(f"the node does not wait for a place: {node.slurm.reason}")
        yield Row("health check, waiting for a place (ms)", median)


def _repair_rows(size: Size, path: str, interval: float, is_verbose: bool) -> Iterator[Row]:
    fault, steps = PATHS[path]
    with _running_node(size) as node:
        job_may_end = threading.Event()
        job = node.submit(1, lambda _: job_may_end.is_set())
        node.wait(lambda: job and job.has_steps, "the job to start")
        _drain(node, fault)
        node.listeners.append(lambda kind: node.check_every(interval) if kind in _JUST_MISSED else None)
        job_may_end.set()
        node.wait(lambda: "drain" not in node.slurm.flags, "the resume", 5 * interval + 2 * PATIENCE)
        kinds = [event.kind for event in node.events]
        if [kind for kind in kinds if kind in _STEP_BEGINS] != [*steps, "test_began"] or "test_passed" not in kinds:
            raise RuntimeError(f"the repair did not take the path {path!r}")
        if is_verbose:
            print(*(f"{at - node.events[0].at:7.2f} {kind}" for at, kind in node.events), sep="\n", file=sys.stderr)
            print(node.software.hooks_log.read_text(), file=sys.stderr)
        times = split_time(node.events[kinds.index("job_ended") : kinds.index("resumed") + 1])
    yield Row(f"{path}: intervals used", sum(times) / interval, target=TARGET)
    yield Row(f"{path}: of that, waiting for Slurm (s)", times.waiting)
    yield Row(f"{path}: of that, the hooks' own time (s)", times.own)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.repair", description=__doc__)
    parser.add_argument("--interval", type=float, default=20, help="HealthCheckInterval (default: %(default)s)")
    parser.add_argument("--size", choices=SIZES, help="measure only this size")
    parser.add_argument("--path", choices=PATHS, help="measure only this repair, and no single health checks")
    parser.add_argument("--verbose", action="store_true", help="print each repair's events and the hooks' log")
    arguments = parser.parse_args()
    if not 1 <= arguments.interval <= 3600:
        parser.error("--interval must be from 1 to 3600 seconds")

    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. A health check every {arguments.interval:g} s.")
    missed = 0
    for size in [SIZES[arguments.size]] if arguments.size else SIZES.values():
        print(f"{size}:", flush=True)
        parts = [
            _repair_rows(size, path, arguments.interval, arguments.verbose)
            for path in PATHS
            if arguments.path in (None, path)
        ]
        for row in itertools.chain(*parts, () if arguments.path else _health_check_rows(size)):
            target = f"  target {row.target:.0f}{'  missed' * row.missed}" if row.target else ""
            print(f"  {row.name:58}{row.value:8.{0 if row.name.endswith('(ms)') else 2}f}{target}", flush=True)
            missed += row.missed
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
