"""How the daemon and the other commands take a run of qualify, and its results."""

import json
import signal
import tarfile
from collections import Counter

import pytest

from gpu_health.model.qualification import SpeedFactors
from processes import alive
from qualifying import announced_run, record
from rig import becomes, soon

SPEEDS = {"memory": 2.65e12, "host_to_gpu": 5.12e10, "gpu_to_host": 5e10, "peer": 3.7e11, "fp32": 5e13, "tensor": 6e14}
BAD_BIT = {"cause": "memory", "message": "Bit 3 was wrong at <0x1000>."}


def test_clear_ends_a_result_on_a_node_without_a_daemon(node):
    for slot in (0, 1):
        record(node, slot, "failed", **BAD_BIT)
    assert node.command("clear", "--gpus=0").stdout.startswith("Forgot 1 result")
    assert node.command("check", "--probe.interval=0").stdout.startswith("GPU 1: qualify_failed\n")


@pytest.mark.slow
def test_results_wait_for_a_daemon_are_recorded_once_and_outlast_a_reboot(node, tmp_path):
    assert "No daemon answered. The results are kept" in record(node, 1, "failed", **BAD_BIT)
    exporter = node.start()
    assert record(node, 0, "passed", seconds=60, speeds=SPEEDS, setting=SpeedFactors(700, 16, 5)) == ""
    assert exporter.verdicts() == ["ready", "unavailable qualify_failed"]
    assert exporter.status()["gpus"][0]["qualify"]["speeds"] == SPEEDS
    assert exporter.value("gpu_qualify_flops", gpu=0, unit="tensor") == 6e14
    assert exporter.labels("gpu_qualify_last_timestamp_seconds", "outcome") == {"passed", "failed"}
    soon(lambda: exporter.value("gpu_probe_success", gpu=0))
    assert max(Counter(each.labels["uuid"] for each in exporter.samples() if "uuid" in each.labels).values()) <= 120
    page = exporter.get("/").body.decode()
    assert "memory 2650 GB/s, host to GPU 51.2 GB/s" in page
    assert "wrong at &lt;0x1000&gt;." in page

    exporter.stop(signal.SIGKILL)
    node.reboot()
    exporter = node.start()
    assert exporter.verdicts() == ["ready", "unavailable qualify_failed"]
    events = [event for event in json.loads(exporter.get("/history.json").body)["events"] if event["kind"] == "qualify"]
    assert sorted((event["gpu"], event["reason"], event["counters"].get("power_limit_watts")) for event in events) == [
        (0, "qualify_passed", 700),
        (1, "qualify_failed", None),
    ]
    assert node.command("bundle", "--gpus=1", f"--output={tmp_path}/b.tar.gz").returncode == 0
    with tarfile.open(tmp_path / "b.tar.gz") as bundle:
        summary = bundle.extractfile(bundle.getmembers()[0]).read().decode()
    assert "Failed qualify: memory. Bit 3 was wrong" in summary
    assert "Forgot 1 fault" in node.command("clear", "--gpus=1").stdout
    assert exporter.verdicts() == ["ready", "ready"]


@pytest.mark.slow
def test_a_run_is_busy_and_no_job_until_it_is_ended_or_killed(node):
    node.set(1, mode="exclusive_process")
    with announced_run(node, 1) as run:
        exporter = node.start("--probe.exclusive")  # as after a restart in mid-run
        soon(lambda: exporter.value("gpu_probe_skipped_total", gpu=1, reason="in_use"))
        gpu = exporter.status()["gpus"][1]
        assert (exporter.verdict(1), gpu["processes"], gpu["proof"]) == ("busy exclusive_mode qualifying", [], None)
        assert "qualify is testing this GPU" in node.command("doctor", "--no-python").stdout
        assert [entry["pid"] for entry in node.journal("context", gpu=1)] == [run.child]
        assert node.command("probe", "--gpus=1").returncode == 3
        assert node.command("probe", "--reserved", "--gpus=1").returncode == 0
        assert (alive(run.child), run.stdout.read()) == (False, "a probe that reserves the GPUs\n")
    soon(lambda: exporter.value("gpu_probe_success", gpu=0))
    with announced_run(node, 0) as run:
        assert exporter.verdict(0) == "busy qualifying"
        run.kill()
        becomes(lambda: (exporter.verdict(0), list(node.state.glob("qualifying*"))), ("ready", []))
    assert exporter.status()["gpus"][0]["proof"]["by"] == "probe"


def test_a_pause_ends_a_run_before_its_command_but_a_prologs_pause_spares_a_jobs(node):
    with announced_run(node, 0, "in_job") as run:
        assert node.command("pause", "--probes", "--for=1s").returncode == 0
        assert alive(run.child)
        assert node.command("pause", "--", "test", "!", "-e", f"/proc/{run.child}").returncode == 0


@pytest.mark.slow
def test_a_reserved_probe_fails_over_a_run_that_does_not_end(node):
    node.start("--probe.interval=0")
    with announced_run(node, 0, "deaf") as run:
        done = node.command("probe", "--reserved", "--gpus=0", "--timeout=4s")
    assert (done.returncode, f"qualify still holds its context: pid {run.pid}" in done.stdout) == (1, True)
