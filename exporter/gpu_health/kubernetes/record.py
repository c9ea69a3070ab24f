"""All that is remembered of a node. It lives in an annotation, so a restart or another replica loses nothing.

Releases read each other's records: a field may be added with a default, and never removed or changed.
Times are Unix seconds by the node's own clock, except a notice's.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from gpu_health.status.findings import Card, Finding

ANNOTATION = "gpu-health-exporter/record"


class _Stored(Struct, frozen=True, omit_defaults=True):
    pass


class Fault(_Stored, frozen=True):
    """A condition that makes a GPU, or without a card the node, unavailable."""

    reason: str
    card: Card | None = None

    @property
    def key(self) -> tuple[str, str]:
        """It stays the same when a reload renumbers the GPUs, or a UUID is learnt late."""
        return self.reason, (self.card.address or self.card.uuid or self.card.label) if self.card else ""

    @property
    def finding(self) -> Finding:
        return Finding(self.reason, self.card)


class Summary(_Stored, frozen=True):
    """What a node condition says."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str


class Hold(_Stored, frozen=True):
    """Why we keep a node out of service. It counts towards the limit even while the taint is suspended."""

    key: str  # of the taint
    faults: tuple[Fault, ...]  # all since the node left service
    cards: tuple[Card, ...] = ()  # the node's at the time
    since: float | None = None  # only a later probe is evidence. None until the exporter has told its time
    mended_at: float | None = None  # when it first showed no fault
    obstacle: str = ""  # what has kept it out since
    needs_admin: bool = False
    suspended_for: str = ""  # the DaemonSet whose pod the taint would keep off


class PodName(_Stored, frozen=True):
    """The exporter may know a pod's uid, its name, or both."""

    uid: str = ""
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.name else self.uid


class Notice(_Stored, frozen=True):
    """Events that are yet to be written. It is stored with the change that it tells of, and dropped once sent."""

    reason: str
    message: str
    is_warning: bool = True
    on_node: bool = True
    pods: tuple[PodName, ...] = ()
    node_prefix: str = ""  # for the node's Event alone: a pod's owner is not to learn of other pods
    time: float = 0
    id: str = ""  # it names the Events, so sending twice makes no second one


class Told(_Stored, frozen=True, array_like=True):
    """That a node or a pod has heard of a fault which began between these times."""

    subject: str
    first: float
    last: float


class Record(_Stored, frozen=True):
    owner: str  # the exporters' DaemonSet, as namespace/name
    summary: Summary | None = None
    has_gpus: bool = False  # at any time
    faults: tuple[Fault, ...] = ()  # as last seen
    hold: Hold | None = None
    cordon: Literal["", "ours", "removed"] = ""  # what became of the one that stands in for a suspended taint
    withheld: bool = False  # it would be tainted but for the limit
    overruled: tuple[Fault, ...] = ()  # an admin removed the taint while these held
    told: tuple[Told, ...] = ()
    told_until: float | None = None  # nothing older in the exporter's history is news
    outbox: tuple[Notice, ...] = ()
