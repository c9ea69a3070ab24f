"""What /proc says of a process and its descendants."""

import contextlib
import os
import time
from pathlib import Path


def _read(pid: int, name: str) -> str:
    """Empty once the process is gone."""
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def _entries(pid: int, name: str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(f"/proc/{pid}/{name}")
    return []


def _number(pid: int, name: str, key: str) -> int:
    return int((_read(pid, name).partition(f"\n{key}:")[2] or "0").split()[0])


def _stat(pid: int) -> list[str]:
    """From the third field, the state, on."""
    return _read(pid, "stat").rpartition(") ")[2].split()


def alive(pid: int) -> bool:
    return _stat(pid)[:1] not in ([], ["Z"])


def command(pid: int) -> str:
    return _read(pid, "cmdline")


def children(pid: int) -> list[int]:
    lists = (_read(pid, f"task/{thread}/children") for thread in _entries(pid, "task"))
    return [int(child) for each in lists for child in each.split()]


def family(pid: int) -> list[int]:
    return [pid, *(each for child in children(pid) for each in family(child))]


def threads(pid: int) -> int:
    return len(_entries(pid, "task"))


def descriptors(pid: int) -> int:
    return len(_entries(pid, "fd"))


def pss_mib(pid: int) -> float:
    return _number(pid, "smaps_rollup", "Pss") / 1024


def heap_mib(pid: int) -> float:
    """Unlike PSS, this doesn't move when other processes map the same libraries."""
    return _number(pid, "status", "RssAnon") / 1024


def peak_rss_mib(pid: int) -> float:
    return _number(pid, "status", "VmHWM") / 1024


def cpu_seconds(pid: int) -> float:
    """Of all its threads, past and present, to the nanosecond."""
    try:
        return time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid(3) gives
    except OSError:
        return 0


def ended_children_cpu_seconds(pid: int) -> float:
    return sum(map(int, _stat(pid)[13:15])) / os.sysconf("SC_CLK_TCK")
