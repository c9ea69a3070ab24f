"""Makes `doctor`'s diagnosis: judges one process's GPUs by the daemon's rules, and checks the process's environment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_health.doctor import daemon_knowledge, mask_rules, own_gpus, pytorch_rules, start_rules
from gpu_health.doctor.observations import Environment, VisibleDevice
from gpu_health.model.facts import Facts, Fault, Gpu, Identity, ProbeRecord, Usage
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, GpuVerdict, Step, Verdict, condition
from gpu_health.state.daemon_findings import Findings
from gpu_health.verdict import cuda_rules, machine_fixes, probe_safety
from gpu_health.verdict.cuda_mask import Mask, lists_all_in_order
from gpu_health.verdict.judge import judge, with_policy

_BLOCKING_EFFECTS = ("unavailable", "busy")
_NO_DEVICE_FOR_A_BAD_MASK = (probe_safety.NO_DEVICE, start_rules.INVALID_DEVICE)


class PossibleCause(NamedTuple):
    """A condition that may be why CUDA work fails, and the device that it affects."""

    condition: Condition
    device: VisibleDevice | None = None
    reworded: bool = False  # whether the condition was reworded with steps that the user can follow

    @property
    def needs_admin(self) -> bool:
        needs_root = any(step.needs_root for step in self.condition.steps)
        return not self.reworded and (needs_root or not self.condition.traits.users_own)


class Diagnosis(NamedTuple):
    """The verdict for one process's GPUs and environment, and the reasons why CUDA work would fail there."""

    facts: Facts
    verdict: Verdict
    policy: Policy
    causes: tuple[PossibleCause, ...]  # why CUDA work would fail, root cause first; empty if CUDA works
    # Conditions of GPUs that the driver could not initialise. They stop only a program that asks for those GPUs.
    absent: tuple[Condition, ...] = ()


def usage_of(device: VisibleDevice, facts: Facts) -> Usage | None:
    gpu = facts.gpu(device.gpu.address) if device.gpu else None
    return gpu.poll.targets().get(device.target) if gpu and gpu.poll else None


def without_the_driver(facts: Facts, policy: Policy, now: float) -> Diagnosis:
    """Returns the diagnosis for a pause, or for a hang that the daemon knows of (`daemon_knowledge.certain_hang`)."""
    verdict = judge(facts, _for_a_job(policy), now)
    causes = (*map(PossibleCause, verdict.conditions), *(cause for gpu in verdict.gpus for cause in _unusable(gpu)))
    return Diagnosis(facts, verdict, policy, causes)


def diagnose(facts: Facts, seen: Environment, known: Findings, policy: Policy, now: float) -> Diagnosis:
    """Judges this process's GPUs and environment, from what `doctor` saw and what the daemon knows."""
    policy = _for_a_job(policy)
    absent = own_gpus.absent_but_relevant(facts, seen, daemon_knowledge.lost_gpus(facts, known))
    never_up = tuple(machine_fixes.adapt(found, facts.machine, policy) for found in own_gpus.never_came_up(facts, seen))
    facts = _with_the_bus(replace(facts, gpus=(*facts.gpus, *absent)), seen)
    mask = own_gpus.read_mask(facts, seen)
    limiting_mask = None if mask and lists_all_in_order(mask, facts) and mask.kept else mask
    # A context that fails because of the user's environment is not evidence against the GPU.
    environment_failures = {
        device: start_rules.context_failure(device, usage_of(device, facts), seen) for device in seen.devices
    }
    evidence = [device for device in seen.devices if not environment_failures[device]]
    tried = tuple(_with_tries(gpu, evidence, seen, limiting_mask, now) for gpu in facts.gpus)
    verdict = judge(replace(facts, gpus=tried), policy, now)
    judged = [daemon_knowledge.with_conditions(gpu, known, policy) for gpu in verdict.gpus]

    own = own_gpus.own_gpu_keys(facts, seen, limiting_mask) | {gpu.key for gpu in absent}
    blockers = _gpus_that_block_cuda(judged, seen, facts)
    gpus = tuple(gpu for gpu in judged if gpu.gpu.key in own | blockers)
    reworded = {found: start_rules.for_this_user(found, seen, facts) for found in verdict.conditions}
    node = [for_user or found for found, for_user in reworded.items()]
    narrowed = replace(facts, gpus=tuple(gpu.gpu for gpu in gpus))
    local = [
        *_start_conditions(seen, mask, narrowed, policy, node, bool(blockers)),
        *_visible_device_conditions(seen, mask, narrowed),
        *list(filter(None, environment_failures.values()))[:1],
        *list(filter(None, (_probe_failed(device) for device in evidence if not device.gpu)))[:1],
    ]
    # The count of the PCI bus is left out, because it includes other jobs' GPUs.
    counts = {by: count for by, count in verdict.devices.items() if by != "pci"}
    verdict = replace(verdict, conditions=(*node, *with_policy(local, policy)), gpus=gpus, devices=counts)
    causes = (
        cause._replace(reworded=cause.condition in reworded.values())
        for cause in _causes(verdict, seen, evidence, blockers)
    )
    return Diagnosis(facts, verdict, policy, tuple(causes), never_up)


