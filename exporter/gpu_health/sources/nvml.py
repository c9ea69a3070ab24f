"""Keeps an NVML worker process running, and replaces it when it fails. `NvmlState` holds what it reports."""

from __future__ import annotations

import asyncio
import json
import logging
import math
import os
import time
from collections.abc import Callable

from gpu_health.children.launcher import Launcher
from gpu_health.children.nvml.protocol import Options, Request
from gpu_health.common.text import printable
from gpu_health.model.facts import MAX_GPUS, STARTUP_FACTOR, Driver, Identity, SourceStatus, Trouble
from gpu_health.sources import nvml_messages
from gpu_health.sources.child import Child, Malformed, describe_exit, was_killed
from gpu_health.sources.nvml_state import CrashIsolation, FreshPollWaiters, Listener, NvmlState

MAX_STUCK_WORKERS = 2
_LONGEST_RETRY = 6  # the longest wait before a failed worker is replaced, in poll intervals
_MAX_FRESH_POLL_AGE = 1.0  # `poll_now` asks again if the poll ended more than this many seconds ago.
_FRESH_POLL_ATTEMPTS = 3

log = logging.getLogger(__name__)


class _Worker:
    """One worker process, from its start to its end. The constructor raises OSError if the worker can't be started."""

    def __init__(self, launcher: Launcher, options: Options, state: NvmlState) -> None:
        self._interval, self._timeout, self._state = options["interval"], options["timeout"], state
        self.started_at = self._last_message_at = time.monotonic()
        loop = asyncio.get_running_loop()
        self._first_message: asyncio.Future[None] = loop.create_future()
        self._replacement_requested: asyncio.Future[None] = loop.create_future()
        environment = {**os.environ, **launcher.environment}
        self.child = Child(launcher.worker, [json.dumps(options)], environment, self._on_message)
        nvml_messages.DECODER.prepare()

    @property
    def died(self) -> bool:
        return self.child.exited.done() and not self._replacement_requested.done()

    @property
    def _is_over(self) -> bool:
        return self.child.exited.done() or self._replacement_requested.done()

    def request_replacement(self) -> None:
        if not self._replacement_requested.done():
            self._replacement_requested.set_result(None)

    async def supervise(self) -> None:
        """Waits until the worker has died or should be replaced."""
        await self._wait_for_first_message()
        if self._first_message.done():
            await self._wait_for_silence()
        if not self._is_over:
            log.warning("the NVML worker has stopped sending messages; replacing it")

    async def _wait_for_first_message(self) -> None:
        """Waits for the worker's first message, and reports a hang if the message is late.

        Loading a library blocks all of the worker's threads, so the worker can't report that hang itself.
        """
        waited = await self.child.wait(self._first_message, self._replacement_requested, timeout=self._timeout)
        while not (self._first_message.done() or self._is_over) and waited < (STARTUP_FACTOR + 1) * self._timeout + 1:
            self._state.node_call_hangs(Trouble("hung", "loading NVML", since=time.monotonic() - waited, starting=True))
            waited += await self.child.wait(
                self._first_message, self._replacement_requested, timeout=min(self._timeout, 1)
            )

    async def _wait_for_silence(self) -> None:
        """Waits until the worker has ended, should be replaced, or has sent no message for too long.

        The first half of each wait is one sleep, so a healthy worker causes few wake-ups. Only the second half is timed
        in slices.
        """
        half = (min(self._interval, self._timeout) + self._timeout + 1) / 2
        while True:
            last_message_at = self._last_message_at
            await self.child.wait(
                self._replacement_requested, timeout=max(0, last_message_at + half - time.monotonic()), slices=1
            )
            if last_message_at == self._last_message_at:
                await self.child.wait(self._replacement_requested, timeout=half)
            if self._is_over or last_message_at == self._last_message_at:
                return

    def _on_message(self, line: bytes) -> None:
        now = self._last_message_at = time.monotonic()
        if not self._first_message.done():
            self._first_message.set_result(None)
        message = nvml_messages.DECODER.decode(line)
        self._state.handle_message(message, now)
        is_heartbeat = not isinstance(message, Malformed) and message["kind"] == "heartbeat"
        if self._state.needs_new_worker or (is_heartbeat and self._should_be_replaced(now)):
            self.request_replacement()

    def _should_be_replaced(self, now: float) -> bool:
        """Returns whether no GPU has answered for so long that a new worker should be tried."""
        state = self._state
        unanswered_for = now - (state.polled_at or self.started_at)
        if state.is_hung_with_no_answers:
            return unanswered_for > 2 * STARTUP_FACTOR * self._timeout
        return state.all_failing and unanswered_for > max(2, _LONGEST_RETRY * self._interval)


