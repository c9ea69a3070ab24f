"""Probes find what NVML cannot, and never get in a job's way."""

import os
import signal

import pytest

from rig import JOB, becomes, soon


@pytest.mark.slow
def test_failures_are_charged_to_their_gpu_and_phase(make_node):
    cases = [
        ({"cuInit": 3}, "init", "CUDA_ERROR_NOT_INITIALIZED"),
        ({"cuCtxCreate": 801}, "context", "CUDA_ERROR_NOT_SUPPORTED"),
        ({"cuMemAlloc": 2}, "memory", "CUDA_ERROR_OUT_OF_MEMORY"),
        ({"cuLaunchKernel": "crash"}, "kernel", "crash"),
        ({"cuCtxSynchronize": 12345}, "kernel", "CUDA_ERROR_12345"),
        ({"cuMemcpyDtoH": 214}, "verify", "CUDA_ERROR_ECC_UNCORRECTABLE"),
    ]
    node = make_node(len(cases) + 1)
    for slot, (faults, _, _) in enumerate(cases):
        node.fail(slot, **faults)
    exporter = node.start()
    becomes(exporter.verdicts, ["unavailable probe_failed"] * len(cases) + ["ready"])
    for slot, (_, phase, error) in enumerate(cases):
        assert exporter.value("gpu_probe_error_info", gpu=slot, phase=phase, error=error) == 1
        assert exporter.labels("gpu_probe_failures_total", "phase", gpu=slot) == {phase}
        node.repair(slot)
    becomes(exporter.verdicts, ["ready"] * (len(cases) + 1))
    assert exporter.value("gpu_probe_error_info") is None
    assert max(each["bytes"] for each in node.journal("alloc")) <= 2**20


def test_timeout(make_node):
    node = make_node(1)
    node.fail(0, cuLaunchKernel="hang")
    exporter = node.start("--probe.timeout=1500ms")
    becomes(lambda: exporter.value("gpu_probe_error_info", phase="kernel", error="timeout"), 1)
    becomes(lambda: exporter.verdict(0), "unavailable probe_failed")


def test_one_failure_is_retried_and_is_no_verdict(make_node):
    node = make_node(1)
    node.fail(0, cuCtxCreate="hang")
    exporter = node.start("--probe.interval=1h")
    soon(lambda: node.journal("hang"))
    os.kill(node.journal("hang")[0]["pid"], signal.SIGSEGV)
    becomes(lambda: len(node.journal("hang")), 2)
    becomes(lambda: (exporter.value("gpu_probe_failures_total"), exporter.verdict(0)), (1, "ready"))


def test_one_wrong_result_is_a_fault_that_good_ones_do_not_clear(node):
    node.set(0, flips_a_bit=True)
    exporter = node.start()
    becomes(lambda: exporter.value("gpu_probe_error_info", phase="verify", error="wrong_result"), 1)
    node.repair(0)
    becomes(lambda: exporter.value("gpu_probe_success"), 2)
    assert exporter.verdicts() == ["unavailable probe_failed", "ready"]


def test_probe_killed_from_outside_is_skipped(make_node):
    node = make_node(1)
    node.fail(0, cuLaunchKernel="hang")
    exporter = node.start()
    soon(lambda: node.journal("hang"))
    os.kill(node.journal("hang")[0]["pid"], signal.SIGKILL)
    node.repair(0)
    becomes(lambda: exporter.value("gpu_probe_success"), 1)
    assert exporter.value("gpu_probe_skipped_total", reason="killed") == 1
    assert exporter.value("gpu_probe_failures_total") == 0


def test_older_ptx_is_tried_where_the_newest_is_refused(node):
    node.configure(newest_ptx=6.0)
    exporter = node.start()
    becomes(lambda: exporter.value("gpu_probe_success"), 2)


def test_no_context_where_a_job_could_suffer(make_node):
    cases = [
        ({"mode": "exclusive_process"}, "exclusive"),
        ({"processes": [(JOB, 2000, None)]}, "in_use"),
        ({"leaked_mib": 300}, "in_use"),
        ({"faults": {"nvmlDeviceGetMemoryInfo": 3}}, "unavailable"),
        ({"mode": "exclusive_process", "faults": {"nvmlDeviceGetComputeMode": 3}}, "exclusive"),
    ]
    node = make_node(len(cases))
    node.process(2, "sh")  # as in a container, where an empty list proves nothing
    for slot, (setup, _) in enumerate(cases):
        node.set(slot, **setup)
    exporter = node.start()
    for slot, (_, reason) in enumerate(cases):
        soon(lambda slot=slot, reason=reason: exporter.value("gpu_probe_skipped_total", gpu=slot, reason=reason) >= 2)
    assert node.journal("context") == []
    assert exporter.value("gpu_probe_success") is None
    assert exporter.value("gpu_devices", seen_by="cuda") == len(cases)


