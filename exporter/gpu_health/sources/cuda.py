"""Runs one probe child, and says how it went."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from typing_extensions import assert_never

from gpu_health.children.launcher import Launcher
from gpu_health.children.probe import protocol
from gpu_health.common.text import printable
from gpu_health.model.facts import NVML_COMPUTE_MODES, ComputeMode, Phase, ProbeFailure
from gpu_health.sources.child import Child, Decoder, Malformed, describe_exit, was_killed

# Joining another user's MPS daemon would make it retire its server. No daemon can ever listen here.
NO_MPS = {"CUDA_MPS_PIPE_DIRECTORY": "/proc/no-mps-daemon"}

_DECODER: Decoder[protocol.Message] = Decoder(protocol.Message)
_ANSWERS = ("listed", "passed", "failed", "obstacle")
_NOT_WORTH_A_WAIT = 0.1  # seconds: one period of a limit on CPU
_PYTHON_FAILED = ("Traceback (most recent call last)", "MemoryError")


class CudaDevice(NamedTuple):
    uuid: str  # 32 hex digits
    mode: ComputeMode | None

    @property
    def name(self) -> str:
        digits = self.uuid
        return f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"

    def is_(self, uuid: str) -> bool:
        return uuid[4:].replace("-", "").lower() == self.uuid


def pinned_environment(uuid: str) -> dict[str, str]:
    """Ours, with nothing that could point CUDA elsewhere."""
    return {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")} | {
        "CUDA_VISIBLE_DEVICES": uuid,
        **NO_MPS,
        "CUDA_CACHE_DISABLE": "1",  # the JIT is under test too, and there may be no home folder
    }


class Probe:
    """First `list_devices`, then `exercise` if a context may be made, and `child.end` in any case."""

    def __init__(
        self, launcher: Launcher, environment: Mapping[str, str], timeout: float, lost: Callable[[], float] = lambda: 0
    ) -> None:
        """`lost` counts the seconds for which a limit on CPU has kept us from running, which the timeout leaves out."""
        self.began = time.monotonic()
        self.devices: list[CudaDevice] = []
        self.durations: dict[Phase, float] = {}
        self.failure: ProbeFailure | None = None
        self.killed = False  # by someone else
        self.library = ""
        self._time_left, self._lost = timeout, lost
        self._spoke = False
        self._phase: Phase = "init"
        self._phase_began: float | None = None
        self._answered: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.child = Child(launcher.probe, [], {**environment, **launcher.environment}, self._on_message)
        _DECODER.prepare()

    @property
    def phase(self) -> Phase:
        return self._phase

    async def list_devices(self) -> bool:
        return await self._step()

    async def exercise(self, ordinal: int) -> bool:
        self._answered = asyncio.get_running_loop().create_future()
        self.child.send(str(ordinal))
        return await self._step()

    async def _wait(self) -> None:
        while True:
            lost_before = self._lost()
            waited = await self.child.wait(self._answered, timeout=self._time_left)
            self._time_left -= max(0, waited - (self._lost() - lost_before))
            if self._answered.done() or self.child.exited.done() or self._time_left < _NOT_WORTH_A_WAIT:
                return

    async def _step(self) -> bool:
        """Raises if our own handling of a message did."""
        await self._wait()
        if not self._answered.done():
            self._end_phase(time.monotonic())
            status = self.child.exited.result() if self.child.exited.done() else None
            if status is not None and was_killed(status):
                self.killed = True
            elif problem := self._our_own_problem(status):
                self.failure = ProbeFailure("init", "not_started", detail=problem)
            elif status is None:
                self.failure = ProbeFailure(self._phase, "timeout")
            else:
                self.failure = ProbeFailure(self._phase, "crash", detail=describe_exit(status))
        return not (self.failure or self.killed)

    def _our_own_problem(self, status: int | None) -> str:
        """Why a child gave no answer, if the driver is not the cause. `status` is None while it lives."""
        words = self.child.last_words
        python_failed = status is not None and any(line.startswith(_PYTHON_FAILED) for line in words)
        if self._spoke and not python_failed:
            return ""
        if status is None:
            return "Python did not start in time"
        errors = [line for line in words if "error" in line.lower() and not line.startswith(" ")] or list(words)
        return ": ".join([describe_exit(status), *map(printable, errors[-1:])])

    def _end_phase(self, at: float) -> None:
        if self._phase_began is not None:
            self.durations[self._phase] = self.durations.get(self._phase, 0) + max(0, at - self._phase_began)
        self._phase_began = None

    def _answer(self, at: float, failure: ProbeFailure | None = None) -> None:
        if not self._answered.done():
            self._end_phase(at)
            self.failure = failure
            self._answered.set_result(None)

    def _on_message(self, line: bytes) -> None:
        self._spoke = True
        message = _DECODER.decode(line)
        if isinstance(message, Malformed):
            if message.kind in _ANSWERS:  # no other will follow, and that must not pass for the GPU's timeout
                self._answer(time.monotonic(), ProbeFailure("init", "not_started", detail="its answer was malformed"))
        elif message["kind"] == "phase":
            self._end_phase(message["at"])
            self._phase, self._phase_began = message["phase"], message["at"]
        elif message["kind"] == "library":
            self.library = message["path"]
        elif message["kind"] == "listed":
            self.devices = [CudaDevice(one["uuid"], NVML_COMPUTE_MODES.get(one["mode"])) for one in message["devices"]]
            self._answer(message["at"])
        elif message["kind"] == "passed":
            self._answer(message["at"])
        elif message["kind"] == "failed":
            error, detail = printable(message["error"]), printable(message["detail"])
            self._answer(message["at"], ProbeFailure(self._phase, error, message["code"], detail, self.library))
        elif message["kind"] == "obstacle":
            detail = printable(message["detail"])
            self._answer(message["at"], ProbeFailure("init", message["error"], detail=detail, library=self.library))
        else:
            assert_never(message)
