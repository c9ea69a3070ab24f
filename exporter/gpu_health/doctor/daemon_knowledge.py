"""Joins what the daemon has found to what `doctor` sees in its own short look."""

from __future__ import annotations

from dataclasses import replace

from gpu_health.doctor.observations import Environment
from gpu_health.model.facts import Driver, Facts, Gpu, Trouble
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import GpuVerdict
from gpu_health.state.daemon_findings import Findings
from gpu_health.verdict.judge import state_of, with_policy


def named_uuids(seen: Environment) -> list[str]:
    """The mask's entries, if it says which GPUs it means without CUDA's help. A UUID may be cut short."""
    entries = [entry.strip() for entry in (seen.mask or "").split(",")]
    return entries if all(entry.startswith("GPU-") for entry in entries) else []


def _is_named(uuid: str, entries: list[str]) -> bool:
    return uuid.startswith(tuple(entries))


def may_meet_a_hang(known: Findings, seen: Environment) -> bool:
    entries = named_uuids(seen)
    return any(gpu.hang and (not entries or _is_named(gpu.identity.uuid, entries)) for gpu in known.gpus)


def certain_hang(known: Findings, seen: Environment) -> Facts | None:
    """The facts of a hang that this environment is sure to meet, so that no call need be tried."""
    entries = named_uuids(seen)[slice(None) if seen.asked is None else slice(seen.asked, seen.asked + 1)]
    hung = [gpu for gpu in known.gpus if gpu.hang and (not entries or _is_named(gpu.identity.uuid, entries))]
    has_them_all = seen.mask is None and seen.asked is None and not seen.scheduler.name
    if not (known.hang or (hung and (entries or has_them_all or len(hung) == len(known.gpus)))):
        return None
    gpus = tuple(Gpu(gpu.identity, trouble=gpu.hang) for gpu in hung)
    return Facts(gpus, Driver(known.hang, version=known.driver_version))


def with_hangs(facts: Facts, known: Findings) -> Facts:
    gpus = {gpu.key: gpu for gpu in facts.gpus}
    for found in (gpu for gpu in known.gpus if gpu.hang):
        hung = Gpu(found.identity)
        gpus[hung.key] = replace(gpus.get(hung.key, hung), identity=found.identity, trouble=found.hang)
    return replace(facts, gpus=tuple(gpus.values()))


def lost_gpus(facts: Facts, known: Findings) -> list[Gpu]:
    """Those that the daemon has given up on, and that NVML doesn't show us."""
    return [
        Gpu(gpu.identity, trouble=Trouble("unlisted"))
        for gpu in known.gpus
        if any(found.traits.gpu_is_gone for found in gpu.conditions) and not facts.gpu(gpu.identity.address)
    ]


def with_conditions(ours: GpuVerdict, known: Findings, policy: Policy) -> GpuVerdict:
    """Where the GPU answers us, our look is the newer one, and the daemon adds only what takes time to see."""
    theirs = next((gpu.conditions for gpu in known.gpus if gpu.identity.address == ours.gpu.identity.address), ())
    if ours.poll:
        seen = {found.reason for found in ours.conditions} | {"config_mismatch"}  # expect.* is not a job's business
        slow = [found for found in theirs if found.traits.effect == "degraded" and found.reason not in seen]
        conditions = with_policy((*ours.conditions, *slow), policy) if slow else None
    else:
        conditions = theirs if any(found.effect == "unavailable" for found in theirs) else None
    if not conditions:
        return ours
    state, available = state_of(conditions)
    if ours.available is False:  # perhaps by a condition of the node
        state, available = ours.state, False
    return replace(ours, conditions=conditions, state=state, available=available)
