"""Runs Slurm's commands, to read and change the state of this node.

All nodes of a cluster may run their health checks at the same time. So the hooks seldom run a command that loads the
data of other nodes.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import subprocess
import time
from typing import NamedTuple

from gpu_health.common.errors import BadSetting, CannotTell
from gpu_health.common.text import printable
from gpu_health.slurm.node_state import SINFO_FIELDS, SlurmNodeState
from gpu_health.slurm.settings import HookSettings

# The share of check-timeout that one Slurm command may take. With the default of 45 s, the check of the GPUs and three
# Slurm commands together stay within the 60 s that Slurm allows a health check.
_COMMAND_TIME_SHARE = 1 / 12
_SINFO = ("sinfo", "--all", "--noheader", "--Node")


class ListedNode(NamedTuple):
    """One node of the cluster."""

    name: str
    state: SlurmNodeState
    reason_time: int  # the Unix time at which the node got its reason, or 0


def _may_be_out_of_date(node_state: SlurmNodeState) -> bool:
    """Says whether sinfo's answer about one node must be confirmed.

    Slurm counts the CPUs in use again only now and then, such as when someone loads the whole cluster. Until then,
    sinfo shows MIXED instead of IDLE or DOWN for a node whose jobs have ended. That matters while a job is ending, and
    on a node that may be out of service, which always has a reason.
    """
    return "MIXED" in node_state.states and (bool(node_state.reason) or "COMPLETING" in node_state.states)


class SlurmNode:
    """Runs Slurm's commands for this node, each with a timeout."""

    def __init__(self, name: str, settings: HookSettings) -> None:
        self.name = name
        self.slurm_conf = settings.slurm_conf or os.environ.get("SLURM_CONF", "")
        self.deadline = math.inf  # No command runs past this time on the monotonic clock.
        self._timeout = settings.check_timeout * _COMMAND_TIME_SHARE
        self.environment = {"PATH": settings.path, "SLURMD_NODENAME": name}
        self.environment |= {"SLURM_CONF": self.slurm_conf} if self.slurm_conf else {}

    def read_state(self, timeout: float | None = None) -> SlurmNodeState:
        """Asks Slurm for the state of this node.

        sinfo is tried first, because `scontrol show node` loads the data of the whole cluster. scontrol is needed for a
        node that is in no partition, and for Slurm before 21.08.
        """
        with contextlib.suppress(BadSetting):
            node_state = self._ask_sinfo(self.name, timeout)
            if node_state and _may_be_out_of_date(node_state):
                # Given more than one name, sinfo loads the whole cluster.
                node_state = self._ask_sinfo(f"{self.name},{self.name}", timeout)
            if node_state:
                return node_state
        return SlurmNodeState.from_scontrol(self._output_of("scontrol", "show", "node", self.name, timeout=timeout))

    def list_nodes(self) -> list[ListedNode]:
        """Returns every node that is in a partition."""
        output = self._output_of(*_SINFO, f"--Format=NodeList:0|,TimeStamp:0|,{SINFO_FIELDS}")
        nodes = {}
        for name, reason_time, rest in re.findall(r"^([^|\n]+)\|([^|\n]*)\|(.*)", output, re.MULTILINE):
            if state := SlurmNodeState.from_sinfo(rest):
                nodes[name] = ListedNode(name, state, int(reason_time) if reason_time.isdecimal() else 0)
        return list(nodes.values())

    def has_booted_since_reason(self) -> bool:
        """Says whether, by Slurm's own records, the node booted after it got its reason."""
        output = self._output_of("scontrol", "show", "node", self.name)
        booted = re.search(r"\bBootTime=([0-9]+)", output)
        reason_set = re.search(r"^ +Reason=.*@([0-9]+)\]$", output, re.MULTILINE)
        return bool(booted and reason_set and int(booted[1]) > int(reason_set[1]))

    def jobs(self, state: SlurmNodeState) -> set[str]:
        """Returns the ids of the jobs on this node, including suspended jobs, which the node's state does not show.

        Before Slurm 23.11, `scontrol listpids` finds nothing on a dynamic node. The controller is asked there.
        """
        if not state.is_dynamic:
            return self.jobs_with_steps()
        return set(self._output_of("squeue", "--all", "--noheader", f"--nodelist={self.name}", "--format=%A").split())

    def has_any_job(self) -> bool:
        """Says whether the controller or the node's slurmstepd processes know of a job here, in whatever state."""
        states = self._output_of("squeue", "--all", "--noheader", f"--nodelist={self.name}", "--format=%T").split()
        return any(state != "PENDING" for state in states) or bool(self.jobs_with_steps())

    def jobs_with_steps(self) -> set[str]:
        """Returns the ids of the jobs that have steps on this node, by asking the node's slurmstepd processes."""
        listing = self._run("scontrol", "listpids").stdout  # The command fails if there is no job step.
        return set(re.findall(r"^-?[0-9]+ +([0-9]+) ", listing, re.MULTILINE))

    def names_of_this_host(self) -> list[str]:
        """Returns the node names that slurm.conf gives to this host. They may differ from the host name."""
        return self._run("scontrol", "show", "aliases").stdout.split()

    def update(self, *changes: str) -> None:
        self._output_of("scontrol", "update", f"NodeName={self.name}", *changes)

    def reboot(self, reason: str) -> None:
        self._output_of("scontrol", "reboot", f"Reason={reason}", self.name)

    def notify(self, job: str, message: str) -> None:
        """Shows a message where the job's srun or salloc runs, or in a running batch job's standard error."""
        self._output_of("scontrol", "notify", job, message)

    def comment_of(self, job: str) -> tuple[str, str]:
        """Returns the name by which this one job can be changed, and the job's Comment.

        The id of an array's last task also means the whole array, and the id of a heterogeneous job's first part means
        all parts. Their names, such as 4711_3 and 4711+0, do not.
        """
        output = self._output_of("squeue", "--all", "--noheader", "--states=all", f"--jobs={job}", "--format=%A %i %k")
        if not (found := re.search(rf"^{job} ({job}|[0-9]+[_+][0-9]+) (.*)", output, re.MULTILINE)):
            raise CannotTell("the controller does not list the job")
        return found[1], "" if found[2] == "(null)" else found[2]

    def set_comment(self, job: str, comment: str) -> None:
        """Sets a job's Comment. The controller refuses that for a job that has ended."""
        self._output_of("scontrol", "update", f"JobId={job}", f"Comment={comment}")

    def add_admin_comment(self, job: str, note: str) -> None:
        """Appends a note to a job's AdminComment.

        The Slurm controller accepts the change only for a job that is being requeued. For a job that has ended, the
        comment is changed in the accounting database.
        """
        if not self._run("scontrol", "update", f"JobId={job}", f"AdminComment+={note}").returncode:
            return
        # sacctmgr replaces the whole comment. Read the comment first, to keep the notes of the site and of other nodes.
        output = self._output_of(
            "sacct", f"--jobs={job}", "--allocations", "--noheader", "--parsable2", "--format=JobIDRaw,AdminComment"
        )
        # For a job array, sacct shows a row for every task.
        earlier = re.search(rf"^{job}\|(.*?)\n(?=\w+\||\Z)", output, re.MULTILINE | re.DOTALL)
        if not earlier:
            raise CannotTell("Slurm's accounting has no record of the job")
        if re.search(r"[\"'\\\n]", earlier[1]) or earlier[1] != earlier[1].lower():
            raise CannotTell("sacctmgr would change the capital letters, quotes or line breaks in the existing comment")
        if note not in earlier[1]:
            comment = ",".join(filter(None, [earlier[1], note]))
            self._output_of(
                "sacctmgr", "--immediate", "modify", "job", "where", f"JobId={job}", "set", f"AdminComment={comment}"
            )

    def _ask_sinfo(self, names: str, timeout: float | None) -> SlurmNodeState | None:
        done = self._run(*_SINFO, f"--nodes={names}", f"--Format={SINFO_FIELDS}", timeout=timeout)
        return SlurmNodeState.from_sinfo(done.stdout)

    def _output_of(self, *command: str, timeout: float | None = None) -> str:
        """Runs a Slurm command and returns its output. Raises CannotTell if the command fails."""
        done = self._run(*command, timeout=timeout)
        if done.returncode:
            output = done.stderr.strip() or done.stdout.strip()  # scontrol reports an unknown node on standard output.
            # After "RebootProgram isn't defined", scontrol adds a line that tells nothing.
            last_line = re.sub(r"\n.*Unspecified error$", "", output).rpartition("\n")[2]
            raise CannotTell(printable(last_line) or f"{command[0]} exited with {done.returncode}")
        return done.stdout

    def _run(self, *command: str, timeout: float | None = None) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                command,
                env=self.environment | {"SLURM_TIME_FORMAT": "%s"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=max(0, min(timeout or self._timeout, self.deadline - time.monotonic(), 86400)),
            )
        except subprocess.TimeoutExpired as error:
            raise CannotTell(f"{command[0]} did not end within {error.timeout:.0f} s") from None
        except OSError as error:
            raise BadSetting(f"{command[0]}: {error.strerror}; check `path` in the hooks' settings") from None