@pytest.mark.parametrize(
    "change", [{"mode": "exclusive_process"}, {"processes": [(JOB, 2000, None)]}, {"leaked_mib": 300}], ids=str
)
def test_change_during_cuinit_is_seen_before_the_context(make_node, change):
    node = make_node(1)
    node.fail(0, cuInit="hang")
    exporter = node.start("--poll.interval=1h")  # so that only a fresh look can see it
    soon(lambda: node.journal("hang"))
    node.set(0, **change, faults={})
    soon(lambda: exporter.value("gpu_probe_skipped_total"))
    assert node.journal("context") == []


def test_job_that_wins_the_race_for_an_exclusive_gpu_is_no_failure(make_node):
    node = make_node(1)
    node.set(0, mode="exclusive_process", faults={"cuCtxCreate": "hang"})
    exporter = node.start("--probe.exclusive")
    soon(lambda: node.journal("hang"))
    node.set(0, processes=[(JOB, 2000, None)], faults={})
    soon(lambda: exporter.value("gpu_probe_skipped_total", reason="in_use"))
    assert exporter.value("gpu_probe_failures_total") == 0


@pytest.mark.slow
def test_no_context_until_settled_even_across_a_restart(make_node):
    node = make_node(4)
    node.run(0, JOB, 2000)
    node.run(1, JOB, 2000)
    node.set(3, mode="prohibited")
    node.set(2, mode="prohibited")
    first = node.start("--probe.settle=1h")
    node.repair(0)
    node.repair(2)
    becomes(lambda: first.labels("gpu_probe_skipped_total", "gpu", reason="settling"), {"0", "2"})
    first.stop()
    node.repair(1)
    node.repair(3)
    second = node.start("--probe.settle=1h")
    becomes(lambda: second.labels("gpu_probe_skipped_total", "gpu", reason="settling"), {"0", "1", "2", "3"})
    assert node.journal("context") == []


@pytest.mark.slow
def test_xid_or_having_settled_brings_a_probe_forward(node):
    node.run(1, JOB, 2000)
    exporter = node.start("--probe.interval=1h")
    becomes(lambda: (exporter.value("gpu_probe_attempts_total"), exporter.value("gpu_probe_skipped_total")), (1, 1))
    node.xid(0, 13)
    node.repair(1)
    becomes(lambda: [exporter.value("gpu_probe_attempts_total", gpu=gpu) for gpu in (0, 1)], [2, 1])


def test_opting_in(make_node):
    node = make_node(4)
    node.set(0, mode="exclusive_process")
    node.run(1, JOB, 2000)
    node.run(2, JOB, 80_000)  # under 2 GiB are free
    node.set(3, mode="exclusive_process", processes=[(JOB, 2000, None)])
    exporter = node.start("--probe.exclusive", "--probe.in-use")
    becomes(lambda: exporter.labels("gpu_probe_success", "gpu"), {"0", "1"})
    becomes(lambda: exporter.labels("gpu_probe_skipped_total", "gpu", reason="in_use"), {"2", "3"})
    assert {each["gpu"] for each in node.journal("context")} == {0, 1}


def test_own_probe_is_not_a_job(make_node):
    node = make_node(1)
    node.set(0, mode="exclusive_process", faults={"cuLaunchKernel": "hang"})
    exporter = node.start("--probe.exclusive", "--probe.settle=1h")
    soon(lambda: exporter.value("gpu_memory_used_bytes"))
    assert (exporter.value("gpu_processes"), exporter.verdict(0)) == (0, "ready exclusive_mode")
    node.fail(0, cuLaunchKernel=None)
    soon(lambda: exporter.value("gpu_probe_attempts_total") >= 2)  # nor did its leaving unsettle the GPU


@pytest.mark.slow
def test_two_at_a_time_each_pinned_and_clear_of_mps(make_node):
    node = make_node(3)
    node.set(0, mig=True, instances=3, processes=[(JOB, 500, 1)])
    node.fail(None, cuInit="hang")
    exporter = node.start(env={"CUDA_VISIBLE_DEVICES": "1", "CUDA_MPS_PIPE_DIRECTORY": str(node.folder)})
    becomes(lambda: len(node.journal("hang")), 2)
    exporter.after_polls(5)
    assert len(node.journal("cuda_init")) == 2
    node.fail(None, cuInit=None)
    becomes(lambda: exporter.value("gpu_probe_success"), 4)
    assert {(each["gpu"], each["instance"]) for each in node.journal("context")} == {
        (0, 0),
        (0, 2),
        (1, None),
        (2, None),
    }
    for each in node.journal("cuda_init"):
        assert each["environment"]["CUDA_VISIBLE_DEVICES"].startswith(("GPU-", "MIG-"))
        assert not os.path.exists(each["environment"]["CUDA_MPS_PIPE_DIRECTORY"])


