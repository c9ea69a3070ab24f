"""The controller's view of the cluster, which watches keep current. The reconcilers of all nodes share one view."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import anyio
import lightkube
from lightkube.resources import apps_v1, core_v1

from gpu_health.kubernetes import objects
from gpu_health.kubernetes.api import API_ERRORS, PAGE_SIZE, Api, convert_daemon_set, convert_pod, explain, http_status
from gpu_health.kubernetes.decision import TaintPolicy
from gpu_health.kubernetes.exporters import ExporterClient
from gpu_health.kubernetes.objects import DaemonSet, Node, Pod

_EXPORTER_LABELS = {"app.kubernetes.io/name": "gpu-health-exporter"}
_CONDITION_WRITES_AT_ONCE = 4
_WATCH_SECONDS = 60  # each watch is reopened after this long, because a connection can die without any error
_FIRST_RETRY, _LONGEST_RETRY = 0.5, 8.0
_VERSION_EXPIRED = 410

Watched = TypeVar("Watched", Node, Pod, DaemonSet)
log = logging.getLogger(__name__)


class Options(NamedTuple):
    namespace: str
    daemon_set: str  # the name of the exporters' DaemonSet
    taint_policy: TaintPolicy
    repairers: re.Pattern[str]  # matches the names of the DaemonSets that repair a node, such as the driver's
    interval: float  # seconds between two polls of an exporter
    silence: float  # after this long without an answer, the condition is Unknown
    dry_run: bool

    @property
    def owner(self) -> str:
        """Returns the name that this release of the chart writes into the record of each node that it manages."""
        return f"{self.namespace}/{self.daemon_set}"


class TaintCount(NamedTuple):
    gpu_nodes: int
    tainted: frozenset[str]  # the names of the nodes that count towards the limit
    limit: int

    @property
    def is_below_limit(self) -> bool:
        return len(self.tainted) < self.limit


class WatchCache(Generic[Watched]):
    """A copy of all objects of one kind, which a watch keeps current."""

    def __init__(
        self,
        client: lightkube.AsyncClient,
        kind: Any,
        convert: Callable[[Any], Watched],
        changed: asyncio.Event,
        **filters: Any,
    ) -> None:
        self._client, self._kind, self._changed, self._filters = client, kind, changed, filters
        self._convert: Callable[[Any], Watched] = convert
        self.by_uid: dict[str, Watched] = {}
        self.filled = asyncio.Event()
        self.is_current = False

    def update(self, item: Watched) -> None:
        """Stores a newer version of a known object.

        The answer to a write may arrive after the watch has reported a later version, or the object's deletion.
        """
        if (known := self.by_uid.get(item.uid)) and known.version <= item.version:
            self.by_uid[item.uid] = item

    async def run(self) -> None:
        """Lists the objects and then watches them, for ever. After an error it starts again."""
        retry_after, last_error = _FIRST_RETRY, ""
        while True:
            try:
                version = await self._list()
                while True:
                    version = await self._watch(version)
                    retry_after, last_error = _FIRST_RETRY, ""
            except API_ERRORS as error:
                if http_status(error) != _VERSION_EXPIRED:
                    self.is_current = False
                    if last_error != explain(error):
                        last_error = explain(error)
                        log.warning("can't watch the cluster", extra={"kind": self._kind.__name__, "error": last_error})
                await asyncio.sleep(retry_after)
                retry_after = min(2 * retry_after, _LONGEST_RETRY)

    async def _list(self) -> str:
        listing = self._client.list(self._kind, chunk_size=PAGE_SIZE, **self._filters)
        self.by_uid = {resource.metadata.uid: self._convert(resource) async for resource in listing}
        self.is_current = True
        self.filled.set()
        self._changed.set()
        return listing.resourceVersion

    async def _watch(self, version: str) -> str:
        with anyio.move_on_after(_WATCH_SECONDS):
            async for change, resource in self._client.watch(self._kind, resource_version=version, **self._filters):
                version, item = resource.metadata.resourceVersion, self._convert(resource)
                if change == "DELETED":
                    self.by_uid.pop(item.uid, None)
                else:
                    self.by_uid.setdefault(item.uid, item)
                    self.update(item)
                self._changed.set()
        return version


class Cluster:
    def __init__(self, options: Options, api: Api, exporter_client: ExporterClient) -> None:
        self.options, self.api, self.exporter_client = options, api, exporter_client
        self.changed = changed = asyncio.Event()
        client, namespace = api.client, options.namespace
        self.nodes = WatchCache(client, core_v1.Node, api.convert_node, changed)
        self._pods = WatchCache(client, core_v1.Pod, convert_pod, changed, namespace=namespace, labels=_EXPORTER_LABELS)
        self._daemon_sets = WatchCache(client, apps_v1.DaemonSet, convert_daemon_set, changed, namespace="*")
        self.caches = (self.nodes, self._pods, self._daemon_sets)
        self.daemon_sets: dict[str, DaemonSet] = {}  # by namespace/name
        self.intolerant_repairers: list[DaemonSet] = []  # the repairing DaemonSets that don't tolerate the taint
        self.exporter_pods: dict[str, Pod] = {}  # by the node's name
        # New taints and conditions have separate queues, so that a new taint never waits for the condition writes of a
        # thousand other nodes.
        self.new_taint_queue = asyncio.Lock()
        self.condition_queue = asyncio.Semaphore(_CONDITION_WRITES_AT_ONCE)
        self.polling_began_at = time.monotonic()

    def update_indexes(self) -> None:
        """Rebuilds `daemon_sets`, `intolerant_repairers` and `exporter_pods` from the caches."""
        options = self.options
        self.daemon_sets = {str(each): each for each in self._daemon_sets.by_uid.values()}
        self.intolerant_repairers = [
            daemon_set
            for name, daemon_set in sorted(self.daemon_sets.items())
            if (options.repairers.search(daemon_set.name) or name == options.owner)
            and not objects.tolerates(daemon_set, options.taint_policy.taint)
        ]
        self.exporter_pods = objects.exporters_by_node(self._pods.by_uid.values(), self.daemon_sets.get(options.owner))

    def is_managed_here(self, node: Node) -> bool:
        """Says whether this controller manages the node.

        A node that another release of the chart manages stays with that release while its DaemonSet selects the node.
        """
        if node.record and node.record.owner == self.options.owner:
            return True
        other_owner = self.daemon_sets.get(node.record.owner) if node.record else None
        return node.name in self.exporter_pods and not (other_owner and objects.selects(other_owner, node))

    def blocked_repairers(self, node: Node) -> list[DaemonSet]:
        """Returns the repairing DaemonSets that the controller's taint would keep from placing a pod on the node."""
        return objects.blocked_by(self.options.taint_policy.taint, node, self.intolerant_repairers)

    def count_taints(self) -> TaintCount:
        gpu_nodes, tainted, owner = 0, [], self.options.owner
        for node in self.nodes.by_uid.values():
            if (record := node.record) and record.owner == owner:
                gpu_nodes += record.has_gpus
                if record.taint:
                    tainted.append(node.name)
        return TaintCount(gpu_nodes, frozenset(tainted), self.options.taint_policy.limit(gpu_nodes))

    @property
    def is_still_counting(self) -> bool:
        """Says whether the controller has only just started, so that the limit on tainted nodes may still be too low.

        The limit is a share of the GPU nodes, and a new node counts as a GPU node only once its exporter has answered.
        """
        return time.monotonic() - self.polling_began_at < 2 * self.options.interval
