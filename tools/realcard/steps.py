"""The list of the kit's steps, in order. To try another command of the exporter, add a row to STEPS."""

from __future__ import annotations

import json
import re
import shutil
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tools.realcard import (
    arriving_job,
    beside_job,
    daemon,
    fields,
    nvml_calls,
    probes,
    pytorch,
    qualify,
    sanitizer,
    scenes,
    slurm_hooks,
)
from tools.realcard.session import Failed, Session, Skipped

PROGRAM_VARIABLE = "REALCARD_PROGRAM"  # This variable tells the tests marked `gpu` how to start the exporter.
_SUMMARY_LINES = 12

Action = Callable[[Session], None]


class Step(NamedTuple):
    """One row of the list of steps."""

    name: str
    seconds: float  # the step's time limit
    action: Action


def _run(session: Session, command: list[str], environment: dict[str, str] | None = None) -> None:
    finished = session.run(command, environment or {})
    session.notes["exit_status"] = finished.status
    try:
        session.notes["output"] = json.loads(finished.output)
    except ValueError:
        session.lines += [line for line in finished.output.splitlines() if line][:_SUMMARY_LINES]
    if finished.status:
        raise Failed(f"exit status {finished.status}")


def command(*arguments: str, recorded: bool = False) -> Action:
    """Returns a step that runs a command of the exporter, and fails unless the exit status is 0.

    If `recorded` is true, the driver's answers are kept in the results.
    """

    def action(session: Session) -> None:
        _run(session, session.exporter(*arguments, calls=session.new_calls_file() if recorded else None))

    return action


def _probe(session: Session) -> None:
    """Runs `probe`. The answer "can't tell" is correct for a GPU that is in use or in exclusive mode, so it passes."""
    try:
        command("probe", recorded=True)(session)
    except Failed:
        if not any(re.fullmatch(r"can't tell: (GPU [^:;]+: (in_use|exclusive)(; )?)+", line) for line in session.lines):
            raise


def _report(session: Session) -> None:
    path = session.new_path("json")
    _run(session, session.exporter("report", f"--output={path}"))
    session.notes["output"] = json.loads(path.read_bytes())


def _bundle(session: Session) -> None:
    path = session.new_path("tar.gz")
    command("bundle", f"--output={path}")(session)
    if not session.results.keep_bundle(path):
        raise Failed("the bundle is too large to keep")


def _nvidia_smi(session: Session) -> None:
    if session.simulated_node or not shutil.which("nvidia-smi"):
        raise Skipped("nvidia-smi is not installed, or the GPU is simulated")
    if exit_status := session.run(["nvidia-smi", "--query"]).status:
        raise Failed(f"exit status {exit_status}")


def _pytest(session: Session) -> None:
    # The machine's own pytest plugins and options must not affect the kit's tests.
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    environment[PROGRAM_VARIABLE] = json.dumps(session.program())
    _run(session, [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"], environment)


# The time limits add up to more than the whole run may take, so the most valuable steps come first.
STEPS = (
    Step("check", 50, command("check")),
    Step("record", 45, partial(scenes.record, name="first")),
    Step("nvidia-smi", 15, _nvidia_smi),
    Step("raw-probe", 45, probes.probe_raw),
    Step("report", 45, _report),
    Step("bundle", 30, _bundle),
    Step("prolog", 60, slurm_hooks.try_hooks),
    Step("fields", 20, fields.compare_fields),
    Step("contexts", 60, probes.time_contexts),
    Step("nvml-calls", 75, nvml_calls.time_calls),
    Step("qualify", 90, qualify.try_qualify),
    Step("job", 120, beside_job.follow_a_job),
    Step("qualify-job", 60, arriving_job.arrive_during_qualify),
    Step("doctor", 45, command("doctor", "--no-python")),
    Step("torch-doctor", 75, pytorch.try_doctor),
    Step("torch-power", 60, pytorch.measure_power),
    Step("sanitizer", 75, partial(sanitizer.run_sanitizer, tools=sanitizer.TOOLS)),
    Step("daemon", 60, daemon.try_daemon),
    Step("probe", 50, _probe),
    Step("doctor-json", 45, command("doctor", "--no-python", "--format=json", recorded=True)),
    Step("history", 15, command("history")),
    Step("explain", 15, command("explain", "79")),
    Step("pytest", 90, _pytest),
    Step("throughput", 140, beside_job.measure_throughput),
    Step("races", 120, partial(sanitizer.run_sanitizer, tools=sanitizer.SHARED_MEMORY_TOOLS)),
)
