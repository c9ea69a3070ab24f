"""The log of a Slurm node's incidents: each step of a repair, and each return to service.

An incident begins when the hooks drain the node, and ends when the node is back in service. The hooks write the log,
and the daemon turns it into history entries and metrics.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

# These events end an incident. "returned_by_itself" means that the hooks resumed the node without a repair of theirs.
Return = Literal["returned_after_repair", "returned_by_itself", "returned_by_admin"]
EventKind = Literal[
    "reset_started", "reset_done", "reset_failed", "reboot_started", "reboot_done",
    "test_started", "test_passed", "test_failed", "gave_up", Return,
]  # fmt: skip
RETURNS: tuple[Return, ...] = ("returned_after_repair", "returned_by_itself", "returned_by_admin")

RepairStep = Literal["reset", "reboot"]
STARTS: dict[RepairStep, EventKind] = {"reset": "reset_started", "reboot": "reboot_started"}  # the weaker step first

_KEPT_EVENTS = 50


@dataclass(frozen=True)
class IncidentEvent:
    """One event. The kind and the time together identify it."""

    kind: EventKind
    at: float  # the Unix time
    boot_id: str = ""
    gpus: tuple[str, ...] = ()  # the PCI addresses of the GPUs that the event is about; empty for the whole node
    detail: str = ""
    outage_seconds: float = 0.0  # for a return, the time since the fault began
    seconds_since_boot: float = 0.0  # for the end of a reset, its time on the monotonic clock


@dataclass(frozen=True)
class IncidentLog:
    """The latest events, and totals over all events. The names of the fields are keys in a stored file."""

    fault_at: float | None = None  # the Unix time of the open incident's fault; None while the node has no incident
    # A reset or reboot is saved here before it starts, and becomes an event once it is known to have started.
    planned: IncidentEvent | None = None
    events: tuple[IncidentEvent, ...] = ()  # oldest first
    damaged_at: float | None = None  # when an earlier log that could not be read was last written
    counts: Mapping[EventKind, int] = field(default_factory=dict)
    outage_seconds: Mapping[EventKind, float] = field(default_factory=dict)  # the sum for each kind of return

    @property
    def open_events(self) -> tuple[IncidentEvent, ...]:
        """Returns the events since the node last returned to service."""
        first = max((place + 1 for place, event in enumerate(self.events) if event.kind in RETURNS), default=0)
        return self.events[first:]

    def last(self, *kinds: EventKind) -> IncidentEvent | None:
        return next((event for event in reversed(self.events) if event.kind in kinds), None)

    def last_starts(self) -> dict[RepairStep, float]:
        """Returns when each step last started, or may have started."""
        known = {step: event.at for step, kind in STARTS.items() if (event := self.last(kind))}
        return known if self.damaged_at is None else dict.fromkeys(STARTS, self.damaged_at) | known

    def with_event(self, event: IncidentEvent) -> IncidentLog:
        """Returns the log with one more event. Old events are dropped, but never the latest event of a kind."""
        events, kind = (*self.events, event), event.kind
        latest = {each.kind: each for each in events}
        older = (each for each in events[:-_KEPT_EVENTS] if latest[each.kind] is each)
        log = replace(
            self, events=(*older, *events[-_KEPT_EVENTS:]), counts={**self.counts, kind: self.counts.get(kind, 0) + 1}
        )
        if kind not in RETURNS:
            return log
        total = self.outage_seconds.get(kind, 0) + event.outage_seconds
        return replace(log, fault_at=None, outage_seconds={**self.outage_seconds, kind: total})
