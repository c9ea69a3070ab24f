"""Runs the probes that the plan or a caller asks for, and hands their results to the records."""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpu_health.children.channel import PROBE_NAME
from gpu_health.common.tasks import Tasks
from gpu_health.model.facts import Claim, Facts, Gpu, Phase, ProbeFailure, Skip, SourceStatus
from gpu_health.monitor.probing import plan
from gpu_health.monitor.probing.attempt import Attempt, ProbeOptions
from gpu_health.monitor.probing.records import ProbeResult, TargetKey
from gpu_health.monitor.probing.turns import Turns
from gpu_health.sources.child import Child, wait_while_running
from gpu_health.verdict import cuda_rules, probe_safety

MAX_STUCK = 4  # once this many probes have survived SIGKILL, no more probes are started
# A probe that has spent this many seconds on its context may be hung. A healthy probe takes about one second.
_SUSPECT_AFTER = 3.0


class _Running(NamedTuple):
    task: asyncio.Task[ProbeResult]
    claim: Claim
    is_on_demand: bool


class Runner:
    """Starts, cancels and keeps track of the probes of one process."""

    def __init__(
        self,
        setup: ProbeOptions,
        tasks: Tasks,
        is_routine: Callable[[Gpu], bool],
        repeats: bool,
        on_result: Callable[[Gpu, str, ProbeResult], None],
        on_complete: Callable[[], None],
    ) -> None:
        """`is_routine` says which GPUs get routine probes, which no caller has asked for.

        `on_complete` is called when the verdict stops waiting for probes between two snapshots. That is the usual
        case, because a probe's process exits some time after its result.
        """
        self.setup, self._tasks, self._is_routine, self._repeats = setup, tasks, is_routine, repeats
        self._on_result, self._on_complete = on_result, on_complete
        self._running: dict[TargetKey, _Running] = {}
        # The latest attempt on each target. It is kept for as long as its child process lives.
        self._attempts: dict[TargetKey, Attempt] = {}
        self._timer: asyncio.TimerHandle | None = None
        # The number of callers that wait for each target. The plan starts no probe on these targets.
        self.on_demand: Counter[TargetKey] = Counter()
        self.turns = Turns()
        self.is_incomplete = True  # whether the verdict still waits for a probe

    def children(self, is_wanted: Callable[[TargetKey], bool] = lambda _: True) -> list[Child]:
        children = (attempt.probe.child for key, attempt in self._attempts.items() if is_wanted(key))
        return [child for child in children if not child.exited.done()]

    def still_alive(self) -> set[TargetKey]:
        """Returns the targets whose latest probe process has not exited."""
        return {key for key, attempt in self._attempts.items() if not attempt.probe.child.exited.done()}

    def attempt(self, key: TargetKey) -> Attempt | None:
        return self._attempts.get(key)

    def running(self, key: TargetKey) -> asyncio.Task[ProbeResult] | None:
        return self._running[key].task if key in self._running else None

    def running_targets(self) -> set[TargetKey]:
        return set(self._running)

    def status(self, facts: Facts) -> SourceStatus | None:
        """Returns whether probes are able to run, as the status of the source "cuda", or None if that is not known."""
        records = [record for gpu in facts.gpus for record in gpu.probes.values()]
        if obstacle := next((record.obstacle for record in records if record.obstacle), None):
            return SourceStatus(False, cuda_rules.probes_unavailable(obstacle).message)
        if self.is_stuck:
            return SourceStatus(False, "too many probes are stuck in the driver")
        return SourceStatus(True) if any(record.checked_at is not None for record in records) else None

    @property
    def is_stuck(self) -> bool:
        return len(self.stuck_pids()) >= MAX_STUCK

    def stuck_pids(self) -> list[int]:
        """Returns the pids of the probes that have survived SIGKILL, including those of earlier processes."""
        return [child.pid for child in self.children() if child.stuck] + self.setup.left_behind.stuck(PROBE_NAME)

    def follow_stuck(self) -> None:
        alive = [child.pid for child in self.children()] + self.setup.left_behind.alive(PROBE_NAME)
        self.setup.records.follow_stuck(alive)

    def start_due_probes(self, facts: Facts) -> None:
        """Starts the probes that are due, and sets a timer for the next probe."""
        if self._tasks.is_closed:
            return
        now = time.monotonic()
        gpus = {gpu.identity.address: gpu for gpu in facts.gpus if gpu.identity.address and self._is_routine(gpu)}
        taken = {*self._running, *+self.on_demand}
        load = plan.RunnerLoad(taken, self.is_stuck, self.still_alive(), self._repeats, self.turns.has_lone_probe)
        start, skip, wake_at, self.is_incomplete = plan.plan(gpus.values(), facts, self.setup.policy, load, now)
        for key, reason in skip.items():
            self.skip(gpus[key.address], key.target, reason)
        for key in start:
            self.start(gpus[key.address], key.target, facts)
        if self._timer:
            self._timer.cancel()
        self._timer = self._tasks.call_at(wake_at, self._plan_again) if wake_at < math.inf else None

    def _plan_again(self) -> None:
        was_incomplete = self.is_incomplete
        self.start_due_probes(self.setup.node.refresh())
        if was_incomplete and not self.is_incomplete:
            self._on_complete()

    def stop(self, facts: Facts) -> set[TargetKey]:
        """Cancels the probes that a pause or `qualify` forbids. Returns the targets whose probe processes must exit."""

        def is_forbidden(key: TargetKey, claim: Claim) -> bool:
            gpu = facts.gpu(key.address)
            return not gpu or bool(gpu.qualify_run(key.target)) or probe_safety.is_paused(gpu, key.target, facts, claim)

        claims: dict[TargetKey, Claim] = {key: running.claim for key, running in self._running.items()}
        stopped = {key for key in (*self._attempts, *claims) if is_forbidden(key, claims.get(key, "none"))}
        self.cancel(stopped)
        return stopped

    def cancel(self, keys: Iterable[TargetKey]) -> None:
        for key in keys:
            attempt = self._attempts.get(key)
            if task := self.running(key):
                task.cancel()
            if attempt:
                attempt.probe.child.end()

    def cancel_routine(self, keys: Iterable[TargetKey]) -> None:
        """Cancels those of the targets' running probes that no caller waits for."""
        self.cancel([key for key in keys if key in self._running and not self._running[key].is_on_demand])

    def skip(self, gpu: Gpu, target: str, reason: Skip) -> None:
        self._begin(gpu, target)
        self._end(gpu, target, ProbeResult(skip=reason, owes="start"))

    def cut_short(self, gpu: Gpu, target: str, phase: Phase, seconds: float) -> ProbeResult:
        """Records a probe that was cancelled after `seconds` on its context, and returns its result.

        The probe has failed only if it seems hung, and the target had already timed out.
        """
        record, policy = self.setup.records.get(TargetKey(gpu.identity.address, target)), self.setup.policy
        is_known_to_hang = record.has_timed_out and cuda_rules.is_confirmed(record, policy)
        seems_hung = seconds >= _SUSPECT_AFTER
        if seems_hung and (is_known_to_hang or cuda_rules.awaits_second_try(record, policy)):
            return self.time_out_again(gpu, target, ProbeResult(ProbeFailure(phase, "timeout"), for_context=True))
        self._begin(gpu, target, is_on_demand=True)
        return self._end(gpu, target, ProbeResult(skip="killed", cut_short_after=seconds if seems_hung else 0))

    def time_out_again(self, gpu: Gpu, target: str, timeout: ProbeResult) -> ProbeResult:
        """Records that a second try did not end in its caller's time, which makes the target fail."""
        self._begin(gpu, target, is_on_demand=True)
        self._end(gpu, target, timeout)
        self.setup.records.confirm(TargetKey(gpu.identity.address, target))
        return timeout

    def start(
        self, gpu: Gpu, target: str, facts: Facts, claim: Claim | None = None, may_make_context: bool = True
    ) -> asyncio.Task[ProbeResult]:
        """Starts a probe. It is a routine probe if there is no caller's `claim`."""
        key = TargetKey(gpu.identity.address, target)
        self._begin(gpu, target, is_on_demand=claim is not None)
        task = self._tasks.spawn(self._run(gpu, target, facts, claim or "none", may_make_context))
        self._running[key] = _Running(task, claim or "none", claim is not None)
        task.add_done_callback(self._tasks.guarded(lambda _: self._finished(key, task)))
        return task

    def _begin(self, gpu: Gpu, target: str, is_on_demand: bool = False) -> None:
        key, records = TargetKey(gpu.identity.address, target), self.setup.records
        records.began(key, time.monotonic(), plan.awaits_xid_probe(gpu, records.get(key)), is_on_demand)

    def _end(self, gpu: Gpu, target: str, result: ProbeResult) -> ProbeResult:
        self.setup.records.ended(TargetKey(gpu.identity.address, target), result, time.monotonic())
        self._on_result(gpu, target, result)
        return result

    async def _run(self, gpu: Gpu, target: str, facts: Facts, claim: Claim, may_make_context: bool) -> ProbeResult:
        key = TargetKey(gpu.identity.address, target)
        # No second probe is started while the previous probe's process lives. If that process is still alive after
        # `probe.timeout`, the new probe is recorded as a timeout.
        if (earlier := self._attempts.get(key)) and not (ended := earlier.probe.child.exited).done():
            await wait_while_running(
                [ended], max(0, earlier.probe.began + self.setup.policy.probe_timeout - time.monotonic())
            )
            if not ended.done():
                failure = ProbeFailure(earlier.probe.phase, "timeout")
                return self._end(
                    gpu, target, ProbeResult(failure, None, earlier.probe.durations, for_context=earlier.made_context)
                )
        if result := self._result_if_old_probe_lives(key):
            return self._end(gpu, target, result)
        self._attempts = {other: self._attempts[other] for other in self.still_alive()}
        try:
            attempt = self._attempts[key] = Attempt(self.setup, gpu, target, claim, facts)
        # The node is out of memory or processes, which is not the GPU's fault.
        except OSError as error:
            return self._end(gpu, target, ProbeResult(ProbeFailure("init", "not_started", detail=error.strerror or "")))
        async with attempt.held:
            try:
                return self._end(gpu, target, await attempt.run(may_make_context))
            finally:
                await _end_despite_cancellation(child := attempt.probe.child)
                if not child.exited.done():
                    self.setup.records.got_stuck(key, child.pid)

    def _result_if_old_probe_lives(self, key: TargetKey) -> ProbeResult | None:
        """Returns the result to record if an earlier daemon's probe of the target is still alive, or else None.

        No second probe is started beside a probe that could not be killed.
        """
        record, left_behind = self.setup.records.get(key), self.setup.left_behind
        if record.stuck_pid not in left_behind.alive(PROBE_NAME):
            return None
        if record.failure or record.stuck_pid in left_behind.stuck(PROBE_NAME):
            return ProbeResult(ProbeFailure(record.failure.phase if record.failure else "context", "timeout"))
        return ProbeResult(skip="killed")  # the old probe may only be slow to exit

    def _finished(self, key: TargetKey, task: asyncio.Task[ProbeResult]) -> None:
        del self._running[key]
        if task.cancelled():
            self.setup.records.cancelled(key, time.monotonic())
        self._plan_again()


async def _end_despite_cancellation(child: Child) -> None:
    """Ends the child and waits for its exit, up to the usual deadline, even if this task is cancelled.

    Otherwise the next probe would mistake the child for a stuck probe.
    """
    ending = asyncio.ensure_future(child.ended())
    while not ending.done():
        try:
            await asyncio.shield(ending)
        except asyncio.CancelledError:
            continue
