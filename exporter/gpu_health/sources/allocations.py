"""Finds which pod or job each GPU is allocated to, whether or not the pod or job has opened the GPU."""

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

# The owners of each device. The key is the name that the source uses for the device, such as a UUID, a GPU's index, or
# "index.gpu_instance".
Allocations = dict[str, tuple[Owner, ...]]

# The target of a log link: /var/log/pods/NAMESPACE_NAME_UID/CONTAINER/0.log
_LOG_LINK_TARGET = re.compile(r"/([a-z0-9-]{1,63})_([a-z0-9.-]{1,253})_([0-9a-f-]{32,36})/[^/]+/[^/]+$")


def read_job_mapping(folder: Path) -> Allocations:
    """Reads a job mapping folder in dcgm-exporter's format: one file for each GPU, with one job on each line."""
    found = {}
    for name in filter(_MAPPING_FILE.fullmatch, os.listdir(folder)):
        lines = read_text(folder / name).splitlines()
        jobs = dict.fromkeys(printable(line.split()[0]) for line in lines if line.strip())
        found[name] = tuple(Owner(slurm_job=job) for job in jobs)[:MAX_JOBS_PER_FILE]
    return found


class AllocationSource:
    """Reads allocations at an interval. It reads on a thread, because a folder may be remote and the kubelet slow."""

    def __init__(self, read: Callable[[], Allocations], interval: float, timeout: float, on_change: Callable[[], None]):
        self._read, self._interval, self._timeout, self._on_change = read, interval, timeout, on_change
        self.allocations: Allocations = {}
        self.status: SourceStatus | None = None

    async def run(self) -> None:
        while True:
            reading = in_background(self._read)
            if not (await asyncio.wait([reading], timeout=self._timeout))[0]:
                self._update({}, SourceStatus(False, "the source does not answer"))
            try:
                self._update(await reading, SourceStatus(True))
            except OSError as error:
                self._update({}, SourceStatus(False, printable(error)))
            await asyncio.sleep(self._interval)

    def _update(self, allocations: Allocations, status: SourceStatus) -> None:
        if (allocations, status) != (self.allocations, self.status):
            self.allocations, self.status = allocations, status
            self._on_change()


def read_pods(folder: Path) -> Allocations:
    """Returns the node's pods by uid and by `namespace/name`, from the kubelet's links in /var/log/containers.

    A process's cgroup gives only the pod's uid, and the pod-resources API gives only the pod's name. A link's target
    has both, and can be read even if the log itself can't. If several pods have had the same name, as in a StatefulSet,
    the name means the newest pod.
    """
    found = []
    for link in folder.iterdir():
        with contextlib.suppress(OSError):  # The file may not be a link, or may have just been removed.
            if target := _LOG_LINK_TARGET.search(os.readlink(link)):
                namespace, name, uid = target.groups()
                found.append((link.lstat().st_mtime, Owner(pod_uid=uid, pod_namespace=namespace, pod_name=name)))
    found.sort(key=lambda dated: dated[0])
    return {key: (pod,) for _, pod in found for key in (pod.pod_uid, f"{pod.pod_namespace}/{pod.pod_name}")}
