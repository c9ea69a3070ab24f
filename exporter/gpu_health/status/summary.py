"""Summarises a status document as one line and an exit status."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from gpu_health.common.text import listed
from gpu_health.model.status import GpuStatus, Outcome, Status, gpu_label
from gpu_health.model.verdicts import STATES
from gpu_health.status import findings

FINE, FAILED, CANNOT_TELL = 0, 1, 3


def tally(gpus: Sequence[GpuStatus]) -> str:
    """Counts the GPUs in each state, such as "1 busy, 7 ready"."""
    states = Counter(gpu["state"] for gpu in gpus)
    return ", ".join(f"{states[state]} {state}" for state in STATES if states[state]) or "no GPUs"


def conclude(status: Status, fail_on: Collection[str], complete: bool) -> tuple[int, str]:
    """Returns the exit status, and a line that can serve as a drain reason."""
    fit = status["fit"]
    if faults := findings.faults(status, fail_on):
        return FAILED, findings.describe(faults)
    if fit and complete:
        return FINE, f"ok: {tally(status['gpus'])}"
    has_no_gpus = complete and status["ready"] and not status["gpus"]
    cause = matching(status, {"unknown"}) or ("this node has no NVIDIA GPU" if has_no_gpus else "no answer in time")
    return CANNOT_TELL, f"can't tell: {cause}"


def conclude_probes(status: Status, outcomes: Mapping[str, Outcome], held_by: Sequence[int]) -> tuple[int, str]:
    """Returns the exit status and a summary line for probes that a command asked for. FINE means that all passed.

    `held_by` has the pids of stuck processes that still hold a context.
    """
    if failing := matching(status, {"unavailable"}):
        return FAILED, failing
    for mig in (mig for gpu in status["gpus"] for mig in gpu["mig_instances"] if mig["mig_uuid"] in outcomes):
        if mig["state"] == "unavailable":
            return FAILED, f"{mig['mig_uuid']}: {', '.join(found['reason'] for found in mig['conditions'])}"
    if held_by:
        return FAILED, f"a probe or qualify still holds its context: pid {listed(held_by)} is stuck in the driver"
    labels = {name: gpu_label(gpu) for gpu in status["gpus"] for name in (gpu["uuid"], gpu["pci_bus_id"])}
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


def matching(status: Status, names: Collection[str]) -> str:
    """Describes what `findings.matching` finds, such as: driver_mismatch; GPU 1 and 3: gpu_lost."""
    return findings.describe(findings.matching(status, names))
