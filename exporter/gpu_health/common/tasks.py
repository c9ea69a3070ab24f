"""Runs tasks and callbacks on the event loop, so that an error in any of them stops the program."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Tasks:
    """A group of tasks and callbacks.

    The first error in any of them is set on the future `failure`. asyncio alone would only log the error, and a monitor
    that is only partly running would give misleading results.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.failure: asyncio.Future[None] = self._loop.create_future()
        self.is_closed = False

    def fail(self, error: BaseException) -> None:
        if not self.failure.done():
            self.failure.set_exception(error)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        def ended(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self.fail(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(ended)
        return task

    def guarded(self, callback: Callable[P, object]) -> Callable[P, None]:
        """Wraps the callback, so that an error in the callback is set on `failure`."""

        def call(*arguments: P.args, **keywords: P.kwargs) -> None:
            try:
                callback(*arguments, **keywords)
            except Exception as error:
                self.fail(error)

        return call

    def call_at(self, when: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return self._loop.call_at(when, self.guarded(callback))

    def close(self) -> None:
        self.is_closed = True
        for task in self._tasks:
            task.cancel()
