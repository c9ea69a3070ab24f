"""Causes faults on simulated nodes, in an order set by the seed. Exits 1 if the daemon or a repair misbehaves."""

import argparse
import math
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tools.bench.soak import summary
from tools.bench.soak.order import Progress
from tools.bench.soak.repairs import run as repairs
from tools.bench.soak.run import soak

_STEPS_FOR_AN_INCIDENT = 5  # An incident takes about as long as this many steps.


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.soak", description=__doc__)
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, default=20, help="how long to run (default: %(default)s)")
    length.add_argument(
        "--steps", type=int, help="run this many steps, and an incident for every five; the same on any machine"
    )
    parser.add_argument("--only", choices=("daemon", "repairs"), help="run only this part (default: both at once)")
    parser.add_argument("--seed", type=int, default=1, help="sets the order of the faults (default: %(default)s)")
    parser.add_argument(
        "--gpus", type=int, default=4, choices=range(2, 9), help="GPUs in the daemon's part (default: %(default)s)"
    )
    parser.add_argument(
        "--patience", type=float, default=60, help="seconds to wait for a correct verdict (default: %(default)s)"
    )
    parser.add_argument("--verbose", action="store_true", help="print each step as it begins")
    arguments = parser.parse_args()
    if arguments.minutes <= 0 or (arguments.steps is not None and arguments.steps <= 0):
        parser.error("--minutes and --steps must be greater than 0")

    stop = threading.Event()

    def progress(steps_in_one: int) -> Progress:
        def share(done: int, seconds: float) -> float:
            if stop.is_set():
                return math.inf
            return float(done * steps_in_one / arguments.steps if arguments.steps else seconds / 60 / arguments.minutes)

        return share

    def say(step: str) -> None:
        if arguments.verbose:
            print(step, file=sys.stderr)

    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    seed, patience, violations = arguments.seed, arguments.patience, []

    def soak_daemon() -> Iterable[str]:
        outcome = soak(folder / "daemon", seed, arguments.gpus, patience, progress(1), say)
        violations.extend(outcome.violations)
        return summary.lines(outcome, seed, arguments.gpus)

    def soak_repairs() -> Iterable[str]:
        outcome = repairs.soak(folder / "repairs", seed, patience, progress(_STEPS_FOR_AN_INCIDENT), say)
        violations.extend(outcome.violations)
        return summary.repair_lines(outcome, seed)

    parts = {"daemon": soak_daemon, "repairs": soak_repairs}
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(part) for name, part in parts.items() if arguments.only in (None, name)]
        try:
            for run in as_completed(runs):
                if run.exception() or violations:
                    break
        finally:
            stop.set()  # After a violation, an error or Ctrl-C, each part ends its current step and stops.
    for run in runs:
        print(*run.result(), "", sep="\n")
    print(f"Violations: {len(violations)}.", *(f"  {each}" for each in violations), sep="\n")
    if violations:
        print(f"The nodes, their logs and the driver's journals are kept in {folder}.")
        return 1
    shutil.rmtree(folder)
    return 0


sys.exit(main())
