"""A small HTTP server on which stalled clients can't block a scrape.

The number of connections is limited, and the oldest connection is closed to make room for a new one. Each connection
has a deadline. The server uses plain sockets, because asyncio's TLS transport takes hundreds of KiB even for a client
that never completes the handshake.
"""

from __future__ import annotations

import asyncio
import errno
import functools
import logging
import re
import resource
import socket
import ssl
from collections.abc import Callable
from typing import Protocol, TypeVar

from gpu_health.common.errors import UserError
from gpu_health.config.values import Address
from gpu_health.web.messages import LARGEST_REQUEST, Access, Request, Response, parse_request, response_head

MAX_CONNECTIONS = 128
REQUEST_DEADLINE = 10.0  # the seconds for the TLS handshake and the request, and again for the response
IDLE_DEADLINE = 300.0  # the seconds for which a connection may be idle between requests
# The most connections that are accepted before other tasks run. The number is small, so that during a flood of
# connections a real client is served before its connection becomes the oldest and is closed.
_ACCEPTS_AT_ONCE = 8
_BACKLOG = 1024
_LARGEST_COPIED_BODY = 32768
_END_OF_HEAD = re.compile(rb"\n\r?\n")

T = TypeVar("T")
log = logging.getLogger(__name__)


class Routes(Protocol):
    async def answer(self, request: Request) -> Response: ...


def listen(address: Address) -> list[socket.socket]:
    """Opens the listening sockets for an address. Raises UserError if the address can't be used."""
    try:
        if not address.host:
            dual_stack = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if dual_stack else socket.AF_INET
            return [
                socket.create_server(("", address.port), family=family, backlog=_BACKLOG, dualstack_ipv6=dual_stack)
            ]
        found = {each[0]: each[4] for each in reversed(socket.getaddrinfo(*address, type=socket.SOCK_STREAM))}
        listeners = []
        for family, place in found.items():
            try:
                dual_stack = address.host == "::"
                listeners.append(
                    socket.create_server(place, family=family, backlog=_BACKLOG, dualstack_ipv6=dual_stack)
                )
            except OSError as error:  # localhost resolves to ::1 even where IPv6 is off.
                if len(found) == 1 or error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
        if not listeners:
            raise OSError(errno.EADDRNOTAVAIL, "it is not an address of this machine")
        return listeners
    except (OSError, ValueError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise UserError(f"can't listen on {address}: {reason}") from None


class Server:
    def __init__(self, listeners: list[socket.socket], routes: Routes, access: Access) -> None:
        self._listeners, self._routes, self._access = listeners, routes, access
        self._loop = asyncio.get_running_loop()
        self._connections: dict[_Connection, None] = {}  # oldest first
        # Leave some file descriptors for child processes and the state file.
        self._max_connections = max(4, min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 64))
        for listener in listeners:
            listener.setblocking(False)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted connections inherit this option.
            self._watch(listener)

    def urls(self) -> list[str]:
        places = (listener.getsockname() for listener in self._listeners)
        return [f"{'https' if self._access.tls() else 'http'}://{Address(*place[:2])}/" for place in places]

    def close(self) -> None:
        for listener in self._listeners:
            self._loop.remove_reader(listener)
            listener.close()
        for connection in self._connections:
            connection.task.cancel()

    def _watch(self, listener: socket.socket) -> None:
        if listener.fileno() >= 0:
            self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                client, address = listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:
                # The process is out of descriptors or memory. Stop accepting briefly, to avoid a busy loop.
                self._drop_oldest()
                self._loop.remove_reader(listener)
                self._loop.call_later(0.05, self._watch, listener)
                return
            if len(self._connections) >= self._max_connections:
                self._drop_oldest()
            self._connections[_Connection(client, address[0], self._routes, self._access, self._connections)] = None

    def _drop_oldest(self) -> None:
        if oldest := next(iter(self._connections), None):
            del self._connections[oldest]
            oldest.task.cancel()


