"""Finds child processes of an earlier daemon or command that are stuck in the driver.

A child is killed when its parent ends, but a call into a hung driver keeps the child alive. There is no record of such
a child if the parent was a command or was killed. So the child is found by its name, and by the flags that the kernel
sets on a dying process.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

from gpu_health.children.channel import PROBE_NAME, STRESS_NAME, WORKER_NAME
from gpu_health.common.files import read_text
from gpu_health.sources import host, owners

CHILD_NAMES = (WORKER_NAME, PROBE_NAME, STRESS_NAME)
_PF_EXITING, _PF_SIGNALED = 0x4, 0x400  # a thread's flags in the kernel
_KILL_IS_PENDING = 1 << (signal.SIGKILL - 1)


class _Thread(NamedTuple):
    state: str
    flags: int
    started: int  # in clock ticks since the boot
    pending_signals: int

    @property
    def is_dying(self) -> bool:
        """Returns whether the thread was killed or is exiting. A zombie does not count, as it has closed its files."""
        is_marked = self.flags & (_PF_EXITING | _PF_SIGNALED) or self.pending_signals & _KILL_IS_PENDING
        return self.state not in "ZX" and bool(is_marked)


class DyingProcess(NamedTuple):
    """A process that was killed or is exiting, but has not ended yet."""

    pid: int
    name: str
    started: int  # The start time, in clock ticks since boot. A later process with the same pid has another start time.

    @property
    def age(self) -> float:
        return host.process_age(self.started)


def find(procfs: Path, daemon_uid: int | None) -> list[DyingProcess]:
    """Returns the exporter's child processes that are dying, whichever daemon or command started them.

    If `daemon_uid` is None, the processes of every user are returned, although their names prove nothing.
    """
    found = []
    for pid in numbers_in(procfs):
        if read_text(f"{procfs}/{pid}/comm").removesuffix("\n") in CHILD_NAMES:
            status = read_text(f"{procfs}/{pid}/status")
            is_wanted = daemon_uid is None or owners.has_trusted_user(status, daemon_uid)
            if is_wanted and (process := if_dying(procfs, pid)):
                found.append(process)
    return found


class StuckChildren:
    """Tracks the children that were dying when this process started.

    With a healthy driver, such a child ends within seconds.
    """

    def __init__(self, procfs: Path, daemon_uid: int, patience: float, longest_probe: float) -> None:
        self._procfs, now = procfs, time.monotonic()
        # A child counts as stuck after it has been dying for `patience` seconds. A probe is killed within
        # `longest_probe` seconds of its start, so it has been dying for at least the rest of its age. Other children
        # can be killed at any age, so their time is counted from now.
        self._stuck_from = {
            process: now + patience - (max(0, process.age - longest_probe) if process.name == PROBE_NAME else 0)
            for process in find(procfs, daemon_uid)
        }

    def alive(self, *names: str) -> list[int]:
        """Returns the pids of the remaining children with one of these names, or of all if no name is given."""
        return [process.pid for process in self._remaining() if process.name in (names or CHILD_NAMES)]

    def stuck(self, name: str) -> list[int]:
        """Returns the pids of the children with this name that have been dying for too long."""
        now = time.monotonic()
        return [process.pid for process, at in self._remaining().items() if process.name == name and now >= at]

    def _remaining(self) -> dict[DyingProcess, float]:
        self._stuck_from = {
            process: at for process, at in self._stuck_from.items() if if_dying(self._procfs, process.pid) == process
        }
        return self._stuck_from


def if_dying(procfs: Path, pid: int) -> DyingProcess | None:
    """Returns the process if any of its threads is dying.

    The main thread is often a zombie already, while another thread is still in the driver.
    """
    folder = procfs / str(pid)
    threads = {number: _read_thread(folder / f"task/{number}/stat") for number in numbers_in(folder / "task")}
    if (main := threads.get(pid)) and any(thread and thread.is_dying for thread in threads.values()):
        return DyingProcess(pid, read_text(folder / "comm").removesuffix("\n"), main.started)
    return None


def _read_thread(stat: Path) -> _Thread | None:
    fields = read_text(stat).rpartition(") ")[2].split()  # fields[0] is field 3 in proc_pid_stat(5).
    with contextlib.suppress(IndexError, ValueError):
        return _Thread(fields[0], int(fields[6]), int(fields[19]), int(fields[28]))
    return None


def numbers_in(folder: Path) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdecimal())
    except OSError:
        return []
