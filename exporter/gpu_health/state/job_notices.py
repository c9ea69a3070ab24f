"""Passes notices about jobs from the Slurm hooks to the daemon, as one small file for each notice.

A file is never changed, so no lock is needed. A job's files stay until the job has ended, so a daemon that restarts
learns again which jobs have the GPUs.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable

from pydantic import TypeAdapter

from gpu_health.common.files import read_text
from gpu_health.model.job_notices import JobNotice
from gpu_health.state.folder import StateFolder

MAX_NOTICES = 2000  # Only a daemon that is stopped lets this many files pile up.
_PREFIX = "slurm-notice-"
_KEPT_FOR = 30.0  # The file of a job that has ended is kept for so many seconds, until the history has its content.
_READ_AT_MOST_EVERY = 0.02  # seconds; this matters only during a flood of Xids


@functools.cache
def _format() -> TypeAdapter[JobNotice]:
    return TypeAdapter(JobNotice)


def _names(folder: StateFolder) -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(name for name in os.listdir(folder.path) if name.startswith(_PREFIX))
    return []


def _remove(folder: StateFolder, name: str) -> None:
    with contextlib.suppress(OSError):
        (folder.path / name).unlink()


def send(folder: StateFolder, notice: JobNotice, unix: float) -> None:
    """Leaves a notice for the daemon, if a daemon has ever used the folder. Raises OSError."""
    if not os.path.exists(folder.state_file):
        return
    for name in _names(folder)[:-MAX_NOTICES]:
        _remove(folder, name)
    folder.write(folder.path / f"{_PREFIX}{unix:017.6f}-{notice.job}.json", _format().dump_json(notice))


class NoticeReader:
    """Reads each notice of this boot once, and removes the files that are no longer needed."""

    def __init__(self, folder: StateFolder, boot_id: str) -> None:
        self._folder, self._boot_id = folder, boot_id
        self._read: dict[str, tuple[JobNotice | None, float]] = {}  # each file's notice, and when it was read
        self._listed_at = -_READ_AT_MOST_EVERY

    def new_notices(self, now: float) -> list[JobNotice]:
        """Returns the notices that have come since the last call, oldest first."""
        if now - self._listed_at < _READ_AT_MOST_EVERY:
            return []
        self._listed_at, known = now, self._read
        self._read = {name: known.get(name) or (self._parse(name), now) for name in _names(self._folder)}
        new = (notice for name, (notice, _) in self._read.items() if notice and name not in known)
        return sorted(new, key=lambda notice: notice.at)

    def tidy(self, is_needed: Callable[[JobNotice], bool], now: float) -> None:
        """Removes the files that were read a while ago, except those that a restarted daemon would need."""
        for name, (notice, read_at) in self._read.items():
            if self._folder.claimed and now - read_at > _KEPT_FOR and not (notice and is_needed(notice)):
                _remove(self._folder, name)

    def _parse(self, name: str) -> JobNotice | None:
        try:
            notice = _format().validate_json(read_text(self._folder.path / name))
        except ValueError:
            return None
        return notice if notice.boot_id == self._boot_id and 0 <= notice.at < 2**32 else None
