"""Serves the runbooks as web pages.

tools/docs/render_runbooks.py renders their HTML in advance, so the daemon loads no Markdown library and keeps no page
in memory.
"""

from __future__ import annotations

import asyncio
import json
from pathlib import Path

from gpu_health.common.threads import in_background
from gpu_health.outputs.markup import Markup, joined, tag
from gpu_health.outputs.page import STYLE
from gpu_health.web.messages import Response

FOLDER = "/docs/runbooks"
RENDERED = Path(__file__).with_name("runbook_pages.jsonl")  # Each line is [file name, title, HTML].
_HTML = "text/html; charset=utf-8"


def _page(title: str, body: Markup) -> bytes:
    # Every link is relative, so that it works behind a proxy's prefix.
    links = [tag("a", "This node's status", href="../../"), tag("a", "All runbooks", href="README.md#all-runbooks")]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; """
        """style-src 'unsafe-inline'">"""
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"{tag('title', title)}<style>{STYLE}</style></head>"
        f"<body>{tag('main.runbook', tag('nav', joined(' · ', links)), body)}</body></html>"
    ).encode()


class RunbookPages:
    def __init__(self) -> None:
        self._reading: asyncio.Future[bytes] | None = None

    async def answer(self, path: str) -> Response:
        """Answers a request for FOLDER, or for a path inside FOLDER."""
        if path == FOLDER:
            return Response(302, b"See runbooks/.\n", headers=(("Location", "runbooks/"),))
        name = path.removeprefix(f"{FOLDER}/") or "README.md"
        try:
            lines = (await self._read()).splitlines()
        except OSError:
            return Response(503, b"The runbooks can't be read just now.\n")
        start = f"[{json.dumps(name)},".encode()
        if not (line := next((line for line in lines if line.startswith(start)), None)):
            return Response(404, b"There is no such runbook. /docs/runbooks/ lists them.\n")
        _, title, body = json.loads(line)
        return Response(200, _page(title, Markup(body)), _HTML)

    async def _read(self) -> bytes:
        """Reads the file of pages on one thread, and shares the result among all waiting requests.

        A stalled disk then neither delays a scrape nor uses up threads.
        """
        if not self._reading:
            self._reading = in_background(RENDERED.read_bytes)
            self._reading.add_done_callback(self._forget)
        return await asyncio.shield(self._reading)

    def _forget(self, _: object) -> None:
        self._reading = None
