"""Turns the facts into a verdict. The daemon, `check` and `doctor` all use this one path."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gpu_health.model.facts import WHOLE_GPU, Excuse, Facts, Gpu, Poll, Trouble, Usage
from gpu_health.model.policy import Policy
from gpu_health.model.reasons import REPAIR_ACTIONS, ReasonName
from gpu_health.model.verdicts import STATES, Condition, GpuVerdict, InstanceVerdict, State, Verdict
from gpu_health.verdict import (
    agreement,
    cuda_rules,
    driver,
    fault_rules,
    hardware_rules,
    history_rules,
    link_rules,
    machine_fixes,
    mode_rules,
    node_rules,
    probe_safety,
    qualify_rules,
    query_rules,
    startup_causes,
)

_EFFECT_ORDER = (*STATES, "notice")
_ACTION_ORDER = {action: place for place, action in enumerate(REPAIR_ACTIONS)}


def state_of(conditions: Iterable[Condition], known: bool = True) -> tuple[State, bool | None]:
    """Returns the state that the conditions give a device, and whether a new process can use the device."""
    effects: set[str] = {found.effect for found in conditions} | (set() if known else {"unknown"})
    state: State = next((state for state in STATES if state in effects), "ready")
    return state, None if state == "unknown" else not effects & {"unavailable", "busy"}


def with_policy(conditions: Iterable[Condition], policy: Policy) -> tuple[Condition, ...]:
    """Applies the site's own effects and actions, and sorts the conditions with the worst first."""
    effects, actions = policy.condition_effect, policy.condition_action
    changed = (
        replace(found, effect=effects.get(found.reason, found.effect), site_action=actions.get(found.reason))
        if found.reason in effects or found.reason in actions
        else found
        for found in conditions
    )
    return tuple(sorted(changed, key=_rank))


def _rank(found: Condition) -> tuple[int, int]:
    return _EFFECT_ORDER.index(found.effect), _ACTION_ORDER.get(found.final_action, len(_ACTION_ORDER))


def _stops_cuda(found: Condition) -> bool:
    """Says whether the condition is certain to make CUDA fail, whatever effect the site gives its reason."""
    return found.traits.effect == "unavailable" and not found.traits.spares_gpus


def judge(facts: Facts, policy: Policy, now: float) -> Verdict:
    """Returns the conditions and states of the node, its GPUs and their MIG instances."""
    trouble = None if facts.paused else node_rules.driver_trouble(facts, policy, now)
    polls = {gpu.key: driver.trusted_poll(gpu, facts, policy, now) for gpu in facts.gpus}
    by_model: dict[str, list[Poll]] = {}
    for gpu in facts.gpus:
        if (poll := polls[gpu.key]) and gpu.identity.name:
            by_model.setdefault(gpu.identity.name, []).append(poll)
    own = {}
    for gpu in facts.gpus:
        neighbours = [other for other in by_model.get(gpu.identity.name, ()) if other is not gpu.poll]
        own[gpu.key] = _own_conditions(gpu, polls[gpu.key], neighbours, trouble, facts, policy, now)
    explained = [key for key, conditions in own.items() if any(map(_stops_cuda, conditions))]
    cuda_init = cuda_rules.summarise_cuda_init(facts, explained, policy, now)
    of_driver = list(node_rules.conditions(facts, trouble, policy, now))
    broken = _broken_gpus(facts, own)
    if broken and len(broken) == len(facts.gpus):  # the GPUs' own conditions then say why NVML fails
        of_driver = [found for found in of_driver if not found.traits.last_resort]
    of_cuda = cuda_rules.node_conditions(cuda_init, broken[0] if broken else None, facts)
    conditions = with_policy((*of_driver, *of_cuda), policy)

    excuse: Excuse | None = "condition" if any(map(_stops_cuda, of_driver)) else None
    excuse = excuse or ("node_cuinit" if cuda_init.shared else None)
    shared = tuple(found for found in conditions if not found.traits.spares_gpus)
    node = _Node(facts, policy, trouble, cuda_init, shared, excuse, now)
    gpus = tuple(node.judge(gpu, polls[gpu.key], own[gpu.key]) for gpu in facts.gpus)
    conditions = agreement.on_the_node(conditions, (found for gpu in gpus for found in gpu.conditions))
    conditions = tuple(machine_fixes.adapt(found, facts.machine, policy) for found in conditions)
    gpus = tuple(map(node.with_final_fixes, gpus))

    all_hung = bool(gpus) and all(any(found.reason == "driver_hung" for found in gpu.conditions) for gpu in gpus)
    down = trouble or all_hung or driver.established(facts.driver.trouble, policy, now)
    up = False if down else None if facts.paused or facts.driver.count is None else True
    devices = {"pci": facts.pci_count, "nvml": facts.driver.count if up else None, "cuda": cuda_init.visible}
    seen_by = {by: count for by, count in devices.items() if count is not None}
    expects_gpus = bool(policy.expect_gpus or facts.absent_cards or facts.driver.count)
    return Verdict(conditions, gpus, up, seen_by, expects_gpus)


