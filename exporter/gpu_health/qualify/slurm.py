"""Asks Slurm whether `qualify` may use the GPUs: the node must be drained and empty, or the job must have them.

The functions here run Slurm's commands, and so they block.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from gpu_health.common.errors import CannotTell, UserError
from gpu_health.common.text import listed, printable
from gpu_health.model.status import GpuStatus
from gpu_health.slurm import slurm_conf
from gpu_health.slurm.conf_files import find_slurm_conf
from gpu_health.slurm.job import Job, find_gpus_inside_job, find_job_gpus
from gpu_health.slurm.node import SlurmNode
from gpu_health.slurm.node_state import SlurmNodeState
from gpu_health.slurm.settings import HookSettings

_DAEMONS = {"slurmd", "slurmstepd"}


class _Refused(CannotTell):
    """Slurm has answered, and its answer forbids the test."""


@dataclass(frozen=True)
class DrainedNode:
    """Permission to test all GPUs, because the Slurm node is drained and empty."""

    node: SlurmNode

    def new_job(self) -> str:
        """Returns a clause that names the jobs on the node, or "" if there are none.

        This does not ask Slurm's controller, so it can be called often.
        """
        with contextlib.suppress(UserError):
            if jobs := self.node.jobs_with_steps():
                return f"Slurm job {listed(sorted(jobs))} is on the node"
        return ""

    def back_in_service(self) -> str:
        """Says that the node is back in service, or returns "".

        An error also gives "", because a controller that does not answer starts no jobs either.
        """
        with contextlib.suppress(UserError):
            if _why_not_drained(self.node.read_state()):
                return "the Slurm node is back in service"
        return ""


@dataclass(frozen=True)
class InsideJob:
    """Permission to test the GPUs of the Slurm job in which `qualify` runs."""

    job: Job
    conf: slurm_conf.SlurmConf
    numbering: tuple[str, ...]

    def own_devices(self, visible: list[GpuStatus]) -> tuple[str, ...]:
        """Returns the UUIDs of the job's devices. Raises CannotTell unless they certainly belong to this job alone."""
        job, conf = self.job, self.conf
        allotment = find_gpus_inside_job(job, visible, conf) or find_job_gpus(job, visible, self.numbering, conf)
        if not allotment.is_certain:
            why = allotment.doubt or "not all of them can be identified on this node"
            raise CannotTell(f"it is not certain which GPUs belong to job {job.id}: {why}")
        return allotment.names


def claim(
    settings: HookSettings, variables: Mapping[str, str], cgroup_job: str, programs: Collection[str] | None
) -> DrainedNode | InsideJob | None:
    """Returns Slurm's permission to test the GPUs, or None if this is not a Slurm node.

    `programs` are the programs that run on the host, or None if they are hidden. Raises CannotTell if Slurm forbids the
    test or does not answer.
    """
    name = variables.get("SLURMD_NODENAME", "")
    is_node = bool(name or cgroup_job or _DAEMONS.intersection(programs or ()))
    if not (is_node or settings.slurm_conf or variables.get("SLURM_CONF") or find_slurm_conf("")):
        return None
    if settings.path == HookSettings.path:  # Unlike a hook, this command can use the caller's PATH too.
        settings = replace(settings, path=os.pathsep.join(filter(None, [settings.path, variables.get("PATH")])))
    host = socket.gethostname().partition(".")[0]
    try:
        node = SlurmNode(name or next(iter(SlurmNode(host, settings).names_of_this_host()), host), settings)
        job = _own_job(variables)
        if cgroup_job or (name and job.id and job.id in node.jobs_with_steps()):
            return _inside(replace(job, id=job.id or cgroup_job), node, settings, variables)
        state = node.read_state()
        jobs = node.jobs(state)
    except UserError as error:
        if cgroup_job or isinstance(error, _Refused):
            raise CannotTell(str(error)) from None
        if not is_node and programs is not None:
            return None  # The host has Slurm's commands, as a login node does, but no daemon that starts jobs.
        hint = "Set SLURMD_NODENAME to the node's name, or set the path to Slurm's commands in the --slurm.config file"
        raise CannotTell(f"Slurm doesn't say whether this node is drained: {error}. {hint}") from None
    if why := _why_not_drained(state) or (jobs and f"still has job {listed(sorted(jobs))}"):
        raise CannotTell(
            f"Slurm node {printable(node.name)} {why}. Run qualify on a node that is drained and empty, or in a job "
            "that has the GPUs"
        )
    return DrainedNode(node)


def _why_not_drained(state: SlurmNodeState) -> str:
    """Returns "" if the node is drained and empty, else why not. A node that is only down may come back by itself."""
    if "DRAIN" not in state.states:
        return "is not drained"
    return "still has jobs" if state.runs_jobs or "COMPLETING" in state.states else ""


def _own_job(variables: Mapping[str, str]) -> Job:
    """Returns the job in which this command runs, with the GPUs that Slurm gave it.

    Only Slurm's own variables are trusted, because CUDA_VISIBLE_DEVICES may come from a shell's profile.
    """
    given = variables.get("SLURM_STEP_GPUS") or variables.get("SLURM_JOB_GPUS", "")
    job = Job.from_environment({**variables, "SLURM_JOB_GPUS": given})
    if not given:
        return replace(job, numbers=(), uuids=())
    # Slurm gives UUIDs only for MIG instances. The UUID of a whole GPU must have been set by the user.
    is_slurms = len(job.uuids) == len(job.numbers) and all(uuid.startswith("MIG-") for uuid in job.uuids)
    return job if is_slurms else replace(job, uuids=())


def _inside(job: Job, node: SlurmNode, settings: HookSettings, variables: Mapping[str, str]) -> InsideJob:
    if not job.has_gpus:
        raise _Refused(f"Slurm has given this step of job {job.id} no GPU. Start qualify with srun --gpus")
    conf = slurm_conf.read(node.slurm_conf, node.name)
    if conf.resources is None:
        conf = replace(conf, resources=node.read_state().resources)
    if job.uses_mps or variables.get("SLURM_SHARDS_ON_NODE") or conf.shares_gpus:
        raise _Refused(
            "this node shares its GPUs by shards or MPS, so other jobs may use the same GPUs. Drain the node"
        )
    return InsideJob(job, conf, settings.numbering)