class _Connection:
    def __init__(
        self,
        client: socket.socket,
        address: str,
        routes: Routes,
        access: Access,
        connections: dict[_Connection, None],
    ) -> None:
        self._socket, self._address, self._routes, self._access, self._connections = (
            client,
            address,
            routes,
            access,
            connections,
        )
        self._loop = asyncio.get_running_loop()
        self._unread = b""
        self._is_idle = False
        client.setblocking(False)
        self.task = self._loop.create_task(self._serve())
        self.task.add_done_callback(self._close)
        self._deadline = self._loop.call_later(REQUEST_DEADLINE, self.task.cancel)

    def _close(self, task: asyncio.Task[None]) -> None:
        self._deadline.cancel()
        self._connections.pop(self, None)
        self._socket.close()
        if not task.cancelled() and (error := task.exception()):
            log.error("a request failed", exc_info=error)

    def _set_deadline(self, seconds: float) -> None:
        """Sets the connection's deadline to `seconds` from now."""
        self._deadline.cancel()
        self._deadline = self._loop.call_later(seconds, self.task.cancel)

    async def _serve(self) -> None:
        try:
            if context := self._access.tls():
                self._socket = secured = context.wrap_socket(
                    self._socket, server_side=True, do_handshake_on_connect=False
                )
                await self._io(secured.do_handshake)
            if self._access.admits(self._socket):
                await self._answer_requests()
        except OSError as error:
            log.debug("a connection ended", extra={"client": self._address, "error": error})

    async def _answer_requests(self) -> None:
        while isinstance(request := await self._read_request(), Request):
            # The connection is in use, so it becomes the last one to be dropped.
            if self._connections.pop(self, 0) is None:
                self._connections[self] = None
            self._set_deadline(REQUEST_DEADLINE)
            response = await self._access.refusal(request, self._address) or await self._routes.answer(request)
            await self._send(response, request.keep_alive, with_body=request.method != "HEAD")
            if not request.keep_alive:
                return
            self._set_deadline(IDLE_DEADLINE)
            self._is_idle = True
            await asyncio.sleep(0)  # A client that sends requests without a break must not block other tasks.
        if request:
            await self._send(request, keep_alive=False, with_body=True)

    async def _read_request(self) -> Request | Response | None:
        """Returns the next request, an error response for a bad request, or None once the client has closed."""
        while True:
            end = _END_OF_HEAD.search(self._unread)
            size = end.end() if end else len(self._unread)
            head = self._unread[:size].removeprefix(b"\r\n")  # Some clients send an extra line break after a request.
            if head and (request := parse_request(head)):
                self._unread = self._unread[size:]
                return request
            if head and self._is_idle:
                self._is_idle = False
                self._set_deadline(REQUEST_DEADLINE)
            if end or not (data := await self._io(lambda: self._socket.recv(LARGEST_REQUEST))):
                return None
            self._unread += data

    async def _send(self, response: Response, keep_alive: bool, with_body: bool) -> None:
        head, body = response_head(response, self._access.headers, keep_alive), response.body if with_body else b""
        # A large body is sent separately from the head. Joining them would make a copy for each stalled client.
        for part in [head + body] if len(body) < _LARGEST_COPIED_BODY else [head, body]:
            rest = memoryview(part)
            while rest:
                rest = rest[await self._io(functools.partial(self._socket.send, rest), writing=True) :]

    async def _io(self, operation: Callable[[], T], writing: bool = False) -> T:
        while True:
            try:
                return operation()
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError) as blocked:
                write = isinstance(blocked, ssl.SSLWantWriteError) or (writing and isinstance(blocked, BlockingIOError))
            loop, descriptor, ready = self._loop, self._socket.fileno(), asyncio.Event()
            (loop.add_writer if write else loop.add_reader)(descriptor, ready.set)
            try:
                await ready.wait()
            finally:
                (loop.remove_writer if write else loop.remove_reader)(descriptor)
