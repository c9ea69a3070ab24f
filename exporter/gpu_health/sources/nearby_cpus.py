"""Moves a process to the CPUs beside a card, so that the memory that it then pins is beside the card too."""

import contextlib
import os
from pathlib import Path

from gpu_health.sources.files import read_text


def move_near(pid: int, pci_address: str, sysfs: Path) -> None:
    """A copy that crosses to the other socket can be slower, and would make a healthy card look degraded.

    It stays where it is if sysfs doesn't say, or if none of those CPUs is ours to use.
    """
    with contextlib.suppress(OSError, ValueError):
        mask = int(read_text(sysfs / "bus/pci/devices" / pci_address / "local_cpus").replace(",", ""), 16)
        os.sched_setaffinity(pid, {cpu for cpu in os.sched_getaffinity(0) if mask >> cpu & 1})
