"""For how long a limit on CPU, such as a pod's or a unit's, has kept our processes from running."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from gpu_health.sources.files import read_text


class CpuLimit:
    """Counts from when it is made. The limit may be that of our own cgroup, or of one above it."""

    def __init__(self, procfs: Path, sysfs: Path) -> None:
        self._before = {folder: _throttled_periods(folder) for folder in _own_cgroups(procfs, sysfs)}

    def seconds_lost(self) -> float:
        """The quota's part of a throttled period is not lost, so a process that spins for ever still uses up time."""
        lost = (max(0, _throttled_periods(folder) - count) * _wait(folder) for folder, count in self._before.items())
        return max(lost, default=0)


def _own_cgroups(procfs: Path, sysfs: Path) -> Iterator[Path]:
    """A container may have its own cgroup mounted as the root, so that the others don't exist."""
    for controllers, path in re.findall(r"^\d+:([^:\n]*):/(.*)", read_text(procfs / "self/cgroup"), re.MULTILINE):
        if not controllers or "cpu" in controllers.split(","):
            root = sysfs / "fs/cgroup" / ("cpu" if controllers else "")
            yield from (root / each for each in (Path(path), *Path(path).parents))


def _throttled_periods(folder: Path) -> int:
    found = re.search(r"^nr_throttled (\d+)", read_text(folder / "cpu.stat"), re.MULTILINE)
    return int(found[1]) if found else 0


def _wait(folder: Path) -> float:
    """The seconds of a period that are beyond its quota. The first file is cgroup v2's, and the others v1's."""
    text = " ".join(read_text(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    found = re.fullmatch(r"\s*(\d+)\s+(\d+)\s*", text)
    return max(0, int(found[2]) - int(found[1])) / 1e6 if found else 0
