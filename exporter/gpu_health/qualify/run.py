"""Runs `qualify` from start to end: asks who has the GPUs, tests the free ones, and records the results."""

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
from gpu_health.qualify import admission, conditions, judge, report, slurm, surroundings
from gpu_health.qualify.children import StressRun
from gpu_health.qualify.model import HealthReadings, JudgedTarget, QualifyTarget, RunResult
from gpu_health.qualify.slurm import DrainedNode, InsideJob
from gpu_health.qualify.watch import GpuWatcher
from gpu_health.slurm.settings import HookSettings
from gpu_health.sources import host
from gpu_health.state import qualify_results, qualify_runs
from gpu_health.state.folder import StateFolder
from gpu_health.state.qualify_runs import Announcement

# A GPU's links go down before the driver finds that it is lost, and the errors at a link's other end are read only at
# every sixth poll.
_CAUSE_SHOWS_WITHIN = 4.0
_TICK = 0.1
_JOB_CHECK_INTERVAL = 0.5
_FAILURE_CHECK_INTERVAL = 1.0
# Slurm's controller is asked this many times in a run, so that a burn-in of a whole cluster does not overload it. But
# the time between two queries is at least a second, and at most the poll interval.
_QUERIES_PER_RUN = 60
_LAST_POLL_TIMEOUT = 10.0
_LATE_XIDS = 0.2  # seconds by which the driver may report an Xid later than the call that failed
# Ctrl-Z (SIGTSTP) ends the run too, because the children would otherwise continue with nobody to stop them. SIGCONT
# shows that the run was suspended by SIGSTOP, and its children have then ended by themselves.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP, signal.SIGCONT)
# This part of --for is reserved for freeing the children's memory, taking the last readings and storing the results.
_WINDING_UP, _WINDING_UP_SHARE = 3.0, 0.25
_NO_XIDS = "Xids could not be detected, because neither NVML's events nor the kernel log can be read."


class QualifyRequest(NamedTuple):
    """What the user asked `qualify` to do."""

    settings: Settings
    launcher: Launcher
    slurm: HookSettings
    slurm_job: str  # the Slurm job in whose cgroup this process runs
    names: Sequence[str]
    started: float
    seconds: float
    is_reserved: bool  # whether the user promises that no other pod has the GPUs


class PassOptions(NamedTuple):
    """What `PassRunner` needs besides the targets."""

    settings: Settings
    launcher: Launcher
    watch: GpuWatcher
    announcement: Announcement
    drained: DrainedNode | None
    early: EarlyFailures
    started: float  # when the command started
    seconds: float  # the value of --for


async def qualify(monitor: Monitor, request: QualifyRequest) -> tuple[RunResult, list[JudgedTarget]]:
    """Tests the free GPUs, and judges and records the results. Raises CannotTell if nothing here may be tested."""
    settings, folder = request.settings, StateFolder(request.settings.state_path)
    claim = await _claim(monitor, request)
    own_job = claim.job.id if isinstance(claim, InsideJob) else ""
    snapshot = await admission.between_probes(monitor)
    targets = admission.refuse_unless_free(
        _requested_targets(snapshot, request, claim), snapshot, monitor.policy, own_job
    )
    before = conditions.verdict_after_a_pass(snapshot.facts, monitor.policy, snapshot.at)
    targets = [replace(target, unfit_before=conditions.unfit(target, before)) for target in targets]
    free = [target for target in targets if not target.refusal]
    admitted = [
        replace(target, earlier_passes=tuple(qualify_results.past_speeds(folder, target.gpu.uuid, target.instance)))
        for target in surroundings.with_speed_factors(free, snapshot.facts, settings.path_sysfs, bool(own_job))
    ]
    if not admitted:
        run = RunResult(tuple(targets))
        judged = judge.judge(run)
        failed = [result for _, result in judged if result.outcome == "failed"]
        note = qualify_results.record(folder, failed, settings.path_procfs) if failed else ""
        return replace(run, notes=(note,) if note else ()), judged

    facts, deadline = snapshot.facts, request.started + request.seconds
    admitted, devices = _with_memory_limits(admitted, facts, settings)
    watch = GpuWatcher(monitor, facts, admitted, settings.path_procfs, own_job)
    announced = [qualify_runs.AnnouncedTarget(target.gpu, target.instance) for target in admitted]
    with qualify_runs.announced(folder, announced, deadline - time.monotonic(), bool(own_job)) as announcement:
        drained = claim if isinstance(claim, DrainedNode) else None
        early = EarlyFailures(folder, settings.path_procfs)
        setup = PassOptions(
            settings, request.launcher, watch, announcement, drained, early, request.started, request.seconds
        )
        left = deadline - min(_WINDING_UP, _WINDING_UP_SHARE * request.seconds) - time.monotonic()
        run = await PassRunner(setup, admitted, devices, max(0, left)).run()
        tested = {target.uuid: target for target in run.targets}
        run = replace(
            run,
            targets=tuple(target if target.refusal else tested[target.uuid] for target in targets),
            has_every_gpu=not own_job and sum(not target.instance for target in admitted) == len(facts.gpus),
        )
        judged, unstored = await early.merge(judge.judge(run))
        note = qualify_results.record(folder, unstored, settings.path_procfs)
    detects_xids = any(facts.sources[name].up for name in ("nvml_events", "kmsg") if name in facts.sources)
    notes = ("" if detects_xids else _NO_XIDS, early.note, "" if settings.demo else note)
    return replace(run, notes=tuple(filter(None, notes))), judged


