"""Announces each running `qualify` to other processes, through one file for each run in the state folder.

A run holds a lock on its file for as long as it runs. The file's first line names the GPUs, and each later line names
one child process. To ask the run to stop, another process creates a ".stop" file with the same base name.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

from gpu_health.common import locks
from gpu_health.common.errors import CannotTell
from gpu_health.common.files import read_text
from gpu_health.common.text import printable
from gpu_health.model import selection
from gpu_health.model.facts import WHOLE_GPU, Identity
from gpu_health.model.qualification import QualifyRun
from gpu_health.sources import host, owners
from gpu_health.state import pauses, socket_client
from gpu_health.state.folder import StateFolder, read_with_lock

_WAIT_FOR_DAEMON = 3.0  # The daemon ends its probes on the run's GPUs before it answers.
_CHECK_INTERVAL = 0.02


class AnnouncedTarget(NamedTuple):
    """A GPU or MIG instance that a run tests."""

    gpu: Identity
    instance: str = WHOLE_GPU  # a MIG instance's UUID

    def overlaps(self, other: AnnouncedTarget) -> bool:
        return self.gpu.uuid == other.gpu.uuid and len({self.instance, other.instance} - {WHOLE_GPU}) < 2

    def is_named(self, name: str) -> bool:
        return selection.matches(self.gpu, name) or name.lower() == self.instance.lower()


class AnnouncedRun(NamedTuple):
    """A run of `qualify`, as other processes see it."""

    path: Path
    targets: tuple[AnnouncedTarget, ...]
    pid: int
    in_job: bool
    facts: QualifyRun
    is_running: bool
    left_behind: tuple[int, ...]  # the children that are still alive after the run has ended


class Announcement:
    """The handle through which a run updates its own file, and learns that it must stop."""

    def __init__(self, folder: StateFolder, path: Path, descriptor: int | None) -> None:
        self._folder, self._path, self._descriptor = folder, path, descriptor

    @property
    def is_known(self) -> bool:
        """Returns whether the run's file was written.

        It is not written if the user may not write to the state folder, and the daemon then treats the run as an
        ordinary job.
        """
        return self._descriptor is not None

    def started(self, pid: int) -> None:
        """Adds a child process to the run's file. Call this before the child creates a CUDA context."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):  # If the disk is full, the daemon treats the child as an ordinary job.
                os.write(self._descriptor, json.dumps([pid, _start_time(pid)]).encode() + b"\n")

    def why_stop(self) -> str:
        """Returns what needs the GPUs, such as "a pause", or an empty string if the run may continue.

        Call this ten times a second.
        """
        if pauses.full(self._folder):
            return "a pause"
        try:
            return printable(read_with_lock(_stop_file(self._path))[0].decode()) or "another command"
        except (OSError, ValueError):
            return ""


@contextlib.contextmanager
def announced(
    folder: StateFolder, targets: Sequence[AnnouncedTarget], seconds: float, in_job: bool = False
) -> Iterator[Announcement]:
    """Announces a run during the `with` block.

    Leave the block only after the run's children have ended. Raises CannotTell during a pause, or if another run is
    testing one of the targets.
    """
    path = folder.path / f"qualifying-{os.urandom(8).hex()}.json"
    with contextlib.ExitStack() as stack:
        for target in targets:  # These locks keep two runs apart even if the user may not write to the state folder.
            if not locks.try_device_lock(stack, "gpu-qualify", folder.path, target.instance or target.gpu.uuid):
                raise _in_use_error(target, None)
        descriptor = None
        with contextlib.suppress(OSError):
            folder.path.mkdir(parents=True, exist_ok=True)
            descriptor = folder.write_and_lock(path, _first_line(targets, seconds, in_job))
            stack.callback(_withdraw, folder, descriptor)
        stack.enter_context(folder.announce("driver"))
        # Check for other runs only after the file is written. If two runs start together, at least one of them then
        # sees the other.
        for other in current(folder, tidy=True):
            shared = [target for target in targets if any(map(target.overlaps, other.targets))]
            if shared and other.path != path:
                raise _in_use_error(shared[0], other)
        announcement = Announcement(folder, path, descriptor)
        if announcement.why_stop():
            raise CannotTell("the exporter is paused, so qualify may not use the GPUs; `resume` ends the pause")
        socket_client.notify_qualify_changed(folder, _WAIT_FOR_DAEMON)
        yield announcement


