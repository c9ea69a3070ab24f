"""Makes fixes agree: no GPU is reset when the node must reboot, and no card is revived that has to be sent back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_health.model.verdicts import Condition, Repair, Step

_NOTHING, _RESET, _BUS_RESET, _REBOOT, _POWER_CYCLE, _REPLACE = range(6)  # each does all that the ones before it do
_STRENGTHS: dict[Repair | None, int] = {
    "reset": _RESET,
    "bus_reset": _BUS_RESET,
    "reboot_if_it_repeats": _BUS_RESET,
    "reboot": _REBOOT,
    "power_cycle": _POWER_CYCLE,
}


class _Remedy(NamedTuple):
    strength: int
    steps: tuple[Step, ...]


def _strength(step: Step) -> int:
    return _STRENGTHS.get(step.repair, _NOTHING)


def _remedies(conditions: Iterable[Condition]) -> list[_Remedy]:
    """Those that are called for, the strongest first. A step that is only worth a try doesn't overrule others."""
    remedies = []
    for found in conditions:
        if found.effect == "notice":  # the site has chosen to live with it
            continue
        if found.action == "replace":
            remedies.append(_Remedy(_REPLACE, found.steps[:1]))
        elif found.action in ("reset", "reboot"):
            remedies += [_Remedy(_strength(step), (step,)) for step in found.steps]
    return sorted(remedies, key=lambda remedy: -remedy.strength)


def _overruled(step: Step, remedies: Sequence[_Remedy]) -> tuple[Step, ...]:
    if strength := _strength(step):
        for remedy in remedies:
            # Until the card is changed, the node's other GPUs may still need the reboot.
            if remedy.strength > strength and (strength, remedy.strength) != (_REBOOT, _REPLACE):
                return remedy.steps
    return (step,)


def _following(conditions: Sequence[Condition], remedies: Sequence[_Remedy]) -> tuple[Condition, ...]:
    if not remedies:
        return tuple(conditions)
    return tuple(
        found
        if found.action == "replace"
        else replace(found, steps=tuple(new for step in found.steps for new in _overruled(step, remedies)))
        for found in conditions
    )


def on_a_gpu(conditions: Sequence[Condition], others: Iterable[Condition]) -> tuple[Condition, ...]:
    """`others` also hold for it: the node's, and for a MIG instance its GPU's."""
    if not conditions:
        return ()
    # A node-wide reset is one GPU's, which keeps CUDA from starting on the rest.
    wider = (found for found in others if found.traits.scope != "node" or found.action == "reboot")
    return _following(conditions, _remedies((*conditions, *wider)))


def on_the_node(conditions: Sequence[Condition], of_gpus: Iterable[Condition]) -> tuple[Condition, ...]:
    if not conditions:
        return ()
    remedies = _remedies((*conditions, *of_gpus))
    return _following(conditions, [remedy for remedy in remedies if remedy.strength in (_REBOOT, _POWER_CYCLE)])
