"""Runs the exporter on a simulated node whose wall clock the soak can move.

Usage: python -m tools.bench.soak.program ARGUMENTS
"""

import mmap
import os
import resource
import struct
import sys
import time

from gpu_health.simulator import children
from gpu_health.simulator.world import FOLDER_VARIABLE

CLOCK_FILE = "clock"  # a file in the node's folder that holds the wall clock's offset in seconds
CLOCK = struct.Struct("d")


def _follow_the_nodes_clock() -> None:
    with open(f"{os.environ[FOLDER_VARIABLE]}/{CLOCK_FILE}", "rb") as file:
        shift = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    true_time = time.time
    time.time = lambda: true_time() + CLOCK.unpack(shift)[0]
    time.time_ns = lambda: int(time.time() * 1e9)


def _set_up_child() -> None:
    _follow_the_nodes_clock()
    # The soak simulates a full disk with a file size limit that is meant only for the daemon. A child lifts the limit,
    # because the simulated driver must still write its journal.
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))


def worker() -> None:
    _set_up_child()
    children.worker()


def probe() -> None:
    _set_up_child()
    children.probe()


if __name__ == "__main__":
    from gpu_health.children.launcher import Launcher
    from gpu_health.cli import main

    _follow_the_nodes_clock()
    sys.exit(main(None, Launcher("tools.bench.soak.program:worker", "tools.bench.soak.program:probe", simulated=True)))
