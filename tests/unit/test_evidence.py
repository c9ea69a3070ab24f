"""What counts as proof, and how long a failure stands."""

import pytest

from gpu_health.model.facts import Pause, ProbeFailure
from gpu_health.monitor.faults import Moment
from states import GONE_PID, PROBE_PID, State, address, usage

CONTEXT_FAILS = ProbeFailure("context", "CUDA_ERROR_NOT_SUPPORTED", 801, "cuCtxCreate")
CUINIT_FAILS = ProbeFailure("init", "CUDA_ERROR_UNKNOWN", 999, "cuInit")
WRONG = ProbeFailure("verify", "wrong_result", detail="1 word differs")
LOADED = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.65.06"
JOB = usage(900, jobs={9: 900})
CALM = {"gpu_recovery_action": 0}
FAILED = ["unavailable probe_failed"]


def proof(state):
    found = state.facts().gpus[0].proof("")
    return found and (found.by, round(state.now - found.at))


def test_proof_is_the_latest_passed_probe_or_new_job():
    state = State(1)
    assert proof(state) is None
    state.probe(0)
    state.wait(10)
    assert proof(state) == ("probe", 10)
    state.poll(0, use=JOB)
    state.wait(20)
    assert proof(state) == ("job", 20)
    assert State(1, saved=state.saved()).facts().gpus[0].proofs == state.facts().gpus[0].proofs


def test_a_job_is_no_proof_until_it_has_made_its_context():
    state = State(1)
    for _ in range(2):
        state.poll(0, use=usage(14, jobs={9: 14}))  # as a real H200 lists a process that is making its context
        assert proof(state) is None
    state.poll(0, use=usage(529, jobs={9: 529}))
    assert proof(state) == ("job", 0)


@pytest.mark.parametrize(("pid", "gap"), [(PROBE_PID, 0), (GONE_PID, 0), (9, 100)])
def test_a_probe_or_a_process_of_unknown_age_is_no_job(pid, gap):
    state = State(1)
    state.wait(gap, polls=0)
    state.poll(0, use=usage(400, jobs={pid: 400}))
    assert proof(state) is None


def test_another_commands_probe_does_not_hold_an_exclusive_gpu():
    state = State(1)
    state.poll(0, use=usage(400, jobs={PROBE_PID: 400}, mode="exclusive_process"))
    assert state.verdicts() == ["ready exclusive_mode"]


@pytest.mark.parametrize(
    ("event", "verdicts"),
    [
        (lambda state: state.wait(700), FAILED),
        (lambda state: state.probe(0, ProbeFailure("init", "not_started")), FAILED),
        (lambda state: state.probe(0, skip="in_use", cuda_started=True), FAILED),
        (lambda state: (state.poll(0, use=JOB), state.wait(500)), FAILED),
        (lambda state: (state.poll(0, use=JOB), state.wait(700)), ["ready"]),
        (lambda state: state.probe(0), ["ready"]),
        (lambda state: state.log(LOADED), ["ready"]),
        (lambda state: state.node.clear(None, state.now), ["ready"]),
    ],
)
def test_what_ends_a_failed_probe_also_after_a_restart(event, verdicts):
    earlier = State(1)
    earlier.probe(0, CONTEXT_FAILS)
    assert earlier.verdicts() == ["ready"]
    earlier.probe(0, CONTEXT_FAILS)
    state = State(1, saved=earlier.saved())
    state.wait(1)
    assert state.verdicts() == FAILED
    event(state)
    assert state.verdicts() == verdicts


def test_a_node_wide_cuinit_failure_outlasts_a_restart():
    state = State(2)
    for slot in (0, 1, 0, 1):
        state.probe(slot, CUINIT_FAILS)
    for daemon in (state, State(2, saved=state.saved())):
        assert [found.reason for found in daemon.judge().conditions] == ["cuda_init_failed"]


@pytest.mark.parametrize("policy", [{}, {"probe_interval": 0}])
def test_a_wrong_result_ends_only_with_a_right_one_after_the_hold(policy):
    state = State(1, **policy)
    state.poll(0, readings=CALM)
    state.probe(0, WRONG)
    state.probe(0)
    state.poll(0, use=JOB, readings=CALM)
    state.wait(7000)
    assert state.verdicts() == FAILED
    state.probe(0)
    assert state.verdicts() == ["ready"]


def test_a_failure_that_was_explained_counts_only_if_it_comes_again():
    state = State(1)
    state.poll(0, readings={"gpu_recovery_action": 1})
    state.probe(0, CONTEXT_FAILS, times=2)
    assert state.verdicts() == ["unavailable reset_required"]
    state.poll(0, readings=CALM)
    state.wait(2)
    assert (state.verdicts(), state.due()) == (["ready"], [0])
    state.probe(0, CONTEXT_FAILS)
    assert state.verdicts() == FAILED


def test_a_later_condition_that_passes_does_not_end_an_older_failure():
    state = State(1)
    state.probe(0, CONTEXT_FAILS, times=2)
    state.wait(60)
    state.poll(0, use=usage(mode="prohibited"))
    assert state.verdicts() == ["unavailable compute_prohibited"]
    state.poll(0)
    assert state.verdicts() == FAILED


def test_a_neighbour_that_cannot_be_probed_hides_no_cuinit_failure():
    state = State(2)
    state.probe(1)
    state.probe(0, CUINIT_FAILS, times=2)
    assert state.verdicts() == ["ready", "ready"]  # until the neighbour has been tried
    state.probe(1, skip="paused", owes="start")
    assert state.verdicts() == [*FAILED, "ready"]


@pytest.mark.parametrize(("out_of_time", "verdicts"), [(False, ["ready"]), (True, FAILED)])
def test_one_timeout_is_enough_only_when_time_is_up(out_of_time, verdicts):
    state = State(1, out_of_time=out_of_time)
    state.probe(0, ProbeFailure("context", "timeout"))
    assert state.verdicts() == verdicts


def test_stale_readings_are_no_evidence_and_our_own_stop_is_no_fault():
    state = State(1)
    state.wait(36, polls=0)
    assert state.verdicts() == ["unknown query_failed"]
    state.see(awake_since=state.now)
    assert state.verdicts() == ["unknown"]
    state.wait(1)
    assert state.verdicts() == ["ready"]


@pytest.mark.parametrize(("may_have_waited", "count"), [(40, 1), (0, 2)])
def test_an_event_that_waited_in_the_queue_counts_once(may_have_waited, count):
    state = State(1)
    state.log(f"NVRM: Xid (PCI:{address(0)[:-2]}): 13, pid=1, Ch 8")
    state.wait(30)
    state.node.nvml_xid(address(0), 13, state.now - may_have_waited, Moment(state.now, 0))
    assert state.facts().gpus[0].xids[0].count == count


def test_reading_the_facts_changes_nothing():
    state = State(2)
    state.log(f"NVRM: Xid (PCI:{address(0)[:-2]}): 79, pid=1, Ch 8")
    state.probe(1, CONTEXT_FAILS, times=2)
    state.see(pauses=(Pause(True, None),))
    facts, saved = state.facts(), state.saved()
    assert (state.node.facts(), state.node.facts(), state.saved()) == (facts, facts, saved)
