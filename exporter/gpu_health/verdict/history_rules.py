"""Finds the conditions that come from a card's past: its faults keep returning, or it is absent after a reboot."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gpu_health.common.text import listed
from gpu_health.model.facts import Facts, Gpu
from gpu_health.model.policy import Policy
from gpu_health.model.reasons import HARDWARE_REASONS, REPAIRABLE_HARDWARE_REASONS, ReasonName
from gpu_health.model.verdicts import Condition, GpuVerdict, Step, condition
from gpu_health.verdict import fixes

FAULTS_TO_RECUR, RECURS_WITHIN = 3, 7 * 86400.0
# The driver or the host may cause these faults, so they do not count towards `fault_recurring`.
_CAUSE_UNKNOWN: tuple[ReasonName, ...] = ("driver_hung", "probe_failed", "cuda_invisible")


def is_fault(found: Condition) -> bool:
    """Says whether a condition is a fault of the hardware, or a failure that the hardware may have caused."""
    return found.effect != "notice" and found.reason in (*HARDWARE_REASONS, *_CAUSE_UNKNOWN, "nvswitch_fault")


def has_hardware_fault(verdict: GpuVerdict) -> bool:
    """Says whether the GPU has a fault that counts towards `fault_recurring`."""
    reasons = {found.reason for found in verdict.conditions if found.effect != "notice"}
    gave_wrong_result = "probe_failed" in reasons and any(fault.kind == "wrong_result" for fault in verdict.gpu.faults)
    return gave_wrong_result or not reasons.isdisjoint(REPAIRABLE_HARDWARE_REASONS)


def is_bystander(verdict: GpuVerdict, all_gpus: Sequence[GpuVerdict]) -> bool:
    """Says whether another card has a hardware fault, while this GPU has at most a request for a reboot.

    When one card's fault needs a reboot of the node, the driver asks for the reboot on every card.
    """
    others = (found for found in verdict.conditions if (found.reason, found.action) != ("reset_required", "reboot"))
    if has_hardware_fault(replace(verdict, conditions=tuple(others))):
        return False
    return any(other is not verdict and has_hardware_fault(other) for other in all_gpus)


def counting(faults: Iterable[float], has_recurred: bool, now: float) -> tuple[float, ...]:
    """Returns the start times of the faults that count towards `fault_recurring`.

    Once a card has that condition, time does not end it. A card that is out of service can't fail again, so a quiet
    week says nothing about it.
    """
    return tuple(began for began in faults if has_recurred or now - began < RECURS_WITHIN)


def recurring(gpu: Gpu, now: float) -> Iterator[Condition]:
    if len(faults := counting(gpu.card_faults, gpu.has_recurred, now)) < FAULTS_TO_RECUR:
        return
    name = fixes.name(gpu.identity)
    yield condition(
        "fault_recurring",
        f"This card has had {len(faults)} hardware faults, at least {FAULTS_TO_RECUR} of them within 7 days, despite "
        "repairs or reboots in between.",
        fixes.exporter(
            "Keep the card out of service, and collect the evidence for the vendor's ticket", "bundle", name
        ),
        fixes.exporter(
            "After a repair, test the card. If it passes, its fault count goes back to zero", "qualify", name
        ),
        fixes.exporter(
            "If you trust the card without a test, set its fault count back to zero", "clear --recurring", name
        ),
        since=faults[FAULTS_TO_RECUR - 1],
    )


def recurring_names(gpus: Iterable[Gpu], now: float) -> list[str]:
    """Returns a name for `--gpus` for each GPU that has `fault_recurring`, even while a pause hides the condition."""
    return [fixes.name(gpu.identity) for gpu in gpus if any(recurring(gpu, now))]


def missing(facts: Facts, policy: Policy) -> Iterator[Condition]:
    """Yields `gpu_missing` for cards that had a fault and are absent after a reboot.

    If `expect.gpus` is set, only that setting decides whether a GPU is missing.
    """
    if not facts.absent_cards or policy.expect_gpus:
        return
    if facts.driver.trouble:
        all_are_known = facts.pci_count is not None
    else:  # a card may have come back in another slot, so every GPU must be identified first
        named = sum(bool(gpu.identity.uuid or gpu.trouble) for gpu in facts.gpus)
        all_are_known = facts.driver.count is not None and named >= max(facts.driver.count, len(facts.gpus))
    if not all_are_known:
        return
    cards = facts.absent_cards
    described = listed(f"{card.address}{f' (serial {card.serial})' if card.serial else ''}" for card in cards)
    names = ",".join(card.uuid or card.address for card in cards)
    yield condition(
        "gpu_missing",
        f"The card{'s' * (len(cards) > 1)} at {described} had a fault, and did not come back after the reboot.",
        Step("Power-cycle the node. If a card is still missing, reseat or replace the card", repair="hands_on"),
        fixes.exporter("If the card was removed on purpose, tell the exporter to forget it", "clear", names),
    )
