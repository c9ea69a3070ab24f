"""Runs the probes that a caller waits for. They start together, and end by a deadline.

A probe that fails is tried again at once. After a timeout, that second try runs alone.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Iterable, Sequence
from typing import NamedTuple

from gpu_health.model import selection
from gpu_health.model.facts import WHOLE_GPU, Claim, Facts, Gpu
from gpu_health.model.status import Outcome
from gpu_health.monitor.probing import plan
from gpu_health.monitor.probing.records import ProbeResult, TargetKey
from gpu_health.monitor.probing.runner import Runner
from gpu_health.monitor.probing.turns import Turn
from gpu_health.verdict import cuda_rules, probe_safety

_CHECK_EVERY = 0.02  # the seconds between two checks for whether a poll or a probe's turn has come


class OnDemandResult(NamedTuple):
    """The answer to a request for probes."""

    outcomes: dict[str, Outcome]  # by UUID, or by PCI address if the UUID is not known
    held_by: list[int]  # the pids of the probes that still have a context and could not be ended


def _selected_targets(facts: Facts, names: Sequence[str]) -> dict[TargetKey, str]:
    """Returns the targets that the names select, each with the name to use for it in the answer.

    A name that matches several GPUs is ambiguous, and selects nothing.
    """
    unambiguous = [name for name in names if sum(bool(selection.targets(gpu, [name])) for gpu in facts.gpus) == 1]
    found = {}
    for gpu in facts.gpus if unambiguous or not names else ():
        named = selection.targets(gpu, unambiguous)
        for target in plan.targets(gpu) if WHOLE_GPU in named else named:
            found[TargetKey(gpu.key, target)] = target or gpu.identity.uuid or gpu.key
    return found


async def _once_polled(runner: Runner, names: Sequence[str], deadline: float) -> Facts:
    """Waits until the named GPUs have been polled or the deadline has passed, and returns the facts.

    Just after a pause, the MIG instances are not known until the first poll.
    """
    while True:
        facts, now = runner.setup.node.refresh(), time.monotonic()
        concerned = [gpu for gpu in facts.gpus if selection.targets(gpu, names)]
        if any(not any(selection.targets(gpu, [name]) for gpu in concerned) for name in names):
            concerned = list(facts.gpus)
        if now >= deadline or not any(plan.awaits_poll(gpu, facts, runner.setup.policy, now) for gpu in concerned):
            return facts
        await asyncio.sleep(_CHECK_EVERY)


async def _run_all(work: Iterable[Awaitable[object]]) -> None:
    """Runs all the work at the same time, and waits for every part to end, even when it is cancelled.

    A plain `gather` that is cancelled returns as soon as one probe ends, while the others still have contexts.
    """
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, Exception):
            raise result


async def probe(runner: Runner, names: Sequence[str], claim: Claim, deadline: float) -> OnDemandResult:
    """Probes the named GPUs, or every GPU if there are no names. Even if cancelled, it ends its probes first."""
    keys = _selected_targets(await _once_polled(runner, names, deadline), names)
    request = _Request(runner, keys, claim)
    runner.on_demand.update(keys.keys())
    work = asyncio.ensure_future(request.run())
    try:
        await asyncio.wait([work], timeout=deadline - time.monotonic())
        request.is_out_of_time = not work.done()
    finally:
        work.cancel()
        await asyncio.wait([work])
        runner.on_demand.subtract(keys.keys())
    if not work.cancelled():
        work.result()
    # A probe that another caller is still waiting for is left for that caller to end.
    left = (runner.attempt(key) for key in runner.still_alive() & keys.keys() if not runner.on_demand[key])
    held_by = [attempt.probe.child.pid for attempt in left if attempt and attempt.made_context]
    return OnDemandResult({name: request.outcomes[key] for key, name in keys.items()}, held_by)


def _outcome(result: ProbeResult) -> Outcome:
    if result.failure:
        return "unavailable" if probe_safety.is_obstacle(result.failure) else "failed"
    return result.skip or "passed"


def _has_timed_out(result: ProbeResult) -> bool:
    return result.failure is not None and result.failure.error == "timeout"


class _Request:
    """One caller's probes."""

    def __init__(self, runner: Runner, keys: Iterable[TargetKey], claim: Claim) -> None:
        self._runner, self._claim = runner, claim
        self._records, self._policy = runner.setup.records, runner.setup.policy
        self.outcomes: dict[TargetKey, Outcome] = dict.fromkeys(keys, "timeout")
        self._timeouts: dict[TargetKey, ProbeResult] = {}  # the first tries that have timed out
        # True once the deadline has passed. It stays false if the caller goes away, as after Ctrl-C.
        self.is_out_of_time = False

    async def run(self) -> None:
        # A target that timed out before this request goes first. Behind the others it might never get enough time.
        await _run_all(map(self._decide, sorted(self.outcomes, key=self._runs_alone, reverse=True)))
        # cuInit is tried on the other GPUs, to learn whether its error comes on one GPU or on all.
        if any(cuda_rules.init_error(self._records.get(key)) not in (None, "timeout") for key in self.outcomes):
            others = _selected_targets(self._runner.setup.node.refresh(), ()).keys() - self.outcomes.keys()
            await _run_all(map(self._try, others))

    def _runs_alone(self, key: TargetKey) -> bool:
        awaits_second_try = key in self.outcomes and cuda_rules.awaits_second_try(self._records.get(key), self._policy)
        return key in self._timeouts or awaits_second_try

    def _is_confirmed(self, key: TargetKey) -> bool:
        return cuda_rules.is_confirmed(self._records.get(key), self._policy)

    async def _decide(self, key: TargetKey) -> None:
        """Probes one target, and tries once more if it fails in a way that one probe can't prove."""
        result = await self._try_past_a_new_worker(key)
        is_wrong = result and result.failure and result.failure.error == "wrong_result"
        if result and _outcome(result) == "failed" and not (is_wrong or self._is_confirmed(key)):
            if _has_timed_out(result):
                self._timeouts[key] = result
            result = await self._try_past_a_new_worker(key)
            if result and _outcome(result) == "failed":
                self._records.confirm(key)
        if result:
            self.outcomes[key] = _outcome(result)
        elif self._is_confirmed(key):
            self.outcomes[key] = "failed"

    async def _try_past_a_new_worker(self, key: TargetKey) -> ProbeResult | None:
        """Runs a probe, and repeats it if its poll got no answer, as while the NVML worker is being replaced."""
        result = await self._try(key)
        return await self._try(key) if result and result.skip == "unavailable" and result.cuda_started else result

    async def _try(self, key: TargetKey) -> ProbeResult | None:
        """Runs one probe when its turn has come. Returns None for a second try that is no longer needed."""
        runner = self._runner
        with runner.turns.join() as turn:
            while True:
                if key in self._timeouts and ("failed" in self.outcomes.values() or self._is_confirmed(key)):
                    return None
                if self._make_way(key, turn):
                    facts, now = runner.setup.node.refresh(), time.monotonic()
                    gpu = facts.gpu(key.address)
                    if not (gpu and plan.awaits_poll(gpu, facts, self._policy, now)):
                        break
                await asyncio.sleep(_CHECK_EVERY)
            if not gpu or (runner.is_stuck and key not in runner.still_alive()):
                return ProbeResult(skip="unavailable")
            return await self._run(key, gpu, facts, now)

    def _make_way(self, key: TargetKey, turn: Turn) -> bool:
        """Cancels the routine probes that are in the way, and returns whether the target's probe may start now.

        A routine probe of the same target began before the request, so its result would not count.
        """
        runner = self._runner
        turn.is_alone = self._runs_alone(key)  # another caller's probe of the target may have timed out meanwhile
        in_the_way = runner.running_targets() if turn.is_alone else runner.running_targets() & {key}
        if key in self.outcomes:
            runner.cancel_routine(in_the_way)
        return runner.turns.has_come(turn) and not in_the_way

    async def _run(self, key: TargetKey, gpu: Gpu, facts: Facts, now: float) -> ProbeResult:
        """Runs one probe now. A target that the caller did not name gets no context."""
        runner, is_named = self._runner, key in self.outcomes
        claim = self._claim if is_named else "before_job"
        if skip := plan.why_no_start(gpu, key.target, facts, self._policy, now, claim):
            return ProbeResult(skip=skip)
        task = runner.start(gpu, key.target, facts, claim, may_make_context=is_named)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            await self._cut_short(key, gpu, task, now)
            raise
        return ProbeResult(skip="paused") if task.cancelled() else task.result()

    async def _cut_short(self, key: TargetKey, gpu: Gpu, task: asyncio.Task[ProbeResult], began: float) -> None:
        """Ends a running probe, and records it. Otherwise a routine probe would be due just as the job starts."""
        runner, attempt = self._runner, self._runner.attempt(key)
        is_this_attempt = attempt is not None and attempt.probe.began >= began
        phase = attempt.probe.phase if attempt and is_this_attempt else "init"
        seconds = attempt.seconds_on_context if attempt and is_this_attempt else 0
        runner.cancel([key])
        await asyncio.wait([task])
        if not task.cancelled():  # The probe had its result, and only its process was still ending.
            result = task.result()
            # A probe that timed out and can't be killed leaves no room for a second try, so it has failed for good.
            if _has_timed_out(result) and (key in self._timeouts or key in runner.still_alive()):
                self._records.confirm(key)
        elif key in self._timeouts and self.is_out_of_time:
            # The first try shows where the GPU hangs. This one may not have come that far.
            result = runner.time_out_again(gpu, key.target, self._timeouts[key])
        else:
            result = runner.cut_short(gpu, key.target, phase, seconds)
        if key in self.outcomes and result.failure and self._is_confirmed(key):
            self.outcomes[key] = _outcome(result)
