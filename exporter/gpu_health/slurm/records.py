"""What the hooks remember from one run to the next, in files of the state folder.

A file that is missing or damaged is no record, and one that can't be written stops no hook.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeVar

from gpu_health.common import locks
from gpu_health.common.files import read_text
from gpu_health.slurm.job import JobGpus
from gpu_health.slurm.leftovers import Baseline
from gpu_health.slurm.required_test import RequiredTestRunner
from gpu_health.sources import slurm_hooks
from gpu_health.state.folder import StateFolder
from gpu_health.status.resume_rules import Drain

_VERSION = 1
_MAX_SIZE = 2**20
_DRAIN = "slurm-drain.json"
_FAULT_SEEN = "slurm-fault-seen"

T = TypeVar("T")


@dataclass(frozen=True)
class JobStart:
    """What a Prolog tells its job's Epilog."""

    boot_id: str
    allotment: JobGpus
    baseline: Baseline


class Records:
    def __init__(self, folder: StateFolder, boot_id: str, on_error: Callable[[str], None]) -> None:
        self._folder, self.boot_id, self._on_error = folder, boot_id, on_error
        self.trials = RequiredTestRunner(folder)

    def drain(self) -> Drain | None:
        return self._read(_DRAIN, Drain)

    def save_drain(self, drain: Drain) -> None:
        self._save(_DRAIN, drain)

    def forget_drain(self) -> None:
        self._remove(_DRAIN)

    def note_fault(self) -> float:
        """A pass counts only if it came after this."""
        if error := self._write(_FAULT_SEEN, str(now := time.time())):
            self._on_error(f"can't write {self._path(_FAULT_SEEN)}: {error}")
        return now

    def fault_seen(self) -> float:
        """When a hook last saw one; now, if that is not known."""
        try:
            return float(read_text(self._path(_FAULT_SEEN)))
        except ValueError:
            return self.note_fault()

    def save_job(self, job: str, allotment: JobGpus, baseline: Baseline) -> None:
        self._save(f"slurm-job-{job}.json", JobStart(self.boot_id, allotment, baseline))

    def take_job(self, job: str) -> JobStart | None:
        start = self._read(name := f"slurm-job-{job}.json", JobStart)
        self._remove(name)
        return start if start and start.boot_id == self.boot_id else None

    def forget_jobs(self, older_than: float) -> None:
        """For those whose Epilog never ran."""
        with contextlib.suppress(OSError):
            for path in self._folder.path.glob("slurm-job-*.json"):
                if path.lstat().st_mtime < time.time() - older_than:
                    self._remove(path.name)

    def is_news(self, advice: str) -> bool:
        """True only the first time in a boot."""
        return self._change("slurm-advice", f"{self.boot_id} {advice}")

    def report(self, hook: str, trouble: str, mended: tuple[str, ...] = ()) -> None:
        """Tells the daemon how that hook's run went, and ends other hooks' trouble that starts with `mended`.

        The start of a trouble file is a stored format, which `slurm/run-hook` writes too. It is
        `slurm_hooks.NOT_STARTED` for an exporter that did not run, and the settings file's path for a mistake in it.
        """
        if trouble:  # written each time, since the daemon goes by its age
            self._write(slurm_hooks.file_name(hook), trouble)
        else:
            self._change(slurm_hooks.file_name(hook), "")
        for name in map(slurm_hooks.file_name, set(slurm_hooks.HOOKS) - {hook}):
            if read_text(self._path(name)).startswith(mended):
                self._write(name, "")

    @contextlib.contextmanager
    def lock(self, purpose: str, timeout: float, shared: bool = False) -> Iterator[bool]:
        """Between hooks that run at once. Yields False if another kept it for all that time."""
        with contextlib.ExitStack() as stack:
            try:
                self._folder.path.mkdir(parents=True, exist_ok=True)
                descriptor = locks.open_lock_file(self._path(f"slurm-{purpose}.lock"))
                stack.callback(os.close, descriptor)
                is_ours = locks.wait_for_file_lock(descriptor, timeout, shared)
            except OSError:
                is_ours = True  # then no other hook can have it either
            yield is_ours

    def _path(self, name: str) -> Path:
        return self._folder.path / name

    def _read(self, name: str, kind: type[T]) -> T | None:
        from pydantic import TypeAdapter  # slow to import, and a Prolog that lets its job start reads no record

        try:
            saved = json.loads(read_text(self._path(name), _MAX_SIZE))
            return TypeAdapter(kind).validate_python(saved) if saved["version"] == _VERSION else None
        except (ValueError, LookupError, TypeError, RecursionError):
            return None

    def _save(self, name: str, record: Drain | JobStart) -> None:
        if error := self._write(name, json.dumps({"version": _VERSION, **asdict(record)}, indent=1)):
            self._on_error(f"can't write {self._path(name)}: {error}")

    def _change(self, name: str, text: str) -> bool:
        if is_new := (not os.path.exists(self._path(name)) or read_text(self._path(name)) != text):
            self._write(name, text)
        return is_new

    def _write(self, name: str, text: str) -> str:
        """Returns what went wrong."""
        try:
            self._folder.path.mkdir(parents=True, exist_ok=True)
            self._folder.write(self._path(name), text.encode(errors="replace"))
        except OSError as error:
            return str(error.strerror)
        return ""

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._path(name).unlink()
