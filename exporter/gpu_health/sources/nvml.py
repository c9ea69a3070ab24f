"""Keeps an NVML worker running. What it says is held by `NvmlState`."""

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
from gpu_health.sources.nvml_state import CrashIsolation, FreshPollWaiters, NvmlState
from gpu_health.sources.nvml_state import Listener as Listener

MAX_STUCK_WORKERS = 2
_LONGEST_RETRY = 6  # poll intervals between workers that fail
_OLDEST_LOOK = 1.0  # seconds for which the answer to a look may have waited for us
_LOOK_ATTEMPTS = 3

log = logging.getLogger(__name__)


class _Worker:
    """One worker, from its start to its end. Raises OSError if it can't be started."""

    def __init__(self, launcher: Launcher, options: Options, state: NvmlState) -> None:
        self._interval, self._timeout, self._state = options["interval"], options["timeout"], state
        self.started_at = self._heard_at = time.monotonic()
        loop = asyncio.get_running_loop()
        self._spoke: asyncio.Future[None] = loop.create_future()
        self._dismissed: asyncio.Future[None] = loop.create_future()
        environment = {**os.environ, **launcher.environment}
        self.child = Child(launcher.worker, [json.dumps(options)], environment, self._on_message)
        nvml_messages.DECODER.prepare()

    @property
    def died(self) -> bool:
        return self.child.exited.done() and not self._dismissed.done()

    @property
    def _is_over(self) -> bool:
        return self.child.exited.done() or self._dismissed.done()

    def dismiss(self) -> None:
        if not self._dismissed.done():
            self._dismissed.set_result(None)

    async def supervise(self) -> None:
        """Until it has died or should be replaced."""
        await self._wait_for_first_message()
        if self._spoke.done():
            await self._wait_for_silence()
        if not self._is_over:
            log.warning("the NVML worker has gone silent; replacing it")

    async def _wait_for_first_message(self) -> None:
        """Loading a library stops every thread, so the worker can't report that hang itself."""
        waited = await self.child.wait(self._spoke, self._dismissed, timeout=self._timeout)
        while not (self._spoke.done() or self._is_over) and waited < (STARTUP_FACTOR + 1) * self._timeout + 1:
            self._state.node_call_hangs(Trouble("hung", "loading NVML", since=time.monotonic() - waited, starting=True))
            waited += await self.child.wait(self._spoke, self._dismissed, timeout=min(self._timeout, 1))

    async def _wait_for_silence(self) -> None:
        """Only the second half of a silence is timed with care, so a worker that speaks costs few wake-ups."""
        half = (min(self._interval, self._timeout) + self._timeout + 1) / 2
        while True:
            heard_at = self._heard_at
            await self.child.wait(self._dismissed, timeout=max(0, heard_at + half - time.monotonic()), slices=1)
            if heard_at == self._heard_at:
                await self.child.wait(self._dismissed, timeout=half)
            if self._is_over or heard_at == self._heard_at:
                return

    def _on_message(self, line: bytes) -> None:
        now = self._heard_at = time.monotonic()
        if not self._spoke.done():
            self._spoke.set_result(None)
        message = nvml_messages.DECODER.decode(line)
        self._state.take(message, now)
        is_heartbeat = not isinstance(message, Malformed) and message["kind"] == "heartbeat"
        if self._state.needs_new_worker or (is_heartbeat and self._is_of_no_use(now)):
            self.dismiss()

    def _is_of_no_use(self, now: float) -> bool:
        """While any GPU answers the worker stays. Once none has for a while, a new one may do better."""
        state = self._state
        unanswered_for = now - (state.polled_at or self.started_at)
        if state.all_silent:
            return unanswered_for > 2 * STARTUP_FACTOR * self._timeout
        return state.all_failing and unanswered_for > max(2, _LONGEST_RETRY * self._interval)


class NvmlSupervisor:
    def __init__(
        self,
        launcher: Launcher,
        interval: float,
        timeout: float,
        listener: Listener,
        left_behind: Callable[[], list[int]] = list,
        has_hung: Callable[[], bool] = bool,
        follows_scrapes: bool = False,
    ) -> None:
        """`left_behind` gives the pids of other processes' workers that are dying, which count towards the limit.

        `has_hung` says whether a hang is remembered, perhaps from a worker that numbered the GPUs in another way.
        """
        self._launcher, self._interval, self._timeout, self._listener = launcher, interval, timeout, listener
        self._left_behind, self._has_hung = left_behind, has_hung
        self._follows_scrapes = follows_scrapes
        self._told_at: dict[str, float] = {}  # by the kind of request
        self.starts = 0
        self.children: list[Child] = []  # the worker, and earlier ones that won't die
        self._looks = FreshPollWaiters()
        self._start_afresh(Driver())

    def _start_afresh(self, driver: Driver) -> None:
        self._worker: _Worker | None = None
        self._isolation = CrashIsolation(self._interval)
        self._state = NvmlState(self._listener, self._looks, self._isolation, driver)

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
        """Drop what the workers said, once `run` has been cancelled."""
        self._start_afresh(Driver(version=self.driver.version, cuda_version=self.driver.cuda_version))

    async def look(self, index: int) -> bool:
        """Have this GPU polled afresh, and say whether it answered in time."""
        for _ in range(_LOOK_ATTEMPTS):
            if self._worker is None:
                break
            asked_at = time.monotonic()  # before the request, since the poll may begin before send returns
            self._worker.child.send(json.dumps({"kind": "look", "index": index}))
            polled_at = await self._looks.wait(index, asked_at, self._timeout)
            if polled_at is None:
                break
            if time.monotonic() - polled_at <= _OLDEST_LOOK:  # else we were stopped, and a job may have started since
                return True
        return False

    def expect_scrape(self, at: float) -> None:
        self._tell({"kind": "scrape", "at": at})

    def raise_alarm(self) -> None:
        """Has the next polls read everything, on every GPU, since a link has two ends."""
        self._tell({"kind": "alarm"})

    def _tell(self, request: Request) -> None:
        """A storm of Xids or scrapes must not keep the worker awake. An alarm lasts long enough to cover the gap."""
        now = time.monotonic()
        if self._worker and now - self._told_at.get(request["kind"], -math.inf) >= self._interval / 2:
            self._told_at[request["kind"]] = now
            self._worker.child.send(json.dumps(request))

    def restart(self) -> None:
        """Open NVML afresh, as a new process would. What the old worker said stands meanwhile."""
        if self._worker:
            self._worker.dismiss()

    async def run(self) -> None:
        """Until cancelled, which ends the worker. Raises whatever the listener raises."""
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
        }

    async def _run_worker(self, failures: int) -> bool:
        """Returns whether the next one may start without delay."""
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
        self._told_at.clear()
        try:
            await worker.supervise()
        finally:
            if self._worker is worker:
                self._worker = None
            self._looks.fail()
            worker.child.end()
        found_culprit = worker.died and self._note_death(worker.child, failures)
        state.worker_ended()
        await worker.child.ended()
        return found_culprit or (state.polled_at or 0) - worker.started_at > self._interval

    def _note_death(self, child: Child, failures: int) -> bool:
        """Returns whether one GPU or the Xid events were to blame, so that the next worker can do without them."""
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
            errors = [printable(line) for line in child.last_words if "Error" in line and status > 0]
            self._state.set_driver_trouble(Trouble("crash", detail=": ".join([how, *errors[-1:]])))
        return culprit is not None
