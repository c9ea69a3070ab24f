"""Runs the passes on the GPUs that were let in, and stops them as soon as anyone else wants one."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpu_health.config.settings import Settings
from gpu_health.control.qualify_runs import Announcement
from gpu_health.launcher import Launcher
from gpu_health.model.measurements import Progress, Stage, Subject
from gpu_health.model.trials import Run, Trial, Vitals
from gpu_health.outputs import qualify_progress
from gpu_health.qualifying import surroundings
from gpu_health.qualifying.early_failures import EarlyFailures
from gpu_health.qualifying.under_slurm import DrainedNode
from gpu_health.qualifying.watch import Watch
from gpu_health.sources.stress import StressRun
from gpu_health.threads import in_background
from gpu_health.verdict import qualify_faults

_TICK = 0.1
_ASK_FOR_JOBS = 0.5
_LOOK_FOR_FAILURES = 1.0
_QUESTIONS_A_RUN = 60  # to Slurm's controller, which a whole cluster's burn-in must not swamp
_LAST_LOOK = 10.0
_LATE_XIDS = 0.2  # the driver reports one a moment after the call that failed over it
# Ctrl-Z too, since the children would go on with nobody to stop them.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)


class Setup(NamedTuple):
    settings: Settings
    launcher: Launcher
    watch: Watch
    announcement: Announcement
    drained: DrainedNode | None
    early: EarlyFailures
    started: float  # when the command did
    seconds: float  # --for


class Testing:
    def __init__(self, setup: Setup, trials: Sequence[Trial], subjects: Sequence[Subject], seconds: float) -> None:
        self._setup, self._trials = setup, trials
        self._stages: dict[str, Stage] = {}
        self._faulty_since: dict[str, float] = {}
        self._announced: set[int] = set()
        self._stop: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._line = qualify_progress.ProgressLine()
        settings = setup.settings
        self._stress = StressRun(
            setup.launcher,
            subjects,
            seconds,
            settings.probe_timeout,
            self._progressed,
            settings.path_sysfs,
            self._may_start,
        )

    async def run(self) -> Run:
        began, setup = time.monotonic(), self._setup
        with _signals_call(lambda number: self._give_way(f"it was stopped by {signal.Signals(number).name}")):
            guards = [self._watch_gpus(), self._keep_failures(began)]
            if setup.drained:
                seldom = min(setup.settings.poll_interval, max(1, setup.seconds / _QUESTIONS_A_RUN))
                guards += [
                    self._ask(setup.drained.new_job, _ASK_FOR_JOBS),
                    self._ask(setup.drained.back_in_service, seldom),
                ]
            work = asyncio.create_task(self._stress.run())
            tasks = [work, *map(asyncio.create_task, guards)]
            try:
                endings: list[asyncio.Future[Any]] = [self._stop, *tasks]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
                await self._line.wipe()
            for task in tasks:
                if not task.cancelled():
                    task.result()
            return await self._outcome(began, time.monotonic())

    async def _outcome(self, began: float, ended: float) -> Run:
        interruption = self._stop.result() if self._stop.done() else ""
        # Whoever we gave way to is waiting for us to let go of the driver too.
        await asyncio.sleep(0 if interruption else _LATE_XIDS)
        patience = min(_LAST_LOOK, self._setup.settings.poll_timeout)
        vitals = await self._setup.watch.last_readings(0 if interruption else patience)
        stuck = tuple(sorted(self._stress.pids))
        return Run(self._trials_so_far(vitals, ended), ended - began, interruption=interruption, stuck=stuck)

    def _trials_so_far(self, vitals: Mapping[str, Vitals], now: float) -> tuple[Trial, ...]:
        trials = []
        for trial in self._trials:
            uuid, measured = trial.uuid, self._stress.results[trial.uuid]
            is_at_work = self._stages.get(uuid, "start") != "start" and not measured.ended_early
            trial = surroundings.beside(trial, self._setup.watch.busy_cards)
            trial = replace(trial, measured=measured, vitals=vitals[uuid], is_at_work=is_at_work)
            if any(qualify_faults.evidence(trial)):
                trial = replace(trial, faulty_for=now - self._faulty_since.setdefault(uuid, now))
            trials.append(trial)
        return tuple(trials)

    async def _keep_failures(self, began: float) -> None:
        while True:
            await asyncio.sleep(_LOOK_FOR_FAILURES)
            now = time.monotonic()
            trials = self._trials_so_far(self._setup.watch.readings(), now)
            self._setup.early.look_at(Run(trials, now - began, interruption="it is still running"))

    def _give_way(self, why: str) -> None:
        if why and not self._stop.done():
            self._stop.set_result(why)

    def _progressed(self, progress: Progress) -> None:
        self._stages[progress.uuid] = progress.stage

    async def _may_start(self, uuid: str) -> bool:
        """cuInit takes seconds, in which a job may have started."""
        for pid in self._stress.pids - self._announced:
            self._setup.announcement.started(pid)
            self._announced.add(pid)
        why = await self._setup.watch.why_no_context(uuid, lambda: self._stress.holdings)
        self._give_way(why or "")
        # A context that fails at once may come and go between two ticks, and a poll may yet have seen it.
        asyncio.get_running_loop().call_soon(lambda: self._setup.watch.note(self._stress.holdings))
        return why is not None and not self._stop.done()

    async def _watch_gpus(self) -> None:
        setup = self._setup
        while True:
            if asker := setup.announcement.why_stop():
                self._give_way(f"it gave way to {asker}")
            self._give_way(setup.watch.why_give_way(self._stress.holdings, self._stages))
            self._show_progress()
            await asyncio.sleep(_TICK)

    async def _ask(self, question: Callable[[], str], interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            self._give_way(await in_background(question))

    def _show_progress(self) -> None:
        setup, results = self._setup, self._stress.results
        stopped = [str(trial.gpu) for trial in self._trials if results[trial.uuid].ended_early]
        stages = [stage for uuid, stage in self._stages.items() if not results[uuid].ended_early]
        elapsed = time.monotonic() - setup.started
        self._line.show(qualify_progress.describe(elapsed, setup.seconds, stages, setup.watch.hottest(), stopped))


@contextlib.contextmanager
def _signals_call(handler: Callable[[int], None]) -> Iterator[None]:
    """One that we were told to ignore, as by nohup, stays ignored."""
    loop = asyncio.get_running_loop()
    numbers = [number for number in _SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    for number in numbers:
        loop.add_signal_handler(number, handler, number)
    try:
        yield
    finally:
        for number in numbers:
            loop.remove_signal_handler(number)
