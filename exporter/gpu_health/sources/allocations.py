"""The names of the node's pods, from the links that the kubelet keeps in /var/log/containers.

A process's cgroup gives only its pod's uid, and the pod-resources API only names. A link's target has both, and is
there to read even where the log that it leads to is not.

Which pod or job has been given which GPU, whether or not it has opened it.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from gpu_health.common.files import read_text
from gpu_health.common.text import printable
from gpu_health.common.threads import in_background
from gpu_health.model.facts import Owner, SourceStatus

MAX_JOBS_PER_FILE = 256
_MAPPING_FILE = re.compile(r"\d{1,3}(\.\d{1,3})?|(GPU|MIG)-[0-9a-f-]{36}")

# By whatever name the source has for a device, such as its UUID, a GPU's index, or "index.gpu_instance".
Allocations = dict[str, tuple[Owner, ...]]


def read_job_mapping(folder: Path) -> Allocations:
    """dcgm-exporter's format: a file named after each GPU, with one job on each line."""
    found = {}
    for name in filter(_MAPPING_FILE.fullmatch, os.listdir(folder)):
        lines = read_text(folder / name).splitlines()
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


# /var/log/pods/NAMESPACE_NAME_UID/CONTAINER/0.log
_TARGET = re.compile(r"/([a-z0-9-]{1,63})_([a-z0-9.-]{1,253})_([0-9a-f-]{32,36})/[^/]+/[^/]+$")


def read_pods(folder: Path) -> Allocations:
    """By uid, and by `namespace/name`. A name that was used again, as a StatefulSet's is, means the newest pod."""
    found = []
    for link in folder.iterdir():
        with contextlib.suppress(OSError):  # it is no link, or has just gone
            if target := _TARGET.search(os.readlink(link)):
                namespace, name, uid = target.groups()
                found.append((link.lstat().st_mtime, Owner(pod_uid=uid, pod_namespace=namespace, pod_name=name)))
    found.sort(key=lambda dated: dated[0])
    return {key: (pod,) for _, pod in found for key in (pod.pod_uid, f"{pod.pod_namespace}/{pod.pod_name}")}
