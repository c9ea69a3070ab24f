"""The record that the controller stores in an annotation of each node.

The controller remembers nothing else about a node, so a restart or a change of replica loses nothing.

Older and newer versions of the controller read each other's records. So a JSON key may be added with a default, but no
key may be removed or changed. Where a field's name differs from its key, `field(name=...)` gives the key.

Times are Unix seconds by the node's clock, except the time of a PendingEvent.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct, field

from gpu_health.status.findings import Card, Finding

ANNOTATION = "gpu-health-exporter/record"


class _Stored(Struct, frozen=True, omit_defaults=True):
    pass


class Fault(_Stored, frozen=True):
    """A condition that makes a GPU unfit. A fault without a card belongs to the whole node."""

    reason: str
    card: Card | None = None

    @property
    def card_id(self) -> str:
        """Returns a name for the card that stays the same when GPUs are renumbered, or when a UUID is learnt late."""
        return (self.card.address or self.card.uuid or self.card.label) if self.card else ""

    @property
    def key(self) -> tuple[str, str]:
        """Returns what identifies this fault from one poll to the next."""
        return self.reason, self.card_id

    @property
    def finding(self) -> Finding:
        return Finding(self.reason, self.card)


class NodeCondition(_Stored, frozen=True):
    """The content of the node condition GPUUnavailable."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str


class TaintRecord(_Stored, frozen=True):
    """Why the controller tainted a node. The node counts towards the limit even while its taint is suspended."""

    key: str  # the taint's key
    faults: tuple[Fault, ...]  # every fault since the node was tainted
    cards: tuple[Card, ...] = ()  # the cards that the node had when it was tainted
    # When the latest fault was first seen. Only a later probe can lift the taint. None until the exporter has answered.
    last_fault_at: float | None = field(default=None, name="since")
    faults_ended_at: float | None = field(default=None, name="mended_at")
    obstacle: str = ""  # why the taint can't be lifted yet, although the faults have ended
    needs_admin: bool = False
    suspended_for: str = ""  # the DaemonSet whose new pod the taint would keep off the node


class PodName(_Stored, frozen=True):
    """A pod as the exporter knows it: by its uid, by its name, or by both."""

    uid: str = ""
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.name else self.uid


class PendingEvent(_Stored, frozen=True):
    """An Event to create on a node, on pods, or on both.

    It is stored in the same write as the change that it reports, and is removed from the record once it has been sent.
    """

    reason: str
    message: str
    is_warning: bool = True
    on_node: bool = True
    pods: tuple[PodName, ...] = ()
    node_prefix: str = ""  # text for the node's Event only, because a pod's owner must not learn of other pods
    time: float = 0
    id: str = ""  # the Events' names come from this, so sending them twice creates no duplicates


class SentEvent(_Stored, frozen=True, array_like=True):
    """Notes that a node or a pod got an Event about a fault, which began between `earliest` and `latest`."""

    subject: str  # a checksum of the card with the reason (for a node's Event) or with the pod (for a pod's Event)
    earliest: float
    latest: float


class Record(_Stored, frozen=True):
    owner: str  # the exporters' DaemonSet, as namespace/name
    # The node condition, without the remarks about the taint.
    verdict: NodeCondition | None = field(default=None, name="summary")
    has_gpus: bool = False  # whether the exporter has ever shown a GPU on this node
    faults: tuple[Fault, ...] = ()  # the faults at the last poll
    taint: TaintRecord | None = field(default=None, name="hold")
    # While the taint is suspended: "ours" if the controller cordoned the node, "removed" if someone then uncordoned it.
    cordon: Literal["", "ours", "removed"] = ""
    withheld: bool = False  # whether only the limit keeps the node from being tainted
    overruled: tuple[Fault, ...] = ()  # the faults that the node had when an admin removed the taint
    sent_events: tuple[SentEvent, ...] = field(default=(), name="told")
    # Entries of the exporter's history up to this time get no Event.
    history_cutoff: float | None = field(default=None, name="told_until")
    pending_events: tuple[PendingEvent, ...] = field(default=(), name="outbox")

    @property
    def owns_cordon(self) -> bool:
        return self.cordon == "ours"
