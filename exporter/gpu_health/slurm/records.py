"""The files in the state folder in which the hooks keep information from one run to the next.

A missing or damaged file is treated as no record. A file that can't be written does not stop a hook.
"""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter

from gpu_health.common import locks
from gpu_health.common.files import read_text
from gpu_health.model.incidents import IncidentLog
from gpu_health.model.slurm_report import SlurmReport
from gpu_health.slurm.background import BackgroundRunner
from gpu_health.slurm.job import JobGpus
from gpu_health.slurm.leftovers import Baseline
from gpu_health.sources import slurm_hooks
from gpu_health.state.folder import StateFolder
from gpu_health.status.resume_rules import Drain

_VERSION = 1
_MAX_SIZE = 2**20
_LOCK_WAIT = 0.5
_DRAIN = "slurm-drain.json"
_FAULT_SEEN = "slurm-fault-seen"
_TOLD_JOBS, _MAX_TOLD_JOBS = "slurm-told-jobs", 1000

T = TypeVar("T")


@dataclass(frozen=True)
class JobStart:
    """The record that a job's Prolog saves for the job's Epilog."""

    boot_id: str
    allotment: JobGpus  # the job's GPUs; the field's name is a key in the stored file
    baseline: Baseline


class Records:
    """Reads and writes the hooks' files. `on_error` is called with a message if a record can't be saved."""

    def __init__(self, folder: StateFolder, boot_id: str, on_error: Callable[[str], None]) -> None:
        self._folder, self.boot_id, self._on_error = folder, boot_id, on_error
        self.required_test, self.reset = BackgroundRunner(folder, "trial"), BackgroundRunner(folder, "reset")
        self.recheck = BackgroundRunner(folder, "recheck")  # the wait before an extra health check

    def drain(self) -> Drain | None:
        return self._read(_DRAIN, Drain)

    def save_drain(self, drain: Drain) -> None:
        self._save(_DRAIN, drain)

    def forget_drain(self) -> None:
        self._remove(_DRAIN)

    def report(self) -> SlurmReport:
        """Returns the hooks' last report to the daemon about the node."""
        return slurm_hooks.read_report(self._folder.path) or SlurmReport()

    def save_report(self, report: SlurmReport) -> None:
        """Saves the report. An empty report is saved by deleting the file, so a healthy node's disk is left alone."""
        if (report := replace(report, written_at=0)) == SlurmReport():
            self._remove(slurm_hooks.REPORT_FILE)
        else:
            self._save(slurm_hooks.REPORT_FILE, replace(report, written_at=time.time()))

    def incidents(self) -> IncidentLog:
        """Returns the log of the node's incidents.

        A damaged log may have told of a recent reset or reboot. Both are then taken to have started when the file was
        last written, so that the node gets neither twice in a day.
        """
        if log := slurm_hooks.read_incidents(self._folder.path):
            return log
        try:
            return IncidentLog(damaged_at=self._path(slurm_hooks.INCIDENTS_FILE).lstat().st_mtime)
        except OSError:
            return IncidentLog()

    def change_incidents(self, change: Callable[[IncidentLog], IncidentLog]) -> None:
        with self.lock("incidents", _LOCK_WAIT):
            if (changed := change(log := self.incidents())) != log:
                self._save(slurm_hooks.INCIDENTS_FILE, changed)

    def note_fault(self) -> float:
        """Saves the current time as the time of the last fault, and returns it.

        `require-pass` accepts only a test that passed after this time.
        """
        if error := self._write(_FAULT_SEEN, str(now := time.time())):
            self._on_error(f"can't write {self._path(_FAULT_SEEN)}: {error}")
        return now

    def fault_seen(self) -> float:
        """Returns when a hook last saw a fault. If no time is saved, it saves and returns the current time."""
        try:
            return float(read_text(self._path(_FAULT_SEEN)))
        except ValueError:
            return self.note_fault()

    def save_job(self, job: str, job_gpus: JobGpus, baseline: Baseline) -> None:
        self._save(f"slurm-job-{job}.json", JobStart(self.boot_id, job_gpus, baseline))

    def take_job(self, job: str) -> JobStart | None:
        """Deletes the record that the job's Prolog saved, and returns it if it was saved in this boot."""
        start = self._read(name := f"slurm-job-{job}.json", JobStart)
        self._remove(name)
        return start if start and start.boot_id == self.boot_id else None

    def running_jobs(self) -> dict[str, JobGpus]:
        """Returns the GPUs of each job whose Prolog has run in this boot, and whose Epilog has not."""
        starts = {path.stem.rpartition("-")[2]: self._read(path.name, JobStart) for path in self._job_files()}
        return {job: start.allotment for job, start in starts.items() if start and start.boot_id == self.boot_id}

    def is_first_message(self, job: str) -> bool:
        """Notes that a job is told about a fault, and says whether that is the first time in this boot."""
        boot_id, *told = read_text(self._path(_TOLD_JOBS)).split() or [""]
        told = told[-_MAX_TOLD_JOBS:] if boot_id == self.boot_id else []
        return job not in told and not self._write(_TOLD_JOBS, " ".join([self.boot_id, *told, job]))

    def _job_files(self) -> list[Path]:
        with contextlib.suppress(OSError):
            return list(self._folder.path.glob("slurm-job-*.json"))
        return []

    def forget_jobs(self, older_than: float) -> None:
        """Deletes old job records. A record stays behind if the job's Epilog never ran."""
        with contextlib.suppress(OSError):
            for path in self._job_files():
                if path.lstat().st_mtime < time.time() - older_than:
                    self._remove(path.name)

    def is_new_advice(self, advice: str) -> bool:
        """Saves the text of a warning, and says whether it differs from the last text that was saved in this boot."""
        return self._write_if_changed("slurm-advice", f"{self.boot_id} {advice}")

    def report_trouble(self, hook: str, trouble: str, solved_prefixes: tuple[str, ...] = ()) -> None:
        """Reports the hook's problem to the daemon, by writing it to the hook's `.trouble` file.

        The file is emptied if there is no problem. Another hook's file is emptied too if its text starts with one of
        `solved_prefixes`.

        Do not change how these texts start, because `slurm/run-hook` writes them too. A text starts with
        `slurm_hooks.NOT_STARTED` if the exporter did not run, and with the path of the settings file if that file has a
        mistake.
        """
        if trouble:  # The file is written every time, because the daemon ignores an old file.
            self._write(slurm_hooks.file_name(hook), trouble)
        else:
            self._write_if_changed(slurm_hooks.file_name(hook), "")
        for name in map(slurm_hooks.file_name, set(slurm_hooks.HOOKS) - {hook}):
            if read_text(self._path(name)).startswith(solved_prefixes):
                self._write(name, "")

    @contextlib.contextmanager
    def lock(self, purpose: str, timeout: float, shared: bool = False) -> Iterator[bool]:
        """Takes a lock that the hooks share. Yields False if another hook held the lock until the timeout."""
        with contextlib.ExitStack() as stack:
            try:
                self._folder.path.mkdir(parents=True, exist_ok=True)
                descriptor = locks.open_lock_file(self._path(f"slurm-{purpose}.lock"))
                stack.callback(os.close, descriptor)
                has_lock = locks.wait_for_file_lock(descriptor, timeout, shared)
            except OSError:
                has_lock = True  # If the lock file can't be opened, no other hook can hold the lock either.
            yield has_lock

    def _path(self, name: str) -> Path:
        return self._folder.path / name

    def _read(self, name: str, kind: type[T]) -> T | None:
        try:
            saved = json.loads(read_text(self._path(name), _MAX_SIZE))
            return TypeAdapter(kind).validate_python(saved) if saved["version"] == _VERSION else None
        except (ValueError, LookupError, TypeError, RecursionError):
            return None

    def _save(self, name: str, record: Drain | JobStart | SlurmReport | IncidentLog) -> None:
        if error := self._write(name, json.dumps({"version": _VERSION, **asdict(record)}, indent=1)):
            self._on_error(f"can't write {self._path(name)}: {error}")

    def _write_if_changed(self, name: str, text: str) -> bool:
        """Writes the file only if it is missing or has a different text. Returns whether a write was needed."""
        if is_new := (not os.path.exists(self._path(name)) or read_text(self._path(name)) != text):
            self._write(name, text)
        return is_new

    def _write(self, name: str, text: str) -> str:
        """Writes the file. Returns the error's text, or "" if the write succeeded."""
        try:
            self._folder.path.mkdir(parents=True, exist_ok=True)
            self._folder.write(self._path(name), text.encode(errors="replace"))
        except OSError as error:
            return str(error.strerror)
        return ""

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._path(name).unlink()
