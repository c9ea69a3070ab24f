"""What the Slurm hooks tell the daemon about a job, so that the daemon knows whose GPU it was."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gpu_health.model.facts import NODE


@dataclass(frozen=True)
class StopCause:
    """A reason why the Prolog did not let a job start."""

    reason: str
    address: str = NODE
    message: str = ""


@dataclass(frozen=True)
class JobNotice:
    """One notice. The names of the fields are keys in a stored file."""

    # "prolog" and "epilog" say that the hook has begun. "stopped" says that the Prolog did not let the job start.
    kind: Literal["prolog", "stopped", "epilog"]
    job: str
    boot_id: str
    at: float  # on the monotonic clock
    sluid: str = ""  # the name that the job has in cgroups since Slurm 26.05
    gpus: tuple[str, ...] = ()  # the PCI addresses of the GPUs that the job has, or may have
    is_certain: bool = False  # whether the job has all of these GPUs
    count: int = 0  # how many GPUs Slurm gave the job
    is_shared: bool = False  # whether other jobs may have parts of the job's GPUs, as under MIG, MPS or shards
    causes: tuple[StopCause, ...] = ()
