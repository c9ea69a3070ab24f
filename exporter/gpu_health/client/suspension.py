"""Runs a command's work on the driver so that the command can be suspended without harm.

On Ctrl-Z, the work is cancelled first, so the suspended command has no child and no lock. SIGSTOP can't be caught, so
the children then end by themselves (see `children.channel`). Either way the work starts again after `fg`, because what
it had seen is old, and its timeouts say nothing about a GPU.
"""

from __future__ import annotations

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

from gpu_health.common.errors import CannotTell

T = TypeVar("T")

_TRIES = 10  # A program that limits CPU time with SIGSTOP would otherwise keep the command from ever ending.


def run(work: Callable[[], Coroutine[Any, Any, T]], may_repeat: bool = True) -> T:
    """Runs the work as `asyncio.run` does, and returns the result of a run that was not suspended.

    Raises CannotTell if there is no such run.
    """
    for _ in range(_TRIES if may_repeat else 1):
        attempt = _Attempt()
        try:
            with attempt.catching_signals():
                result = asyncio.run(attempt.run(work))
            if not attempt.signals:
                return result
        except asyncio.CancelledError:
            if not attempt.signals:
                raise
        if attempt.signals[-1] == signal.SIGTSTP:
            signal.raise_signal(signal.SIGTSTP)  # This returns after `fg`.
    raise CannotTell("can't tell, because this command was suspended while it ran; run it again")


class _Attempt:
    """One run of the work, which is cancelled by Ctrl-Z or at the end of a suspension."""

    def __init__(self) -> None:
        self.signals: list[int] = []
        self._task: asyncio.Task[Any] | None = None

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self._task = asyncio.current_task()
        if self.signals:
            raise asyncio.CancelledError
        return await work()

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Catches the signals during the `with` block. A signal that is ignored stays ignored."""
        numbers = (signal.SIGTSTP, signal.SIGCONT) if threading.current_thread() is threading.main_thread() else ()
        caught = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
        for number in caught:
            signal.signal(number, self._on_signal)
        try:
            yield
        finally:
            for number in caught:
                signal.signal(number, signal.SIG_DFL)

    def _on_signal(self, number: int, _: object) -> None:
        self.signals.append(number)
        # The work is cancelled only once, so that it can finish ending its children.
        if len(self.signals) == 1 and self._task and not self._task.done():
            self._task.get_loop().call_soon_threadsafe(self._task.cancel)
