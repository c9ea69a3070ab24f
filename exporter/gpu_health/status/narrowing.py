"""`--gpus` applied to a status document."""

from __future__ import annotations

from gpu_health.common.errors import CannotTell
from gpu_health.model import selection
from gpu_health.model.facts import Identity
from gpu_health.model.reasons import REASONS
from gpu_health.model.status import Status


def narrowed(status: Status, names: list[str]) -> Status:
    """A MIG instance's UUID stands for its GPU."""
    gpus = {Identity(gpu["pci_bus_id"], gpu["gpu"], gpu["uuid"], minor=gpu.get("minor")): gpu for gpu in status["gpus"]}
    parents = {mig["mig_uuid"].lower(): gpu["uuid"] for gpu in status["gpus"] for mig in gpu.get("mig_instances", ())}
    picked: list[Identity] = []
    for name in names:
        try:
            picked += selection.pick(list(gpus), [parents.get(name.lower(), name)])
        except LookupError as error:
            # A GPU that never answered has no UUID or minor number, and may be the one that is meant.
            nameless = [gpu for gpu in gpus if selection.cannot_know(gpu, name)]
            picked += nameless
            if not nameless and status.get("driver", {}).get("up"):
                raise CannotTell(str(error)) from None
    # That some other GPU is missing says nothing of these.
    elsewhere = [name for name, reason in REASONS.items() if reason.spares_gpus and reason.effect != "notice"]
    return {
        **status,
        "ready": bool(picked),
        "conditions": [found for found in status["conditions"] if found["reason"] not in elsewhere],
        "gpus": [gpu for identity, gpu in gpus.items() if identity in picked],
    }
