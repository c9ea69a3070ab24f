"""What the dashboards repeat from the alert rules, read from the rule files so that the two can't differ."""

import re
from pathlib import Path
from typing import Any

import yaml

_RULES: list[dict[str, Any]] = [
    rule
    for path in sorted(Path(__file__).parents[2].glob("prometheus/*.rules.yml"))
    for group in yaml.safe_load(path.read_text())["groups"]
    for rule in group["rules"]
    if "alert" in rule
]
_SYMPTOMS = {
    found[1]: rule for rule in _RULES if (found := re.search(r'gpu:problem:worst\{reason="(\w+)"', rule["expr"]))
}
_DOWN = next(rule for rule in _RULES if rule["alert"] == "GpuExporterDown")

# The fix for each row of a problem table that is not a condition.
FIXES: dict[str, str] = {
    reason: rule["annotations"]["fix"] for reason, rule in (_SYMPTOMS | {"exporter_down": _DOWN}).items()
}
# These symptoms are only information, and do not count as problems.
REMARKS = [reason for reason, rule in _SYMPTOMS.items() if rule["labels"]["severity"] == "info"]


def by_runbook() -> dict[str, list[str]]:
    """Returns the alerts that have no reason label, grouped by the name of their runbook."""
    alerts: dict[str, list[str]] = {}
    for rule in _RULES:
        if found := re.search(r"docs/runbooks/(\w+)\.md", rule["annotations"]["runbook_url"]):
            alerts.setdefault(found[1], []).append(rule["alert"])
    return {runbook: list(dict.fromkeys(names)) for runbook, names in alerts.items()}