async def _claim(monitor: Monitor, request: QualifyRequest) -> DrainedNode | InsideJob | None:
    """Checks that no pause, Slurm job or pod forbids the test, and raises CannotTell if one does.

    Returns Slurm's permission to test the GPUs, or None if this is not a Slurm node.
    """
    settings = request.settings
    if monitor.refresh().paused:
        raise CannotTell("the exporter is paused, so qualify may not use the GPUs; `resume` ends the pause")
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
        # If Slurm itself runs in this pod, the GPUs belong to the pod, and Slurm's answer is enough.
        if not (in_pod and claim) and (why := admission.why_pods_are_unknown(programs, in_pod)):
            raise CannotTell(why)
    return claim


def _requested_targets(
    snapshot: Snapshot, request: QualifyRequest, claim: DrainedNode | InsideJob | None
) -> list[QualifyTarget]:
    """Returns the targets that were asked for, by --gpus, by the Slurm job or by CUDA_VISIBLE_DEVICES."""
    facts, names = snapshot.facts, request.names
    if not any(gpu.poll for gpu in facts.gpus):
        conditions = (*snapshot.verdict.conditions, *(each for gpu in snapshot.verdict.gpus for each in gpu.conditions))
        raise CannotTell(next((f"{each.reason}: {each.message}" for each in conditions), "NVML can't read any GPU"))
    if isinstance(claim, InsideJob):
        own = claim.own_devices(status_document.document(snapshot, request.launcher.simulated)["gpus"])
        return admission.refuse_outside_job(admission.named_targets(facts, names or own), own, claim.job.id)
    if not (names or request.settings.demo):
        names = admission.names_in_mask(facts, os.environ)
    return admission.named_targets(facts, names)


def _with_memory_limits(
    targets: Sequence[QualifyTarget], facts: Facts, settings: Settings
) -> tuple[list[QualifyTarget], list[DeviceUnderTest]]:
    """Works out how much memory each target must test at least, and how much it may take at most.

    Returns the targets with `least_memory` set, and a DeviceUnderTest with the memory cap for each target.
    """
    is_unified = _memory_is_the_hosts(facts, settings.path_procfs)
    spare = host.spare_memory(settings.path_procfs) if is_unified else None
    if is_unified and spare is None:
        raise CannotTell(f"the GPU shares the host's memory, and {settings.path_procfs}/meminfo can't be read")
    limited, devices = [], []
    for target in targets:
        gpu = facts.gpu(target.gpu.address)
        assert gpu and gpu.poll
        sharing = admission.sharing_memory(gpu.poll, target.instance)
        sharers = sum(other.gpu == target.gpu and other.instance in sharing for other in targets)
        usage, least = gpu.poll.targets()[target.instance], 0
        cap = admission.memory_cap(usage, sharers, spare, len(targets))
        if cap and is_unified:
            least = admission.least_of_unified_memory(usage, cap, host.total_memory(settings.path_procfs) or 0)
        limited.append(replace(target, least_memory=least))
        devices.append(DeviceUnderTest(target.uuid, target.gpu.address, cap))
    return limited, devices


