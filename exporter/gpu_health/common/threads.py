"""Blocking work off the main loop."""

import asyncio
import contextlib
import errno
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def start_thread(work: Callable[[], object]) -> threading.Thread:
    """Raises OSError when there is no thread to spare, as under a cgroup's limit on tasks."""
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise OSError(errno.EAGAIN, "there is no thread to spare") from error
    return thread


def in_background(work: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike asyncio's executor, this never makes the process wait at exit for work that hangs.

    With no thread to spare, the future fails with OSError.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def finish(settle: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: None if future.done() else settle())

    def run() -> None:
        try:
            result = work()
        except Exception as error:
            failure = error
            finish(lambda: future.set_exception(failure))
        else:
            finish(lambda: future.set_result(result))

    try:
        start_thread(run)
    except OSError as error:
        future.set_exception(error)
    return future
