"""Runs blocking work on threads that can be left behind if the work hangs."""

from __future__ import annotations

import contextlib
import errno
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")
Item = TypeVar("Item")

_WAIT_FOR_A_THREAD = 0.05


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
    import asyncio  # slow to import, and the commands that only ask a daemon use this module without it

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


def run_each(
    work: Callable[[Item], T], items: Iterable[Item], timeout: float, at_once: int = 1, deadline: float = math.inf
) -> dict[Item, T | None]:
    """Calls `work` for each item, side by side, and waits at most `timeout` for each call. It needs no event loop.

    The result has None for an item whose call was late, and no key for one whose turn did not come before `deadline`.
    Raises what a call raises, or OSError if not even one thread can be started.
    """
    waiting = deque(items)
    due: dict[Item, float] = {}  # when each running call is given up
    results: dict[Item, T | None] = {}
    arrivals: SimpleQueue[tuple[Item, T] | Exception] = SimpleQueue()

    def call(item: Item) -> None:
        try:
            arrivals.put((item, work(item)))
        except Exception as error:
            arrivals.put(error)

    def start(item: Item) -> bool:
        try:
            start_thread(lambda: call(item))
        except OSError:  # under a limit on tasks, we go on with the threads that we have
            if not results:
                raise
            return False
        results[item], due[item] = None, min(time.monotonic() + timeout, deadline)
        return True

    while due or (waiting and time.monotonic() < deadline):
        while waiting and len(due) < at_once and time.monotonic() < deadline and start(waiting[0]):
            waiting.popleft()
        try:
            arrival = arrivals.get(timeout=max(0, min(due.values()) - time.monotonic()) if due else _WAIT_FOR_A_THREAD)
        except Empty:
            now = time.monotonic()
            for item in [item for item, moment in due.items() if moment <= now]:
                del due[item]
            continue
        if isinstance(arrival, Exception):
            raise arrival
        item, result = arrival
        results[item] = result
        due.pop(item, None)
    return results
