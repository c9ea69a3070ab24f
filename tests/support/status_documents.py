"""Status documents that tests write by hand, with only the keys that the pure decisions read."""

from gpu_health.model import fitness
from gpu_health.model.reasons import REASONS
from gpu_health.model.verdicts import Condition

MIB = 2**20


def condition(reason, effect=None, action=None, since="2025-01-01T00:00:00Z"):
    effect, action = effect or REASONS[reason].effect, action or REASONS[reason].action
    makes_unfit = fitness.makes_unfit(Condition(reason, effect, action, "", ()))
    return {"reason": reason, "effect": effect, "action": action, "makes_unfit": makes_unfit, "since": since}


def process(pid, mib=2000, **owner):
    return {"pid": pid, "memory_bytes": mib * MIB, "mps_server": False, **owner}


def _device(conditions=(), processes=(), unexplained_mib=0, state="ready"):
    return {
        "state": state,
        "conditions": [condition(item) if isinstance(item, str) else item for item in conditions],
        "processes": list(processes),
        "allocations": [],
        "unexplained_memory_bytes": unexplained_mib * MIB,
    }


def instance(name, **device):
    return {"mig_uuid": name, "gpu_instance": 7, "compute_instance": 0, **_device(**device)}


def gpu(slot, minor=None, index=None, uuid=None, instances=(), **device):
    """The card GPU-<slot>, at the address 0000:<slot>a:00.0."""
    return {
        "gpu": slot if index is None else index,
        "uuid": f"GPU-{slot}" if uuid is None else uuid,
        "pci_bus_id": f"0000:{slot}a:00.0",
        "minor": minor,
        "mig_enabled": bool(instances),
        "mig_instances": list(instances),
        **_device(**device),
    }


def status(*gpus, conditions=()):
    return with_fit({"ready": True, "gpus": list(gpus), "conditions": list(map(condition, conditions))})


def with_fit(document):
    """Adds the node's `fit` to a document that a test has written."""
    conditions = [each for holder in (document, *document["gpus"]) for each in holder["conditions"]]
    if not document["gpus"] and not any(each["reason"] == "gpu_missing" for each in conditions):
        return document | {"fit": None}
    if any(each["makes_unfit"] for each in conditions):
        return document | {"fit": False}
    is_unknown = any("unknown" in (each.get("state"), each.get("effect")) for each in (*document["gpus"], *conditions))
    return document | {"fit": None if is_unknown or not document["ready"] else True}
