"""What a finished job has left on a GPU. In doubt it is someone else's."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from gpu_health.common.files import read_text
from gpu_health.common.text import parse_time
from gpu_health.model.facts import MIB
from gpu_health.model.status import GpuStatus, ProcessStatus
from gpu_health.slurm.job import Job
from gpu_health.status.devices import Device, all_parts
from gpu_health.status.findings import LEFTOVER, Card, Finding

_NOISE = 64 * MIB  # an idle GPU's memory varies by less, and a context takes more


@dataclass(frozen=True)
class Baseline:
    """What was on the GPUs before a job."""

    unexplained: dict[str, int] = field(default_factory=dict)  # bytes, by a device's name
    pids: tuple[int, ...] = ()

    @classmethod
    def of(cls, gpus: list[GpuStatus]) -> Baseline:
        parts = all_parts(gpus)
        sizes = {part.name: part.status["unexplained_memory_bytes"] for part in parts}
        return cls(
            {name: size for name, size in sizes.items() if size is not None},
            _pids(process for part in parts for process in part.processes),
        )


def find(
    job: Job, gpus: list[GpuStatus], own: list[Device], before: Baseline, is_alone: Callable[[], bool]
) -> list[Finding]:
    """What bears no job's name is blamed on this one only on its own GPUs, with no other job on the node."""
    own_names = {part.name for device in own for part in device.parts}

    def is_left(process: ProcessStatus, part: Device) -> bool:
        if process["pid"] is None or process["mps_server"] or process.get("pod_uid"):
            return False
        if owner := process.get("slurm_job"):
            return job.is_named(owner)
        is_new = part.name in own_names and process["pid"] not in before.pids
        return is_new and _uid(process["pid"]) == job.uid and is_alone()

    found = []
    for gpu in gpus:
        parts = Device(gpu).parts
        left = [process for part in parts for process in part.processes if is_left(process, part)]
        grown = sum(_growth(part, job, before) for part in parts if part.name in own_names)
        grown = grown if grown and is_alone() else 0
        if left or grown:
            size = grown + sum(process["memory_bytes"] or 0 for process in left)
            baseline = sum(before.unexplained.get(part.name, 0) for part in parts)
            found.append(Finding(LEFTOVER, Card.of(gpu), job.id, _pids(left), size, baseline))
    return found


def is_being_freed(sizes: Sequence[int]) -> bool:
    """It never grew, and still shrank in the second half of the watch."""
    return list(sizes) == sorted(sizes, reverse=True) and sizes[-1] < sizes[(len(sizes) - 1) // 2]


def remains(finding: Finding, gpus: list[GpuStatus]) -> bool:
    """Whether that is a leftover which is not yet known to be gone."""
    if finding.what != LEFTOVER or not finding.card or not (gpu := finding.card.find(gpus)):
        return False
    device = Device(gpu)
    return (
        sum(map(_orphaned, device.parts)) > finding.baseline + _NOISE
        or any(process["pid"] in finding.pids for process in device.processes)
        or gpu["state"] == "unknown"
    )


def _pids(processes: Iterable[ProcessStatus]) -> tuple[int, ...]:
    return tuple(sorted({process["pid"] for process in processes if process["pid"] is not None}))


def _orphaned(part: Device) -> int:
    """Beside a process, an MPS server included, unexplained memory may well be that one's."""
    return 0 if part.processes else part.status["unexplained_memory_bytes"] or 0


def _growth(part: Device, job: Job, before: Baseline) -> int:
    if part.name not in before.unexplained and _predates(part, job):
        return 0
    growth = _orphaned(part) - before.unexplained.get(part.name, 0)
    return growth if growth > _NOISE else 0


def _predates(part: Device, job: Job) -> bool:
    """Where no Prolog took a baseline, the daemon may still know that the memory is older than the job."""
    return job.started is not None and any(
        parse_time(condition["since"]) < job.started
        for condition in part.status["conditions"]
        if condition["reason"] == "memory_unaccounted"
    )


def _uid(pid: int) -> str | None:
    match = re.search(r"^Uid:\s+(\d+)", read_text(f"/proc/{pid}/status"), re.MULTILINE)
    return match[1] if match else None
