"""Does one run of `qualify`, from asking who has the GPUs to recording what was found."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gpu_health.children.launcher import Launcher
from gpu_health.children.stress.measurements import DeviceUnderTest, Progress, Stage
from gpu_health.common.errors import CannotTell
from gpu_health.common.files import read_text
from gpu_health.common.threads import in_background
from gpu_health.config.settings import Settings
from gpu_health.model.facts import Facts
from gpu_health.model.qualification import Qualification
from gpu_health.model.snapshot import Snapshot
from gpu_health.monitor.monitor import Monitor
from gpu_health.outputs import status_document
from gpu_health.qualify import admission, judge, report, slurm, surroundings
from gpu_health.qualify.children import StressRun
from gpu_health.qualify.model import HealthReadings, JudgedTarget, QualifyTarget, RunResult
from gpu_health.qualify.slurm import DrainedNode, InsideJob
from gpu_health.qualify.watch import GpuWatcher
from gpu_health.slurm.settings import HookSettings
from gpu_health.sources import host
from gpu_health.state import qualify_results, qualify_runs
from gpu_health.state.folder import StateFolder
from gpu_health.state.qualify_runs import Announcement

_CAUSE_SHOWS_WITHIN = 2.0  # seconds; a GPU's links go down before the driver finds that it is lost
_TICK = 0.1
_ASK_FOR_JOBS = 0.5
_LOOK_FOR_FAILURES = 1.0
_QUESTIONS_A_RUN = 60  # to Slurm's controller, which a whole cluster's burn-in must not swamp
_LAST_LOOK = 10.0
_LATE_XIDS = 0.2  # the driver reports one a moment after the call that failed over it
# Ctrl-Z too, since the children would go on with nobody to stop them.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)
# Of --for, this is kept for the children to free their memory, for the last readings and for the record.
_WINDING_UP, _WINDING_UP_SHARE = 3.0, 0.25
_NO_XIDS = "No Xid could have been heard: neither NVML's events nor the kernel log can be read."


class QualifyRequest(NamedTuple):
    settings: Settings
    launcher: Launcher
    slurm: HookSettings
    slurm_job: str  # the one whose cgroup we are in
    names: Sequence[str]
    started: float
    seconds: float
    is_reserved: bool  # the user vouches that no other pod has the GPUs


class PassOptions(NamedTuple):
    settings: Settings
    launcher: Launcher
    watch: GpuWatcher
    announcement: Announcement
    drained: DrainedNode | None
    early: EarlyFailures
    started: float  # when the command did
    seconds: float  # --for


async def qualify(monitor: Monitor, request: QualifyRequest) -> tuple[RunResult, list[JudgedTarget]]:
    """Raises CannotTell if nothing on this node may be tested."""
    settings, folder = request.settings, StateFolder(request.settings.state_path)
    claim = await _claim(monitor, request)
    own_job = claim.job.id if isinstance(claim, InsideJob) else ""
    snapshot = await admission.between_probes(monitor)
    trials = admission.vetted(_wanted(snapshot, request, claim), snapshot, monitor.policy, own_job)
    free = [trial for trial in trials if not trial.refusal]
    admitted = [
        replace(trial, past=tuple(qualify_results.past_speeds(folder, trial.gpu.uuid, trial.instance)))
        for trial in surroundings.described(free, snapshot.facts, settings.path_sysfs, bool(own_job))
    ]
    if not admitted:
        run = RunResult(tuple(trials))
        return run, judge.judge(run)

    facts, deadline = snapshot.facts, request.started + request.seconds
    admitted, subjects = _with_memory_limits(admitted, facts, settings)
    watch = GpuWatcher(monitor, facts, admitted, settings.path_procfs, own_job)
    targets = [qualify_runs.AnnouncedTarget(trial.gpu, trial.instance) for trial in admitted]
    with qualify_runs.announced(folder, targets, deadline - time.monotonic(), bool(own_job)) as announcement:
        drained = claim if isinstance(claim, DrainedNode) else None
        early = EarlyFailures(folder, settings.path_procfs)
        setup = PassOptions(
            settings, request.launcher, watch, announcement, drained, early, request.started, request.seconds
        )
        left = deadline - min(_WINDING_UP, _WINDING_UP_SHARE * request.seconds) - time.monotonic()
        run = await PassRunner(setup, admitted, subjects, max(0, left)).run()
        tested = {trial.uuid: trial for trial in run.trials}
        run = replace(
            run,
            trials=tuple(trial if trial.refusal else tested[trial.uuid] for trial in trials),
            has_every_gpu=not own_job and sum(not trial.instance for trial in admitted) == len(facts.gpus),
        )
        judged, news = await early.merge(judge.judge(run))
        note = qualify_results.record(folder, news, settings.path_procfs)
    hears_xids = any(facts.sources[name].up for name in ("nvml_events", "kmsg") if name in facts.sources)
    notes = ("" if hears_xids else _NO_XIDS, early.note, "" if settings.demo else note)
    return replace(run, notes=tuple(filter(None, notes))), judged


async def _claim(monitor: Monitor, request: QualifyRequest) -> DrainedNode | InsideJob | None:
    """What the schedulers have to say."""
    settings = request.settings
    if monitor.refresh().paused:
        raise CannotTell("the exporter is paused, so something else needs the GPUs; `resume` ends the pause")
    if settings.demo:
        return None
    programs = host.running_programs(settings.path_procfs)
    seen = programs if host.sees_host_processes(settings.path_procfs) else None
    claim, _ = await asyncio.gather(
        in_background(lambda: slurm.claim(request.slurm, os.environ, request.slurm_job, seen)),
        admission.learn_allocations(monitor, settings),
    )
    if not (request.is_reserved or settings.owners_pod_resources):
        in_pod = bool(os.environ.get("KUBERNETES_SERVICE_HOST"))
        # Where Slurm itself runs in a pod, the GPUs are that pod's, and Slurm has spoken for them.
        if not (in_pod and claim) and (why := admission.why_pods_are_unknown(programs, in_pod)):
            raise CannotTell(why)
    return claim


def _wanted(snapshot: Snapshot, request: QualifyRequest, claim: DrainedNode | InsideJob | None) -> list[QualifyTarget]:
    facts, names = snapshot.facts, request.names
    if not any(gpu.poll for gpu in facts.gpus):
        conditions = (*snapshot.verdict.conditions, *(each for gpu in snapshot.verdict.gpus for each in gpu.conditions))
        raise CannotTell(next((f"{each.reason}: {each.message}" for each in conditions), "NVML answers for no GPU"))
    if isinstance(claim, InsideJob):
        own = claim.own_devices(status_document.document(snapshot, request.launcher.simulated)["gpus"])
        return admission.of_the_job(admission.named(facts, names or own), own, claim.job.id)
    if not (names or request.settings.demo):
        names = admission.names_in_mask(facts, os.environ)
    return admission.named(facts, names)


def _with_memory_limits(
    trials: Sequence[QualifyTarget], facts: Facts, settings: Settings
) -> tuple[list[QualifyTarget], list[DeviceUnderTest]]:
    """The least that each must test, and the most that it may take."""
    is_unified = _memory_is_the_hosts(facts, settings.path_procfs)
    spare = host.spare_memory(settings.path_procfs) if is_unified else None
    if is_unified and spare is None:
        raise CannotTell(f"the GPU's memory is the host's too, and {settings.path_procfs}/meminfo can't be read")
    limited, subjects = [], []
    for trial in trials:
        gpu = facts.gpu(trial.gpu.address)
        assert gpu and gpu.poll
        sharing = admission.sharing_memory(gpu.poll, trial.instance)
        sharers = sum(other.gpu == trial.gpu and other.instance in sharing for other in trials)
        usage, least = gpu.poll.targets()[trial.instance], 0
        cap = admission.memory_cap(usage, sharers, spare, len(trials))
        if cap and is_unified:
            least = admission.least_of_unified_memory(usage, cap, host.total_memory(settings.path_procfs) or 0)
        limited.append(replace(trial, least_memory=least))
        subjects.append(DeviceUnderTest(trial.uuid, trial.gpu.address, cap))
    return limited, subjects


def _memory_is_the_hosts(facts: Facts, procfs: Path) -> bool:
    """On Grace, the driver can be set to keep a GPU's memory from the operating system, if the GPU has any."""
    is_kept = 'CoherentGPUMemoryMode: "driver"' in read_text(procfs / "driver/nvidia/params")
    usages = [usage for gpu in facts.gpus if gpu.poll for usage in gpu.poll.targets().values()]
    return facts.machine.unified_memory and not (is_kept and all(usage.memory for usage in usages))