def _for_a_job(policy: Policy) -> Policy:
    """Adapts the policy for `doctor`, which must answer now and can't wait for periodic probes or a slow driver.

    The expected number of GPUs is dropped, because a job sees only its own GPUs.
    """
    return replace(policy, probe_interval=0, expect_gpus=None, out_of_time=True)


def _with_the_bus(facts: Facts, seen: Environment) -> Facts:
    """Adds what the PCI bus shows to the facts, because the advice depends on the machine's hardware.

    Without a working driver, only the bus shows the GPUs.
    """
    if not seen.bus:
        return facts
    gpus = {gpu.key: gpu for gpu in facts.gpus}
    if facts.driver.trouble and not seen.devices:
        for address, card in seen.bus.gpus.items():
            gpus[address] = replace(gpus.get(address) or Gpu(Identity(address)), pci=card)
    return replace(
        facts,
        gpus=tuple(gpus.values()),
        pci_count=len(seen.bus.gpus),
        has_nvswitch=seen.bus.has_nvswitch,
        passed_through=len(seen.bus.passed_through),
    )


def _with_tries(gpu: Gpu, devices: Sequence[VisibleDevice], seen: Environment, mask: Mask | None, now: float) -> Gpu:
    """Returns a copy of the GPU whose probe records are the results of the kernels that `doctor` tried to run."""
    probes: dict[str, ProbeRecord] = {}
    faults = gpu.faults
    for device in (device for device in devices if device.gpu and device.gpu.address == gpu.identity.address):
        failure, daemon_record = device.failure, gpu.probes.get(device.target)
        # For a device that was not tried, keep the daemon's last probe result. Drop the result if it says that CUDA
        # can't start, because CUDA has just started.
        if not device.tried:
            probes |= (
                {device.target: daemon_record} if daemon_record and not cuda_rules.init_error(daemon_record) else {}
            )
        elif failure and probe_safety.is_obstacle(failure):
            probes[device.target] = ProbeRecord(obstacle=failure)
        elif failure:
            streak = cuda_rules.FAILURES_FOR_A_VERDICT
            probes[device.target] = ProbeRecord(failure, streak, now, success=False, stuck_pid=device.stuck_pid)
        else:
            probes[device.target] = ProbeRecord(success=True, passed_at=now)
        if failure and failure.error == "wrong_result":
            faults += (Fault("wrong_result", 0, now, now, detail=failure.detail, target=device.target),)
    is_shown = any(device.gpu and device.gpu.address == gpu.identity.address for device in seen.devices)
    if own_gpus.should_be_shown(gpu, seen, mask) and not is_shown:
        probes[""] = ProbeRecord(probe_safety.NOT_LISTED, cuda_rules.FAILURES_FOR_A_VERDICT)
    return replace(gpu, probes=probes, faults=faults)


def _gpus_that_block_cuda(gpus: Sequence[GpuVerdict], seen: Environment, facts: Facts) -> set[str]:
    """Returns the keys of the faulty GPUs that keep CUDA from starting."""
    if not (seen.failure and own_gpus.may_come_from_a_faulty_gpu(seen.failure, facts)):
        return set()
    return {gpu.gpu.key for gpu in gpus if any(_stops_others(gpu.gpu, found) for found in gpu.conditions)}


def _stops_others(gpu: Gpu, found: Condition) -> bool:
    return found.effect == "unavailable" and (cuda_rules.stops_others(gpu, found) or found.action == "reboot")


