"""Who may connect and ask. Without a web config file, everyone."""

from __future__ import annotations

import socket
import ssl

from gpu_health.web.messages import Request, Response


class Access:
    headers: tuple[tuple[str, str], ...] = ()  # for every response

    def tls(self) -> ssl.SSLContext | None:
        return None

    def admits(self, connection: socket.socket) -> bool:
        """Asked once the handshake is done."""
        return True

    async def refusal(self, request: Request, client: str) -> Response | None:
        return None
