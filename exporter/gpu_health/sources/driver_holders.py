"""Finds the children of other commands and daemons that still have the driver open, so that they can be named."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from gpu_health.common.files import read_text
from gpu_health.common.threads import run_each
from gpu_health.sources import owners, stuck_processes

_PROCFS = Path("/proc")
_LIBRARY = re.compile(rb"/lib(cuda|nvidia-ml)\.so")
# Reading the memory map or the command line of a process can hang while that process is stuck in the driver.
_READ_TIMEOUT = 0.5


class DriverHolder(NamedTuple):
    """A child process that has the driver open."""

    pid: int
    name: str
    uid: int
    parent: int
    is_suspended: bool
    is_certain: bool  # False if the process is another user's, and this user may not look at its files


def find(names: Collection[str], is_announced: Callable[[int], bool], daemon_uid: int) -> list[DriverHolder]:
    """Returns the processes with one of these names that have the driver open, and whose parent has announced that.

    `is_announced` gets the parent's pid as the parent itself sees it. Any user can take a name and announce, so the
    process of an untrusted user must really have the driver's library or a device file open.
    """
    found = []
    for pid in stuck_processes.numbers_in(_PROCFS):
        name = read_text(f"{_PROCFS}/{pid}/comm").removesuffix("\n")
        if name not in names:
            continue
        status = read_text(f"{_PROCFS}/{pid}/status")
        parent = _numbers(status, "PPid")[0]
        parents_own_pid = _numbers(read_text(f"{_PROCFS}/{parent}/status"), "NSpid")[-1] or parent
        if not (parent and is_announced(parents_own_pid)):
            continue
        if stuck_processes.if_dying(_PROCFS, pid):  # It has no memory map any more, but may not have left the driver.
            holds: bool | None = True
        elif "\nState:\tZ" in status:
            holds = False
        else:
            holds = owners.has_trusted_user(status, daemon_uid) or _has_the_driver_open(pid)
        if holds is not False:
            uid = _numbers(status, "Uid")[0]
            found.append(DriverHolder(pid, name, uid, parent, owners.is_suspended(pid), is_certain=bool(holds)))
    return found


def command_of(pid: int, known: Collection[str]) -> str:
    """Returns the first of the known words in a process's command line, or an empty string.

    The rest of the line is never returned, because it can hold secrets.
    """
    line = run_each(lambda pid: read_text(f"{_PROCFS}/{pid}/cmdline"), [pid], _READ_TIMEOUT).get(pid) or ""
    return next((word for word in line.split("\0") if word in known), "")


def _has_the_driver_open(pid: int) -> bool | None:
    """Returns None if that can't be seen."""
    return owners.has_a_gpu_open(_PROCFS, pid) or run_each(_has_the_library, [pid], _READ_TIMEOUT).get(pid)


def _has_the_library(pid: int) -> bool | None:
    with contextlib.suppress(OSError), open(f"{_PROCFS}/{pid}/maps", "rb") as maps:
        return any(map(_LIBRARY.search, maps))
    return None


def _numbers(status: str, key: str) -> list[int]:
    """Returns the numbers in one line of /proc/PID/status, or one 0 if there is no such line."""
    found = re.search(rf"^{key}:((?:\s\d+)+)$", status, re.MULTILINE)
    return list(map(int, found[1].split())) if found else [0]