def _start_conditions(
    seen: Environment,
    mask: Mask | None,
    facts: Facts,
    policy: Policy,
    node: Sequence[Condition],
    is_blocked_by_a_gpu: bool,
) -> Iterator[Condition]:
    """Yields why CUDA does not start or shows too few devices, unless the node or a faulty GPU explains that."""
    failure, effects = seen.failure, {found.effect for found in node}
    # An entry of CUDA_VISIBLE_DEVICES may only look invalid. If CUDA shows more devices than the valid entries name,
    # then CUDA has accepted that entry.
    is_invalid = bool(mask and mask.problem and len(seen.devices) <= len(mask.kept))
    if mask and is_invalid and (facts.driver.count != 0 or not facts.gpus):
        yield mask_rules.invalid(seen, mask, facts)
    if seen.devices or "unavailable" in effects:
        return
    if failure and (found := start_rules.init_failure_from_environment(failure, seen, facts.gpus)):
        yield found
    elif "unknown" in effects:
        return
    elif failure and failure.code not in (_NO_DEVICE_FOR_A_BAD_MASK if is_invalid else (probe_safety.NO_DEVICE,)):
        yield from () if is_blocked_by_a_gpu else [start_rules.cannot_start(failure, seen, facts, policy)]
    elif mask and not mask.kept and facts.driver.count != 0:
        yield mask_rules.all_hidden(seen, facts)
    else:
        yield start_rules.none_visible(seen, facts, policy)


def _visible_device_conditions(seen: Environment, mask: Mask | None, facts: Facts) -> Iterator[Condition]:
    """Yields the conditions about how the visible devices are numbered, and about what PyTorch sees."""
    count = len(seen.devices)
    if count and mask and (found := mask_rules.masks(seen, mask, facts)):
        yield found
    if count and seen.asked is not None and seen.asked >= count:
        yield mask_rules.out_of_range(seen, facts, seen.asked)
    if seen.torch and (found := pytorch_rules.judge(seen.torch, seen, facts)):
        yield found


def _probe_failed(device: VisibleDevice) -> Condition | None:
    if not device.failure or probe_safety.is_obstacle(device.failure):
        return None
    message = f"On cuda:{device.cuda}, {cuda_rules.describe(device.failure)}."
    return condition("probe_failed", message, Step("Use another GPU, and tell your admin"))


def _unusable(gpu: GpuVerdict, stops_all: bool = False) -> Iterator[PossibleCause]:
    consequence = ", and keeps CUDA from starting here" if stops_all else ""
    for found in (found for found in gpu.conditions if found.effect == "unavailable"):
        yield PossibleCause(replace(found, message=f"{gpu.gpu.identity} can't be used{consequence}. {found.message}"))


def _causes(
    verdict: Verdict, seen: Environment, evidence: Sequence[VisibleDevice], blockers: set[str]
) -> Iterator[PossibleCause]:
    """Yields the reasons why CUDA work would fail. Known problems of the node and its GPUs come before symptoms."""
    blocking = [found for found in verdict.conditions if found.effect in _BLOCKING_EFFECTS]
    yield from (PossibleCause(found) for found in blocking if not found.traits.users_own)
    if not seen.devices:  # An invalid CUDA_VISIBLE_DEVICES comes before the symptom that no device is visible.
        yield from (PossibleCause(found) for found in verdict.conditions if found.reason == "visible_devices_invalid")
    own = [found for found in blocking if found.traits.users_own]
    yield from (
        PossibleCause(found) for found in own if not found.traits.symptom and found.reason != "torch_without_cuda"
    )
    yield from (PossibleCause(found) for found in verdict.conditions if found.effect == "unknown" and not seen.devices)
    if seen.asked is None or seen.asked >= len(seen.devices):
        shown = {device.gpu.address for device in seen.devices if device.gpu}
        for gpu in sorted(verdict.gpus, key=lambda gpu: gpu.gpu.key not in blockers):
            yield from () if gpu.gpu.key in shown else _unusable(gpu, gpu.gpu.key in blockers)
    for device in seen.asked_devices:
        if judged := next((gpu for gpu in verdict.gpus if device.gpu and gpu.gpu.key == device.gpu.address), None):
            found = [found for found in _conditions_of(judged, device.target) if found.effect in _BLOCKING_EFFECTS]
            fallback = [_probe_failed(device)] if device in evidence else []
            yield from (PossibleCause(why, device) for why in found or filter(None, fallback))
    last = [found for found in own if found.traits.symptom or found.reason == "torch_without_cuda"]
    yield from map(PossibleCause, last or (() if seen.devices else verdict.conditions))


def _conditions_of(gpu: GpuVerdict, target: str) -> tuple[Condition, ...]:
    own = next((mig.conditions for mig in gpu.instances if mig.instance.uuid == target), ())
    return (*own, *gpu.conditions)
