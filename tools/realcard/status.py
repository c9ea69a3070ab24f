"""Reads the exporter's status document, and decides from it which GPUs the kit may use."""

from __future__ import annotations

from typing import Any

Document = dict[str, Any]

_MIB = 2**20
_IDLE_MEMORY = 64 * _MIB
# With these reasons, making a context would hang or fail, or an administrator has forbidden contexts.
_TAKES_NO_CONTEXT = ("driver_hung", "driver_lockup", "gpu_lost", "compute_prohibited", "mig_no_instances")
_REPAIRS = ("reset", "reboot", "replace")


def verdict(part: Document) -> str:
    """Returns the state of a GPU or MIG instance, followed by its reasons."""
    return " ".join([part["state"], *sorted(condition["reason"] for condition in part["conditions"])])


def verdicts(document: Document) -> str:
    node = [f"node: {condition['reason']}" for condition in document["conditions"]]
    return "; ".join([*node, *(f"{gpu['pci_bus_id']}: {verdict(gpu)}" for gpu in document["gpus"])]) or "no GPU"


def targets(document: Document) -> dict[str, Document]:
    """Returns what a job can run on, keyed by UUID: each GPU, or its MIG instances if it has any."""
    found = (target for gpu in document["gpus"] for target in gpu["mig_instances"] or [gpu])
    return {target.get("mig_uuid") or target["uuid"]: target for target in found}


def in_use(target: Document) -> bool:
    return bool(target["processes"] or target["unexplained_memory_bytes"])


def digits(uuid: str) -> str:
    """Returns only the hex digits of a UUID, which is the form that CUDA gives."""
    return uuid[4:].replace("-", "").lower()


def gpu_of(document: Document, uuid: str) -> Document:
    """Returns the GPU with this UUID, or the GPU that contains the MIG instance with this UUID."""
    gpus: list[Document] = document["gpus"]
    return next(gpu for gpu in gpus if uuid in targets({"gpus": [gpu]}))


def _why_not_idle(gpu: Document, reserved: bool = False) -> str:
    """Returns why the GPU may be in use, or "" if the document shows that nobody uses any part of it.

    If `reserved` is true, used memory is ignored, and only processes and utilisation count.
    """
    parts = gpu["mig_instances"] or [gpu]
    if any(part["processes"] for part in (gpu, *parts)) or gpu["telemetry"].get("gpu_utilization_ratio"):
        return "someone else is using it"
    if reserved:
        return ""
    if any(map(in_use, parts)):
        return "someone else is using it"
    if any(part["unexplained_memory_bytes"] is None or not part["memory"] for part in parts):
        return "the exporter can't tell whether someone is using it"
    # A desktop is not listed as a compute process, but filling the memory would harm it.
    memory = gpu["memory"]
    if not gpu["mig_instances"] and memory["reserved_bytes"] is not None and memory["used_bytes"] > _IDLE_MEMORY:
        return f"someone else holds {memory['used_bytes'] // _MIB} MiB of it"
    return ""


def is_node_idle(document: Document, reserved: bool = False) -> bool:
    return not any(_why_not_idle(gpu, reserved) for gpu in document["gpus"])


def why_not_free(document: Document, uuid: str) -> str:
    """Returns why a job must not use the target, or "" if its GPU is idle and the verdict calls it available."""
    target = targets(document)[uuid]
    return _why_not_idle(gpu_of(document, uuid)) or ("" if target["available"] else f"it is {verdict(target)}")


def _conditions(document: Document, uuid: str) -> list[Document]:
    parts = document, gpu_of(document, uuid), targets(document)[uuid]
    return [condition for part in parts for condition in part["conditions"]]


def _why_no_context(document: Document, uuid: str, reserved: bool) -> str:
    gpu = gpu_of(document, uuid)
    if found := [each["reason"] for each in _conditions(document, uuid) if each["reason"] in _TAKES_NO_CONTEXT]:
        return f"it is {found[0]}"
    return _why_not_idle(gpu, reserved)


def _awaits_repair(document: Document, uuid: str) -> bool:
    return any(each["effect"] == "unavailable" and each["action"] in _REPAIRS for each in _conditions(document, uuid))


def why_no_load(document: Document, uuid: str, reserved: bool) -> str:
    """Returns why the kit must not run its own work on the target, or "" if the kit may.

    Most reasons of the verdict are ignored, because the verdict may be wrong.
    """
    return _why_no_context(document, uuid, reserved) or ("it awaits a repair" if _awaits_repair(document, uuid) else "")


def why_no_probe(document: Document, uuid: str, reserved: bool) -> str:
    """Returns why the kit must not probe the target, or "" if the kit may.

    Unlike `why_no_load`, this allows a GPU that awaits a repair if the whole node is idle, because a hung driver would
    then harm no job.
    """
    is_a_risk = _awaits_repair(document, uuid) and not is_node_idle(document, reserved)
    risk = "it awaits a repair, and someone may be using another GPU" if is_a_risk else ""
    return _why_no_context(document, uuid, reserved) or risk


def essentials(document: Document) -> Document:
    """Returns a flat mapping of what a replay must reproduce: verdicts, and readings that don't depend on time."""
    found = {
        "driver": document["driver"]["version"],
        "node": sorted(condition["reason"] for condition in document["conditions"]),
        "gpus": [gpu["pci_bus_id"] for gpu in document["gpus"]],
    }
    for gpu in document["gpus"]:
        for part in (gpu, *gpu["mig_instances"]):
            probe = part["probe"] or {}
            values = {
                "verdict": verdict(part),
                **{key: part[key] for key in ("uuid", "name", "serial", "profile", "compute_mode") if key in part},
                **(part["memory"] or {}),
                "pids": sorted(process["pid"] for process in part["processes"] if process["pid"]),
                "probe_success": probe.get("success"),
                "probe_error": probe.get("error"),
                **part.get("telemetry", {}),
            }
            found |= {f"{part.get('mig_uuid') or gpu['pci_bus_id']} {key}": value for key, value in values.items()}
    return found
