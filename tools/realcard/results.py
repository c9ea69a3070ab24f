"""Writes the folder of results. It has at most eight files of limited size, and is updated after every step."""

from __future__ import annotations

import contextlib
import gzip
import json
import shutil
from pathlib import Path
from typing import Any

from tools.realcard.replay import FORMAT

MAX_FILE = 15 * 2**20
_MAX_OUTPUT = 2 * 2**20  # the most bytes that are kept of one command's output


def read_capped(path: Path, limit: int = _MAX_OUTPUT) -> str:
    with path.open("rb") as file:
        return file.read(limit).decode(errors="replace")


def _one_answer_a_line(value: object, depth: int = 0) -> str:
    """Returns JSON with one recorded answer per line, so that people can read it and compare recordings."""
    if not (value and isinstance(value, dict)) or depth > 3:
        return json.dumps(value)
    members = (f"{json.dumps(key)}: {_one_answer_a_line(member, depth + 1)}" for key, member in value.items())
    return "{\n" + ",\n".join(" " * (depth + 1) + member for member in members) + "\n" + " " * depth + "}"


class Results:
    """Everything that the steps have found so far."""

    def __init__(self, folder: Path, about: dict[str, str]) -> None:
        self._folder, self._about = folder, about
        self._summary: list[str] = []
        self._log = ""
        self.steps: dict[str, dict[str, Any]] = {}
        self.scenes: dict[str, dict[str, Any]] = {}
        self.call_files: list[Path] = []
        self.metrics = ""
        self.kernel_log: str | None = None

    def say(self, line: str) -> None:
        """Prints a line, and adds it to summary.txt."""
        self._summary.append(line)
        self._write("summary.txt", "\n".join(self._summary) + "\n")
        with contextlib.suppress(OSError):  # The terminal may have been closed.
            print(line, flush=True)

    def log(self, text: str) -> None:
        """Adds text to commands.log."""
        self._log += text + "\n"

    def keep_bundle(self, bundle: Path) -> bool:
        """Copies the bundle into the results. Returns False, and copies nothing, if the bundle is too large."""
        if fits := bundle.stat().st_size <= MAX_FILE:
            shutil.copyfile(bundle, self._folder / "bundle.tar.gz")
        return fits

    def save(self) -> None:
        recording = {"format": FORMAT, **self._about, "scenes": self.scenes}
        self._write("results.json", json.dumps({**self._about, "steps": self.steps}, indent=1) + "\n")
        self._write("recording.json", _one_answer_a_line(recording) + "\n")
        self._write("commands.log", self._log)
        self._write("metrics.prom", self.metrics)
        self._write("dmesg.txt", (self.kernel_log or "")[-MAX_FILE:])
        # These lines compress to less than a quarter, so four times the size limit fits. Each file of calls gets an
        # equal share of that amount.
        share = 4 * MAX_FILE // max(1, len(self.call_files))
        calls = (read_capped(path, share).rpartition("\n") for path in self.call_files if path.exists())
        packed = gzip.compress("".join(lines + end for lines, end, _ in calls).encode(), compresslevel=3)
        (self._folder / "calls.jsonl.gz").write_bytes(packed[:MAX_FILE])

    def _write(self, name: str, text: str) -> None:
        (self._folder / name).write_bytes(text.encode(errors="replace")[:MAX_FILE])
