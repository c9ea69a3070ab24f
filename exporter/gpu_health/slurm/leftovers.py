"""Finds leftovers: the processes and memory that a finished job has left on a GPU.

If the owner of a process or of memory is uncertain, the job is not blamed.
"""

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

_NOISE = 64 * MIB  # The used memory of an idle GPU varies by less than this, and a CUDA context takes more.


@dataclass(frozen=True)
class Baseline:
    """The memory and the processes that were on the GPUs before a job started."""

    unexplained: dict[str, int] = field(default_factory=dict)  # bytes used by no listed process, by device name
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
    job: Job, gpus: list[GpuStatus], job_devices: list[Device], before: Baseline, is_alone: Callable[[], bool]
) -> list[Finding]:
    """Returns a finding for each GPU on which the job has left processes or memory.

    The job id of some processes is unknown, and memory that belongs to no process never has a job id. Such processes
    and memory are blamed on this job only if they are on the job's own GPUs and no other job is on the node.
    """
    job_device_names = {part.name for device in job_devices for part in device.parts}

    def is_leftover(process: ProcessStatus, part: Device) -> bool:
        if process["pid"] is None or process["mps_server"] or process.get("pod_uid"):
            return False
        if owner := process.get("slurm_job"):
            return job.is_named(owner)
        is_new = part.name in job_device_names and process["pid"] not in before.pids
        return is_new and _uid(process["pid"]) == job.uid and is_alone()

    found = []
    for gpu in gpus:
        parts = Device(gpu).parts
        left = [process for part in parts for process in part.processes if is_leftover(process, part)]
        grown = sum(_growth(part, job, before) for part in parts if part.name in job_device_names)
        grown = grown if grown and is_alone() else 0
        if left or grown:
            size = grown + sum(process["memory_bytes"] or 0 for process in left)
            baseline = sum(before.unexplained.get(part.name, 0) for part in parts)
            found.append(Finding(LEFTOVER, Card.of(gpu), job.id, _pids(left), size, baseline))
    return found


def is_being_freed(sizes: Sequence[int]) -> bool:
    """Says whether the driver is still freeing a leftover, given its size at each check.

    That is so if the size never grew, and still shrank during the second half of the checks.
    """
    return list(sizes) == sorted(sizes, reverse=True) and sizes[-1] < sizes[(len(sizes) - 1) // 2]


def remains(finding: Finding, gpus: list[GpuStatus]) -> bool:
    """Says whether the finding is a leftover that is not yet known to be gone."""
    if finding.what != LEFTOVER or not finding.card or not (gpu := finding.card.find(gpus)):
        return False
    device = Device(gpu)
    return (
        sum(map(_ownerless_bytes, device.parts)) > finding.baseline + _NOISE
        or any(process["pid"] in finding.pids for process in device.processes)
        or gpu["state"] == "unknown"
    )


def _pids(processes: Iterable[ProcessStatus]) -> tuple[int, ...]:
    return tuple(sorted({process["pid"] for process in processes if process["pid"] is not None}))


def _ownerless_bytes(part: Device) -> int:
    """Returns the bytes of used memory that belong to no process.

    Returns 0 if the device has any process, even an MPS server, because the memory may belong to that process.
    """
    return 0 if part.processes else part.status["unexplained_memory_bytes"] or 0


def _growth(part: Device, job: Job, before: Baseline) -> int:
    """Returns by how many bytes the memory that belongs to no process grew during the job. Small growth counts as 0."""
    if part.name not in before.unexplained and _memory_predates_job(part, job):
        return 0
    growth = _ownerless_bytes(part) - before.unexplained.get(part.name, 0)
    return growth if growth > _NOISE else 0


def _memory_predates_job(part: Device, job: Job) -> bool:
    """Says whether the daemon saw memory that belongs to no process before the job started.

    This is needed when no Prolog has saved a baseline.
    """
    return job.started is not None and any(
        parse_time(condition["since"]) < job.started
        for condition in part.status["conditions"]
        if condition["reason"] == "memory_unaccounted"
    )


def _uid(pid: int) -> str | None:
    match = re.search(r"^Uid:\s+(\d+)", read_text(f"/proc/{pid}/status"), re.MULTILINE)
    return match[1] if match else None
