"""Runs an external program, such as nvidia-smi, that may hang in the driver."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping

from gpu_health.common.files import memory_file

_MAX_OUTPUT_BYTES = 2**18


def run_external(command: list[str], environment: Mapping[str, str], timeout: float) -> tuple[int | None, bytes]:
    """Runs the command, and returns its exit status and the end of its output.

    The status is None if the command timed out. Raises OSError if the command can't be started.
    """
    with memory_file("output") as output:  # A stuck child would keep a pipe open, so a file is used.
        child = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            status: int | None = child.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
        output.seek(max(0, output.seek(0, os.SEEK_END) - _MAX_OUTPUT_BYTES))
        return status, output.read(_MAX_OUTPUT_BYTES)
