"""What a node is taken out of service for, and how that reads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from gpu_health.common.text import listed
from gpu_health.model.status import ConditionStatus, GpuStatus, Status
from gpu_health.status.devices import Device

LEFTOVER = "leftover"
SEPARATOR = "; "


@dataclass(frozen=True)
class Card:
    """Indices shift when a card goes, so the label is only for people, unless nothing else is known."""

    label: str
    uuid: str = ""
    address: str = ""

    @classmethod
    def of(cls, gpu: GpuStatus) -> Card:
        return cls(gpu["pci_bus_id"] if gpu["gpu"] is None else str(gpu["gpu"]), gpu["uuid"], gpu["pci_bus_id"])

    def find(self, gpus: Iterable[GpuStatus]) -> GpuStatus | None:
        def is_it(gpu: GpuStatus) -> bool:
            if self.uuid and gpu["uuid"]:
                return self.uuid == gpu["uuid"]
            if self.address:
                return self.address == gpu["pci_bus_id"]
            return self.label in (str(gpu["gpu"]), gpu["pci_bus_id"])

        return next(filter(is_it, gpus), None)


@dataclass(frozen=True)
class Finding:
    what: str  # a reason, a state, or LEFTOVER
    card: Card | None = None  # None if it is the whole node's
    # Of a leftover:
    job: str = ""
    pids: tuple[int, ...] = ()
    size: int = 0  # in bytes
    baseline: int = 0  # the bytes that no process explained before the job


def faults(status: Status, fail_on: Collection[str], devices: Sequence[Device] | None = None) -> list[Finding]:
    """What is unavailable or named by `fail_on`: on the node, and on those devices or else on every GPU."""
    failing = {"unavailable", *fail_on}

    def reasons(conditions: Iterable[ConditionStatus]) -> list[str]:
        return [condition["reason"] for condition in conditions if {condition["reason"], condition["effect"]} & failing]

    # That some other GPU is missing says nothing of the given ones.
    node_wide = [reason for reason in reasons(status["conditions"]) if devices is None or reason != "gpu_missing"]
    found = [Finding(reason) for reason in node_wide]
    for device in [Device(gpu) for gpu in status["gpus"]] if devices is None else devices:
        state = device.status["state"]
        own = reasons([*device.gpu["conditions"], *device.status["conditions"]])
        found += [Finding(what, Card.of(device.gpu)) for what in own or [state] * (state in failing and not node_wide)]
    return list(dict.fromkeys(found))


def is_paused(status: Status) -> bool:
    return has_condition(status, "paused")


def has_condition(status: Status, reason: str) -> bool:
    return any(condition["reason"] == reason for condition in status["conditions"])


def describe(findings: Iterable[Finding]) -> str:
    """Such as: driver_mismatch; GPU 1 and 3: gpu_lost; GPU 0: job 4711 left pid 31337."""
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
