"""Runs the watches, and a keeper for each node that has an exporter or had one."""

from __future__ import annotations

import asyncio
import logging
import time

from gpu_health.common.tasks import Tasks
from gpu_health.kubernetes.fleet import Fleet
from gpu_health.kubernetes.reconciler import Keeper

_GATHER_CHANGES = 0.25

log = logging.getLogger(__name__)


class Controller:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self._tasks = fleet, Tasks()
        self.keepers: dict[str, Keeper] = {}  # by the node's uid
        self._running: dict[str, asyncio.Task[None]] = {}
        self._warnings: set[tuple[str, str, str]] = set()
        self.is_ready = False

    async def run(self) -> None:
        """Ends only by an error of our own."""
        for work in (*(mirror.run() for mirror in self.fleet.mirrors), self._follow()):
            self._tasks.spawn(work)
        try:
            await self._tasks.failure
        finally:
            self._tasks.close()

    async def _follow(self) -> None:
        fleet = self.fleet
        for mirror in fleet.mirrors:
            await mirror.filled.wait()
        fleet.began = time.monotonic()
        while True:
            fleet.changed.clear()
            fleet.index()
            self._assign()
            self._warn()
            self.is_ready = True
            await asyncio.sleep(_GATHER_CHANGES)
            await fleet.changed.wait()

    def _assign(self) -> None:
        ours = {uid: node for uid, node in self.fleet.nodes.by_uid.items() if self.fleet.is_ours(node)}
        for uid in self.keepers.keys() - ours.keys():
            del self.keepers[uid]
            self._running.pop(uid).cancel()
        for uid, node in ours.items():
            if uid not in self.keepers:
                self.keepers[uid] = Keeper(self.fleet, uid)
                self._running[uid] = self._tasks.spawn(self.keepers[uid].run())
            self.keepers[uid].nudge(node)

    def _warn(self) -> None:
        """Each thing once, for as long as it holds."""
        fleet, options = self.fleet, self.fleet.options
        warnings = {
            ("another release keeps this node", "node", node.name)
            for uid, node in fleet.nodes.by_uid.items()
            if node.name in fleet.exporter_pods and uid not in self.keepers
        }
        if options.owner not in fleet.daemon_sets:
            warnings.add(("the exporters' DaemonSet doesn't exist", "daemonset", options.owner))
        if options.policy.enabled:
            text = f"a DaemonSet doesn't tolerate {options.policy.key}, so the taint will come off for its new pods"
            warnings |= {(text, "daemonset", str(each)) for each in fleet.repairers}
        for text, kind, name in sorted(warnings - self._warnings):
            log.warning(text, extra={kind: name})
        self._warnings = warnings
