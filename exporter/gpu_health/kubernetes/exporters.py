"""Reads one node's exporter, and knows for how long it has been silent.

Asks an exporter. Each request has its own connection and deadline, so a silent one holds up no other.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from gpu_health.common.text import duration, printable
from gpu_health.config.values import Address
from gpu_health.kubernetes import incidents, reading
from gpu_health.kubernetes.decision import Look
from gpu_health.kubernetes.objects import Pod
from gpu_health.kubernetes.record import Summary

T = TypeVar("T")
LARGEST_DOCUMENT = 4 * 2**20
_TURNS_APART = 4


class Credentials(NamedTuple):
    tls: ssl.SSLContext
    login: str  # the Authorization header, or empty


class NoAnswer(Exception):
    def __init__(self, cause: str, code: int | None = None) -> None:
        super().__init__(cause)
        self.code = code


class _Socket(ByteStream):
    """With anyio's own connection, a request takes 70% more CPU."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._loop = connected, asyncio.get_running_loop()

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if data := await self._loop.sock_recv(self._socket, max_bytes):
            return data
        raise anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        await self._loop.sock_sendall(self._socket, item)

    async def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        self._socket.close()


class Exporters:
    def __init__(self, scheme: str, server_name: str, credentials: Callable[[], Credentials], timeout: float) -> None:
        """`server_name` is what the exporters' certificate is for, since it can't name every pod's address."""
        self._scheme, self._server_name, self._credentials, self._timeout = scheme, server_name, credentials, timeout
        self._starting = asyncio.Lock()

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
        # Requests start only as fast as the loop turns. Short of CPU, a round then takes longer; all at once,
        # each would miss its deadline and blame its exporter.
        async with self._starting:
            for _ in range(_TURNS_APART):
                await asyncio.sleep(0)
        try:
            with anyio.fail_after(self._timeout):
                body = await self._exchange(pod.address, target)
        except TimeoutError:
            raise NoAnswer(f"no answer within {duration(self._timeout)}") from None
        except (OSError, h11.ProtocolError, anyio.EndOfStream, anyio.BrokenResourceError) as error:
            raise NoAnswer(printable(str(error) or "it closed the connection")) from None
        try:
            return parse(body)
        except (ValueError, RecursionError) as error:
            raise NoAnswer(f"its answer is not this exporter's: {printable(error, 120)}") from None

    async def _exchange(self, address: tuple[str, int], target: str) -> bytes:
        """With h11 alone, which takes a third less CPU than httpx. asyncio's TLS would take 256 KiB a connection."""
        tls, login = self._credentials()
        headers = [("Host", str(Address(*address))), ("Connection", "close"), *[("Authorization", login)] * bool(login)]
        http, body = h11.Connection(h11.CLIENT), bytearray()
        with socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET) as plain:
            plain.setblocking(False)
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            await asyncio.get_running_loop().sock_connect(plain, address)
            stream: ByteStream = _Socket(plain)
            if self._scheme == "https":
                name = self._server_name or address[0]
                stream = await TLSStream.wrap(stream, hostname=name, ssl_context=tls, standard_compatible=False)
            await stream.send(http.send(h11.Request(method="GET", target=target, headers=headers)))
            while not isinstance(event := http.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    http.receive_data(await stream.receive())
                elif isinstance(event, h11.Response) and event.status_code != 200:
                    raise NoAnswer(f"it answers {event.status_code}", event.status_code)
                elif isinstance(event, h11.Data):
                    body += event.data
                if len(body) > LARGEST_DOCUMENT:
                    raise NoAnswer(f"its answer is over {LARGEST_DOCUMENT >> 20} MiB")
        return bytes(body)


_HISTORY_LAG = 5.0  # the exporter writes its history a little after its status changes
_LONGEST_PATIENCE = 3600.0

log = logging.getLogger(__name__)


class Lookout:
    def __init__(self, exporters: Exporters, silence: float) -> None:
        self._exporters, self._silence, self._patience = exporters, silence, silence
        self._silent_since: float | None = None
        self._news: tuple[str, int] | None = None
        self._news_at = self._history_at = self._history_used_at = 0.0

    @property
    def is_silent(self) -> bool:
        return self._silent_since is not None

    async def look(self, node: str, pod: Pod | None) -> Look:
        try:
            if not pod:
                return self._silent(Summary("Unknown", "NoExporter", "The node has no exporter pod."))
            reading = await self._exporters.status(pod)
        except NoAnswer as error:
            if not self.is_silent:
                log.info("an exporter doesn't answer", extra={"node": node, "error": error})
            return self._silent(Summary("Unknown", "ExporterUnreachable", f"The exporter can't be read: {error}."))
        self._silent_since, self._patience, now = None, self._silence, time.monotonic()
        if self._news != (pod.uid, reading.news):
            self._news, self._news_at = (pod.uid, reading.news), now
        if self._history_used_at < self._news_at + _HISTORY_LAG:
            with contextlib.suppress(NoAnswer):  # the verdict doesn't need it, and the next look tries again
                reading = reading._replace(history=await self._exporters.history(pod))
                self._history_at = now
        return reading

    def _silent(self, summary: Summary) -> Summary | None:
        if self._silent_since is None:
            self._silent_since = time.monotonic()
        return summary if time.monotonic() - self._silent_since >= self._patience else None

    def history_is_stored(self) -> None:
        self._history_used_at = self._history_at

    def another_has_heard(self) -> None:
        """Another replica reads an exporter that we can't, so the trouble is ours, and we must not fight it."""
        if self._silent_since is not None and time.monotonic() - self._silent_since >= self._patience:
            self._silent_since, self._patience = time.monotonic(), min(4 * self._patience, _LONGEST_PATIENCE)
