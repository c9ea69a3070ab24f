"""Turning alerts off, with the rendered rules on promtool."""

import json

import yaml
from deploying import render, run

from programs import need
from servers import RULES

RULES_AS_WRITTEN = [
    rule for path in RULES for group in yaml.safe_load(path.read_text())["groups"] for rule in group["rules"]
]


def rules_without(alerts, folder):
    spec = render({"prometheusRule": {"enabled": True, "disabledAlerts": alerts}})["PrometheusRule"][0]["spec"]
    (folder / "rules.yml").write_text(json.dumps(spec))
    return [rule for group in spec["groups"] for rule in group["rules"]]


def test_any_alert_can_be_turned_off(tmp_path):
    rules = rules_without([rule["alert"] for rule in RULES_AS_WRITTEN if "alert" in rule], tmp_path)
    recorded = [rule["record"] for rule in RULES_AS_WRITTEN if "record" in rule]
    assert [rule.get("record") for rule in rules] == [*recorded, "gpu:runbook_base"]
    run(need("promtool"), "check", "rules", tmp_path / "rules.yml")


def test_an_alert_that_is_off_hides_no_other_problem_and_comes_under_no_other_name(tmp_path):
    rules_without(["GpuTooHot", "GpuDegraded", "GpuNodePaused"], tmp_path)
    series = [
        'gpu_temperature_excess_celsius{instance="hot", gpu="0"}',
        'gpu_condition{instance="slow", gpu="0", reason="pcie_degraded", effect="degraded", action="investigate"}',
        'gpu_node_condition{instance="paused", reason="paused", effect="unknown", action="none"}',
        'gpu_state{instance="paused", gpu="0", state="unknown"}',
        'gpu_exporter_build_info{instance="paused"}',
    ]
    series = [{"series": each, "values": "1x12"} for each in series]
    series += [
        {"series": f'gpu_inforom_valid{{instance="{node}", gpu="0"}}', "values": "0x12"} for node in ("hot", "slow")
    ]
    check = {
        "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
        "eval_time": "44m",
        "exp_samples": [
            {"labels": f'{{alertname="GpuInforomCorrupt", instance="{node}"}}', "value": 1} for node in ("hot", "slow")
        ],
    }
    test = {"interval": "4m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": ["rules.yml"], "evaluation_interval": "4m", "tests": [test]})
    )
    run(need("promtool"), "test", "rules", tmp_path / "test.yml")
