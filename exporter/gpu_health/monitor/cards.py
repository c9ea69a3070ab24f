"""What is remembered of each card from boot to boot: its faults, its `qualify` results, and whether we await it.

Which of a card's `qualify` results still count. They are kept oldest first.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from gpu_health.model.facts import MAX_GPUS, WHOLE_GPU, Gpu, Identity
from gpu_health.model.qualification import Qualification
from gpu_health.model.verdicts import GpuVerdict
from gpu_health.monitor.state_format import Card, Saved
from gpu_health.verdict import history_rules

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


_MAX_FAULTS = 32


def in_this_boot(saved: Saved, boot_id: str, now: float, unix: float) -> tuple[Card, ...]:
    """The cards of a state file, which may be an earlier boot's."""
    if saved.boot_id == boot_id:
        return saved.cards
    # Only the wall clock tells how long the node was down. If it has gone back, no time has passed.
    shift = min(saved.unix_offset - (unix - now), now - saved.saved_at)
    moved = (
        Card(
            card.identity,
            card.is_seated,
            history_rules.recent((began + shift for began in card.faults), now),
            is_awaited=card.is_awaited or (card.had_fault and card.is_seated),
            qualified=tuple(replace(result, at=result.at + shift) for result in card.qualified),
            cleared_through=card.cleared_through,
        )
        for card in saved.cards
    )
    return tuple(card for card in moved if card.is_seated or card.faults or card.is_awaited or card.qualified)


class Cards:
    def __init__(self, saved: Iterable[Card], hold: float) -> None:
        self._cards = {_key(card.identity): card for card in saved}
        self._hold = hold

    def saved(self) -> tuple[Card, ...]:
        return tuple(self._cards.values())

    def recover(self, cards: Iterable[Card]) -> None:
        """From the history's copy, when the state file is lost."""
        self._cards |= {_key(card.identity): card for card in cards}

    def in_slot(self, address: str) -> Card | None:
        """The last one that it held."""
        return next(
            (card for card in self._cards.values() if card.is_seated and card.identity.address == address), None
        )

    def identify(self, identity: Identity) -> Identity | None:
        """Returns the card that this one replaces."""
        if not identity.uuid:
            return None
        known, before = self._cards.get(identity.uuid), self.in_slot(identity.address)
        replaced = None
        if before and not before.identity.uuid:  # it failed before NVML could name it, and may have been swapped since
            del self._cards[identity.address]
            known = known or (None if before.is_awaited else before)
        elif before and before is not known:
            # When a card is gone, a known one may be given its address. Only a new one is a replacement.
            self._put(replace(before, is_seated=False, is_awaited=before.is_awaited and known is not None))
            replaced = None if known else before.identity
        self._put(replace(known or Card(identity), identity=identity, is_seated=True, is_awaited=False))
        return replaced

    def judged(self, verdicts: Sequence[GpuVerdict], driver_is_down: bool, now: float) -> bool:
        """Returns whether a fault was counted, which may change the verdict."""
        counted = False
        for verdict in verdicts:
            gpu, address = verdict.gpu, verdict.gpu.identity.address
            has_failed = driver_is_down or gpu.trouble is not None
            card = self._of(gpu.identity, has_failed)
            if any(map(history_rules.is_fault, verdict.conditions)) and address and (card or has_failed):
                card = replace(card or Card(Identity(address)), had_fault=True)
                is_new = card.failing_since is None and history_rules.has_hardware_fault(verdict) and _is_ours(gpu)
                if is_new and not history_rules.is_bystander(verdict, verdicts):
                    faults = (*history_rules.recent(card.faults, now), now)[-_MAX_FAULTS:]
                    card, counted = replace(card, faults=faults, failing_since=now, is_repaired=False), True
                self._put(card)
            if not card or card.failing_since is None or history_rules.has_hardware_fault(verdict):
                continue
            # A fault that comes and goes by itself within the hold is one fault.
            if verdict.poll and not gpu.trouble and (card.is_repaired or now - card.failing_since >= self._hold):
                self._put(replace(card, failing_since=None))
        return counted

    def take_results(
        self, results: Mapping[str, Sequence[Qualification]], boot_id: str, now: float, unix: float
    ) -> list[tuple[Identity, Qualification]]:
        """Returns those that are news. A card's results wait until NVML has named it."""
        news = []
        for uuid in results.keys() & self._cards.keys():
            for result in results[uuid]:
                if result.number > last_number(card := self._cards[uuid]):
                    at = result.at if result.boot_id == boot_id else now - max(0, unix - result.unix)
                    self._put(with_result(card, replace(result, at=at)))
                    news.append((card.identity, result))
                if result.cleared and result.number > (card := self._cards[uuid]).cleared_through:
                    self._put(replace(card, cleared_through=result.number))
        return sorted(news, key=lambda new: new[1].number)

    def follow_targets(self, uuid: str, targets: Collection[str]) -> None:
        if (card := self._cards.get(uuid)) and card.qualified:
            self._put(with_targets(card, targets))

    def note_repair(self, at: float) -> None:
        """Something was done that may have mended any card: a driver reload, or a pause for a reset."""
        for card in self.saved():
            if card.failing_since is not None and card.failing_since <= at:
                self._put(replace(card, is_repaired=True))

    def clear(self, is_cleared: Callable[[str], bool], now: float) -> int:
        """Returns how many conditions that ends."""
        ended = 0
        for card in self.saved():
            if is_cleared(card.identity.address) and (card.is_seated or card.is_awaited):
                recurs = len(history_rules.recent(card.faults, now)) >= history_rules.FAULTS_TO_RECUR
                faults = () if recurs else card.faults
                ended += recurs + card.is_awaited + len(findings(card))
                cleared = replace(card, faults=faults, cleared_through=last_number(card))
                self._put(replace(cleared, is_repaired=True, had_fault=False, is_awaited=False))
        return ended

    def of(self, gpu: Identity, has_failed: bool) -> Card:
        return self._of(gpu, has_failed) or Card(gpu)

    def absent(self, unnamed: Collection[str]) -> tuple[Identity, ...]:
        """`unnamed` are the slots that hold a card whose UUID we don't know. An absent card has no index or device."""
        awaited = (card.identity for card in self._cards.values() if card.is_awaited)
        return tuple(replace(card, index=None, minor=None) for card in awaited if card.address not in unnamed)

    def _of(self, gpu: Identity, has_failed: bool) -> Card | None:
        """One that NVML has failed to name is taken for the last in its slot. Until then it may prove to be new."""
        if gpu.uuid:
            return self._cards.get(gpu.uuid) or Card(gpu)
        return self.in_slot(gpu.address) if has_failed else None

    def _put(self, card: Card) -> None:
        if _key(card.identity) in self._cards or len(self._cards) < 4 * MAX_GPUS:
            self._cards[_key(card.identity)] = card


def _key(card: Identity) -> str:
    return card.uuid or card.address


def _is_ours(gpu: Gpu) -> bool:
    """A container that was given only some GPUs sees the others as lost, with nothing else against them."""
    return bool(gpu.identity.uuid or gpu.faults or (gpu.trouble and gpu.trouble.kind != "unlisted"))
