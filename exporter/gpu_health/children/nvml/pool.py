"""The threads that poll. There is one for each GPU, so a GPU that hangs never keeps another waiting.

How the worker's threads wake each other.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable


class Wakeup:
    """An event that one thread waits for, and that clears itself. It costs a fraction of a `threading.Event`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        try:  # noqa: SIM105 (contextlib.suppress would cost more than all the rest)
            self._lock.release()
        except RuntimeError:  # it is set already
            pass

    def wait(self, timeout: float = -1) -> bool:
        return self._lock.acquire(timeout=timeout)


Task = Callable[[], None]  # one GPU's poll; it must not raise


class Pool:
    """Any thread may run any task, but never two the same one.

    Quick tasks run one after another on a single thread, which saves two thread switches for each.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Wakeup] = []  # the last to finish is woken first, since its memory is still in the cache
        self._waiting: deque[Task] = deque()
        self._running: set[Task] = set()
        self._again: set[Task] = set()  # asked for while they ran
        self._awaited: set[Task] = set()
        self._awaited_done = Wakeup()
        self._one_batch_at_a_time = threading.Lock()

    def add_thread(self) -> None:
        """One for each task that there is."""
        wakeup = Wakeup()
        threading.Thread(target=self._work, args=(wakeup,), daemon=True).start()
        with self._lock:
            self._idle.append(wakeup)

    def run_side_by_side(self, tasks: Iterable[Task] = ()) -> None:
        """These, and all that still wait."""
        with self._lock:
            self._enqueue(tasks)
            self._wake(len(self._waiting))

    def run_in_turn(self, tasks: Iterable[Task], within: float) -> bool:
        """Waits for them, and returns whether they ended in time. If not, the rest now run side by side."""
        with self._one_batch_at_a_time:
            with self._lock:
                self._awaited_done.wait(0)
                self._awaited = self._enqueue(tasks)
                if not self._awaited:
                    return True
                self._wake(1)
            if self._awaited_done.wait(within):
                return True
        self.run_side_by_side()
        return False

    def _enqueue(self, tasks: Iterable[Task]) -> set[Task]:
        """Returns those that now wait for a thread."""
        waiting = set()
        for task in tasks:
            if task in self._running:
                self._again.add(task)
                continue
            waiting.add(task)
            if task not in self._waiting:
                self._waiting.append(task)
        return waiting

    def _wake(self, threads: int) -> None:
        for _ in range(min(threads, len(self._idle))):
            self._idle.pop().set()

    def _work(self, wakeup: Wakeup) -> None:
        while wakeup.wait():
            task = None
            while task := self._next(task, wakeup):
                task()

    def _next(self, ended: Task | None, wakeup: Wakeup) -> Task | None:
        """None if this thread is idle from now on."""
        with self._lock:
            if ended:
                if ended in self._again:
                    self._again.remove(ended)
                    return ended
                self._running.remove(ended)
                if ended in self._awaited:
                    self._awaited.remove(ended)
                    if not self._awaited:
                        self._awaited_done.set()
            if not self._waiting:
                self._idle.append(wakeup)
                return None
            task = self._waiting.popleft()
            self._running.add(task)
            return task
