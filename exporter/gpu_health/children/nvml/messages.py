"""Finds out whose query crashes the worker: after a crash, the next worker's threads take turns for a while.

Writes the worker's messages, from any of its threads.
"""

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


def send(message: Message, may_wait: bool = False) -> None:
    """Only a message that a crash may lose should wait for the end of a batch."""
    line = _encode(message)
    with _lock:
        _lines.append(line)
    if not (may_wait and _batching.is_set()):
        _flush()


def send_bug(subject: Subject, error: Exception) -> None:
    send({"kind": "bug", "subject": subject, "error": channel.describe_bug(error)})


@contextlib.contextmanager
def batch() -> Iterator[None]:
    """Messages that may wait go in one write, so that the daemon wakes once."""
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


_NO_TURN = contextlib.nullcontext()


class QueryTurns:
    def __init__(self, until: float, longest: float) -> None:
        self._until = until
        self._longest = longest  # a hung call must not keep the others from their turn
        self._changed = threading.Condition()
        self._holder: NvmlCaller | None = None
        self._taken_at = 0.0

    @property
    def in_force(self) -> bool:
        return time.monotonic() < self._until

    def take(self, caller: NvmlCaller) -> contextlib.AbstractContextManager[None]:
        return self._take(caller) if self.in_force else _NO_TURN

    @contextlib.contextmanager
    def _take(self, caller: NvmlCaller) -> Iterator[None]:
        """The daemon is told of each turn, so that it knows whose it was when the worker died."""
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
