"""A status document's verdict in one line, with an exit status."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from gpu_health.common.text import listed
from gpu_health.model.status import ConditionStatus, GpuNames, GpuStatus, Outcome, Status
from gpu_health.model.verdicts import STATES

FINE, FAILED, CANNOT_TELL = 0, 1, 3


def label(gpu: GpuNames) -> str:
    return str(gpu["pci_bus_id"] if gpu["gpu"] is None else gpu["gpu"])


def tally(gpus: Sequence[GpuStatus]) -> str:
    states = Counter(gpu["state"] for gpu in gpus)
    return ", ".join(f"{states[state]} {state}" for state in STATES if states[state]) or "no GPUs"


def conclude(status: Status, fail_on: Collection[str], complete: bool) -> tuple[int, str]:
    """The exit status, and a line that can serve as a drain reason."""
    if failing := matching(status, {"unavailable", *fail_on}):
        return FAILED, failing
    unknown = matching(status, {"unknown"})
    if unknown or not complete or not status.get("ready", True):
        return CANNOT_TELL, f"can't tell: {unknown or 'no answer in time'}"
    return FINE, f"ok: {tally(status['gpus'])}"


def conclude_probes(status: Status, outcomes: Mapping[str, Outcome], held_by: Sequence[int]) -> tuple[int, str]:
    """The same for probes on demand, of which each must have passed."""
    if failing := matching(status, {"unavailable"}):
        return FAILED, failing
    for mig in (mig for gpu in status["gpus"] for mig in gpu["mig_instances"] if mig["mig_uuid"] in outcomes):
        if mig["state"] == "unavailable":
            return FAILED, f"{mig['mig_uuid']}: {', '.join(found['reason'] for found in mig['conditions'])}"
    if held_by:
        return FAILED, f"a probe or qualify still holds its context: pid {listed(held_by)} is stuck in the driver"
    labels = {name: label(gpu) for gpu in status["gpus"] for name in (gpu["uuid"], gpu["pci_bus_id"])}
    by_outcome: dict[Outcome, list[str]] = {}
    for name, outcome in outcomes.items():
        by_outcome.setdefault(outcome, []).append(labels.get(name, name))
    passed = by_outcome.pop("passed", [])
    others = "; ".join(f"GPU {listed(names, most=8)}: {outcome}" for outcome, names in by_outcome.items())
    if "failed" in by_outcome:
        return FAILED, others
    if others or not passed:
        return CANNOT_TELL, f"can't tell: {matching(status, {'unknown'}) or others or 'no GPU answered in time'}"
    return FINE, f"ok: {len(passed)} passed"


def matching(status: Status, names: set[str]) -> str:
    """Such as: driver_mismatch; GPU 1 and 3: gpu_lost."""

    def reasons(conditions: list[ConditionStatus]) -> list[str]:
        return [found["reason"] for found in conditions if {found["reason"], found["effect"]} & names]

    node_wide = reasons(status["conditions"])
    by_reasons: dict[str, list[str]] = {}
    for gpu in status["gpus"]:
        bare_state: list[str] = [gpu["state"]] if gpu["state"] in names and not node_wide else []
        if found := reasons(gpu["conditions"]) or bare_state:
            by_reasons.setdefault(", ".join(found), []).append(label(gpu))
    return "; ".join([*node_wide, *(f"GPU {listed(gpus, most=8)}: {found}" for found, gpus in by_reasons.items())])
