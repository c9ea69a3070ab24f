"""What Slurm, the nodes and the log say about a job."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gpu_health.doctor.job_log import ReportedErrors
from gpu_health.model.history import FleetHistoryDocument

_STATES_OF_A_GOOD_END = ("COMPLETED",)
# The states of a job that has not ended. A job that is COMPLETING has ended, but Slurm does not show how yet.
_STATES_BEFORE_THE_END = (
    "PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "REQUEUE_HOLD", "REQUEUE_FED",
    "RESV_DEL_HOLD", "SPECIAL_EXIT",
)  # fmt: skip


@dataclass(frozen=True)
class JobRecord:
    """Slurm's record of a job, of one task of an array, or of one part of a heterogeneous job. Unknowns are empty."""

    raw_id: str  # the number by which the nodes know the job
    state: str = ""
    array_id: str = ""
    task: str = ""
    het_id: str = ""  # the raw id of the first part of a heterogeneous job
    sluid: str = ""
    reason: str = ""
    node_list: str = ""  # in Slurm's syntax, such as gpu[01-04]
    node_count: int = 0
    partitions: str = ""
    start: float | None = None  # Unix time
    end: float | None = None
    exit_status: int = 0
    signal: int = 0
    restarts: int = 0
    name: str = ""
    user: str = ""
    work_dir: str = ""
    # The patterns of the files for standard output and standard error. None means that Slurm does not say.
    log_patterns: tuple[str, ...] | None = None

    @property
    def id(self) -> str:
        """Returns the id by which the user knows the job."""
        return f"{self.array_id}_{self.task}" if self.task else self.het_id or self.raw_id

    @property
    def has_ended(self) -> bool:
        return self.state not in _STATES_BEFORE_THE_END

    @property
    def has_died(self) -> bool:
        return self.has_ended and self.state not in _STATES_OF_A_GOOD_END


class Run(NamedTuple):
    """One run of a job. Only a heterogeneous job has more than one part."""

    parts: tuple[JobRecord, ...]
    # The job's latest record, if Slurm requeued the job after this run. If Slurm has kept no record of the run itself,
    # `parts` knows neither the nodes nor the times.
    requeued_as: JobRecord | None = None

    @property
    def main(self) -> JobRecord:
        """Returns the part that shows best how the run ended."""
        return next((part for part in self.parts if part.state not in ("COMPLETED", "CANCELLED")), self.parts[0])


class SlurmNode(NamedTuple):
    """A node as Slurm lists it."""

    name: str
    address: str
    has_gpus: bool = False
    is_out_of_service: bool = False


class Logs(NamedTuple):
    """What the job's logs show."""

    paths: tuple[str, ...] = ()
    reported: ReportedErrors = ReportedErrors(())
    problems: tuple[str, ...] = ()  # sentences that say which logs were not read, and why


class Inquiry(NamedTuple):
    """Everything that was found out about one run."""

    run: Run
    nodes: tuple[SlurmNode, ...]  # the nodes on which the job is known to have run
    history: FleetHistoryDocument | None  # None if no such node is known
    logs: Logs = Logs()
    may_lack_nodes: bool = False  # whether the job may also have run on other nodes
