"""The verdict follows what the driver itself does after an Xid, and what its status values mean."""

import pytest

from gpu_health.model.facts import ProbeFailure
from gpu_health.qualify import admission
from gpu_health.verdict import probe_safety
from states import State, address

OFF_THE_FABRIC = {"gpu_fabric_state": 3, "gpu_fabric_ready": 0, "gpu_nvlinks:up": 0}
NOT_READY = ProbeFailure("init", "CUDA_ERROR_SYSTEM_NOT_READY", 802, "cuInit")


def log_xid(state, text):
    state.log(f"NVRM: Xid (PCI:{address(0)[:-2]}): {text}")


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("94, Contained: SM (0x1). RST: No, D-RST: No", "ready"),
        ("94, Contained: GSP. RST: Yes, D-RST: No", "unavailable xid_fault"),
        ("175, Timeout after 6s of waiting for RPC response from GPU0 GSP!", "unavailable xid_fault"),
        ("176, PCIe_Correctable_Error Threshold 1 Exceeded for type 0x1 and version 1", "ready"),
        ("179, C2C containment detected. Containment code 0x1", "unavailable xid_fault"),
        ("182, PCIE_RESET_FAILURE: Classification: 2, Recommendation: Perform SBR", "unavailable xid_fault"),
        ("182, Possible PCIE_RESET_FAILURE: Classification: 0, Recommendation: Unknown", "ready"),
    ],
)
def test_an_xid_takes_a_gpu_out_where_the_driver_marks_it_for_a_reset(text, verdict):
    state = State()
    log_xid(state, text)
    assert state.verdicts() == [verdict, "ready"]
    assert all(found.action == "reset" for found in state.judge().gpus[0].conditions)


@pytest.mark.parametrize(
    ("machine", "verdict", "is_tried"),
    [
        ({"gpus": 1}, "ready", True),
        ({"gpus": 1, "in_job": True}, "ready", True),
        ({"gpus": 1, "name": "NVIDIA GB200"}, "degraded fabric_degraded", True),
        ({"gpus": 2}, "unavailable fabric_not_ready", False),
    ],
)
def test_only_a_lone_gpu_is_probed_and_qualified_while_off_the_fabric(machine, verdict, is_tried):
    state = State(**machine)
    state.poll(0, readings=OFF_THE_FABRIC)
    facts = state.facts()
    skip = probe_safety.why_no_context(facts.gpus[0], "", facts, state.policy, state.now)
    refusal = admission.why_refuse(facts.gpus[0], "", facts, state.policy, state.now, ())
    assert (state.verdicts()[0], skip is None, refusal is None) == (verdict, is_tried, is_tried)


def test_a_gpu_whose_neighbour_is_lost_is_not_a_lone_one():
    state = State()
    state.list_gpus(0)
    state.poll(0, readings=OFF_THE_FABRIC)
    assert state.verdicts()[0] == "unavailable fabric_not_ready"


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (NOT_READY, "fabric_not_ready"),
        (ProbeFailure("context", NOT_READY.error, NOT_READY.code, "cuCtxCreate"), "fabric_not_ready"),
        (ProbeFailure("init", "timeout"), "cuda_init_failed"),
        (ProbeFailure("init", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", 803, "cuInit"), "cuda_init_failed"),
        (ProbeFailure("kernel", "CUDA_ERROR_LAUNCH_FAILED", 719, "cuCtxSynchronize"), "probe_failed"),
    ],
)
def test_a_lone_gpu_off_the_fabric_has_one_reason_for_as_long_as_cuda_fails(failure, reason):
    state = State(1)
    state.poll(0, readings=OFF_THE_FABRIC)
    for _ in range(2):  # the verdict must stay once it has excused the failure
        state.probe(0, failure, times=2)
        verdict = state.judge()
        reasons = [found.reason for found in (*verdict.conditions, *verdict.gpus[0].conditions)]
        assert (verdict.gpus[0].state, reasons) == ("unavailable", [reason])
    state.wait(state.policy.probe_interval)
    assert state.due() == [0]
    state.probe(0)
    assert state.verdicts() == ["ready"]


@pytest.mark.parametrize(
    ("action", "verdict"),
    [(0, "ready"), (3, "degraded fabric_degraded"), (4, "unavailable reset_required"), (5, "degraded fabric_degraded")],
)
def test_no_request_of_the_driver_goes_unsaid(action, verdict):
    state = State()
    state.poll(0, readings={"gpu_recovery_action": action})
    assert state.verdicts() == [verdict, "ready"]


def test_a_recovery_action_that_a_sandbox_refuses_is_no_fault_and_no_proof_of_recovery():
    state = State(1, probe_interval=0)
    state.poll(0, erring=["gpu_recovery_action"])
    assert state.verdicts() == ["ready"]
    log_xid(state, "119, Timeout after 6s of waiting for RPC response from GPU0 GSP!")
    state.wait(2 * state.policy.fault_hold, polls=4)
    assert state.verdicts() == ["unavailable xid_fault"]
    state.poll(0, readings={"gpu_recovery_action": 0})
    assert state.verdicts() == ["ready"]


@pytest.mark.parametrize(("code", "is_lost"), [(999, True), (13, False), (25, False), (26, False)])
def test_a_call_that_the_library_lacks_loses_no_gpu(code, is_lost):
    state = State()
    state.refuse(1, code)
    state.log("NVRM: Check failed: GPU lost from the bus [NV_ERR_GPU_IS_LOST]")
    assert state.verdicts()[1] == ("unavailable gpu_lost" if is_lost else "unknown query_failed")
