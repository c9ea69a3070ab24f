"""Combines what the daemon has found with what `doctor` sees during its own short run."""

from __future__ import annotations

from dataclasses import replace

from gpu_health.doctor.observations import Environment
from gpu_health.model.facts import Driver, Facts, Gpu, Trouble
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import GpuVerdict
from gpu_health.state.daemon_findings import Findings
from gpu_health.verdict.judge import state_of, with_policy


def named_uuids(seen: Environment) -> list[str]:
    """Returns the entries of CUDA_VISIBLE_DEVICES if all are GPU UUIDs, which identify GPUs without starting CUDA.

    A UUID may be shortened.
    """
    entries = [entry.strip() for entry in (seen.mask or "").split(",")]
    return entries if all(entry.startswith("GPU-") for entry in entries) else []


def _is_named(uuid: str, entries: list[str]) -> bool:
    return uuid.startswith(tuple(entries))


def may_meet_a_hang(known: Findings, seen: Environment) -> bool:
    """Says whether the daemon knows of a hung GPU that this process might use."""
    entries = named_uuids(seen)
    return any(gpu.hang and (not entries or _is_named(gpu.identity.uuid, entries)) for gpu in known.gpus)


def certain_hang(known: Findings, seen: Environment) -> Facts | None:
    """Returns the facts of a known hang that is sure to affect this process, so that no driver call need be tried."""
    entries = named_uuids(seen)[slice(None) if seen.asked is None else slice(seen.asked, seen.asked + 1)]
    hung = [gpu for gpu in known.gpus if gpu.hang and (not entries or _is_named(gpu.identity.uuid, entries))]
    may_use_every_gpu = seen.mask is None and seen.asked is None and not seen.scheduler.name
    if not (known.hang or (hung and (entries or may_use_every_gpu or len(hung) == len(known.gpus)))):
        return None
    gpus = tuple(Gpu(gpu.identity, trouble=gpu.hang) for gpu in hung)
    return Facts(gpus, Driver(known.hang, version=known.driver_version))


def with_hangs(facts: Facts, known: Findings) -> Facts:
    """Adds the hung GPUs that the daemon knows of to the facts."""
    gpus = {gpu.key: gpu for gpu in facts.gpus}
    for found in (gpu for gpu in known.gpus if gpu.hang):
        hung = Gpu(found.identity)
        gpus[hung.key] = replace(gpus.get(hung.key, hung), identity=found.identity, trouble=found.hang)
    return replace(facts, gpus=tuple(gpus.values()))


def lost_gpus(facts: Facts, known: Findings) -> list[Gpu]:
    """Returns the GPUs that the daemon reports as gone, and that NVML does not list for this process."""
    return [
        Gpu(gpu.identity, trouble=Trouble("unlisted"))
        for gpu in known.gpus
        if any(found.traits.gpu_is_gone for found in gpu.conditions) and not facts.gpu(gpu.identity.address)
    ]


def with_conditions(own_verdict: GpuVerdict, known: Findings, policy: Policy) -> GpuVerdict:
    """Adds the daemon's conditions to `doctor`'s own verdict on a GPU.

    If the GPU answered `doctor`, that answer is newer than the daemon's. Then only the daemon's degraded conditions are
    added, because `doctor` runs too briefly to detect them. If the GPU did not answer, the daemon's conditions replace
    `doctor`'s, provided that one of them makes the GPU unavailable.
    """
    daemon_conditions = next(
        (gpu.conditions for gpu in known.gpus if gpu.identity.address == own_verdict.gpu.identity.address), ()
    )
    if own_verdict.poll:
        # The expect.* settings do not concern a job, so config_mismatch is left out too.
        seen = {found.reason for found in own_verdict.conditions} | {"config_mismatch"}
        added = [found for found in daemon_conditions if found.traits.effect == "degraded" and found.reason not in seen]
        conditions = with_policy((*own_verdict.conditions, *added), policy) if added else None
    else:
        conditions = daemon_conditions if any(found.effect == "unavailable" for found in daemon_conditions) else None
    if not conditions:
        return own_verdict
    state, available = state_of(conditions)
    # Keep `doctor`'s state for a GPU that can't be used. The cause may be a condition of the node, which `conditions`
    # does not include.
    if own_verdict.available is False:
        state, available = own_verdict.state, False
    return replace(own_verdict, conditions=conditions, state=state, available=available)
