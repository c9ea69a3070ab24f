"""Polls the exporters over HTTP. Each request has its own connection and deadline, so no exporter delays another."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import ssl
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import anyio
import httpx2

from gpu_health.common.text import duration, printable
from gpu_health.config.values import Address
from gpu_health.kubernetes import incidents
from gpu_health.kubernetes.decision import PollResult
from gpu_health.kubernetes.objects import Pod
from gpu_health.kubernetes.reading import Entry, ExporterTooOld, Reading, parse_history, parse_status
from gpu_health.kubernetes.record import NodeCondition

LARGEST_DOCUMENT = 4 * 2**20
_LOOP_TURNS_BETWEEN_REQUESTS = 4
_HISTORY_LAG = 5.0  # the exporter writes its history up to so many seconds after its status changes
_LONGEST_ALLOWED_SILENCE = 3600.0

_NO_EXPORTER = NodeCondition("Unknown", "NoExporter", "The node has no exporter pod.")
_TOO_OLD = NodeCondition(
    "Unknown",
    "ExporterTooOld",
    "The exporter is too old to say whether the node is fit. Upgrade the exporter to this controller's version.",
)

T = TypeVar("T")
log = logging.getLogger(__name__)


class Credentials(NamedTuple):
    tls: ssl.SSLContext
    authorization: str  # the value of the Authorization header, or empty


class NoAnswer(Exception):
    """The exporter gave no usable answer. The text says why, and is shown in the node's condition."""


class ExporterClient:
    """Fetches the status and the history of any exporter pod. Its methods raise NoAnswer."""

    def __init__(self, scheme: str, server_name: str, credentials: Callable[[], Credentials], timeout: float) -> None:
        """`server_name` is the name in the exporters' certificate, which can't list the address of every pod."""
        self._scheme, self._server_name, self._credentials, self._timeout = scheme, server_name, credentials, timeout
        self._start_queue = asyncio.Lock()

    async def status(self, pod: Pod) -> Reading:
        reading = await self._get(pod, "/status.json", parse_status)
        if reading.node not in ("", pod.node):  # the pod's address now belongs to the exporter of another node
            raise NoAnswer(f"the answer came from the exporter of another node, {printable(reading.node)}")
        return reading

    async def history(self, pod: Pod) -> tuple[Entry, ...]:
        return await self._get(pod, f"/history.json?since={incidents.LOOK_BACK:.0f}s", parse_history)

    async def _get(self, pod: Pod, target: str, parse: Callable[[bytes], T]) -> T:
        if not pod.address:
            raise NoAnswer("the exporter's pod is not running")
        # Each request waits for a few iterations of the event loop before the next one may start. So a controller that
        # is short of CPU polls less often. If all requests started at once, each would miss its deadline, and healthy
        # exporters would look silent.
        async with self._start_queue:
            for _ in range(_LOOP_TURNS_BETWEEN_REQUESTS):
                await asyncio.sleep(0)
        try:
            with anyio.fail_after(self._timeout):
                body = await self._download(f"{self._scheme}://{Address(*pod.address)}{target}")
        except TimeoutError:
            raise NoAnswer(f"there was no answer within {duration(self._timeout)}") from None
        except (httpx2.TransportError, OSError) as error:
            raise NoAnswer(printable(_cause_of(error))) from None
        try:
            return parse(body)
        except (ValueError, RecursionError) as error:
            raise NoAnswer(f"the answer is not a document of gpu-health-exporter: {printable(error, 120)}") from None

    async def _download(self, url: str) -> bytes:
        """Returns the body. Unlike a client, a bare transport uses no proxy, follows no redirect and logs nothing."""
        tls, authorization = self._credentials()
        headers = {"Connection": "close", "Accept-Encoding": "identity"}
        if authorization:
            headers["Authorization"] = authorization
        request = httpx2.Request("GET", url, headers=headers, extensions={"sni_hostname": self._server_name})
        async with (
            httpx2.AsyncHTTPTransport(verify=tls) as transport,
            contextlib.aclosing(await transport.handle_async_request(request)) as response,
        ):
            if response.status_code != 200:
                raise NoAnswer(f"the answer has the HTTP status {response.status_code}")
            # Nothing is ever decompressed, so a small answer can't grow past the limit in memory.
            if response.headers.get("Content-Encoding", "identity") != "identity":
                raise NoAnswer("the answer is compressed, although the controller asked for an uncompressed one")
            body = bytearray()
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > LARGEST_DOCUMENT:
                    raise NoAnswer(f"the answer is larger than {LARGEST_DOCUMENT >> 20} MiB")
        return bytes(body)


