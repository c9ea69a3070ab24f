"""From the client library's objects to ours."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import msgspec
from lightkube.resources import apps_v1, core_v1

from gpu_health.controller.objects import CONDITION, DaemonSet, Node, Pod, Requirement, Taint, Toleration
from gpu_health.controller.record import ANNOTATION, Record, Summary


def _record(text: str | None) -> Record | None:
    """A damaged one is written anew, and its taint is adopted."""
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=Record) if text else None
    return None


def node(whole: core_v1.Node) -> Node:
    about: Any = whole.metadata  # the library has every field as optional
    taints = (whole.spec and whole.spec.taints) or ()
    ours: Any = next(
        (each for each in (whole.status and whole.status.conditions) or () if each.type == CONDITION), None
    )
    return Node(
        about.name,
        about.uid,
        int(about.resourceVersion),
        # GPU nodes have over a hundred labels, and nearly all are the same on each.
        {sys.intern(key): sys.intern(value) for key, value in (about.labels or {}).items()},
        tuple(Taint(each.key, each.value or "", each.effect, each.timeAdded) for each in taints),
        _record((about.annotations or {}).get(ANNOTATION)),
        ours and Summary(ours.status, ours.reason or "", ours.message or ""),
        bool(whole.spec and whole.spec.unschedulable),
    )


def _terms(spec: Any) -> Iterator[tuple[Requirement, ...]]:
    selector = tuple(Requirement(key, "In", (value,)) for key, value in (spec.nodeSelector or {}).items())
    affinity = spec.affinity and spec.affinity.nodeAffinity
    if not (required := affinity and affinity.requiredDuringSchedulingIgnoredDuringExecution):
        yield selector
        return
    for term in required.nodeSelectorTerms:
        if asked := [*(term.matchExpressions or ()), *(term.matchFields or ())]:  # an empty term selects nothing
            yield (*selector, *(Requirement(each.key, each.operator, tuple(each.values or ())) for each in asked))


def daemon_set(whole: apps_v1.DaemonSet) -> DaemonSet:
    about: Any = whole.metadata
    spec: Any = whole.spec and whole.spec.template.spec
    tolerations = tuple(
        Toleration(each.key or "", each.operator or "Equal", each.value or "", each.effect or "")
        for each in spec.tolerations or ()
    )
    terms = () if about.deletionTimestamp else tuple(_terms(spec))
    return DaemonSet(about.namespace, about.name, about.uid, int(about.resourceVersion), terms, tolerations)


def pod(whole: core_v1.Pod) -> Pod:
    about: Any = whole.metadata
    spec: Any = whole.spec
    ports = [port.containerPort for each in spec.containers for port in each.ports or () if port.name == "metrics"]
    # The address of a pod that has ended may be another's by now.
    host = whole.status.podIP if whole.status and whole.status.phase == "Running" else None
    return Pod(
        about.namespace,
        about.name,
        about.uid,
        int(about.resourceVersion),
        spec.nodeName or "",
        about.creationTimestamp.timestamp(),
        next((owner.uid for owner in about.ownerReferences or () if owner.controller), ""),
        (host, ports[0]) if host and ports else None,
        bool(about.deletionTimestamp),
    )
