"""Keeps one node in step with its exporter: polls the exporter, decides, and writes to the node what differs."""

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

from gpu_health.kubernetes import decision
from gpu_health.kubernetes.api import API_ERRORS, CONFLICT, Api, explain, http_status
from gpu_health.kubernetes.cluster import Cluster
from gpu_health.kubernetes.decision import Plan, PollResult, TaintBudget
from gpu_health.kubernetes.exporters import ExporterPoller
from gpu_health.kubernetes.objects import DaemonSet, Node, Pod
from gpu_health.kubernetes.record import PendingEvent, PodName

# These are in seconds.
_SHORT_INTERVAL = 1.0  # between polls after a conflict, and while the taint is suspended
_OLDEST_USABLE_POLL = 30.0  # a queued write is dropped if its poll gets older than this; the node is polled again
_REPAIRER_CHECK_INTERVAL = 60.0
_CLOCK_TOLERANCE = 5.0  # how far the clocks of a node and the API server may differ

log = logging.getLogger(__name__)


class _PollTooOld(Exception):
    pass


class NodeReconciler:
    def __init__(self, cluster: Cluster, uid: str) -> None:
        self._cluster, self._api, self._uid = cluster, cluster.api, uid
        self.poller = ExporterPoller(cluster.exporter_client, cluster.options.silence)
        self.error = ""  # why the last update failed, or empty
        self._wake = asyncio.Event()
        self._last_inputs: object = None  # the result of `_inputs` after the last update; None during an update
        self._last_node: Node | None = None  # as this reconciler last read or wrote it
        self._polled_at = 0.0
        # The blocked repairers, if each had a pod on this node at the last check.
        self._placed_repairers: list[DaemonSet] | None = None
        self._repairers_checked_at = 0.0

    def wake_if_changed(self, node: Node) -> None:
        """Starts the next update early if the cluster has changed in a way that matters for this node."""
        if self._last_inputs is not None and self._last_inputs != self._inputs(node):
            self._wake.set()

    async def run(self) -> None:
        """Updates the node once per interval, until the node is deleted."""
        cluster, interval = self._cluster, self._cluster.options.interval
        await asyncio.sleep(random.uniform(0, min(interval, len(cluster.exporter_pods) / 100)))  # spreads the polls
        while node := cluster.nodes.by_uid.get(self._uid):
            began, self._last_inputs = time.monotonic(), None
            self._wake.clear()
            can_wait = await self._poll_and_update(node)
            self._last_inputs = self._inputs(self._last_node or node)
            await asyncio.sleep(min(_SHORT_INTERVAL, interval) * random.uniform(0.5, 1))
            if can_wait:
                self.wake_if_changed(cluster.nodes.by_uid.get(self._uid, node))
                with anyio.move_on_after(began + interval - time.monotonic()):
                    await self._wake.wait()

    def _inputs(self, node: Node) -> object:
        """Returns everything in the cluster on which the decision for this node depends."""
        repairers = self._cluster.blocked_repairers(node) if node.record and node.record.taint else None
        return node.record, node.taints, node.is_cordoned, node.condition, repairers

    async def _poll_and_update(self, node: Node) -> bool:
        """Updates the node once. Returns whether the next update can wait for the full interval."""
        if self._last_node and self._last_node.record != node.record:
            self.poller.note_write_by_another_replica()
        self._last_node = node
        polled = await self.poller.poll(node.name, self._cluster.exporter_pods.get(node.name))
        self._polled_at = time.monotonic()
        # If another replica has written meanwhile, its poll may be newer than this one, and must not be undone.
        latest = self._cluster.nodes.by_uid.get(self._uid)
        if not latest or latest.record != node.record:
            return False
        try:
            node = await self._update(latest, polled)
        except _PollTooOld:
            return False
        except API_ERRORS as error:
            if http_status(error) == CONFLICT:  # the node has changed, and the watch will bring its new version
                return False
            if self.error != explain(error):
                log.warning("can't update a node", extra={"node": node.name, "error": explain(error)})
            self.error = explain(error)
            return True
        self.error = ""
        return not (node.record and node.record.taint and node.record.taint.suspended_for)

    async def _update(self, node: Node, polled: PollResult) -> Node:
        options = self._cluster.options
        decide = functools.partial(decision.decide, node, options.owner, polled, options.taint_policy, now=time.time())
        try:
            node, plan = await self._update_taint(node, decide)
        except API_ERRORS as error:
            if http_status(error) not in (None, CONFLICT):  # the taint was refused, but the condition may be allowed
                await self._update_condition_and_events(node, decide(TaintBudget("no_change")))
            raise
        return await self._update_condition_and_events(node, plan)

    async def _update_taint(self, node: Node, decide: Callable[[TaintBudget], Plan]) -> tuple[Node, Plan]:
        """Adds, suspends or lifts the taint. Returns the node after that, and the plan that was followed."""
        cluster, plan = self._cluster, decide(TaintBudget())
        if not plan.record.taint:
            return await self._write_spec(node, plan), plan
        if node.record and node.record.taint:
            plan = decide(TaintBudget(suspend_for=await self._repairer_without_pod(node)))
            return await self._write_spec(node, plan), plan
        if plan.taints == node.taints:  # the taint is already there, and only its record was lost
            return node, plan
        if cluster.count_taints().is_below_limit:
            async with self._turn_in(cluster.new_taint_queue):
                if (count := cluster.count_taints()).is_below_limit:
                    plan = decide(TaintBudget(suspend_for=await self._repairer_without_pod(node)))
                    if await claim_taint(self._api, node, count.tainted, count.limit):
                        return self._note_write(node, await self._api.set_spec(node, *plan)), plan
        return node, decide(TaintBudget("no_change" if cluster.is_still_counting else "no_new_taint"))

    async def _write_spec(self, node: Node, plan: Plan) -> Node:
        return self._note_write(node, await self._api.set_spec(node, *plan)) if plan.changes_spec_of(node) else node

    async def _update_condition_and_events(self, node: Node, plan: Plan) -> Node:
        record, condition = plan.record, decision.node_condition(plan.record)
        if (record, condition) != (node.record, node.condition) and (node.record or record.verdict or record.taint):
            async with self._turn_in(self._cluster.condition_queue):
                node = self._note_write(node, await self._api.set_condition(node, record, condition, time.time()))
        self.poller.note_history_stored()
        if record.pending_events:
            async with self._turn_in(self._cluster.condition_queue):
                await self._send_events(node, record.pending_events)
                record = replace(record, pending_events=())
                node = self._note_write(node, await self._api.set_condition(node, record, condition, time.time()))
        return node

    @contextlib.asynccontextmanager
    async def _turn_in(self, queue: asyncio.Lock | asyncio.Semaphore) -> AsyncIterator[None]:
        """Waits for a turn in the queue, and raises _PollTooOld if the poll has become too old meanwhile.

        The poll's age is checked only when the turn begins. With a long queue, a deadline for the whole write would
        interrupt each request just after it got its turn.
        """
        async with queue:
            if time.monotonic() - self._polled_at > _OLDEST_USABLE_POLL:
                raise _PollTooOld
            yield

    def _note_write(self, before: Node, node: Node) -> Node:
        """Puts the written node into the cache, logs what changed, and returns the node."""
        self._cluster.nodes.update(node)
        self._last_node = node
        fields = {"node": node.name, "dry_run": "true" if self._cluster.options.dry_run else ""}
        if (condition := node.condition) and condition != before.condition:
            level = logging.DEBUG if condition.status == "False" and not before.condition else logging.INFO
            log.log(level, "condition", extra=fields | {"status": condition.status, "detail": condition.message})
        for event in node.record.pending_events if node.record else ():
            if not (before.record and event in before.record.pending_events):
                level = logging.WARNING if event.is_warning else logging.INFO
                log.log(level, event.reason, extra=fields | {"detail": event.node_prefix + event.message})
        return node

    async def _repairer_without_pod(self, node: Node) -> str:
        """Returns a repairing DaemonSet that needs a pod on the node and that the taint would block, or else ""."""
        blocked = self._cluster.blocked_repairers(node)
        # A DaemonSet's resourceVersion changes when it loses a pod, and `blocked` includes the versions. So while
        # `blocked` is unchanged, the pods are still there.
        is_recent = time.monotonic() - self._repairers_checked_at < _REPAIRER_CHECK_INTERVAL
        if blocked == self._placed_repairers and is_recent:
            return ""
        for namespace in sorted({each.namespace for each in blocked}):
            owners = {pod.owner for pod in await self._api.pods_on(node, namespace)}
            if without_pod := [each for each in blocked if each.namespace == namespace and each.uid not in owners]:
                self._placed_repairers = None
                return str(without_pod[0])
        self._placed_repairers, self._repairers_checked_at = blocked, time.monotonic()
        return ""

    async def _send_events(self, node: Node, events: tuple[PendingEvent, ...]) -> None:
        """Creates the Events. Only pods on this node get one, whichever pods the exporter has named."""
        pods = await self._api.pods_on(node) if any(event.pods for event in events) else []
        for event in events:
            if event.on_node:
                await self._api.add_event(event, node)
            for pod in pods:
                if any(_is_same_pod(name, pod, event.time) for name in event.pods):
                    await self._api.add_event(event, pod)


