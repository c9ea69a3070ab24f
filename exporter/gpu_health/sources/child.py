"""Starts and ends children. Nothing here waits without a deadline: a child in the driver may never die.

Timeouts that count only the time in which this process ran.

Checks a child's messages against its protocol. One that is malformed is dropped and counted.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

import gpu_health
from gpu_health.children.channel import PARENT_VARIABLE
from gpu_health.common.text import printable

SLICES = 10
_LATE = 0.1  # seconds by which a busy event loop may overrun even the shortest slice


async def wait_while_running(futures: Collection[asyncio.Future[Any]], timeout: float, slices: int = SLICES) -> float:
    """Waits until one of them is done, or for the timeout. Returns the time that counted.

    After SIGSTOP or a cgroup freeze every deadline has passed at once, and children that were frozen with us have
    had no chance to answer. So it waits in slices, and a slice that took far too long does not count.
    """
    counted, longest = 0.0, timeout / slices
    while counted < timeout and not any(future.done() for future in futures):
        planned, began = min(longest, timeout - counted), time.monotonic()
        await asyncio.wait(futures, timeout=planned, return_when=asyncio.FIRST_COMPLETED)
        took = time.monotonic() - began
        if took <= planned + max(_LATE, timeout / SLICES):
            counted += took
    return counted


M = TypeVar("M")

_START = re.compile(rb'\{"kind":"(\w+)"(?:,"index":(\d{1,3}),)?')
_STRICT = ConfigDict(strict=True, allow_inf_nan=False)
_malformed = 0

log = logging.getLogger(__name__)


class Malformed(NamedTuple):
    """What can still be read of a message that was dropped."""

    kind: str = ""
    gpu_index: int | None = None


def malformed_messages() -> int:
    """From all the children of this process."""
    return _malformed


def count_malformed(problem: str) -> None:
    global _malformed
    _malformed += 1
    level = logging.WARNING if _malformed == 1 else logging.DEBUG  # they may come with every poll
    log.log(level, "a child's message was malformed, and is dropped", extra={"problem": printable(problem)})


class Decoder(Generic[M]):
    def __init__(self, protocol: Any) -> None:
        """`protocol` is a union of TypedDicts, told apart by their `kind`."""
        self._protocol: Any = Annotated[protocol, Field(discriminator="kind")]
        self._adapter: TypeAdapter[M] | None = None

    def prepare(self) -> TypeAdapter[M]:
        """This takes some milliseconds the first time, which are best spent while the child starts."""
        self._adapter = self._adapter or TypeAdapter(self._protocol, config=_STRICT)
        return self._adapter

    def decode(self, line: bytes) -> M | Malformed:
        try:
            return self.prepare().validate_json(line)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
            count_malformed(f"{'.'.join(map(str, first['loc'])) or 'the line'}: {first['msg']}")
        start = _START.match(line)
        return Malformed(start[1].decode(), int(start[2]) if start[2] else None) if start else Malformed()


LONGEST_MESSAGE = 4 * 2**20
_MESSAGE_START = b'{"kind":'  # any other line is something that the driver or Python printed
_PIPE_SIZE = 65536
_EXCERPT = 300  # bytes of a line that are kept
GRACE = 1.0  # between TERM and KILL, and after KILL


class Lines:
    """Cuts a stream into lines, and drops those that are too long to be real."""

    def __init__(self, longest: int, on_too_long: Callable[[bytes], None] = lambda start: None) -> None:
        self._longest, self._on_too_long = longest, on_too_long
        self._partial = b""
        self._dropping = False

    def feed(self, data: bytes) -> list[bytes]:
        *lines, self._partial = (self._partial + data).split(b"\n")
        if self._dropping and lines:
            self._dropping = False
            del lines[0]
        for line in lines:
            if len(line) > self._longest:
                self._on_too_long(line[:_EXCERPT])
        if len(self._partial) > self._longest:
            if not self._dropping:
                self._on_too_long(self._partial[:_EXCERPT])
            self._partial, self._dropping = b"", True
        return [line for line in lines if 0 < len(line) <= self._longest]


def _environment(given: Mapping[str, str]) -> dict[str, str]:
    heeded = () if sys.flags.ignore_environment else ("PYTHONHOME",)  # one that we ignored is for another Python
    kept = {name: value for name, value in given.items() if not name.startswith("PYTHON") or name in heeded}
    kept.pop("NOTIFY_SOCKET", None)
    path = [*filter(os.path.isabs, sys.path), str(Path(gpu_health.__file__).parents[1])]
    return kept | {
        "PYTHONPATH": os.pathsep.join(path),
        "MALLOC_ARENA_MAX": "1",  # else each of the worker's threads gets a heap of its own
        PARENT_VARIABLE: str(os.getpid()),
    }


class Child:
    """A fresh interpreter that sends JSON lines. Raises OSError if it can't be started.

    Whoever starts one waits for it with `wait`, which raises whatever `on_message` has raised.
    """

    def __init__(
        self,
        entry: str,
        arguments: list[str],
        environment: Mapping[str, str],
        on_message: Callable[[bytes], None],
    ) -> None:
        module, function = entry.split(":")
        # -S saves start-up time. The current folder, which -c puts on the path, may be anyone's.
        code = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import {function}; {function}()"
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-c", code, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,  # a stuck child must not hold our own stderr open
            env=_environment(environment),
            start_new_session=True,  # Ctrl-C is for us to pass on
            bufsize=0,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        self.last_words: deque[str] = deque(maxlen=30)  # lines that were not messages
        self.stuck = False  # it has outlived SIGKILL
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        self._on_message: Callable[[bytes], None] | None = on_message
        self._handler_failed: asyncio.Future[Exception] = self._loop.create_future()
        self._lines = Lines(LONGEST_MESSAGE, self._take_line)  # the start of a message is a malformed message
        self._reaping = False
        os.set_blocking(self._input.fileno(), False)
        os.set_blocking(self._output.fileno(), False)
        self._loop.add_reader(self._output.fileno(), self._read)

    def send(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # it is gone or not reading, which shows elsewhere
            self._input.write(f"{line}\n".encode())

    async def wait(self, *others: asyncio.Future[None], timeout: float, slices: int = SLICES) -> float:
        """Until it exits or one of the others is done. The rest is as for `wait_while_running`."""
        took = await wait_while_running((self.exited, self._handler_failed, *others), timeout, slices)
        if self._handler_failed.done():
            raise self._handler_failed.result()
        return took

    def end(self) -> None:
        """TERM now and KILL soon. No more messages are passed on."""
        if self._on_message is None or self.exited.done():
            return
        self._on_message = None
        self._input.close()
        self._process.terminate()
        self._loop.call_later(GRACE, self._kill)
        self._start_reaping()

    async def ended(self) -> bool:
        """End it, and say whether it is really gone."""
        self.end()
        await wait_while_running([self.exited], 0 if self.stuck else 2 * GRACE + 0.1)
        return self.exited.done()

    def _kill(self) -> None:
        self._process.kill()
        self._loop.call_later(GRACE, self._give_up)

    def _give_up(self) -> None:
        if self._process.poll() is None:
            self.stuck = True
            log.warning("a child has outlived SIGKILL", extra={"pid": self.pid})

    def _read(self) -> None:
        data = self._output.read(_PIPE_SIZE)
        if data is None:
            return
        if not data:
            self._close_output()
            self._start_reaping()
        for line in self._lines.feed(data or b"\n"):
            self._take_line(line)

    def _take_line(self, line: bytes) -> None:
        if not line.startswith(_MESSAGE_START):
            self.last_words.append(line[:_EXCERPT].decode(errors="replace"))
            log.debug("a child printed", extra={"pid": self.pid, "text": self.last_words[-1]})
        elif self._on_message and not self._handler_failed.done():
            try:
                self._on_message(line)
            except Exception as error:  # the event loop would only log it
                self._handler_failed.set_result(error)
                self.end()

    def _close_output(self) -> None:
        if not self._output.closed:
            self._loop.remove_reader(self._output.fileno())
            self._output.close()

    def _start_reaping(self) -> None:
        if not self._reaping:
            self._reaping = True
            self._reap(0.001)

    def _reap(self, delay: float) -> None:
        # Polling needs no thread, no SIGCHLD handler and no pidfd, which the kernels of old drivers lack.
        status = self._process.poll()
        if status is None:
            self._loop.call_later(delay, self._reap, min(2 * delay, 0.25))
            return
        self.stuck = False
        self._input.close()
        self._close_output()
        self.exited.set_result(status)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    return f"signal {-status} ({signal.strsignal(-status)})"


def was_killed(status: int) -> bool:
    """By a signal that people and schedulers send, and crashes don't."""
    return -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
