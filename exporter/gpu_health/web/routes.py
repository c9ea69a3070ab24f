"""Answers the daemon's HTTP requests from the latest snapshot or from the disk. No request ever calls the driver."""

from __future__ import annotations

import asyncio
import functools
import json
import re
import time
from collections.abc import Awaitable, Callable

from gpu_health.common.text import printable
from gpu_health.history import query
from gpu_health.model.snapshot import Snapshot
from gpu_health.outputs import anonymous, page, status_document
from gpu_health.outputs.exposition import OPENMETRICS, TEXT
from gpu_health.web import runbook_pages
from gpu_health.web.messages import Request, Response
from gpu_health.web.metrics_page import Form, MetricsPage, gzipped

PATH = "/history.json"
MAX_WAITING = 16
_LONGEST_BREAK = 1.0

Reader = Callable[[query.Query], Awaitable[bytes]]

_JSON, _HTML = "application/json", "text/html; charset=utf-8"
_CONTENT_TYPES = {"/metrics": TEXT, "/status.json": _JSON, "/": _HTML}


class HistoryRoute:
    """Answers /history.json.

    Each query reads the disk, so queries run one at a time, with a break after each that leaves time for scrapes.
    """

    def __init__(self, read: Reader) -> None:
        self._read = read
        self._query_lock = asyncio.Lock()
        self._waiting = 0

    async def answer(self, parameters: str) -> Response:
        try:
            asked = query.from_url(parameters, time.time())
        except ValueError as error:
            return Response(400, f"{error}\n".encode())
        if self._waiting >= MAX_WAITING:
            return Response(503, b"Too many clients are asking for the history.\n", headers=(("Retry-After", "5"),))
        self._waiting += 1
        try:
            await self._query_lock.acquire()
        finally:
            self._waiting -= 1
        # The lock is held until the query ends, even if the client has disconnected.
        reading, began = asyncio.ensure_future(self._respond(asked)), time.monotonic()
        reading.add_done_callback(lambda _: self._unlock_after_break(time.monotonic() - began))
        return await asyncio.shield(reading)

    def _unlock_after_break(self, worked: float) -> None:
        asyncio.get_running_loop().call_later(min(worked, _LONGEST_BREAK), self._query_lock.release)

    async def _respond(self, asked: query.Query) -> Response:
        try:
            return Response(200, await self._read(asked), "application/json")
        except OSError as error:
            return Response(503, f"The history can't be read: {printable(error.strerror or error)}\n".encode())


@functools.lru_cache(maxsize=32)
def _quality(header: bytes, name: bytes) -> float:
    """Returns the quality (q) that an Accept or Accept-Encoding header gives to `name`, or 0 if it is not listed."""
    offers = (offer for offer in header.lower().split(b",") if offer.split(b";")[0].strip() == name)
    qualities = (re.search(rb";\s*q=([01](\.\d*)?)", offer) for offer in offers)
    return max((float(found[1]) if found else 1 for found in qualities), default=0)


class Routes:
    def __init__(self, demo: bool, dcgm: bool, hides_owners: bool = False) -> None:
        self._demo, self._hides_owners = demo, hides_owners
        self._metrics = MetricsPage(demo, dcgm)
        self._runbooks = runbook_pages.RunbookPages()
        self.history: HistoryRoute | None = None
        # This is called with the time of the next scrape, so that the readings are taken in time.
        self.expect_scrape: Callable[[float], None] = lambda at: None
        self._bodies: dict[Form, bytes] = {}

    def publish(self, snapshot: Snapshot) -> None:
        if self._hides_owners:
            snapshot = anonymous.without_owners(snapshot)
        self._snapshot, self._bodies = snapshot, {}
        self._metrics.publish(snapshot)

    async def answer(self, request: Request) -> Response:
        if request.method not in ("GET", "HEAD"):
            return Response(405, b"This server is read-only.\n", headers=(("Allow", "GET, HEAD"),))
        if request.path == "/-/healthy":
            return Response(200, b"Healthy.\n")
        if request.path == "/-/ready":
            return (
                Response(200, b"Ready.\n")
                if self._snapshot.ready
                else Response(503, b"The first poll has not ended yet.\n")
            )
        if f"{request.path}/".startswith(f"{runbook_pages.FOLDER}/"):
            return await self._runbooks.answer(request.path)
        if request.path == PATH and self.history:
            return await self.history.answer(request.query)
        if not (content_type := _CONTENT_TYPES.get(request.path)):
            return Response(404, b"Not found. Try /, /metrics or /status.json.\n")
        compressed = _quality(request.headers.get(b"accept-encoding", b""), b"gzip") > 0
        if content_type == TEXT:
            accept = request.headers.get(b"accept", b"")
            wanted = _quality(accept, b"application/openmetrics-text")
            content_type = OPENMETRICS if wanted and wanted >= _quality(accept, b"text/plain") else TEXT
            body = self._metrics.scrape((content_type, compressed))
            self.expect_scrape(self._metrics.next_scrape)
        else:
            if content_type == _HTML:  # The status page reloads itself, so it needs fresh readings too.
                self.expect_scrape(0)
            body = self._status((content_type, compressed))
        return Response(200, body, content_type, (("Content-Encoding", "gzip"),) if compressed else ())

    def _status(self, form: Form) -> bytes:
        if form not in self._bodies:
            content_type, compressed = form
            document = status_document.document(self._snapshot, self._demo)
            text = json.dumps(document) + "\n" if content_type == _JSON else page.render(document)
            body = text.encode(errors="replace")
            self._bodies[form] = gzipped(body) if compressed else body
        return self._bodies[form]
