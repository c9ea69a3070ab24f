"""Defines HTTP requests and responses, and parses and formats their bytes."""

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
_FIXED_HEADERS = (("Cache-Control", "no-store"), ("X-Content-Type-Options", "nosniff"))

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


# A scraper sends the same bytes every time, and parsing is most of the cost of a scrape.
@functools.lru_cache(maxsize=16)
def parse_request(head: bytes) -> Request | Response | None:
    """Returns the request, an error response if the request is bad, or None if the request is incomplete."""
    if len(head) > LARGEST_REQUEST:
        return Response(431, b"The request is too large.\n")
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=LARGEST_REQUEST)
    parser.receive_data(head)
    try:
        request = parser.next_event()
        if not isinstance(request, h11.Request):
            return None
        # Read the end of the request. A body is never read, so a request with a body closes the connection.
        parser.next_event()
    except h11.RemoteProtocolError as error:
        return Response(error.error_status_hint, b"Bad request.\n")
    path, _, query = _PROXY_FORM.sub(b"", request.target).decode(errors="replace").partition("?")
    return Request(request.method.decode(), path, dict(request.headers), parser.their_state is h11.DONE, query)


def response_head(response: Response, site_headers: Headers, keep_alive: bool) -> bytes:
    start = _start_of_head(response.status, response.content_type, site_headers + response.headers, keep_alive)
    return b"%sContent-Length: %d\r\n\r\n" % (start, len(response.body))


@functools.lru_cache(maxsize=32)
def _start_of_head(status: int, content_type: str, headers: Headers, keep_alive: bool) -> bytes:
    fields = dict((("Content-Type", content_type), *_FIXED_HEADERS, *headers)) | (
        {} if keep_alive else {"Connection": "close"}
    )
    lines = [f"HTTP/1.1 {status} {http.HTTPStatus(status).phrase}", *map(": ".join, fields.items()), ""]
    return "\r\n".join(lines).encode()


class Access:
    """Decides who may connect and send requests.

    This base class allows everyone, and is used without a web config file.
    """

    headers: tuple[tuple[str, str], ...] = ()  # headers that are added to every response

    def tls(self) -> ssl.SSLContext | None:
        return None

    def admits(self, connection: socket.socket) -> bool:
        """Returns whether the client may use this connection. The server calls this after the TLS handshake."""
        return True

    async def refusal(self, request: Request, client: str) -> Response | None:
        """Returns the response that refuses the request, or None if the request is allowed."""
        return None
