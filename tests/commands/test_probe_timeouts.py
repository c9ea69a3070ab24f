"""The time rules of a probe on demand: the second try runs alone, and only that try can fail a GPU."""

import json
import subprocess

import pytest

from processes import alive
from rig import JOB, PATIENCE, becomes, environment, soon

pytestmark = pytest.mark.slow
with_and_without_daemon = pytest.mark.parametrize("daemon", [True, False])
QUIET = "--probe.interval=0"


def begin(node, *flags):
    command = [*node.program, "probe", "--reserved", "--format=json", *flags, *node.paths()]
    return subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE)


def answer(caller):
    """The outcomes, and each GPU's reasons."""
    document = json.loads(caller.communicate(timeout=PATIENCE)[0])
    reasons = [[found["reason"] for found in gpu["conditions"]] for gpu in document["gpus"]]
    return list(document["outcomes"].values()), reasons


def hung(node):
    return [entry["gpu"] for entry in node.journal("hang") if alive(entry["pid"])]


@with_and_without_daemon
def test_the_first_second_timeout_ends_the_request_and_condemns_no_other_gpu(make_node, daemon):
    node = make_node(3)
    node.fail(None, cuCtxCreate="hang")
    if daemon:
        node.start("--probe.timeout=5s", QUIET)
    outcomes, reasons = answer(begin(node, "--timeout=1h", "--probe.timeout=5s"))
    assert sorted(zip(outcomes, reasons, strict=True)) == [("failed", ["probe_failed"]), *[("timeout", [])] * 2]
    assert (len(node.journal("cuda_init")), hung(node)) == (4, [])


def test_two_callers_second_tries_run_one_after_the_other_and_may_pass(make_node):
    node = make_node(2)
    node.fail(None, cuCtxCreate="hang")
    node.start("--probe.timeout=8s", QUIET)
    callers = [begin(node, "--timeout=1h", f"--gpus={slot}") for slot in range(2)]
    becomes(lambda: len(node.journal("hang")), 3)
    second_try = node.journal("hang")[-1]
    assert hung(node) == [second_try["gpu"]]
    node.fail(None, cuCtxCreate=None)
    assert [answer(caller) for caller in callers] == [(["passed"], [[]])] * 2
    (launch,) = node.journal("launch", pid=second_try["pid"])
    assert node.journal("cuda_init")[-1]["at"] > launch["at"]


def test_a_second_try_holds_routine_probes_back_and_a_caller_that_leaves_condemns_nothing(node):
    node.fail(0, cuInit="hang")
    node.set(0, mode="exclusive_process")
    assert node.command("pause", "--probes", "--gpus=0").returncode == 0
    exporter = node.start("--probe.timeout=6s")
    with begin(node, "--timeout=1h", "--gpus=0") as caller:
        becomes(lambda: len(node.journal("hang", gpu=0)), 2)
        routine = len(node.journal("cuda_init"))
        exporter.after_polls(2)
        assert len(node.journal("cuda_init")) == routine
        caller.kill()
    soon(lambda: len(node.journal("cuda_init")) > routine)
    assert exporter.verdict(0) == "ready exclusive_mode"


@with_and_without_daemon
@pytest.mark.parametrize("call", ["cuInit", "cuCtxCreate"])
def test_the_callers_deadline_during_the_second_try_fails_the_gpu(node, daemon, call):
    if daemon:
        exporter = node.start("--probe.timeout=8s", "--probe.interval=1h")
        becomes(lambda: exporter.value("gpu_probe_success"), 2)
    node.fail(0, **{call: "hang"})
    caller = begin(node, "--timeout=16s", "--probe.timeout=8s", "--gpus=0")
    assert answer(caller) == (["failed"], [["probe_failed"]])


def test_a_gpu_that_timed_out_earlier_goes_first_and_alone(make_node):
    node = make_node(2)
    node.fail(1, cuCtxCreate="hang")
    node.start("--probe.timeout=8s", QUIET)
    with begin(node, "--timeout=1h", "--gpus=1") as caller:
        becomes(lambda: len(node.journal("cuda_init")), 2)
        caller.kill()
    assert answer(begin(node, "--timeout=8s")) == (["timeout", "failed"], [[], ["probe_failed"]])
    assert node.journal("context", gpu=0) == []


def test_slow_contexts_never_add_up_while_jobs_work_in_between(make_node):
    node = make_node(1)
    exporter = node.start("--probe.timeout=8s", QUIET)
    node.fail(0, cuCtxCreate="hang")
    for job in range(JOB, JOB + 4):
        assert answer(begin(node, "--timeout=7s")) == (["timeout"], [[]])
        node.process(job, "python")
        node.run(0, job, 4000)
        becomes(lambda: exporter.value("gpu_processes"), 1)
        node.set(0, processes=[])
        becomes(lambda: exporter.value("gpu_processes"), 0)
    assert exporter.value("gpu_probe_failures_total") == 0
