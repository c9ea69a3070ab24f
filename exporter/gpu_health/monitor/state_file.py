"""Reads and writes the state file. A problem with the file is reported, and the daemon keeps running."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time

from gpu_health.common.text import printable
from gpu_health.common.threads import in_background
from gpu_health.model.facts import SourceStatus
from gpu_health.monitor.state_format import Saved, decode, encode
from gpu_health.state.folder import StateFolder

LARGEST = 4 * 2**20  # a state file of more bytes than this counts as damaged
_RETRY_AFTER = 2.0  # seconds until a failed write is tried again
_OVERDUE_AFTER = 10.0  # seconds until an unfinished write is reported as a failure

log = logging.getLogger(__name__)


def read(folder: StateFolder) -> Saved | None:
    """Returns the saved state, or None if there is no state file.

    Raises OSError if the file can't be read, and ValueError if it is damaged.
    """
    try:
        descriptor = os.open(folder.state_file, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        data = os.read(descriptor, LARGEST + 1)
    finally:
        os.close(descriptor)
    if len(data) > LARGEST:
        raise ValueError(f"the file is larger than {LARGEST >> 20} MiB")
    return decode(data)


class StateFile:
    """Loads the state file at start-up, and saves it on another thread whenever the state changes."""

    def __init__(self, folder: StateFolder, writable: bool) -> None:
        self._folder, self._writable = folder, writable
        self.status: SourceStatus | None = None
        self.errors = 0
        self._damage = ""
        self._written: Saved | None = None
        self._writing: asyncio.Future[None] | None = None
        self._began = -_RETRY_AFTER

    def load(self) -> Saved | None:
        """Returns the saved state, which may be from an earlier boot, or None if the file is missing or damaged."""
        path = self._folder.state_file
        try:
            return read(self._folder)
        except (OSError, ValueError) as error:
            self.errors += 1
            self._damage = f"{path} was damaged or unreadable ({printable(error)})"
            log.warning("the state file is damaged or unreadable; counts are rebuilt from the kernel log",
                        extra={"path": path, "error": error})  # fmt: skip
            if self._writable and self._folder.claimed:
                # The damaged file is kept, so that someone can find out what went wrong.
                with contextlib.suppress(OSError):
                    path.replace(path.with_suffix(".damaged"))
            else:
                self.status = SourceStatus(False, self._damage)
            return None

    async def save(self, saved: Saved, timeout: float, force: bool = False) -> bool:
        """Saves the state, and waits for at most `timeout` seconds. Returns whether this state is on the disk."""
        if not self._writable:
            return False
        if force and self._writing:
            await asyncio.wait([self._writing], timeout=timeout)
        now = time.monotonic()
        if self._writing:
            if now - self._began > _OVERDUE_AFTER:
                self._fail("a write has started but has not finished")
            return False
        if self._written and saved.saved_at < self._written.saved_at:  # a newer state has already been written
            return True
        failing = self.status is not None and not self.status.up
        is_current = saved == self._written and os.path.exists(self._folder.state_file)
        if not force and (now - self._began < _RETRY_AFTER if failing else is_current):
            return not failing
        self._began = now
        if not self._folder.claimed:
            self._fail(self._folder.problem)
            return False
        data = encode(saved)
        writing = self._writing = in_background(lambda: self._folder.write(self._folder.state_file, data))
        writing.add_done_callback(lambda _: self._finish(writing, saved))
        await asyncio.wait([writing], timeout=timeout)
        return self._written is saved

    def is_behind(self, saved: Saved) -> bool:
        """Says whether a write is under way and this state is not on the disk yet."""
        return self._writable and self._writing is not None and saved != self._written

    def _finish(self, writing: asyncio.Future[None], saved: Saved) -> None:
        self._writing = None
        if error := writing.exception():
            self._fail(str(error))
        else:
            self._written, self.status = saved, SourceStatus(True, self._damage)

    def _fail(self, problem: str) -> None:
        if self.status is None or self.status.up:
            self.errors += 1
        self.status = SourceStatus(False, f"the state file can't be written: {printable(problem)}")
