"""`doctor`'s verdict: the common one, narrowed to a process's own GPUs and joined by its surroundings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_health.doctor import daemon_knowledge, mask_rules, own_gpus, pytorch, start_rules
from gpu_health.doctor.observations import Environment, VisibleDevice
from gpu_health.model.facts import Facts, Fault, Gpu, Identity, ProbeRecord, Usage
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, GpuVerdict, Step, Verdict, condition
from gpu_health.state.daemon_findings import Findings
from gpu_health.verdict import cuda_rules, machine_fixes, probe_safety
from gpu_health.verdict.cuda_mask import Mask, numbers_them_all
from gpu_health.verdict.judge import judge, with_policy

_SHUTS_OUT = ("unavailable", "busy")
_NO_DEVICE_FOR_A_BAD_MASK = (probe_safety.NO_DEVICE, start_rules.INVALID_DEVICE)


class PossibleCause(NamedTuple):
    condition: Condition
    device: VisibleDevice | None = None
    reworded: bool = False  # for this user, who can follow its steps

    @property
    def needs_admin(self) -> bool:
        needs_root = any(step.needs_root for step in self.condition.steps)
        return not self.reworded and (needs_root or not self.condition.traits.users_own)


class Diagnosis(NamedTuple):
    facts: Facts
    verdict: Verdict
    policy: Policy
    causes: tuple[PossibleCause, ...]  # why CUDA work would fail here, the root first; none if it wouldn't
    absent: tuple[Condition, ...] = ()  # of GPUs that never came up; they stop only a program that asks for them


def usage_of(device: VisibleDevice, facts: Facts) -> Usage | None:
    gpu = facts.gpu(device.gpu.address) if device.gpu else None
    return gpu.poll.targets().get(device.target) if gpu and gpu.poll else None


def of_a_hang(facts: Facts, policy: Policy, now: float) -> Diagnosis:
    """For `daemon_knowledge.certain_hang`."""
    verdict = judge(facts, _for_a_job(policy), now)
    causes = (*map(PossibleCause, verdict.conditions), *(cause for gpu in verdict.gpus for cause in _unusable(gpu)))
    return Diagnosis(facts, verdict, policy, causes)


def diagnose(facts: Facts, seen: Environment, known: Findings, policy: Policy, now: float) -> Diagnosis:
    policy = _for_a_job(policy)
    absent = own_gpus.absent_but_relevant(facts, seen, daemon_knowledge.lost_gpus(facts, known))
    never_up = tuple(machine_fixes.adapt(found, facts.machine, policy) for found in own_gpus.never_came_up(facts, seen))
    facts = _with_the_bus(replace(facts, gpus=(*facts.gpus, *absent)), seen)
    mask = own_gpus.read_mask(facts, seen)
    hiding = None if mask and numbers_them_all(mask, facts) and mask.kept else mask
    # A context that fails for a reason of the user's own is no evidence against the GPU.
    excuses = {device: start_rules.context_failure(device, usage_of(device, facts), seen) for device in seen.devices}
    evidence = [device for device in seen.devices if not excuses[device]]
    tried = tuple(_with_tries(gpu, evidence, seen, hiding, now) for gpu in facts.gpus)
    verdict = judge(replace(facts, gpus=tried), policy, now)
    judged = [daemon_knowledge.with_conditions(gpu, known, policy) for gpu in verdict.gpus]

    own = own_gpus.keys(facts, seen, hiding) | {gpu.key for gpu in absent}
    spoilers = _spoilers(judged, seen, facts)
    gpus = tuple(gpu for gpu in judged if gpu.gpu.key in own | spoilers)
    reworded = {found: start_rules.for_this_user(found, seen, facts) for found in verdict.conditions}
    node = [theirs or found for found, theirs in reworded.items()]
    narrowed = replace(facts, gpus=tuple(gpu.gpu for gpu in gpus))
    local = [
        *_of_starting(seen, mask, narrowed, policy, node, bool(spoilers)),
        *_of_the_devices_shown(seen, mask, narrowed),
        *list(filter(None, excuses.values()))[:1],
        *list(filter(None, (_failed(device) for device in evidence if not device.gpu)))[:1],
    ]
    counts = {by: count for by, count in verdict.devices.items() if by != "pci"}  # the bus has other jobs' GPUs too
    verdict = replace(verdict, conditions=(*node, *with_policy(local, policy)), gpus=gpus, devices=counts)
    causes = (
        cause._replace(reworded=cause.condition in reworded.values())
        for cause in _causes(verdict, seen, evidence, spoilers)
    )
    return Diagnosis(facts, verdict, policy, tuple(causes), never_up)


def _for_a_job(policy: Policy) -> Policy:
    """A job sees only its own GPUs, and a first call has had all the time that it will get."""
    return replace(policy, probe_interval=0, expect_gpus=None, out_of_time=True)


def _with_the_bus(facts: Facts, seen: Environment) -> Facts:
    """The rules' advice depends on what the machine has. Without a driver, the bus is all that shows the GPUs."""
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
    probes: dict[str, ProbeRecord] = {}
    faults = gpu.faults
    for device in (device for device in devices if device.gpu and device.gpu.address == gpu.identity.address):
        failure, daemons = device.failure, gpu.probes.get(device.target)
        if not device.tried:  # then the daemon's last word stands, unless CUDA has just started where it could not
            probes |= {device.target: daemons} if daemons and not cuda_rules.init_error(daemons) else {}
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


