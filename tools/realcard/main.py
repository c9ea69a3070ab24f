"""The kit's command line, and the loop that runs each step within its time limit."""

from __future__ import annotations

import argparse
import contextlib
import datetime
import os
import platform
import shutil
import signal
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from gpu_health import __version__
from gpu_health.common.text import printable
from gpu_health.simulator.node import SimulatedNode
from tools.realcard import kernel_log
from tools.realcard.results import Results
from tools.realcard.session import GRACE, ROOT, Failed, Session, Skipped, Tools
from tools.realcard.steps import STEPS, Step

MAX_SECONDS = 540  # This leaves one of the ten minutes for unpacking and for cleaning up.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _OutOfTime(BaseException):
    """Raised by the alarm signal when a step's time is up. A step's `except Exception` does not catch it."""


def _on_alarm(*_: object) -> None:
    raise _OutOfTime


def _seconds(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MAX_SECONDS):
        raise argparse.ArgumentTypeError(f"expected 1 to {MAX_SECONDS} seconds, not {text!r}")
    return int(text)


def _program(text: str) -> str:
    if not (path := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"expected a program that can be run, not {text!r}")
    return os.path.abspath(path)  # Links are not followed, because a Python would then leave its virtual environment.


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="realcard",
        description="Tries the exporter on this machine's GPUs for under 10 minutes, and writes a folder to send back. "
        "It changes no setting, and runs a job only on a GPU that nobody is using.",
        epilog="Exit status: 0 if each step passed or was skipped; 1 if not; 2 for bad arguments.",
    )
    add = parser.add_argument
    add(
        "folder",
        nargs="?",
        type=Path,
        default=Path("realcard-results"),
        help="A new or empty folder for the results. Default: %(default)s.",
    )
    add("--only", action="append", choices=[step.name for step in STEPS], help="Run only this step. Repeatable.")
    add("--seconds", type=_seconds, default=MAX_SECONDS, help="The time limit for the whole run. Default: %(default)s.")
    add(
        "--reserved",
        action="store_true",
        help="Confirm that nobody else uses these GPUs. They are then probed even if some memory has no known owner.",
    )
    add(
        "--python",
        type=_program,
        metavar="PATH",
        help="A Python that has PyTorch. Default: this Python, or one from the PATH.",
    )
    add(
        "--sanitizer",
        type=_program,
        metavar="PATH",
        help="The compute-sanitizer program. Default: from the PATH or the CUDA toolkit.",
    )
    add("--quick", action="store_true", help="Shorten the measurements. The figures are then meaningless.")
    add("--simulator", action="store_true", help="Run on one simulated GPU instead of the real driver.")
    add("--simulated-node", type=Path, metavar="FOLDER", help="Run on the simulated node in this folder.")
    arguments = parser.parse_args(argv)
    if arguments.simulated_node and not (arguments.simulated_node / "node.json").is_file():
        parser.error(f"{arguments.simulated_node} is not the folder of a simulated node")
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        if any(arguments.folder.iterdir()):
            parser.error(f"{arguments.folder} is not empty")
        (arguments.folder / "summary.txt").touch()
    except OSError as error:
        parser.error(f"{arguments.folder}: {error.strerror}")
    return arguments


def _attempt(step: Step, session: Session, seconds: float) -> tuple[str, str]:
    """Runs one step with a time limit. Returns the outcome and the reason for it."""
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            step.action(session)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _OutOfTime:
        return "timed out", ""
    except Skipped as reason:
        return "skipped", str(reason)
    except Failed as reason:
        return "failed", str(reason)
    except Exception as error:  # An unexpected error in one step must not keep the other steps from running.
        session.results.log(traceback.format_exc())
        return "failed", repr(error)
    return "passed", ""


def run_steps(steps: Sequence[Step], session: Session, seconds: float) -> bool:
    """Runs the steps in order, and saves the results after each. Returns whether all passed or were skipped."""
    results, deadline = session.results, time.monotonic() + seconds
    stopped: list[int] = []

    def stop(number: int, _: object) -> None:
        stopped.append(number)
        if signal.getitimer(signal.ITIMER_REAL)[0]:  # A step is running, so make its alarm fire now.
            signal.setitimer(signal.ITIMER_REAL, 0.001)

    signal.signal(signal.SIGALRM, _on_alarm)
    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    for line in kernel_log.keep(session):
        results.say(line)
    for step in steps:
        session.notes, session.lines = {}, []
        began = time.monotonic()
        if stopped or deadline - began < GRACE:
            outcome, reason = "not run", "interrupted" if stopped else "no time was left"
        else:
            outcome, reason = _attempt(step, session, min(step.seconds, deadline - began))
            outcome = "interrupted" if stopped else outcome
        if stuck := session.end_processes():
            session.lines.append(f"these pids are stuck in the driver, and SIGKILL did not end them: {stuck}")
        session.lines += kernel_log.keep(session)
        took = time.monotonic() - began
        results.steps[step.name] = {"outcome": outcome, "reason": reason, "seconds": took, **session.notes}
        results.steps[step.name]["ended_at"] = time.time()  # This shows which recorded calls belong to the step.
        if outcome != "not run" or step is steps[-1]:
            results.save()
        results.say(printable(f"{step.name}: {outcome} ({took:.1f} s){reason and ': '}{reason}"))
        for line in session.lines:
            results.say(f"    {printable(line)}")
    return all(step["outcome"] in ("passed", "skipped") for step in results.steps.values())


def _about(simulated: bool) -> dict[str, str]:
    """Returns the facts about this run that head the result files."""
    revision = "unpacked"
    with contextlib.suppress(OSError):
        revision = (ROOT / "REVISION").read_text().strip()
    return {
        "source": "simulator" if simulated else "driver",
        "time": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "exporter": f"{__version__} ({revision})",
        "system": f"Linux {platform.release()} {platform.machine()}, Python {platform.python_version()}",
    }


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="card-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        node = arguments.simulated_node and arguments.simulated_node.absolute()
        if arguments.simulator and not node:
            node = SimulatedNode(scratch / "node", gpus=1).folder
        about = _about(simulated=bool(node))
        results = Results(arguments.folder, about)
        results.say("; ".join(f"{key}: {value}" for key, value in about.items()))
        steps = [step for step in STEPS if not arguments.only or step.name in arguments.only]
        tools = Tools(arguments.python, arguments.sanitizer)
        session = Session(results, scratch, node, arguments.quick, arguments.reserved, tools)
        passed = run_steps(steps, session, arguments.seconds)
    results.say(f"{'No step failed' if passed else 'Not every step passed'}, in {time.monotonic() - began:.0f} s.")
    print(f"Send back {arguments.folder}. It holds the GPUs' UUIDs and serials, and the names of what runs on them.")
    return 0 if passed else 1