def current(folder: StateFolder, tidy: bool = False) -> list[AnnouncedRun]:
    """Returns the runs that are running, or that have ended but still have a live child.

    With `tidy`, the files of all other runs are removed.
    """
    runs = []
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(folder.path)):
            if not name.startswith("qualifying-"):
                continue
            path = folder.path / name
            run = _read(path.with_suffix(".json"))
            if run and run.path == path:
                runs.append(run)
            elif tidy and not run:
                with contextlib.suppress(OSError):
                    path.unlink()
    return runs


def end(folder: StateFolder, names: Sequence[str], who: str, deadline: float, spare_jobs: bool = False) -> list[int]:
    """Asks the runs on the named GPUs to stop, or all runs if `names` is empty, and waits for them.

    Returns the pids that still hold the GPUs at the deadline. `who` is the reason that each run shows for stopping.
    With `spare_jobs`, runs inside a job are left alone.
    """

    def is_in_the_way(run: AnnouncedRun) -> bool:
        is_named = not names or any(target.is_named(name) for target in run.targets for name in names)
        return is_named and not (spare_jobs and run.in_job)

    while runs := list(filter(is_in_the_way, current(folder))):
        for run in runs:
            try:
                if run.is_running and not _stop_file(run.path).exists():
                    _ask_to_stop(folder, run, who)
            except PermissionError:  # This user may not stop the run, so the GPUs will show as busy.
                return []
            except OSError:
                continue
        if time.monotonic() >= deadline:
            return [pid for run in runs for pid in run.left_behind or [run.pid]]
        time.sleep(_CHECK_INTERVAL)
    return []


def _ask_to_stop(folder: StateFolder, run: AnnouncedRun, who: str) -> None:
    try:
        folder.write(_stop_file(run.path), who.encode())
    except OSError:  # A full disk may still take an empty file.
        folder.write(_stop_file(run.path), b"")


def _first_line(targets: Sequence[AnnouncedTarget], seconds: float, in_job: bool) -> bytes:
    # A job numbers its GPUs from 0, so its indices would mean other GPUs to a process outside the job.
    named = [[asdict(replace(gpu, index=None) if in_job else gpu), instance] for gpu, instance in targets]
    run = {"pid": os.getpid(), "pids_of": _pid_space(), "until": time.monotonic() + seconds, "in_job": in_job}
    return json.dumps({"targets": named, **run}).encode() + b"\n"


def _read(path: Path) -> AnnouncedRun | None:
    try:
        data, is_running = read_with_lock(path, 2**20)
        run, *children = map(json.loads, data.split(b"\n")[:-1])
        same_pid_space = run["pids_of"] == _pid_space()
        # The children of a suspended run end by themselves, and the run ends as soon as it is continued.
        is_running = is_running and not (same_pid_space and owners.is_suspended(int(run["pid"])))
        left = [
            pid for pid, began in children if same_pid_space and not is_running and began and _start_time(pid) == began
        ]
        if not (is_running or left):
            return None
        targets = tuple(AnnouncedTarget(Identity(**gpu), str(instance)) for gpu, instance in run["targets"])
        pids = frozenset(int(pid) for pid, _ in children if same_pid_space)
        are_listed, is_this_process = (
            same_pid_space and host.in_host_pid_namespace(),
            same_pid_space and run["pid"] == os.getpid(),
        )
        facts = QualifyRun(float(run["until"]) if is_running else time.monotonic(), pids, are_listed, is_this_process)
        return AnnouncedRun(path, targets, int(run["pid"]), run["in_job"], facts, is_running, tuple(left))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def _withdraw(folder: StateFolder, descriptor: int) -> None:
    os.close(descriptor)
    current(folder, tidy=True)
    socket_client.notify_qualify_changed(folder, _WAIT_FOR_DAEMON)


def _in_use_error(target: AnnouncedTarget, run: AnnouncedRun | None) -> CannotTell:
    name = printable(target.instance or target.gpu)
    if run and run.left_behind:
        return CannotTell(f"an earlier qualify still holds {name}: pid {run.left_behind[0]} has not ended")
    return CannotTell(f"another qualify is running on {name}")


def _stop_file(path: Path) -> Path:
    return path.with_suffix(".stop")


def _pid_space() -> str:
    """Returns an ID for this boot and pid namespace. A pid is valid only where this ID is the same."""
    with contextlib.suppress(OSError):
        return f"{host.boot_id()} {os.readlink('/proc/self/ns/pid')}"
    return host.boot_id()


def _start_time(pid: int) -> str:
    """Returns a process's start time, or an empty string once all of its threads have ended.

    The start time distinguishes the process from a later process with the same pid.
    """
    fields = read_text(f"/proc/{int(pid)}/stat").rpartition(") ")[2].split()
    return fields[19] if fields and (fields[0], fields[17]) != ("Z", "1") else ""
