"""Every request to the API server but the watches. A write to a node holds only if nobody has changed it since."""

from __future__ import annotations

import hashlib
import ssl
from collections import Counter
from collections.abc import Awaitable, Mapping
from datetime import datetime, timezone
from typing import Any, TypeVar

import httpx2
import lightkube
import msgspec
from lightkube.models.core_v1 import EventSource, ObjectReference
from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources import core_v1
from lightkube.types import PatchType

from gpu_health.controller import conversion
from gpu_health.controller.objects import CONDITION, Node, Pod, Taint
from gpu_health.controller.record import ANNOTATION, Notice, Record, Summary
from gpu_health.text import iso_time, printable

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
        return conversion.node(whole)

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
        return [conversion.pod(whole) async for whole in found]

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
