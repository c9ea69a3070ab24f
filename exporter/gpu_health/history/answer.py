"""Puts the answer to the question "was it the hardware?" into words."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from gpu_health.common.text import listed
from gpu_health.history.entries import UnknownReason
from gpu_health.history.query import Query
from gpu_health.model import xids
from gpu_health.model.history import HistoryDocument, HistoryEvent
from gpu_health.model.status import gpu_label

# Why the history has nothing to say about some time, or about a job.
_WHY_UNKNOWN: dict[UnknownReason, str] = {
    "not_started": "no history was kept",
    "damaged": "an earlier history was damaged, and was set aside",
    "dropped": "older entries have been dropped",
    "stopped": "the daemon was not running",
    "reboot": "the node was rebooted",
    "paused": "the daemon was paused",
    "no_source": "neither the kernel log nor NVML's events could be read",
    "unwritten": "the history could not be written",
    "never_seen": "the job or pod was never seen on a GPU",
    "unseen_gpu": "the daemon could not read a GPU",
    "hidden": "the site hides which job used which GPU",
    "no_answer": "no answer came",
}


def why_unknown(reason: str) -> str:
    """Returns a reason in words. A newer daemon may send a reason that this release does not know."""
    return next((words for name, words in _WHY_UNKNOWN.items() if name == reason), reason)


def unknown(reason: UnknownReason, words: str) -> HistoryDocument:
    """Returns a document that has no events, and can't tell for this reason."""
    return {
        "finding": "unknown",
        "answer": words,
        "unknown_reason": reason,
        "was_seen": False,
        "evidence": None,
        "cut_short": False,
        "events": [],
        "unwatched": [],
    }


def place_of(event: HistoryEvent) -> str:
    """Names the GPU and the node of an event."""
    gpu, node = gpu_label(event), event.get("node", "")
    return " of ".join(filter(None, [gpu and f"GPU {gpu}", node])) or "the node"


def describe(event: HistoryEvent) -> str:
    """Says what happened, where and when, as a part of a sentence."""
    what = f"Xid {xid} ({xids.summary(xid)})" if (xid := event["xid"]) else event["reason"]
    return f"{what} on {place_of(event)} at {event['time']}"


def about_event(event: HistoryEvent, finding: str, who: str) -> str:
    """Says what an event means for the job or pod that `who` names."""
    if event["kind"] == "prolog":
        return f"The Prolog did not let {who} start, because of {describe(event)}."
    if event["kind"] == "job":
        lead = "had faulty hardware" if finding == "hardware" else "may have been affected"
        return f"{_capital(who)} {lead} on {place_of(event)} at {event['time']}: {_small(event['summary'])}."
    if finding == "hardware":
        return f"The hardware failed while {who} was using it: {describe(event)}."
    if finding == "own_code":
        return f"{_capital(who)}'s own code raised an Xid: {describe(event)}. No hardware fault was recorded for {who}."
    if event["finding"] == "own_code":
        return f"{_capital(who)} had {describe(event)}. Its own code can cause that, but so can the loss of a node."
    if event["severity"] == "application":
        return f"Either {who} or another process on the same GPU raised {describe(event)}."
    return f"No hardware failure was recorded for {who}, but {describe(event)} may have affected it."


def in_words(query: Query, finding: str, evidence: HistoryEvent | None, unknown_reason: str = "") -> str:
    """Returns the answer to a query in one or two sentences. `evidence` is the event behind the finding."""
    who = query.subject
    if unknown_reason == "never_seen":
        return f"Can't tell: {who} was never seen on a GPU here."
    if finding == "unknown":
        return f"Can't tell{who and f' what happened to {who}'}: {why_unknown(unknown_reason)}."
    if not evidence:
        if who:
            return f"No fault was recorded for {who}, and the daemon was watching all the time."
        return "No fault was recorded while the daemon was watching."
    if who:
        return about_event(evidence, finding, who)
    if finding == "hardware":
        return f"The hardware failed. The latest failure was {describe(evidence)}."
    return (
        "No hardware failure was recorded while the daemon was watching. "
        f"The most serious event was {describe(evidence)}."
    )


def warnings_for_empty_answer(query: Query, unknown_gpus: Sequence[str]) -> Iterator[str]:
    """Yields warnings for an answer that found nothing, when the query could not have found anything."""
    if unknown_gpus:
        yield f"The history has no entry for GPU {listed(unknown_gpus)}."
    if re.fullmatch(r"[0-9]+[_+][0-9]+", query.job):
        yield "Array jobs and heterogeneous jobs are recorded under their raw id."
        yield f"This command finds that id by itself: gpu-health-exporter doctor --job {query.job}"


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _small(text: str) -> str:
    return text[:1].lower() + text[1:]
