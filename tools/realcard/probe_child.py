"""Runs the exporter's probe process directly, whatever the verdict says about the GPU."""

from __future__ import annotations

import json
import os
import sys
import time
from itertools import pairwise
from typing import Any

from gpu_health.children.channel import PARENT_VARIABLE
from gpu_health.sources.cuda import NO_MPS
from tools.realcard import process_memory
from tools.realcard.asking import pinned_to
from tools.realcard.session import Session

_FINAL_KINDS = ("passed", "failed", "obstacle")


class ProbeChild:
    """A running probe process.

    Call `list_devices` first. Then call `begin_context` and `finish` to run the probe, or `end` to stop without a
    context. If no UUID is given, the probe sees the same GPUs as the kit.
    """

    def __init__(self, session: Session, uuid: str | None) -> None:
        module, function = session.launcher.probe.split(":")
        command = [sys.executable, "-c", f"from {module} import {function}; {function}()"]
        variables = {**NO_MPS, **(pinned_to(uuid) if uuid else {}), PARENT_VARIABLE: str(os.getpid())}
        self.started_at = time.monotonic()
        self._process, _, _ = session.start(command, variables, piped=True)
        self._timeline: list[tuple[str, float]] = []  # each phase, and when it began
        self.result: dict[str, Any] = {"uuid": uuid, "outcome": "no answer", "phase": "start", "seconds": {}}

    @property
    def answered_at(self) -> float:
        return self._timeline[-1][1] if self._timeline else self.started_at

    def list_devices(self) -> list[str]:
        """Returns the hex digits of the UUIDs that CUDA lists. The list is empty if CUDA did not start."""
        return [device["uuid"] for device in self._read_until("listed").get("devices", ())]

    def begin_context(self) -> None:
        assert self._process.stdin
        self._process.stdin.write(b"0\n")
        self._process.stdin.flush()

    def finish(self) -> None:
        self._read_until("passed")
        self.end()
        self.result["seconds_to_exit"] = time.monotonic() - self.answered_at

    def end(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()

    def _read_until(self, kind: str) -> dict[str, Any]:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(b'{"kind":'):  # Any other line was printed by the driver.
                self._note(message := json.loads(line))
                if message["kind"] in (kind, *_FINAL_KINDS):
                    return dict(message)
        self.result["outcome"] = f"ended with status {self._process.wait()}"
        return {}

    def _note(self, message: dict[str, Any]) -> None:
        """Updates the result after each message, so that the result shows the phase in which a probe hung."""
        peak = process_memory.size(self._process.pid, "VmHWM")  # This is 0 once the probe has exited.
        self.result["peak_resident_bytes"] = max(peak, self.result.get("peak_resident_bytes", 0))
        if "phase" in message:
            is_releasing = self.result["phase"] == "verify"
            self.result |= {"phase": "release" if is_releasing else message["phase"], "outcome": "no answer"}
        if "at" in message:
            self._timeline.append((self.result["phase"] if "phase" in message else "", message["at"]))
        spans = pairwise(self._timeline)
        self.result["seconds"] = {phase: ended - began for (phase, began), (_, ended) in spans if phase}
        if message["kind"] in ("listed", *_FINAL_KINDS):
            error = f"{message['error']} ({message['detail']})" if "error" in message else ""
            self.result["outcome"] = error or message["kind"]
