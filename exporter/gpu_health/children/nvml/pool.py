"""The threads that poll the GPUs. There are as many threads as GPUs, so a hung GPU never blocks the others."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable

Task = Callable[[], None]  # the poll of one GPU, which must not raise an exception


class Wakeup:
    """A signal that wakes one waiting thread and then clears itself. It is much cheaper than a `threading.Event`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        try:  # noqa: SIM105 (contextlib.suppress would be the slowest part of this method)
            self._lock.release()
        except RuntimeError:  # the signal is already set
            pass

    def wait(self, timeout: float = -1) -> bool:
        return self._lock.acquire(timeout=timeout)


class Pool:
    """A set of threads that run tasks. Any thread may run any task, but no task runs on two threads at once.

    Quick tasks run one after another on a single thread, which saves two thread switches for each task.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The thread that became idle last is woken first, because its memory is still in the CPU cache.
        self._idle: list[Wakeup] = []
        self._waiting: deque[Task] = deque()
        self._running: set[Task] = set()
        self._run_again: set[Task] = set()  # tasks that were requested again while they were running
        self._awaited: set[Task] = set()  # the tasks that `run_in_turn` is waiting for
        self._awaited_done = Wakeup()
        self._one_batch_at_a_time = threading.Lock()

    def add_thread(self) -> None:
        """Starts one more thread. The caller must add one thread for each distinct task."""
        wakeup = Wakeup()
        threading.Thread(target=self._work, args=(wakeup,), daemon=True).start()
        with self._lock:
            self._idle.append(wakeup)

    def run_side_by_side(self, tasks: Iterable[Task] = ()) -> None:
        """Starts the given tasks and all waiting tasks in parallel, and does not wait for them."""
        with self._lock:
            self._enqueue(tasks)
            self._wake(len(self._waiting))

    def run_in_turn(self, tasks: Iterable[Task], within: float) -> bool:
        """Runs the tasks one after another, and returns whether they all ended in `within` seconds.

        If the time runs out, the remaining tasks are started in parallel.
        """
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
        """Queues the tasks, and returns those that now wait for a thread. A running task is marked to run again."""
        waiting = set()
        for task in tasks:
            if task in self._running:
                self._run_again.add(task)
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
            while task := self._next_task(task, wakeup):
                task()

    def _next_task(self, ended: Task | None, wakeup: Wakeup) -> Task | None:
        """Records that the task `ended` is done, and returns this thread's next task.

        None means the thread is now idle.
        """
        with self._lock:
            if ended:
                if ended in self._run_again:
                    self._run_again.remove(ended)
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
