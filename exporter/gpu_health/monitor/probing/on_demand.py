"""Probes that a caller waits for: all at once, retried at once, and over by a deadline."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Collection, Iterable, Sequence
from typing import NamedTuple

from gpu_health.model import selection
from gpu_health.model.facts import WHOLE_GPU, Claim, Facts, Phase
from gpu_health.model.status import Outcome
from gpu_health.monitor.probing import plan
from gpu_health.monitor.probing.records import ProbeResult, TargetKey
from gpu_health.monitor.probing.runner import Runner
from gpu_health.verdict import cuda_rules, probe_safety

_LOOK_AGAIN = 0.02


class OnDemandResult(NamedTuple):
    outcomes: dict[str, Outcome]  # by UUID, or by PCI address where that is not known
    held_by: list[int]  # our probes that have a context and won't end


def _named(facts: Facts, names: Sequence[str]) -> dict[TargetKey, str]:
    """Each target, with its name in the answer. A name that matches several GPUs is not certainly any one's."""
    clear = [name for name in names if sum(bool(selection.targets(gpu, [name])) for gpu in facts.gpus) == 1]
    found = {}
    for gpu in facts.gpus if clear or not names else ():
        named = selection.targets(gpu, clear)
        for target in plan.targets(gpu) if WHOLE_GPU in named else named:
            found[TargetKey(gpu.key, target)] = target or gpu.identity.uuid or gpu.key
    return found


async def _once_polled(runner: Runner, names: Sequence[str], deadline: float) -> Facts:
    """Just after a pause, nothing says yet which MIG instances there are."""
    while True:
        facts, now = runner.setup.node.refresh(), time.monotonic()
        concerned = [gpu for gpu in facts.gpus if selection.targets(gpu, names)]
        if any(not any(selection.targets(gpu, [name]) for gpu in concerned) for name in names):
            concerned = list(facts.gpus)
        if now >= deadline or not any(plan.awaits_poll(gpu, facts, runner.setup.policy, now) for gpu in concerned):
            return facts
        await asyncio.sleep(_LOOK_AGAIN)


async def _all(work: Iterable[Awaitable[object]]) -> None:
    """A plain gather that is cancelled returns with the first to end, while the others still hold their contexts."""
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, Exception):
            raise result


async def probe(runner: Runner, names: Sequence[str], claim: Claim, deadline: float) -> OnDemandResult:
    """No names means every GPU. If it is cancelled, it too ends its probes before it returns."""
    keys = _named(await _once_polled(runner, names, deadline), names)
    outcomes: dict[TargetKey, Outcome] = dict.fromkeys(keys, "timeout")

    async def probe_one(key: TargetKey) -> None:
        outcomes[key] = await _until_decided(runner, key, claim)

    async def probe_all() -> None:
        await _all(map(probe_one, keys))
        if any(cuda_rules.init_error(runner.setup.records.get(key)) for key in keys):
            await _start_cuda_elsewhere(runner, keys)

    runner.on_demand.update(keys.keys())
    work = asyncio.ensure_future(probe_all())
    try:
        await asyncio.wait([work], timeout=deadline - time.monotonic())
    finally:
        work.cancel()
        await asyncio.wait([work])
        runner.on_demand.subtract(keys.keys())
    if not work.cancelled():
        work.result()
    # One that another caller is still waiting for is that caller's to end.
    left = (runner.attempt(key) for key in runner.lingering() & keys.keys() if not runner.on_demand[key])
    held_by = [attempt.probe.child.pid for attempt in left if attempt and attempt.made_context]
    return OnDemandResult({name: outcomes[key] for key, name in keys.items()}, held_by)


async def _until_decided(runner: Runner, key: TargetKey, claim: Claim) -> Outcome:
    records = runner.setup.records
    for _ in range(cuda_rules.FAILURES_FOR_A_VERDICT):
        result = await _attempt(runner, key, claim)
        failure = result.failure
        is_decided = not failure or failure.error == "wrong_result" or probe_safety.is_obstacle(failure)
        # A look can be lost to a worker that is being replaced, so "unavailable" gets a second try too.
        if (is_decided or cuda_rules.is_confirmed(records.get(key), runner.setup.policy)) and not (
            result.skip == "unavailable" and result.cuda_started
        ):
            break
    if result.failure:
        return "unavailable" if probe_safety.is_obstacle(result.failure) else "failed"
    return result.skip or "passed"


async def _start_cuda_elsewhere(runner: Runner, tried: Collection[TargetKey]) -> None:
    """Whether cuInit fails for one GPU or for the node shows only on the others. They get no context."""
    others = _named(runner.setup.node.refresh(), ()).keys() - tried
    await _all(_attempt(runner, key, "before_job", may_make_context=False) for key in others)


async def _attempt(runner: Runner, key: TargetKey, claim: Claim, may_make_context: bool = True) -> ProbeResult:
    node, policy = runner.setup.node, runner.setup.policy
    while True:
        if earlier := runner.running(key):
            if may_make_context and runner.on_demand[key] == 1:  # a routine probe, which began too early to count
                runner.cancel([key])
            await asyncio.wait([earlier])
            continue
        facts, now = node.refresh(), time.monotonic()
        gpu = facts.gpu(key.address)
        if not (gpu and plan.awaits_poll(gpu, facts, policy, now)):
            break
        await asyncio.sleep(_LOOK_AGAIN)
    if not gpu or (runner.is_stuck and key not in runner.lingering()):
        return ProbeResult(skip="unavailable")
    if skip := plan.why_no_start(gpu, key.target, facts, policy, now, claim):
        return ProbeResult(skip=skip)
    task = runner.start(gpu, key.target, facts, claim, may_make_context)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        phase: Phase
        attempt = runner.attempt(key)
        is_ours = attempt is not None and attempt.probe.began >= now
        phase, seconds = (attempt.probe.phase, attempt.seconds_on_context) if attempt and is_ours else ("init", 0)
        runner.cancel([key])
        await asyncio.wait([task])
        if task.cancelled():  # recorded, so that no routine probe follows on the job's heels
            runner.cut_short(gpu, key.target, phase, seconds)
        raise
    return ProbeResult(skip="paused") if task.cancelled() else task.result()
