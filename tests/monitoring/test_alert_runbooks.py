"""Every reason and every alert leads to a runbook that can be followed."""

import re

import pytest

from gpu_health.model.reasons import REASONS
from programs import ROOT
from rig import run
from servers import RULES

FOLDER = ROOT / "docs/runbooks"
PAGES = sorted(FOLDER.glob("*.md"))
RULE_TEXT = "".join(path.read_text() for path in RULES)
SYMPTOMS = set(re.findall(r"labels: \{reason: (\w+)", RULE_TEXT))
LINKED = set(re.findall(r"docs/runbooks/(\w+)\.md", RULE_TEXT))


def headings(path):
    return re.findall(r"(?m)^## (.*)", path.read_text())


def test_there_is_a_runbook_for_each_reason_and_alert_and_no_other():
    assert {path.stem for path in FOLDER.glob("*.md")} == {*REASONS, *SYMPTOMS, *LINKED, "README"}


def test_runbooks_answer_the_same_questions():
    steps = ["What users see", "Confirm", "Fix"]
    for name in {*REASONS, *SYMPTOMS}:
        doctors = name in REASONS and REASONS[name].scope == "doctor"
        wanted = ["Fix"] if doctors else [*steps, "When to send the card back"]
        assert headings(FOLDER / f"{name}.md") == wanted, name
    for name in LINKED:
        assert headings(FOLDER / f"{name}.md")[:3] == steps, name


def test_the_settings_that_they_name_exist():
    named = {flag for page in PAGES for flag in re.findall(r"--[a-z]+\.[a-z.-]*[a-z]", page.read_text())}
    assert "--fault.hold" in named
    assert named - set(re.findall(r"--[a-z.-]+", run("--help").stdout)) == set()


@pytest.mark.parametrize("command", [r"nvidia-smi -r\b", r"nvidia-smi .*-mig\b", "modprobe -r|rmmod"])
def test_commands_that_the_exporter_would_block_run_under_a_pause(command):
    blocks = [block for page in PAGES for block in re.findall(r"(?s)```sh\n(.*?)```", page.read_text())]
    lines = [line for block in blocks for line in block.splitlines() if re.search(command, line)]
    assert lines
    assert [line for line in lines if not line.startswith("sudo gpu-health-exporter pause -- ")] == []