class NvmlSupervisor:
    """Runs one NVML worker at a time, sends it requests, and gives access to what the workers have reported."""

    def __init__(
        self,
        launcher: Launcher,
        interval: float,
        timeout: float,
        listener: Listener,
        left_behind: Callable[[], list[int]] = list,
        has_hung: Callable[[], bool] = bool,
        follows_scrapes: bool = False,
        polls_slow_counters: bool = False,
    ) -> None:
        """Prepares the supervisor. The first worker starts when `run` is called.

        `left_behind` returns the pids of dying workers that other processes started. They count towards
        MAX_STUCK_WORKERS.

        `has_hung` returns whether a hang from before this worker is still remembered. A new worker takes every reading
        of a GPU that hung, even the slow ones, before the GPU counts as recovered. The worker that hung may have
        numbered the GPUs differently, so this is then done for every GPU.
        """
        self._launcher, self._interval, self._timeout, self._listener = launcher, interval, timeout, listener
        self._left_behind, self._has_hung = left_behind, has_hung
        self._follows_scrapes, self._polls_slow_counters = follows_scrapes, polls_slow_counters
        self._sent_at: dict[str, float] = {}  # when each kind of request was last sent
        self.starts = 0
        self.children: list[Child] = []  # the current worker, and earlier workers that have not ended
        self._waiters = FreshPollWaiters()
        self._reset(Driver())

    def _reset(self, driver: Driver) -> None:
        self._worker: _Worker | None = None
        self._isolation = CrashIsolation(self._interval)
        self._state = NvmlState(self._listener, self._waiters, self._isolation, driver)

    @property
    def driver(self) -> Driver:
        return self._state.driver

    @property
    def identities(self) -> dict[int, Identity]:
        return self._state.identities

    @property
    def troubles(self) -> dict[int, Trouble]:
        return self._state.troubles

    @property
    def events(self) -> SourceStatus | None:
        return self._state.events

    def forget(self) -> None:
        """Forgets what the workers reported, except for the versions. Call this after `run` has been cancelled."""
        self._reset(Driver(version=self.driver.version, cuda_version=self.driver.cuda_version))

    async def poll_now(self, index: int) -> bool:
        """Asks for an extra poll of this GPU, and returns whether the GPU answered in time."""
        for _ in range(_FRESH_POLL_ATTEMPTS):
            if self._worker is None:
                break
            asked_at = time.monotonic()  # The time is read first, because the poll may begin before `send` returns.
            self._worker.child.send(json.dumps({"kind": "look", "index": index}))
            polled_at = await self._waiters.wait(index, asked_at, self._timeout)
            if polled_at is None:
                break
            # An older poll means that this process was suspended, and a job may have started since the poll.
            if time.monotonic() - polled_at <= _MAX_FRESH_POLL_AGE:
                return True
        return False

    def expect_scrape(self, at: float) -> None:
        """Tells the worker when the next scrape is due, so that the worker takes its readings in time."""
        self._send_rate_limited({"kind": "scrape", "at": at})

    def raise_alarm(self) -> None:
        """Makes the next polls take every reading. This applies to all GPUs, because a faulty link has two ends."""
        self._send_rate_limited({"kind": "alarm"})

    def _send_rate_limited(self, request: Request) -> None:
        """Sends the request, unless a request of the same kind was sent in the last half of a poll interval.

        A flood of Xids or scrapes must not keep the worker busy. Skipping a request from `raise_alarm` is safe, because
        the worker is still taking every reading for the previous request.
        """
        now = time.monotonic()
        if self._worker and now - self._sent_at.get(request["kind"], -math.inf) >= self._interval / 2:
            self._sent_at[request["kind"]] = now
            self._worker.child.send(json.dumps(request))

    def restart(self) -> None:
        """Replaces the worker, so that NVML is opened again. The old worker's reports stay valid meanwhile."""
        if self._worker:
            self._worker.request_replacement()

    async def run(self) -> None:
        """Runs workers until the task is cancelled, which ends the current worker. Raises what the listener raises."""
        failures, waiting_since = 0, time.monotonic()
        while True:
            self.children = [child for child in self.children if not child.exited.done()]
            dying = (*(child.pid for child in self.children), *self._left_behind())
            if len(dying) < MAX_STUCK_WORKERS:
                failures = 0 if await self._run_worker(failures) else failures + 1
                waiting_since = time.monotonic()
            elif not self.driver.trouble and time.monotonic() - waiting_since > self._timeout:
                self._state.set_driver_trouble(Trouble("hung", since=waiting_since, pids=dying))
            longest = max(1, _LONGEST_RETRY * self._interval)
            await asyncio.sleep(min(0.1 * 2 ** min(failures, 20), longest))

    def _options(self) -> Options:
        suspects = [index for index, trouble in self.troubles.items() if trouble.kind in ("hung", "crash")]
        return {
            "interval": self._interval,
            "timeout": self._timeout,
            "left_out": list(self._isolation.left_out.items()),
            "suspects": list(range(MAX_GPUS)) if self._has_hung() else suspects,
            "take_turns_until": self._isolation.take_turns_until,
            "longest_turn": self._isolation.longest_turn,
            "follows_scrapes": self._follows_scrapes,
            "polls_slow_counters": self._polls_slow_counters,
        }

    async def _run_worker(self, failures: int) -> bool:
        """Runs one worker until it ends.

        Returns True if the worker polled for more than one interval, or if the cause of its crash was found. On False,
        the caller doubles the delay before the next worker.
        """
        state = self._state
        state.new_worker()
        self._isolation.new_worker(time.monotonic())
        try:
            worker = self._worker = _Worker(self._launcher, self._options(), state)
        except OSError as error:
            state.set_driver_trouble(Trouble("crash", detail=f"it could not be started: {error.strerror}"))
            return False
        self.children.append(worker.child)
        self.starts += 1
        self._sent_at.clear()
        try:
            await worker.supervise()
        finally:
            if self._worker is worker:
                self._worker = None
            self._waiters.fail()
            worker.child.end()
        found_culprit = worker.died and self._record_death(worker.child, failures)
        state.worker_ended()
        await worker.child.ended()
        return found_culprit or (state.polled_at or 0) - worker.started_at > self._interval

    def _record_death(self, child: Child, failures: int) -> bool:
        """Records that a worker died.

        Returns whether the crash was traced to the queries of one GPU, or to the wait for Xid events. The next worker
        then skips those calls for a while.
        """
        status = child.exited.result()
        how = describe_exit(status)
        culprit = None if was_killed(status) else self._isolation.crashed(time.monotonic())
        if not failures or culprit is not None:
            log.warning("the NVML worker ended", extra={"how": how, "left_out": "" if culprit is None else culprit})
        if isinstance(culprit, int):
            self._state.gpu_crashed_worker(culprit, how)
        if culprit is not None:
            self._state.set_driver_trouble(None)
        elif failures >= 2 and self._state.polled_at is None:
            errors = [printable(line) for line in child.stderr_tail if "Error" in line and status > 0]
            self._state.set_driver_trouble(Trouble("crash", detail=": ".join([how, *errors[-1:]])))
        return culprit is not None
