"""Which of a card's `qualify` results still count. They are kept oldest first."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from gpu_health.model.facts import WHOLE_GPU
from gpu_health.model.qualification import Qualification
from gpu_health.monitor.state_format import Card

_MOST = 64  # MIG instances come and go


def last_number(card: Card) -> int:
    return card.qualified[-1].number if card.qualified else 0


def findings(card: Card) -> tuple[Qualification, ...]:
    """The failures and slow runs that nothing has ended."""
    found = (result for result in card.qualified if result.outcome in ("failed", "slow"))
    return tuple(result for result in found if result.number > card.cleared_through)


def with_result(card: Card, result: Qualification) -> Card:
    """It takes the place of its target's last one, except that "can't tell" ends nothing."""

    def stays(old: Qualification) -> bool:
        return old.target != result.target or (result.outcome == "cant_tell" and old.outcome != "cant_tell")

    kept = list(filter(stays, card.qualified))
    if len(kept) >= _MOST:
        kept.remove(next((old for old in kept if old.outcome != "failed"), kept[0]))
    card = replace(card, qualified=(*kept, result))
    return with_targets(card, [WHOLE_GPU]) if result.target == WHOLE_GPU else card


def with_targets(card: Card, targets: Collection[str]) -> Card:
    """Right results on all that the card now consists of speak for the card, however MIG had split it before."""
    right = [result for result in card.qualified if result.target in targets and result.proves]
    if not right or len(right) < len(targets):
        return card
    first = right[0]
    qualified = tuple(old for old in card.qualified if old.target in targets or old.number > first.number)
    has_passed = all(result.outcome == "passed" for result in right)
    faults = tuple(began for began in card.faults if not has_passed or began > first.at)
    if (qualified, faults) == (card.qualified, card.faults):
        return card
    return replace(card, qualified=qualified, faults=faults)
