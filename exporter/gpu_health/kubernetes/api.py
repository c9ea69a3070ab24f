"""Makes the controller's requests to the API server, and converts the client library's objects to small copies.

Each write to a node names the version that was read, so the write fails if anyone has changed the node since.
"""

from __future__ import annotations

import contextlib
import hashlib
import ssl
import sys
from collections import Counter
from collections.abc import Awaitable, Iterator, Mapping
from datetime import datetime, timezone
from typing import Any, NamedTuple, TypeVar

import httpx2
import lightkube
import msgspec
from lightkube.models.core_v1 import EventSource, ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources import apps_v1, core_v1
from lightkube.types import PatchType

from gpu_health.common.text import iso_time, printable
from gpu_health.kubernetes.objects import CONDITION, DaemonSet, Node, Pod, Requirement, Taint, Toleration
from gpu_health.kubernetes.record import ANNOTATION, NodeCondition, PendingEvent, Record

COMPONENT = "gpu-health-controller"
API_ERRORS = (httpx2.HTTPError, lightkube.ConfigError, msgspec.DecodeError, ssl.SSLError)
NOT_FOUND, CONFLICT = 404, 409
PAGE_SIZE = 100  # the objects in one page of a list, which are all in memory at once
_WRITE_KINDS = ("condition", "taint", "event", "ledger")

T = TypeVar("T")


def http_status(error: Exception) -> int | None:
    """Returns the status with which the API server refused a request, or None if there was no such answer."""
    if isinstance(error, lightkube.ApiError):
        return error.status.code
    return error.response.status_code if isinstance(error, httpx2.HTTPStatusError) else None


def explain(error: Exception) -> str:
    """Returns one short line about the error."""
    return printable(str(error).partition("\n")[0] or type(error).__name__, 400)


def _parse_record(text: str | None) -> Record | None:
    """Parses a node's record, or returns None if the record is missing or damaged.

    The controller then writes a new record. A taint that the controller had set stays on the node.
    """
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=Record) if text else None
    return None


def convert_node(resource: core_v1.Node) -> Node:
    metadata: Any = resource.metadata  # the library declares every field as optional
    taints = (resource.spec and resource.spec.taints) or ()
    condition: Any = next(
        (each for each in (resource.status and resource.status.conditions) or () if each.type == CONDITION), None
    )
    return Node(
        metadata.name,
        metadata.uid,
        int(metadata.resourceVersion),
        # A GPU node has over a hundred labels. Nearly all are the same on every node, so the strings are shared.
        {sys.intern(key): sys.intern(value) for key, value in (metadata.labels or {}).items()},
        tuple(Taint(each.key, each.value or "", each.effect, each.timeAdded) for each in taints),
        _parse_record((metadata.annotations or {}).get(ANNOTATION)),
        condition and NodeCondition(condition.status, condition.reason or "", condition.message or ""),
        bool(resource.spec and resource.spec.unschedulable),
    )


def _terms(spec: Any) -> Iterator[tuple[Requirement, ...]]:
    """Yields each term of a pod's required node affinity, joined with the pod's node selector."""
    selector = tuple(Requirement(key, "In", (value,)) for key, value in (spec.nodeSelector or {}).items())
    affinity = spec.affinity and spec.affinity.nodeAffinity
    if not (required := affinity and affinity.requiredDuringSchedulingIgnoredDuringExecution):
        yield selector
        return
    for term in required.nodeSelectorTerms:
        if requirements := [*(term.matchExpressions or ()), *(term.matchFields or ())]:  # an empty term selects nothing
            yield (
                *selector,
                *(Requirement(each.key, each.operator, tuple(each.values or ())) for each in requirements),
            )


def convert_daemon_set(resource: apps_v1.DaemonSet) -> DaemonSet:
    metadata: Any = resource.metadata
    spec: Any = resource.spec and resource.spec.template.spec
    tolerations = tuple(
        Toleration(each.key or "", each.operator or "Equal", each.value or "", each.effect or "")
        for each in spec.tolerations or ()
    )
    terms = () if metadata.deletionTimestamp else tuple(_terms(spec))
    return DaemonSet(metadata.namespace, metadata.name, metadata.uid, int(metadata.resourceVersion), terms, tolerations)


