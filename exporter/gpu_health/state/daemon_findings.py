"""What is wrong by the running daemon's verdict, left in its state folder for users who may not use its socket.

The state file has what must outlast the daemon. This has what holds only while it watches, above all a hang, which
a command could find only by waiting for it.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from gpu_health.common.threads import in_background
from gpu_health.model.facts import Identity, Trouble
from gpu_health.model.snapshot import Snapshot
from gpu_health.model.verdicts import Condition
from gpu_health.state.folder import StateFolder, read_with_lock

_FILE = "findings.json"
_LARGEST = 2**20


@dataclass(frozen=True)
class GpuFindings:
    identity: Identity
    conditions: tuple[Condition, ...] = ()  # those that make it unavailable or degraded
    hang: Trouble | None = None


@dataclass(frozen=True)
class Findings:
    gpus: tuple[GpuFindings, ...] = ()  # all of the node's, or none if nothing is wrong
    hang: Trouble | None = None  # of a call that concerns no one GPU
    driver_version: str = ""


_FORMAT = TypeAdapter(Findings)


def _hang(trouble: Trouble | None, conditions: tuple[Condition, ...]) -> Trouble | None:
    if trouble and trouble.kind == "hung" and any(found.reason == "driver_hung" for found in conditions):
        return replace(trouble, starting=False)  # so that no reader gives it more time
    return None


def findings_of(snapshot: Snapshot) -> Findings:
    verdict, driver = snapshot.verdict, snapshot.facts.driver
    gpus = tuple(
        GpuFindings(
            judged.gpu.identity,
            tuple(found for found in judged.conditions if found.effect in ("unavailable", "degraded")),
            _hang(judged.gpu.trouble, judged.conditions),
        )
        for judged in verdict.gpus
    )
    hang = _hang(driver.trouble, verdict.conditions)
    return (
        Findings(gpus, hang, driver.version) if hang or any(gpu.conditions or gpu.hang for gpu in gpus) else Findings()
    )


def _outline(findings: Findings) -> object:
    """Messages hold readings that change with every poll, and those are no reason to write."""
    reasons = [[(found.reason, found.effect, found.action) for found in gpu.conditions] for gpu in findings.gpus]
    return bool(findings.hang), [gpu.identity for gpu in findings.gpus], reasons


class Publisher:
    """The file counts only while its lock is held, so it ends with the daemon. A slow disk delays nothing else."""

    def __init__(self, folder: StateFolder) -> None:
        self._folder, self._path = folder, folder.path / _FILE
        self._wanted = self._written = Findings()
        self._lock: int | None = None
        self._is_writing = False

    def publish(self, snapshot: Snapshot) -> None:
        self._wanted = findings_of(snapshot)
        self._catch_up()

    def _catch_up(self) -> None:
        wanted = self._wanted
        was_removed = self._lock is not None and not os.path.exists(self._path)
        if (
            self._folder.claimed
            and not self._is_writing
            and (was_removed or _outline(wanted) != _outline(self._written))
        ):
            self._is_writing = True
            in_background(lambda: self._write(wanted)).add_done_callback(self._finish)

    def _write(self, findings: Findings) -> Findings:
        if self._lock is not None:  # first, so that what is over stops counting even on a full disk
            os.close(self._lock)
            self._lock = None
        if findings == Findings():
            self._path.unlink(missing_ok=True)
        else:
            self._lock = self._folder.write_and_lock(self._path, _FORMAT.dump_json(findings))
        return findings

    def _finish(self, writing: asyncio.Future[Findings]) -> None:
        self._is_writing, self._written = False, Findings()
        with contextlib.suppress(OSError):  # the next snapshot tries again, and the state file reports the folder
            self._written = writing.result()
            self._catch_up()


def read(folder: StateFolder) -> Findings:
    """Nothing, if no daemon runs or the file is not as this version writes it."""
    try:
        data, daemon_runs = read_with_lock(folder.path / _FILE, _LARGEST)
        return _FORMAT.validate_json(data) if daemon_runs else Findings()
    except (OSError, ValueError):
        return Findings()
