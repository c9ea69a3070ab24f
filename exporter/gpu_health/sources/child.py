"""Starts child processes, reads and checks their messages, and ends them.

Every wait here has a deadline, because a child that is stuck in the driver may never end.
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
# `wait_while_running` splits a wait into slices. A slice that ends up to this many seconds late always counts, because
# a busy event loop can cause such a delay.
_ALLOWED_DELAY = 0.1

M = TypeVar("M")

_START = re.compile(rb'\{"kind":"(\w+)"(?:,"index":(\d{1,3}),)?')
_STRICT = ConfigDict(strict=True, allow_inf_nan=False)
_malformed_count = 0

log = logging.getLogger(__name__)

LONGEST_MESSAGE = 4 * 2**20
_MESSAGE_START = b'{"kind":'  # Any other line was printed by the driver or by Python.
_PIPE_SIZE = 65536
_EXCERPT = 300  # the bytes that are kept of a line that is too long or is not a message
GRACE = 1.0  # the seconds to wait after SIGTERM, and again after SIGKILL


async def wait_while_running(futures: Collection[asyncio.Future[Any]], timeout: float, slices: int = SLICES) -> float:
    """Waits until one of the futures is done or the timeout passes. Returns the seconds that were counted.

    Time in which this process was suspended, by SIGSTOP or a cgroup freeze, is not counted. Otherwise every deadline
    would pass at once, although children that were suspended too had no chance to answer. So the wait is split into
    slices, and a slice that took far too long is ignored.
    """
    counted, longest = 0.0, timeout / slices
    while counted < timeout and not any(future.done() for future in futures):
        planned, began = min(longest, timeout - counted), time.monotonic()
        await asyncio.wait(futures, timeout=planned, return_when=asyncio.FIRST_COMPLETED)
        took = time.monotonic() - began
        if took <= planned + max(_ALLOWED_DELAY, timeout / SLICES):
            counted += took
    return counted


class Malformed(NamedTuple):
    """The parts that could still be read from a malformed message."""

    kind: str = ""
    gpu_index: int | None = None


def malformed_messages() -> int:
    """Returns how many malformed messages the children of this process have sent."""
    return _malformed_count


def count_malformed(problem: str) -> None:
    global _malformed_count
    _malformed_count += 1
    # Every poll may bring a malformed message, so only the first is a warning.
    level = logging.WARNING if _malformed_count == 1 else logging.DEBUG
    log.log(level, "a child process sent a malformed message, which is dropped", extra={"problem": printable(problem)})


class Decoder(Generic[M]):
    """Checks a child's messages against the child's protocol. A malformed message is dropped and counted."""

    def __init__(self, protocol: Any) -> None:
        """`protocol` is a union of TypedDicts, each with a different `kind`."""
        self._protocol: Any = Annotated[protocol, Field(discriminator="kind")]
        self._adapter: TypeAdapter[M] | None = None

    def prepare(self) -> TypeAdapter[M]:
        """Builds and returns the validator. The first call takes milliseconds, so make it while the child starts."""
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


class Lines:
    """Splits a stream of bytes into lines, and drops the lines that are longer than `longest`."""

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
    # If this Python ignored PYTHONHOME, the variable is meant for another Python.
    inherited = () if sys.flags.ignore_environment else ("PYTHONHOME",)
    kept = {name: value for name, value in given.items() if not name.startswith("PYTHON") or name in inherited}
    kept.pop("NOTIFY_SOCKET", None)
    path = [*filter(os.path.isabs, sys.path), str(Path(gpu_health.__file__).parents[1])]
    return kept | {
        "PYTHONPATH": os.pathsep.join(path),
        "MALLOC_ARENA_MAX": "1",  # Otherwise each of the worker's threads gets its own heap.
        PARENT_VARIABLE: str(os.getpid()),
    }


class Child:
    """A new Python process that sends messages as JSON lines.

    The constructor raises OSError if the process can't be started. The caller must wait for the child with `wait`,
    which raises any error that `on_message` has raised.
    """

    def __init__(
        self,
        entry: str,
        arguments: list[str],
        environment: Mapping[str, str],
        on_message: Callable[[bytes], None],
    ) -> None:
        module, function = entry.split(":")
        # -S saves start-up time. The current folder is removed from the import path, where -c puts it, because any user
        # may own that folder.
        code = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import {function}; {function}()"
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-c", code, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,  # A stuck child must not keep the parent's stderr open.
            env=_environment(environment),
            start_new_session=True,  # Ctrl-C reaches only the parent, which then ends the child.
            bufsize=0,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        self.stderr_tail: deque[str] = deque(maxlen=30)  # the child's latest output, other than messages
        self.stuck = False  # whether the child is still alive after SIGKILL
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[int] = self._loop.create_future()
        self._on_message: Callable[[bytes], None] | None = on_message
        self._handler_failed: asyncio.Future[Exception] = self._loop.create_future()
        # If a message is too long, `on_message` gets only its first bytes, and so counts it as malformed.
        self._lines = Lines(LONGEST_MESSAGE, self._handle_line)
        self._reaping = False
        os.set_blocking(self._input.fileno(), False)
        os.set_blocking(self._output.fileno(), False)
        self._loop.add_reader(self._output.fileno(), self._read)

    def send(self, line: str) -> None:
        # The write fails if the child has ended or is not reading. The caller then sees the child's exit, or a timeout.
        with contextlib.suppress(OSError, ValueError):
            self._input.write(f"{line}\n".encode())

    async def wait(self, *others: asyncio.Future[None], timeout: float, slices: int = SLICES) -> float:
        """Waits until the child exits or one of `others` is done.

        Counts and returns time as `wait_while_running` does.
        """
        took = await wait_while_running((self.exited, self._handler_failed, *others), timeout, slices)
        if self._handler_failed.done():
            raise self._handler_failed.result()
        return took

    def end(self) -> None:
        """Sends SIGTERM now, and SIGKILL after GRACE seconds. No more messages are passed to `on_message`."""
        if self._on_message is None or self.exited.done():
            return
        self._on_message = None
        self._input.close()
        self._process.terminate()
        self._loop.call_later(GRACE, self._kill)
        self._start_reaping()

    async def ended(self) -> bool:
        """Ends the child, waits briefly, and returns whether the child has really exited."""
        self.end()
        await wait_while_running([self.exited], 0 if self.stuck else 2 * GRACE + 0.1)
        return self.exited.done()

    def _kill(self) -> None:
        self._process.kill()
        self._loop.call_later(GRACE, self._mark_if_stuck)

    def _mark_if_stuck(self) -> None:
        if self._process.poll() is None:
            self.stuck = True
            log.warning("a child process has outlived SIGKILL, so it is stuck in the kernel", extra={"pid": self.pid})

    def _read(self) -> None:
        data = self._output.read(_PIPE_SIZE)
        if data is None:
            return
        if not data:
            self._close_output()
            self._start_reaping()
        for line in self._lines.feed(data or b"\n"):
            self._handle_line(line)

    def _handle_line(self, line: bytes) -> None:
        if not line.startswith(_MESSAGE_START):
            self.stderr_tail.append(line[:_EXCERPT].decode(errors="replace"))
            log.debug("output from a child process", extra={"pid": self.pid, "text": self.stderr_tail[-1]})
        elif self._on_message and not self._handler_failed.done():
            try:
                self._on_message(line)
            except Exception as error:  # The event loop would only log the error, so keep it for `wait` to raise.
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
        # Polling needs no thread, no SIGCHLD handler and no pidfd. The kernels that old drivers run on have no pidfd.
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
    """Returns whether the child was ended on purpose, by a signal such as SIGTERM or SIGKILL, and did not crash."""
    return -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
