"""Where a DaemonSet wants its pods, by Kubernetes' own rules, and which pod speaks for a node.

The little that we keep of Kubernetes' objects. A whole Node is some twenty times as large.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

from gpu_health.kubernetes.record import Record, Summary

CONDITION = "GPUUnavailable"


class Taint(NamedTuple):
    key: str
    value: str
    effect: str
    added: datetime | None = None


class Toleration(NamedTuple):
    key: str = ""
    operator: str = "Exists"
    value: str = ""
    effect: str = ""


class Requirement(NamedTuple):
    key: str  # a label, or metadata.name
    operator: str
    values: tuple[str, ...] = ()


class Node(NamedTuple):
    name: str
    uid: str
    version: int
    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    record: Record | None = None
    condition: Summary | None = None
    is_cordoned: bool = False


class DaemonSet(NamedTuple):
    namespace: str
    name: str
    uid: str
    version: int
    terms: tuple[tuple[Requirement, ...], ...] = ((),)  # a node must meet all of any one
    tolerations: tuple[Toleration, ...] = ()

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Pod(NamedTuple):
    namespace: str
    name: str
    uid: str
    version: int
    node: str
    created: float
    owner: str = ""  # the uid of what controls it
    address: tuple[str, int] | None = None  # of its port named metrics, while it runs
    is_ending: bool = False


# The DaemonSet controller adds these to every pod.
_IMPLIED = (
    *(Toleration(f"node.kubernetes.io/{name}", effect="NoExecute") for name in ("not-ready", "unreachable")),
    *(
        Toleration(f"node.kubernetes.io/{name}", effect="NoSchedule")
        for name in ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable", "network-unavailable")
    ),
)


def _meets(node: Node, requirement: Requirement) -> bool:
    key, operator, values = requirement
    value = node.name if key == "metadata.name" else node.labels.get(key)
    if operator in ("Gt", "Lt"):
        if not (value and values and all(re.fullmatch(r"-?[0-9]+", each) for each in (value, values[0]))):
            return False
        return int(value) > int(values[0]) if operator == "Gt" else int(value) < int(values[0])
    answers = {"In": value in values, "NotIn": value not in values}
    return (answers | {"Exists": value is not None, "DoesNotExist": value is None}).get(operator, False)


def selects(daemons: DaemonSet, node: Node) -> bool:
    return any(all(_meets(node, requirement) for requirement in term) for term in daemons.terms)


def tolerates(daemons: DaemonSet, taint: Taint) -> bool:
    return taint.effect == "PreferNoSchedule" or any(
        each.effect in ("", taint.effect)
        and each.key in ("", taint.key)
        and (each.operator == "Exists" or each.value == taint.value)
        for each in (*daemons.tolerations, *_IMPLIED)
    )


def kept_off(node: Node, ours: Taint, daemon_sets: Iterable[DaemonSet]) -> list[DaemonSet]:
    """Those that only our taint would keep from making a pod on the node."""
    others = [taint for taint in node.taints if taint[:3] != ours[:3]]
    return [
        daemons
        for daemons in daemon_sets
        if not tolerates(daemons, ours) and selects(daemons, node) and all(tolerates(daemons, t) for t in others)
    ]


def exporters_by_node(pods: Iterable[Pod], daemons: DaemonSet | None) -> dict[str, Pod]:
    """A pod speaks only for the node that it is bound to, and only if the DaemonSet controls it.

    Of several, the DaemonSet keeps the oldest, so a newcomer can't take a running exporter's place.
    """
    own = (pod for pod in pods if daemons and pod.owner == daemons.uid and pod.node)
    return {pod.node: pod for pod in sorted(own, key=lambda pod: (pod.is_ending, pod.created, pod.name), reverse=True)}
