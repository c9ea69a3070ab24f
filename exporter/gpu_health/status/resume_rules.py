"""Decides whether a node that was drained or tainted may return to service.

The node returns only when there is evidence that each card that took it out of service works again.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpu_health.model.status import GpuStatus, Status
from gpu_health.status.devices import Device, all_parts
from gpu_health.status.findings import Card, Finding, has_condition

_AWAITS_RESET = {"mig_change_pending"}  # This reason needs a reset, although its action is "configure".
# Probe outcomes that need no admin, because the probe may pass at the next health check.
_TEMPORARY_OUTCOMES = {"timeout", "killed", "paused", "settling", "failed"}


@dataclass(frozen=True)
class Drain:
    """The record of why the Slurm hooks drained the node, or the controller tainted it.

    The record survives a reboot.
    """

    findings: tuple[Finding, ...] = ()  # every finding since the node left service
    current: tuple[Finding, ...] = ()  # the findings that the drain reason names
    cards: tuple[Card, ...] = ()  # the node's cards when it left service, if their UUIDs were known
    # The last two drain reasons. Both are kept, because Slurm may not have accepted the last.
    reasons: tuple[str, ...] = ()

    @property
    def is_node_wide(self) -> bool:
        return any(finding.card is None for finding in self.findings)

    @property
    def suspects(self) -> list[Card]:
        """Returns the cards that must be shown to work. After a node-wide finding, that is every card."""
        cards = [finding.card for finding in self.findings if finding.card]
        return [*cards, *self.cards] if self.is_node_wide else cards


class ResumeObstacle(NamedTuple):
    """A reason why the node may not return to service yet."""

    text: str
    needs_admin: bool = True  # False if the obstacle may go away by itself


def to_probe(drain: Drain, gpus: list[GpuStatus]) -> list[GpuStatus]:
    """Returns the GPUs that must pass a probe before the node may return to service."""
    found = [card.find(gpus) for card in drain.suspects]
    return [gpu for gpu in gpus if drain.is_node_wide or gpu in found]


def obstacle(
    drain: Drain, status: Status, outcomes: Mapping[str, str], expected_gpus: int, has_jobs: bool
) -> ResumeObstacle | None:
    """Returns what still keeps a node out of service after its faults have cleared, or None if it may return.

    `outcomes` has, for each device, the outcome of its probe since the node left service.
    """
    gpus = status["gpus"]
    return (
        absent(drain, gpus, expected_gpus)
        or _unrepaired(drain, gpus)
        or _unproven(to_probe(drain, gpus), status, outcomes, has_jobs)
    )


def absent(drain: Drain, gpus: list[GpuStatus], expected_gpus: int) -> ResumeObstacle | None:
    """Returns an obstacle if a suspect card is gone, or if the node has fewer GPUs than expected."""
    for card in drain.suspects:
        gpu = card.find(gpus)
        others = {known.uuid for known in drain.cards if known.address != card.address}
        # A card whose UUID was never read is known by its PCI address, and another card may now have that address.
        if not gpu or (card.address and not card.uuid and gpu["uuid"] in others):
            return ResumeObstacle(
                f"the card {card.uuid or card.address or card.label} is gone, so an admin must decide"
            )
    lacks_exact_cards = drain.is_node_wide or not all(card.uuid for card in drain.suspects)
    if lacks_exact_cards and (count := len(all_parts(gpus))) < (wanted := max(expected_gpus, 1)):
        return ResumeObstacle(f"the node shows {count} of its {wanted} GPUs, so an admin must decide")
    return None


def _unrepaired(drain: Drain, gpus: list[GpuStatus]) -> ResumeObstacle | None:
    """Returns an obstacle if any GPU is unfit, or if a suspect GPU still needs a reset."""
    suspects = to_probe(drain, gpus)
    for gpu in gpus:
        for condition in gpu["conditions"]:
            reason, label = condition["reason"], Card.of(gpu).label
            awaits_reset = gpu in suspects and reason in _AWAITS_RESET and condition["effect"] != "notice"
            if condition["makes_unfit"] or awaits_reset:
                return ResumeObstacle(f"GPU {label} needs a reset or repair ({reason})")
    return None


def _unproven(
    suspects: list[GpuStatus], status: Status, outcomes: Mapping[str, str], has_jobs: bool
) -> ResumeObstacle | None:
    """Returns an obstacle if a suspect GPU, or one of its MIG instances, has not passed a probe."""
    for gpu in suspects:
        for part in Device(gpu).parts:
            outcome = outcomes.get(part.name, "timeout")
            label = Card.of(gpu).label
            if outcome == "passed":
                continue
            if has_condition(status, "probes_unavailable"):
                outcome = "probes_unavailable"
            elif has_jobs or outcome in _TEMPORARY_OUTCOMES:
                return ResumeObstacle(f"GPU {label} has not passed a probe yet ({outcome})", needs_admin=False)
            return ResumeObstacle(f"GPU {label} can't be probed ({outcome}), so an admin must decide")
    return None
