"""What the kit's step makes of the figures of a real card, which no rehearsal has."""

import json
from types import SimpleNamespace

import pytest
from realcard import qualify
from realcard.session import Failed, Finished


def step(monkeypatch, rate=90, watts=650, outcome="passed"):
    gpu = {
        "gpu": 0,
        "mig_uuid": None,
        "tested": True,
        "outcome": outcome,
        "message": "It went wrong.",
        "memory": {"bytes_per_second": rate, "copy_bytes_per_second": 100},
        "watched": {"compute_power_watts": watts},
        "setting": {"power_limit_watts": 700},
    }
    finished = Finished(0, json.dumps({"summary": "", "notes": [], "gpus": [gpu]}))
    monkeypatch.setattr(qualify, "free_targets", lambda document, mask: ["GPU-a"])
    session = SimpleNamespace(
        run=lambda command: finished,
        exporter=lambda *words: words,
        quick=False,
        simulated_node=None,
        notes={},
        lines=[],
    )
    qualify.try_qualify(session)
    return "\n".join(session.lines)


def test_it_passes_at_the_targets_and_where_a_card_has_no_reading(monkeypatch):
    assert "of the copy rate: 80%" in step(monkeypatch, rate=80, watts=630)
    assert "of the power limit: not known" in step(monkeypatch, watts=None)


@pytest.mark.parametrize(
    ("figures", "why"), [({"rate": 79}, "missed"), ({"watts": 620}, "missed"), ({"outcome": "cant_tell"}, "went wrong")]
)
def test_it_fails_below_either_and_without_a_pass(monkeypatch, figures, why):
    with pytest.raises(Failed, match=why):
        step(monkeypatch, **figures)
