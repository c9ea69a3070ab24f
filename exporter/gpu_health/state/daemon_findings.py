"""Publishes the problems that the running daemon has found, in a file for users who may not use its socket.

The state file holds what must survive a restart of the daemon. This file holds what is valid only while the daemon
runs. The main example is a hang, which a command could otherwise find only by waiting for a timeout.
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
    conditions: tuple[Condition, ...] = ()  # the conditions that make the GPU unavailable or degraded
    hang: Trouble | None = None


@dataclass(frozen=True)
class Findings:
    gpus: tuple[GpuFindings, ...] = ()  # Empty if nothing is wrong. Otherwise it lists healthy GPUs too.
    hang: Trouble | None = None  # a hang in a call that is not about one GPU
    driver_version: str = ""


_FORMAT = TypeAdapter(Findings)


def _hang(trouble: Trouble | None, conditions: tuple[Condition, ...]) -> Trouble | None:
    if trouble and trouble.kind == "hung" and any(found.reason == "driver_hung" for found in conditions):
        return replace(trouble, starting=False)  # Readers then allow no extra time for the driver to start.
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
    """Returns the parts of the findings whose change makes a new write necessary.

    Messages are left out, because they hold readings that change with every poll.
    """
    reasons = [[(found.reason, found.effect, found.action) for found in gpu.conditions] for gpu in findings.gpus]
    return bool(findings.hang), [gpu.identity for gpu in findings.gpus], reasons


class Publisher:
    """Keeps the findings file up to date.

    It writes on a thread, so a slow disk delays nothing else. Readers trust the file only while it is locked, so the
    findings expire when the daemon ends.
    """

    def __init__(self, folder: StateFolder) -> None:
        self._folder, self._path = folder, folder.path / _FILE
        self._wanted = self._written = Findings()
        self._lock: int | None = None
        self._is_writing = False

    def publish(self, snapshot: Snapshot) -> None:
        self._wanted = findings_of(snapshot)
        self._write_if_changed()

    def _write_if_changed(self) -> None:
        wanted = self._wanted
        was_removed = self._lock is not None and not os.path.exists(self._path)
        if (
            self._folder.claimed
            and not self._is_writing
            and (was_removed or _outline(wanted) != _outline(self._written))
        ):
            self._is_writing = True
            in_background(lambda: self._write(wanted)).add_done_callback(self._on_write_done)

    def _write(self, findings: Findings) -> Findings:
        if self._lock is not None:  # Unlock first, so that old findings expire even if the disk is full.
            os.close(self._lock)
            self._lock = None
        if findings == Findings():
            self._path.unlink(missing_ok=True)
        else:
            self._lock = self._folder.write_and_lock(self._path, _FORMAT.dump_json(findings))
        return findings

    def _on_write_done(self, writing: asyncio.Future[Findings]) -> None:
        self._is_writing, self._written = False, Findings()
        # A failed write is tried again with the next snapshot. It is not logged here, because the code that saves
        # state.json already reports a folder that can't be written.
        with contextlib.suppress(OSError):
            self._written = writing.result()
            self._write_if_changed()


def read(folder: StateFolder) -> Findings:
    """Returns the running daemon's findings. They are empty if no daemon runs or the file can't be read or parsed."""
    try:
        data, daemon_runs = read_with_lock(folder.path / _FILE, _LARGEST)
        return _FORMAT.validate_json(data) if daemon_runs else Findings()
    except (OSError, ValueError):
        return Findings()
