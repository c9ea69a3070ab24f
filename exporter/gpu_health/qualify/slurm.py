"""On a Slurm node, GPUs are ours only while it is drained and empty, or inside the job that has them.

All of this runs Slurm's commands, and so blocks.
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
from gpu_health.slurm.job import Job, allot, allot_inside_job
from gpu_health.slurm.node import SlurmNode, SlurmNodeState
from gpu_health.slurm.settings import HookSettings

_DAEMONS = {"slurmd", "slurmstepd"}


class _Refused(CannotTell):
    """Slurm has answered, and the answer is no."""


@dataclass(frozen=True)
class DrainedNode:
    node: SlurmNode

    def new_job(self) -> str:
        """Asks only this node, so it can be asked often."""
        with contextlib.suppress(UserError):
            if jobs := self.node.jobs_with_steps():
                return f"Slurm job {listed(sorted(jobs))} is on the node"
        return ""

    def back_in_service(self) -> str:
        """A controller that doesn't answer starts no jobs either."""
        with contextlib.suppress(UserError):
            if _why_not_ours(self.node.standing()):
                return "Slurm has the node back in service"
        return ""


@dataclass(frozen=True)
class InsideJob:
    job: Job
    conf: slurm_conf.SlurmConf
    numbering: tuple[str, ...]

    def own_devices(self, visible: list[GpuStatus]) -> tuple[str, ...]:
        """Their UUIDs. Raises CannotTell unless they are certainly the job's alone."""
        job, conf = self.job, self.conf
        allotment = allot_inside_job(job, visible, conf) or allot(job, visible, self.numbering, conf)
        if not allotment.is_certain:
            why = allotment.doubt or "the node doesn't show them all"
            raise CannotTell(f"it is not certain which GPUs are job {job.id}'s: {why}")
        return allotment.names


def claim(
    settings: HookSettings, variables: Mapping[str, str], cgroup_job: str, programs: Collection[str] | None
) -> DrainedNode | InsideJob | None:
    """None if this is no Slurm node. `programs` are the host's; None if they are hidden. Raises CannotTell."""
    name = variables.get("SLURMD_NODENAME", "")
    is_node = bool(name or cgroup_job or _DAEMONS.intersection(programs or ()))
    usual = (f"{folder}/slurm.conf" for folder in slurm_conf.USUAL_FOLDERS)
    if not (is_node or settings.slurm_conf or variables.get("SLURM_CONF") or any(map(os.path.exists, usual))):
        return None
    if settings.path == HookSettings.path:  # unlike a hook, we have the caller's path too
        settings = replace(settings, path=os.pathsep.join(filter(None, [settings.path, variables.get("PATH")])))
    host = socket.gethostname().partition(".")[0]
    try:
        node = SlurmNode(name or next(iter(SlurmNode(host, settings).names_of_this_host()), host), settings)
        job = _own_job(variables)
        if cgroup_job or (name and job.id and job.id in node.jobs_with_steps()):
            return _inside(replace(job, id=job.id or cgroup_job), node, settings, variables)
        standing, jobs = node.standing(), node.jobs_with_steps()
    except UserError as error:
        if cgroup_job or isinstance(error, _Refused):
            raise CannotTell(str(error)) from None
        if not is_node and programs is not None:
            return None  # it has Slurm's commands, as a login node does, and nothing that could start a job
        hint = "SLURMD_NODENAME gives the node's name, and --slurm.config the path to Slurm's commands"
        raise CannotTell(f"Slurm doesn't say whether this node is drained: {error}. {hint}") from None
    if why := _why_not_ours(standing) or (jobs and f"still has job {listed(sorted(jobs))}"):
        raise CannotTell(
            f"Slurm node {printable(node.name)} {why}. Run it on a node that is drained and empty, or in a job that "
            "has the GPUs"
        )
    return DrainedNode(node)


def _why_not_ours(standing: SlurmNodeState) -> str:
    """A node that is only down may come back by itself."""
    if "DRAIN" not in standing.states:
        return "is not drained"
    return "still has jobs" if standing.runs_jobs or "COMPLETING" in standing.states else ""


def _own_job(variables: Mapping[str, str]) -> Job:
    """Only Slurm's own variables say what it gave: CUDA_VISIBLE_DEVICES may be from a shell's profile."""
    given = variables.get("SLURM_STEP_GPUS") or variables.get("SLURM_JOB_GPUS", "")
    job = Job.from_environment({**variables, "SLURM_JOB_GPUS": given})
    if not given:
        return replace(job, numbers=(), uuids=())
    # Slurm gives UUIDs for MIG instances. A GPU's can only be the user's own choice.
    is_slurms = len(job.uuids) == len(job.numbers) and all(uuid.startswith("MIG-") for uuid in job.uuids)
    return job if is_slurms else replace(job, uuids=())


def _inside(job: Job, node: SlurmNode, settings: HookSettings, variables: Mapping[str, str]) -> InsideJob:
    if not job.has_gpus:
        raise _Refused(f"Slurm has given this step of job {job.id} no GPU. Start it with srun --gpus")
    conf = slurm_conf.read(node.slurm_conf, node.name)
    if conf.resources is None:
        conf = replace(conf, resources=node.standing().resources)
    if job.uses_mps or variables.get("SLURM_SHARDS_ON_NODE") or conf.shares_gpus:
        raise _Refused("this node shares its GPUs by shards or MPS, so other jobs may get them too. Drain it instead")
    return InsideJob(job, conf, settings.numbering)