def _broken_gpus(facts: Facts, own: Mapping[str, Sequence[Condition]]) -> list[cuda_rules.BrokenGpu]:
    """Returns the GPUs that can make CUDA fail on the whole node, with the most serious case first."""
    broken = []
    for gpu in facts.gpus:
        why = next((found for found in own[gpu.key] if cuda_rules.stops_others(gpu, found)), None)
        if why and startup_causes.is_known_to_be_broken(gpu, facts):
            broken.append(cuda_rules.BrokenGpu(gpu, why))
    return sorted(broken, key=lambda found: _rank(found.why))


def _own_conditions(
    gpu: Gpu,
    poll: Poll | None,
    neighbours: Sequence[Poll],
    node_trouble: Trouble | None,
    facts: Facts,
    policy: Policy,
    now: float,
) -> list[Condition]:
    """Returns a GPU's conditions, except those that depend on who uses the GPU or on how its contexts fail."""
    is_node_wide = node_trouble and not node_trouble.pids  # stuck workers don't show which GPU hangs
    if is_node_wide and gpu.trouble and gpu.trouble.code not in driver.GRAVE:
        gpu = replace(gpu, trouble=None)  # the node's condition already reports this trouble
    own = list(fault_rules.conditions(gpu, poll, facts, policy, now))
    if not (own or node_trouble) and (failed := query_rules.query_failed(gpu, poll, neighbours, facts, policy, now)):
        own.append(failed)
    if wrong := cuda_rules.wrong_result(gpu, WHOLE_GPU, poll, policy):
        own.append(wrong)
    if poll and not any(found.traits.gpu_is_gone for found in own):
        own += mode_rules.configuration(gpu, poll, facts.machine, policy)
        own += hardware_rules.conditions(gpu, poll)
        own += link_rules.conditions(gpu, poll, neighbours, facts, policy)
    elif gpu.poll and any(found.final_action in REPAIR_ACTIONS for found in own):  # A repair may be in vain.
        own += hardware_rules.marks_of_replacement(gpu, gpu.poll)
    of_qualify = list(qualify_rules.results(gpu, WHOLE_GPU))
    own += [found for found in of_qualify if found.reason == "qualify_failed"]
    # Alone, `qualify_slow` or `fault_recurring` would make a GPU that has not answered look usable.
    if poll or own:
        own += [found for found in of_qualify if found.reason == "qualify_slow"]
        own += history_rules.recurring(gpu, now)
    if any(cuda_rules.is_confirmed(record, policy) for record in gpu.probes.values()):
        return [replace(found, effect="unavailable") if found.traits.refuses_work else found for found in own]
    return own


