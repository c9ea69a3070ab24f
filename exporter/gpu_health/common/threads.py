"""Runs blocking work on threads that can be abandoned if the work hangs."""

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
    """Starts a daemon thread. Raises OSError if no thread can be started, as under a cgroup's limit on tasks."""
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise OSError(errno.EAGAIN, "no more threads can be started") from error
    return thread


def in_background(work: Callable[[], T]) -> asyncio.Future[T]:
    """Runs `work` on a new thread, and returns a future for its result.

    Unlike asyncio's executor, this never makes the process wait at exit for work that hangs. If no thread can be
    started, the future fails with OSError.
    """
    import asyncio  # asyncio is slow to import, and commands that only query a daemon use this module without asyncio.

    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def finish(set_outcome: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The event loop may have closed.
            loop.call_soon_threadsafe(lambda: None if future.done() else set_outcome())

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
    """Calls `work` for each item, on up to `at_once` threads, and waits at most `timeout` for each call.

    An item's result is None if its call did not end in time. An item is missing from the result if its call did not
    start before `deadline`. Raises any error that a call raises, or OSError if not even one thread can be started. No
    event loop is needed.
    """
    waiting = deque(items)
    call_deadlines: dict[Item, float] = {}  # the time at which each running call is abandoned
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
        except OSError:  # Under a limit on tasks, continue with fewer threads.
            if not results:
                raise
            return False
        results[item], call_deadlines[item] = None, min(time.monotonic() + timeout, deadline)
        return True

    while call_deadlines or (waiting and time.monotonic() < deadline):
        while waiting and len(call_deadlines) < at_once and time.monotonic() < deadline and start(waiting[0]):
            waiting.popleft()
        try:
            arrival = arrivals.get(
                timeout=max(0, min(call_deadlines.values()) - time.monotonic())
                if call_deadlines
                else _WAIT_FOR_A_THREAD
            )
        except Empty:
            now = time.monotonic()
            for item in [item for item, moment in call_deadlines.items() if moment <= now]:
                del call_deadlines[item]
            continue
        if isinstance(arrival, Exception):
            raise arrival
        item, result = arrival
        results[item] = result
        call_deadlines.pop(item, None)
    return results
