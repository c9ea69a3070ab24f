"""`probe`, and commands beside the daemon and each other."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from processes import alive
from programs import need
from rig import JOB, PATIENCE, becomes, environment, soon

with_and_without_daemon = pytest.mark.parametrize("daemon", [True, False])


def begin(node, *arguments):
    command = [*node.program, *arguments, *node.paths()]
    return subprocess.Popen(command, env=environment(), stdout=subprocess.DEVNULL)


@pytest.mark.slow
@with_and_without_daemon
def test_a_reserved_probe_tries_what_no_other_may_but_never_a_gpu_in_use(make_node, daemon):
    node = make_node(4)
    node.set(0, mode="exclusive_process")
    node.set(1, mode="exclusive_process", faults={"cuCtxCreate": 801})
    node.run(2, JOB, 900)
    node.set(3, mig=True, instances=2, processes=[(JOB, 900, 0)])
    assert node.command("pause", "--probes").returncode == 0
    exporter = node.start() if daemon else None

    done = node.command("probe", "--before-job", "--gpus=0")
    assert (done.returncode, done.stdout.splitlines()[0]) == (3, "can't tell: GPU 0: exclusive")
    assert node.journal("context") == []

    done = node.command("probe", "--reserved", "--format=json")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["summary"]) == (1, "GPU 1: probe_failed")
    assert list(answer["outcomes"].values()) == ["passed", "failed", "in_use", "in_use", "passed"]
    assert [bool(gpu["proof"]) for gpu in answer["gpus"]] == [True, False, False, True]
    assert not any(alive(context["pid"]) for context in node.journal("context"))
    assert node.command("probe", "--reserved", f"--gpus={list(answer['outcomes'])[-1]}").returncode == 0
    if exporter:
        assert exporter.verdict(1) == "unavailable exclusive_mode probe_failed"
        assert exporter.labels("gpu_last_proof_timestamp_seconds", "gpu") == {"0", "3"}


@pytest.mark.slow
@with_and_without_daemon
def test_all_are_probed_at_once_and_no_context_outlasts_the_caller(make_node, daemon):
    node = make_node(3)
    for slot in range(3):
        node.set(slot, mode="exclusive_process", faults={"cuLaunchKernel": "hang"})
    if daemon:
        node.start("--probe.timeout=1h")
    with begin(node, "probe", "--reserved", "--timeout=1h", "--probe.timeout=1h") as caller:
        becomes(lambda: len(node.journal("hang")), 3)
        caller.kill()
    becomes(lambda: [entry for entry in node.journal("hang") if alive(entry["pid"])], [])
    assert node.command("probe", "--reserved", "--timeout=3s").returncode == 3
    assert not any(alive(context["pid"]) for context in node.journal("context"))


@pytest.mark.slow
def test_a_cuinit_failure_is_named_for_the_node_though_one_gpu_was_asked_about(node):
    assert node.command("pause", "--probes").returncode == 0
    node.start()
    node.fail(None, cuInit=802)
    done = node.command("probe", "--reserved", "--gpus=1")
    assert (done.returncode, done.stdout.splitlines()[0]) == (1, "fabric_not_ready")


@pytest.mark.slow
def test_contexts_that_hang_past_every_callers_time_add_up_to_a_failure(make_node):
    node = make_node(1)
    node.set(0, mode="exclusive_process", faults={"cuCtxCreate": "hang"})
    exporter = node.start("--probe.timeout=7s")
    soon(lambda: node.command("probe", "--reserved", "--timeout=6s").returncode == 1)
    assert exporter.verdicts() == ["unavailable exclusive_mode probe_failed"]


@pytest.mark.slow
def test_instances_are_probed_right_after_a_pause_and_an_ambiguous_name_probes_nothing(node):
    node.set(0, uuid=node.gpus[1]["uuid"][:-1] + "0")
    node.start("--probe.interval=0")
    assert node.command("probe", "--reserved", f"--gpus={node.gpus[0]['uuid'][:8]}").returncode == 3
    assert node.journal("context") == []
    assert node.command("pause").returncode == 0
    node.set(1, mig=True, instances=2, faults={"nvmlDeviceGetComputeMode": 0.5})
    assert node.command("resume").returncode == 0
    assert node.command("probe", "--reserved", "--gpus=1").stdout.startswith("ok: 2 passed")


def test_libraries_upgraded_under_the_daemon(node):
    exporter = node.start()
    node.fail(None, nvmlInitWithFlags=18, cuInit=803)
    becomes(exporter.node_reasons, {"driver_mismatch"})


@pytest.mark.slow
def test_a_pause_of_one_gpus_probes(node):
    exporter = node.start()
    assert node.command("pause", "--probes", "--gpus=7").returncode == 1
    assert node.command("pause", "--gpus=0").returncode == 2
    assert node.command("pause", "--probes", "--gpus=0").returncode == 0
    paused, other = node.journal("context", gpu=0), len(node.journal("context", gpu=1))
    soon(lambda: len(node.journal("context", gpu=1)) > other + 1)
    assert node.journal("context", gpu=0) == paused
    assert [gpu["probes_paused"] for gpu in exporter.status()["gpus"]] == [True, False]


@pytest.mark.slow
def test_a_pause_holds_for_a_running_check_and_a_second_daemon(make_node):
    node = make_node(1)
    node.start("--probe.interval=0")
    node.start("--probe.interval=0")
    node.fail(0, cuLaunchKernel="hang")
    with begin(node, "check", "--probe.interval=1h", "--probe.timeout=1h", "--timeout=1h") as check:
        soon(lambda: node.journal("hang"))
        assert node.command("pause", "--probes").returncode == 0
        assert not alive(node.journal("hang")[0]["pid"])
        check.wait(PATIENCE)
    assert node.command("pause").returncode == 0
    assert node.driver_users() == set()


def test_pauses_that_are_over_do_not_pile_up(node):
    for _ in range(3):
        node.command("pause", "--probes", "--for=10ms")
    assert len(list(node.state.iterdir())) == 1


@pytest.mark.slow
def test_commands_take_the_running_daemons_policy_but_not_its_risks(make_node):
    node = make_node(1)
    node.set(0, mode="exclusive_process")
    exporter = node.start("--expect.gpus=2", "--probe.exclusive", "--probe.interval=1h")
    soon(lambda: exporter.value("gpu_probe_success"))
    assert [node.command("check", *flags).returncode for flags in ([], ["--expect.gpus=1"])] == [1, 0]
    assert len(node.journal("context")) == 1
    node.process("self", "check", "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0")
    assert node.command("check").returncode == 0  # inside a job
    assert "config_mismatch" in node.command("check", "--expect.compute-mode=default").stdout
    shutil.rmtree(node.procfs / "self")
    exporter.stop(signal.SIGKILL)
    assert node.command("check").returncode == 0


@pytest.mark.slow
def test_many_checks_at_once_do_not_crowd_each_other_out(make_node):
    node = make_node(1)
    node.set(0, memory_mib=1200, faults={"cuLaunchKernel": 0.5})  # room for one context
    checks = [begin(node, "check", "--timeout=1h") for _ in range(4)]
    assert [check.wait(2 * PATIENCE) for check in checks] == [0] * 4


@pytest.mark.slow
def test_a_deleted_state_folder_is_taken_back(node):
    exporter = node.start("--probe.interval=0")
    node.xid(0, 119)
    becomes(lambda: exporter.verdict(0), "unavailable xid_fault")
    node.state.rename(node.folder / "gone")
    shutil.rmtree(node.folder / "gone", ignore_errors=True)
    becomes(lambda: (node.state / "state.json").exists() and (node.state / "control.sock").exists(), True)
    assert node.command("check").returncode == 1
    assert node.command("clear").returncode == 0
    becomes(exporter.verdicts, ["ready"] * 2)


def test_a_kernel_log_that_starts_again_is_read(node):
    node.log(*["eth0: link is up"] * 9, node.xid_line(0, 13))
    exporter = node.start("--probe.interval=0")
    node.kmsg.unlink()
    node.sequence = 0
    node.log(node.xid_line(0, 13))
    becomes(lambda: exporter.value("gpu_xid_errors_total"), 2)


@pytest.mark.slow
@pytest.mark.parametrize(("redirect", "status"), [(">/dev/full", 3), (">/dev/full 2>&1", 3), (">&-", 0)])
def test_output_that_cannot_be_written_is_no_bad_gpu(node, redirect, status):
    command = ["sh", "-c", f'"$@" {redirect}', "-", *node.program, "check", "--probe.interval=0", *node.paths()]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)


@pytest.mark.skipif(os.path.exists("/dev/nvidia-uvm"), reason="this machine has the device file")
def test_a_sandbox_without_the_uvm_device_blames_no_gpu_and_asks_for_it(node):
    node.fail(None, cuInit=999)
    node.program = [need("setpriv"), "--no-new-privs", *node.program]
    exporter = node.start(env={"RUNTIME_DIRECTORY": str(node.folder)})
    becomes(exporter.node_reasons, {"probes_unavailable"})
    assert exporter.verdicts() == ["ready"] * 2
    soon((node.folder / "needs-device-files").exists)


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["monitor.usage.UsageTracker.update", "monitor.probing.attempt.Attempt._ordinal"])
def test_a_bug_of_ours_stops_the_daemon_and_gives_no_verdict(node, broken):
    code = (
        "import runpy, unittest.mock as mock\n"
        f"mock.patch('gpu_health.{broken}', side_effect=KeyError('a slip')).start()\n"
        "runpy.run_module('gpu_health.simulator', run_name='__main__')"
    )
    for command, status in ((["--web.listen-address=127.0.0.1:0"], 1), (["check"], 3)):
        arguments = [sys.executable, "-c", code, node.folder, *command, *node.paths()]
        done = subprocess.run(arguments, env=environment(), capture_output=True, text=True, timeout=PATIENCE)
        assert (done.returncode, "a slip" in done.stderr, done.stdout) == (status, True, "")
