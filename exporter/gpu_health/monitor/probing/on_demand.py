"""Runs the probes that a caller waits for. They start together, are retried at once, and end by a deadline."""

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

_CHECK_EVERY = 0.02  # the seconds between two checks for whether a poll has arrived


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
    outcomes: dict[TargetKey, Outcome] = dict.fromkeys(keys, "timeout")

    async def probe_one(key: TargetKey) -> None:
        outcomes[key] = await _until_decided(runner, key, claim)

    async def probe_all() -> None:
        await _run_all(map(probe_one, keys))
        if any(cuda_rules.init_error(runner.setup.records.get(key)) for key in keys):
            await _start_cuda_on_other_gpus(runner, keys)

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
    # A probe that another caller is still waiting for is left for that caller to end.
    left = (runner.attempt(key) for key in runner.still_alive() & keys.keys() if not runner.on_demand[key])
    held_by = [attempt.probe.child.pid for attempt in left if attempt and attempt.made_context]
    return OnDemandResult({name: outcomes[key] for key, name in keys.items()}, held_by)


async def _until_decided(runner: Runner, key: TargetKey, claim: Claim) -> Outcome:
    """Probes one target, and tries again until the outcome is certain or the tries are used up."""
    records = runner.setup.records
    for _ in range(cuda_rules.FAILURES_FOR_A_VERDICT):
        result = await _attempt(runner, key, claim)
        failure = result.failure
        is_decided = not failure or failure.error == "wrong_result" or probe_safety.is_obstacle(failure)
        # The poll before the context gets no answer while the NVML worker is being replaced. The probe is then skipped
        # as "unavailable", so that result gets a second try too.
        if (is_decided or cuda_rules.is_confirmed(records.get(key), runner.setup.policy)) and not (
            result.skip == "unavailable" and result.cuda_started
        ):
            break
    if result.failure:
        return "unavailable" if probe_safety.is_obstacle(result.failure) else "failed"
    return result.skip or "passed"


async def _start_cuda_on_other_gpus(runner: Runner, tried: Collection[TargetKey]) -> None:
    """Tries cuInit on the other GPUs, without a context, to learn whether it fails on one GPU or on all."""
    others = _selected_targets(runner.setup.node.refresh(), ()).keys() - tried
    await _run_all(_attempt(runner, key, "before_job", may_make_context=False) for key in others)


async def _attempt(runner: Runner, key: TargetKey, claim: Claim, may_make_context: bool = True) -> ProbeResult:
    """Runs one probe, as soon as the target's previous probe has ended and the GPU has been polled."""
    node, policy = runner.setup.node, runner.setup.policy
    while True:
        if earlier := runner.running(key):
            # The running probe is a routine probe. It began before the request, so its result would not count.
            if may_make_context and runner.on_demand[key] == 1:
                runner.cancel([key])
            await asyncio.wait([earlier])
            continue
        facts, now = node.refresh(), time.monotonic()
        gpu = facts.gpu(key.address)
        if not (gpu and plan.awaits_poll(gpu, facts, policy, now)):
            break
        await asyncio.sleep(_CHECK_EVERY)
    if not gpu or (runner.is_stuck and key not in runner.still_alive()):
        return ProbeResult(skip="unavailable")
    if skip := plan.why_no_start(gpu, key.target, facts, policy, now, claim):
        return ProbeResult(skip=skip)
    task = runner.start(gpu, key.target, facts, claim, may_make_context)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        phase: Phase
        attempt = runner.attempt(key)
        is_this_attempt = attempt is not None and attempt.probe.began >= now
        phase, seconds = (
            (attempt.probe.phase, attempt.seconds_on_context) if attempt and is_this_attempt else ("init", 0)
        )
        runner.cancel([key])
        await asyncio.wait([task])
        # The cancelled probe is recorded. Otherwise a routine probe would be due at once, just as the caller's job
        # starts.
        if task.cancelled():
            runner.cut_short(gpu, key.target, phase, seconds)
        raise
    return ProbeResult(skip="paused") if task.cancelled() else task.result()
