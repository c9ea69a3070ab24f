"""Stores each pause as one small file, so that pauses can overlap and survive a restart.

A GPU must be repairable on a node whose disk is full or broken. So if no byte can be written, the file is empty and its
name describes the pause. If the state folder takes no new file at all, the file goes into a spare folder in memory.
"""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

from typing_extensions import TypedDict

from gpu_health.model.facts import Pause
from gpu_health.sources.host import boot_id
from gpu_health.state.folder import StateFolder, read_with_lock

_WITH_CONTENT, _EMPTY = ".json", ".empty"
# An empty file whose name is a pause's id with this suffix ends that pause, whose own file could not be removed.
_ENDED = ".ended"
_LONGEST_NAME = 240  # Linux allows 255 bytes, and the name of the file's draft is a little longer.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNWRITABLE = (*_NO_ROOM, errno.EROFS, errno.EIO, errno.EACCES, errno.EPERM)


class _Saved(TypedDict):
    boot_id: str
    probes_only: bool
    until: float | None
    while_locked: bool
    gpus: list[str]


def add(
    folder: StateFolder, probes_only: bool, seconds: float | None, while_alive: bool, gpus: Sequence[str] = ()
) -> Path:
    """Starts a pause, and returns its file. Raises the state folder's OSError if the pause can't be stored anywhere.

    With `while_alive`, the pause ends when this process ends for any reason.
    """
    current(folder, tidy=True)  # If no daemon runs, nothing else removes the files of old pauses.
    pause: _Saved = {
        "boot_id": boot_id(),
        "probes_only": probes_only,
        "until": None if seconds is None else time.monotonic() + seconds,
        "while_locked": while_alive,
        "gpus": list(gpus),
    }
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        return _write(folder, folder.path, pause)
    except OSError as error:
        with contextlib.suppress(OSError):
            if error.errno in _UNWRITABLE and (spare := folder.make_spare()):
                return _write(folder, spare, pause)
        raise


def end_all(folder: StateFolder) -> int:
    """Ends every pause, and returns how many were active. Raises OSError if one of them can't be ended."""
    with contextlib.suppress(FileNotFoundError):
        os.listdir(folder.path)  # A user who may not read the folder must not be told that there was no pause.
    files = _files(folder)
    active = [path for path in files if _read(path)]
    for path in files:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            if path not in active:
                continue
            if not (error.errno in _UNWRITABLE and (spare := folder.make_spare())):
                raise
            folder.write(spare / f"{_id_of(path)}{_ENDED}", b"")
    return len(active)


def current(folder: StateFolder, tidy: bool = False) -> tuple[Pause, ...]:
    """Returns the active pauses. With `tidy`, the files of pauses that have ended are removed."""
    pauses = []
    for path in _files(folder):
        if pause := _read(path):
            pauses.append(pause)
        elif tidy:
            with contextlib.suppress(OSError):
                path.unlink()
    return tuple(pauses)


def full(folder: StateFolder) -> Pause | None:
    """Returns the longest of the active pauses that forbid every use of the driver, or None if there is none."""
    found = (pause for pause in current(folder) if not pause.probes_only)
    return max(found, key=lambda pause: pause.until or math.inf, default=None)


def _write(folder: StateFolder, place: Path, pause: _Saved) -> Path:
    pause_id = f"pause-{os.urandom(8).hex()}"
    try:
        folder.write_and_lock(path := place / f"{pause_id}{_WITH_CONTENT}", json.dumps(pause).encode())
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        folder.write_and_lock(path := place / _as_name(pause_id, pause), b"")
    return path


def _as_name(pause_id: str, pause: _Saved) -> str:
    """Returns a file name that describes the pause. If its GPUs don't fit, all GPUs' probes are paused."""
    until = "" if pause["until"] is None else f"{pause['until']:.3f}"
    fields = [pause_id, pause["boot_id"], f"{pause['probes_only']:d}", until, f"{pause['while_locked']:d}"]
    with_gpus = "+".join([*fields, *pause["gpus"]]).replace("/", "%") + _EMPTY
    return with_gpus if len(os.fsencode(with_gpus)) <= _LONGEST_NAME else "+".join(fields) + _EMPTY


def _from_name(path: Path) -> _Saved:
    _, boot, probes_only, until, while_locked, *gpus = path.stem.replace("%", "/").split("+")
    return {
        "boot_id": boot,
        "probes_only": probes_only == "1",
        "until": float(until) if until else None,
        "while_locked": while_locked == "1",
        "gpus": gpus,
    }


def _id_of(path: Path) -> str:
    return path.stem.partition("+")[0]


def _files(folder: StateFolder) -> list[Path]:
    found = []
    for place in (folder.path, *folder.spares()):
        with contextlib.suppress(OSError):
            found += [place / name for name in sorted(os.listdir(place)) if name.startswith("pause-")]
    ended = {_id_of(path) for path in found if path.suffix == _ENDED}
    return [path for path in found if path.suffix in (_WITH_CONTENT, _EMPTY) and _id_of(path) not in ended]


def _read(path: Path) -> Pause | None:
    try:
        data, is_locked = read_with_lock(path)
        saved = _from_name(path) if path.suffix == _EMPTY else json.loads(data)
        until = None if saved["until"] is None else float(saved["until"])
        expired = until is not None and not time.monotonic() < until < math.inf
        orphaned = (saved["while_locked"] or until is None) and not is_locked
        if expired or orphaned or saved["boot_id"] != boot_id():
            return None
        return Pause(bool(saved["probes_only"]), until, tuple(map(str, saved.get("gpus", ()))))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
