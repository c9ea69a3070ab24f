"""Requests and responses, as the routes see them."""

from collections.abc import Mapping
from typing import NamedTuple


class Request(NamedTuple):
    method: str
    path: str
    headers: Mapping[bytes, bytes]  # names in lower case
    client: str  # its address


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()
