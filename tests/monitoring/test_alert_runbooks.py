"""Every reason and every alert leads to a runbook that can be followed."""

import re

import pytest

from gpu_health.model.reasons import HARDWARE_REASONS, REASONS
from programs import ROOT
from rig import run
from servers import RULES

FOLDER = ROOT / "docs/runbooks"
PAGES = sorted(FOLDER.glob("*.md"))
RULE_TEXT = "".join(path.read_text() for path in RULES)
SYMPTOMS = set(re.findall(r"labels: \{reason: (\w+)", RULE_TEXT))
SEND_BACK = "When to send the card back"
LINKED = set(re.findall(r"docs/runbooks/(\w+)\.md", RULE_TEXT))


def headings(path):
    return re.findall(r"(?m)^## (.*)", path.read_text())


def test_there_is_a_runbook_for_each_reason_and_alert_and_no_other():
    assert {path.stem for path in FOLDER.glob("*.md")} == {*REASONS, *SYMPTOMS, *LINKED, "README"}


def test_runbooks_answer_the_same_questions():
    for name in {*REASONS, *SYMPTOMS, *LINKED}:
        doctors = name in REASONS and REASONS[name].scope == "doctor"
        wanted = ["Fix"] if doctors else ["What users see", "Confirm", "Fix"]
        assert headings(FOLDER / f"{name}.md") in (wanted, [*wanted, SEND_BACK]), name


def test_a_page_says_when_to_send_the_card_back_where_that_can_come_of_it():
    answers = {page.stem: page.read_text().partition(f"## {SEND_BACK}\n\n")[2] for page in PAGES}
    assert [name for name in HARDWARE_REASONS if not answers[name]] == []
    assert [name for name, text in answers.items() if text and "README.md#send-a-card-back" not in text] == []


def test_a_page_with_a_hosts_commands_leads_to_the_kubernetes_way():
    texts = {page.stem: page.read_text() for page in PAGES if not page.stem.startswith(("README", "slurm_"))}
    for_a_host = {name for name, text in texts.items() if re.search("sudo |systemctl|journalctl", text)}
    assert "fabric_not_ready" in for_a_host
    assert [name for name in for_a_host if "README.md#on-kubernetes" not in texts[name]] == []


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
