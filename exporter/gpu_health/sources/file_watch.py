"""Waits until a descriptor is readable or a file changes, without frequent polling."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import os
import time

_IN_MODIFY, _IN_ATTRIB, _IN_MOVE_SELF = 0x2, 0x4, 0x800
_POLL_INTERVAL = 0.5
_SAFETY_INTERVAL = 5.0  # inotify does not report writes from another machine, so check this often anyway.


async def readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


class FileWatch:
    """Notices when an open file grows, or is truncated, moved or removed. Without inotify, it uses only a timer."""

    def __init__(self, descriptor: int) -> None:
        libc = ctypes.CDLL(None)
        self._loop, self._should_check = asyncio.get_running_loop(), asyncio.Event()
        self._inotify: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        path, events = f"/proc/self/fd/{descriptor}".encode(), _IN_MODIFY | _IN_ATTRIB | _IN_MOVE_SELF
        if libc.inotify_add_watch(self._inotify, path, events) < 0:
            self.close()
        else:
            self._loop.add_reader(self._inotify, self._on_inotify_event)

    async def maybe_changed(self) -> None:
        """Waits until the file may have changed. The caller must check whether the file really changed."""
        # All watches time out at the same moment, so that the process wakes only once for all of them.
        delay = _POLL_INTERVAL if self._inotify < 0 else _SAFETY_INTERVAL - time.monotonic() % _SAFETY_INTERVAL
        timer = self._loop.call_later(delay, self._should_check.set)
        try:
            await self._should_check.wait()
        finally:
            timer.cancel()
        self._should_check.clear()

    def _on_inotify_event(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._inotify, 65536)
        self._should_check.set()

    def close(self) -> None:
        if self._inotify >= 0:
            self._loop.remove_reader(self._inotify)
            os.close(self._inotify)
        self._inotify = -1