def _memory_is_the_hosts(facts: Facts, procfs: Path) -> bool:
    """Says whether the GPUs share their memory with the host.

    On NVIDIA Grace machines they do. The exception is a machine where every GPU has its own memory, and the driver is
    set to hide that memory from the operating system.
    """
    is_kept = 'CoherentGPUMemoryMode: "driver"' in read_text(procfs / "driver/nvidia/params")
    usages = [usage for gpu in facts.gpus if gpu.poll for usage in gpu.poll.targets().values()]
    return facts.machine.unified_memory and not (is_kept and all(usage.memory for usage in usages))


class PassRunner:
    """Runs the passes on the free GPUs, and stops all passes as soon as a job or a command wants one of the GPUs."""

    def __init__(
        self, setup: PassOptions, targets: Sequence[QualifyTarget], devices: Sequence[DeviceUnderTest], seconds: float
    ) -> None:
        self._setup, self._targets = setup, targets
        self._stages: dict[str, Stage] = {}
        self._faulty_since: dict[str, float] = {}
        self._announced: set[int] = set()
        self._stop: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._line = report.ProgressLine()
        settings = setup.settings
        self._stress = StressRun(
            setup.launcher,
            devices,
            seconds,
            settings.probe_timeout,
            self._progressed,
            settings.path_sysfs,
            self._may_start,
        )

    async def run(self) -> RunResult:
        began, setup = time.monotonic(), self._setup
        with _signals_call(self._on_signal):
            guards = [self._watch_gpus(), self._store_early_failures(began)]
            if setup.drained:
                slurm_interval = min(setup.settings.poll_interval, max(1, setup.seconds / _QUERIES_PER_RUN))
                guards += [
                    self._ask(setup.drained.new_job, _JOB_CHECK_INTERVAL),
                    self._ask(setup.drained.back_in_service, slurm_interval),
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
        # After an interruption, don't wait for late Xids. The job or command that interrupted the run is waiting for
        # this process to release the driver.
        await asyncio.sleep(0 if interruption else _LATE_XIDS)
        patience = min(_LAST_POLL_TIMEOUT, self._setup.settings.poll_timeout)
        readings = await self._setup.watch.last_readings(0 if interruption else patience)
        stuck = tuple(sorted(self._stress.pids))
        return RunResult(self._targets_so_far(readings, ended), ended - began, interruption=interruption, stuck=stuck)

    def _targets_so_far(self, readings: Mapping[str, HealthReadings], now: float) -> tuple[QualifyTarget, ...]:
        targets, verdict = [], self._setup.watch.verdict_after_a_pass()
        for target in self._targets:
            uuid, measured = target.uuid, self._stress.results[target.uuid]
            is_at_work = self._stages.get(uuid, "start") != "start" and not measured.ended_early
            target = surroundings.with_busy_cards(target, self._setup.watch.busy_cards)
            target = replace(target, measured=measured, readings=readings[uuid], is_at_work=is_at_work)
            unfit, degraded_links = conditions.unfit(target, verdict), conditions.degraded_links(target, verdict)
            target = replace(target, unfit=unfit, degraded_links=degraded_links)
            if any(judge.find_evidence(target)):
                target = replace(target, faulty_for=now - self._faulty_since.setdefault(uuid, now))
            targets.append(target)
        return tuple(targets)

    async def _store_early_failures(self, began: float) -> None:
        while True:
            await asyncio.sleep(_FAILURE_CHECK_INTERVAL)
            now = time.monotonic()
            targets = self._targets_so_far(self._setup.watch.readings(), now)
            self._setup.early.store_certain(RunResult(targets, now - began, interruption="it is still running"))

    def _on_signal(self, number: int) -> None:
        name = signal.Signals(number).name
        self._interrupt("it was suspended" if number == signal.SIGCONT else f"it was stopped by {name}")

    def _interrupt(self, why: str) -> None:
        if why and not self._stop.done():
            self._stop.set_result(why)

    def _progressed(self, progress: Progress) -> None:
        self._stages[progress.uuid] = progress.stage

    async def _may_start(self, uuid: str) -> bool:
        """Says whether a child may create its context now. A job may have started while cuInit ran."""
        for pid in self._stress.pids - self._announced:
            self._setup.announcement.started(pid)
            self._announced.add(pid)
        why = await self._setup.watch.why_no_context(uuid, lambda: self._stress.open_contexts)
        self._interrupt(why or "")
        # Record the new context at once. A context that fails immediately is gone before `_watch_gpus` looks again, but
        # a poll may have seen that context and would take it for a job.
        asyncio.get_running_loop().call_soon(lambda: self._setup.watch.note(self._stress.open_contexts))
        return why is not None and not self._stop.done()

    async def _watch_gpus(self) -> None:
        setup = self._setup
        while True:
            if asker := setup.announcement.why_stop():
                self._interrupt(f"it gave way to {asker}")
            self._interrupt(setup.watch.why_interrupt(self._stress.open_contexts, self._stages))
            self._show_progress()
            await asyncio.sleep(_TICK)

    async def _ask(self, question: Callable[[], str], interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            self._interrupt(await in_background(question))

    def _show_progress(self) -> None:
        setup, results = self._setup, self._stress.results
        stopped = [str(target.gpu) for target in self._targets if results[target.uuid].ended_early]
        stages = [stage for uuid, stage in self._stages.items() if not results[uuid].ended_early]
        elapsed = time.monotonic() - setup.started
        self._line.show(report.describe(elapsed, setup.seconds, stages, setup.watch.hottest(), stopped))


@contextlib.contextmanager
def _signals_call(handler: Callable[[int], None]) -> Iterator[None]:
    """Calls the handler on each signal that ends a run. A signal that is ignored, as under nohup, stays ignored."""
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
    """Stores each failure as soon as it is certain, so that `kill -9` or a crash hours later does not lose it."""

    def __init__(self, folder: StateFolder, procfs: Path) -> None:
        self._folder, self._procfs = folder, procfs
        self._stored: dict[str, Qualification] = {}
        self._storing: asyncio.Future[None] | None = None
        self.note = ""  # a note for the user from the code that stores the results, or empty

    def store_certain(self, so_far: RunResult) -> None:
        """Stores the failures that have become certain.

        A thread does the writing, because a slow disk must not keep the test from stopping for a job.
        """
        if self._storing and not self._storing.done():
            return
        judged = judge.judge(so_far)
        failed = {
            target.uuid: result
            for target, result in judged
            if result.outcome == "failed" and not _may_be_caused_elsewhere(target)
        }
        if new := {uuid: result for uuid, result in failed.items() if uuid not in self._stored}:
            self._storing = in_background(lambda: self._store(new))

    def _store(self, results: dict[str, Qualification]) -> None:
        with contextlib.suppress(OSError):  # The end of the run tries again, and reports the error.
            self.note = qualify_results.store(self._folder, list(results.values()), self._procfs) or self.note
            self._stored = self._stored | results

    async def merge(self, judged: Sequence[JudgedTarget]) -> tuple[list[JudgedTarget], list[Qualification]]:
        """Returns the final results, and those among them that are not stored yet.

        If a failure was stored during the run, the target's final result is a failure too.
        """
        if self._storing:
            await asyncio.wait([self._storing])
        merged, unstored = [], []
        for target, result in judged:
            stored = self._stored.get(target.uuid)
            if stored and (result.outcome != "failed" or result.message == stored.message):
                result = stored
            elif result.outcome == "failed" or not target.refusal:
                unstored.append(result)
            merged.append(JudgedTarget(target, result))
        return merged, unstored


def _may_be_caused_elsewhere(target: QualifyTarget) -> bool:
    """Says whether the target's error is so new that another GPU may still turn out to be the cause."""
    return target.faulty_for < _CAUSE_SHOWS_WITHIN and any(found.spreads for found in judge.find_evidence(target))
