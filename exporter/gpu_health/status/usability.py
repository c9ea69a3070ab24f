"""Says in words whether a GPU or a MIG instance can be used, and which conditions are the cause."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpu_health.common.text import counted
from gpu_health.model.reasons import REASONS, REPAIR_ACTIONS
from gpu_health.model.status import ConditionStatus, DeviceStatus, GpuStatus, InstanceStatus, Status

# The words that describe a device, worst first. Each key is a state, and whether a new process can use the device.
_WORDS = {
    ("unavailable", False): "Can't be used",
    ("unknown", False): "Not known to be usable",
    ("degraded", False): "Degraded, and too busy for a new process",
    ("busy", False): "Too busy for a new process",
    ("degraded", True): "Can be used, but degraded",
    ("ready", True): "Can be used",
}
_ACTIONS = (*REPAIR_ACTIONS, "investigate", "configure", "none")  # The most serious comes first.


class LeadingCondition(NamedTuple):
    """A condition that keeps a device from being ready, and the GPU or MIG instance that has the condition."""

    condition: ConditionStatus
    holder: GpuStatus | InstanceStatus | None  # None for the whole node


def words(device: DeviceStatus) -> str:
    return _WORDS[device["state"], bool(device["available"])]


def causes(status: Status, gpu: GpuStatus, instance: InstanceStatus | None = None) -> list[LeadingCondition]:
    """Returns the conditions that keep the GPU, or the given MIG instance, from being ready.

    The node's conditions come first, then the GPU's, then the instance's.
    """
    found = [
        LeadingCondition(shared, None) for shared in status["conditions"] if not REASONS[shared["reason"]].spares_gpus
    ]
    # A GPU repeats the conditions of its instances. Leave those out for an instance, because they may belong to another
    # instance.
    repeated = {own["reason"] for mig in gpu["mig_instances"] for own in mig["conditions"]} if instance else set()
    found += [LeadingCondition(own, gpu) for own in gpu["conditions"] if own["reason"] not in repeated]
    found += [LeadingCondition(own, instance) for own in instance["conditions"]] if instance else []
    return [cause for cause in found if cause.condition["effect"] != "notice"]


def rank(state: str, available: bool | None, conditions: Sequence[ConditionStatus]) -> tuple[int, int]:
    """Returns a sort key that puts the worst problem first."""
    most_serious = min((_ACTIONS.index(condition["action"]) for condition in conditions), default=len(_ACTIONS))
    return list(_WORDS).index((state, bool(available))), most_serious


def headline(status: Status) -> tuple[str, str]:
    """Returns the node's verdict in a few words, and the state that gives the headline its colour."""
    gpus = status["gpus"]
    states = [gpu["state"] for gpu in gpus]
    instances = [mig["state"] for gpu in gpus if gpu["state"] != "unavailable" for mig in gpu["mig_instances"]]
    node_effects = {condition["effect"] for condition in status["conditions"]}
    missing = any(condition["reason"] == "gpu_missing" for condition in status["conditions"])
    busy = sum(gpu["available"] is False and gpu["state"] != "unavailable" for gpu in gpus)

    def share(count: int) -> str:
        return f"{count} of {counted(len(gpus), 'GPU')}"

    for applies, text, state in (
        ("unavailable" in states, f"{share(states.count('unavailable'))} can't be used", "unavailable"),
        ("unavailable" in node_effects and not gpus, "No GPU can be used", "unavailable"),
        ("unavailable" in node_effects, "GPUs are missing" if missing else "The node has a fault", "unavailable"),
        ("unknown" in states, f"Can't tell whether {share(states.count('unknown'))} can be used", "unknown"),
        ("unknown" in node_effects or not status["ready"], "Can't tell whether the GPUs can be used", "unknown"),
        (not gpus, "No GPU was found", "unknown"),
        ("unavailable" in instances, f"{counted(instances.count('unavailable'), 'MIG instance')} can't be used",
         "degraded"),
        (busy, f"{share(busy)} too busy for a new process", "degraded" if "degraded" in states else "busy"),
        ("degraded" in states, f"Every GPU can be used, {states.count('degraded')} degraded", "degraded"),
    ):  # fmt: skip
        if applies:
            return text, state
    return "Every GPU can be used", "ready"
