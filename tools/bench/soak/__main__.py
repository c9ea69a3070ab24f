"""Throws every fault at the daemon on a simulated node, in seeded order. Exits 1 if it breaks a promise."""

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
    length.add_argument("--minutes", type=float, default=20, help="default: %(default)s")
    length.add_argument("--steps", type=int, help="a fixed number of steps, the same on any machine")
    parser.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--gpus", type=int, default=4, choices=range(2, 9), help="default: %(default)s")
    parser.add_argument(
        "--patience", type=float, default=60, help="seconds for a verdict to be right (default: %(default)s)"
    )
    parser.add_argument("--verbose", action="store_true", help="name each step as it begins")
    arguments = parser.parse_args()
    if arguments.minutes <= 0 or (arguments.steps is not None and arguments.steps <= 0):
        parser.error("the run must be longer than 0")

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
