"""What the steps share: how to start the exporter here, and the processes that they started.

This process never loads the driver, and gives no child its own output, so nothing that hangs can hold it.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gpu_health.children.launcher import Launcher
from gpu_health.simulator.node import launcher
from gpu_health.simulator.world import FOLDER_VARIABLE
from tools.realcard.results import Results, read_capped

ROOT = Path(__file__).resolve().parents[2]
GRACE = 2.0  # for a process to end by itself, and again after SIGKILL

_PR_SET_PDEATHSIG = 1

T = TypeVar("T")


class Skipped(Exception):
    """The step can't or mustn't be done here."""


class Failed(Exception):
    """The step saw something other than it expected."""


class Finished(NamedTuple):
    status: int
    output: str


class Tools(NamedTuple):
    """The machine's own programs, where the user has named them."""

    python: str | None = None  # one that has PyTorch
    sanitizer: str | None = None


def wait_for(read: Callable[[], T], seconds: float) -> T:
    """The first true result of `read`, or its last."""
    deadline = time.monotonic() + seconds
    while not (result := read()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result


def _stop_with_the_kit() -> None:
    """Even if the kit is killed, no daemon of its own may go on probing."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGINT))


class Session:
    def __init__(
        self, results: Results, scratch: Path, simulated_node: Path | None, quick: bool, reserved: bool, tools: Tools
    ) -> None:
        self.results, self.scratch, self.quick = results, scratch, quick
        self.simulated_node, self.reserved, self.tools = simulated_node, reserved, tools
        self.launcher = launcher(simulated_node) if simulated_node else Launcher()
        self.visible: list[str] | None = None  # what CUDA lists under our CUDA_VISIBLE_DEVICES, once it was asked
        self.procfs, self.sysfs = ((simulated_node or Path("/")) / name for name in ("proc", "sys"))
        self.notes: dict[str, Any] = {}  # what the current step has found
        self.lines: list[str] = []  # and what it has to say in the summary
        self._numbers = itertools.count()
        self._started: list[tuple[subprocess.Popen[bytes], str, list[Path]]] = []
        # A site's settings could allow probes on GPUs in use, and the JIT's cache would be left in the home folder.
        dropped = ("GPU_HEALTH_", "NOTIFY_SOCKET", FOLDER_VARIABLE)
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        self._environment |= {"CUDA_CACHE_DISABLE": "1", "PYTHONUNBUFFERED": "1", "TMPDIR": str(scratch)}
        if simulated_node:
            self._environment[FOLDER_VARIABLE] = str(simulated_node)

    def new_path(self, suffix: str) -> Path:
        return self.scratch / f"{next(self._numbers)}.{suffix}"

    def new_calls_file(self) -> Path:
        self.results.call_files.append(self.new_path("calls"))
        return self.results.call_files[-1]

    def program(self, calls: Path | None = None) -> list[str]:
        """The exporter as users run it or, given a file, with the driver's answers recorded there."""
        node = self.simulated_node
        plain = ["gpu_health.simulator", str(node)] if node else ["gpu_health"]
        paths = [f"--path.procfs={self.procfs}", f"--path.sysfs={self.sysfs}", f"--kmsg.path={node}/kmsg"]
        return [
            sys.executable,
            "-m",
            *(["tools.realcard.recorded", str(calls)] if calls else plain),
            *(paths if node else []),
        ]

    def exporter(self, *arguments: str, calls: Path | None = None) -> list[str]:
        """With a state folder of its own, so that it leaves an installed daemon alone."""
        return [*self.program(calls), f"--state.dir={self.new_path('state')}", *arguments]

    def start(
        self, command: Sequence[str], environment: Mapping[str, str] = {}, piped: bool = False
    ) -> tuple[subprocess.Popen[bytes], Path, Path]:
        """Returns the process, and the files of its standard output and error. It is ended with the step."""
        output, errors = self.new_path("out"), self.new_path("err")
        with output.open("wb") as stdout, errors.open("wb") as stderr:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**self._environment, **environment},
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else stdout,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=None if piped else _stop_with_the_kit,  # the job stops when its pipe closes
            )
        self._started.append((process, shlex.join(command), [output, errors]))
        return process, output, errors

    def run(self, command: Sequence[str], environment: Mapping[str, str] = {}) -> Finished:
        process, output, _ = self.start(command, environment)
        return Finished(process.wait(), read_capped(output))

    def end_processes(self) -> list[int]:
        """Ends what the step left, and logs all that it ran. Returns the pids that outlived SIGKILL."""

        def running() -> list[subprocess.Popen[bytes]]:
            return [process for process, _, _ in self._started if process.poll() is None]

        for process in running():
            with contextlib.suppress(OSError):
                if process.stdin:  # the job, which then lets its kernel finish
                    process.stdin.close()
                else:
                    os.killpg(process.pid, signal.SIGTERM)
        wait_for(lambda: not running(), GRACE)
        for process in running():
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        wait_for(lambda: not running(), GRACE)
        stuck = [process.pid for process in running()]
        for process, command, files in self._started:
            self.results.log(f"$ {command}\n{''.join(map(read_capped, files))}[exit status {process.returncode}]\n")
        self._started.clear()
        return stuck
