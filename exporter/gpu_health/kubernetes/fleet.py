"""What all nodes' keepers share: the settings, the copies of the cluster, and the count towards the limit."""

from __future__ import annotations

import asyncio
import re
import time
from typing import NamedTuple

from lightkube.resources import apps_v1, core_v1

from gpu_health.kubernetes import api as conversion
from gpu_health.kubernetes import objects
from gpu_health.kubernetes.api import Api, Mirror
from gpu_health.kubernetes.decision import Policy
from gpu_health.kubernetes.exporters import Exporters
from gpu_health.kubernetes.objects import DaemonSet, Node, Pod

_EXPORTER_LABELS = {"app.kubernetes.io/name": "gpu-health-exporter"}
_ROUTINE_WRITES_AT_ONCE = 4


class Options(NamedTuple):
    namespace: str
    daemon_set: str  # the exporters'
    policy: Policy
    repairers: re.Pattern[str]  # of DaemonSets' names
    interval: float
    silence: float  # after this long without an answer, the condition is Unknown
    dry_run: bool

    @property
    def owner(self) -> str:
        return f"{self.namespace}/{self.daemon_set}"


class Census(NamedTuple):
    gpu_nodes: int
    held: frozenset[str]
    limit: int


class Fleet:
    def __init__(self, options: Options, api: Api, exporters: Exporters) -> None:
        self.options, self.api, self.exporters = options, api, exporters
        self.changed = changed = asyncio.Event()
        client, namespace = api.client, options.namespace
        self.nodes = Mirror(client, core_v1.Node, api.convert, changed)
        self._pods = Mirror(
            client, core_v1.Pod, conversion.convert_pod, changed, namespace=namespace, labels=_EXPORTER_LABELS
        )
        self._daemon_sets = Mirror(client, apps_v1.DaemonSet, conversion.convert_daemon_set, changed, namespace="*")
        self.mirrors = (self.nodes, self._pods, self._daemon_sets)
        self.daemon_sets: dict[str, DaemonSet] = {}  # by namespace/name
        self.repairers: list[DaemonSet] = []  # that don't tolerate the taint
        self.exporter_pods: dict[str, Pod] = {}  # by node
        # Apart, so that a taint never queues behind a thousand conditions.
        self.taking_a_slot, self.writing = asyncio.Lock(), asyncio.Semaphore(_ROUTINE_WRITES_AT_ONCE)
        self.began = time.monotonic()

    def index(self) -> None:
        options = self.options
        self.daemon_sets = {str(each): each for each in self._daemon_sets.by_uid.values()}
        self.repairers = [
            each
            for name, each in sorted(self.daemon_sets.items())
            if (options.repairers.search(each.name) or name == options.owner)
            and not objects.tolerates(each, options.policy.taint)
        ]
        exporters = self.daemon_sets.get(options.owner)
        self.exporter_pods = objects.exporters_by_node(self._pods.by_uid.values(), exporters)

    def is_ours(self, node: Node) -> bool:
        """Another release of the chart keeps a node for as long as its DaemonSet selects it."""
        if node.record and node.record.owner == self.options.owner:
            return True
        other = self.daemon_sets.get(node.record.owner) if node.record else None
        return node.name in self.exporter_pods and not (other and objects.selects(other, node))

    def census(self) -> Census:
        gpu_nodes, held, owner = 0, [], self.options.owner
        for node in self.nodes.by_uid.values():
            if (record := node.record) and record.owner == owner:
                gpu_nodes += record.has_gpus
                if record.hold:
                    held.append(node.name)
        return Census(gpu_nodes, frozenset(held), self.options.policy.limit(gpu_nodes))

    @property
    def is_still_counting(self) -> bool:
        """At the first start, the limit rises as the exporters answer."""
        return time.monotonic() - self.began < 2 * self.options.interval
