"""Writes the history document as text: the events, the periods that were not recorded, and the conclusion."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from gpu_health.common.text import counted, describe_owner, listed
from gpu_health.model.history import HistoryDocument, HistoryEvent, Unwatched
from gpu_health.outputs import terminal

_GAPS_SHOWN = 8
_GAP_REASONS = {
    "not_started": "no history was kept",
    "dropped": "older entries have been dropped",
    "stopped": "the daemon was not running",
    "reboot": "the node was rebooted",
    "paused": "the daemon was paused",
    "no_source": "neither the kernel log nor NVML's events could be read",
    "unwritten": "the history is not being written",
}


def report(document: HistoryDocument) -> Iterator[str]:
    if document["cut_short"]:
        yield f"Showing only the newest {len(document['events'])}; see --since and --limit."
    if document["events"]:
        yield from table(document["events"])
        yield ""
    if document["unwatched"]:
        yield from gaps(document["unwatched"])
        yield ""
    yield terminal.paragraph(document["answer"])


def table(events: Iterable[HistoryEvent]) -> Iterator[str]:
    rows = (
        (
            event["time"],
            event["gpu"],
            event["pci_bus_id"],
            event["serial"],
            listed(describe_owner(owner) for owner in event["owners"]),
            _describe_event(event),
        )
        for event in events
    )
    return terminal.table(("TIME", "GPU", "PCI ADDRESS", "SERIAL", "JOB OR POD", "WHAT HAPPENED"), rows)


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
        yield terminal.line(f"  {when}: {_GAP_REASONS.get(gap['reason'], gap['reason'])}")
