"""Asks an exporter. Each request has its own connection and deadline, so a silent one holds up no other."""

from __future__ import annotations

import ssl
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import anyio
import httpx2

from gpu_health.controller import incidents, reading
from gpu_health.controller.objects import Pod
from gpu_health.text import duration, printable

T = TypeVar("T")
LARGEST_DOCUMENT = 4 * 2**20


class Credentials(NamedTuple):
    tls: ssl.SSLContext
    login: str  # the Authorization header, or empty


class NoAnswer(Exception):
    def __init__(self, cause: str, code: int | None = None) -> None:
        super().__init__(cause)
        self.code = code


class Exporters:
    def __init__(self, scheme: str, server_name: str, credentials: Callable[[], Credentials], timeout: float) -> None:
        """`server_name` is what the exporters' certificate is for, since it can't name every pod's address."""
        self._scheme, self._server_name, self._credentials, self._timeout = scheme, server_name, credentials, timeout

    async def status(self, pod: Pod) -> reading.Reading:
        found = await self._get(pod, "/status.json", reading.parse_status)
        if found.node not in ("", pod.node):  # the address has gone to another node's exporter
            raise NoAnswer(f"it speaks for the node {printable(found.node)}")
        return found

    async def history(self, pod: Pod) -> tuple[reading.Entry, ...]:
        try:
            return await self._get(pod, f"/history.json?since={incidents.LOOK_BACK:.0f}s", reading.parse_history)
        except NoAnswer as error:
            if error.code != 404:  # release 0.1.0 keeps none
                raise
        return ()

    async def _get(self, pod: Pod, target: str, parse: Callable[[bytes], T]) -> T:
        if not pod.address:
            raise NoAnswer("its pod is not running")
        (host, port), (tls, login) = pod.address, self._credentials()
        request = httpx2.Request(
            "GET",
            httpx2.URL(scheme=self._scheme, host=host, port=port, raw_path=target.encode()),
            headers={"Authorization": login} if login else {},
            extensions={"sni_hostname": self._server_name} if self._server_name else {},
        )
        body = bytearray()
        try:
            with anyio.fail_after(self._timeout):
                async with httpx2.AsyncHTTPTransport(verify=tls) as transport:  # no proxy, and no redirects
                    response = await transport.handle_async_request(request)
                    async for chunk in response.aiter_raw():
                        body += chunk
                        if len(body) > LARGEST_DOCUMENT:
                            raise NoAnswer(f"its answer is over {LARGEST_DOCUMENT >> 20} MiB")
        except TimeoutError:
            raise NoAnswer(f"no answer within {duration(self._timeout)}") from None
        except (httpx2.HTTPError, OSError) as error:
            raise NoAnswer(printable(str(error) or type(error).__name__)) from None
        if response.status_code != 200:
            raise NoAnswer(f"it answers {response.status_code}", response.status_code)
        try:
            return parse(bytes(body))
        except (ValueError, RecursionError) as error:
            raise NoAnswer(f"its answer is not this exporter's: {printable(error, 120)}") from None
