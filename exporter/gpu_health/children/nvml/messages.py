"""Sends the worker's messages to the daemon from any thread, and makes the threads take turns after a crash."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gpu_health.children import channel
from gpu_health.children.nvml.calls import NvmlCaller

if TYPE_CHECKING:
    from gpu_health.children.nvml.protocol import Message, Subject

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_lock = threading.Lock()
_lines: list[str] = []
_batching = threading.Event()

_NO_TURN = contextlib.nullcontext()


def send(message: Message, may_wait: bool = False) -> None:
    """Sends a message to the daemon. With `may_wait`, the message is held back until the current batch ends.

    A message that is held back is lost if the worker crashes, so use `may_wait` only where that is harmless.
    """
    line = _encode(message)
    with _lock:
        _lines.append(line)
    if not (may_wait and _batching.is_set()):
        _flush()


def send_bug(subject: Subject, error: Exception) -> None:
    send({"kind": "bug", "subject": subject, "error": channel.describe_bug(error)})


@contextlib.contextmanager
def batch() -> Iterator[None]:
    """Collects the messages that may wait and sends them in one write, so that the daemon wakes up only once."""
    _batching.set()
    try:
        yield
    finally:
        _batching.clear()
        _flush()


def _flush() -> None:
    with _lock:
        if _lines:
            channel.send_line("\n".join(_lines))
        _lines.clear()


class QueryTurns:
    """Lets only one thread call NVML at a time, for a while after a worker has crashed.

    If the new worker crashes too, the daemon can then tell which thread's call caused the crash.
    """

    def __init__(self, until: float, longest: float) -> None:
        self._until = until
        self._longest = longest  # a turn is limited, so that a hung call can't block the other threads
        self._changed = threading.Condition()
        self._holder: NvmlCaller | None = None
        self._taken_at = 0.0

    @property
    def in_force(self) -> bool:
        """Says whether the threads still have to take turns."""
        return time.monotonic() < self._until

    def take(self, caller: NvmlCaller) -> contextlib.AbstractContextManager[None]:
        """Returns a context manager that holds a turn. It does nothing if the threads need not take turns."""
        return self._take(caller) if self.in_force else _NO_TURN

    @contextlib.contextmanager
    def _take(self, caller: NvmlCaller) -> Iterator[None]:
        """Waits for a turn, and reports its start and end so that the daemon knows whose turn a crash happened in."""
        with self._changed:
            while self._holder and (remaining := self._taken_at + self._longest - time.monotonic()) > 0:
                self._changed.wait(remaining)
            self._holder, self._taken_at = caller, time.monotonic()
        send({"kind": "turn", "subject": caller.subject, "begins": True})
        try:
            yield
        finally:
            send({"kind": "turn", "subject": caller.subject, "begins": False})
            with self._changed:
                if self._holder is caller:
                    self._holder = None
                    self._changed.notify()
