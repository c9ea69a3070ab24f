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
        os.sched_setaffinity(pid, _ours_near(pci_address, sysfs))


def can_move_near(pci_address: str, sysfs: Path) -> bool:
    """False only if the card's CPUs are known, and none is ours."""
    with contextlib.suppress(ValueError):
        return bool(_ours_near(pci_address, sysfs))
    return True


def _ours_near(pci_address: str, sysfs: Path) -> set[int]:
    """Raises ValueError if sysfs doesn't say."""
    mask = int(read_text(sysfs / "bus/pci/devices" / pci_address / "local_cpus").replace(",", ""), 16)
    return {cpu for cpu in os.sched_getaffinity(0) if mask >> cpu & 1}
