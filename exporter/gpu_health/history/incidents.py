"""Turns the events in the Slurm hooks' log of incidents into history entries."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gpu_health.common.text import duration, printable
from gpu_health.history.entries import Entry
from gpu_health.model.facts import NODE, Identity
from gpu_health.model.incidents import RETURNS, EventKind, IncidentEvent

SUMMARIES: dict[EventKind, str] = {
    "reset_started": "The Slurm hooks started a GPU reset",
    "reset_done": "The GPU reset finished",
    "reset_failed": "The GPU reset failed",
    "reboot_started": "The Slurm hooks asked Slurm to reboot the node",
    # The daemon has its own entry for the reboot itself, so this entry must not read like a second reboot.
    "reboot_done": "The Slurm hooks went on with the repair after the reboot",
    "test_started": "The test after the repair started",
    "test_passed": "The test after the repair passed",
    "test_failed": "The test after the repair failed",
    "gave_up": "The Slurm hooks gave up the repair, so an admin must decide",
    "returned_after_repair": "The Slurm hooks returned the node to service after their repair",
    "returned_by_itself": "The Slurm hooks returned the node to service without a repair of theirs",
    "returned_by_admin": "An admin returned the node to service",
}
_LONGEST_DETAIL, _MAX_GPUS = 400, 64


def name_of(event: IncidentEvent) -> str:
    """Returns a name that only this event has."""
    return f"{event.kind} {event.at!r}"


def entries(event: IncidentEvent, card_in: Callable[[str], tuple[Identity, bool]]) -> Iterator[tuple[str, Entry]]:
    """Yields a key and an entry for each card that the event names, or for the node if the event names no card.

    The entries have no owners and no finding, so they change no answer about a job.
    """
    sentences = [_as_sentence(event.detail)]
    if event.kind in RETURNS:
        sentences.insert(0, f"The time from fault to return was {duration(event.outage_seconds)}.")
    summary, detail, boot_id = SUMMARIES[event.kind], " ".join(sentences).strip(), printable(event.boot_id, 64)
    for address in [printable(each, 32) for each in event.gpus[:_MAX_GPUS]] or [NODE]:
        card, is_guess = card_in(address)
        entry = Entry("repair", event.at, summary, card, is_guess, detail, reason=event.kind, boot_id=boot_id)
        yield f"incident {name_of(event)} {address}", entry


def _as_sentence(outside_text: str) -> str:
    text = printable(" ".join(outside_text.split()), _LONGEST_DETAIL).removesuffix(".")
    # Only a plain first word gets a capital letter. A name such as nvidia-smi or gpu_lost must keep its spelling.
    is_plain = text.partition(" ")[0].isalpha()
    return text and f"{text[0].upper() if is_plain else text[0]}{text[1:]}."
