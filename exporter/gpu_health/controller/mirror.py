"""A copy of one kind of object, which a watch keeps current."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import anyio
import lightkube

from gpu_health.controller.api import API_ERRORS, code_of, explain
from gpu_health.controller.objects import DaemonSet, Node, Pod

T = TypeVar("T", Node, Pod, DaemonSet)
_PAGE = 100  # a page is in memory whole
_WATCH_FOR = 60  # then it is opened anew, since a connection can die without a word
_LONGEST_RETRY = 8.0
_TOO_OLD = 410

log = logging.getLogger(__name__)


class Mirror(Generic[T]):
    def __init__(
        self,
        client: lightkube.AsyncClient,
        kind: Any,
        convert: Callable[[Any], T],
        changed: asyncio.Event,
        **scope: Any,
    ) -> None:
        self._client, self._kind, self._changed, self._scope = client, kind, changed, scope
        self._convert: Callable[[Any], T] = convert
        self.by_uid: dict[str, T] = {}
        self.filled = asyncio.Event()
        self.is_current = False

    def update(self, item: T) -> None:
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
