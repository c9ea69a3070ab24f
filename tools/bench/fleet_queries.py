"""Loads the project's rules and fleet panels, and works out how far back in time they read."""

import json
import re
from string import Template
from typing import Any, NamedTuple

import yaml

from tests.support.daemon_process import ROOT

RULE_FILES = sorted(ROOT.glob("prometheus/*.rules.yml"))
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
RANGE = 6 * 3600  # the dashboard's default time range, in seconds
STEP = 30  # the step that Grafana uses for a panel 720 pixels wide, in seconds
# Even an instant query decodes the newest chunk of a series. On average that chunk is half full, with this many seconds
# of samples.
LEAST_HISTORY = 15 * 60
VARIABLES = {"__range_s": RANGE, "__range": f"{RANGE}s", "__interval": f"{STEP}s", "job": ".*"}

Rule = dict[str, Any]


class Query(NamedTuple):
    title: str
    expression: str
    instant: bool


def _shipped_groups() -> list[dict[str, Any]]:
    return [group for path in RULE_FILES for group in yaml.safe_load(path.read_text())["groups"]]


def groups() -> dict[str, list[Rule]]:
    """Returns the rules of each group. The alerts lose their `for`, so that they fire during the benchmark."""
    return {
        group["name"]: [{key: value for key, value in rule.items() if key != "for"} for rule in group["rules"]]
        for group in _shipped_groups()
    }


def own_intervals() -> dict[str, int]:
    """Returns the evaluation interval in seconds of each group that sets its own."""
    return {
        group["name"]: int(group["interval"][:-1]) * SECONDS[group["interval"][-1]]
        for group in _shipped_groups()
        if "interval" in group
    }


def rules() -> list[Rule]:
    return [rule for members in groups().values() for rule in members]


def panels() -> list[Query]:
    dashboard = json.loads((ROOT / "grafana/dashboards/fleet.json").read_text())
    return [
        Query(panel["title"], Template(target["expr"]).safe_substitute(VARIABLES), target["instant"])
        for outer in dashboard["panels"]
        for panel in outer.get("panels", [outer])
        for target in panel["targets"]
    ]


def history() -> dict[str, int]:
    """Returns how many seconds of each metric the queries read, at most the dashboard's time range."""
    depths: dict[str, int] = {}
    for query in [*panels(), *(Query("", rule["expr"], True) for rule in rules())]:
        for name, number, unit in re.findall(r"([\w:]+)(?=(?:\{[^}]*\})?(?:\[(\d+)(\w)\])?)", query.expression):
            window = int(number) * SECONDS[unit] if number else 0
            depth = min(RANGE, max(LEAST_HISTORY, window)) if query.instant else RANGE
            if re.search(rf"{name}\{{[^}}]*\}}\)\[{RANGE}s:", query.expression):  # The metric is read in a subquery.
                depth = RANGE
            depths[name] = max(depth, depths.get(name, 0))
    return depths
