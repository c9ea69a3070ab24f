"""This node as Slurm sees it. Every question is about this node only: all of a cluster's nodes ask at once.

This module also writes the reason of a drain, and reads it back.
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

# Marked at both ends, so that whoever adds a note to the reason takes the drain over.
_OPENING, _CLOSING = "gpu-health: ", " (auto)"
_NOTE = "not resumed: "
_LEFTOVER_TEXT = re.compile(r"job (\S+) left (?:pid ([0-9 ]+)|([0-9]{1,9}) MiB)")
_IN_SERVICE = {"IDLE", "MIXED", "ALLOCATED", "COMPLETING", "RESERVED", "PLANNED", "CLOUD", "DYNAMIC_NORM"}
_SHARE = 1 / 12  # of check-timeout for a call: three of them and a 45 s check fit into Slurm's 60 s
_SINFO_FIELDS = "StateComplete:0|,Gres:0|,Reason:0"  # a width of 0 cuts nothing


def drain_reason(findings: Iterable[Finding], note: str = "") -> str:
    return _OPENING + SEPARATOR.join(filter(None, [describe(findings), note and _NOTE + note])) + _CLOSING


def is_our_reason(reason: str) -> bool:
    return reason.startswith(_OPENING) and reason.endswith(_CLOSING)


def from_reason(reason: str) -> list[Finding]:
    """Reads the findings back from the reason that Slurm stores, for a drain of ours that has no record on the node.

    A part that names no GPU, or not all of its GPUs, becomes a finding of the whole node.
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
    states: frozenset[str]
    reason: str = ""
    resources: tuple[Resource, ...] = ()

    @classmethod
    def from_sinfo(cls, shown: str) -> SlurmNodeState | None:
        if not (row := re.match(r"([\w+]+)\|([^|\n]*)\|(.*)", shown)):
            return None
        reason = row[3].strip()
        return cls(frozenset(row[1].upper().split("+")), "" if reason == "none" else reason, parse_resources(row[2]))

    @classmethod
    def from_scontrol(cls, shown: str) -> SlurmNodeState:
        if not (state := re.search(r"^ +State=(\S+)", shown, re.MULTILINE)):
            raise CannotTell("scontrol shows no state for this node")
        reason = re.search(r"^ +Reason=(.*?)(?: \[[^\[\]]*@[^\[\]]*\])?$", shown, re.MULTILINE)
        gres = re.search(r"^ +Gres=(\S+)", shown, re.MULTILINE)
        return cls(
            frozenset(state[1].split("+")), reason[1] if reason else "", parse_resources(gres[1] if gres else "")
        )

    @property
    def is_ours(self) -> bool:
        """A drain is ours only while its reason stands as we wrote it."""
        return "DRAIN" in self.states and is_our_reason(self.reason)

    @property
    def is_taken(self) -> bool:
        """Whether someone else has taken the node out of service."""
        return not self.is_ours and bool(self.reason or self.states & {"DRAIN", "DOWN", "FAIL"})

    @property
    def may_resume(self) -> bool:
        """RESUME would also undo a DOWN or call off a reboot."""
        return self.is_ours and self.states - {"DRAIN"} <= _IN_SERVICE

    @property
    def runs_jobs(self) -> bool:
        """Those that are completing or suspended don't count."""
        return bool(self.states & {"MIXED", "ALLOCATED"})


class SlurmNode:
    def __init__(self, name: str, settings: HookSettings) -> None:
        self.name = name
        self.slurm_conf = settings.slurm_conf or os.environ.get("SLURM_CONF", "")
        self._timeout = settings.check_timeout * _SHARE
        self.environment = {"PATH": settings.path} | ({"SLURM_CONF": self.slurm_conf} if self.slurm_conf else {})

    def standing(self, timeout: float | None = None) -> SlurmNodeState:
        """`scontrol show node` loads the whole cluster, so it is only for a node that sinfo doesn't show.

        That is one in no partition, or under a Slurm before 21.08.
        """
        flags = ("--all", "--noheader", "--Node", f"--nodes={self.name}", f"--Format={_SINFO_FIELDS}")
        with contextlib.suppress(BadSetting):
            if standing := SlurmNodeState.from_sinfo(self._run("sinfo", *flags, timeout=timeout).stdout):
                return standing
        return SlurmNodeState.from_scontrol(self._ask("scontrol", "show", "node", self.name, timeout=timeout))

    def jobs_with_steps(self) -> set[str]:
        """Suspended jobs too, which the node's state hides. This asks the node's own slurmstepds."""
        listing = self._run("scontrol", "listpids").stdout  # it fails where there is none
        return set(re.findall(r"^-?[0-9]+ +([0-9]+) ", listing, re.MULTILINE))

    def names_of_this_host(self) -> list[str]:
        """What slurm.conf calls it, which need not be its host name."""
        return self._run("scontrol", "show", "aliases").stdout.split()

    def update(self, *changes: str) -> None:
        self._ask("scontrol", "update", f"NodeName={self.name}", *changes)

    def add_admin_comment(self, job: str, note: str) -> None:
        """The controller takes it only for a job that is being requeued. One that has ended belongs to accounting."""
        if not self._run("scontrol", "update", f"JobId={job}", f"AdminComment+={note}").returncode:
            return
        # sacctmgr replaces the comment, and the site's own or another node's note must stay.
        shown = self._ask(
            "sacct", f"--jobs={job}", "--allocations", "--noheader", "--parsable2", "--format=JobIDRaw,AdminComment"
        )
        earlier = re.search(
            rf"^{job}\|(.*?)\n(?=\w+\||\Z)", shown, re.MULTILINE | re.DOTALL
        )  # an array shows all its tasks
        if not earlier:
            raise CannotTell("accounting has no record of it")
        if re.search(r"[\"'\\\n]", earlier[1]) or earlier[1] != earlier[1].lower():
            raise CannotTell("sacctmgr would change the capitals, quotes or lines of the comment that it has")
        if note not in earlier[1]:
            comment = ",".join(filter(None, [earlier[1], note]))
            self._ask(
                "sacctmgr", "--immediate", "modify", "job", "where", f"JobId={job}", "set", f"AdminComment={comment}"
            )

    def _ask(self, *command: str, timeout: float | None = None) -> str:
        done = self._run(*command, timeout=timeout)
        if done.returncode:
            said = done.stderr.strip() or done.stdout.strip()  # scontrol names an unknown node on standard output
            complaint = said.rpartition("\n")[2]
            raise CannotTell(printable(complaint) or f"{command[0]} exited with {done.returncode}")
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
            raise BadSetting(f"{command[0]}: {error.strerror}; see the setting path") from None
