"""The objects that a hook works with, and the steps that all three hooks share, such as draining the node."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gpu_health.common.errors import CannotTell
from gpu_health.model.status import Status
from gpu_health.slurm import slurm_conf
from gpu_health.slurm.exporter import Exporter
from gpu_health.slurm.job import Job, JobGpus, find_gpus_inside_job, find_job_gpus
from gpu_health.slurm.log import Log
from gpu_health.slurm.node import SlurmNode, SlurmNodeState, drain_reason, from_reason
from gpu_health.slurm.records import Records
from gpu_health.slurm.settings import HookSettings
from gpu_health.status import findings
from gpu_health.status.findings import Card, Finding
from gpu_health.status.resume_rules import Drain

_CONTROLLER_TIMEOUT = 1.0  # seconds for the Slurm controller to answer, while a job waits to start
_LOCK_WAIT = 2.0


@dataclass
class Hook:
    """One run of a hook: its settings, the Slurm node, the exporter, the stored records and the log."""

    settings: HookSettings
    node: SlurmNode
    exporter: Exporter
    records: Records
    log: Log
    started: float = field(default_factory=time.monotonic)

    @cached_property
    def conf(self) -> slurm_conf.SlurmConf:
        """Returns Slurm's configuration of this node.

        If slurm.conf does not list the node, Slurm is asked for its Gres.
        """
        conf = slurm_conf.read(self.node.slurm_conf, self.node.name)
        if conf.resources is None:
            try:
                return replace(conf, resources=self.node.read_state(_CONTROLLER_TIMEOUT).resources)
            except CannotTell as error:
                self.log.warning(f"could not get this node's Gres from Slurm: {error}")
        return conf

    def find_status_and_gpus(self, job: Job, deadline: float) -> tuple[Status, JobGpus]:
        """Returns the node's status, and the GPUs that belong to the job."""
        status = self.exporter.get_status(deadline)
        # Slurm runs the hook inside the job if PrologFlags=RunInJob is set.
        if not job.uuids and self.exporter.is_inside_job:
            visible = self.exporter.get_local_status(deadline)
            if not visible["ready"]:
                raise CannotTell("NVML did not list the job's GPUs in time")
            if job_gpus := find_gpus_inside_job(job, visible["gpus"], self.conf):
                return status, job_gpus
        return status, find_job_gpus(job, status["gpus"], self.settings.numbering, self.conf)

    def why_not_drain(self, status: Status, apply_boot_grace: bool = True) -> str:
        """Returns why the node must not be drained for the problems in this status, or "" if it may be drained."""
        if findings.is_paused(status):
            return "the exporter is paused"
        if not status["gpus"] and not self.has_lost_all_gpus(status):
            return "no NVIDIA GPU is known on this node"
        if not status["ready"]:
            return "the first poll of the GPUs has not finished"
        if apply_boot_grace and time.clock_gettime(time.CLOCK_BOOTTIME) < self.settings.boot_grace:
            return "the node is still booting"
        return ""

    def has_lost_all_gpus(self, status: Status) -> bool:
        """Says whether the node should have NVIDIA GPUs but shows none.

        Slurm's configuration must agree that the node has such GPUs. The setting expect.gpus is not enough, because
        nodes without GPUs, or with another vendor's GPUs, may share a config file that sets it.
        """
        if status["gpus"] or status["fit"] is not False:
            return False
        return self.conf.resources is not None and not self.has_no_nvidia_gpu_in_slurm()

    def has_no_nvidia_gpu_in_slurm(self) -> bool:
        """Says whether Slurm is known to give this node no GPU, or only the GPUs of another vendor."""
        resources = self.conf.resources
        return self.conf.has_other_vendor or (resources is not None and not slurm_conf.count_gpus(resources))

    def drain_by_hooks(self, node_state: SlurmNodeState) -> Drain | None:
        """Returns the drain that the hooks made, or None if the node has no such drain.

        If no saved record matches the node's drain reason, the findings are read from the text of the reason.
        """
        if not node_state.is_drained_by_hooks:
            return None
        if (saved := self.records.drain()) and node_state.reason in saved.reasons:
            return saved
        from_text = tuple(from_reason(node_state.reason))
        return Drain(from_text, from_text)

    def note_fault(self) -> None:
        """Records that a fault was seen now. Only `require-pass` needs this time."""
        if self.settings.require_pass:
            self.records.note_fault()

    def add_findings(self, found: Sequence[Finding], status: Status) -> None:
        """Drains the node, and adds these findings to those that the drain reason already names."""
        self.note_fault()
        with self.records.lock("drain", _LOCK_WAIT):
            node_state = self.node.read_state()
            earlier = self.drain_by_hooks(node_state) or Drain()
            self.drain(node_state, earlier, [*earlier.current, *found], status)

    def replace_findings(
        self, before: SlurmNodeState, found: Sequence[Finding], status: Status, note: str = ""
    ) -> None:
        """Drains the node with a reason that names only these findings.

        `before` is the node's state when this hook started. Nothing changes if another hook has changed the reason
        since then, because that hook's information is newer than `status`.
        """
        with self.records.lock("drain", _LOCK_WAIT):
            node_state = self.node.read_state()
            if node_state.is_taken or node_state.reason == before.reason:
                self.drain(node_state, self.drain_by_hooks(node_state) or Drain(), found, status, note)

    def drain(
        self, node_state: SlurmNodeState, earlier: Drain, found: Sequence[Finding], status: Status, note: str = ""
    ) -> None:
        """Saves the drain's record, and sets the drain reason in Slurm. The caller must hold the drain lock.

        Nothing changes if someone else has taken the node out of service.
        """
        reason = drain_reason(found, note)
        if node_state.is_taken:
            self.log.info(f"keeping the reason {node_state.reason!r}, which someone else set, instead of {reason!r}")
            return
        drain = Drain(
            tuple(dict.fromkeys([*earlier.findings, *found])),
            tuple(dict.fromkeys(found)),
            earlier.cards or tuple(Card.of(gpu) for gpu in status["gpus"] if gpu["uuid"]),
            tuple(dict.fromkeys(filter(None, [reason, node_state.reason]))),
        )
        if not earlier.findings:
            self.records.required_test.forget()
        if drain != earlier:
            self.records.save_drain(drain)
        if reason != node_state.reason:
            self.node.update("State=DRAIN", f"Reason={reason}")
            self.log.warning(f"drained {self.node.name}: {reason}")

    def resume(self, before: SlurmNodeState) -> None:
        """Resumes the node, if its state allows that and its drain reason is still the same as in `before`."""
        with self.records.lock("drain", _LOCK_WAIT):
            node_state = self.node.read_state()
            if node_state.may_resume and node_state.reason == before.reason:
                self.node.update("State=RESUME")
                self.records.forget_drain()
                self.log.warning(f"resumed {self.node.name}, which was drained with the reason: {node_state.reason}")
