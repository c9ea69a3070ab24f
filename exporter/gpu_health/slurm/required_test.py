"""Runs the test that a node must pass apart from the health check, whose process group Slurm kills after 60 s.

One file tells of the last trial. We write its first line, and the shell that waits for the test adds the test's pid
and then its exit status. That shell holds the file's lock, so the lock says whether the trial is running.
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

TIMED_OUT = 124  # timeout's exit status
# timeout gives the test a process group of its own, and passes a TERM on to all of that, with a KILL to follow.
_SHELL = 'timeout --kill-after=3 "$@" >&2 & echo $!; wait $!; echo $?'


class RequiredTest(NamedTuple):
    test: str  # as the settings name it
    fault: float  # when a fault was last seen before it
    boot_id: str
    began: float
    tries: int  # in this drain and boot, with this one
    is_running: bool = False
    pid: int | None = None
    status: int | None = None  # None while it runs, and if it was killed with its shell


class RequiredTestRunner:
    def __init__(self, folder: StateFolder) -> None:
        self._folder, self._path = folder, folder.path / "slurm-trial"
        self.log: Path = folder.path / "slurm-trial.log"

    def last(self) -> RequiredTest | None:
        try:
            data, is_running = read_with_lock(self._path)
            first, *later = data.split(b"\n")[:-1]
            test, fault, boot_id, began, tries = json.loads(first)
            return RequiredTest(
                str(test), float(fault), str(boot_id), float(began), int(tries), is_running, *map(int, later)
            )
        except (OSError, ValueError, TypeError, RecursionError):
            return None

    def start(
        self, trial: RequiredTest, command: Sequence[str], environment: Mapping[str, str], timeout: float
    ) -> None:
        try:
            with contextlib.ExitStack() as stack:
                log = self._folder.write_and_lock(self.log, b"")
                stack.callback(os.close, log)
                record = self._folder.write_and_lock(self._path, json.dumps(trial[:5]).encode() + b"\n")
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
            raise BadSetting(f"require-pass: it can't be started: {self._folder.path}: {error.strerror}") from None

    def end(self, deadline: float) -> bool:
        """Returns whether one was running."""
        was_running = was_told = False
        while (trial := self.last()) and trial.is_running:
            was_running = True
            with contextlib.suppress(OSError):
                # The folder is the daemon's user's, who must not choose what root kills.
                if trial.pid and not was_told and self._path.lstat().st_uid == os.geteuid():
                    os.kill(trial.pid, signal.SIGTERM)
                    was_told = True
            if time.monotonic() >= deadline:
                break
            time.sleep(0.02)
        return was_running

    def forget(self) -> None:
        """One that is running must still be found, to be ended."""
        if not ((trial := self.last()) and trial.is_running):
            with contextlib.suppress(OSError):
                self._path.unlink()
