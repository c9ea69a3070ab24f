"""What a hook works with, and the steps that the three have in common."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpu_health.common.errors import CannotTell
from gpu_health.model.status import Status
from gpu_health.slurm import job as numbering
from gpu_health.slurm import slurm_conf
from gpu_health.slurm.exporter import Exporter
from gpu_health.slurm.job import Job, JobGpus
from gpu_health.slurm.log import Log
from gpu_health.slurm.node import SlurmNode, SlurmNodeState, drain_reason, from_reason
from gpu_health.slurm.records import Records
from gpu_health.slurm.settings import HookSettings
from gpu_health.status import findings
from gpu_health.status.findings import Card, Finding
from gpu_health.status.resume_rules import Drain

_QUICK_ANSWER = 1.0  # what the controller gets while a job waits to start
_LOCK_WAIT = 2.0


@dataclass
class Hook:
    settings: HookSettings
    node: SlurmNode
    exporter: Exporter
    records: Records
    log: Log
    started: float = field(default_factory=time.monotonic)

    @cached_property
    def conf(self) -> slurm_conf.SlurmConf:
        conf = slurm_conf.read(self.node.slurm_conf, self.node.name)
        if conf.resources is None:
            try:
                return replace(conf, resources=self.node.standing(_QUICK_ANSWER).resources)
            except CannotTell as error:
                self.log.warning(f"this node's resources are not known: {error}")
        return conf

    def look_for(self, job: Job, deadline: float) -> tuple[Status, JobGpus]:
        """The node's status, and which of its GPUs are the job's."""
        status = self.exporter.look(deadline)
        if not job.uuids and self.exporter.is_inside_job:  # PrologFlags=RunInJob
            visible = self.exporter.look_from_here(deadline)
            if not visible["ready"]:
                raise CannotTell("NVML did not say in time which GPUs are the job's")
            if allotment := numbering.allot_inside_job(job, visible["gpus"], self.conf):
                return status, allotment
        return status, numbering.allot(job, status["gpus"], self.settings.numbering, self.conf)

    def why_not_drain(self, status: Status, heed_boot: bool = True) -> str:
        """Empty if what is wrong in that status is worth a drain."""
        if findings.is_paused(status):
            return "the exporter is paused"
        if not status["gpus"] and not self.has_lost_all(status):
            return "no NVIDIA GPU is known on this node"
        if not status["ready"]:
            return "the first poll is not over"
        if heed_boot and time.clock_gettime(time.CLOCK_BOOTTIME) < self.settings.boot_grace:
            return "the node is still booting"
        return ""

    def has_lost_all(self, status: Status) -> bool:
        """Nodes without GPUs, or with another maker's, may share a config that sets expect.gpus."""
        if status["gpus"] or status["fit"] is not False:
            return False
        return slurm_conf.count_gpus(self.conf.resources) > 0 and not self.conf.has_other_vendor

    def our_drain(self, standing: SlurmNodeState) -> Drain | None:
        if not standing.is_ours:
            return None
        if (saved := self.records.drain()) and standing.reason in saved.reasons:
            return saved
        named = tuple(from_reason(standing.reason))
        return Drain(named, named)

    def note_fault(self) -> None:
        if self.settings.require_pass:
            self.records.note_fault()

    def add_findings(self, found: Sequence[Finding], status: Status) -> None:
        """Drains the node for these too."""
        self.note_fault()
        with self.records.lock("drain", _LOCK_WAIT):
            standing = self.node.standing()
            earlier = self.our_drain(standing) or Drain()
            self.drain(standing, earlier, [*earlier.current, *found], status)

    def replace_findings(
        self, before: SlurmNodeState, found: Sequence[Finding], status: Status, note: str = ""
    ) -> None:
        """Unless the reason is no longer that of `before`: then someone knows more than that status does."""
        with self.records.lock("drain", _LOCK_WAIT):
            standing = self.node.standing()
            if standing.is_taken or standing.reason == before.reason:
                self.drain(standing, self.our_drain(standing) or Drain(), found, status, note)

    def drain(
        self, standing: SlurmNodeState, earlier: Drain, found: Sequence[Finding], status: Status, note: str = ""
    ) -> None:
        reason = drain_reason(found, note)
        if standing.is_taken:
            self.log.info(f"leaving the reason {standing.reason!r} in place of {reason!r}")
            return
        drain = Drain(
            tuple(dict.fromkeys([*earlier.findings, *found])),
            tuple(dict.fromkeys(found)),
            earlier.cards or tuple(Card.of(gpu) for gpu in status["gpus"] if gpu["uuid"]),
            tuple(dict.fromkeys(filter(None, [reason, standing.reason]))),
        )
        if not earlier.findings:
            self.records.trials.forget()
        if drain != earlier:
            self.records.save_drain(drain)
        if reason != standing.reason:
            self.node.update("State=DRAIN", f"Reason={reason}")
            self.log.warning(f"drained {self.node.name}: {reason}")

    def resume(self, before: SlurmNodeState) -> None:
        with self.records.lock("drain", _LOCK_WAIT):
            standing = self.node.standing()
            if standing.may_resume and standing.reason == before.reason:
                self.node.update("State=RESUME")
                self.records.forget_drain()
                self.log.warning(f"resumed {self.node.name}, which had: {standing.reason}")