def convert_pod(resource: core_v1.Pod) -> Pod:
    metadata: Any = resource.metadata
    spec: Any = resource.spec
    ports = [port.containerPort for each in spec.containers for port in each.ports or () if port.name == "metrics"]
    # The address of a pod that has ended may already belong to another pod.
    host = resource.status.podIP if resource.status and resource.status.phase == "Running" else None
    return Pod(
        metadata.namespace,
        metadata.name,
        metadata.uid,
        int(metadata.resourceVersion),
        spec.nodeName or "",
        metadata.creationTimestamp.timestamp(),
        next((owner.uid for owner in metadata.ownerReferences or () if owner.controller), ""),
        (host, ports[0]) if host and ports else None,
        bool(metadata.deletionTimestamp),
    )


def _metadata(node: Node, record: Record | None) -> dict[str, object]:
    text = record and msgspec.json.encode(record).decode()
    return {"resourceVersion": str(node.version), "annotations": {ANNOTATION: text}}


class Api:
    """Makes every request except the watches. A method that writes to a node returns the node after the write."""

    def __init__(self, client: lightkube.AsyncClient, namespace: str, ledger: str) -> None:
        self.client, self._namespace, self._ledger = client, namespace, ledger
        self.writes: Counter[str] = Counter(dict.fromkeys(_WRITE_KINDS, 0))

    def convert_node(self, resource: core_v1.Node) -> Node:
        return convert_node(resource)

    async def _write(self, kind: str, request: Awaitable[T]) -> T:
        self.writes[kind] += 1
        return await request

    async def node(self, name: str) -> Node | None:
        try:
            return self.convert_node(await self.client.get(core_v1.Node, name))
        except lightkube.ApiError as error:
            if http_status(error) != NOT_FOUND:
                raise
        return None

    async def pods_on(self, node: Node, namespace: str = "*") -> list[Pod]:
        found = self.client.list(core_v1.Pod, namespace=namespace, fields={"spec.nodeName": node.name})
        return [convert_pod(resource) async for resource in found]

    async def set_spec(self, node: Node, record: Record | None, taints: tuple[Taint, ...], is_cordoned: bool) -> Node:
        listed = [{"key": key, "value": value, "effect": effect, "timeAdded": at} for key, value, effect, at in taints]
        patch = {"metadata": _metadata(node, record), "spec": {"taints": listed, "unschedulable": is_cordoned}}
        request = self.client.patch(core_v1.Node, node.name, patch, patch_type=PatchType.MERGE)
        return self.convert_node(await self._write("taint", request))

    async def set_condition(
        self, node: Node, record: Record | None, condition: NodeCondition | None, now: float
    ) -> Node:
        """Writes the condition and the record.

        A patch of nodes/status may change annotations too, so the record goes into the same patch. The controller
        therefore needs permission to patch the nodes themselves only for tainting.
        """
        patch: dict[str, object] = {"metadata": _metadata(node, record)}
        if condition != node.condition:
            fields = {"$patch": "delete"}
            if condition:
                fields = msgspec.structs.asdict(condition) | {"lastHeartbeatTime": iso_time(now)}
                if not node.condition or node.condition.status != condition.status:
                    fields["lastTransitionTime"] = iso_time(now)
            patch["status"] = {"conditions": [{"type": CONDITION, **fields}]}
        resource: Any = await self._write("condition", self.client.patch(core_v1.Node.Status, node.name, patch))
        return self.convert_node(resource)

    async def add_event(self, pending: PendingEvent, target: Node | Pod) -> None:
        """Creates the Event on a node or a pod, unless the Event already exists or its namespace is being deleted."""
        namespace = target.namespace if isinstance(target, Pod) else None
        digest = hashlib.sha256(f"{pending.id} {target.uid}".encode()).hexdigest()[:16]
        time = datetime.fromtimestamp(int(pending.time), timezone.utc)
        event = core_v1.Event(
            metadata=ObjectMeta(name=f"{target.name[:200].rstrip('.-')}.{digest}", namespace=namespace or "default"),
            involvedObject=ObjectReference(
                apiVersion="v1", kind=type(target).__name__, namespace=namespace, name=target.name, uid=target.uid
            ),
            type="Warning" if pending.is_warning else "Normal",
            reason=pending.reason,
            message=printable(("" if namespace else pending.node_prefix) + pending.message, 1024),
            source=EventSource(component=COMPONENT),
            reportingComponent=COMPONENT,
            firstTimestamp=time,
            lastTimestamp=time,
            count=1,
        )
        try:
            await self._write("event", self.client.create(event))
        except lightkube.ApiError as error:
            causes = (error.status.details and error.status.details.causes) or ()
            is_too_late = http_status(error) == NOT_FOUND or any(
                each.reason == "NamespaceTerminating" for each in causes
            )
            if http_status(error) != CONFLICT and not is_too_late:
                raise

    async def claims(self) -> tuple[dict[str, int], str]:
        """Returns the claims in the ledger, and the ledger's resourceVersion.

        A claim maps a node's name to the resourceVersion that the node had when a replica decided to taint it.
        """
        ledger: Any = await self.client.get(core_v1.ConfigMap, self._ledger, namespace=self._namespace)
        claims = {name: int(text) if text.isdecimal() else 0 for name, text in (ledger.data or {}).items()}
        return claims, ledger.metadata.resourceVersion

    async def change_claims(self, changes: Mapping[str, int | None], version: str) -> None:
        """Sets the given claims, and deletes those given as None. Fails if the ledger has changed since `version`."""
        data = {name: None if claim is None else str(claim) for name, claim in changes.items()}
        patch = {"metadata": {"resourceVersion": version}, "data": data}
        request = self.client.patch(
            core_v1.ConfigMap, self._ledger, patch, namespace=self._namespace, patch_type=PatchType.MERGE
        )
        await self._write("ledger", request)


