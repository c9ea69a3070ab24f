"""When a timeout counts, what shows that a job has worked, and whose turn it is."""

import contextlib

import pytest

from gpu_health.model.facts import ProbeFailure
from gpu_health.monitor.probing.records import TargetKey
from gpu_health.monitor.probing.turns import Turns
from gpu_health.verdict import cuda_rules
from states import PROBE_PID, State, address, usage

TIMEOUT = ProbeFailure("context", "timeout")
KEY = TargetKey(address(0), "")
IDLE, LOADED = {"gpu_utilization_ratio": 0}, {"gpu_utilization_ratio": 0.3}


def awaits_second_try(state):
    return cuda_rules.awaits_second_try(state.node.records.get(KEY), state.policy)


def run_job(state, use, readings=IDLE, seconds=600):
    state.poll(0, use=use, readings=readings)
    state.wait(seconds, polls=30)
    state.poll(0, readings=IDLE)


@pytest.mark.parametrize(
    "earlier", [{"failure": TIMEOUT}, {"skip": "killed", "cut_short_after": 5, "times": 6}], ids=["timeout", "sum"]
)
@pytest.mark.parametrize(
    ("use", "readings", "seconds", "has_worked"),
    [
        (usage(4000, jobs={9: 4000}), IDLE, 100, True),
        (usage(4000), IDLE, 100, True),  # a container hides the process
        (usage(None, jobs={9: None}), IDLE, 100, True),
        (usage(500, jobs={9: 500}), LOADED, 100, True),
        (usage(500, jobs={9: 500}), {}, 100, True),
        (usage(500, jobs={9: 500}), IDLE, 10, True),
        (usage(500, jobs={9: 500}), IDLE, 100, False),
        (usage(1500, jobs={9: 500, 10: 500, 11: 500}), IDLE, 100, False),
        (usage(4, jobs={9: 4}), LOADED, 10, False),
        (usage(500, jobs={PROBE_PID: 500}), LOADED, 10, False),
        (usage(500), IDLE, 10, False),
        (usage(), IDLE, 100, False),
    ],
)
def test_a_timeout_counts_until_a_job_has_worked(earlier, use, readings, seconds, has_worked):
    state = State(1)
    state.probe(0, **earlier)
    run_job(state, use, readings, seconds)
    assert awaits_second_try(state) != has_worked


def test_probes_that_were_cut_short_count_only_once_they_add_up_to_the_timeout():
    state = State(1)
    state.probe(0, skip="killed", cut_short_after=5, times=5)
    assert not awaits_second_try(state)
    state.probe(0, skip="killed", cut_short_after=5)
    assert (awaits_second_try(state), state.verdicts()) == (True, ["ready"])
    state.node.clear(None, state.now)
    assert not awaits_second_try(state)


def test_memory_that_hung_processes_leave_behind_is_no_job():
    state = State(1)
    state.probe(0, TIMEOUT)
    state.poll(0, use=usage(1500, jobs={9: 500, 10: 500, 11: 500}), readings=IDLE)
    state.wait(100)
    run_job(state, usage(1500), seconds=10)
    assert awaits_second_try(state)


def test_a_job_that_was_already_there_excuses_no_timeout():
    state = State(1, probe_in_use=True)
    state.poll(0, use=usage(4000, jobs={9: 4000}), readings=LOADED)
    state.probe(0, TIMEOUT)
    state.wait(30, polls=6)
    state.probe(0, TIMEOUT)
    assert state.verdicts() == ["unavailable probe_failed"]


@pytest.mark.parametrize(("before", "verdict"), [(1, "ready"), (2, "unavailable probe_failed")])
def test_a_job_that_works_parts_two_timeouts_but_ends_no_verdict(before, verdict):
    state = State(1)
    state.probe(0, TIMEOUT, times=before)
    run_job(state, usage(4000, jobs={9: 4000}), seconds=60)
    state.probe(0, TIMEOUT)
    assert state.verdicts() == [verdict]


def test_a_hang_in_cuinit_does_not_wait_for_the_other_gpus():
    state = State(2)
    state.probe(1)
    state.probe(0, ProbeFailure("init", "timeout"), times=2)
    assert state.verdicts() == ["unavailable probe_failed", "ready"]


def test_no_routine_probe_starts_beside_a_second_try():
    state = State(2)
    assert (len(state.plan().start), state.plan(has_lone_probe=True).start) == (2, [])


@pytest.mark.parametrize(
    ("line", "may_run"),
    [
        ("shared shared", [True, True]),
        ("shared alone shared", [True, False, False]),
        ("alone shared alone", [True, False, False]),
    ],
)
def test_no_probe_passes_one_that_must_run_alone(line, may_run):
    turns = Turns()
    with contextlib.ExitStack() as stack:
        joined = [stack.enter_context(turns.join()) for _ in line.split()]
        for turn, kind in zip(joined, line.split(), strict=True):
            turn.is_alone = kind == "alone"
        assert [turns.has_come(turn) for turn in joined] == may_run
    assert not turns.has_lone_probe