class PassRunner:
    """Runs the passes on the GPUs that were admitted, and stops them as soon as anyone else wants one."""

    def __init__(
        self, setup: PassOptions, trials: Sequence[QualifyTarget], subjects: Sequence[DeviceUnderTest], seconds: float
    ) -> None:
        self._setup, self._trials = setup, trials
        self._stages: dict[str, Stage] = {}
        self._faulty_since: dict[str, float] = {}
        self._announced: set[int] = set()
        self._stop: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._line = report.ProgressLine()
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

    async def run(self) -> RunResult:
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

    async def _outcome(self, began: float, ended: float) -> RunResult:
        interruption = self._stop.result() if self._stop.done() else ""
        # Whoever we gave way to is waiting for us to let go of the driver too.
        await asyncio.sleep(0 if interruption else _LATE_XIDS)
        patience = min(_LAST_LOOK, self._setup.settings.poll_timeout)
        vitals = await self._setup.watch.last_readings(0 if interruption else patience)
        stuck = tuple(sorted(self._stress.pids))
        return RunResult(self._trials_so_far(vitals, ended), ended - began, interruption=interruption, stuck=stuck)

    def _trials_so_far(self, vitals: Mapping[str, HealthReadings], now: float) -> tuple[QualifyTarget, ...]:
        trials = []
        for trial in self._trials:
            uuid, measured = trial.uuid, self._stress.results[trial.uuid]
            is_at_work = self._stages.get(uuid, "start") != "start" and not measured.ended_early
            trial = surroundings.beside(trial, self._setup.watch.busy_cards)
            trial = replace(trial, measured=measured, vitals=vitals[uuid], is_at_work=is_at_work)
            if any(judge.find_evidence(trial)):
                trial = replace(trial, faulty_for=now - self._faulty_since.setdefault(uuid, now))
            trials.append(trial)
        return tuple(trials)

    async def _keep_failures(self, began: float) -> None:
        while True:
            await asyncio.sleep(_LOOK_FOR_FAILURES)
            now = time.monotonic()
            trials = self._trials_so_far(self._setup.watch.readings(), now)
            self._setup.early.look_at(RunResult(trials, now - began, interruption="it is still running"))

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
        self._line.show(report.describe(elapsed, setup.seconds, stages, setup.watch.hottest(), stopped))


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