@dataclass(frozen=True)
class _Node:
    """Judges each GPU, given what has been found for the node as a whole."""

    facts: Facts
    policy: Policy
    trouble: Trouble | None
    cuda_init: cuda_rules.CudaInitSummary
    conditions: tuple[Condition, ...]  # the node's conditions that affect the state of every GPU
    excuse: Excuse | None
    now: float

    def judge(self, gpu: Gpu, poll: Poll | None, own: list[Condition]) -> GpuVerdict:
        has_own_excuse = any(_stops_cuda(found) and not found.traits.found_by_probes for found in own)
        excuse = self.excuse or ("condition" if has_own_excuse else None)
        own = self._without_repeats(own)
        instances: list[InstanceVerdict] = []
        if poll and poll.mig:
            # `no_permission` is about hidden instances, so it does not apply to the visible ones.
            for_instances = (found for found in own if found.reason != "no_permission")
            shared = (*self.conditions, *with_policy(for_instances, self.policy))
            for instance in poll.instances:
                found = with_policy(self._of_target(gpu, instance.uuid, instance.usage, own), self.policy)
                instances.append(InstanceVerdict(instance, *state_of((*shared, *found)), found))
            own += _from_instances(instances, are_all=not gpu.hidden_instances)
        elif poll:
            own += self._of_target(gpu, WHOLE_GPU, poll.usage, own)
        conditions = with_policy(own, self.policy)
        if any(found.effect == "unavailable" for found in (*self.conditions, *conditions)):
            conditions = tuple(found for found in conditions if not found.traits.last_resort)
        # A GPU without a poll is unknown, unless a condition says why there is no poll. Then the state follows from the
        # effect that the site gave that condition.
        says_why = (gpu.trouble and conditions) or any(found.traits.last_resort for found in conditions)
        known = bool(poll or says_why or self.trouble or self.facts.paused)
        state, available = state_of((*self.conditions, *conditions), known)
        return GpuVerdict(gpu, state, available, conditions, poll, tuple(instances), excuse)

    def with_final_fixes(self, gpu: GpuVerdict) -> GpuVerdict:
        """Returns the GPU's verdict with fixes that agree with each other, and that suit the machine."""

        def final(conditions: Sequence[Condition], *others: Condition) -> tuple[Condition, ...]:
            agreed = agreement.on_a_gpu(conditions, (*self.conditions, *others))
            return tuple(machine_fixes.adapt(found, self.facts.machine, self.policy) for found in agreed)

        if not (gpu.conditions or gpu.instances):
            return gpu
        instances = tuple(replace(mig, conditions=final(mig.conditions, *gpu.conditions)) for mig in gpu.instances)
        return replace(gpu, conditions=final(gpu.conditions), instances=instances)

    def _without_repeats(self, own: list[Condition]) -> list[Condition]:
        """Drops each condition that the node has too, or that another condition explains."""
        node_wide = {found.reason for found in self.conditions}
        present = node_wide | {found.reason for found in own}
        return [one for one in own if one.reason not in node_wide and present.isdisjoint(one.traits.explained_by)]

    def _of_target(self, gpu: Gpu, target: str, usage: Usage, own: list[Condition]) -> list[Condition]:
        """Returns the conditions that the whole GPU or one MIG instance gets from processes, probes and `qualify`."""
        if any(found.traits.gpu_is_gone for found in own):
            return []
        reasons = {found.reason for found in own}
        found = list(qualify_rules.running(gpu, target, self.now)) or list(
            mode_rules.occupancy(gpu.identity, usage, self.facts.sees_host_processes, self.now)
        )
        if target != WHOLE_GPU:
            found += [one for one in qualify_rules.results(gpu, target) if one.reason not in reasons]
        if usage.mode == "prohibited" and "compute_prohibited" not in reasons:
            found.append(mode_rules.prohibited(gpu.identity, self.policy))
        explained = self.excuse or any(other.effect == "unavailable" for other in own)
        failure = record.failure if (record := gpu.probes.get(target)) else None
        if target != WHOLE_GPU and (wrong := cuda_rules.wrong_result(gpu, target, gpu.poll, self.policy)):
            found += [] if wrong.reason in reasons else [wrong]
        elif failure and not explained and not probe_safety.crowded_out(failure, usage):
            found += filter(None, [cuda_rules.failed_probe(gpu, target, self.cuda_init, self.facts, self.policy)])
        return found


def _from_instances(instances: list[InstanceVerdict], are_all: bool) -> list[Condition]:
    """Returns the conditions that a GPU gets from its MIG instances.

    The GPU is busy only when no instance can be used. It is unavailable only when all instances have failed, and
    degraded when some have. `are_all` is false if the GPU may have more instances, which are hidden.
    """
    none_left = are_all and all(state_of(mig.conditions)[1] is False for mig in instances)
    all_failed = are_all and all(state_of(mig.conditions)[0] == "unavailable" for mig in instances)
    by_reason: dict[ReasonName, list[tuple[str, Condition]]] = {}
    for mig in instances:
        for found in mig.conditions:
            if found.effect != "busy" or none_left:
                by_reason.setdefault(found.reason, []).append((mig.instance.uuid, found))
    return [
        replace(
            first,
            effect="degraded" if first.effect == "unavailable" and not all_failed else first.effect,
            message=f"This affects {len(found)} of {len(instances)} MIG instances. {uuid}: {first.message}",
        )
        for found in by_reason.values()
        for uuid, first in found[:1]
    ]
