"""Runs a program that serves HTTP until it is told to stop. The daemon and the Kubernetes controller both use this."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from gpu_health import __version__
from gpu_health.config.settings import Settings
from gpu_health.web.messages import Access
from gpu_health.web.server import Routes, Server, listen

log = logging.getLogger("gpu_health")


def handle_signals_during_start() -> None:
    """Makes SIGTERM exit with status 0 and SIGHUP do nothing, until `WebService.run` installs its own handlers."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGHUP, lambda *_: None)


class WebService:
    """Runs an HTTP server beside a program's main work.

    Call `listen`, then `run`. The function that is passed to `run` calls `start_serving`, then `work_until_stopped`.
    """

    _server: Server

    def __init__(self, settings: Settings) -> None:
        """Reads the web config file, and raises BadSetting if the file is not valid."""
        self._addresses = settings.web_listen_address
        self._listeners: list[socket.socket] = []
        self._stop_requested = asyncio.Event()
        self._access = Access()
        if settings.web_config_file:
            # This import loads YAML and bcrypt, which most sites don't need.
            from gpu_health.web.guarded import GuardedAccess

            self._access = GuardedAccess(settings.web_config_file)

    def listen(self) -> None:
        """Opens the listening sockets, and raises UserError if an address can't be used."""
        self._listeners = [listener for address in self._addresses for listener in listen(address)]

    def run(self, main: Callable[[], Awaitable[None]]) -> int:
        """Runs `main` on a new event loop. Returns the exit status, which is 1 if `main` raised an error."""

        async def main_with_signals() -> None:
            loop = asyncio.get_running_loop()
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, self._stop_requested.set)
            loop.add_signal_handler(signal.SIGHUP, log.info, "SIGHUP is ignored; settings are read at start")
            await main()

        try:
            asyncio.run(main_with_signals())
        except Exception:
            log.exception("stopping because of an internal error")
            return 1
        return 0

    def start_serving(self, routes: Routes, **log_fields: str) -> str:
        """Starts to answer requests, and logs each URL with `log_fields`. Returns the first URL."""
        self._server = Server(self._listeners, routes, self._access)
        urls = self._server.urls()
        for url in urls:
            log.info("listening", extra={"url": url, "version": __version__, **log_fields})
        return urls[0]

    async def work_until_stopped(self, *work: Coroutine[Any, Any, object]) -> None:
        """Runs the coroutines until SIGTERM or SIGINT arrives, or one of them ends. Then it closes the server."""
        tasks = [asyncio.create_task(each) for each in (self._stop_requested.wait(), *work)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            log.info("stopping")
            self._server.close()
            for task in tasks:
                task.cancel()
