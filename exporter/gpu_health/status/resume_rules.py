"""May a node that we took out go back into service? Only on evidence about each card that took it out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpu_health.model.reasons import REPAIR_ACTIONS
from gpu_health.model.status import GpuStatus, Status
from gpu_health.status.devices import Device, all_parts
from gpu_health.status.findings import Card, Finding, has_condition

_AWAITS_RESET = {"mig_change_pending"}  # though its action is to configure
_RECURRING = {"fault_recurring"}
_PASSING_SKIPS = {"timeout", "killed", "paused", "settling", "failed"}  # the next health check may do better


@dataclass(frozen=True)
class Drain:
    """Why we drained or tainted the node. It outlasts a reboot."""

    findings: tuple[Finding, ...] = ()  # all since the node left service
    current: tuple[Finding, ...] = ()  # those that the reason names
    cards: tuple[Card, ...] = ()  # the node's at the time, as far as their UUIDs were known
    reasons: tuple[str, ...] = ()  # the last and the one before it, since Slurm may not have taken the last

    @property
    def is_node_wide(self) -> bool:
        return any(finding.card is None for finding in self.findings)

    @property
    def suspects(self) -> list[Card]:
        cards = [finding.card for finding in self.findings if finding.card]
        return [*cards, *self.cards] if self.is_node_wide else cards


class ResumeObstacle(NamedTuple):
    text: str
    needs_admin: bool = True  # else it may pass by itself


def to_probe(drain: Drain, gpus: list[GpuStatus]) -> list[GpuStatus]:
    found = [card.find(gpus) for card in drain.suspects]
    return [gpu for gpu in gpus if drain.is_node_wide or gpu in found]


def obstacle(
    drain: Drain, status: Status, outcomes: Mapping[str, str], expected_gpus: int, has_jobs: bool
) -> ResumeObstacle | None:
    """What keeps a node out that shows no fault any more. `outcomes` are of probes since it left, by device."""
    gpus = status["gpus"]
    return (
        _absent(drain, gpus, expected_gpus)
        or _unrepaired(drain, gpus)
        or _unproven(to_probe(drain, gpus), status, outcomes, has_jobs)
    )


def _absent(drain: Drain, gpus: list[GpuStatus], expected_gpus: int) -> ResumeObstacle | None:
    neighbours = {card.uuid for card in drain.cards}
    for card in drain.suspects:
        gpu = card.find(gpus)
        # A card that never told its UUID is known by its address, and a neighbour may have moved up to that.
        if not gpu or (card.address and not card.uuid and gpu["uuid"] in neighbours):
            return ResumeObstacle(
                f"the card {card.uuid or card.address or card.label} is gone, so an admin must decide"
            )
    is_vague = drain.is_node_wide or not all(card.uuid for card in drain.suspects)
    if is_vague and (count := len(all_parts(gpus))) < max(expected_gpus, 1):
        return ResumeObstacle(f"the node shows {count} of its {expected_gpus} GPUs, so an admin must decide")
    return None


def _unrepaired(drain: Drain, gpus: list[GpuStatus]) -> ResumeObstacle | None:
    suspects = to_probe(drain, gpus)
    for gpu in gpus:
        for condition in gpu["conditions"]:
            reason, label = condition["reason"], Card.of(gpu).label
            if reason in _RECURRING:
                return ResumeObstacle(f"GPU {label} keeps failing ({reason}), so an admin must decide")
            if gpu in suspects and (condition["action"] in REPAIR_ACTIONS or reason in _AWAITS_RESET):
                return ResumeObstacle(f"GPU {label} awaits a reset or repair ({reason})")
    return None


def _unproven(
    suspects: list[GpuStatus], status: Status, outcomes: Mapping[str, str], has_jobs: bool
) -> ResumeObstacle | None:
    for gpu in suspects:
        for part in Device(gpu).parts:
            outcome = outcomes.get(part.name, "timeout")
            label = Card.of(gpu).label
            if outcome == "passed":
                continue
            if has_condition(status, "probes_unavailable"):
                outcome = "probes_unavailable"
            elif has_jobs or outcome in _PASSING_SKIPS:
                return ResumeObstacle(f"GPU {label} has yet to pass a probe ({outcome})", needs_admin=False)
            return ResumeObstacle(f"GPU {label} can't be probed ({outcome}), so an admin must decide")
    return None
