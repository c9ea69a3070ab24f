"""Finds what has changed from one verdict to the next."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from gpu_health.model.facts import NODE, Gpu
from gpu_health.model.verdicts import Condition, Verdict

Known = dict[str, tuple[str, list[str]]]  # the last reported state and reasons of each GPU, and of the node


class Change(NamedTuple):
    """A change in the state or the conditions of one GPU, or of the node."""

    gpu: Gpu | None  # None for the node
    state: str
    conditions: tuple[Condition, ...]
    new: list[Condition]
    ended: list[str]

    @property
    def reasons(self) -> str:
        return ", ".join(found.reason for found in self.conditions)

    @property
    def summary(self) -> str:
        return ": ".join(filter(None, [self.state, self.reasons])) or "no conditions"

    @property
    def detail(self) -> str:
        ended = [f"Ended: {', '.join(self.ended)}."] if self.ended else []
        return " ".join([found.message for found in self.new] + ended)

    @property
    def serious(self) -> list[Condition]:
        return list(filter(is_serious, self.new))


def is_serious(found: Condition) -> bool:
    """Says whether a condition is a problem. Notices, "busy" conditions and intended ones such as a pause are not."""
    return found.effect not in ("notice", "busy") and not found.traits.requested


def find_changes(verdict: Verdict, known: Known, is_ready: bool = True) -> Iterator[Change]:
    """Yields the differences between `known` and the verdict, and updates `known`.

    Until the verdict is ready, a reason that is missing from it is not assumed to have ended.
    """
    node_wide = any(found.effect != "notice" and not found.traits.spares_gpus for found in verdict.conditions)
    holders = [(None, "", verdict.conditions), *((gpu.gpu, gpu.state, gpu.conditions) for gpu in verdict.gpus)]
    for gpu, state, conditions in holders:
        key, reasons = gpu.key if gpu else NODE, sorted({found.reason for found in conditions})
        state_before, reasons_before = known.get(key, ("", []))
        # If a condition of the node changes a GPU's state, the change is reported once for the node, not for each GPU.
        if reasons == reasons_before and (state == state_before or node_wide):
            continue
        new = [found for found in conditions if found.reason not in reasons_before]
        is_waiting = state == "unknown" and not conditions
        if not is_waiting and (is_ready or new or key not in known):
            known[key] = state, [*reasons]
            yield Change(gpu, state, conditions, new, [reason for reason in reasons_before if reason not in reasons])
