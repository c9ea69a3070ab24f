"""Turns a card's error counters, links and conditions into evidence against the card, or into a doubt."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from gpu_health.common.text import listed
from gpu_health.model.facts import Gpu, Identity
from gpu_health.qualify.counters import NVLINKS
from gpu_health.qualify.model import PARTS, CardPart, Doubt, Evidence, QualifyTarget


def marks_of_replacement(target: QualifyTarget) -> Iterator[Evidence]:
    """Yields the card's own marks that it must be replaced. They count whenever they came, and need no test."""
    marks = {found.reason: found for found in (*target.unfit_before, *target.unfit) if found.action == "replace"}
    for reason, found in marks.items():
        yield Evidence(reason, found.message, passed_by=None)


def find_evidence(target: QualifyTarget) -> Iterator[Evidence]:
    """Yields the signs of a fault that the card gave during the run, although its data may have been right."""
    for part in PARTS:
        said = _said_of(part, target)
        if said and not (part == "nvlink" and target.readings.other_end):
            # Only the card itself can wear out its memory. The machine or the driver can cause the other signs.
            yield Evidence(part, said, None if part == "memory_wear" else _lacks(part), spreads=part == "nvlink")
    before = {found.message for found in target.unfit_before}
    for found in target.unfit:
        if found.reason == "row_remap_pending" and found.message not in before:
            yield Evidence("memory_wear", f"The card found a new fault in itself. {found.message}", passed_by=None)


def find_doubt(target: QualifyTarget) -> Doubt | None:
    """Says why the card's readings or conditions prevent a pass, although they prove no fault of this card."""
    readings = target.readings
    if readings.other_end and (said := _said_of("nvlink", target)):
        other_end = f"The other end of the link may be {readings.other_end}, and either end may be at fault."
        return Doubt("peer_link", f"{said} {other_end}")
    if readings.why_no_final_reading:
        return Doubt(
            "unwatched", f"The GPU's errors could not be read after the test: {readings.why_no_final_reading}."
        )
    if unknown := readings.counters.unknown:
        return Doubt("unwatched", f"It is not known how these readings changed during the test: {listed(unknown)}.")
    for found in target.unfit:
        why = f"The GPU is unfit by {found.reason}, and a pass does not end that."
        return Doubt(found.reason, f"{why} {found.message} {found.fix}")
    return None


def other_end(target: QualifyTarget, troubled: Sequence[Identity], in_job: bool) -> str:
    """Names a device that may be the cause of the target's NVLink trouble, or returns "" if there is none.

    A bad link shows at both of its ends. `troubled` are the node's GPUs that have NVLink trouble, or whose links
    can't be seen any more.
    """
    ends = []
    if not target.is_on_switches:
        ends += [str(gpu) for gpu in troubled if gpu.address != target.gpu.address]
        ends += ["a GPU outside this job"] * in_job
    # Links that stay down prove no more than they did in the run in which they went down.
    if any(result.outcome == "cant_tell" and NVLINKS in result.lost_links for result in target.uncleared_results):
        ends.append("a GPU or switch that had trouble in an earlier test")
    return next(iter(ends), "")


def lost_links(gpu: Gpu) -> dict[str, float]:
    """Returns the lanes and NVLinks that the card had in this slot, before it lost some in an earlier run."""
    in_this_slot = (result for result in gpu.qualify_findings if result.address == gpu.identity.address)
    return {key: count for result in in_this_slot for key, count in result.lost_links.items()}


def _said_of(part: CardPart, target: QualifyTarget) -> str:
    return " ".join(excess.message for excess in target.readings.counters.excesses if excess.part == part)


def _lacks(part: CardPart) -> Callable[[QualifyTarget], bool]:
    return lambda other: other.was_loaded and not _said_of(part, other)
