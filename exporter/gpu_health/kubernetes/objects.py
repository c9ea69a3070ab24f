"""Small copies of Kubernetes' objects, and Kubernetes' rules for which nodes get a DaemonSet's pods.

The copies have only the fields that the controller reads. A complete Node takes about twenty times as much memory.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

from gpu_health.kubernetes.record import NodeCondition, Record

CONDITION = "GPUUnavailable"


class Taint(NamedTuple):
    key: str
    value: str
    effect: str
    added: datetime | None = None

    @property
    def identity(self) -> tuple[str, str, str]:
        """Returns the fields by which taints are compared. The time at which a taint was added does not count."""
        return self.key, self.value, self.effect


class Toleration(NamedTuple):
    key: str = ""
    operator: str = "Exists"
    value: str = ""
    effect: str = ""


class Requirement(NamedTuple):
    key: str  # the name of a label, or metadata.name
    operator: str
    values: tuple[str, ...] = ()


class Node(NamedTuple):
    name: str
    uid: str
    version: int
    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    record: Record | None = None
    condition: NodeCondition | None = None
    is_cordoned: bool = False


class DaemonSet(NamedTuple):
    namespace: str
    name: str
    uid: str
    version: int
    terms: tuple[tuple[Requirement, ...], ...] = ((),)  # a node must meet every requirement of at least one term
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
    owner: str = ""  # the uid of the object that controls the pod
    address: tuple[str, int] | None = None  # the IP address and the port named metrics, while the pod runs
    is_ending: bool = False


# Kubernetes adds these tolerations to every pod of a DaemonSet.
_IMPLIED_TOLERATIONS = (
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


def selects(daemon_set: DaemonSet, node: Node) -> bool:
    """Says whether the node matches the DaemonSet's node selector and node affinity."""
    return any(all(_meets(node, requirement) for requirement in term) for term in daemon_set.terms)


def tolerates(daemon_set: DaemonSet, taint: Taint) -> bool:
    """Says whether the DaemonSet's pods can be placed on a node that has this taint."""
    return taint.effect == "PreferNoSchedule" or any(
        toleration.effect in ("", taint.effect)
        and toleration.key in ("", taint.key)
        and (toleration.operator == "Exists" or toleration.value == taint.value)
        for toleration in (*daemon_set.tolerations, *_IMPLIED_TOLERATIONS)
    )


def blocked_by(taint: Taint, node: Node, daemon_sets: Iterable[DaemonSet]) -> list[DaemonSet]:
    """Returns the DaemonSets that could place a pod on the node without this taint, but not with it."""
    other_taints = [other for other in node.taints if other.identity != taint.identity]
    return [
        daemon_set
        for daemon_set in daemon_sets
        if not tolerates(daemon_set, taint)
        and selects(daemon_set, node)
        and all(tolerates(daemon_set, other) for other in other_taints)
    ]


def exporters_by_node(pods: Iterable[Pod], daemon_set: DaemonSet | None) -> dict[str, Pod]:
    """Returns the exporter pod of each node, by the node's name.

    A pod is trusted only about the node that it is bound to, and only if the DaemonSet controls the pod. If a node has
    several pods, the oldest is used, so that a new pod can't take the place of a running exporter.
    """
    trusted = [pod for pod in pods if daemon_set and pod.owner == daemon_set.uid and pod.node]
    trusted.sort(key=lambda pod: (pod.is_ending, pod.created, pod.name), reverse=True)
    return {pod.node: pod for pod in trusted}
