"""Runs someone else's program, which may hang in the driver."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping

from gpu_health.common.files import memory_file

_KEPT = 2**18


def run_external(command: list[str], environment: Mapping[str, str], timeout: float) -> tuple[int | None, bytes]:
    """Its exit status (None after the timeout) and the end of its output. Raises OSError if it can't start."""
    with memory_file("output") as output:  # not a pipe, which a stuck child would keep open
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
        output.seek(max(0, output.seek(0, os.SEEK_END) - _KEPT))
        return status, output.read(_KEPT)
