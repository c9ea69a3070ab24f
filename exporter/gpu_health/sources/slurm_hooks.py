"""Reads whether the Slurm hooks work.

A hook exits with status 0 even when it could not check the GPUs, so a broken hook looks fine to Slurm. Each hook
therefore keeps a file in the state folder. The file is empty after a good run. After a bad run it holds one line that
says what went wrong.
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
NOT_STARTED = "the exporter did not start"  # the first words of the line that slurm/run-hook writes
_PROBLEM_MAX_AGE = 3600.0  # An older problem is ignored, because Slurm may no longer call that hook.
_READ_INTERVAL = 2.0


def file_name(hook: str) -> str:
    return f"slurm-{hook}.trouble"


def read_status(folder: Path, unix_now: float) -> SourceStatus | None:
    """Returns the first recent problem of any hook, or a good status if a hook's last run was good.

    Returns None if there is neither, as on a node where no hook has run.
    """
    status = None
    for hook in HOOKS:
        with contextlib.suppress(OSError):
            file = os.lstat(path := folder / file_name(hook))
            if not file.st_size:
                status = SourceStatus(True)
            elif unix_now - file.st_mtime < _PROBLEM_MAX_AGE:
                return SourceStatus(False, printable(f"{hook}: {read_text(path, 1024).strip()}", 400))
    return status


class SlurmHooks:
    """Caches the status of the hooks, so that their files are not read for every snapshot."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._next_read_at = 0.0
        self._status: SourceStatus | None = None

    def read(self, now: float) -> SourceStatus | None:
        if now >= self._next_read_at:
            self._status, self._next_read_at = read_status(self._folder, time.time()), now + _READ_INTERVAL
        return self._status
