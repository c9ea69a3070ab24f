"""Stores each pause as one small file in the state folder, so that pauses can overlap and survive a restart."""

from __future__ import annotations

import contextlib
import json
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

from gpu_health.model.facts import Pause
from gpu_health.sources.host import boot_id
from gpu_health.state.folder import StateFolder, read_with_lock


def add(
    folder: StateFolder, probes_only: bool, seconds: float | None, while_alive: bool, gpus: Sequence[str] = ()
) -> Path:
    """Starts a pause, and returns its file.

    With `while_alive`, the pause ends when this process ends for any reason.
    """
    folder.path.mkdir(parents=True, exist_ok=True)
    current(folder, tidy=True)  # If no daemon runs, nothing else removes the files of old pauses.
    path = folder.path / f"pause-{os.urandom(8).hex()}.json"
    pause = {
        "boot_id": boot_id(),
        "probes_only": probes_only,
        "until": None if seconds is None else time.monotonic() + seconds,
        "while_locked": while_alive,
        "gpus": list(gpus),
    }
    folder.write_and_lock(path, json.dumps(pause).encode())
    return path


def end_all(folder: StateFolder) -> int:
    """Ends every pause, and returns how many were active."""
    files = _files(folder)
    in_force = sum(_read(path) is not None for path in files)
    for path in files:
        path.unlink(missing_ok=True)
    return in_force


def current(folder: StateFolder, tidy: bool = False) -> tuple[Pause, ...]:
    """Returns the active pauses. With `tidy`, the files of pauses that have ended are removed."""
    pauses = []
    with contextlib.suppress(OSError):
        for path in _files(folder):
            if pause := _read(path):
                pauses.append(pause)
            elif tidy:
                with contextlib.suppress(OSError):
                    path.unlink()
    return tuple(pauses)


def _files(folder: StateFolder) -> list[Path]:
    names = sorted(os.listdir(folder.path))
    return [folder.path / name for name in names if name.startswith("pause-") and name.endswith(".json")]


def _read(path: Path) -> Pause | None:
    try:
        data, is_locked = read_with_lock(path)
        saved = json.loads(data)
        until = None if saved["until"] is None else float(saved["until"])
        expired = until is not None and not time.monotonic() < until < math.inf
        orphaned = (saved["while_locked"] or until is None) and not is_locked
        if expired or orphaned or saved["boot_id"] != boot_id():
            return None
        return Pause(bool(saved["probes_only"]), until, tuple(map(str, saved.get("gpus", ()))))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
