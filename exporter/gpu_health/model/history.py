"""The document that /history.json serves and `history --format json` prints.

A key may be added, but never removed or changed.
"""

from typing_extensions import NotRequired, TypedDict

from gpu_health.model.status import GpuNames, OwnerStatus


class HistoryEvent(GpuNames):
    """One event. Unknown values are null or empty.

    The job and the pod are those that the query named. If the query named none, they come from the first of `owners`.
    """

    node: NotRequired[str]  # present if several nodes were asked
    time: str
    timestamp: float  # the same time in seconds since 1970, with fractions
    finding: str  # what the event means for the jobs that it is tied to
    last_time: str
    count: int
    kind: str
    serial: str
    xid: int | None
    severity: str
    reason: str
    makes_unfit: bool  # whether a condition began with this event, and made the GPU or the node unfit
    pid: int | None
    summary: str
    detail: str
    line: str
    slurm_job: str
    pod_uid: str
    pod_namespace: str
    pod_name: str
    owners: list[OwnerStatus]
    counters: dict[str, float]
    boot_id: str


class Unwatched(TypedDict):
    """A period for which the history has no record."""

    node: NotRequired[str]  # present if several nodes were asked
    since: str | None  # None if the period has no known start
    until: str | None  # None if the period lasts until now
    reason: str


class HistoryDocument(TypedDict):
    finding: str
    answer: str
    unknown_reason: str  # why the finding is "unknown"; otherwise empty
    was_seen: bool  # whether the history knows that the job or pod of the query was here
    evidence: HistoryEvent | None  # the event that `answer` is based on, even if `events` was cut short before it
    cut_short: bool  # older events match too, but were left out
    events: list[HistoryEvent]  # oldest first
    unwatched: list[Unwatched]


class NodeFinding(TypedDict):
    """What one of several nodes has answered."""

    node: str
    finding: str
    unknown_reason: str
    answer: str


class FleetHistoryDocument(HistoryDocument):
    """The history of several nodes."""

    nodes: list[NodeFinding]
