"""What a finished job has left on a GPU. In doubt it is someone else's."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from hooks.job import Job
from hooks.report import Document, label, targets

_FINDING = re.compile(r"GPU (\S+): job \S+ left (?:pid ([\d ]+)|\d+ MiB)")


class Leftover(NamedTuple):
    gpu: str
    pids: tuple[int, ...]
    size: int  # bytes

    def finding(self, job: Job) -> str:
        what = f"pid {' '.join(map(str, self.pids))}" if self.pids else f"{self.size >> 20} MiB"
        return f"GPU {self.gpu}: job {job.id} left {what}"


def find(job: Job, gpus: list[Document], own: list[Document], is_alone: Callable[[], bool]) -> list[Leftover]:
    """What bears no job's name is blamed on this one only on its own GPUs, with no other job on the node."""

    def is_left(process: Document, gpu: Document) -> bool:
        if process["mps_server"] or process.get("pod_uid"):
            return False
        if owner := process.get("slurm_job"):
            return owner in (job.id, job.sluid)
        return gpu in own and _uid(process["pid"]) == job.uid and is_alone()

    found = []
    for gpu in gpus:
        left = [each for each in _processes(gpu) if is_left(each, gpu)]
        size = sum(each["memory_bytes"] or 0 for each in left)
        if gpu in own and (orphaned := _orphaned_memory(gpu)) and is_alone():
            size += orphaned
        if left or size:
            found.append(Leftover(label(gpu), tuple(sorted({each["pid"] for each in left})), size))
    return found


def is_being_freed(sizes: Sequence[int]) -> bool:
    """It never grew, and still shrank in the second half of the watch."""
    return list(sizes) == sorted(sizes, reverse=True) and sizes[-1] < sizes[(len(sizes) - 1) // 2]


def remains(finding: str, gpus: list[Document]) -> bool:
    """Whether this part of a drain reason is a leftover that is not yet known to be gone."""
    if not (match := _FINDING.fullmatch(finding)):
        return False
    pids = {int(pid) for pid in (match[2] or "").split()}
    return any(
        any(each["memory"] is None for each in targets(gpu))
        or _orphaned_memory(gpu)
        or any(each["pid"] in pids for each in _processes(gpu))
        for gpu in gpus
        if label(gpu) == match[1]
    )


def _processes(gpu: Document) -> list[Document]:
    return [process for each in targets(gpu) for process in each["processes"]]


def _orphaned_memory(gpu: Document) -> int:
    """Beside a process, an MPS server included, unexplained memory may well be that one's."""
    return sum(each["unexplained_memory_bytes"] or 0 for each in targets(gpu) if not each["processes"])


def _uid(pid: int) -> str | None:
    try:
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    except OSError:
        return None
    match = re.search(r"^Uid:\s+(\d+)", status, re.MULTILINE)
    return match[1] if match else None