class _Changes(NamedTuple):
    """What a dry run would have written to one node."""

    record: Record | None
    condition: NodeCondition | None
    added: frozenset[Taint] = frozenset()
    removed: frozenset[Taint] = frozenset()

    def applied_to(self, node: Node) -> Node:
        taints = (*(taint for taint in node.taints if taint not in self.removed | self.added), *self.added)
        is_cordoned = node.is_cordoned or bool(self.record and self.record.owns_cordon)
        return node._replace(record=self.record, condition=self.condition, taints=taints, is_cordoned=is_cordoned)


class DryRunApi(Api):
    """Writes nothing, but shows each node as if the writes had been made.

    So a dry run logs each step only once, and reaches the limit on tainted nodes as a real run would.
    """

    def __init__(self, client: lightkube.AsyncClient, namespace: str, ledger: str) -> None:
        super().__init__(client, namespace, ledger)
        self._changes: dict[str, _Changes] = {}

    def convert_node(self, resource: core_v1.Node) -> Node:
        node = super().convert_node(resource)
        return self._changes[node.uid].applied_to(node) if node.uid in self._changes else node

    def _changes_so_far(self, node: Node) -> _Changes:
        return self._changes.get(node.uid, _Changes(node.record, node.condition))

    def _pretend(self, node: Node, changes: _Changes) -> Node:
        self._changes[node.uid] = changes
        return changes.applied_to(node)

    async def set_spec(self, node: Node, record: Record | None, taints: tuple[Taint, ...], is_cordoned: bool) -> Node:
        old, added, removed = self._changes_so_far(node), {*taints} - {*node.taints}, {*node.taints} - {*taints}
        changes = _Changes(record, old.condition, (old.added | added) - removed, (old.removed | removed) - added)
        return self._pretend(node._replace(is_cordoned=is_cordoned), changes)

    async def set_condition(
        self, node: Node, record: Record | None, condition: NodeCondition | None, now: float
    ) -> Node:
        return self._pretend(node, self._changes_so_far(node)._replace(record=record, condition=condition))

    async def add_event(self, pending: PendingEvent, target: Node | Pod) -> None:
        pass

    async def claims(self) -> tuple[dict[str, int], str]:
        return {}, ""

    async def change_claims(self, changes: Mapping[str, int | None], version: str) -> None:
        pass
