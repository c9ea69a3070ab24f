"""A stand-in for Slurm's controller, which keeps the state of one node and lists the other nodes.

It follows Slurm 26.05: `update_node` and `validate_node_specs` in node_mgr.c, `_slurm_rpc_reboot_nodes` in proc_req.c,
`_node_needs_reboot` in power_save.c, and `run_health_check` in ping_nodes.c. A command that the stand-in does not know
raises an error, so that a new command of the hooks can't get a wrong answer unnoticed.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from tools.bench.slurm_node.programs import Refused

NAME = "n1"

Change = Literal["drained", "reason_changed", "resumed", "reboot_requested"]
_SQUEUE_ROWS = {"--format=%A": "{0.id}", "--format=%T": "{0.state}", "--format=%A %i %k": "{0.id} {0.id} {0.comment}"}


@dataclass
class Job:
    """A job that has one GPU of the node."""

    id: int
    slot: int
    state: Literal["RUNNING", "SUSPENDED", "COMPLETING"] = "RUNNING"
    has_steps: bool = False  # A job has no step during its Prolog and its Epilog.
    comment: str = "(null)"


class Slurmctld:
    """`on_command` is called just before a command changes the node. The methods that an admin uses do not call it."""

    def __init__(self, gpus: int, on_command: Callable[[Change], None]) -> None:
        self.jobs: list[Job] = []
        self.flags: set[str] = set()
        self.is_down = False
        self.reason, self._reason_time = "", 0
        self._boot_time = int(time.time()) - 3600
        self._gres, self._on_command = f"gpu:{gpus}", on_command
        self._other_nodes = ""

    def set_other_nodes(self, reasons: Sequence[str]) -> None:
        """Adds a node for each reason. The node is drained, unless its reason is empty."""
        since = int(time.time()) - 60
        rows = (
            f"{since}|idle+drain|{self._gres}|{why}" if why else f"Unknown|mixed|{self._gres}|none" for why in reasons
        )
        self._other_nodes = "".join(f"other{number}|{row}\n" for number, row in enumerate(rows))

    @property
    def takes_jobs(self) -> bool:
        return not (self.is_down or self.flags & {"drain", "not_responding"})

    @property
    def gets_health_checks(self) -> bool:
        return not self.flags & {"not_responding", "reboot_issued"}

    def drain(self, reason: str) -> None:
        self.flags.add("drain")
        self._set_reason(reason)

    def resume(self) -> None:
        """Resumes the node, which cancels a requested reboot. The node gets no job until slurmd has answered a ping."""
        self.flags = self.flags - {"drain", "reboot_requested", "reboot_issued"} | {"not_responding"}
        self.is_down, self.reason = False, ""

    def ping(self) -> None:
        self.flags.discard("not_responding")

    def issue_reboot(self) -> bool:
        """Issues the requested reboot if the node has no job, and returns whether it did."""
        if "reboot_requested" not in self.flags or self.jobs:
            return False
        self.flags = self.flags - {"reboot_requested"} | {"reboot_issued"}
        self.is_down = True
        self._set_reason(f"{self.reason} : reboot issued")
        return True

    def register(self) -> None:
        """Takes slurmd's registration after the reboot. The drain and its reason stay."""
        self.flags -= {"reboot_issued", "not_responding"}
        self.is_down, self._boot_time = False, int(time.time())

    def sinfo(self, arguments: Sequence[str]) -> str:
        row = f"{self._state()}|{self._gres}|{self.reason or 'none'}\n"
        match arguments[-1]:
            case "--Format=StateComplete:0|,Gres:0|,Reason:0":
                return row
            case "--Format=NodeList:0|,TimeStamp:0|,StateComplete:0|,Gres:0|,Reason:0":
                return f"{self._other_nodes}{NAME}|{self._reason_time if self.reason else 'Unknown'}|{row}"
        raise NotImplementedError(f"sinfo {arguments}")

    def squeue(self, arguments: Sequence[str]) -> str:
        row = _SQUEUE_ROWS[arguments[-1]]
        return "".join(f"{row.format(job)}\n" for job in self.jobs)

    def scontrol(self, arguments: Sequence[str]) -> str:
        values = dict(word.split("=", 1) for word in arguments if "=" in word)
        match [word for word in arguments if "=" not in word], values.get("State"):
            case ["listpids"], None:
                if not (rows := [f"{job.id} {job.id} batch 0 0\n" for job in self.jobs if job.has_steps]):
                    raise Refused("No job steps exist on this node.")
                return "".join(["PID JOBID STEPID LOCALID GLOBALID\n", *rows])
            case ["show", "node", _], None:
                reason = f"   Reason={self.reason} [root@{self._reason_time}]\n" if self.reason else ""
                state = f"   State={self._state().upper()}\n   BootTime={self._boot_time}\n"
                return f"NodeName={NAME}\n   Gres={self._gres}\n{state}{reason}"
            case ["reboot", _], None if values.keys() == {"Reason"}:
                if not self.flags & {"reboot_requested", "reboot_issued"}:  # Otherwise Slurm skips the node.
                    self._on_command("reboot_requested")
                    self.flags.add("reboot_requested")
                    self._set_reason(values["Reason"])
            case ["notify", job_id, _], None:
                self._running_job(job_id)
            case ["update"], None if values.keys() == {"JobId", "Comment"}:
                self._running_job(values["JobId"]).comment = values["Comment"]
            case ["update"], "DRAIN":
                self._on_command("reason_changed" if "drain" in self.flags else "drained")
                self.drain(values["Reason"])
            case ["update"], "RESUME":
                if not (self.is_down or self.flags & {"drain", "reboot_requested"}):
                    raise Refused("slurm_update error: Invalid node state specified")
                self._on_command("resumed")
                self.resume()
            case _:
                raise NotImplementedError(f"scontrol {arguments}")
        return ""

    def _running_job(self, job_id: str) -> Job:
        """Returns the job with this id. Slurm accepts no message and no comment for a job that has ended."""
        for job in self.jobs:
            if str(job.id) == job_id and job.state != "COMPLETING":
                return job
        raise Refused("Job/step already completing or completed")

    def _state(self) -> str:
        """Returns the node's state and its flags. A suspended job does not show in them."""
        jobs = {job.state for job in self.jobs}
        base = "down" if self.is_down else "mixed" if "RUNNING" in jobs else "idle"
        return "+".join([base, *["completing"] * ("COMPLETING" in jobs), *sorted(self.flags)])

    def _set_reason(self, reason: str) -> None:
        self.reason, self._reason_time = reason, int(time.time())
