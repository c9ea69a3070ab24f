"""Decides which step would repair a node, and whether the node may have that step. It touches nothing outside."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_health.common.text import iso_time, listed
from gpu_health.model.incidents import RepairStep
from gpu_health.model.reasons import REASONS
from gpu_health.model.status import ConditionStatus, GpuStatus, Status, gpu_label
from gpu_health.status.devices import all_devices
from gpu_health.status.findings import Finding

DAY = 86400.0
_ADMIN = "so an admin must decide"
# No reset or reboot helps a card with one of these reasons, whatever its action is.
_BEYOND_REPAIR = {"fault_recurring": "keeps failing", "qualify_failed": "has failed qualify"}
_NEEDS_REPLACING = "must be replaced"
# The reasons that tell of work on a GPU whose processes are not listed.
_HELD = ("exclusive_held", "memory_full", "qualifying")


class Need(NamedTuple):
    """The step that the node's faults ask for."""

    step: RepairStep
    gpus: tuple[GpuStatus, ...] = ()  # the GPUs to reset
    resets_bus: bool = False

    def __str__(self) -> str:
        return "a reboot" if self.step == "reboot" else f"a reset of GPU {listed(map(gpu_label, self.gpus))}"


class Past(NamedTuple):
    """The steps that the node has already had."""

    in_this_drain: Collection[RepairStep]
    last_started: Mapping[RepairStep, float]  # the Unix time of each step's latest start, in any drain


def find_need(
    status: Status, faults: Sequence[Finding], site_actions: Mapping[str, str], were_reset: Collection[str] = ()
) -> Need | None:
    """Returns the strongest step that one of the faults asks for, or None if no fault asks for a reset or a reboot.

    `were_reset` are the PCI addresses of the GPUs that were reset in this drain. If one of them is still unfit, and no
    setting explains that, the reset has not helped.
    """
    actions: set[str] = set()
    to_reset, resets_bus = [], False
    for fault in faults:
        gpu = fault.card.find(status["gpus"]) if fault.card else None
        conditions = [each for each in _conditions_of(gpu, status) if each["reason"] == fault.what]
        asked = {each["action"] for each in conditions if each["effect"] != "notice"}
        # The hooks find a missing GPU by Slurm's count too, and the status then has no condition for it.
        actions |= asked if conditions else {_usual_action(fault.what, site_actions)}
        is_unexplained = any(each["makes_unfit"] and each["action"] == "investigate" for each in conditions)
        if is_unexplained and were_reset and (not gpu or gpu["pci_bus_id"] in were_reset):
            actions.add("reboot")
        if "reset" in asked:
            to_reset += [gpu] if gpu else status["gpus"]
            resets_bus |= any(each.get("needs_bus_reset") for each in conditions)
    if "reboot" in actions:
        return Need("reboot")
    gpus = tuple(gpu for gpu in status["gpus"] if gpu in to_reset)
    return Need("reset", gpus, resets_bus) if gpus else None


def why_beyond_repair(status: Status, seen: Sequence[Finding], site_actions: Mapping[str, str]) -> str:
    """Says which card needs a person rather than a reset or a reboot, or returns "" if none does.

    `seen` are all findings of this drain. They count because a GPU that is lost no longer shows its damaged memory.
    """
    for gpu in status["gpus"]:
        for condition in _conditions_of(gpu, status):
            why = _NEEDS_REPLACING if condition["action"] == "replace" else _BEYOND_REPAIR.get(condition["reason"])
            if why and condition["effect"] != "notice":
                return f"GPU {gpu_label(gpu)} {why}, {_ADMIN}"
    for finding in seen:
        if finding.card and _usual_action(finding.what, site_actions) == "replace":
            return f"GPU {finding.card.label} {_NEEDS_REPLACING}, {_ADMIN}"
    return ""


def choose(need: Need, allowed: Collection[RepairStep], past: Past, may_have_mig: bool, now: float) -> Need | str:
    """Returns the step to take, or else a clause that says why no step is left.

    A reboot does all that a reset does, so it stands in for a reset that is not possible or has not helped.
    `may_have_mig` is the answer for a GPU that can't say whether MIG is on.
    """
    refusals: dict[RepairStep, str] = {}
    for option in (need, Need("reboot")):
        if not (why_not := _why_not(option, allowed, past, may_have_mig, now)):
            return option
        refusals[option.step] = why_not
    untried = [why for step, why in refusals.items() if step not in past.in_this_drain]
    said = ["the fault is still there"] * bool(past.in_this_drain) + untried
    return f"{listed(said)}, {_ADMIN}"


def _why_not(option: Need, allowed: Collection[RepairStep], past: Past, may_have_mig: bool, now: float) -> str:
    step = option.step
    if step in past.in_this_drain:
        return f"a {step} was tried"
    if step not in allowed:
        return f"the setting repair allows no {step}"
    if any(_has_mig(gpu, may_have_mig) for gpu in option.gpus):
        return "a reset would delete the MIG instances"
    # A start in the future means that the clock was set back.
    if step in past.last_started and abs(now - past.last_started[step]) < DAY:
        return f"the hooks try no {step} until {iso_time(past.last_started[step] + DAY, 'minutes')}"
    return ""


def _has_mig(gpu: GpuStatus, if_unknown: bool) -> bool:
    """Says whether MIG is on, or would be on after a reset."""
    if any(condition["reason"] == "mig_change_pending" for condition in gpu["conditions"]):
        return True
    return if_unknown if gpu["mig_enabled"] is None and gpu["memory"] is None else bool(gpu["mig_enabled"])


def find_users(status: Status) -> Iterator[str]:
    """Yields a clause for each sign that a process or a pod has one of the GPUs."""
    for device in all_devices(status["gpus"]):
        seen, name = device.status, f"GPU {gpu_label(device.gpu)}"
        reasons = {condition["reason"] for condition in (*device.gpu["conditions"], *seen["conditions"])}
        for process in seen["processes"]:
            yield f"pid {process['pid']} has {name}" if process["pid"] else f"a process has {name}"
        if seen["allocations"]:
            yield f"{name} is allocated to a job or a pod"
        # The condition memory_unaccounted says that the memory has no owner among the host's processes.
        has_hidden_user = seen["unexplained_memory_bytes"] and "memory_unaccounted" not in reasons
        if has_hidden_user or reasons.intersection(_HELD) or seen.get("has_graphics_work"):
            yield f"{name} is in use"


def _conditions_of(gpu: GpuStatus | None, status: Status) -> list[ConditionStatus]:
    """Returns the conditions of a GPU and of its MIG instances, or without a GPU those of the node."""
    if not gpu:
        return status["conditions"]
    return [condition for device in all_devices([gpu]) for condition in device.status["conditions"]]


def _usual_action(reason: str, site_actions: Mapping[str, str]) -> str:
    usual: dict[str, str] = {name: traits.action for name, traits in REASONS.items()}
    return {**usual, **site_actions}.get(reason, "none")
