"""Applies the TLS, logins and rate limit of a web config file. Reloads them when that file or a TLS file changes."""

from __future__ import annotations

import logging
import socket
import ssl
import time
from pathlib import Path

from gpu_health.common.errors import BadSetting
from gpu_health.web import config, tls
from gpu_health.web.logins import Logins
from gpu_health.web.messages import Access, Request, Response

_UNAUTHORIZED = Response(401, b"Unauthorized.\n", headers=(("WWW-Authenticate", 'Basic realm="gpu-health-exporter"'),))
_TOO_MANY = Response(429, b"Too many requests.\n")

log = logging.getLogger(__name__)


def _stamp(path: Path) -> tuple[int, ...]:
    """Returns a value that changes whenever the file changes."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class GuardedAccess(Access):
    def __init__(self, path: Path) -> None:
        """Reads the file, and raises BadSetting if it is not valid.

        If the file becomes invalid later, the error is logged and the last valid config stays in use.
        """
        self._path = path
        self._config = config.WebConfig()
        self._context: ssl.SSLContext | None = None
        self._logins: Logins | None = None
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._load()
        self._full_at = 0.0  # when the rate limit's bucket will be full again

    def _load(self) -> None:
        self._stamps = {self._path: _stamp(self._path)}
        new, old = config.read(self._path), self._config
        # A file that is read while only partly written must not open the server to everyone.
        if (old.tls_server_config and not new.tls_server_config) or (old.basic_auth_users and not new.basic_auth_users):
            raise BadSetting(f"{self._path}: TLS or logins can be turned off only by a restart")
        if new.tls_server_config:
            self._stamps |= {path: _stamp(path) for path in tls.files(new.tls_server_config, self._path.parent)}
            self._context = tls.context(new.tls_server_config, self._path)
        if new.basic_auth_users != old.basic_auth_users:
            self._logins = Logins(new.basic_auth_users)
        self._config, self.headers = new, tuple(new.http_server_config.headers.items())

    def _refresh(self) -> None:
        if any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
            watched = list(self._stamps)
            try:
                self._load()
                log.info("the web config was read again")
            except BadSetting as error:
                self._stamps = {path: _stamp(path) for path in watched} | self._stamps
                log.warning("the web config is no longer valid; the last good one stays in use", extra={"error": error})

    def tls(self) -> ssl.SSLContext | None:
        self._refresh()
        return self._context

    def admits(self, connection: socket.socket) -> bool:
        allowed = self._config.tls_server_config.client_allowed_sans if self._config.tls_server_config else ()
        if not allowed:
            return True
        certificate = connection.getpeercert() if isinstance(connection, ssl.SSLSocket) else None
        return any(name[1] in allowed for name in (certificate or {}).get("subjectAltName", ()))

    async def refusal(self, request: Request, client: str) -> Response | None:
        self._refresh()
        if self._logins and not await self._logins.accepts(request.headers.get(b"authorization", b""), client):
            return _UNAUTHORIZED
        # The rate limit counts only requests that passed the login, so that strangers can't use up the requests that
        # Prometheus needs.
        limit, now = self._config.rate_limit, time.monotonic()
        full_at = max(self._full_at, now) + limit.interval
        if limit.interval and full_at - now > max(1, limit.burst) * limit.interval + 1e-9:
            return _TOO_MANY
        self._full_at = full_at
        return None
