"""HTTP requests and responses, and their form on the wire."""

from __future__ import annotations

import functools
import http
import re
import socket
import ssl
from collections.abc import Mapping
from typing import NamedTuple

import h11

LARGEST_REQUEST = 16384
_PROXY_FORM = re.compile(rb"^https?://[^/]*")
_ALWAYS = (("Cache-Control", "no-store"), ("X-Content-Type-Options", "nosniff"))

Headers = tuple[tuple[str, str], ...]


class Request(NamedTuple):
    method: str
    path: str
    headers: Mapping[bytes, bytes]  # names in lower case
    keep_alive: bool
    query: str = ""


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: Headers = ()


@functools.lru_cache(maxsize=16)  # a scraper sends the same bytes every time, and parsing is most of a scrape's cost
def parse_request(head: bytes) -> Request | Response | None:
    """The request, or the answer to a bad one; None while it is incomplete."""
    if len(head) > LARGEST_REQUEST:
        return Response(431, b"The request is too large.\n")
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=LARGEST_REQUEST)
    parser.receive_data(head)
    try:
        request = parser.next_event()
        if not isinstance(request, h11.Request):
            return None
        parser.next_event()  # its end. A body is never read, so with one the connection can't be kept.
    except h11.RemoteProtocolError as error:
        return Response(error.error_status_hint, b"Bad request.\n")
    path, _, query = _PROXY_FORM.sub(b"", request.target).decode(errors="replace").partition("?")
    return Request(request.method.decode(), path, dict(request.headers), parser.their_state is h11.DONE, query)


def response_head(response: Response, site_headers: Headers, keep_alive: bool) -> bytes:
    start = _start_of_head(response.status, response.content_type, site_headers + response.headers, keep_alive)
    return b"%sContent-Length: %d\r\n\r\n" % (start, len(response.body))


@functools.lru_cache(maxsize=32)
def _start_of_head(status: int, content_type: str, headers: Headers, keep_alive: bool) -> bytes:
    fields = dict((("Content-Type", content_type), *_ALWAYS, *headers)) | (
        {} if keep_alive else {"Connection": "close"}
    )
    lines = [f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}", *map(": ".join, fields.items()), ""]
    return "\r\n".join(lines).encode()


class Access:
    """Decides who may connect and ask. This base class admits everyone, for a server without a web config file."""

    headers: tuple[tuple[str, str], ...] = ()  # for every response

    def tls(self) -> ssl.SSLContext | None:
        return None

    def admits(self, connection: socket.socket) -> bool:
        """Asked once the handshake is done."""
        return True

    async def refusal(self, request: Request, client: str) -> Response | None:
        return None
