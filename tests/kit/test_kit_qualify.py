"""What the kit's step makes of the figures of a real card, which no rehearsal has."""

import json
from types import SimpleNamespace

import pytest

from tools.realcard import qualify
from tools.realcard.session import Failed, Finished


def step(monkeypatch, rate=90, watts=650, outcome="passed"):
    gpu = {
        "gpu": 0,
        "uuid": "GPU-a",
        "mig_uuid": None,
        "tested": True,
        "outcome": outcome,
        "message": "It went wrong.",
        "memory": {"bytes_per_second": rate, "copy_bytes_per_second": 100},
        "watched": {"compute_power_watts": watts},
        "setting": {"power_limit_watts": 700},
    }
    finished = Finished(0, json.dumps({"summary": "", "notes": [], "gpus": [gpu]}))
    monkeypatch.setattr(qualify, "find_free", lambda session: ({}, ["GPU-a"]))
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


def test_a_missed_power_target_is_only_reported(monkeypatch):
    assert "of the power limit: 50%; the target is 90%" in step(monkeypatch, watts=350)


@pytest.mark.parametrize(("figures", "why"), [({"rate": 79}, "missed"), ({"outcome": "cant_tell"}, "went wrong")])
def test_it_fails_below_the_memory_target_and_without_a_pass(monkeypatch, figures, why):
    with pytest.raises(Failed, match=why):
        step(monkeypatch, **figures)
