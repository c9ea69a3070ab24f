"""The one rule for "should a scheduler send a job here?".

The status document and the metrics carry its answers. `check`, the Slurm hooks, the Kubernetes controller and the
node-problem-detector plugin read those answers, and never apply the rule again.

An answer is True (fit), False (unfit) or None (unknown).
"""

from __future__ import annotations

from collections.abc import Iterable

from gpu_health.model.reasons import REPAIR_ACTIONS
from gpu_health.model.snapshot import Snapshot
from gpu_health.model.verdicts import Condition, GpuVerdict, InstanceVerdict, Verdict


def makes_unfit(condition: Condition) -> bool:
    """Says whether jobs should be kept away while the condition holds, even if a process could still start."""
    # What `doctor` finds in one user's environment says nothing about other jobs.
    if condition.effect == "notice" or condition.traits.scope == "doctor":
        return False
    needs_repair = condition.final_action in REPAIR_ACTIONS
    return condition.effect == "unavailable" or condition.reason == "fault_recurring" or needs_repair


def against_gpu(gpu: GpuVerdict, verdict: Verdict) -> list[Condition]:
    """Returns the conditions that make a GPU unfit. The node's count too, except those about GPUs that are absent."""
    of_the_node = [condition for condition in verdict.conditions if not condition.traits.about_absent_gpus]
    return list(filter(makes_unfit, (*of_the_node, *gpu.conditions)))


def of_gpu(gpu: GpuVerdict, verdict: Verdict) -> bool | None:
    """Returns the fitness of a GPU."""
    if against_gpu(gpu, verdict):
        return False
    return None if gpu.state == "unknown" else True


def of_instance(instance: InstanceVerdict, gpu: GpuVerdict, verdict: Verdict) -> bool | None:
    """Returns the fitness of a MIG instance. It is unfit while its GPU is, or by a condition of its own."""
    if of_gpu(gpu, verdict) is False or any(map(makes_unfit, instance.conditions)):
        return False
    return None if instance.state == "unknown" else True


def of_node(snapshot: Snapshot) -> bool | None:
    """Returns the fitness of the node."""
    verdict = snapshot.verdict
    if not (verdict.gpus or verdict.expects_gpus):  # a machine without GPUs needs no driver, so it is not unfit
        return None
    if any(map(makes_unfit, verdict.conditions)):
        return False
    return of_all((of_gpu(gpu, verdict) for gpu in verdict.gpus), snapshot.ready)


def of_all(answers: Iterable[bool | None], are_complete: bool) -> bool | None:
    """Joins the answers for several GPUs. The result is "fit" only if every GPU has answered, and is fit."""
    distinct = set(answers)
    if False in distinct:
        return False
    return True if distinct == {True} and are_complete else None


def most_nodes_to_take_out(gpu_nodes: int, share: float) -> int:
    """Returns how many unfit nodes a site lets us take out of service. That is always at least one."""
    return max(1, int(gpu_nodes * share + 1e-9))