def _cause_of(error: Exception) -> str:
    """Returns the text of the system's error behind an error of httpx2, whose own text is often vague or empty."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.errno:
            return str(cause) if isinstance(cause, ssl.SSLError) else os.strerror(cause.errno)
        cause = cause.__cause__ or cause.__context__
    return str(error).rstrip(".") or "the exporter closed the connection"


class ExporterPoller:
    """Polls the exporter of one node, and tracks how long that exporter has been silent."""

    def __init__(self, client: ExporterClient, silence: float) -> None:
        """After `silence` seconds without an answer, the node's condition becomes Unknown."""
        self._client, self._usual_silence, self._allowed_silence = client, silence, silence
        self._silent_since: float | None = None
        self._history_stamp: tuple[str, int] | None = None
        self._history_changed_at = self._history_fetched_at = 0.0
        self._history_stored_until = 0.0  # the fetch time of the latest history that the record reflects

    @property
    def is_silent(self) -> bool:
        return self._silent_since is not None

    async def poll(self, node_name: str, pod: Pod | None) -> PollResult:
        """Fetches the exporter's status, and also its history if that may have changed."""
        if not pod:
            return self._note_silence(_NO_EXPORTER)
        try:
            reading = await self._client.status(pod)
        except ExporterTooOld:
            self._note_answer()
            return _TOO_OLD
        except NoAnswer as error:
            if not self.is_silent:
                log.info("an exporter doesn't answer", extra={"node": node_name, "error": error})
            message = f"The controller can't read the exporter: {error}."
            return self._note_silence(NodeCondition("Unknown", "ExporterUnreachable", message))
        self._note_answer()
        now = time.monotonic()
        if self._history_stamp != (pod.uid, reading.history_stamp):
            self._history_stamp, self._history_changed_at = (pod.uid, reading.history_stamp), now
        if self._history_stored_until < self._history_changed_at + _HISTORY_LAG:
            with contextlib.suppress(NoAnswer):  # the verdict doesn't need the history, and the next poll tries again
                reading = reading._replace(history=await self._client.history(pod))
                self._history_fetched_at = now
        return reading

    def note_history_stored(self) -> None:
        """Notes that the node's record now reflects the history that was fetched last."""
        self._history_stored_until = self._history_fetched_at

    def note_write_by_another_replica(self) -> None:
        """Notes that another replica wrote to the node, and lengthens the time before a silence is reported again.

        The other replica can probably read the exporter although this replica can't. Without the longer wait, the two
        replicas would overwrite each other's condition at every poll.
        """
        if self._is_silent_for_too_long():
            self._silent_since = time.monotonic()
            self._allowed_silence = min(4 * self._allowed_silence, _LONGEST_ALLOWED_SILENCE)

    def _note_answer(self) -> None:
        self._silent_since, self._allowed_silence = None, self._usual_silence

    def _note_silence(self, condition: NodeCondition) -> NodeCondition | None:
        """Returns the condition once the silence has lasted too long, and None before that."""
        if self._silent_since is None:
            self._silent_since = time.monotonic()
        return condition if self._is_silent_for_too_long() else None

    def _is_silent_for_too_long(self) -> bool:
        return self._silent_since is not None and time.monotonic() - self._silent_since >= self._allowed_silence
