"""Reads and changes this node's state in Slurm, and writes and parses the drain reason.

Every query asks only about this node, because all nodes of a cluster run their health checks at the same time.
"""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass

from gpu_health.common.errors import BadSetting, CannotTell
from gpu_health.common.text import printable
from gpu_health.slurm.settings import HookSettings
from gpu_health.slurm.slurm_conf import Resource, parse_resources
from gpu_health.status.findings import LEFTOVER, SEPARATOR, Card, Finding, describe

# The hooks mark both ends of a drain reason. If an admin adds text at either end, the drain becomes the admin's, and
# the hooks leave it alone.
_OPENING, _CLOSING = "gpu-health: ", " (auto)"
_NOTE = "not resumed: "
_LEFTOVER_TEXT = re.compile(r"job (\S+) left (?:pid ([0-9 ]+)|([0-9]{1,9}) MiB)")
_IN_SERVICE = {"IDLE", "MIXED", "ALLOCATED", "COMPLETING", "RESERVED", "PLANNED", "CLOUD", "DYNAMIC_NORM"}
# The share of check-timeout that one Slurm command may take. With the default of 45 s, the check of the GPUs and three
# Slurm commands together stay within the 60 s that Slurm allows a health check.
_COMMAND_TIME_SHARE = 1 / 12
_SINFO_FIELDS = "StateComplete:0|,Gres:0|,Reason:0"  # With a width of 0, sinfo does not shorten a field.


def drain_reason(findings: Iterable[Finding], note: str = "") -> str:
    """Returns the drain reason that names these findings. `note` says why the node is not resumed."""
    return _OPENING + SEPARATOR.join(filter(None, [describe(findings), note and _NOTE + note])) + _CLOSING


def is_reason_from_hooks(reason: str) -> bool:
    return reason.startswith(_OPENING) and reason.endswith(_CLOSING)


def from_reason(reason: str) -> list[Finding]:
    """Parses a drain reason that the hooks wrote, and returns its findings.

    This is needed when the node has no saved record of the drain. A part of the reason that names no GPU, or that does
    not list all of its GPUs, becomes a finding about the whole node.
    """
    found = []
    for part in reason[len(_OPENING) : -len(_CLOSING)].partition(SEPARATOR + _NOTE)[0].split(SEPARATOR):
        named, _, what = part.rpartition(": ")
        labels = re.split(r", | and ", named.removeprefix("GPU "))
        if not named.startswith("GPU ") or labels[-1].endswith(" more"):
            found.append(Finding(what))
        elif left := _LEFTOVER_TEXT.fullmatch(what):
            pids = tuple(int(pid[:9]) for pid in (left[2] or "").split())
            found.append(Finding(LEFTOVER, Card(labels[0]), left[1], pids, int(left[3] or 0) << 20))
        else:
            found += [Finding(name, Card(label)) for label in labels for name in what.split(", ")]
    return found


