"""How the Slurm hooks fare. They exit 0 over trouble of their own, so only this shows that they protect nothing.

Each hook keeps a file in the state folder: empty after a good run, else with a line that says what went wrong.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from gpu_health.common.files import read_text
from gpu_health.common.text import printable
from gpu_health.model.facts import SourceStatus

HOOKS = ("healthcheck", "prolog", "epilog")
NOT_STARTED = "the exporter did not start"  # how slurm/run-hook begins its line
_KEPT = 3600.0  # a hook that is no longer called must not complain for ever
_READ_INTERVAL = 2.0


def file_name(hook: str) -> str:
    return f"slurm-{hook}.trouble"


def read_status(folder: Path, unix_now: float) -> SourceStatus | None:
    """None on a node where no hook has run."""
    status = None
    for hook in HOOKS:
        with contextlib.suppress(OSError):
            file = os.lstat(path := folder / file_name(hook))
            if not file.st_size:
                status = SourceStatus(True)
            elif unix_now - file.st_mtime < _KEPT:
                return SourceStatus(False, printable(f"{hook}: {read_text(path, 1024).strip()}", 400))
    return status


class SlurmHooks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._due = 0.0
        self._status: SourceStatus | None = None

    def read(self, now: float) -> SourceStatus | None:
        if now >= self._due:
            self._status, self._due = read_status(self._folder, time.time()), now + _READ_INTERVAL
        return self._status
