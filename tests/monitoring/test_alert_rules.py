"""The rule files, on promtool of Prometheus 2 and 3, and against the catalogues."""

import json
import re
import subprocess

import pytest
import yaml

from gpu_health.kubernetes.routes import METRICS
from gpu_health.model.reasons import REASONS
from gpu_health.outputs.catalogue import FAMILIES
from programs import ROOT, need
from servers import RULES
from tools.rules import reason_rules
from tools.rules.alert_texts import WHAT_HAPPENED, WHAT_TO_DO

FOLDER = ROOT / "prometheus"
UNIT_TESTS = sorted(FOLDER.glob("tests/*.test.yml"))
GROUPS = [group for path in RULES for group in yaml.safe_load(path.read_text())["groups"]]
ALL_RULES = [rule for group in GROUPS for rule in group["rules"]]
ALERTS = [rule for rule in ALL_RULES if "alert" in rule]
NODE_AND_GPU_REASONS = {name: reason for name, reason in REASONS.items() if reason.scope != "doctor"}

GPU_OPENINGS = {"unavailable": "can't be used", "degraded": "still takes work", "unknown": "can't be checked"}
NODE_OPENINGS = {
    "gpu_missing": "{} is missing a GPU.",
    "unavailable": "No GPU on {} can be used.",
    "degraded": "The GPUs on {} still take work.",
    "unknown": "The GPUs on {} can't be checked.",
}

both_versions = pytest.mark.parametrize("promtool", ["promtool", "promtool3"])


