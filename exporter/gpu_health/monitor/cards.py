"""Remembers each card across reboots: its recent faults, its `qualify` results, and whether it is missing."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from gpu_health.model.facts import MAX_GPUS, WHOLE_GPU, Gpu, Identity
from gpu_health.model.qualification import Qualification
from gpu_health.model.verdicts import GpuVerdict
from gpu_health.monitor.state_format import Card, FaultDate, Saved
from gpu_health.verdict import history_rules

_MAX_RESULTS = 64  # the most `qualify` results kept for one card; a limit is needed because MIG instances come and go
_MAX_FAULTS = 32  # the most faults kept for one card


def last_number(card: Card) -> int:
    """Returns the number of the card's latest `qualify` result, or 0. Results are kept oldest first."""
    return card.qualified[-1].number if card.qualified else 0


def findings(card: Card) -> tuple[Qualification, ...]:
    """Returns the card's `qualify` results that found something, and that `clear` has not ended."""
    return tuple(result for result in card.qualified if result.is_finding and result.number > card.cleared_through)


def with_result(card: Card, result: Qualification) -> Card:
    """Returns the card with a new `qualify` result added.

    The new result replaces the earlier results for the same target. But a "can't tell" result replaces only an earlier
    "can't tell", and only if that loses no record of lost links.
    """

    def is_kept(old: Qualification) -> bool:
        says_more = old.outcome != "cant_tell" or not old.lost_links.keys() <= result.lost_links.keys()
        return old.target != result.target or (result.outcome == "cant_tell" and says_more)

    kept = list(filter(is_kept, card.qualified))
    if len(kept) >= _MAX_RESULTS:
        kept.remove(next((old for old in kept if old.outcome != "failed"), kept[0]))
    card = replace(card, qualified=(*kept, result))
    return with_targets(card, [WHOLE_GPU]) if result.target == WHOLE_GPU else card


def with_targets(card: Card, targets: Collection[str]) -> Card:
    """Returns the card without the results and faults that newer `qualify` runs have disproved.

    `targets` is what the card consists of now: the whole GPU, or its MIG instances. Once every target has a "passed" or
    "slow" result, the older results of targets that no longer exist are dropped. If every result is "passed", the older
    faults are dropped too.
    """
    correct = [result for result in card.qualified if result.target in targets and result.proves]
    if not correct or len(correct) < len(targets):
        return card
    first = correct[0]
    qualified = tuple(old for old in card.qualified if old.target in targets or old.number > first.number)
    has_passed = all(result.outcome == "passed" for result in correct)
    faults = tuple(began for began in card.faults if not has_passed or began > first.at)
    if (qualified, faults) == (card.qualified, card.faults):
        return card
    return with_faults(replace(card, qualified=qualified), faults)


def with_faults(card: Card, faults: tuple[float, ...]) -> Card:
    """Returns the card with only these of its faults. If too few are left, `fault_recurring` ends."""
    dates = tuple(date for began, date in zip(card.faults, card.fault_dates, strict=False) if began in faults)
    has_recurred = card.has_recurred and len(faults) >= history_rules.FAULTS_TO_RECUR
    return replace(card, faults=faults, fault_dates=dates, has_recurred=has_recurred)


def _on_clock(card: Card, unix_offset: float) -> Card:
    """Returns the card with the faults of earlier boots at the times that the wall clock now gives them.

    Only the wall clock shows how long the node was down. If that clock is behind, no time is added.
    """
    earlier = tuple(min(date.latest, date.unix - unix_offset) for date in card.fault_dates)
    return replace(card, faults=(*earlier, *card.faults[len(earlier) :]))


def _without_old_faults(card: Card, now: float) -> Card:
    """Returns the card without the faults that can never count again.

    A fault that is old only by the wall clock is kept, because that clock may be ahead and be corrected later.
    """
    latest = [*(date.latest for date in card.fault_dates), *card.faults[len(card.fault_dates) :]]
    recent = history_rules.counting(latest, card.has_recurred, now)[-_MAX_FAULTS:]
    return with_faults(card, tuple(began for began, at in zip(card.faults, latest, strict=False) if at in recent))


def recurs(card: Card, now: float) -> bool:
    """Says whether the card has had enough faults for `fault_recurring`."""
    return len(history_rules.counting(card.faults, card.has_recurred, now)) >= history_rules.FAULTS_TO_RECUR


