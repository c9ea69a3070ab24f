"""Causes each kind of fault on a simulated node, in an order set by the seed. Exits 1 if the daemon misbehaves."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tools.bench.soak import summary
from tools.bench.soak.run import soak


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.soak", description=__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, default=20, help="how long to run (default: %(default)s)")
    length.add_argument("--steps", type=int, help="run this many steps, which are the same on any machine")
    parser.add_argument("--seed", type=int, default=1, help="sets the order of the faults (default: %(default)s)")
    parser.add_argument(
        "--gpus", type=int, default=4, choices=range(2, 9), help="simulated GPUs (default: %(default)s)"
    )
    parser.add_argument(
        "--patience", type=float, default=60, help="seconds to wait for a correct verdict (default: %(default)s)"
    )
    parser.add_argument("--verbose", action="store_true", help="print each step as it begins")
    arguments = parser.parse_args()
    if arguments.minutes <= 0 or (arguments.steps is not None and arguments.steps <= 0):
        parser.error("--minutes and --steps must be greater than 0")

    def progress(steps: int, seconds: float) -> float:
        return float(steps / arguments.steps if arguments.steps else seconds / 60 / arguments.minutes)

    def say(step: str) -> None:
        if arguments.verbose:
            print(step, file=sys.stderr)

    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    outcome = soak(folder, arguments.seed, arguments.gpus, arguments.patience, progress, say)
    print(*summary.lines(outcome, arguments.seed, arguments.gpus), sep="\n")
    if outcome.violations:
        print(f"The node, the daemon's log and the driver's journal are kept in {folder}.")
        return 1
    shutil.rmtree(folder)
    return 0


sys.exit(main())
