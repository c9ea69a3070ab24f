"""Finds the Slurm job, pod and user of each process that the driver lists.

Command lines are never read here, because they can hold secrets and reading one can hang.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import pwd
import re
import threading
import time
from pathlib import Path
from typing import NamedTuple

from gpu_health.children.channel import PROBE_NAME, STRESS_NAME
from gpu_health.common.files import read_text
from gpu_health.common.text import printable
from gpu_health.common.threads import start_thread
from gpu_health.model.facts import Owner
from gpu_health.sources import host
from gpu_health.sources.host import parse_cgroup
from gpu_health.sources.machine import is_wsl

# From this version on, the kernel module reports pids as the caller's pid namespace numbers them. Older versions report
# the host's pids.
_FIRST_VERSION_WITH_LOCAL_PIDS = (535, 113)
_GVISORS_BUILD_DATE = "Sun Jan 10 15:06:54 PST 2016"  # the date in /proc/version under every release of gVisor
_INIT, _KTHREADD = 1, 2
_CHILD_OF_KTHREADD = re.compile(rf"^PPid:\s+{_KTHREADD}$", re.MULTILINE)
_GPU_FILES = ("/dev/nvidia", "/dev/dxg")
_MAX_OPEN_FILES = 4096  # the most open files of one process that are checked

MPS_SERVER = "nvidia-cuda-mps"  # The kernel cuts process names at 15 characters.

_UID = re.compile(r"^Uid:\s+(\d{1,10})", re.MULTILINE)
_MAX_USERS = 4096


class ListedPids:
    """Checks that a pid from the driver means the same process in the exporter's procfs.

    The answer depends on the driver's version. Make a new instance from time to time, because another driver may have
    been loaded.
    """

    def __init__(self, procfs: Path, sysfs: Path) -> None:
        self._procfs = procfs
        self._sees_host_processes = host.sees_host_processes(procfs)
        self._is_gvisor = _GVISORS_BUILD_DATE in read_text(procfs / "version")
        version = tuple(map(int, re.findall(r"\d+", host.module_version(procfs, sysfs))))
        if is_wsl(procfs):  # On WSL, the list of processes comes from Windows.
            self._pids_match_driver = False
        elif version and version < _FIRST_VERSION_WITH_LOCAL_PIDS:
            self._pids_match_driver = self._sees_host_processes
        else:
            self._pids_match_driver = not host.is_of_an_outer_namespace(procfs)

    def is_that_process(self, pid: int) -> bool:
        """Returns whether procfs shows, under this pid, the process that the driver means.

        If the two may number processes differently, the process must have a GPU's device file open.
        """
        if self._is_gvisor or self._is_kernel_thread(pid):  # Under gVisor, one pid stands for the whole sandbox.
            return False
        # Pid 1 is accepted only if it has a GPU open. A container's job can really be pid 1, but an unknown sandbox may
        # also report all of its processes as pid 1.
        return (self._pids_match_driver and pid != _INIT) or has_a_gpu_open(self._procfs, pid)

    def is_that_host_process(self, pid: int) -> bool:
        """Returns whether procfs shows, under this pid, the process that the kernel log means.

        The kernel log always uses the host's pids.
        """
        return self._sees_host_processes or has_a_gpu_open(self._procfs, pid)

    def _is_kernel_thread(self, pid: int) -> bool:
        status = f"{self._procfs}/{pid}/status"
        return self._sees_host_processes and (pid == _KTHREADD or bool(_CHILD_OF_KTHREADD.search(read_text(status))))


def has_a_gpu_open(procfs: Path, pid: int, prefixes: tuple[str, ...] = _GPU_FILES) -> bool:
    """Returns whether the process has a device file open whose path starts with one of the prefixes.

    Only the links in /proc/PID/fd are read, so this never waits for the driver. The links of another user's process
    can't be read, and then the answer is False.
    """
    with contextlib.suppress(OSError), os.scandir(f"{procfs}/{pid}/fd") as links:
        for link in itertools.islice(links, _MAX_OPEN_FILES):
            with contextlib.suppress(OSError):  # The process may have just closed the file.
                if os.readlink(link).startswith(prefixes):
                    return True
    return False


def is_suspended(pid: int) -> bool:
    return "\nState:\tT" in read_text(f"/proc/{pid}/status")


def is_probe(pid: int, daemon_uid: int = 0) -> bool:
    """Returns whether the process is a probe that a daemon or a command of the exporter started.

    A suspended probe doesn't count. It will not leave by itself, so it must be shown like any other process.
    """
    status = read_text(f"/proc/{pid}/status")
    return (
        status.startswith(f"Name:\t{PROBE_NAME}\n") and has_trusted_user(status, daemon_uid) and not is_suspended(pid)
    )


def is_named_like_ours(procfs: Path, pid: int) -> bool:
    """Returns whether the process has the name of a child that makes CUDA contexts. Any user can take such a name."""
    names = (read_text(f"{place}/{pid}/comm").removesuffix("\n") for place in {procfs, Path("/proc")})
    return any(name in (PROBE_NAME, STRESS_NAME) for name in names)


def has_trusted_user(status: str, daemon_uid: int) -> bool:
    """Returns whether a process belongs to root, to the current user or to the daemon's user.

    Any user can give a process the name of one of the exporter's children, so a name counts only for these users.
    `status` is the text of /proc/PID/status.
    """
    uid = _UID.search(status)
    return uid is not None and int(uid[1]) in (0, os.getuid(), daemon_uid)


class UserNames:
    """Looks up user names on a thread, because a directory server may never answer.

    A call returns None until the name is known, and the caller shows the uid instead.
    """

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._lookup_thread: threading.Thread | None = None

    def __call__(self, uid: int) -> str | None:
        if uid not in self._names and not (self._lookup_thread and self._lookup_thread.is_alive()):
            if len(self._names) >= _MAX_USERS:
                self._names.clear()
            with contextlib.suppress(OSError):  # If no thread can be started, the next poll tries again.
                self._lookup_thread = start_thread(lambda: self._look_up(uid))
                self._lookup_thread.join(0.02)
        return self._names.get(uid)

    def _look_up(self, uid: int) -> None:
        try:
            self._names[uid] = printable(pwd.getpwuid(uid).pw_name)
        except (KeyError, OverflowError):
            self._names[uid] = str(uid)


class Holder(NamedTuple):
    """What procfs says about a process that holds a GPU."""

    owner: Owner = Owner()
    is_mps_server: bool = False
    is_identified: bool = True


class Owners:
    """Finds the owner of each pid, and remembers the answers for up to `max_age` seconds."""

    def __init__(self, procfs: Path, sysfs: Path, names: bool, max_age: float) -> None:
        self._procfs, self._sysfs, self._names, self._max_age = procfs, sysfs, names, max_age
        self.pids = ListedPids(procfs, sysfs)
        self._user_name = UserNames()
        self._known: dict[int, Holder] = {}
        self._known_since = time.monotonic()

    def __call__(self, pid: int) -> Holder:
        """Returns what procfs says about the pid. The owner is empty if the process can't be read or identified."""
        if (now := time.monotonic()) - self._known_since > self._max_age:  # The kernel reuses pids.
            self._known, self._known_since = {}, now
            self.pids = ListedPids(self._procfs, self._sysfs)
        if pid in self._known:
            return self._known[pid]
        if not self.pids.is_that_process(pid):
            return self._known.setdefault(pid, Holder(is_identified=False))
        folder = f"{self._procfs}/{pid}"
        name = read_text(f"{folder}/comm").removesuffix("\n")
        job, pod = parse_cgroup(read_text(f"{folder}/cgroup"))
        owner, complete = Owner(job, pod), True
        if self._names:
            uid = _UID.search(read_text(f"{folder}/status"))
            user = self._user_name(int(uid[1])) if uid else ""
            owner = Owner(job, pod, user=user or (uid[1] if uid else ""), process=printable(name))
            complete = user is not None
        found = Holder(owner, name.startswith(MPS_SERVER))
        if complete:
            self._known[pid] = found
        return found
