"""Makes the fixes of several conditions agree with each other.

For example, no fix resets a GPU when the node must reboot, or tries to repair a card that has to be sent back.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_health.model.verdicts import Condition, Repair, Step

# The strengths of the repairs. Each repair also does everything that the weaker ones do.
_NOTHING, _RESET, _BUS_RESET, _REBOOT, _POWER_CYCLE, _REPLACE = range(6)
_STRENGTHS: dict[Repair | None, int] = {
    "reset": _RESET,
    "bus_reset": _BUS_RESET,
    "reboot_if_it_repeats": _BUS_RESET,
    "reboot": _REBOOT,
    "power_cycle": _POWER_CYCLE,
}


class _Remedy(NamedTuple):
    """A repair that a condition needs, with the steps that do it."""

    strength: int
    steps: tuple[Step, ...]


def _strength(step: Step) -> int:
    return _STRENGTHS.get(step.repair, _NOTHING)


def _remedies(conditions: Iterable[Condition]) -> list[_Remedy]:
    """Returns the repairs that the conditions need, with the strongest first.

    A step that is only worth a try is left out, so that it does not replace other steps.
    """
    remedies = []
    for found in conditions:
        if found.effect == "notice":  # the site has lowered this condition to a notice, so no repair is needed
            continue
        if found.action == "replace":
            remedies.append(_Remedy(_REPLACE, found.steps[:1]))
        elif found.action in ("reset", "reboot"):
            remedies += [_Remedy(_strength(step), (step,)) for step in found.steps]
    return sorted(remedies, key=lambda remedy: -remedy.strength)


def _step_or_stronger(step: Step, remedies: Sequence[_Remedy]) -> tuple[Step, ...]:
    """Returns the steps of a stronger repair that makes this step needless, or else the step itself."""
    if strength := _strength(step):
        for remedy in remedies:
            # Until the card is replaced, the node's other GPUs may still need the reboot.
            if remedy.strength > strength and (strength, remedy.strength) != (_REBOOT, _REPLACE):
                return remedy.steps
    return (step,)


def _with_stronger_steps(conditions: Sequence[Condition], remedies: Sequence[_Remedy]) -> tuple[Condition, ...]:
    if not remedies:
        return tuple(conditions)
    return tuple(
        found
        if found.action == "replace"
        else replace(found, steps=tuple(new for step in found.steps for new in _step_or_stronger(step, remedies)))
        for found in conditions
    )


def on_a_gpu(conditions: Sequence[Condition], others: Iterable[Condition]) -> tuple[Condition, ...]:
    """Returns the conditions of a GPU or MIG instance, with each repair replaced by the strongest that is needed.

    `others` are the wider conditions that apply too: the node's, and for a MIG instance those of its GPU.
    """
    if not conditions:
        return ()
    # A reset in a node's condition is meant only for the one broken GPU that stops CUDA, so it is not counted here.
    wider = (found for found in others if found.traits.scope != "node" or found.action == "reboot")
    return _with_stronger_steps(conditions, _remedies((*conditions, *wider)))


def on_the_node(conditions: Sequence[Condition], of_gpus: Iterable[Condition]) -> tuple[Condition, ...]:
    """Returns the node's conditions, with weaker repairs replaced by a reboot or power cycle if one is needed."""
    if not conditions:
        return ()
    remedies = _remedies((*conditions, *of_gpus))
    return _with_stronger_steps(
        conditions, [remedy for remedy in remedies if remedy.strength in (_REBOOT, _POWER_CYCLE)]
    )
