"""What holds of the committed dashboards without running anything but their generator."""

import itertools
import json
import re
import subprocess
import sys

import pytest
import yaml

from dashboards import DASHBOARDS, FOLDER, column, expressions, panel, panels
from gpu_health.model.verdicts import STATES
from gpu_health.outputs.catalogue import FAMILIES
from programs import ROOT
from servers import RULES
from tools.rules.alert_texts import WHAT_TO_DO

each_dashboard = pytest.mark.parametrize("name", DASHBOARDS)


def test_the_committed_json_is_current(tmp_path):
    pytest.importorskip("grafana_foundation_sdk", reason="Grafana's SDK needs Python 3.11")
    subprocess.run([sys.executable, "-m", "tools.dashboards.generate", tmp_path], cwd=ROOT, check=True)
    made, committed = ({path.name: path.read_text() for path in each.iterdir()} for each in (tmp_path, FOLDER))
    stale = sorted(name for name in made | committed if made.get(name) != committed.get(name))
    assert not stale, "run python -m tools.dashboards.generate"


@each_dashboard
def test_every_panel_is_described_and_uses_the_chosen_data_source(name):
    for each in panels(name):
        assert each["description"].endswith("."), each["title"]
        assert {part["datasource"]["uid"] for part in [each, *each["targets"]]} == {"${datasource}"}
        ref_ids = [target["refId"] for target in each["targets"]]
        assert all(ref_ids) and len(set(ref_ids)) == len(ref_ids)


@each_dashboard
def test_panels_have_their_own_ids_titles_and_places(name):
    everything = panels(name) + [each for each in DASHBOARDS[name]["panels"] if each["type"] == "row"]
    assert len({each["id"] for each in everything}) == len(everything)
    assert len({each["title"] for each in panels(name)}) == len(panels(name))
    places = [each["gridPos"] for each in everything]
    cells = [
        cell
        for at in places
        for cell in itertools.product(range(at["x"], at["x"] + at["w"]), range(at["y"], at["y"] + at["h"]))
    ]
    assert len(set(cells)) == len(cells), "panels overlap"
    assert max(x for x, _ in cells) == 23


@each_dashboard
def test_every_variable_is_defined(name):
    defined = {each["name"] for each in DASHBOARDS[name]["templating"]["list"]}
    assert set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(DASHBOARDS[name]))) == defined


@pytest.mark.parametrize(("name", "filters"), [("fleet", ['job=~"$job"']), ("node", ['instance="$instance"'])])
def test_every_selector_follows_the_pickers(name, filters):
    for expression in expressions(name):
        selectors = re.findall(r"(?<!\$)\{.*?\}", expression)
        assert selectors and all(each in selector for selector in selectors for each in filters), expression


def test_queries_name_only_metrics_that_exist():
    named = {
        metric
        for name in DASHBOARDS
        for expression in expressions(name)
        for metric in re.findall(r"([\w:]+)\{", expression)
    }
    groups = [group for path in RULES for group in yaml.safe_load(path.read_text())["groups"]]
    recorded = {rule.get("record") for group in groups for rule in group["rules"]}
    assert named - set(FAMILIES) - {"up", "ALERTS"} <= recorded


@pytest.mark.parametrize(("name", "other"), [("fleet", "node"), ("node", "fleet")])
def test_the_dashboards_link_to_each_other(name, other):
    assert set(re.findall(r"/d/([\w-]+)", json.dumps(DASHBOARDS[name]))) == {DASHBOARDS[other]["uid"]}


def test_every_node_in_a_fleet_table_is_a_link():
    tables = [each for each in panels("fleet") if each["type"] == "table"]
    with_nodes = [each for each in tables if "instance" in each["transformations"][0]["options"]["indexByName"]]
    assert with_nodes
    for table in with_nodes:
        assert "var-instance=${__value.raw" in column(table, "Node")["links"][0]["url"]


def colours(value):
    """Each (text, colour) pair that a mapping or an override by name makes."""
    if isinstance(value, dict):
        if "text" in value and "color" in value:
            yield value["text"], value["color"]
        for each in value.get("properties", []):
            if each["id"] == "color":
                yield value["matcher"]["options"], each["value"]["fixedColor"]
        value = list(value.values())
    if isinstance(value, list):
        for each in value:
            yield from colours(each)


def test_each_state_has_one_colour_of_its_own():
    pairs = {(text, colour) for text, colour in colours(DASHBOARDS) if text in STATES}
    for state in STATES:
        steps = panel("fleet", state.capitalize())["fieldConfig"]["defaults"]["thresholds"]["steps"]
        pairs.add((state, steps[-1]["color"]))
    assert len(pairs) == len({colour for _, colour in pairs}) == len(STATES)


@pytest.mark.parametrize(("name", "title"), [("fleet", "What is wrong where"), ("node", "Conditions and symptoms")])
def test_what_to_do_is_what_the_alert_says(name, title):
    [mapping] = column(panel(name, title), "What to do")["mappings"]
    shown = {reason: result["text"] for reason, result in mapping["options"].items()}
    assert shown.items() >= WHAT_TO_DO.items()
    symptoms = re.findall(r"labels: \{reason: (\w+)", (ROOT / "prometheus/symptoms.rules.yml").read_text())
    assert set(shown) == {*WHAT_TO_DO, *symptoms, "exporter_down"}
    assert "{{" not in "".join(shown.values())


@each_dashboard
def test_every_reason_in_a_table_opens_its_runbook(name):
    tables = [each for each in panels(name) if each["type"] == "table"]
    with_reasons = [each for each in tables if "reason" in each["transformations"][0]["options"]["indexByName"]]
    links = {column(table, "Reason")["links"][0]["url"] for table in with_reasons}
    assert links == {"${runbook_base:raw}/docs/runbooks/${__value.raw}.md"}


def test_the_fleets_problems_are_sorted_by_node_and_gpu_and_names_are_not_cut():
    table = panel("fleet", "What is wrong where")
    assert table["options"]["sortBy"][:2] == [{"displayName": name, "desc": False} for name in ("Node", "GPU")]
    assert column(table, "Node")["custom.wrapText"]


def test_the_node_leads_with_its_verdict():
    top = [each["title"] for each in panels("node") if each["gridPos"]["y"] == 1]
    assert top[0] == "Verdict" and not [title for title in top if "answers" in title]


@pytest.mark.parametrize(
    ("title", "unit"),
    [
        ("Utilisation", "percentunit"),
        ("Memory used", "bytes"),
        ("Temperature", "celsius"),
        ("Power", "watt"),
        ("SM clock", "hertz"),
        ("Time at the power cap", "percentunit"),
        ("PCIe sent", "binBps"),
        ("NVLink sent", "binBps"),
        ("PCIe replays", "short"),
        ("Probe phases", "s"),
    ],
)
def test_units_fit_the_metrics(title, unit):
    assert panel("node", title)["fieldConfig"]["defaults"]["unit"] == unit