def test_probes_off(node):
    exporter = node.start("--probe.interval=0")
    exporter.after_polls()
    assert (exporter.verdicts(), node.journal("cuda_init")) == (["ready"] * 2, [])


@pytest.mark.slow
def test_explained_failure_raises_nothing_even_after_the_repair(make_node):
    node = make_node(1)
    node.set(0, readings={"recovery_action": 1}, faults={"cuInit": 999})
    exporter = node.start("--probe.interval=1h")
    soon(lambda: exporter.value("gpu_probe_failures_total") >= 2)
    assert (exporter.node_reasons(), exporter.verdicts()) == (set(), ["unavailable reset_required"])
    node.repair(0)
    becomes(lambda: exporter.value("gpu_probe_success"), 1)
    assert not [each for each in exporter.status()["history"] if "_failed" in each["summary"]]


def test_mig_turned_on_between_polls_is_no_failure(make_node):
    node = make_node(1)
    node.fail(0, cuInit="hang")
    exporter = node.start("--poll.interval=1h")
    soon(lambda: node.journal("hang"))
    node.set(0, mig=True, faults={"cuInit": 100})
    becomes(exporter.verdicts, ["unavailable mig_no_instances"])
    soon(lambda: exporter.value("gpu_probe_skipped_total"))
    assert exporter.value("gpu_probe_failures_total") == 0


def test_a_wrong_result_belongs_to_its_mig_instance_until_that_is_gone(make_node):
    node = make_node(1)
    node.set(0, mig=True, instances=2, flips_a_bit=True, processes=[(JOB, 1000, 1)])
    exporter = node.start()
    becomes(exporter.verdicts, ["degraded probe_failed"])
    assert exporter.value("gpu_mig_available") == 1
    node.set(0, mig=False, instances=0, flips_a_bit=False, processes=[])
    becomes(exporter.verdicts, ["unavailable probe_failed"])


def test_a_hidden_job_that_comes_and_goes_during_a_probe_starts_the_settling(make_node):
    node = make_node(1)
    node.fail(0, cuLaunchKernel="hang")
    exporter = node.start("--probe.settle=1h", "--probe.timeout=1h")
    soon(lambda: node.journal("hang"))
    node.set(0, leaked_mib=900)
    soon(lambda: exporter.status()["gpus"][0]["unexplained_memory_bytes"])
    node.repair(0)
    soon(lambda: exporter.value("gpu_probe_skipped_total", reason="settling"))
    assert len(node.journal("context")) == 1


def test_a_full_gpu_explains_why_cuinit_finds_no_memory(make_node):
    node = make_node(1)
    node.set(0, processes=[(JOB, 81_300, None)], faults={"cuInit": 2})
    exporter = node.start()
    soon(lambda: exporter.value("gpu_probe_skipped_total", reason="in_use") >= 3)
    assert (exporter.verdicts(), exporter.node_reasons()) == (["busy memory_full"], set())


def test_a_gpu_is_never_ready_while_cuinit_keeps_failing(node):
    node.fail(None, cuInit=999)
    exporter = node.start()
    becomes(exporter.node_reasons, {"cuda_init_failed"})
    node.fail(1, nvml=15)
    becomes(exporter.node_reasons, set())
    assert exporter.verdicts() == ["unavailable probe_failed", "unavailable gpu_lost"]


@pytest.mark.slow
@pytest.mark.parametrize("hold", ["3s", "1h"])
def test_a_failure_that_no_probe_may_test_again_ends_as_a_fault_would(make_node, hold):
    node = make_node(1)
    node.fail(0, cuCtxCreate=801)
    exporter = node.start(f"--fault.hold={hold}")
    becomes(exporter.verdicts, ["unavailable probe_failed"])
    node.set(0, mode="exclusive_process")
    if hold == "1h":
        soon(lambda: exporter.value("gpu_probe_skipped_total", reason="exclusive"))
        assert exporter.verdicts() == ["unavailable exclusive_mode probe_failed"]
        node.reload_driver()
    becomes(exporter.verdicts, ["ready exclusive_mode"])
