"""Runs the steps against the clock."""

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

MAX_SECONDS = 540  # leaves a minute of the ten for unpacking and for the last clean-up
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class _OutOfTime(BaseException):
    """Raised by the alarm, wherever the step is waiting. No handler in a step can swallow it."""


def _on_alarm(*_: object) -> None:
    raise _OutOfTime


def _seconds(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MAX_SECONDS):
        raise argparse.ArgumentTypeError(f"expected 1 to {MAX_SECONDS} seconds, not {text!r}")
    return int(text)


def _program(text: str) -> str:
    if not (path := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"expected a program that can be run, not {text!r}")
    return os.path.abspath(path)  # a link is not followed, or a Python would leave its virtual environment


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="realcard",
        description="Tries the exporter on this machine's GPUs for under 10 minutes, and writes a folder to send back. "
        "It changes no setting, and runs a job only on a GPU that nobody is using.",
        epilog="Exit status: 0 if each step passed or was skipped; 1 if not; 2 for bad arguments.",
    )
    add = parser.add_argument
    add("folder", nargs="?", type=Path, default=Path("realcard-results"), help="New or empty. Default: %(default)s.")
    add("--only", action="append", choices=[step.name for step in STEPS], help="Just this step; may be repeated.")
    add("--seconds", type=_seconds, default=MAX_SECONDS, help="The time for all steps. Default: %(default)s.")
    add(
        "--reserved",
        action="store_true",
        help="Your word that nobody else has these GPUs: memory that no process explains then keeps no probe away.",
    )
    add("--python", type=_program, metavar="PATH", help="A Python with PyTorch. Default: this one, or the PATH's.")
    add("--sanitizer", type=_program, metavar="PATH", help="compute-sanitizer. Default: the PATH's, or the toolkit's.")
    add("--quick", action="store_true", help="Measure too briefly for the figures to mean anything.")
    add("--simulator", action="store_true", help="Rehearse on one simulated GPU, and never on the real driver.")
    add("--simulated-node", type=Path, metavar="FOLDER", help="Rehearse on the simulated node in that folder.")
    arguments = parser.parse_args(argv)
    if arguments.simulated_node and not (arguments.simulated_node / "node.json").is_file():
        parser.error(f"{arguments.simulated_node} holds no simulated node")
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
        if any(arguments.folder.iterdir()):
            parser.error(f"{arguments.folder} is not empty")
        (arguments.folder / "summary.txt").touch()
    except OSError as error:
        parser.error(f"{arguments.folder}: {error.strerror}")
    return arguments


def _attempt(step: Step, session: Session, seconds: float) -> tuple[str, str]:
    """The outcome, and why."""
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
    except Exception as error:  # a surprise in one step must not cost the others their turn on the card
        session.results.log(traceback.format_exc())
        return "failed", repr(error)
    return "passed", ""


def run_steps(steps: Sequence[Step], session: Session, seconds: float) -> bool:
    results, deadline = session.results, time.monotonic() + seconds
    stopped: list[int] = []

    def stop(number: int, _: object) -> None:
        stopped.append(number)
        if signal.getitimer(signal.ITIMER_REAL)[0]:  # a step is running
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
            session.lines.append(f"stuck in the driver, past SIGKILL: pids {stuck}")
        session.lines += kernel_log.keep(session)
        took = time.monotonic() - began
        results.steps[step.name] = {"outcome": outcome, "reason": reason, "seconds": took, **session.notes}
        results.steps[step.name]["ended_at"] = time.time()  # tells which recorded calls are this step's
        if outcome != "not run" or step is steps[-1]:
            results.save()
        results.say(printable(f"{step.name}: {outcome} ({took:.1f} s){reason and ': '}{reason}"))
        for line in session.lines:
            results.say(f"    {printable(line)}")
    return all(step["outcome"] in ("passed", "skipped") for step in results.steps.values())


def _about(simulated: bool) -> dict[str, str]:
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
