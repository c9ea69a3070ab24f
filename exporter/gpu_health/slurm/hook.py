"""The objects that a hook works with, and the questions that all three hooks ask about the node."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpu_health.common.errors import CannotTell
from gpu_health.model.status import Status
from gpu_health.slurm import gpu_count, slurm_conf
from gpu_health.slurm.exporter import Exporter
from gpu_health.slurm.job import Job, JobGpus, find_gpus_inside_job, find_job_gpus
from gpu_health.slurm.log import Log
from gpu_health.slurm.node import SlurmNode
from gpu_health.slurm.records import Records
from gpu_health.slurm.settings import HookSettings
from gpu_health.status import findings
from gpu_health.status.devices import Device
from gpu_health.status.findings import Finding

_CONTROLLER_TIMEOUT = 1.0  # seconds for the Slurm controller to answer, while a job waits to start


@dataclass
class Hook:
    """One run of a hook: its settings, the Slurm node, the exporter, the stored records and the log."""

    settings: HookSettings
    conf_in_files: slurm_conf.SlurmConf
    node: SlurmNode
    exporter: Exporter
    records: Records
    log: Log
    deadline: float  # the time on the monotonic clock at which the hook must stop checking the GPUs

    @cached_property
    def conf(self) -> slurm_conf.SlurmConf:
        """Returns Slurm's configuration of this node.

        If slurm.conf does not list the node, Slurm is asked for its Gres.
        """
        if self.conf_in_files.resources is None:
            try:
                return replace(self.conf_in_files, resources=self.node.read_state(_CONTROLLER_TIMEOUT).resources)
            except CannotTell as error:
                self.log.warning(f"could not get this node's Gres from Slurm: {error}")
        return self.conf_in_files

    @property
    def is_booting(self) -> bool:
        return time.clock_gettime(time.CLOCK_BOOTTIME) < self.settings.boot_grace

    def find_gpus(self, job: Job, status: Status, deadline: float) -> JobGpus:
        """Returns the GPUs that belong to the job."""
        # Slurm runs the hook inside the job if PrologFlags=RunInJob is set.
        if not job.uuids and self.exporter.is_inside_job:
            visible = self.exporter.get_local_status(deadline)
            if not visible["ready"]:
                raise CannotTell("NVML did not list the job's GPUs in time")
            if job_gpus := find_gpus_inside_job(job, visible["gpus"], self.conf):
                return job_gpus
        return find_job_gpus(job, status["gpus"], self.settings.numbering, self.conf)

    def faults(self, status: Status, devices: Sequence[Device] | None = None) -> list[Finding]:
        """Returns what makes the node unfit, or only what makes these devices unfit."""
        found = findings.faults(status, self.settings.fail_on, devices)
        # Inside a job's cgroup a broken driver shows no GPU at all, and then that fault is the only cause.
        if devices is None and (self._sees_every_gpu or not found) and self.misses_gpus(status):
            found.append(Finding("gpu_missing"))
        return list(dict.fromkeys(found))

    def misses_gpus(self, status: Status) -> bool:
        """Says whether the node shows fewer NVIDIA GPUs than Slurm has, or than the daemon expects."""
        if not status["gpus"]:
            return gpu_count.has_lost_all(status, self.conf)
        if findings.has_condition(status, "gpu_missing"):
            return True
        return self._sees_every_gpu and gpu_count.is_short(status, self.conf)

    @property
    def _sees_every_gpu(self) -> bool:
        """Says whether the status covers the whole node. Inside a job's cgroup, only the daemon's status does."""
        return self.exporter.daemon_has_answered or not self.exporter.is_inside_job

    def why_not_drain(self, status: Status, apply_boot_grace: bool = True) -> str:
        """Returns why the node must not be drained for the problems in this status, or "" if it may be drained."""
        if findings.is_paused(status):
            return "the exporter is paused"
        if not status["ready"]:
            return "the first poll of the GPUs has not finished"
        if not status["gpus"] and not self.misses_gpus(status):
            return "no NVIDIA GPU is known on this node"
        if apply_boot_grace and self.is_booting:
            return "the node is still booting"
        return ""

    def note_fault(self) -> None:
        """Records that a fault was seen now. Only the test before a resume needs this time."""
        if self.settings.require_pass or self.settings.repair:
            self.records.note_fault()
