"""Limits a status document to the GPUs that `--gpus` names."""

from __future__ import annotations

from gpu_health.common.errors import CannotTell
from gpu_health.model import fitness, selection
from gpu_health.model.facts import Identity
from gpu_health.model.status import Status
from gpu_health.status.findings import conditions_of_every_gpu


def narrowed(status: Status, names: list[str]) -> Status:
    """Returns the status document with only the named GPUs. A MIG instance's UUID selects the instance's GPU."""
    gpus = {Identity(gpu["pci_bus_id"], gpu["gpu"], gpu["uuid"], minor=gpu["minor"]): gpu for gpu in status["gpus"]}
    parents = {mig["mig_uuid"].lower(): gpu["uuid"] for gpu in status["gpus"] for mig in gpu["mig_instances"]}
    picked: list[Identity] = []
    for name in names:
        try:
            picked += selection.pick(list(gpus), [parents.get(name.lower(), name)])
        except LookupError as error:
            # A GPU that never answered has no UUID or minor number, and may be the one that is meant.
            nameless = [gpu for gpu in gpus if selection.cannot_know(gpu, name)]
            picked += nameless
            if not nameless and status["driver"]["up"]:
                raise CannotTell(str(error)) from None
    kept = [gpu for identity, gpu in gpus.items() if identity in picked]
    conditions = conditions_of_every_gpu(status)
    # If the driver is broken, the names may match no GPU. Then only the node's conditions decide the fitness.
    answers = [gpu["fit"] for gpu in kept] or [False for condition in conditions if condition["makes_unfit"]]
    return {**status, "ready": bool(kept), "fit": fitness.of_all(answers, True), "conditions": conditions, "gpus": kept}