@dataclass(frozen=True)
class SlurmNodeState:
    """What Slurm reports about a node: its state flags, the reason why it is out of service, and its Gres."""

    states: frozenset[str]
    reason: str = ""
    resources: tuple[Resource, ...] = ()

    @classmethod
    def from_sinfo(cls, output: str) -> SlurmNodeState | None:
        if not (row := re.match(r"([\w+]+)\|([^|\n]*)\|(.*)", output)):
            return None
        reason = row[3].strip()
        return cls(frozenset(row[1].upper().split("+")), "" if reason == "none" else reason, parse_resources(row[2]))

    @classmethod
    def from_scontrol(cls, output: str) -> SlurmNodeState:
        if not (state := re.search(r"^ +State=(\S+)", output, re.MULTILINE)):
            raise CannotTell("scontrol shows no state for this node")
        reason = re.search(r"^ +Reason=(.*?)(?: \[[^\[\]]*@[^\[\]]*\])?$", output, re.MULTILINE)
        gres = re.search(r"^ +Gres=(\S+)", output, re.MULTILINE)
        return cls(
            frozenset(state[1].split("+")), reason[1] if reason else "", parse_resources(gres[1] if gres else "")
        )

    @property
    def is_drained_by_hooks(self) -> bool:
        """Says whether the hooks drained the node, and the reason still has their marks at both ends."""
        return "DRAIN" in self.states and is_reason_from_hooks(self.reason)

    @property
    def is_taken(self) -> bool:
        """Says whether someone other than the hooks has taken the node out of service."""
        return not self.is_drained_by_hooks and bool(self.reason or self.states & {"DRAIN", "DOWN", "FAIL"})

    @property
    def may_resume(self) -> bool:
        """Says whether the hooks may resume the node.

        The hooks' own drain must be all that keeps the node out of service, because RESUME would also clear a DOWN
        state or cancel a reboot.
        """
        return self.is_drained_by_hooks and self.states - {"DRAIN"} <= _IN_SERVICE

    @property
    def runs_jobs(self) -> bool:
        """Says whether jobs are running on the node. Jobs that are completing or suspended do not count."""
        return bool(self.states & {"MIXED", "ALLOCATED"})


class SlurmNode:
    """Runs Slurm's commands for this node, each with a timeout."""

    def __init__(self, name: str, settings: HookSettings) -> None:
        self.name = name
        self.slurm_conf = settings.slurm_conf or os.environ.get("SLURM_CONF", "")
        self._timeout = settings.check_timeout * _COMMAND_TIME_SHARE
        self.environment = {"PATH": settings.path} | ({"SLURM_CONF": self.slurm_conf} if self.slurm_conf else {})

    def read_state(self, timeout: float | None = None) -> SlurmNodeState:
        """Asks Slurm for the state of this node.

        sinfo is tried first, because `scontrol show node` loads the data of the whole cluster. scontrol is needed for a
        node that is in no partition, and for Slurm before 21.08.
        """
        flags = ("--all", "--noheader", "--Node", f"--nodes={self.name}", f"--Format={_SINFO_FIELDS}")
        with contextlib.suppress(BadSetting):
            if node_state := SlurmNodeState.from_sinfo(self._run("sinfo", *flags, timeout=timeout).stdout):
                return node_state
        return SlurmNodeState.from_scontrol(self._output_of("scontrol", "show", "node", self.name, timeout=timeout))

    def jobs_with_steps(self) -> set[str]:
        """Returns the ids of the jobs that have steps on this node, by asking the node's slurmstepd processes.

        The result includes suspended jobs, which the node's state does not show.
        """
        listing = self._run("scontrol", "listpids").stdout  # The command fails if there is no job step.
        return set(re.findall(r"^-?[0-9]+ +([0-9]+) ", listing, re.MULTILINE))

    def names_of_this_host(self) -> list[str]:
        """Returns the node names that slurm.conf gives to this host. They may differ from the host name."""
        return self._run("scontrol", "show", "aliases").stdout.split()

    def update(self, *changes: str) -> None:
        self._output_of("scontrol", "update", f"NodeName={self.name}", *changes)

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

    def _output_of(self, *command: str, timeout: float | None = None) -> str:
        """Runs a Slurm command and returns its output. Raises CannotTell if the command fails."""
        done = self._run(*command, timeout=timeout)
        if done.returncode:
            output = done.stderr.strip() or done.stdout.strip()  # scontrol reports an unknown node on standard output.
            last_line = output.rpartition("\n")[2]
            raise CannotTell(printable(last_line) or f"{command[0]} exited with {done.returncode}")
        return done.stdout

    def _run(self, *command: str, timeout: float | None = None) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                command,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=min(timeout or self._timeout, 86400),
            )
        except subprocess.TimeoutExpired as error:
            raise CannotTell(f"{command[0]} did not end within {error.timeout:.0f} s") from None
        except OSError as error:
            raise BadSetting(f"{command[0]}: {error.strerror}; check `path` in the hooks' settings") from None