def in_this_boot(saved: Saved, boot_id: str, now: float, unix: float) -> tuple[Card, ...]:
    """Returns the cards of a state file. If an earlier boot wrote the file, times are moved to this boot's clock."""
    if saved.boot_id == boot_id:
        return saved.cards
    without_downtime = now - saved.saved_at
    shift = min(saved.unix_offset - (unix - now), without_downtime)

    def moved(card: Card) -> Card:
        undated = card.faults[len(card.fault_dates) :]
        dates = (*card.fault_dates, *(FaultDate(began + saved.unix_offset, began) for began in undated))
        card = Card(
            card.identity,
            card.is_seated,
            is_awaited=card.is_awaited or (card.had_fault and card.is_seated),
            qualified=tuple(replace(result, at=result.at + shift) for result in card.qualified),
            cleared_through=card.cleared_through,
            has_recurred=card.has_recurred,
            fault_dates=tuple(replace(date, latest=date.latest + without_downtime) for date in dates),
        )
        return _without_old_faults(_on_clock(card, unix - now), now)

    cards = map(moved, saved.cards)
    return tuple(card for card in cards if card.is_seated or card.faults or card.is_awaited or card.qualified)


class Cards:
    """The records of all known cards. The key is the card's UUID, or its PCI address until NVML gives the UUID."""

    def __init__(self, saved: Iterable[Card], fault_hold: float) -> None:
        self._cards = {_key(card.identity): card for card in saved}
        self._fault_hold = fault_hold

    def saved(self) -> tuple[Card, ...]:
        return tuple(self._cards.values())

    def recover(self, cards: Iterable[Card]) -> None:
        """Adds the cards from the copy in the history file, for when the state file is lost."""
        self._cards |= {_key(card.identity): card for card in cards}

    def follow_clock(self, unix_offset: float) -> None:
        """Dates the faults of earlier boots again, after the wall clock has been set."""
        self._cards = {key: _on_clock(card, unix_offset) for key, card in self._cards.items()}

    def in_slot(self, address: str) -> Card | None:
        """Returns the last card that was seen at the PCI address."""
        return next(
            (card for card in self._cards.values() if card.is_seated and card.identity.address == address), None
        )

    def identify(self, identity: Identity) -> Identity | None:
        """Records that NVML found this card in its slot. If the card is new, returns the card that it replaces."""
        if not identity.uuid:
            return None
        known, before = self._cards.get(identity.uuid), self.in_slot(identity.address)
        replaced = None
        # The slot's record has no UUID, because its card failed before NVML identified it. That record is taken to be
        # this card's, unless the failure was in an earlier boot: the card may have been swapped since then.
        if before and not before.identity.uuid:
            del self._cards[identity.address]
            known = known or (None if before.is_awaited else before)
        elif before and before is not known:
            # PCI addresses can shift when a card is gone, so a known card at this address is not a replacement. Only a
            # card that was never seen before counts as one.
            self._put(replace(before, is_seated=False, is_awaited=before.is_awaited and known is not None))
            replaced = None if known else before.identity
        self._put(replace(known or Card(identity), identity=identity, is_seated=True, is_awaited=False))
        return replaced

    def judged(self, verdicts: Sequence[GpuVerdict], driver_is_down: bool, now: float) -> bool:
        """Counts each card's new hardware fault, and ends the faults that are over.

        Returns whether a fault was counted, because that may change the verdict.
        """
        counted = False
        for verdict in verdicts:
            gpu, address = verdict.gpu, verdict.gpu.identity.address
            has_failed = driver_is_down or gpu.trouble is not None
            card = self._find(gpu.identity, has_failed)
            if any(map(history_rules.is_fault, verdict.conditions)) and address and (card or has_failed):
                card = replace(card or Card(Identity(address)), had_fault=True)
                is_new = (
                    card.failing_since is None
                    and history_rules.has_hardware_fault(verdict)
                    and _was_given_to_this_process(gpu)
                )
                if is_new and not history_rules.is_bystander(verdict, verdicts):
                    card = replace(card, faults=(*card.faults, now), failing_since=now, is_repaired=False)
                    card, counted = _without_old_faults(card, now), True
                self._put(card)
            if not card or card.failing_since is None or history_rules.has_hardware_fault(verdict):
                continue
            # A fault that ends and comes back by itself within `fault_hold` seconds counts as one fault.
            if verdict.poll and not gpu.trouble and (card.is_repaired or now - card.failing_since >= self._fault_hold):
                self._put(replace(card, failing_since=None))
        for card in self.saved():
            if card.faults and not card.has_recurred and recurs(card, now):
                counting = with_faults(card, history_rules.counting(card.faults, False, now))
                self._put(replace(counting, has_recurred=True))
        return counted

    def take_results(
        self, results: Mapping[str, Sequence[Qualification]], boot_id: str, now: float, unix: float
    ) -> list[tuple[Identity, Qualification]]:
        """Adds `qualify` results to their cards, and returns the new results, oldest first.

        The results for a card are not added until NVML has given that card's UUID.
        """
        added = []
        for uuid in results.keys() & self._cards.keys():
            for result in results[uuid]:
                if result.number > last_number(card := self._cards[uuid]):
                    at = result.at if result.boot_id == boot_id else now - max(0, unix - result.unix)
                    self._put(with_result(card, replace(result, at=at)))
                    added.append((card.identity, result))
                if result.cleared and result.number > (card := self._cards[uuid]).cleared_through:
                    self._put(replace(card, cleared_through=result.number))
        return sorted(added, key=lambda new: new[1].number)

    def follow_targets(self, uuid: str, targets: Collection[str]) -> None:
        """Applies `with_targets` to the card, given the targets that the card consists of now."""
        if (card := self._cards.get(uuid)) and card.qualified:
            self._put(with_targets(card, targets))

    def note_repair(self, at: float) -> None:
        """Notes that any failing card may have been repaired, by a driver reload or by a reset during a pause."""
        for card in self.saved():
            if card.failing_since is not None and card.failing_since <= at:
                self._put(replace(card, is_repaired=True))

    def clear(self, is_cleared: Callable[[str], bool], now: float, recurring: bool = False) -> int:
        """Carries out `clear` for the cards whose addresses are chosen. Returns how many conditions are ended.

        The cards count as repaired. Their fault count starts again only with `recurring`.
        """
        ended = 0
        for card in self.saved():
            if is_cleared(card.identity.address) and (card.is_seated or card.is_awaited):
                ended += (recurring and recurs(card, now)) + card.is_awaited + len(findings(card))
                cleared = replace(with_faults(card, ()) if recurring else card, cleared_through=last_number(card))
                self._put(replace(cleared, is_repaired=True, had_fault=False, is_awaited=False))
        return ended

    def of(self, gpu: Identity, has_failed: bool) -> Card:
        """Returns the record of the GPU's card, or an empty record if the card is not known."""
        return self._find(gpu, has_failed) or Card(gpu)

    def absent(self, unnamed: Collection[str]) -> tuple[Identity, ...]:
        """Returns the cards that had a fault in an earlier boot and have not been seen since.

        A card is left out if its slot is in `unnamed`, the slots whose card has no known UUID, because the card may
        still be there. The returned identities have no index and no device file, because other GPUs may have those now.
        """
        awaited = (card.identity for card in self._cards.values() if card.is_awaited)
        return tuple(replace(card, index=None, minor=None) for card in awaited if card.address not in unnamed)

    def _find(self, gpu: Identity, has_failed: bool) -> Card | None:
        """Returns the record of the GPU's card, if it is known which card that is.

        A GPU that failed before NVML gave its UUID is assumed to be the last card seen in its slot. For a GPU that has
        not answered yet the result is None, because the card may be new.
        """
        if gpu.uuid:
            return self._cards.get(gpu.uuid) or Card(gpu)
        return self.in_slot(gpu.address) if has_failed else None

    def _put(self, card: Card) -> None:
        if _key(card.identity) in self._cards or len(self._cards) < 4 * MAX_GPUS:
            self._cards[_key(card.identity)] = card


def _key(card: Identity) -> str:
    return card.uuid or card.address


def _was_given_to_this_process(gpu: Gpu) -> bool:
    """Says whether there is evidence that this process was given the GPU.

    In a container that was given only some GPUs, NVML does not list the other GPUs, so they look lost. A UUID, a fault
    or any other trouble shows that the GPU is not one of those.
    """
    return bool(gpu.identity.uuid or gpu.faults or (gpu.trouble and gpu.trouble.kind != "unlisted"))
