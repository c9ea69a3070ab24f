"""Runs a command that may take longer than a health check: the test of `require-pass`, or a GPU reset.

The command runs in its own session, because Slurm kills the health check's process group after 60 s.

One file describes the latest run. The hook writes the first line. The shell that starts the command adds a line with
the command's pid, and a line with the exit status when the command ends. That shell holds a lock on the file, so the
lock shows whether the command is still running.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_health.common.errors import BadSetting
from gpu_health.state.folder import StateFolder, read_with_lock

TIMED_OUT = 124  # the exit status of the `timeout` program when the time runs out
# `timeout` gives the command its own process group. It passes SIGTERM on to the whole group, and sends SIGKILL 3 s
# later. Standard output is the file of the run, so closing it releases the lock.
# If a signal ends the command or `timeout`, the rest of the group is killed. Otherwise a reset could go on after its
# pause has ended, or after its record says that it has ended.
_SHELL = (
    'timeout --kill-after=3 "$@" >&2 & echo $!; wait $!; status=$?; '
    '[ "$status" -le 128 ] || kill -s KILL -- -$! 2>/dev/null; echo $status; exec >/dev/null 2>&1'
)


class BackgroundRun(NamedTuple):
    """One run of a command."""

    command: str  # for the test, as `require-pass` gives it
    fault: float  # the Unix time of the last fault that was seen before this run
    boot_id: str
    began: float
    tries: int  # the number of runs in this drain and this boot, including this run
    is_running: bool = False
    pid: int | None = None
    status: int | None = None  # the exit status; None while the command runs, or if its shell was killed too


class FollowUp(NamedTuple):
    """A command to run as soon as a background command has ended."""

    command: Sequence[str]
    after_a_failure: bool  # whether it also runs if the exit status is not 0

    def as_shell(self) -> str:
        condition = "" if self.after_a_failure else '[ "$status" = 0 ] && '
        return f"{condition}exec {shlex.join(self.command)}"


class BackgroundRunner:
    """Starts and stops one kind of command, and reads the record of its latest run."""

    def __init__(self, folder: StateFolder, name: str) -> None:
        self._folder, self._name, self._path = folder, name, folder.path / f"slurm-{name}"
        self.log: Path = folder.path / f"slurm-{name}.log"

    def last(self) -> BackgroundRun | None:
        """Returns the latest run, or None if there is no readable record."""
        try:
            data, is_running = read_with_lock(self._path)
            first, *later = data.split(b"\n")[:-1]
            command, fault, boot_id, began, tries = json.loads(first)
            return BackgroundRun(
                str(command), float(fault), str(boot_id), float(began), int(tries), is_running, *map(int, later)
            )
        except (OSError, ValueError, TypeError, RecursionError):
            return None

    def ended_at(self, run: BackgroundRun) -> float:
        """Returns the Unix time at which the latest run ended. If its shell was killed, the answer is now."""
        with contextlib.suppress(OSError):
            if run.status is not None:
                return max(run.began, min(self._path.lstat().st_mtime, time.time()))
        return time.time()

    def start(
        self,
        run: BackgroundRun,
        command: Sequence[str],
        environment: Mapping[str, str],
        timeout: float,
        follow_up: FollowUp | None = None,
    ) -> None:
        """Starts the command in the background, and replaces the record and the log of the previous run."""
        script = f"{_SHELL}; {follow_up.as_shell()}" if follow_up else _SHELL
        try:
            with contextlib.ExitStack() as stack:
                log = self._folder.write_and_lock(self.log, b"")
                stack.callback(os.close, log)
                record = self._folder.write_and_lock(self._path, json.dumps(run[:5]).encode() + b"\n")
                stack.callback(os.close, record)
                subprocess.Popen(
                    ["/bin/sh", "-c", script, f"gpu-health-{self._name}", f"{timeout:f}", *command],
                    stdin=subprocess.DEVNULL,
                    stdout=record,
                    stderr=log,
                    env=environment,
                    cwd="/",
                    start_new_session=True,
                )
        except OSError as error:
            raise BadSetting(f"{run.command} can't be started: {self._folder.path}: {error.strerror}") from None

    def end(self, deadline: float) -> bool:
        """Stops a running command, and waits until it has ended or the deadline has passed.

        Returns whether a command was running.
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
        """Deletes the record of the latest run. The record of a running command is kept, because `end` needs it."""
        if not ((run := self.last()) and run.is_running):
            with contextlib.suppress(OSError):
                self._path.unlink()
