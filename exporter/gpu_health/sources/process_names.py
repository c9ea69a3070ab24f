"""Which programs run on the host."""

import contextlib
import os
from pathlib import Path

from gpu_health.sources.files import read_text


def running_programs(procfs: Path) -> set[str]:
    """By the names that the kernel keeps, of at most 15 characters."""
    with contextlib.suppress(OSError):
        return {read_text(procfs / pid / "comm").strip() for pid in os.listdir(procfs) if pid.isdecimal()}
    return set()
