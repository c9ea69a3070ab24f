"""Runs an external program, such as nvidia-smi, that may hang in the driver."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping

from gpu_health.common.files import memory_file

_MAX_OUTPUT_BYTES = 2**18


class ExternalCommand:
    """A running program and its output. The caller must call `close`, which frees the output."""

    def __init__(self, command: list[str], environment: Mapping[str, str], stdin: int = subprocess.DEVNULL) -> None:
        """Starts the program. Raises OSError if it can't be started."""
        with contextlib.ExitStack() as stack:
            # A stuck child would keep a pipe open, so a file is used.
            self._output = stack.enter_context(memory_file("output"))
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=stdin,
                stdout=self._output,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.pop_all()

    def kill(self) -> None:
        """Kills the program and its children, and does not wait for them."""
        with contextlib.suppress(OSError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def end_of_output(self) -> bytes:
        # The file's position is not moved, because a program that is still running writes at that position.
        output = self._output.fileno()
        return os.pread(output, _MAX_OUTPUT_BYTES, max(0, os.fstat(output).st_size - _MAX_OUTPUT_BYTES))

    def close(self) -> None:
        self._output.close()


def run_external(command: list[str], environment: Mapping[str, str], timeout: float) -> tuple[int | None, bytes]:
    """Runs the command, and returns its exit status and the end of its output.

    The status is None if the command timed out. Raises OSError if the command can't be started.
    """
    with contextlib.closing(ExternalCommand(command, environment)) as external:
        try:
            status: int | None = external.process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
            external.kill()
        return status, external.end_of_output()
