"""Compares the exporter's costs with nvitop-exporter's, in about 6 minutes. Exits 1 if a target is missed."""

import argparse
import itertools
import os
import platform
import sys
import tempfile
from pathlib import Path

from tools.bench import history, prolog
from tools.bench.cost import alone, beside_peer, driver_calls, nodes, peer
from tools.bench.cost.measure import Row

_COLUMNS = "{:52}{:>9}{:>9}{:>9}  {}"
_ON_THE_SIMULATOR = (
    "The simulator is Python code that runs inside each exporter, so it adds CPU time and memory to both,\n"
    "according to their calls. Only this exporter waits for NVML's events, which the simulator does by polling."
)


def _line(row: Row) -> str:
    figures = ("" if cell is None else str(cell) if isinstance(cell, int) else f"{cell:.2f}" for cell in row[1:])
    return _COLUMNS.format(row.name, *figures, "missed" if row.missed else "").rstrip()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.cost", description=__doc__)
    parser.add_argument("--simulator", action="store_true", help="use the simulator even if the machine has a GPU")
    simulated = parser.parse_args().simulator or not nodes.nvml_answers()
    peer.install()

    print(
        f"The peer is {peer.NAME} {peer.VERSION}. Both run on {'the simulator' if simulated else 'libnvidia-ml.so.1'}."
    )
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}.")
    print(_COLUMNS.format("", "exporter", "peer", "target", "").rstrip(), flush=True)
    missed = 0
    with tempfile.TemporaryDirectory(prefix="cost-") as name:
        folder = Path(name)
        node = nodes.on(nodes.busy(folder / "node", 8)) if simulated else nodes.real(folder / "node")
        for row in itertools.chain(
            beside_peer.rows(node),
            driver_calls.rows(folder),
            alone.rows(folder),
            prolog.rows(folder),
            history.rows(folder),
        ):
            print(_line(row), flush=True)
            missed += row.missed
    print("* Always on the simulator. Scrapes with a hung driver are compared with the peer's on a healthy driver.")
    if simulated:
        print(_ON_THE_SIMULATOR)
    print(f"Targets missed: {missed}.")
    return 1 if missed else 0


sys.exit(main())
