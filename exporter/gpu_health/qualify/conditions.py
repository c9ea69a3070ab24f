"""Finds the conditions that prevent a pass, because they would still hold if the GPU passed `qualify` now."""

from __future__ import annotations

from dataclasses import replace

from gpu_health.model import fitness
from gpu_health.model.facts import Facts, Gpu
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, GpuVerdict, Verdict
from gpu_health.qualify.model import QualifyTarget
from gpu_health.verdict import clearing
from gpu_health.verdict.judge import judge

_LINK_REASONS = ("nvlink_down", "pcie_degraded")


def verdict_after_a_pass(facts: Facts, policy: Policy, now: float) -> Verdict:
    """Returns the node's verdict without the facts that a pass disproves.

    A pass ends earlier results of `qualify`, and starts the count of recurring faults again. It also shows all that a
    probe shows, so failed probes are left out, and so are the faults that only wait for a probe to clear them.
    """

    def after_a_pass(gpu: Gpu) -> Gpu:
        clearable = ((fault, clearing.clearable_from(fault, gpu, facts, policy, now)) for fault in gpu.faults)
        faults = tuple(fault for fault, at in clearable if at is None or at > now)
        return replace(gpu, faults=faults, probes={}, qualifying={}, qualify_findings=(), card_faults=())

    return judge(replace(facts, gpus=tuple(map(after_a_pass, facts.gpus))), policy, now)


def unfit(target: QualifyTarget, verdict: Verdict) -> tuple[Condition, ...]:
    """Returns the conditions of the target, of its card and of the node that make the target unfit."""
    if not (gpu := _card(target, verdict)):
        return ()
    own = (found for mig in gpu.instances if mig.instance.uuid == target.instance for found in mig.conditions)
    return (*filter(fitness.makes_unfit, own), *fitness.against_gpu(gpu, verdict))


def degraded_links(target: QualifyTarget, verdict: Verdict) -> tuple[Condition, ...]:
    """Returns the conditions that say that the card has fewer lanes or NVLinks than it should have."""
    of_card = gpu.conditions if (gpu := _card(target, verdict)) else ()
    return tuple(found for found in of_card if found.reason in _LINK_REASONS and found.effect != "notice")


def _card(target: QualifyTarget, verdict: Verdict) -> GpuVerdict | None:
    wanted = (target.gpu.address, target.gpu.uuid)
    return next((gpu for gpu in verdict.gpus if (gpu.gpu.identity.address, gpu.gpu.identity.uuid) == wanted), None)
