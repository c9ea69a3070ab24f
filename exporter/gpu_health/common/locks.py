"""Locks between processes. The kernel releases each one when its holder ends, even by `kill -9`."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import time
import zlib
from pathlib import Path

RETRY_INTERVAL = 0.02


def open_lock_file(path: Path) -> int:
    """Opens or creates the file. Root may call this in another user's folder, so it follows no link and never waits."""
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def wait_for_file_lock(descriptor: int, timeout: float, shared: bool = False) -> bool:
    """Locks the file until it is closed. Returns False if another process held it for the whole timeout."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(RETRY_INTERVAL)
        else:
            return True


def try_device_lock(held: contextlib.ExitStack, purpose: str, state_folder: Path, uuid: str) -> bool:
    """Locks a GPU or MIG instance until `held` is closed. Returns False only if someone else holds the lock.

    The lock is the name of an abstract socket, so it needs no file and no right to write. Where a sandbox forbids
    such sockets, the caller goes on without the lock.
    """
    try:
        with contextlib.ExitStack() as attempt:
            lock = attempt.enter_context(socket.socket(socket.AF_UNIX))
            lock.bind(f"\0{purpose}-{zlib.crc32(bytes(state_folder)):x}-{uuid[:64]}")
            held.push(attempt.pop_all())
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True
