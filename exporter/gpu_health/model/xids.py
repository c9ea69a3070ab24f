"""What each Xid means. Every command takes its answer from this module, which reads the table `xids.csv`."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Literal, NamedTuple, cast

from gpu_health.model.facts import Severity
from gpu_health.model.policy import Policy
from gpu_health.model.reasons import Action

FELL_OFF_THE_BUS = 79
STOPS_THE_FIRMWARE = (119, 120, 175, 179)  # after these Xids, the driver no longer talks to the GPU's firmware

# Who is to blame when a job fails with the Xid. An Xid that ends no job by itself has the blame "none".
Blame = Literal["hardware", "either", "program", "none"]
BLAME_SENTENCES: dict[Blame, str] = {
    "hardware": "The hardware or the driver failed, not your program.",
    "either": "The cause may be either your program or the GPU.",
    "program": "A bug in the program is the usual cause.",
    "none": "This Xid alone does not show why a job failed.",
}


class Grade(NamedTuple):
    """How a kernel record shows that the driver has marked the GPU for a reset, which makes the Xid critical."""

    pattern: str  # a regular expression that is searched for in the record
    words: str  # the end of the sentence "It is critical if its kernel record ..."


# The column `graded` is empty, or has one of these names.
_GRADES = {
    "reset_flag": Grade(
        r"RST: Yes, D-RST: |RST: No, D-RST: Yes|GSP-RISCV instance \d+ .*fatal error",
        "asks for a reset (RST: Yes), or reports that the GSP firmware failed",
    ),
    "fatal": Grade(r"\bFatal\b", "says Fatal"),
    "bus_reset": Grade(r"Recommendation: Perform SBR", "asks for a bus reset (Perform SBR)"),
}


class Xid(NamedTuple):
    """One row of the table."""

    summary: str
    severity: Severity
    blame: Blame
    grade: Grade | None
    advice: str
    remark: str = ""

    @property
    def description(self) -> str:
        return f"{self.summary}; {self.remark}" if self.remark else self.summary


def _load() -> dict[int, Xid]:
    with (Path(__file__).parent / "xids.csv").open(encoding="utf-8") as file:
        return {
            int(row["xid"]): Xid(
                row["summary"],
                cast(Severity, row["severity"]),
                cast(Blame, row["blame"]),
                _GRADES[row["graded"]] if row["graded"] else None,
                row["action"],
                row["remark"],
            )
            for row in csv.DictReader(file)
        }


XIDS = _load()
_UNLISTED = Xid("Not in the exporter's table", "warning", "none", None, "none")
_ACTIONS: dict[str, Action] = {"reset_gpu": "reset", "reset_bus": "reset", "reboot_node": "reboot"}
_BLAME_BY_SEVERITY: dict[Severity, Blame] = {
    "critical": "hardware",
    "warning": "either",
    "application": "program",
    "info": "none",
}


def lookup(xid: int) -> Xid:
    """Returns the table's row. An Xid that the table lacks is a warning."""
    return XIDS.get(xid, _UNLISTED)


def summary(xid: int) -> str:
    return lookup(xid).summary


def severity(xid: int, fatal: bool, policy: Policy) -> Severity:
    """Returns the severity of an Xid.

    The site's setting comes first. Without one, the Xid is critical if its kernel record marks it as fatal (see
    `Grade`). Otherwise the table decides.
    """
    return policy.xid_severity.get(xid) or ("critical" if fatal else lookup(xid).severity)


def grade(xid: int, policy: Policy) -> Grade | None:
    """Returns how a kernel record can make the Xid critical, or None if no record can or the site set the severity."""
    return None if xid in policy.xid_severity else lookup(xid).grade


def blame(xid: int, counted_as: Severity) -> Blame:
    """Returns who is to blame for an Xid that was counted with the given severity.

    Where the site or a fatal record has changed the table's severity, the blame follows the new severity.
    """
    row = lookup(xid)
    return row.blame if counted_as == row.severity else _BLAME_BY_SEVERITY[counted_as]


def casts_doubt(counted_as: Severity) -> bool:
    """Says whether an Xid may have disturbed a job, so that the job's own program can't be blamed with confidence."""
    return counted_as == "warning"


def advice(xid: int, counted_as: Severity) -> str:
    """Returns the table's advice. A critical Xid takes the GPU out of service, so it needs at least a reset."""
    usual = lookup(xid).advice
    return "reset_gpu" if counted_as == "critical" and usual not in _ACTIONS else usual


def needs_bus_reset(xid: int) -> bool:
    return lookup(xid).advice == "reset_bus"


def action(xid: int, fatal: bool) -> Action:
    """Returns the action of the condition that a critical Xid raises."""
    return _ACTIONS.get(lookup(xid).advice, "reset" if fatal else "investigate")
