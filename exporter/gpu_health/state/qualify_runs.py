"""Runs of `qualify` that are under way: one file each in the state folder, which counts only while it is locked.

Its first line names the GPUs, and each later line a child. A second file beside it asks the run to stop.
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
from gpu_health.sources import host
from gpu_health.state import pauses, socket_client
from gpu_health.state.folder import StateFolder, read_with_lock

_WAIT_FOR_DAEMON = 3.0  # which first ends its probes there
_LOOK_AGAIN = 0.02


class AnnouncedTarget(NamedTuple):
    gpu: Identity
    instance: str = WHOLE_GPU  # a MIG instance's UUID

    def overlaps(self, other: AnnouncedTarget) -> bool:
        return self.gpu.uuid == other.gpu.uuid and len({self.instance, other.instance} - {WHOLE_GPU}) < 2

    def is_named(self, name: str) -> bool:
        return selection.matches(self.gpu, name) or name.lower() == self.instance.lower()


class AnnouncedRun(NamedTuple):
    """As other processes see it."""

    path: Path
    targets: tuple[AnnouncedTarget, ...]
    pid: int
    in_job: bool
    facts: QualifyRun
    is_going: bool
    left_behind: tuple[int, ...]  # once it is over, the children that are still alive


class Announcement:
    """The run's own end."""

    def __init__(self, folder: StateFolder, path: Path, descriptor: int | None) -> None:
        self._folder, self._path, self._descriptor = folder, path, descriptor

    @property
    def is_known(self) -> bool:
        """False for a user who may not write to the state folder: the daemon then sees the run as a job."""
        return self._descriptor is not None

    def started(self, pid: int) -> None:
        """Call it for each child, before that makes a context."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):  # on a full disk, the daemon takes the child for a job
                os.write(self._descriptor, json.dumps([pid, _start_time(pid)]).encode() + b"\n")

    def why_stop(self) -> str:
        """What wants the GPUs, such as "a pause"; empty while the run may go on. Ask ten times a second."""
        if any(not pause.probes_only for pause in pauses.current(self._folder)):
            return "a pause"
        try:
            return printable(read_with_lock(_stop_file(self._path))[0].decode()) or "another command"
        except (OSError, ValueError):
            return ""


@contextlib.contextmanager
def announced(
    folder: StateFolder, targets: Sequence[AnnouncedTarget], seconds: float, in_job: bool = False
) -> Iterator[Announcement]:
    """Leave it once the children have ended. Raises CannotTell during a pause, or if another run has a target."""
    path = folder.path / f"qualifying-{os.urandom(8).hex()}.json"
    with contextlib.ExitStack() as stack:
        for target in targets:  # these locks also keep apart two runs of a user who may not write to the folder
            if not locks.try_device_lock(stack, "gpu-qualify", folder.path, target.instance or target.gpu.uuid):
                raise _taken(target, None)
        descriptor = None
        with contextlib.suppress(OSError):
            folder.path.mkdir(parents=True, exist_ok=True)
            descriptor = folder.write_and_lock(path, _first_line(targets, seconds, in_job))
            stack.callback(_withdraw, folder, descriptor)
        stack.enter_context(folder.announce("driver"))
        # Only now, so that of two that begin together at least one sees the other.
        for other in current(folder, tidy=True):
            shared = [ours for ours in targets if any(map(ours.overlaps, other.targets))]
            if shared and other.path != path:
                raise _taken(shared[0], other)
        announcement = Announcement(folder, path, descriptor)
        if announcement.why_stop():
            raise CannotTell("the exporter is paused, so something else needs the GPUs; `resume` ends the pause")
        socket_client.tell_of_qualify(folder, _WAIT_FOR_DAEMON)
        yield announcement


def current(folder: StateFolder, tidy: bool = False) -> list[AnnouncedRun]:
    """Those that are going, or have left a child behind. With `tidy`, the files of the others are removed."""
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
    """Ends the runs on those GPUs, or with no names all. Returns the pids that still hold them at the deadline."""

    def is_in_the_way(run: AnnouncedRun) -> bool:
        is_named = not names or any(target.is_named(name) for target in run.targets for name in names)
        return is_named and not (spare_jobs and run.in_job)

    while runs := list(filter(is_in_the_way, current(folder))):
        for run in runs:
            try:
                if run.is_going and not _stop_file(run.path).exists():
                    folder.write(_stop_file(run.path), who.encode())
            except PermissionError:  # then it is not this user's to end, and the GPUs show as busy
                return []
            except OSError:
                continue
        if time.monotonic() >= deadline:
            return [pid for run in runs for pid in run.left_behind or [run.pid]]
        time.sleep(_LOOK_AGAIN)
    return []


def _first_line(targets: Sequence[AnnouncedTarget], seconds: float, in_job: bool) -> bytes:
    # A job numbers its GPUs from 0, so its indices would name the wrong ones to anyone else.
    named = [[asdict(replace(gpu, index=None) if in_job else gpu), instance] for gpu, instance in targets]
    run = {"pid": os.getpid(), "pids_of": _pid_space(), "until": time.monotonic() + seconds, "in_job": in_job}
    return json.dumps({"targets": named, **run}).encode() + b"\n"


def _read(path: Path) -> AnnouncedRun | None:
    try:
        data, is_going = read_with_lock(path, 2**20)
        run, *children = map(json.loads, data.split(b"\n")[:-1])
        are_our_pids = run["pids_of"] == _pid_space()
        left = [pid for pid, began in children if are_our_pids and not is_going and began and _start_time(pid) == began]
        if not (is_going or left):
            return None
        targets = tuple(AnnouncedTarget(Identity(**gpu), str(instance)) for gpu, instance in run["targets"])
        pids = frozenset(int(pid) for pid, _ in children if are_our_pids)
        are_listed, is_ours = are_our_pids and host.in_host_pid_namespace(), are_our_pids and run["pid"] == os.getpid()
        facts = QualifyRun(float(run["until"]) if is_going else time.monotonic(), pids, are_listed, is_ours)
        return AnnouncedRun(path, targets, int(run["pid"]), run["in_job"], facts, is_going, tuple(left))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def _withdraw(folder: StateFolder, descriptor: int) -> None:
    os.close(descriptor)
    current(folder, tidy=True)
    socket_client.tell_of_qualify(folder, _WAIT_FOR_DAEMON)


def _taken(target: AnnouncedTarget, run: AnnouncedRun | None) -> CannotTell:
    name = printable(target.instance or target.gpu)
    if run and run.left_behind:
        return CannotTell(f"an earlier qualify has not let go of {name}: pid {run.left_behind[0]} is still there")
    return CannotTell(f"another qualify is running on {name}")


def _stop_file(path: Path) -> Path:
    return path.with_suffix(".stop")


def _pid_space() -> str:
    """A pid means something only in its boot and namespace."""
    with contextlib.suppress(OSError):
        return f"{host.boot_id()} {os.readlink('/proc/self/ns/pid')}"
    return host.boot_id()


def _start_time(pid: int) -> str:
    """Tells a process from a later one with its pid. Empty once all its threads have ended."""
    fields = read_text(f"/proc/{int(pid)}/stat").rpartition(") ")[2].split()
    return fields[19] if fields and (fields[0], fields[17]) != ("Z", "1") else ""
