"""What Slurm reports about a node, and what that means for a drain or a resume."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpu_health.common.errors import CannotTell
from gpu_health.slurm import drain_reason
from gpu_health.slurm.slurm_conf import Resource, parse_resources

SINFO_FIELDS = "StateComplete:0|,Gres:0|,Reason:0"  # With a width of 0, sinfo does not shorten a field.
_DYNAMIC = {"CLOUD", "DYNAMIC_NORM", "DYNAMIC_FUTURE"}
# The states that a resume leaves as they are. Slurm itself keeps the wrong jobs out of a reservation.
_IN_SERVICE = {"IDLE", "MIXED", "ALLOCATED", "COMPLETING", "RESERVED", "MAINTENANCE", "PLANNED", "BLOCKED", *_DYNAMIC}
# The states of a node that is starting. They end when slurmd has registered with the controller.
_AWAITING_SLURMD = {"NOT_RESPONDING", "REBOOT_ISSUED", "POWERING_UP", "POWERED_DOWN", "UNKNOWN"}
_WHY_NOT_RESUME = {
    "INVALID_REG": "Slurm does not accept the node's registration; see slurmctld's log",
    "REBOOT_REQUESTED": "a resume would cancel the reboot that Slurm has planned",
    "POWER_DOWN": "Slurm is about to power the node down",
    "POWERING_DOWN": "Slurm is powering the node down",
    "POWERED_DOWN": "the node is powered down, and gets no health check until someone powers it up",
    **dict.fromkeys(("NOT_RESPONDING", "REBOOT_ISSUED", "POWERING_UP"), "slurmd has not registered yet"),
}


@dataclass(frozen=True)
class SlurmNodeState:
    """A node's state flags, its reason, and its Gres."""

    states: frozenset[str]
    reason: str = ""  # without the text that Slurm itself has appended
    resources: tuple[Resource, ...] = ()

    @classmethod
    def from_sinfo(cls, output: str) -> SlurmNodeState | None:
        if not (row := re.match(r"([\w+]+)\|([^|\n]*)\|(.*)", output)):
            return None
        reason = row[3].strip()
        return cls._of(row[1], "" if reason == "none" else reason, row[2])

    @classmethod
    def from_scontrol(cls, output: str) -> SlurmNodeState:
        if not (state := re.search(r"^ +State=(\S+)", output, re.MULTILINE)):
            raise CannotTell("scontrol shows no state for this node")
        reason = re.search(r"^ +Reason=(.*?)(?: \[[^\[\]]*@[^\[\]]*\])?$", output, re.MULTILINE)
        gres = re.search(r"^ +Gres=(\S+)", output, re.MULTILINE)
        return cls._of(state[1], reason[1] if reason else "", gres[1] if gres else "")

    @classmethod
    def _of(cls, states: str, reason: str, gres: str) -> SlurmNodeState:
        flags = frozenset(states.upper().split("+"))
        # If a boot takes longer than ResumeTimeout, Slurm marks the node DOWN, and may also remove its DRAIN flag. It
        # does that after every power-up, and before 24.05 also after a reboot. The drain is still the hooks' to end.
        if "DOWN" in flags and drain_reason.is_ours_after_a_slow_boot(reason):
            flags |= {"DRAIN"}
        return cls(flags, drain_reason.without_suffixes(reason), parse_resources(gres))

    @property
    def is_out_of_service(self) -> bool:
        """Says whether the node gets no new jobs. A reason alone does not keep jobs away."""
        return bool(self.states & {"DRAIN", "DOWN", "FAIL"})

    @property
    def is_drained_by_hooks(self) -> bool:
        """Says whether the node is drained, and the reason has the hooks' marks at both ends."""
        return "DRAIN" in self.states and drain_reason.is_from_hooks(self.reason)

    @property
    def awaits_slurmd(self) -> bool:
        return bool(self.states & _AWAITING_SLURMD)

    @property
    def is_dynamic(self) -> bool:
        """Says whether slurm.conf may lack this node, or its host name."""
        return bool(self.states & _DYNAMIC)

    @property
    def runs_jobs(self) -> bool:
        """Says whether jobs are running on the node. Jobs that are completing or suspended do not count."""
        return bool(self.states & {"MIXED", "ALLOCATED"})

    def why_not_resume(self, has_booted_anew: bool) -> str:
        """Returns why the node's state forbids a resume of the hooks' drain, or "" if it does not.

        A resume ends every state that keeps a node out of service. So the hooks end DOWN only after a new boot, which
        shows that Slurm marked the node DOWN because it was being repaired.
        """
        others = sorted(self.states - _IN_SERVICE - {"DRAIN", "DOWN"})
        if others:
            known = (text for state, text in _WHY_NOT_RESUME.items() if state in others)
            return next(known, f"Slurm shows the state {others[0]}")
        if "DOWN" in self.states and not has_booted_anew:
            return "Slurm marked the node DOWN, and it has not booted since, so an admin must decide"
        return ""
