"""Runs the watches, and one reconciler for each node that has an exporter or had one."""

from __future__ import annotations

import asyncio
import logging
import time

from gpu_health.common.tasks import Tasks
from gpu_health.kubernetes.cluster import Cluster
from gpu_health.kubernetes.reconciler import NodeReconciler

_BATCH_SECONDS = 0.25  # changes of the cluster within this time are handled together

log = logging.getLogger(__name__)


class Controller:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self._tasks = cluster, Tasks()
        self.reconcilers: dict[str, NodeReconciler] = {}  # by the node's uid
        self._running: dict[str, asyncio.Task[None]] = {}
        self._warnings: set[tuple[str, str, str]] = set()
        self.is_ready = False

    async def run(self) -> None:
        """Runs until it is cancelled, or until a bug in one of its tasks raises an error."""
        for work in (*(cache.run() for cache in self.cluster.caches), self._follow_changes()):
            self._tasks.spawn(work)
        try:
            await self._tasks.failure
        finally:
            self._tasks.close()

    async def _follow_changes(self) -> None:
        cluster = self.cluster
        for cache in cluster.caches:
            await cache.filled.wait()
        cluster.polling_began_at = time.monotonic()
        while True:
            cluster.changed.clear()
            cluster.update_indexes()
            self._update_reconcilers()
            self._log_new_warnings()
            self.is_ready = True
            await asyncio.sleep(_BATCH_SECONDS)
            await cluster.changed.wait()

    def _update_reconcilers(self) -> None:
        """Starts and stops reconcilers as nodes come and go, and wakes those whose node has changed."""
        managed = {uid: node for uid, node in self.cluster.nodes.by_uid.items() if self.cluster.is_managed_here(node)}
        for uid in self.reconcilers.keys() - managed.keys():
            del self.reconcilers[uid]
            self._running.pop(uid).cancel()
        for uid, node in managed.items():
            if uid not in self.reconcilers:
                self.reconcilers[uid] = NodeReconciler(self.cluster, uid)
                self._running[uid] = self._tasks.spawn(self.reconcilers[uid].run())
            self.reconcilers[uid].wake_if_changed(node)

    def _log_new_warnings(self) -> None:
        """Logs each problem of the cluster's setup once, when the problem appears."""
        cluster, options = self.cluster, self.cluster.options
        warnings = {
            ("this node is skipped, because another release of the chart manages it", "node", node.name)
            for uid, node in cluster.nodes.by_uid.items()
            if node.name in cluster.exporter_pods and uid not in self.reconcilers
        }
        if options.owner not in cluster.daemon_sets:
            warnings.add(("the exporters' DaemonSet doesn't exist", "daemonset", options.owner))
        if (policy := options.taint_policy).enabled:
            text = (
                f"a DaemonSet doesn't tolerate {policy.key}, so a node's taint will be suspended whenever that "
                "DaemonSet needs a new pod there"
            )
            warnings |= {(text, "daemonset", str(each)) for each in cluster.intolerant_repairers}
        for text, kind, name in sorted(warnings - self._warnings):
            log.warning(text, extra={kind: name})
        self._warnings = warnings
