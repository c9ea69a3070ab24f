"""Which pod or job has been given which GPU, whether or not it has opened it."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Callable
from pathlib import Path

from gpu_health.model.facts import Owner, SourceStatus
from gpu_health.sources.files import read_text
from gpu_health.text import printable
from gpu_health.threads import in_background

MAX_JOBS_PER_FILE = 256
_MAPPING_FILE = re.compile(r"\d{1,3}(\.\d{1,3})?|(GPU|MIG)-[0-9a-f-]{36}")

# By whatever name the source has for a device, such as its UUID, a GPU's index, or "index.gpu_instance".
Allocations = dict[str, tuple[Owner, ...]]


def read_job_mapping(folder: Path) -> Allocations:
    """dcgm-exporter's format: a file named after each GPU, with one job on each line."""
    found = {}
    for name in filter(_MAPPING_FILE.fullmatch, os.listdir(folder)):
        lines = read_text(folder / name).removeprefix("\ufeff").splitlines()
        jobs = dict.fromkeys(printable(line.split()[0]) for line in lines if line.strip())
        found[name] = tuple(Owner(slurm_job=job) for job in jobs)[:MAX_JOBS_PER_FILE]
    return found


class AllocationSource:
    """Reads on a thread, since the folder may be remote and the kubelet slow."""

    def __init__(self, read: Callable[[], Allocations], interval: float, timeout: float, on_change: Callable[[], None]):
        self._read, self._interval, self._timeout, self._on_change = read, interval, timeout, on_change
        self.allocations: Allocations = {}
        self.status: SourceStatus | None = None

    async def run(self) -> None:
        while True:
            reading = in_background(self._read)
            if not (await asyncio.wait([reading], timeout=self._timeout))[0]:
                self._update({}, SourceStatus(False, "it does not answer"))
            try:
                self._update(await reading, SourceStatus(True))
            except OSError as error:
                self._update({}, SourceStatus(False, printable(error)))
            await asyncio.sleep(self._interval)

    def _update(self, allocations: Allocations, status: SourceStatus) -> None:
        if (allocations, status) != (self.allocations, self.status):
            self.allocations, self.status = allocations, status
            self._on_change()
