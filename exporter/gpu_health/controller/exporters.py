"""Asks an exporter. Each request has its own connection and deadline, so a silent one holds up no other."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import anyio
import h11
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from gpu_health.config.values import Address
from gpu_health.controller import incidents, reading
from gpu_health.controller.objects import Pod
from gpu_health.text import duration, printable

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
