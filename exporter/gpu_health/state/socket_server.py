"""Serves the daemon's socket in the state folder. If the folder is removed, the daemon creates and locks it again."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import socket
from collections.abc import Awaitable, Callable

from pydantic import TypeAdapter

from gpu_health.common.tasks import Tasks
from gpu_health.config.settings import Settings
from gpu_health.sources.file_watch import FileWatch
from gpu_health.state import daemon_policy
from gpu_health.state.folder import StateFolder
from gpu_health.state.socket_client import ACCEPTED, Answer, Request

_REQUEST_DEADLINE = 5.0
_CLAIM_INTERVAL = 0.5
_REQUEST: TypeAdapter[Request] = TypeAdapter(Request)

log = logging.getLogger(__name__)


def _listen(folder: StateFolder) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        with folder.socket_path() as path:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            listener.bind(path)
            folder.share(path)
    except OSError:
        listener.close()
        raise
    return listener


def _can_be_reached(folder: StateFolder) -> bool:
    with contextlib.suppress(OSError), folder.socket_path() as path:
        return folder.is_intact() and os.path.exists(path)
    return False


class ControlServer:
    """Reads each command's request from the socket, and replies with the result of `answer`."""

    def __init__(
        self, folder: StateFolder, settings: Settings, tasks: Tasks, answer: Callable[[Request], Awaitable[Answer]]
    ) -> None:
        self._folder, self._settings, self._tasks, self._answer = folder, settings, tasks, answer

    async def run(self) -> None:
        folder, warned = self._folder, False
        while True:
            try:
                if folder.claim():
                    await self._serve(_listen(folder))
                    log.warning("the state folder was removed or emptied; recreating it", extra={"path": folder.path})
                    folder.release()
            except OSError as error:
                if not warned:
                    log.warning("commands can't reach this daemon", extra={"path": folder.path, "error": error})
                warned = True
            await asyncio.sleep(_CLAIM_INTERVAL)  # The wait also lets a program that is removing the folder finish.

    async def _serve(self, listener: socket.socket) -> None:
        """Serves requests until the socket or the lock file is removed."""
        folder = self._folder
        assert folder.lock is not None
        server = await asyncio.start_unix_server(self._accept, sock=listener)
        watch = FileWatch(folder.lock)
        try:
            with daemon_policy.published(folder, self._settings):
                while _can_be_reached(folder):
                    await watch.maybe_changed()
        finally:
            watch.close()
            server.close()
            with contextlib.suppress(OSError), folder.socket_path() as path:
                if folder.is_intact():  # Otherwise the socket at that path may belong to another daemon.
                    os.unlink(path)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._tasks.spawn(self._handle_connection(reader, writer))

    async def _check_and_answer(self, request: Request) -> Answer:
        spare = request.get("spare") if request["do"] == "heed_pauses" else None
        if spare and spare not in map(str, self._folder.spares()):
            return {
                "error": f"the state folder takes no new file, and the daemon can't see the pause in {spare}; "
                "if the daemon runs in a container, run pause in that container"
            }
        return await self._answer(request)

    async def _handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                request = _REQUEST.validate_json(await asyncio.wait_for(reader.readline(), _REQUEST_DEADLINE))
            except (OSError, ValueError, asyncio.TimeoutError):
                return
            answering = asyncio.ensure_future(self._check_and_answer(request))
            # The caller may have promised that no job is using the GPUs. That promise holds only while the caller runs,
            # so the probe is cancelled if the caller disconnects.
            if request["do"] == "probe":
                writer.write(ACCEPTED)
                disconnected = self._tasks.spawn(_until_closed(reader))
                disconnected.add_done_callback(lambda _: answering.cancel())
            writer.write(json.dumps(await answering).encode() + b"\n")


async def _until_closed(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(OSError):
        await reader.read(1)
