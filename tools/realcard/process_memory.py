"""Reads from procfs how much of the host's memory a process uses."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Literal

from gpu_health.common.files import read_text

_FILES = {"Pss": "smaps_rollup", "VmHWM": "status"}


def size(pid: int, figure: Literal["Pss", "VmHWM"]) -> int:
    """Returns one of the kernel's figures in bytes, or 0 if the process has ended."""
    found = re.search(rf"^{figure}:\s+(\d+) kB", read_text(f"/proc/{pid}/{_FILES[figure]}"), re.MULTILINE)
    return 1024 * int(found[1]) if found else 0


def children(parent: int, name: str) -> list[int]:
    """Returns the pids of the children that have this name."""
    wanted = re.compile(rf"\d+ \({re.escape(name)}\) \S {parent} ")
    return [int(folder.name) for folder in Path("/proc").glob("[0-9]*") if wanted.match(read_text(folder / "stat"))]
