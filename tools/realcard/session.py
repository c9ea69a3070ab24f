"""What all steps share: the command that starts the exporter, and the list of processes that a step has started.

The kit's main process never loads the driver, and no child inherits its standard output. A child that hangs therefore
can't block the kit.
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
GRACE = 2.0  # the seconds to wait for a process to end by itself, and again after SIGKILL

_PR_SET_PDEATHSIG = 1

T = TypeVar("T")


class Skipped(Exception):
    """Raised when a step can't or must not run on this machine."""


class Failed(Exception):
    """Raised when a step sees an unexpected result."""


class Finished(NamedTuple):
    """The exit status and the standard output of a command."""

    status: int
    output: str


class Tools(NamedTuple):
    """The paths of the machine's own programs, if the user has named them."""

    python: str | None = None  # a Python that has PyTorch
    sanitizer: str | None = None


def wait_for(read: Callable[[], T], seconds: float) -> T:
    """Calls `read` until its result is true or the time is up, and returns the last result."""
    deadline = time.monotonic() + seconds
    while not (result := read()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result


def _stop_with_the_kit() -> None:
    """Makes this child get SIGINT when the kit dies, so that no daemon goes on probing after the kit is killed."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGINT))


class Session:
    """One run of the kit: its options, its results, and the processes of the current step."""

    def __init__(
        self, results: Results, scratch: Path, simulated_node: Path | None, quick: bool, reserved: bool, tools: Tools
    ) -> None:
        self.results, self.scratch, self.quick = results, scratch, quick
        self.simulated_node, self.reserved, self.tools = simulated_node, reserved, tools
        self.launcher = launcher(simulated_node) if simulated_node else Launcher()
        # The UUIDs that CUDA lists under the kit's CUDA_VISIBLE_DEVICES. This is None until a step needs them.
        self.visible: list[str] | None = None
        self.procfs, self.sysfs = ((simulated_node or Path("/")) / name for name in ("proc", "sys"))
        self.notes: dict[str, Any] = {}  # the current step's figures, for results.json
        self.lines: list[str] = []  # the current step's lines, for the summary
        self._numbers = itertools.count()
        self._started: list[tuple[subprocess.Popen[bytes], str, list[Path]]] = []
        # The site's settings are dropped, because they could allow probes on GPUs in use. CUDA's cache is turned off,
        # because it would leave files in the home folder.
        dropped = ("GPU_HEALTH_", "NOTIFY_SOCKET", FOLDER_VARIABLE)
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        self._environment |= {"CUDA_CACHE_DISABLE": "1", "PYTHONUNBUFFERED": "1", "TMPDIR": str(scratch)}
        if simulated_node:
            self._environment[FOLDER_VARIABLE] = str(simulated_node)

    def variables(self, *names: str) -> dict[str, str]:
        """Returns those of the named environment variables that the kit's processes get."""
        return {name: self._environment[name] for name in names if name in self._environment}

    def new_path(self, suffix: str) -> Path:
        return self.scratch / f"{next(self._numbers)}.{suffix}"

    def new_calls_file(self) -> Path:
        self.results.call_files.append(self.new_path("calls"))
        return self.results.call_files[-1]

    def python_command(self, calls: Path | None = None) -> list[str]:
        """Returns the command that starts the exporter, without any flags.

        If `calls` is given, the driver's answers are recorded there.
        """
        plain = ["gpu_health.simulator", str(self.simulated_node)] if self.simulated_node else ["gpu_health"]
        return [sys.executable, "-m", *(["tools.realcard.recorded", str(calls)] if calls else plain)]

    def path_flags(self) -> list[str]:
        """Returns the flags that make the exporter read the simulated node's files, if the node is simulated."""
        node = self.simulated_node
        paths = [f"--path.procfs={self.procfs}", f"--path.sysfs={self.sysfs}", f"--kmsg.path={node}/kmsg"]
        return paths if node else []

    def program(self, calls: Path | None = None) -> list[str]:
        return [*self.python_command(calls), *self.path_flags()]

    def exporter(self, *arguments: str, calls: Path | None = None) -> list[str]:
        """Returns a command of the exporter with a new state folder, so that an installed daemon is not disturbed."""
        return [*self.program(calls), f"--state.dir={self.new_path('state')}", *arguments]

    def start(
        self, command: Sequence[str], environment: Mapping[str, str] = {}, piped: bool = False
    ) -> tuple[subprocess.Popen[bytes], Path, Path]:
        """Starts a process that is ended with the step. Returns it, and the files of its standard output and error."""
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
                preexec_fn=None if piped else _stop_with_the_kit,  # A helper stops by itself when its pipe closes.
            )
        self._started.append((process, shlex.join(command), [output, errors]))
        return process, output, errors

    def run(self, command: Sequence[str], environment: Mapping[str, str] = {}) -> Finished:
        process, output, _ = self.start(command, environment)
        return Finished(process.wait(), read_capped(output))

    def end_processes(self) -> list[int]:
        """Ends the step's remaining processes, and logs every command. Returns the pids that survived SIGKILL."""

        def running() -> list[subprocess.Popen[bytes]]:
            return [process for process, _, _ in self._started if process.poll() is None]

        for process in running():
            with contextlib.suppress(OSError):
                if process.stdin:  # A helper stops when its input closes, and first lets its kernel finish.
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
