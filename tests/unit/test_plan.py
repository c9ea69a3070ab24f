"""When probes run, with the time passed in."""

import math

import pytest

from gpu_health.model.facts import Pause, ProbeFailure
from gpu_health.monitor.probing.records import ProbeResult, TargetKey
from gpu_health.verdict import probe_safety
from states import State, address, usage

CONTEXT_FAILS = ProbeFailure("context", "CUDA_ERROR_NOT_SUPPORTED", 801, "cuCtxCreate")
CUINIT_FAILS = ProbeFailure("init", "CUDA_ERROR_UNKNOWN", 999, "cuInit")
XID = f"NVRM: Xid (PCI:{address(0)[:-2]}): 13, pid=1, Ch 8"
JOB = usage(900, jobs={9: 900})


def probed(gpus=1, **policy):
    state = State(gpus, **policy)
    for slot in range(gpus):
        state.probe(slot)
    state.wait(2)
    return state


def test_a_gpu_with_mig_on_and_no_instance_is_skipped_once_and_not_waited_for():
    state, key = State(1), TargetKey(address(0), "")
    state.poll(0, instances=[])
    assert state.plan().skip == {key: "unavailable"}
    state.node.records.began(key, state.now)
    state.node.records.ended(key, ProbeResult(skip="unavailable", owes="start"), state.now)
    state.wait(2)
    assert (state.plan().skip, state.plan().is_incomplete) == ({}, False)


def test_two_at_a_time_and_one_on_each_gpu():
    state = State(4)
    state.poll(0, instances=[usage(), usage()])
    assert state.plan().start == [TargetKey(address(0), "MIG-0"), TargetKey(address(1), "")]
    assert state.plan(running=[TargetKey(address(0), "MIG-0")]).start == [TargetKey(address(1), "")]
    assert state.plan(is_stuck=True, still_alive=[TargetKey(address(3), "")]).start == [TargetKey(address(3), "")]


@pytest.mark.parametrize(
    ("results", "after", "is_awaited"),
    [
        ([{}], 300, False),
        ([{"failure": CONTEXT_FAILS}], 1, True),
        ([{"failure": CONTEXT_FAILS}] * 2, 60, False),
        ([{"failure": ProbeFailure("init", "not_started")}], 60, False),
        ([{"skip": "killed"}], 45, False),
    ],
)
def test_the_next_probe_follows_from_the_last(results, after, is_awaited):
    state = State(1, probe_settle=45)
    for result in results:
        state.probe(0, **result)
    plan = state.plan()
    assert (plan.start, plan.wake_at, plan.is_incomplete) == ([], pytest.approx(state.now + after), is_awaited)
    assert state.plan(repeats=False).wake_at == (plan.wake_at if is_awaited else math.inf)
    state.wait(after + 0.01)
    assert state.due() == [0]


def test_a_gpu_is_probed_once_it_has_settled():
    state = probed()
    state.poll(0, use=JOB)
    state.wait(5)
    state.poll(0)
    assert (state.due(), state.plan().wake_at) == ([], state.now + 60)
    state.wait(60, polls=12)
    assert state.due() == [0]


def test_an_xid_asks_for_a_probe_at_most_once_in_five_seconds():
    state = probed(2)
    state.log(XID)
    assert state.due() == [0]
    state.node.records.began(TargetKey(address(0), ""), state.now, after_xid=True)
    state.probe(0)
    state.wait(2)
    state.log(XID)
    assert (state.due(), state.plan().wake_at) == ([], pytest.approx(state.now + 3, abs=0.01))


def test_a_reload_the_end_of_a_pause_and_another_answer_from_cuinit_ask_for_probes():
    state = probed(2)
    assert state.due() == []
    state.log("NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.65.06")
    assert state.due() == [0, 1]

    state = probed(2)
    state.see(pauses=(Pause(True, None, ("1",)),))
    assert state.due() == []
    state.see(pauses=())
    assert state.due() == [1]

    state = probed(2)
    state.probe(0, CUINIT_FAILS)
    assert state.due() == [1]


def test_a_pause_of_one_gpu_or_instance_leaves_the_others():
    state = State(2)
    state.poll(1, instances=[usage(), usage()])
    state.see(pauses=(Pause(True, None, ("0", "mig-0")),))
    plan = state.plan()
    assert plan.skip == {TargetKey(address(0), ""): "paused", TargetKey(address(1), "MIG-0"): "paused"}
    assert plan.start == [TargetKey(address(1), "MIG-1")]


@pytest.mark.parametrize(("codes", "due"), [({1: 999}, [1]), ({0: 999, 1: 999}, []), ({1: 15}, []), ({1: 4}, [])])
def test_cuinit_is_tried_on_a_gpu_that_only_errs_beside_one_that_answers(codes, due):
    state = probed(2)
    for index, code in codes.items():
        state.refuse(index, code)
    assert state.due() == due


@pytest.mark.parametrize(
    ("use", "pause", "skips"),
    [
        (usage(), None, ["settling", None, None]),
        (usage(mode="exclusive_process"), None, ["exclusive", "exclusive", None]),
        (usage(), Pause(True, None), ["paused", None, None]),
        (usage(), Pause(True, None, ("0",)), ["paused", None, None]),
        (usage(), Pause(False, None), ["paused"] * 3),
        (JOB, None, ["in_use"] * 3),
        (usage(900, mode="exclusive_process"), None, ["exclusive", "exclusive", "in_use"]),
        (usage(mode="prohibited"), None, ["unavailable"] * 3),
    ],
)
def test_what_each_claim_lifts(use, pause, skips):
    state = State(1)
    state.poll(0, use=JOB)
    state.poll(0, use=use)
    state.see(pauses=(pause,) if pause else ())
    facts = state.facts()
    claims = ("none", "before_job", "reserved")
    assert [probe_safety.why_no_context(facts.gpus[0], "", facts, state.policy, state.now, c) for c in claims] == skips


@pytest.mark.parametrize(("failure", "due"), [(None, []), (ProbeFailure("context", "timeout"), [0])])
def test_the_end_of_a_stuck_probe_calls_for_another_only_if_that_one_had_timed_out(failure, due):
    state = State(1)
    state.probe(0, failure, times=2)
    state.node.records.got_stuck(TargetKey(address(0), ""), 4242)
    state.wait(2)
    state.node.records.follow_stuck([4242])
    assert state.due() == []
    state.node.records.follow_stuck([])
    assert state.due() == due