def _spoilers(gpus: Sequence[GpuVerdict], seen: Environment, facts: Facts) -> set[str]:
    """The GPUs whose trouble explains why CUDA doesn't start."""
    if not (seen.failure and own_gpus.may_come_from_a_sick_gpu(seen.failure, facts)):
        return set()
    return {gpu.gpu.key for gpu in gpus if any(_stops_others(gpu.gpu, found) for found in gpu.conditions)}


def _stops_others(gpu: Gpu, found: Condition) -> bool:
    return found.effect == "unavailable" and (cuda_rules.stops_others(gpu, found) or found.action == "reboot")


def _of_starting(
    seen: Environment, mask: Mask | None, facts: Facts, policy: Policy, node: Sequence[Condition], has_spoiler: bool
) -> Iterator[Condition]:
    """Why CUDA doesn't start or shows too few devices, unless the node or a sick GPU explains that."""
    failure, effects = seen.failure, {found.effect for found in node}
    # If CUDA shows more than we foretold, it took the entry after all.
    is_invalid = bool(mask and mask.problem and len(seen.devices) <= len(mask.kept))
    if mask and is_invalid and (facts.driver.count != 0 or not facts.gpus):
        yield mask_rules.invalid(seen, mask, facts)
    if seen.devices or "unavailable" in effects:
        return
    if failure and (found := start_rules.users_failure(failure, seen, facts.gpus)):
        yield found
    elif "unknown" in effects:
        return
    elif failure and failure.code not in (_NO_DEVICE_FOR_A_BAD_MASK if is_invalid else (probe_safety.NO_DEVICE,)):
        yield from () if has_spoiler else [start_rules.cannot_start(failure, seen, facts, policy)]
    elif mask and not mask.kept and facts.driver.count != 0:
        yield mask_rules.all_hidden(seen, facts)
    else:
        yield start_rules.none_visible(seen, facts, policy)


def _of_the_devices_shown(seen: Environment, mask: Mask | None, facts: Facts) -> Iterator[Condition]:
    count = len(seen.devices)
    if count and mask and (found := mask_rules.masks(seen, mask, facts)):
        yield found
    if count and seen.asked is not None and seen.asked >= count:
        yield mask_rules.out_of_range(seen, facts, seen.asked)
    if seen.torch and (found := pytorch.judge(seen.torch, seen, facts)):
        yield found


def _failed(device: VisibleDevice) -> Condition | None:
    if not device.failure or probe_safety.is_obstacle(device.failure):
        return None
    message = f"On cuda:{device.cuda}, {cuda_rules.describe(device.failure)}."
    return condition("probe_failed", message, Step("Use another GPU, and tell your admin"))


def _unusable(gpu: GpuVerdict, stops_all: bool = False) -> Iterator[PossibleCause]:
    others = ", and keeps CUDA from starting here" if stops_all else ""
    for found in (found for found in gpu.conditions if found.effect == "unavailable"):
        yield PossibleCause(replace(found, message=f"{gpu.gpu.identity} can't be used{others}. {found.message}"))


def _causes(
    verdict: Verdict, seen: Environment, evidence: Sequence[VisibleDevice], spoilers: set[str]
) -> Iterator[PossibleCause]:
    """What is known of the node and its GPUs comes before what is only a symptom of it."""
    blocking = [found for found in verdict.conditions if found.effect in _SHUTS_OUT]
    yield from (PossibleCause(found) for found in blocking if not found.traits.users_own)
    if not seen.devices:  # whatever hides them comes before the bare fact that none is visible
        yield from (PossibleCause(found) for found in verdict.conditions if found.reason == "visible_devices_invalid")
    own = [found for found in blocking if found.traits.users_own]
    yield from (
        PossibleCause(found) for found in own if not found.traits.symptom and found.reason != "torch_without_cuda"
    )
    yield from (PossibleCause(found) for found in verdict.conditions if found.effect == "unknown" and not seen.devices)
    if seen.asked is None or seen.asked >= len(seen.devices):
        shown = {device.gpu.address for device in seen.devices if device.gpu}
        for gpu in sorted(verdict.gpus, key=lambda gpu: gpu.gpu.key not in spoilers):
            yield from () if gpu.gpu.key in shown else _unusable(gpu, gpu.gpu.key in spoilers)
    for device in seen.asked_devices:
        if judged := next((gpu for gpu in verdict.gpus if device.gpu and gpu.gpu.key == device.gpu.address), None):
            found = [found for found in _conditions_of(judged, device.target) if found.effect in _SHUTS_OUT]
            fallback = [_failed(device)] if device in evidence else []
            yield from (PossibleCause(why, device) for why in found or filter(None, fallback))
    last = [found for found in own if found.traits.symptom or found.reason == "torch_without_cuda"]
    yield from map(PossibleCause, last or (() if seen.devices else verdict.conditions))


def _conditions_of(gpu: GpuVerdict, target: str) -> tuple[Condition, ...]:
    own = next((mig.conditions for mig in gpu.instances if mig.instance.uuid == target), ())
    return (*own, *gpu.conditions)
