"""Lets the daemon and any number of commands take turns on a device, so that they don't crowd each other out."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import socket
import time
import zlib
from collections.abc import AsyncIterator
from pathlib import Path

_TRY_EVERY = 0.02


@contextlib.asynccontextmanager
async def turn_on(uuid: str, state_folder: Path, timeout: float) -> AsyncIterator[None]:
    """The lock is an abstract socket's name: it needs no file, and ends with its holder.

    Anyone can take such a name, and a probe can hang, so after the timeout the caller goes ahead without it.
    """
    name = f"\0gpu-health-{zlib.crc32(bytes(state_folder)):x}-{uuid[:64]}"
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            lock = stack.enter_context(socket.socket(socket.AF_UNIX))
            while not _take(lock, name) and time.monotonic() < deadline:
                await asyncio.sleep(_TRY_EVERY)
        yield


def _take(lock: socket.socket, name: str) -> bool:
    try:
        lock.bind(name)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return False
        raise
    return True