def succeeds(program, *arguments):
    done = subprocess.run([need(program), *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def reasons_of(record):
    return {rule["labels"]["reason"] for rule in ALL_RULES if rule.get("record") == record}


def minutes(duration):
    return int(duration[:-1]) * {"m": 1, "h": 60}[duration[-1]]


@pytest.mark.slow
@both_versions
@pytest.mark.parametrize("path", UNIT_TESTS, ids=lambda path: path.name)
def test_promtool_unit_tests(promtool, path):
    succeeds(promtool, "test", "rules", path)


@both_versions
def test_the_example_config_and_its_rules_are_valid(promtool):
    succeeds(promtool, "check", "config", "--lint-fatal", FOLDER / "prometheus.yml")


def test_every_reason_alerts_once_with_its_own_texts_or_is_silent(tmp_path):
    """Each reason holds on a node of its own, with its usual effect and action."""
    series, expected = [], {rule["alert"]: [] for rule in ALERTS if "gpu:problem" in rule["expr"]}
    for name, reason in NODE_AND_GPU_REASONS.items():
        if name == "fault_recurring":  # it shares its alert with a symptom: see recurring.test.yml
            continue
        for scope in ("gpu", "node") if reason.scope == "both" else (reason.scope,):
            node = f"{scope}-{name}"
            labels = {"instance": node, "reason": name, "effect": reason.effect, "action": reason.action}
            if scope == "gpu":
                metric, prefix, labels = "gpu_condition", "Gpu", labels | {"gpu": "0", "pci_bus_id": "p0"}
                summary = f"GPU {reason.effect} on {node}: {name}"
                opening = f"GPU 0 at p0 on {node} {GPU_OPENINGS.get(reason.effect)}."
            else:
                metric, prefix = "gpu_node_condition", "GpuNode"
                summary = f"GPU node {node}: {name}"
                opening = NODE_OPENINGS.get(name, NODE_OPENINGS.get(reason.effect, "")).format(node)
            selector = ",".join(f'{label}="{value}"' for label, value in labels.items())
            series.append({"series": f"{metric}{{{selector}}}", "values": "1x8"})
            if reason.effect in ("notice", "busy"):
                continue
            kind = kind_of_alert(name, reason)
            severity = "critical" if reason.effect == "unavailable" and reason.action != "configure" else "warning"
            texts = {"summary": summary, "description": f"{opening} {WHAT_HAPPENED[name]}", "fix": WHAT_TO_DO[name]}
            expected[prefix + kind].append(
                {
                    "exp_labels": labels | {"scope": scope, "severity": severity},
                    "exp_annotations": texts | {"runbook_url": f"http://{node}/docs/runbooks/{name}.md"},
                }
            )
    checks = [{"eval_time": "32m", "alertname": name, "exp_alerts": each} for name, each in expected.items()]
    test = {"interval": "4m", "input_series": series, "alert_rule_test": checks}
    document = {
        "rule_files": [str(FOLDER / "reasons.rules.yml"), str(FOLDER / "problems.rules.yml")],
        "evaluation_interval": "4m",
        "tests": [test],
    }
    (tmp_path / "test.yml").write_text(json.dumps(document))
    succeeds("promtool", "test", "rules", tmp_path / "test.yml")


def kind_of_alert(name, reason):
    if reason.action in ("reset", "reboot", "replace"):
        return "NeedsRepair"
    if name == "paused":
        return "Paused"
    misconfigured = reason.action == "configure" and reason.effect != "unknown"
    return "Misconfigured" if misconfigured else reason.effect.title()


def test_the_reason_table_is_current_and_ranks_everything():
    assert (FOLDER / "reasons.rules.yml").read_text() == reason_rules.render(), "run make generate"
    assert reasons_of("gpu:reason:rank") == set(NODE_AND_GPU_REASONS) | reasons_of("gpu:symptom")


def test_every_reason_has_a_text_for_the_person_paged():
    assert set(NODE_AND_GPU_REASONS) - set(WHAT_HAPPENED) == set(), "add it to prometheus/alert_texts.py"
    assert set(WHAT_HAPPENED) <= {*NODE_AND_GPU_REASONS, *reasons_of("gpu:symptom")}
    assert [text for text in WHAT_HAPPENED.values() if re.search(r"NVML|cuInit|[a-z]\.[a-z]", text)] == []


def test_a_reasons_rank_never_lifts_it_to_the_next_urgency():
    assert len(reason_rules.PRECEDENCE) < 100


def test_every_symptom_has_an_alert():
    selected = {reason for rule in ALERTS for reason in re.findall(r'gpu:problem:worst\{reason="(\w+)"', rule["expr"])}
    assert selected == reasons_of("gpu:symptom")


def test_rules_name_only_metrics_that_exist():
    """A misspelt metric is no error in PromQL: its alert would just never fire."""
    known = {*FAMILIES, *METRICS, *REASONS, "gpu:runbook_base", *(rule.get("record") for rule in ALL_RULES)}
    texts = [text for rule in ALL_RULES for text in (rule["expr"], *rule.get("annotations", {}).values())]
    assert set(re.findall(r"\b(?:job:)?gpu[_:][\w:]+", " ".join(texts))) - known == set()


@pytest.mark.parametrize("rule", ALERTS, ids=lambda rule: rule["alert"])
def test_alert_is_complete_tested_and_documented(rule):
    name = rule["alert"]
    assert set(rule["annotations"]) == {"summary", "description", "fix", "runbook_url"}
    assert any(f'alertname="{name}"' in path.read_text() for path in UNIT_TESTS)
    row = f"| `{name}` | {rule['labels']['severity']} | {rule['for']} |"
    assert row in (ROOT / "docs/reference/alerts.md").read_text()


def test_the_alerts_of_one_notification_have_one_summary():
    """Alertmanager gives a group a summary only if all of its alerts have the same."""
    grouped_by = set(yaml.safe_load((FOLDER / "alertmanager.yml").read_text())["route"]["group_by"])
    for rule in ALERTS:
        summary = rule["annotations"]["summary"]
        assert set(re.findall(r"\$labels\.(\w+)", summary)) <= {*grouped_by, "driver_version"}, rule["alert"]
        assert "$value" not in summary, rule["alert"]


def test_every_alert_about_an_exporter_says_if_it_is_the_demo_and_links_in_the_same_way():
    unmarked = {rule["alert"] for rule in ALERTS if "gpu_node:simulated" not in rule["annotations"]["summary"]}
    assert {name for name in unmarked if not name.startswith("GpuController")} == {
        "GpuExportersAbsent",
        "GpuExporterMissing",
    }
    assert len({rule["annotations"]["runbook_url"].partition("docs/runbooks/")[0] for rule in ALERTS}) == 1


def test_an_alert_has_resolved_when_its_successor_fires():
    ranked = [
        rule for rule in ALERTS if rule["expr"].removeprefix("group without (effect) (").startswith("gpu:problem")
    ]
    longest_stay = max(minutes(rule["keep_firing_for"]) for rule in ranked)
    assert longest_stay <= min(minutes(rule["for"]) for rule in ranked)
