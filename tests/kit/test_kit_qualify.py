"""What the kit's step makes of the figures of a real card, which no rehearsal has."""

import json
import re
from types import SimpleNamespace

import pytest
from kit_runs import one_step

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
        "compute": None,
        "peers": [],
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


@pytest.mark.slow
def test_it_records_what_each_card_ran_even_if_one_fails(make_node, tmp_path):
    node = make_node(3)
    node.set(1, capability=75)
    node.set(2, bad_multiprocessor=("all", "tensor", 1))
    assert one_step(node, tmp_path, "qualify")["outcome"] == "failed"
    summary = (tmp_path / "results/summary.txt").read_text()
    for pattern in (
        r"GPU 0: known answers: \d+ of fp32, \d+ of fp64, \d+ of bf16, \d+ of tensor, \d+ of shared_memory; .*: none",
        "GPU 0: shared memory: 512 bytes on 4 of 4",
        "GPU 0: peers that got data by the stores and loads of kernels: 1",
        "GPU 1: BF16: not run",
        "GPU 2: known answers: .* wrong result: tensor",
    ):
        assert re.search(pattern, summary)


def test_a_missed_power_target_is_only_reported(monkeypatch):
    assert "of the power limit: 50%; the target is 90%" in step(monkeypatch, watts=350)


@pytest.mark.parametrize(("figures", "why"), [({"rate": 79}, "missed"), ({"outcome": "cant_tell"}, "went wrong")])
def test_it_fails_below_the_memory_target_and_without_a_pass(monkeypatch, figures, why):
    with pytest.raises(Failed, match=why):
        step(monkeypatch, **figures)
