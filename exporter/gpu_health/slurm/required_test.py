"""Runs the test that the setting `require-pass` names.

The test runs in its own session, because Slurm kills the health check's process group after 60 s.

One file describes the latest run. The hook writes the first line. The shell that starts the test adds a line with the
test's pid, and a line with the exit status when the test ends. That shell holds a lock on the file, so the lock shows
whether the test is still running.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_health.common.errors import BadSetting
from gpu_health.state.folder import StateFolder, read_with_lock

TIMED_OUT = 124  # the exit status of the `timeout` program when the time runs out
# `timeout` gives the test its own process group. It passes SIGTERM on to the whole group, and sends SIGKILL 3 s later.
_SHELL = 'timeout --kill-after=3 "$@" >&2 & echo $!; wait $!; echo $?'


class RequiredTest(NamedTuple):
    """One run of the test that a drained node must pass."""

    test: str  # the test's command, as `require-pass` gives it
    fault: float  # the Unix time of the last fault that was seen before this run
    boot_id: str
    began: float
    tries: int  # the number of runs in this drain and this boot, including this run
    is_running: bool = False
    pid: int | None = None
    status: int | None = None  # the exit status; None while the test runs, or if its shell was killed too


class RequiredTestRunner:
    """Starts and stops the required test, and reads the record of its latest run."""

    def __init__(self, folder: StateFolder) -> None:
        self._folder, self._path = folder, folder.path / "slurm-trial"
        self.log: Path = folder.path / "slurm-trial.log"

    def last(self) -> RequiredTest | None:
        """Returns the latest run, or None if there is no readable record."""
        try:
            data, is_running = read_with_lock(self._path)
            first, *later = data.split(b"\n")[:-1]
            test, fault, boot_id, began, tries = json.loads(first)
            return RequiredTest(
                str(test), float(fault), str(boot_id), float(began), int(tries), is_running, *map(int, later)
            )
        except (OSError, ValueError, TypeError, RecursionError):
            return None

    def start(self, run: RequiredTest, command: Sequence[str], environment: Mapping[str, str], timeout: float) -> None:
        """Starts the test in the background, and replaces the record and the log of the previous run."""
        try:
            with contextlib.ExitStack() as stack:
                log = self._folder.write_and_lock(self.log, b"")
                stack.callback(os.close, log)
                record = self._folder.write_and_lock(self._path, json.dumps(run[:5]).encode() + b"\n")
                stack.callback(os.close, record)
                subprocess.Popen(
                    ["/bin/sh", "-c", _SHELL, "gpu-health-trial", f"{timeout:f}", *command],
                    stdin=subprocess.DEVNULL,
                    stdout=record,
                    stderr=log,
                    env=environment,
                    cwd="/",
                    start_new_session=True,
                )
        except OSError as error:
            raise BadSetting(
                f"require-pass: the test can't be started: {self._folder.path}: {error.strerror}"
            ) from None

    def end(self, deadline: float) -> bool:
        """Stops a running test, and waits until it has ended or the deadline has passed.

        Returns whether a test was running.
        """
        was_running = was_signalled = False
        while (run := self.last()) and run.is_running:
            was_running = True
            with contextlib.suppress(OSError):
                # The daemon's user owns the folder, and must not be able to choose which process root kills. So the pid
                # is trusted only if the hook's own user owns the file.
                if run.pid and not was_signalled and self._path.lstat().st_uid == os.geteuid():
                    os.kill(run.pid, signal.SIGTERM)
                    was_signalled = True
            if time.monotonic() >= deadline:
                break
            time.sleep(0.02)
        return was_running

    def forget(self) -> None:
        """Deletes the record of the latest run. The record of a running test is kept, because `end` needs its pid."""
        if not ((run := self.last()) and run.is_running):
            with contextlib.suppress(OSError):
                self._path.unlink()
