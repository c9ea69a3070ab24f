"""Writes the history document as text or as JSON, one line at a time, so that a long history takes little memory."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence

from gpu_health.common.text import counted, describe_owner, listed
from gpu_health.history.answer import why_unknown
from gpu_health.model.history import HistoryDocument, HistoryEvent, Unwatched
from gpu_health.outputs import terminal

_GAPS_SHOWN = 8


def as_json(document: HistoryDocument, events: Iterable[HistoryEvent]) -> Iterator[str]:
    """Yields the document's lines. Each event has one line, which suits grep."""
    others = json.dumps({key: value for key, value in document.items() if key != "events"}, indent=2)
    yield others.removesuffix("\n}") + ',\n  "events": ['
    for event, following in itertools.pairwise(itertools.chain(events, [None])):
        yield f"    {json.dumps(event)}{',' if following else ''}"
    yield "  ]\n}"


def report(document: HistoryDocument, events: Iterable[HistoryEvent]) -> Iterator[str]:
    """Yields the events, the periods that were not recorded, and the answer."""
    if document["cut_short"]:
        yield "Showing only the newest events; see --since and --limit."
    has_events = False
    for line in table(events):
        has_events = True
        yield line
    if has_events:
        yield ""
    # For many nodes, the answer names those whose gaps matter.
    if document["unwatched"] and "nodes" not in document:
        yield from gaps(document["unwatched"])
        yield ""
    yield terminal.paragraph(document["answer"])


def table(events: Iterable[HistoryEvent]) -> Iterator[str]:
    """Yields a table of the events, or nothing if there are none."""
    remaining = iter(events)
    if not (first := next(remaining, None)):
        return
    rows = (
        (
            event["time"],
            *([event["node"]] if "node" in event else []),
            event["gpu"],
            event["pci_bus_id"],
            event["serial"],
            listed(describe_owner(owner) for owner in event["owners"]),
            _describe_event(event),
        )
        for event in itertools.chain([first], remaining)
    )
    headings = ("TIME", *["NODE"] * ("node" in first), "GPU", "PCI ADDRESS", "SERIAL", "JOB OR POD", "WHAT HAPPENED")
    yield from terminal.table(headings, rows)


def _describe_event(event: HistoryEvent) -> str:
    until = f", until {event['last_time']}" if event["last_time"] != event["time"] else ""
    repeats = f" ({event['count']} times{until})" if event["count"] > 1 else ""
    return f"{event['summary']}{repeats}. {event['detail'] or event['line']}".rstrip()


def gaps(unwatched: Sequence[Unwatched]) -> Iterator[str]:
    """Yields the lines that list when the daemon was not watching the GPUs, and why."""
    yield "Not watching:"
    if (earlier := len(unwatched) - _GAPS_SHOWN) > 0:
        yield f"  {counted(earlier, 'earlier period')}, which --format json lists"
    for gap in unwatched[-_GAPS_SHOWN:]:
        since, until = gap["since"], gap["until"]
        when = f"{since} to {until or 'now'}" if since else f"before {until}" if until else "the whole time"
        yield terminal.line(f"  {when}: {why_unknown(gap['reason'])}")
