"""Joins the answers of several nodes into one answer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpu_health.common.text import counted, listed
from gpu_health.history import answer
from gpu_health.history.entries import FINDINGS_BY_WEIGHT
from gpu_health.history.query import Query
from gpu_health.model.history import FleetHistoryDocument, HistoryDocument, HistoryEvent, NodeFinding

_WEIGHTS: dict[str, int] = {finding: weight for weight, finding in enumerate(FINDINGS_BY_WEIGHT)}


def without_answer(cause: str) -> HistoryDocument:
    """Returns the document that stands for a node which gave no answer."""
    return answer.unknown("no_answer", f"No answer: {cause}.")


def joined(query: Query, documents: Sequence[tuple[str, HistoryDocument]]) -> FleetHistoryDocument:
    """Returns one document for all nodes. Each of `documents` comes with its node's name."""
    nodes: list[NodeFinding] = [
        {"node": node, "finding": each["finding"], "unknown_reason": each["unknown_reason"], "answer": each["answer"]}
        for node, each in documents
    ]
    finding = max((each["finding"] for each in nodes), key=lambda finding: _WEIGHTS.get(finding, 0))
    causes: list[HistoryEvent] = [
        {**each["evidence"], "node": node}
        for node, each in documents
        if each["evidence"] and each["finding"] == finding
    ]
    if query.subject:  # What began under the job comes before what the job only found there.
        evidence = min(causes, key=lambda event: (event["kind"] == "job", event["timestamp"]), default=None)
    else:
        evidence = max(causes, key=lambda event: event["timestamp"], default=None)
    unknown = [each for each in nodes if each["finding"] == "unknown"]
    # A node that crashes gives the job's processes on other nodes the same Xids as a bug would.
    if finding == "own_code" and unknown and query.subject:
        finding = "unclear"
    if finding != "unknown":
        sentences = [answer.in_words(query, finding, evidence), *about_unknown_nodes(nodes)]
    else:
        about = query.subject and f" what happened to {query.subject}"
        sentences = [f"Can't tell{about}.", *about_unknown_nodes(nodes)]
        if cleared := len(nodes) - len(unknown):
            sentences.append(f"No fault was recorded on {counted(cleared, 'other node')}.")
    events: list[HistoryEvent] = [{**event, "node": node} for node, each in documents for event in each["events"]]
    events.sort(key=lambda event: event["timestamp"])
    return {
        "finding": finding,
        "answer": " ".join(sentences),
        "unknown_reason": unknown[0]["unknown_reason"] if finding == "unknown" else "",
        "was_seen": any(each["was_seen"] for _, each in documents),
        "evidence": evidence,
        "cut_short": len(events) > query.limit or any(each["cut_short"] for _, each in documents),
        "events": events[-query.limit :],
        "unwatched": [{**gap, "node": node} for node, each in documents for gap in each["unwatched"]],
        "nodes": nodes,
    }


def about_unknown_nodes(nodes: Sequence[NodeFinding]) -> Iterator[str]:
    """Yields a sentence for each reason why some nodes could not tell, and names those nodes."""
    by_reason: dict[str, list[NodeFinding]] = {}
    for each in (each for each in nodes if each["finding"] == "unknown"):
        by_reason.setdefault(each["unknown_reason"], []).append(each)
    for reason, group in by_reason.items():
        names = listed(dict.fromkeys(each["node"] for each in group), most=8)
        if reason == "no_answer":
            cause = group[0]["answer"].removeprefix("No answer: ").removesuffix(".")
            is_one_cause = len({each["answer"] for each in group}) == 1
            yield f"{names} did not answer ({cause if is_one_cause else f'for example: {cause}'})."
        else:
            yield f"On {names}, {answer.why_unknown(reason)}."
