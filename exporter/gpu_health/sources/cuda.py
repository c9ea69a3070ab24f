"""Runs one probe in a child process, and collects the result."""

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

# This keeps a probe away from MPS, since no MPS daemon can listen at this path. If a probe connected to another user's
# MPS daemon, that daemon would shut down its server.
NO_MPS = {"CUDA_MPS_PIPE_DIRECTORY": "/proc/no-mps-daemon"}

_DECODER: Decoder[protocol.Message] = Decoder(protocol.Message)
_ANSWERS = ("listed", "passed", "failed", "obstacle")
# A probe times out once less than this many seconds of its timeout remain. The value is one period of a cgroup's CPU
# limit.
_SHORTEST_WAIT = 0.1
_PYTHON_FAILED = ("Traceback (most recent call last)", "MemoryError")


class CudaDevice(NamedTuple):
    uuid: str  # 32 hex digits
    mode: ComputeMode | None

    @property
    def name(self) -> str:
        digits = self.uuid
        return f"GPU-{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"

    def has_uuid(self, uuid: str) -> bool:
        """Returns whether this device has that UUID, which starts with "GPU-" or "MIG-"."""
        return uuid[4:].replace("-", "").lower() == self.uuid


def pinned_environment(uuid: str | None) -> dict[str, str]:
    """Returns this process's environment, changed so that CUDA sees only the device with this UUID, or all for None."""
    return {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")} | {
        **({} if uuid is None else {"CUDA_VISIBLE_DEVICES": uuid}),
        **NO_MPS,
        # The probe also tests the JIT compiler, and there may be no home folder for a cache.
        "CUDA_CACHE_DISABLE": "1",
    }


class Probe:
    """One probe process.

    Call `list_devices` first. Then call `exercise` if the probe may create a CUDA context. Always call `child.end` at
    the end.
    """

    def __init__(
        self, launcher: Launcher, environment: Mapping[str, str], timeout: float, lost: Callable[[], float] = lambda: 0
    ) -> None:
        """Starts the process.

        `lost` returns the total seconds for which a CPU limit has kept the exporter from running. Those seconds do not
        count towards the timeout.
        """
        self.began = time.monotonic()
        self.devices: list[CudaDevice] = []
        self.durations: dict[Phase, float] = {}
        self.failure: ProbeFailure | None = None
        self.killed = False  # whether another process killed the probe
        self.library = ""
        self._time_left, self._throttled_seconds = timeout, lost
        self._has_sent_a_message = False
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
            throttled_before = self._throttled_seconds()
            waited = await self.child.wait(self._answered, timeout=self._time_left)
            self._time_left -= max(0, waited - (self._throttled_seconds() - throttled_before))
            if self._answered.done() or self.child.exited.done() or self._time_left < _SHORTEST_WAIT:
                return

    async def _step(self) -> bool:
        """Waits for the child's next answer, and returns whether the step succeeded.

        Raises any error from `_on_message`.
        """
        await self._wait()
        if not self._answered.done():
            self._end_phase(time.monotonic())
            status = self.child.exited.result() if self.child.exited.done() else None
            if status is not None and was_killed(status):
                self.killed = True
            elif problem := self._exporter_problem(status):
                self.failure = ProbeFailure("init", "not_started", detail=problem)
            elif status is None:
                self.failure = ProbeFailure(self._phase, "timeout")
            else:
                self.failure = ProbeFailure(self._phase, "crash", detail=describe_exit(status))
        return not (self.failure or self.killed)

    def _exporter_problem(self, status: int | None) -> str:
        """Returns why the child gave no answer if the exporter or Python is the cause, and otherwise an empty string.

        `status` is the child's exit status, or None while the child is alive.
        """
        output = self.child.stderr_tail
        python_failed = status is not None and any(line.startswith(_PYTHON_FAILED) for line in output)
        if self._has_sent_a_message and not python_failed:
            return ""
        if status is None:
            return "Python did not start in time"
        errors = [line for line in output if "error" in line.lower() and not line.startswith(" ")] or list(output)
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
        self._has_sent_a_message = True
        message = _DECODER.decode(line)
        if isinstance(message, Malformed):
            # No other answer will follow. Waiting for the timeout would wrongly blame the GPU.
            if message.kind in _ANSWERS:
                self._answer(
                    time.monotonic(), ProbeFailure("init", "not_started", detail="the probe's answer was malformed")
                )
        elif message["kind"] == "phase":
            self._end_phase(message["at"])
            self._phase, self._phase_began = message["phase"], message["at"]
        elif message["kind"] == "library":
            self.library = message["path"]
        elif message["kind"] == "listed":
            self.devices = [
                CudaDevice(each["uuid"], NVML_COMPUTE_MODES.get(each["mode"])) for each in message["devices"]
            ]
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