class EarlyFailures:
    """Stores a failure as soon as it is certain, so that `kill -9` or a crash hours later doesn't lose it."""

    def __init__(self, folder: StateFolder, procfs: Path) -> None:
        self._folder, self._procfs = folder, procfs
        self._stored: dict[str, Qualification] = {}
        self._storing: asyncio.Future[None] | None = None
        self.note = ""  # for the user

    def look_at(self, so_far: RunResult) -> None:
        """It writes on a thread: a slow disk must not keep us from giving way to a job."""
        if self._storing and not self._storing.done():
            return
        judged = judge.judge(so_far)
        failed = {trial.uuid: result for trial, result in judged if result.outcome == "failed" and not _is_fresh(trial)}
        if new := {uuid: result for uuid, result in failed.items() if uuid not in self._stored}:
            self._storing = in_background(lambda: self._store(new))

    def _store(self, results: dict[str, Qualification]) -> None:
        with contextlib.suppress(OSError):  # the end of the run tries again, and says what is wrong
            self.note = qualify_results.store(self._folder, list(results.values()), self._procfs) or self.note
            self._stored = self._stored | results

    async def merge(self, judged: Sequence[JudgedTarget]) -> tuple[list[JudgedTarget], list[Qualification]]:
        """The run's last word, in which a stored failure stands, and those of its results that are still news."""
        if self._storing:
            await asyncio.wait([self._storing])
        merged, news = [], []
        for trial, result in judged:
            stored = self._stored.get(trial.uuid)
            if stored and (result.outcome != "failed" or result.message == stored.message):
                result = stored
            elif not trial.refusal:
                news.append(result)
            merged.append(JudgedTarget(trial, result))
        return merged, news


def _is_fresh(trial: QualifyTarget) -> bool:
    """Whether it may yet turn out to be another GPU's doing."""
    return trial.faulty_for < _CAUSE_SHOWS_WITHIN and any(found.spreads for found in judge.find_evidence(trial))
