"""Talks to one child that runs the passes of `qualify`, and says why it gave no answer."""

from __future__ import annotations

import asyncio
import json
import math
import time
from collections.abc import Callable, Sequence

from typing_extensions import assert_never

from gpu_health.launcher import Launcher
from gpu_health.model.measurements import Failure, FailureKind, Stage
from gpu_health.sources.child import Child, describe_exit, was_killed
from gpu_health.sources.child_messages import Decoder, Malformed
from gpu_health.sources.cuda import pinned_environment
from gpu_health.stress.protocol import Answer, Command, Message
from gpu_health.text import printable

_DECODER: Decoder[Message] = Decoder(Message)
# A pass reports five times a second, so once its time is up, much less than the timeout shows a hang.
_OVERDUE_SHARE, _OVERDUE_AT_LEAST = 0.2, 5.0


def patience(timeout: float, time_left: float) -> float:
    """The longest silence that is no hang."""
    return min(timeout, max(time_left, _OVERDUE_SHARE * timeout, _OVERDUE_AT_LEAST))


class NoAnswer(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class StressChild:
    """First `started`, then `ask`, and `child.ended` in any case. Each raises NoAnswer, after which it is of no use."""

    def __init__(self, launcher: Launcher, uuids: Sequence[str], timeout: float, stage: Stage) -> None:
        """CUDA numbers the devices in the order of `uuids`. `timeout` is the longest silence that is no hang."""
        self._timeout, self._stage = timeout, stage
        self._spoke = False
        self._outcome: Answer | Failure | None = None
        self._on_fraction: Callable[[float], None] | None = None
        self._heard: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        environment = {**pinned_environment(",".join(uuids)), **launcher.environment}
        try:
            self.child = Child(launcher.stress, [str(len(uuids))], environment, self._on_message)
        except OSError as error:
            raise NoAnswer(Failure(stage, "ours", f"Python can't be started: {error}")) from None
        _DECODER.prepare()

    async def started(self) -> None:
        """Until cuInit has returned."""
        await self._answer(math.inf)

    async def ask(
        self,
        stage: Stage,
        command: Command,
        *arguments: object,
        due: float = math.inf,
        on_fraction: Callable[[float], None] | None = None,
    ) -> Answer:
        """`due` is when, by the monotonic clock, waiting begins to hold up the run."""
        self._stage, self._on_fraction = stage, on_fraction
        self.child.send(json.dumps([command, *arguments]))
        return await self._answer(due)

    async def let_go(self) -> None:
        """Ends it. Freeing a large memory takes the driver a while, and the next child needs the GPU to itself."""
        self.child.end()
        await self.child.wait(timeout=self._timeout)
        if not self.child.exited.done():
            raise NoAnswer(Failure(self._stage, "timeout", f"its context did not end in {self._timeout:g} s"))

    async def _answer(self, due: float) -> Answer:
        while self._outcome is None:
            self._heard = asyncio.get_running_loop().create_future()
            longest = patience(self._timeout, due - time.monotonic())
            await self.child.wait(self._heard, timeout=longest)
            if not self._heard.done():
                raise NoAnswer(Failure(self._stage, *self._why_silent(longest)))
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, Failure):
            raise NoAnswer(outcome)
        return outcome

    def _why_silent(self, seconds: float) -> tuple[FailureKind, str]:
        if not self.child.exited.done():
            if self._spoke:
                return "timeout", f"no answer for {round(seconds, 1):g} s"
            return "ours", "Python did not start in time"
        status = self.child.exited.result()
        if was_killed(status):
            return "killed", describe_exit(status)
        if self._spoke and status < 0:
            return "crash", describe_exit(status)
        return "ours", ": ".join([describe_exit(status), *map(printable, list(self.child.last_words)[-1:])])

    def _on_message(self, line: bytes) -> None:
        self._spoke = True
        message = _DECODER.decode(line)
        if isinstance(message, Malformed):
            if message.kind in ("answered", "failed"):  # no other will follow, and that must not pass for a hang
                self._outcome = Failure(self._stage, "ours", "the child's answer was malformed")
        elif message["kind"] == "alive":
            if self._on_fraction:
                self._on_fraction(message["fraction"])
        elif message["kind"] == "answered":
            self._outcome = message["answer"]
        elif message["kind"] == "failed":
            detail, error = printable(message["detail"]), printable(message["error"])
            self._outcome = Failure(self._stage, "ours" if message["ours"] else "cuda", detail, error, message["code"])
        else:
            assert_never(message)
        if not self._heard.done():
            self._heard.set_result(None)
