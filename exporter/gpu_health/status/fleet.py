"""Summarises the status documents of many nodes, with a row for each node and one exit status for all."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, TypedDict

from gpu_health.common.text import counted, listed
from gpu_health.model.status import ConditionStatus, GpuNames, Status
from gpu_health.model.verdicts import STATES, State
from gpu_health.status.findings import UNFIT
from gpu_health.status.summary import CANNOT_TELL, FAILED, FINE, conclude, matching, tally

NodeState = State | Literal["unreachable"]
_ORDER: tuple[NodeState, ...] = ("unavailable", "unreachable", "unknown", "degraded", "busy", "ready")
_EXIT_ORDER = (FAILED, CANNOT_TELL, FINE)


class GpuRow(GpuNames):
    state: State
    available: bool | None
    fit: bool | None
    conditions: list[ConditionStatus]


class NodeRow(TypedDict):
    """An entry of `nodes` in the JSON of `check`."""

    node: str
    url: str
    state: NodeState
    fit: bool | None
    exit_status: int  # the exit status that `check` would give for this node alone
    problems: str
    tally: str
    demo: bool
    conditions: list[ConditionStatus]
    gpus: list[GpuRow]


def node_row(name: str, url: str, status: Status, fail_on: Collection[str]) -> NodeRow:
    exit_status, headline = conclude(status, fail_on, complete=True)
    found = {gpu["state"] for gpu in status["gpus"]} | {condition["effect"] for condition in status["conditions"]}
    found |= {"unknown"} if exit_status == CANNOT_TELL else set()
    problems = matching(status, {UNFIT, "unknown", "degraded", *fail_on})
    return {
        "node": name,
        "url": url,
        "state": next((state for state in STATES if state in found), "ready"),
        "fit": status["fit"],
        "exit_status": exit_status,
        "problems": problems or ("" if exit_status == FINE else headline),
        "tally": tally(status["gpus"]),
        "demo": status["demo"],
        "conditions": status["conditions"],
        "gpus": [
            {
                "gpu": gpu["gpu"],
                "uuid": gpu["uuid"],
                "pci_bus_id": gpu["pci_bus_id"],
                "state": gpu["state"],
                "available": gpu["available"],
                "fit": gpu["fit"],
                "conditions": gpu["conditions"],
            }
            for gpu in status["gpus"]
        ],
    }


def without_verdict(name: str, url: str, state: NodeState, cause: str, fail_on: Collection[str]) -> NodeRow:
    """Returns the row for a node that gave no status document.

    The node's GPUs may still be fine, so the node counts as failed only if `fail_on` has `unknown`.
    """
    return {
        "node": name,
        "url": url,
        "state": state,
        "fit": None,
        "exit_status": FAILED if "unknown" in fail_on else CANNOT_TELL,
        "problems": cause,
        "tally": "",
        "demo": False,
        "conditions": [],
        "gpus": [],
    }


def problems_first(rows: Iterable[NodeRow]) -> list[NodeRow]:
    def rank(row: NodeRow) -> tuple[int, int, str]:
        name = re.sub(r"[0-9]+", lambda number: number[0].zfill(20), row["node"])  # gpu9 comes before gpu10
        return _EXIT_ORDER.index(row["exit_status"]), _ORDER.index(row["state"]), name

    return sorted(rows, key=rank)


def conclude_fleet(rows: Sequence[NodeRow]) -> tuple[int, str]:
    """Returns the exit status and a summary line for all the nodes.

    For example: "9 nodes: 1 failed (gpu3), 2 unreachable (gpu1 and gpu7), 6 ok".
    """
    groups: dict[str, list[str]] = {}
    for row in rows:
        fallback = "failed" if row["exit_status"] == FAILED else row["state"]
        is_ok = row["exit_status"] == FINE and row["state"] != "degraded"
        group = "ok" if is_ok else "unreachable" if row["state"] == "unreachable" else fallback
        groups.setdefault(group, []).append(row["node"])
    counts = ", ".join(
        f"{len(names)} {group}" + ("" if group == "ok" else f" ({listed(names)})") for group, names in groups.items()
    )
    return min((row["exit_status"] for row in rows), key=_EXIT_ORDER.index), f"{counted(len(rows), 'node')}: {counts}"
