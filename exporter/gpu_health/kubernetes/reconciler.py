"""Keeps one node in step with its exporter: looks, decides, and writes what differs.

Holds the limit on tainted nodes across replicas, with no leader and so no lease to renew.

Before a taint, the node's name and version go into one ConfigMap, by a write that fails if another came first. The
taint is written against that same version of the node. So a claim is void for certain once the node has a later
version and no hold, however long its replica has been stalled.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import random
import time
from collections.abc import AsyncIterator, Callable, Collection

import anyio
from msgspec.structs import replace

from gpu_health.kubernetes import decision, objects
from gpu_health.kubernetes.api import API_ERRORS, CONFLICT, Api, code_of, explain
from gpu_health.kubernetes.decision import Leeway, Look, Plan
from gpu_health.kubernetes.exporters import Lookout
from gpu_health.kubernetes.fleet import Fleet
from gpu_health.kubernetes.objects import Node, Pod
from gpu_health.kubernetes.record import Notice, PodName


async def claim(api: Api, node: Node, held: Collection[str], limit: int) -> bool:
    """Whether this version of the node may be tainted. `held` are the nodes that we know to have a hold."""
    claims, version = await api.claims()
    void = [
        name
        for name, claimed in claims.items()
        if name != node.name and name not in held and _is_void(await api.node(name), claimed)
    ]
    if len({*claims, *held} - {*void, node.name}) >= limit:
        return False
    if claims.get(node.name, -1) < node.version:
        unlisted = dict.fromkeys({*held} - {*claims}, 0)
        await api.change_claims({**dict.fromkeys(void), **unlisted, node.name: node.version}, version)
    return True


def _is_void(node: Node | None, claimed: int) -> bool:
    return not node or (node.version != claimed and not (node.record and node.record.hold))


_SOON = 1.0  # to look again after a lost race, and while the taint is suspended
_LONGEST_WAIT = 30.0  # a decision that has queued for longer is made anew
_PODS_KEPT_FOR = 60.0
_CLOCKS_DIFFER = 5.0

log = logging.getLogger(__name__)


class _Stale(Exception):
    pass


class Keeper:
    def __init__(self, fleet: Fleet, uid: str) -> None:
        self._fleet, self._api, self._uid = fleet, fleet.api, uid
        self.lookout = Lookout(fleet.exporters, fleet.options.silence)
        self.error = ""  # of the last step
        self._wake = asyncio.Event()
        self._seen: object = None
        self._repairers: tuple[object, float] = (None, 0)  # that all had their pods here, and when
        self._last: Node | None = None
        self._looked_at = 0.0

    def _inputs(self, node: Node) -> object:
        fleet, is_held = self._fleet, bool(node.record and node.record.hold)
        repairs = objects.kept_off(node, fleet.options.policy.taint, fleet.repairers) if is_held else None
        return node.record, node.taints, node.is_cordoned, node.condition, repairs

    def nudge(self, node: Node) -> None:
        """Something in the cluster has changed. If it bears on this node, the next look is now."""
        if self._seen is not None and self._seen != self._inputs(node):
            self._wake.set()

    async def run(self) -> None:
        interval = self._fleet.options.interval
        await asyncio.sleep(random.uniform(0, min(interval, len(self._fleet.exporter_pods) / 100)))
        while node := self._fleet.nodes.by_uid.get(self._uid):
            began, self._seen = time.monotonic(), None
            self._wake.clear()
            is_settled = await self._try(node)
            self._seen = self._inputs(self._last or node)
            await asyncio.sleep(min(_SOON, interval) * random.uniform(0.5, 1))
            if is_settled:
                self.nudge(self._fleet.nodes.by_uid.get(self._uid, node))
                with anyio.move_on_after(began + interval - time.monotonic()):
                    await self._wake.wait()

    async def _try(self, node: Node) -> bool:
        """Returns whether the next step can wait for the interval."""
        if self._last and self._last.record != node.record:
            self.lookout.another_has_heard()
        self._last = node
        look = await self.lookout.look(node.name, self._fleet.exporter_pods.get(node.name))
        self._looked_at = time.monotonic()
        # Another replica's record may rest on a later reading than ours, which must not undo it.
        latest = self._fleet.nodes.by_uid.get(self._uid)
        if not latest or latest.record != node.record:
            return False
        try:
            node = await self._step(latest, look)
        except _Stale:
            return False
        except API_ERRORS as error:
            if code_of(error) == CONFLICT:  # the watch brings what we missed
                return False
            if self.error != explain(error):
                log.warning("can't update a node", extra={"node": node.name, "error": explain(error)})
            self.error = explain(error)
            return True
        self.error = ""
        return not (node.record and node.record.hold and node.record.hold.suspended_for)

    @contextlib.asynccontextmanager
    async def _turn(self, queue: asyncio.Lock | asyncio.Semaphore) -> AsyncIterator[None]:
        """Checked once, and not by a deadline, which in a long queue would cut every request short."""
        async with queue:
            if time.monotonic() - self._looked_at > _LONGEST_WAIT:
                raise _Stale
            yield

    async def _step(self, node: Node, look: Look) -> Node:
        options = self._fleet.options
        decide = functools.partial(decision.decide, node, options.owner, look, options.policy, now=time.time())
        try:
            node, plan = await self._settle_taint(node, decide)
        except API_ERRORS as error:
            if (code_of(error) or CONFLICT) != CONFLICT:  # what refuses a taint need not cost the condition too
                await self._settle_rest(node, decide(Leeway("no_change")))
            raise
        return await self._settle_rest(node, plan)

    async def _settle_taint(self, node: Node, decide: Callable[[Leeway], Plan]) -> tuple[Node, Plan]:
        fleet, plan = self._fleet, decide(Leeway())
        if not plan.record.hold:
            return await self._write_spec(node, plan)
        if node.record and node.record.hold:
            return await self._write_spec(node, decide(Leeway(awaited=await self._awaited(node))))
        if plan.taints == node.taints:  # it adopts a taint that is there already
            return node, plan
        if len((census := fleet.census()).held) < census.limit:
            async with self._turn(fleet.taking_a_slot):
                if len((census := fleet.census()).held) < census.limit:
                    plan = decide(Leeway(awaited=await self._awaited(node)))
                    if await claim(self._api, node, census.held, census.limit):
                        return self._wrote(node, await self._api.set_spec(node, *plan)), plan
        return node, decide(Leeway("no_change" if fleet.is_still_counting else "no_new_hold"))

    async def _write_spec(self, node: Node, plan: Plan) -> tuple[Node, Plan]:
        if plan.changes_spec_of(node):
            node = self._wrote(node, await self._api.set_spec(node, *plan))
        return node, plan

    async def _settle_rest(self, node: Node, plan: Plan) -> Node:
        record, condition = plan.record, decision.condition(plan.record)
        if (record, condition) != (node.record, node.condition) and (node.record or record.summary or record.hold):
            async with self._turn(self._fleet.writing):
                node = self._wrote(node, await self._api.set_condition(node, record, condition, time.time()))
        self.lookout.history_is_stored()
        if record.outbox:
            async with self._turn(self._fleet.writing):
                await self._send(node, record.outbox)
                sent = replace(record, outbox=())
                node = self._wrote(node, await self._api.set_condition(node, sent, condition, time.time()))
        return node

    def _wrote(self, before: Node, node: Node) -> Node:
        self._fleet.nodes.update(node)
        self._last = node
        about = {"node": node.name, "dry_run": "true" if self._fleet.options.dry_run else ""}
        if (condition := node.condition) and condition != before.condition:
            level = logging.DEBUG if condition.status == "False" and not before.condition else logging.INFO
            log.log(level, "condition", extra=about | {"status": condition.status, "detail": condition.message})
        for notice in node.record.outbox if node.record else ():
            if not (before.record and notice in before.record.outbox):
                level = logging.WARNING if notice.is_warning else logging.INFO
                log.log(level, notice.reason, extra=about | {"detail": notice.node_prefix + notice.message})
        return node

    async def _awaited(self, node: Node) -> str:
        """A DaemonSet that lacks its pod here, and that the taint would keep from making one."""
        wanting = objects.kept_off(node, self._fleet.options.policy.taint, self._fleet.repairers)
        # A DaemonSet's status, and so its version, changes when it loses a pod.
        if wanting == self._repairers[0] and time.monotonic() - self._repairers[1] < _PODS_KEPT_FOR:
            return ""
        for namespace in sorted({each.namespace for each in wanting}):
            present = {pod.owner for pod in await self._api.pods_on(node, namespace)}
            if lacking := [each for each in wanting if each.namespace == namespace and each.uid not in present]:
                self._repairers = None, 0
                return str(lacking[0])
        self._repairers = wanting, time.monotonic()
        return ""

    async def _send(self, node: Node, notices: tuple[Notice, ...]) -> None:
        """An exporter can only name pods of its own node."""
        pods = await self._api.pods_on(node) if any(notice.pods for notice in notices) else []
        for notice in notices:
            if notice.on_node:
                await self._api.add_event(notice, node)
            for pod in pods:
                if any(_names(name, pod, notice.time) for name in notice.pods):
                    await self._api.add_event(notice, pod)


def _names(name: PodName, pod: Pod, time: float) -> bool:
    """A StatefulSet's next pod has the name of the one that was hit."""
    if name.uid:
        return name.uid == pod.uid
    return (name.namespace, name.name) == (pod.namespace, pod.name) and pod.created <= time + _CLOCKS_DIFFER
