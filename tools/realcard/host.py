"""Prints the files of procfs and sysfs that a verdict depends on, so that a replay can restore them.

Usage: python -m tools.realcard.host PROCFS SYSFS [PID...]

This runs as a separate process, because reading a file of a faulty PCI device may block forever.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

_PROC_FILES = ("2/comm", "driver/nvidia/version", "driver/nvidia/params", "sys/kernel/osrelease")
_DEVICE_FILES = (
    *("vendor", "device", "class", "boot_vga", "numa_node"),
    *("max_link_width", "max_link_speed", "current_link_width", "current_link_speed"),
)
_NVIDIA = "0x10de"


def capture(procfs: Path, sysfs: Path, pids: list[str]) -> dict[str, Any]:
    """Returns the folders, files and links that describe the driver, NVIDIA's PCI devices and these processes."""
    folders: list[str] = []
    files: dict[str, str] = {}
    links: dict[str, str] = {}
    sysfs = sysfs.resolve()

    def copy(source: Path, name: str) -> None:
        with contextlib.suppress(OSError):
            files[name] = source.read_text(errors="replace")

    def in_sys(path: Path) -> str:
        return f"sys/{path.relative_to(sysfs)}"

    for name in (*_PROC_FILES, *(f"{pid}/comm" for pid in pids)):
        copy(procfs / name, f"proc/{name}")
    copy(sysfs / "module/nvidia/version", "sys/module/nvidia/version")
    bus = sysfs / "bus/pci/devices"
    if bus.is_dir():
        folders.append(in_sys(bus))
    for entry in sorted(bus.glob("*")):
        with contextlib.suppress(OSError, ValueError):
            if (entry / "vendor").read_text().strip() != _NVIDIA:
                continue
            device = entry.resolve()
            for folder in (device, device.parent):  # The parent is the PCIe port that the card is plugged into.
                for name in _DEVICE_FILES:
                    copy(folder / name, in_sys(folder / name))
            for link in filter(Path.is_symlink, (entry, device / "driver", device / "physfn")):
                links[in_sys(link)] = os.readlink(link)
    return {"folders": folders, "files": files, "links": links}


if __name__ == "__main__":
    print(json.dumps(capture(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])))
