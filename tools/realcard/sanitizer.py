"""The steps that run the kernels of `qualify` under NVIDIA's compute-sanitizer."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from typing import Any

from gpu_health.sources.cuda import NO_MPS
from tools.realcard import vacancy
from tools.realcard.asking import pinned_to
from tools.realcard.results import read_capped
from tools.realcard.session import Failed, Session, Skipped
from tools.realcard.stress_once import COMMANDS

# Without padding, a kernel could write past the end of one allocation into the next, and not be caught.
TOOLS = {"memcheck": ["--padding", "1024"], "initcheck": []}
# These check the barriers and the shared memory. Nobody has timed them on a card, so they have a step of their own.
SHARED_MEMORY_TOOLS: dict[str, list[str]] = {"synccheck": [], "racecheck": []}
_NAME = "compute-sanitizer"
_CHILD = (sys.executable, "-m", "tools.realcard.stress_once")
_LONGEST_LOG = 20_000


def _program(session: Session) -> str:
    if session.tools.sanitizer:
        return session.tools.sanitizer
    if session.simulated_node:
        raise Skipped(f"{_NAME} can't see a simulated GPU")
    if found := shutil.which(_NAME) or shutil.which(
        _NAME, path=f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
    ):
        return found
    raise Skipped(f"there is no {_NAME} on the PATH or in the CUDA toolkit's folder; use --sanitizer to name it")


def _has_wrong_data(answer: dict[str, Any]) -> bool:
    return any(part.get("wrong") or part.get("odd") for part in answer.values() if isinstance(part, dict))


def judge(log: str, output: str, exit_status: int) -> None:
    """Raises Failed or Skipped unless the sanitizer's run was clean.

    The sanitizer can exit with 0 without checking anything. A clean run therefore needs a summary with no errors, and
    an answer to each command.
    """
    messages = [json.loads(line) for line in output.splitlines() if line.startswith('{"kind":')]
    # The first answer only says that cuInit worked.
    answers = [message["answer"] for message in messages if message["kind"] == "answered"][1:]
    first_line = next((line.strip("= ") for line in log.splitlines() if re.search(r"[a-z]", line)), "its log is empty")
    if "Device not supported" in log:
        raise Skipped(f"{_NAME} doesn't support this device")
    if not messages:
        raise Skipped(f"{_NAME} could not start a program here: {first_line}")
    if not (summary := re.search(r"(?:ERROR|RACECHECK) SUMMARY: (\d+) (?:error|hazard)", log)):
        raise Failed(f"{_NAME} gave no summary: {first_line}")
    if int(summary[1]):
        raise Failed(f"{_NAME} counts {summary[1]} errors; its log begins with: {first_line}")
    if any(map(_has_wrong_data, answers)):
        raise Failed("a pass found wrong data")
    if exit_status or len(answers) != len(COMMANDS):
        raise Failed(f"the child answered {len(answers)} of {len(COMMANDS)} commands; the exit status is {exit_status}")


def run_sanitizer(session: Session, tools: dict[str, list[str]]) -> None:
    program = _program(session)
    for tool, flags in tools.items():
        _, (uuid, *_) = vacancy.find(session)
        log = session.new_path("log")
        log.touch()
        command = [program, "--tool", tool, *flags, "--log-file", str(log), *_CHILD]
        try:
            finished = session.run(command, NO_MPS | pinned_to(uuid))
        finally:
            session.notes[tool] = read_capped(log, _LONGEST_LOG)
        judge(read_capped(log), finished.output, finished.status)
        session.lines.append(f"{tool}: each pass ran, with no error")
