"""Decides whether a probe may run. A probe must never make a job fail."""

from __future__ import annotations

from gpu_health.model.facts import MIB, Claim, Facts, Gpu, Poll, ProbeFailure, Skip, Usage
from gpu_health.model.policy import Policy
from gpu_health.verdict import driver

CONTEXT_MEMORY = 550 * MIB  # the most memory that a new context is known to take
SPARE_MEMORY = 2048 * MIB  # the memory that must be free before a probe shares a GPU with a job

NO_DEVICE, STUB_LIBRARY, SYSTEM_NOT_READY, DRIVER_MISMATCH = 100, 34, 802, 803
# The failure for a GPU that CUDA doesn't list, although cuInit worked.
NOT_LISTED = ProbeFailure("init", "CUDA_ERROR_NO_DEVICE", NO_DEVICE, "cuDeviceGet")
MPS_ERRORS = range(805, 811)
_JIT_ERRORS = {209, 218, 221, 222, 223}
_CROWDED_ERRORS = {2, 46, 101}  # "out of memory", "unavailable", and the code that old drivers give for "unavailable"


def is_obstacle(failure: ProbeFailure) -> bool:
    """Says whether the failure comes from the installation or the exporter's sandbox, and not from a GPU."""
    if failure.phase == "init":
        is_stub = failure.code == STUB_LIBRARY or "/stubs/" in failure.library
        return is_stub or failure.error in ("no_library", "not_started") or bool(failure.missing_file)
    return failure.code in _JIT_ERRORS


def is_held(usage: Usage) -> bool:
    """Says whether a process holds the GPU in exclusive mode. An MPS server doesn't count, as it accepts clients."""
    mps = any(process.mps_server for process in usage.processes or ())
    return usage.mode == "exclusive_process" and usage.is_open and not mps


def is_full(usage: Usage) -> bool:
    """Says whether running work leaves too little memory for a new context."""
    has_work = usage.in_use or usage.drives_desktop
    return has_work and usage.memory is not None and usage.memory.free < CONTEXT_MEMORY


def has_room(usage: Usage) -> bool:
    """Says whether enough memory is free for a probe to run beside a job."""
    return usage.memory is not None and usage.memory.free >= SPARE_MEMORY


def crowded_out(failure: ProbeFailure, usage: Usage) -> bool:
    """Says whether the probe failed only because of a job, the compute mode, or a probe of another exporter process."""
    mode_forbids = usage.mode == "prohibited" or (usage.mode == "exclusive_process" and usage.in_use)
    return failure.code in _CROWDED_ERRORS and (mode_forbids or is_full(usage) or is_taken_by_a_probe(usage))


def is_taken_by_a_probe(usage: Usage) -> bool:
    """Says whether the probe of another command leaves no place for a second context."""
    return usage.other_probe and (usage.mode == "exclusive_process" or not has_room(usage))


def reachable(gpu: Gpu, facts: Facts, policy: Policy, now: float) -> Poll | None:
    """Returns the GPU's poll if it makes sense to start CUDA on the GPU, and otherwise None."""
    return driver.trusted_poll(gpu, facts, policy, now) if gpu.identity.uuid and not gpu.trouble else None


def is_paused(gpu: Gpu, target: str, facts: Facts, claim: Claim) -> bool:
    return facts.paused or (claim == "none" and (facts.pause is not None or gpu.is_paused(target)))


def may_open_exclusive(policy: Policy, claim: Claim) -> bool:
    return policy.probe_exclusive or claim == "reserved"


def why_no_context(
    gpu: Gpu, target: str, facts: Facts, policy: Policy, now: float, claim: Claim = "none"
) -> Skip | None:
    """Returns why a probe may not create a context on this GPU or MIG instance, or None if it may."""
    if is_paused(gpu, target, facts, claim):
        return "paused"
    poll = reachable(gpu, facts, policy, now)
    usage = poll.targets().get(target) if poll else None
    if not (poll and usage) or usage.mode == "prohibited":
        return "unavailable"
    if driver.recovery_action(poll) in driver.RECOVERY_ACTIONS:
        return "unavailable"
    if driver.is_off_the_fabric(poll) and not driver.has_one_gpu(facts):
        return "unavailable"
    if gpu.qualify_run(target):
        return "in_use"
    exclusive = usage.mode == "exclusive_process"
    if exclusive and not may_open_exclusive(policy, claim):
        return "exclusive"
    # Any user can leave a probe on a GPU, for example with a slow `doctor`. That must not keep a Prolog from probing.
    may_share = policy.probe_in_use or (claim != "none" and usage.other_probe)
    if usage.in_use and not (may_share and has_room(usage) and not exclusive):
        return "in_use"
    if is_full(usage) or is_taken_by_a_probe(usage):
        return "in_use"
    if not usage.in_use and usage.unexplained is None:  # there may be a job that the exporter can't see
        return "unavailable"
    if claim == "none" and usage.changed_at is not None and now - usage.changed_at < policy.probe_settle:
        return "settling"
    return None