def _is_same_pod(name: PodName, pod: Pod, fault_at: float) -> bool:
    """Says whether the exporter meant this pod. A StatefulSet reuses names, so the pod must be older than the fault."""
    if name.uid:
        return name.uid == pod.uid
    return (name.namespace, name.name) == (pod.namespace, pod.name) and pod.created <= fault_at + _CLOCK_TOLERANCE


async def claim_taint(api: Api, node: Node, tainted: Collection[str], limit: int) -> bool:
    """Reserves one of the `limit` taints for this node, and says whether that succeeded.

    `tainted` has the names of the nodes that this replica knows to be tainted.

    The replicas have no leader, so they keep to the limit through one ConfigMap, the ledger. A replica first writes a
    claim there: the node's name and resourceVersion. That write fails if another replica wrote first. The replica then
    writes the taint, which fails unless the node still has the claimed version. So a claim can safely be deleted once
    its node has a later version and no taint: not even a stalled replica can still use that claim.
    """
    claims, ledger_version = await api.claims()
    expired = [
        name
        for name, claimed_version in claims.items()
        if name != node.name and name not in tainted and _has_expired(claimed_version, await api.node(name))
    ]
    if len({*claims, *tainted} - {*expired, node.name}) >= limit:
        return False
    if claims.get(node.name, -1) < node.version:
        unlisted = dict.fromkeys({*tainted} - {*claims}, 0)
        await api.change_claims({**dict.fromkeys(expired), **unlisted, node.name: node.version}, ledger_version)
    return True


def _has_expired(claimed_version: int, node: Node | None) -> bool:
    return not node or (node.version != claimed_version and not (node.record and node.record.taint))
