"""A copy of one kind of object, which a watch keeps current.

From the client library's objects to ours.

Every request to the API server but the watches. A write to a node holds only if nobody has changed it since.

Writes nothing, and remembers what it would have written. So each step is logged once, and the limit is felt.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import ssl
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from datetime import datetime, timezone
from typing import Any, Generic, NamedTuple, TypeVar

import anyio
import httpx2
import lightkube
import msgspec
from lightkube.models.core_v1 import EventSource, ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources import apps_v1, core_v1
from lightkube.types import PatchType

from gpu_health.common.text import iso_time, printable
from gpu_health.kubernetes.objects import CONDITION, DaemonSet, Node, Pod, Requirement, Taint, Toleration
from gpu_health.kubernetes.record import ANNOTATION, Notice, Record, Summary


def _record(text: str | None) -> Record | None:
    """A damaged one is written anew, and its taint is adopted."""
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=Record) if text else None
    return None


def convert_node(whole: core_v1.Node) -> Node:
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


def convert_daemon_set(whole: apps_v1.DaemonSet) -> DaemonSet:
    about: Any = whole.metadata
    spec: Any = whole.spec and whole.spec.template.spec
    tolerations = tuple(
        Toleration(each.key or "", each.operator or "Equal", each.value or "", each.effect or "")
        for each in spec.tolerations or ()
    )
    terms = () if about.deletionTimestamp else tuple(_terms(spec))
    return DaemonSet(about.namespace, about.name, about.uid, int(about.resourceVersion), terms, tolerations)


def convert_pod(whole: core_v1.Pod) -> Pod:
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


T = TypeVar("T")
COMPONENT = "gpu-health-controller"
API_ERRORS = (httpx2.HTTPError, lightkube.ConfigError, msgspec.DecodeError, ssl.SSLError)
NOT_FOUND, CONFLICT = 404, 409
WRITES = ("condition", "taint", "event", "ledger")


def code_of(error: Exception) -> int | None:
    if isinstance(error, lightkube.ApiError):
        return error.status.code
    return error.response.status_code if isinstance(error, httpx2.HTTPStatusError) else None


def explain(error: Exception) -> str:
    return printable(str(error).partition("\n")[0] or type(error).__name__, 400)


def _metadata(node: Node, record: Record | None) -> dict[str, object]:
    text = record and msgspec.json.encode(record).decode()
    return {"resourceVersion": str(node.version), "annotations": {ANNOTATION: text}}


class Api:
    def __init__(self, client: lightkube.AsyncClient, namespace: str, ledger: str) -> None:
        self.client, self._namespace, self._ledger = client, namespace, ledger
        self.writes: Counter[str] = Counter(dict.fromkeys(WRITES, 0))

    def convert(self, whole: core_v1.Node) -> Node:
        return convert_node(whole)

    async def _write(self, kind: str, request: Awaitable[T]) -> T:
        self.writes[kind] += 1
        return await request

    async def node(self, name: str) -> Node | None:
        try:
            return self.convert(await self.client.get(core_v1.Node, name))
        except lightkube.ApiError as error:
            if code_of(error) != NOT_FOUND:
                raise
        return None

    async def pods_on(self, node: Node, namespace: str = "*") -> list[Pod]:
        found = self.client.list(core_v1.Pod, namespace=namespace, fields={"spec.nodeName": node.name})
        return [convert_pod(whole) async for whole in found]

    async def set_spec(self, node: Node, record: Record | None, taints: tuple[Taint, ...], is_cordoned: bool) -> Node:
        listed = [{"key": key, "value": value, "effect": effect, "timeAdded": at} for key, value, effect, at in taints]
        patch = {"metadata": _metadata(node, record), "spec": {"taints": listed, "unschedulable": is_cordoned}}
        request = self.client.patch(core_v1.Node, node.name, patch, patch_type=PatchType.MERGE)
        return self.convert(await self._write("taint", request))

    async def set_condition(self, node: Node, record: Record | None, condition: Summary | None, now: float) -> Node:
        """Through the status, which may change annotations too. So only tainting needs the right to patch nodes."""
        patch: dict[str, object] = {"metadata": _metadata(node, record)}
        if condition != node.condition:
            fields = {"$patch": "delete"}
            if condition:
                fields = msgspec.structs.asdict(condition) | {"lastHeartbeatTime": iso_time(now)}
                if not node.condition or node.condition.status != condition.status:
                    fields["lastTransitionTime"] = iso_time(now)
            patch["status"] = {"conditions": [{"type": CONDITION, **fields}]}
        whole: Any = await self._write("condition", self.client.patch(core_v1.Node.Status, node.name, patch))
        return self.convert(whole)

    async def add_event(self, notice: Notice, about: Node | Pod) -> None:
        """Does nothing if it is there already."""
        namespace = about.namespace if isinstance(about, Pod) else None
        digest = hashlib.sha256(f"{notice.id} {about.uid}".encode()).hexdigest()[:16]
        time = datetime.fromtimestamp(int(notice.time), timezone.utc)
        event = core_v1.Event(
            metadata=ObjectMeta(name=f"{about.name[:200].rstrip('.-')}.{digest}", namespace=namespace or "default"),
            involvedObject=ObjectReference(
                apiVersion="v1", kind=type(about).__name__, namespace=namespace, name=about.name, uid=about.uid
            ),
            type="Warning" if notice.is_warning else "Normal",
            reason=notice.reason,
            message=printable(("" if namespace else notice.node_prefix) + notice.message, 1024),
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
            is_too_late = code_of(error) == NOT_FOUND or any(each.reason == "NamespaceTerminating" for each in causes)
            if code_of(error) != CONFLICT and not is_too_late:
                raise

    async def claims(self) -> tuple[dict[str, int], str]:
        """The ledger's, and its version."""
        ledger: Any = await self.client.get(core_v1.ConfigMap, self._ledger, namespace=self._namespace)
        claims = {name: int(text) if text.isdecimal() else 0 for name, text in (ledger.data or {}).items()}
        return claims, ledger.metadata.resourceVersion

    async def change_claims(self, changes: Mapping[str, int | None], version: str) -> None:
        data = {name: None if claim is None else str(claim) for name, claim in changes.items()}
        patch = {"metadata": {"resourceVersion": version}, "data": data}
        request = self.client.patch(
            core_v1.ConfigMap, self._ledger, patch, namespace=self._namespace, patch_type=PatchType.MERGE
        )
        await self._write("ledger", request)


