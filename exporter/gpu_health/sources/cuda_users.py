"""Finds in procfs the processes that a GPU reset or a reboot would harm. This works while the driver hangs."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from gpu_health.common.files import read_text
from gpu_health.common.text import printable
from gpu_health.sources import owners, stuck_processes

_OPENED_BY_CUDA = ("/dev/nvidia-uvm",)  # A program that only reads NVML does not open this file.
# The kernel cuts a process's name at 15 characters.
# These services have CUDA open at all times, and lose no work.
_SERVICES = ("nvidia-persiste", "nv-hostengine", "dcgm-exporter", "nv-fabricmanage", "nvidia-imex")
# The driver looks broken while one of these programs upgrades it, and a reboot at that moment can leave it broken.
_INSTALLERS = ("apt", "apt-get", "dpkg", "dnf", "dnf5", "yum", "rpm", "zypper", "dkms", "akmods", "nvidia-installe")


def find(procfs: Path) -> Iterator[str]:
    """Yields a clause for each process that has CUDA open or installs software. A killed process does not count."""
    for pid in stuck_processes.numbers_in(procfs):
        name = read_text(f"{procfs}/{pid}/comm").removesuffix("\n")
        is_harmless = name in (*_SERVICES, *stuck_processes.CHILD_NAMES)
        has_cuda = not is_harmless and owners.has_a_gpu_open(procfs, pid, _OPENED_BY_CUDA)
        if (has_cuda or name in _INSTALLERS) and not stuck_processes.if_dying(procfs, pid):
            yield f"pid {pid} has CUDA open" if has_cuda else f"{printable(name)} is running"
