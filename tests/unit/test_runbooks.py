"""The runbooks can be read by name, and nothing else can."""

import pytest

from gpu_health.commands import runbooks
from gpu_health.model.reasons import REASONS
from programs import ROOT


def test_each_reason_has_its_runbook():
    assert set(REASONS) <= set(runbooks.names())
    assert runbooks.read("gpu_lost") == (ROOT / "docs/runbooks/gpu_lost.md").read_text()


@pytest.mark.parametrize("name", ["", "README", "gpu_lost.md", "../commands", "*", "gpu_lost\0"])
def test_other_names_are_refused(name):
    with pytest.raises(KeyError):
        runbooks.read(name)
