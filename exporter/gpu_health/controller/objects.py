"""The little that we keep of Kubernetes' objects. A whole Node is some twenty times as large."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from gpu_health.controller.record import Record, Summary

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
