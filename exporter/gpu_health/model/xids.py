"""What each Xid means."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import NamedTuple, cast

from gpu_health.model.facts import Severity
from gpu_health.model.policy import Policy
from gpu_health.model.reasons import Action

FELL_OFF_THE_BUS = 79
STOPS_THE_FIRMWARE = (119, 120, 175, 179)  # after these, the driver no longer talks to the GPU's firmware


class Xid(NamedTuple):
    summary: str
    severity: Severity
    advice: str


def _load() -> dict[int, Xid]:
    with (Path(__file__).parent / "xids.csv").open(encoding="utf-8") as file:
        return {
            int(row["xid"]): Xid(row["summary"], cast(Severity, row["severity"]), row["action"])
            for row in csv.DictReader(file)
        }


XIDS = _load()
_UNLISTED = Xid("Not in the exporter's table", "warning", "none")
_ACTIONS: dict[str, Action] = {"reset_gpu": "reset", "reset_bus": "reset", "reboot_node": "reboot"}


def summary(xid: int) -> str:
    return XIDS.get(xid, _UNLISTED).summary.partition(";")[0]


def severity(xid: int, fatal: bool, policy: Policy) -> Severity:
    """A site's own word outranks the record's, which outranks the table."""
    return policy.xid_severity.get(xid) or ("critical" if fatal else XIDS.get(xid, _UNLISTED).severity)


def needs_bus_reset(xid: int) -> bool:
    return XIDS.get(xid, _UNLISTED).advice == "reset_bus"


def action(xid: int, fatal: bool) -> Action:
    return _ACTIONS.get(XIDS.get(xid, _UNLISTED).advice, "reset" if fatal else "investigate")