class _Changes(NamedTuple):
    record: Record | None
    condition: Summary | None
    added: frozenset[Taint] = frozenset()
    removed: frozenset[Taint] = frozenset()

    def on(self, node: Node) -> Node:
        taints = (*(taint for taint in node.taints if taint not in self.removed | self.added), *self.added)
        is_cordoned = node.is_cordoned or bool(self.record and self.record.cordon == "ours")
        return node._replace(record=self.record, condition=self.condition, taints=taints, is_cordoned=is_cordoned)


class DryRun(Api):
    def __init__(self, client: lightkube.AsyncClient, namespace: str, ledger: str) -> None:
        super().__init__(client, namespace, ledger)
        self._changes: dict[str, _Changes] = {}

    def convert(self, whole: core_v1.Node) -> Node:
        node = super().convert(whole)
        return self._changes[node.uid].on(node) if node.uid in self._changes else node

    def _so_far(self, node: Node) -> _Changes:
        return self._changes.get(node.uid, _Changes(node.record, node.condition))

    def _pretend(self, node: Node, changes: _Changes) -> Node:
        self._changes[node.uid] = changes
        return changes.on(node)

    async def set_spec(self, node: Node, record: Record | None, taints: tuple[Taint, ...], is_cordoned: bool) -> Node:
        old, added, removed = self._so_far(node), {*taints} - {*node.taints}, {*node.taints} - {*taints}
        changes = _Changes(record, old.condition, (old.added | added) - removed, (old.removed | removed) - added)
        return self._pretend(node._replace(is_cordoned=is_cordoned), changes)

    async def set_condition(self, node: Node, record: Record | None, condition: Summary | None, now: float) -> Node:
        return self._pretend(node, self._so_far(node)._replace(record=record, condition=condition))

    async def add_event(self, notice: Notice, about: Node | Pod) -> None:
        pass

    async def claims(self) -> tuple[dict[str, int], str]:
        return {}, ""

    async def change_claims(self, changes: Mapping[str, int | None], version: str) -> None:
        pass


Kept = TypeVar("Kept", Node, Pod, DaemonSet)
_PAGE = 100  # a page is in memory whole
_WATCH_FOR = 60  # then it is opened anew, since a connection can die without a word
_LONGEST_RETRY = 8.0
_TOO_OLD = 410

log = logging.getLogger(__name__)


class Mirror(Generic[Kept]):
    def __init__(
        self,
        client: lightkube.AsyncClient,
        kind: Any,
        convert: Callable[[Any], Kept],
        changed: asyncio.Event,
        **scope: Any,
    ) -> None:
        self._client, self._kind, self._changed, self._scope = client, kind, changed, scope
        self._convert: Callable[[Any], Kept] = convert
        self.by_uid: dict[str, Kept] = {}
        self.filled = asyncio.Event()
        self.is_current = False

    def update(self, item: Kept) -> None:
        """The answer to our own request may arrive before or after the watch tells of it, or of its deletion."""
        if (known := self.by_uid.get(item.uid)) and known.version <= item.version:
            self.by_uid[item.uid] = item

    async def run(self) -> None:
        retry, complaint = 0.5, ""
        while True:
            try:
                version = await self._list()
                while True:
                    version = await self._watch(version)
                    retry, complaint = 0.5, ""
            except API_ERRORS as error:
                if code_of(error) != _TOO_OLD:
                    self.is_current = False
                    if complaint != (complaint := explain(error)):
                        log.warning("can't watch", extra={"kind": self._kind.__name__, "error": complaint})
                await asyncio.sleep(retry)
                retry = min(2 * retry, _LONGEST_RETRY)

    async def _list(self) -> str:
        listing = self._client.list(self._kind, chunk_size=_PAGE, **self._scope)
        self.by_uid = {whole.metadata.uid: self._convert(whole) async for whole in listing}
        self.is_current = True
        self.filled.set()
        self._changed.set()
        return listing.resourceVersion

    async def _watch(self, version: str) -> str:
        with anyio.move_on_after(_WATCH_FOR):
            async for change, whole in self._client.watch(self._kind, resource_version=version, **self._scope):
                version, item = whole.metadata.resourceVersion, self._convert(whole)
                if change == "DELETED":
                    self.by_uid.pop(item.uid, None)
                else:
                    self.by_uid.setdefault(item.uid, item)
                    self.update(item)
                self._changed.set()
        return version
