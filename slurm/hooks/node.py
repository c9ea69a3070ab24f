"""This node as Slurm sees it. A drain is ours only while its reason stands as we wrote it."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hooks import programs
from hooks.programs import NoAnswer
from hooks.report import SEPARATOR
from hooks.settings import Settings

# Marked at both ends, so that whoever adds a note to the reason takes the drain over.
_OPENING, _CLOSING = "gpu-health: ", " (auto)"
_IN_SERVICE = {"IDLE", "MIXED", "ALLOCATED", "COMPLETING", "RESERVED", "PLANNED", "CLOUD", "DYNAMIC_NORM"}
_SHARE = 1 / 12  # of check-timeout for a call: three of them and a 45 s check fit into Slurm's 60 s

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Standing:
    states: frozenset[str]
    reason: str

    @classmethod
    def parse(cls, shown: str) -> Standing:
        """From `scontrol show node`."""
        state = re.search(r"^ +State=(\S+)", shown, re.MULTILINE)
        if not state:
            raise NoAnswer("scontrol shows no state for this node")
        reason = re.search(r"^ +Reason=(.*?)(?: \[[^\[\]]*@[^\[\]]*\])?$", shown, re.MULTILINE)
        return cls(frozenset(state[1].split("+")), reason[1] if reason else "")

    @property
    def findings(self) -> list[str]:
        """What we drained the node for; empty if we didn't."""
        if "DRAIN" in self.states and self.reason.startswith(_OPENING) and self.reason.endswith(_CLOSING):
            return self.reason[len(_OPENING) : -len(_CLOSING)].split(SEPARATOR)
        return []

    @property
    def is_taken(self) -> bool:
        """Whether someone else has taken the node out of service."""
        return not self.findings and bool(self.reason or self.states & {"DRAIN", "DOWN", "FAIL"})

    @property
    def may_resume(self) -> bool:
        """RESUME would also undo a DOWN or call off a reboot."""
        return bool(self.findings) and self.states - {"DRAIN"} <= _IN_SERVICE


class Node:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._name = os.environ["SLURMD_NODENAME"]

    def standing(self) -> Standing:
        return Standing.parse(self._ask("scontrol", "show", "node", self._name))

    def jobs(self) -> set[str]:
        """Those that hold a share of the node, suspended and completing ones too."""
        return set(self._ask("squeue", "--all", "--noheader", "--format=%A", "-w", self._name).split())

    def drain(self, findings: Sequence[str], standing: Standing) -> None:
        reason = _OPENING + SEPARATOR.join(dict.fromkeys(findings)) + _CLOSING
        if standing.is_taken:
            log.info("leaving the reason %r in place of %r", standing.reason, reason)
        elif reason != standing.reason:
            self._update("State=DRAIN", f"Reason={reason}")
            log.warning("drained %s: %s", self._name, reason)

    def add_findings(self, findings: Sequence[str]) -> None:
        standing = self.standing()
        self.drain([*standing.findings, *findings], standing)

    def resume(self, standing: Standing) -> None:
        if standing.may_resume:
            self._update("State=RESUME")
            log.warning("resumed %s, which had: %s", self._name, standing.reason)

    def _update(self, *changes: str) -> None:
        self._ask("scontrol", "update", f"NodeName={self._name}", *changes)

    def _ask(self, *command: str) -> str:
        outcome = programs.run(command, self._settings, self._settings.check_timeout * _SHARE)
        if outcome.status:
            raise NoAnswer(outcome.complaint)
        return outcome.output
