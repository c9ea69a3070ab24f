"""Whose process is that? Command lines are never read: they hold secrets, and reading one can hang.

Is a pid that the driver lists the process that our procfs shows under that number?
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

from gpu_health.children.channel import PROBE_NAME
from gpu_health.common.files import read_text
from gpu_health.common.text import printable
from gpu_health.common.threads import start_thread
from gpu_health.model.facts import Owner
from gpu_health.sources import host
from gpu_health.sources.host import parse_cgroup
from gpu_health.sources.machine import is_wsl

# From this version, the module gives each pid as its caller's namespace numbers it. Before, it gives the host's.
_FIRST_THAT_TRANSLATES = (535, 113)
_GVISORS_BUILD_DATE = "Sun Jan 10 15:06:54 PST 2016"  # the same in every release
_INIT, _KTHREADD = 1, 2
_CHILD_OF_KTHREADD = re.compile(rf"^PPid:\s+{_KTHREADD}$", re.MULTILINE)
_GPU_FILES = ("/dev/nvidia", "/dev/dxg")
_MAX_OPEN_FILES = 4096  # that are looked at


class ListedPids:
    """Make a new one now and then, since another driver may have been loaded."""

    def __init__(self, procfs: Path, sysfs: Path) -> None:
        self._procfs = procfs
        self._is_hosts = host.sees_host_processes(procfs)
        self._is_gvisor = _GVISORS_BUILD_DATE in read_text(procfs / "version")
        version = tuple(map(int, re.findall(r"\d+", host.module_version(procfs, sysfs))))
        if is_wsl(procfs):  # the list comes from Windows
            self._numbers_agree = False
        elif version and version < _FIRST_THAT_TRANSLATES:
            self._numbers_agree = self._is_hosts
        else:
            self._numbers_agree = not host.is_of_an_outer_namespace(procfs)

    def is_that_process(self, pid: int) -> bool:
        """In doubt, it is only if that process has a GPU's file open."""
        if self._is_gvisor or self._is_kernel_thread(pid):  # under gVisor, one pid stands for all of the sandbox
            return False
        # Pid 1 may be a container's job, or what a sandbox that we don't know gives for all of its work.
        return (self._numbers_agree and pid != _INIT) or self._has_a_gpu_open(pid)

    def is_that_host_process(self, pid: int) -> bool:
        """For a pid from the kernel log, which always gives the host's numbers."""
        return self._is_hosts or self._has_a_gpu_open(pid)

    def _is_kernel_thread(self, pid: int) -> bool:
        status = f"{self._procfs}/{pid}/status"
        return self._is_hosts and (pid == _KTHREADD or bool(_CHILD_OF_KTHREADD.search(read_text(status))))

    def _has_a_gpu_open(self, pid: int) -> bool:
        """Only the links are read, so this never waits for the driver. Another user's can't be read."""
        with contextlib.suppress(OSError), os.scandir(f"{self._procfs}/{pid}/fd") as links:
            for link in itertools.islice(links, _MAX_OPEN_FILES):
                with contextlib.suppress(OSError):  # it was closed meanwhile
                    if os.readlink(link).startswith(_GPU_FILES):
                        return True
        return False


MPS_SERVER = "nvidia-cuda-mps"  # the kernel cuts names at 15 characters

_UID = re.compile(r"^Uid:\s+(\d{1,10})", re.MULTILINE)
_MAX_USERS = 4096


def is_probe(pid: int, daemon_uid: int = 0) -> bool:
    status = read_text(f"/proc/{pid}/status")
    return status.startswith(f"Name:\t{PROBE_NAME}\n") and may_be_ours(status, daemon_uid)


def may_be_ours(status: str, daemon_uid: int) -> bool:
    """Anyone can take our children's names, so those count only for root, our own user and the daemon's user.

    `status` is the text of the process's file of that name in procfs.
    """
    uid = _UID.search(status)
    return uid is not None and int(uid[1]) in (0, os.getuid(), daemon_uid)


class UserNames:
    """A directory server can take for ever, so a thread asks, and the uid stands in meanwhile."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._asking: threading.Thread | None = None

    def __call__(self, uid: int) -> str | None:
        if uid not in self._names and not (self._asking and self._asking.is_alive()):
            if len(self._names) >= _MAX_USERS:
                self._names.clear()
            with contextlib.suppress(OSError):  # with no thread to spare, the next poll asks again
                self._asking = start_thread(lambda: self._look_up(uid))
                self._asking.join(0.02)
        return self._names.get(uid)

    def _look_up(self, uid: int) -> None:
        try:
            self._names[uid] = printable(pwd.getpwuid(uid).pw_name)
        except (KeyError, OverflowError):
            self._names[uid] = str(uid)


class Holder(NamedTuple):
    """What procfs says of a pid that the driver lists."""

    owner: Owner = Owner()
    is_mps_server: bool = False
    is_identified: bool = True


class Owners:
    def __init__(self, procfs: Path, sysfs: Path, names: bool, max_age: float) -> None:
        self._procfs, self._sysfs, self._names, self._max_age = procfs, sysfs, names, max_age
        self.pids = ListedPids(procfs, sysfs)
        self._user_name = UserNames()
        self._known: dict[int, Holder] = {}
        self._known_since = time.monotonic()

    def __call__(self, pid: int) -> Holder:
        """A process that we can't read or identify has an empty owner."""
        if (now := time.monotonic()) - self._known_since > self._max_age:  # pids are reused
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
