"""Finds the problems for which a node is taken out of service, and describes them in one line."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from gpu_health.common.text import listed
from gpu_health.model.reasons import REASONS
from gpu_health.model.status import ConditionStatus, GpuStatus, Status, gpu_label
from gpu_health.status.devices import Device

LEFTOVER = "leftover"
UNFIT = "unfit"
SEPARATOR = "; "
_ABOUT_ABSENT_GPUS = {name for name, reason in REASONS.items() if reason.about_absent_gpus}


@dataclass(frozen=True)
class Card:
    """The identity of a physical GPU.

    `label` is the name that messages show, usually the GPU's index. Indices change when a card disappears, so `find`
    compares labels only when it can compare neither UUIDs nor PCI addresses. A MIG instance whose GPU is not known
    stands for that GPU, with its own UUID.
    """

    label: str
    uuid: str = ""
    address: str = ""

    @classmethod
    def of(cls, gpu: GpuStatus) -> Card:
        return cls(gpu_label(gpu), gpu["uuid"], gpu["pci_bus_id"])

    def find(self, gpus: Iterable[GpuStatus]) -> GpuStatus | None:
        """Returns this card's entry among the GPUs, or None if the card is not there."""

        def is_same_card(gpu: GpuStatus) -> bool:
            if self.uuid.startswith("MIG-"):
                return any(part.has_name(self.uuid) for part in Device(gpu).parts)
            if self.uuid and gpu["uuid"]:
                return self.uuid == gpu["uuid"]
            if self.address:
                return self.address == gpu["pci_bus_id"]
            return self.label in (str(gpu["gpu"]), gpu["pci_bus_id"])

        return next(filter(is_same_card, gpus), None)


@dataclass(frozen=True)
class Finding:
    """One problem of the node or of a card. A leftover is a process or memory that a finished job left on a GPU."""

    what: str  # a reason, a state, or LEFTOVER
    card: Card | None = None  # None if the problem affects the whole node
    # The remaining fields are set only for a leftover.
    job: str = ""
    pids: tuple[int, ...] = ()
    size: int = 0  # in bytes
    baseline: int = 0  # the bytes of GPU memory that were in use before the job, but belonged to no visible process


def faults(status: Status, fail_on: Collection[str], devices: Sequence[Device] | None = None) -> list[Finding]:
    """Finds what makes the node unfit, and also the states and reasons that `fail_on` names."""
    return matching(status, {UNFIT, *fail_on}, devices)


def matching(status: Status, names: Collection[str], devices: Sequence[Device] | None = None) -> list[Finding]:
    """Finds the conditions whose reason or effect is in `names`.

    With UNFIT in `names`, also finds the conditions that make the node or a device unfit.
    The search covers the node, and the given devices or else every GPU.
    """

    def reasons(conditions: Iterable[ConditionStatus]) -> list[str]:
        return [
            condition["reason"]
            for condition in conditions
            if (UNFIT in names and condition["makes_unfit"])
            or condition["reason"] in names
            or condition["effect"] in names
        ]

    node_wide = reasons(status["conditions"] if devices is None else conditions_of_every_gpu(status))
    found = [Finding(reason) for reason in node_wide]
    for device in [Device(gpu) for gpu in status["gpus"]] if devices is None else devices:
        state = device.status["state"]
        own = reasons([*device.gpu["conditions"], *device.status["conditions"]])
        if not own and not node_wide and state in names:  # A GPU that has not answered yet has no condition.
            own = [state]
        found += [Finding(what, Card.of(device.gpu)) for what in own]
    return list(dict.fromkeys(found))


def conditions_of_every_gpu(status: Status) -> list[ConditionStatus]:
    """Returns the node's conditions that apply to the GPUs that are present. Those about absent GPUs are left out."""
    return [condition for condition in status["conditions"] if condition["reason"] not in _ABOUT_ABSENT_GPUS]


def is_paused(status: Status) -> bool:
    return has_condition(status, "paused")


def has_condition(status: Status, reason: str) -> bool:
    return any(condition["reason"] == reason for condition in status["conditions"])


def describe(findings: Iterable[Finding]) -> str:
    """Describes the findings in one line.

    For example: "driver_mismatch; GPU 1 and 3: gpu_lost; GPU 0: job 4711 left pid 31337".
    """
    node_wide, leftovers = [], []
    by_label: dict[str, dict[str, None]] = {}
    for finding in findings:
        if not finding.card:
            node_wide.append(finding.what)
        elif finding.what == LEFTOVER:
            left = f"pid {' '.join(map(str, finding.pids[:8]))}" if finding.pids else f"{finding.size >> 20} MiB"
            leftovers.append(f"GPU {finding.card.label}: job {finding.job} left {left}")
        else:
            by_label.setdefault(finding.card.label, {})[finding.what] = None
    by_reasons: dict[str, list[str]] = {}
    for label, reasons in by_label.items():
        by_reasons.setdefault(", ".join(reasons), []).append(label)
    grouped = [f"GPU {listed(labels, most=8)}: {reasons}" for reasons, labels in by_reasons.items()]
    return SEPARATOR.join(dict.fromkeys([*node_wide, *grouped, *leftovers]))
