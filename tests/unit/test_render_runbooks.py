"""The runbooks as the daemon serves them."""

import runpy

import pytest

from gpu_health.web.runbook_pages import RENDERED
from programs import ROOT


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "tools/docs/render_runbooks.py"))


def test_the_rendered_runbooks_are_current(script):
    changed = set(script["rendered"]().splitlines()) ^ set(RENDERED.read_text().splitlines())
    assert {line.partition(",")[0] for line in changed} == set(), "run make generate"


@pytest.mark.parametrize(
    ("markdown", "expected"),
    [
        ("## `clear`, then reset", '<h2 id="clear-then-reset">'),
        ("[a](served.md#b)", '<a href="served.md#b">a</a>'),
        ("[a](../tls.md#b)", "<p>a (<code>docs/tls.md</code> in the exporter's manual)</p>"),
        ("on <node>", "on &lt;node&gt;"),
        ("| a |\n| --- |\n| b |", "<td>b</td>"),
    ],
)
def test_rendering(script, markdown, expected):
    assert expected in script["render"](markdown, {"served.md"})
