"""The docs are current, and what they link to, name and show is real."""

import re
import runpy
import shlex

import pytest

from gpu_health.config.arguments import COMMANDS
from gpu_health.doctor import job_log
from gpu_health.kubernetes.routes import METRICS
from gpu_health.model.reasons import REASONS
from gpu_health.outputs import catalogue
from parsers import PARSERS
from programs import ROOT
from rig import run

PAGES = {path: path.read_text() for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))}
FLAGS = {
    name: {flag for each in parser.arguments() for flag in each.option_strings} for name, parser in PARSERS.items()
}
BLOCK = re.compile(r"(?ms)^ *```(\w*)\n(.*?)^ *```$")


def found(pattern):
    """Each match in a page's inline code or shell blocks, with the page's name."""
    matches = []
    for page, text in PAGES.items():
        scripts = [body for language, body in BLOCK.findall(text) if language == "sh"]
        lines = [line.strip().partition(" # ")[0] for each in scripts for line in each.replace("\\\n", "").splitlines()]
        code = [*lines, *re.findall(r"`([^`\n]+)`", BLOCK.sub("", text))]
        matches += [(page.name, match) for each in code for match in re.findall(pattern, each)]
    assert matches
    return matches


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", PAGES[page]):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_generated_files_are_current():
    files = runpy.run_path(str(ROOT / "tools/docs/generate.py"))["files"]()
    assert [path.name for path, text in files.items() if path.read_text() != text] == [], "run make generate"


def test_links_lead_somewhere():
    broken = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_and_the_references_index_list_every_page():
    for index, folder in ((ROOT / "README.md", "docs"), (ROOT / "docs/reference/README.md", "docs/reference")):
        assert set((ROOT / folder).glob("*.md")) - {index, *(target for target, _ in links(index))} == set()


def test_commands_and_their_flags_exist():
    program = r"(?:^|sudo |/bin/|srun \S+ |-- |[|;&] )gpu-health-exporter"
    # In a sentence, a command goes without the program's name.
    calls = found(rf"(?:{program}|^(?=(?:{'|'.join(COMMANDS)}) --)) ?([a-z][\w-]*|(?=--))([^|&;]*)")
    wrong = [(page, command) for page, (command, _) in calls if command not in FLAGS]
    assert wrong == []
    for page, (command, rest) in calls:
        flags = re.findall(r"(?<!\S)--[\w.-]*\w", rest.partition(" -- ")[0])
        wrong += [(page, command, flag) for flag in flags if flag not in FLAGS[command]]
    assert wrong == []


def test_settings_that_are_named_alone_exist():
    known = set().union(*FLAGS.values())
    assert [each for each in found(r"^(--[a-z-]+\.[a-z.-]*[a-z])") if each[1] not in known] == []


def test_metrics_that_are_named_exist():
    families = [family for section in catalogue.SECTIONS.values() for family in section]
    known = {*REASONS, *METRICS, *(name for family in families for name in (family.name, *family.labels))}
    assert [each for each in found(r"^(gpu_\w*[a-z])(?:\{|$)") if each[1] not in known] == []


def test_make_targets_exist():
    targets = re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text())
    assert [each for each in found(r"^make (?:-s )?([a-z][\w-]*)") if each[1] not in targets] == []


def test_doctor_knows_each_message_that_troubleshooting_has_a_place_for():
    sections, _, table = PAGES[ROOT / "docs/troubleshooting.md"].partition("## Other errors")
    headings = re.findall(r"(?m)^## (.*)", sections.partition("## Ask why CUDA fails here")[2])
    messages = [*"; ".join(headings).split("; "), *re.findall(r"(?m)^\| `([^`]+)`", table)]
    assert [message for message in messages if not job_log.from_text(message).errors] == []


def test_what_has_been_tested_stands_once():
    assert [page.name for page in PAGES if "what-has-been-tested" in anchors(page)] == ["tested.md"]


@pytest.mark.parametrize("page", ["README.md", "docs/troubleshooting.md", "docs/history.md"])
def test_the_output_that_is_shown_is_what_the_demo_prints(page):
    """An ellipsis stands for what is left out, or differs from run to run."""
    sessions = [body for language, body in BLOCK.findall(PAGES[ROOT / page]) if language == "console"]
    assert sessions
    for command, _, shown in (session.partition("\n") for session in sessions):
        printed = run(*shlex.split(command.removeprefix("$ gpu-health-exporter "))).stdout
        assert re.fullmatch(".*".join(map(re.escape, shown.split("…"))), printed, re.DOTALL), printed
