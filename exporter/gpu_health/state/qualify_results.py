"""Stores the results of `qualify` in one file in the state folder.

`qualify` adds to the file. The daemon reads it, and so do commands that check the GPUs themselves. A result is written
to the disk before the daemon is notified, so a daemon that is not running finds the result when it starts.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

from gpu_health.common import locks
from gpu_health.common.text import printable
from gpu_health.model.qualification import Qualification
from gpu_health.sources.host import boot_id
from gpu_health.state import socket_client
from gpu_health.state.folder import StateFolder, read_with_lock

FILE_NAME = "qualified.json"
_LARGEST = 8 * 2**20
_MAX_RESULTS = 2000
# The most results that are kept for one target and one outcome. Each outcome has its own limit, so that failed runs
# never push out the speeds of passed runs.
_MAX_RESULTS_PER_OUTCOME = 8
_LONGEST_MESSAGE = 1000
_WAIT_FOR_LOCK = 5.0
_WAIT_FOR_DAEMON = 3.0


@dataclass(frozen=True)
class _File:
    __pydantic_config__ = ConfigDict(allow_inf_nan=False)

    version: Literal[1]
    results: tuple[Qualification, ...]


_FORMAT = TypeAdapter(_File)


def read(folder: StateFolder) -> tuple[Qualification, ...]:
    """Returns the results, oldest first. Raises OSError if the file can't be read, and ValueError if it is damaged."""
    try:
        return _FORMAT.validate_json(read_with_lock(folder.path / FILE_NAME, _LARGEST)[0]).results
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except ValidationError as errors:
        first = errors.errors()[0]
        raise ValueError(": ".join([*map(str, first["loc"]), first["msg"]])) from None


def past_speeds(folder: StateFolder, uuid: str, target: str = "") -> list[Qualification]:
    """Returns the passed results of a GPU or MIG instance, oldest first. Each holds the speeds that were measured.

    A user who clears a slow result accepts the lower speed. So the passes before a cleared slow result are left out.
    """
    try:
        own = [past for past in read(folder) if (past.uuid, past.target) == (uuid, target)]
    except (OSError, ValueError):
        return []
    accepted = (past.number for past in own if past.outcome == "slow" and past.cleared)
    since = max(accepted, default=0)
    return [past for past in own if past.outcome == "passed" and past.number > since]


def store(folder: StateFolder, results: Sequence[Qualification], procfs: Path) -> str:
    """Adds the results to the file. Returns a note for the user, or an empty string. Raises OSError."""
    folder.path.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        return _add(folder, results, boot_id(procfs))


def record(folder: StateFolder, results: Sequence[Qualification], procfs: Path = Path("/proc")) -> str:
    """Stores the results and notifies the daemon. Returns a note for the user, or an empty string if all went well."""
    where = printable(folder.path, 4096)
    try:
        note = store(folder, results, procfs)
    except OSError as error:
        hint = " To record them, run qualify as root or as the daemon's user." * isinstance(error, PermissionError)
        return f"The results are not recorded, and the daemon won't know of them: {where}: {error.strerror}.{hint}"
    if not socket_client.notify_qualify_changed(folder, _WAIT_FOR_DAEMON):
        note += f" No daemon answered. The results are kept in {where}, where `check` and the daemon will find them."
    return note.strip()


def clear(folder: StateFolder, numbers: Collection[int]) -> int:
    """Marks the results with these numbers as cleared, and returns how many exist. Raises OSError or ValueError."""
    with _locked(folder):
        results = read(folder)
        _write(folder, [replace(result, cleared=result.cleared or result.number in numbers) for result in results])
    return sum(result.number in numbers for result in results)


def _write(folder: StateFolder, results: Sequence[Qualification]) -> None:
    folder.write(folder.path / FILE_NAME, _FORMAT.dump_json(_File(1, _worth_keeping(results))) + b"\n")


def _add(folder: StateFolder, results: Sequence[Qualification], boot: str) -> str:
    path, note = folder.path / FILE_NAME, ""
    try:
        earlier = read(folder)
    except ValueError as error:
        earlier, moved_to = (), path.replace(path.with_suffix(".damaged"))
        note = f"The old results file was damaged ({printable(error)}), and was moved to {printable(moved_to, 4096)}."
    unix, now = time.time(), time.monotonic()
    # The numbers are also based on the clock, so that they keep rising even after the file is removed.
    first = max([int(unix * 1e6), *(past.number + 1 for past in earlier)])
    stamped = [
        replace(_storable(result), number=number, unix=unix, boot_id=boot, at=now)
        for number, result in enumerate(results, first)
    ]
    _write(folder, [*earlier, *stamped])
    return note


def _storable(result: Qualification) -> Qualification:
    speeds = {name: speed for name, speed in result.speeds.items() if math.isfinite(speed)}
    return replace(result, message=printable(result.message, _LONGEST_MESSAGE), speeds=speeds)


def _worth_keeping(results: Sequence[Qualification]) -> tuple[Qualification, ...]:
    kept, seen = [], Counter[tuple[str, str, str]]()
    for result in reversed(results):
        group = (result.uuid, result.target, result.outcome)
        seen[group] += 1
        if seen[group] <= _MAX_RESULTS_PER_OUTCOME:
            kept.append(result)
    return tuple(reversed(kept[:_MAX_RESULTS]))


@contextlib.contextmanager
def _locked(folder: StateFolder) -> Iterator[None]:
    """Locks the results file, because runs on different GPUs may end at the same moment."""
    descriptor = locks.open_lock_file(folder.path / "qualified.lock")
    try:
        folder.share(descriptor)
        if not locks.wait_for_file_lock(descriptor, _WAIT_FOR_LOCK):
            raise BlockingIOError(errno.EAGAIN, f"another process has held qualified.lock for {_WAIT_FOR_LOCK:g} s")
        yield
    finally:
        os.close(descriptor)
