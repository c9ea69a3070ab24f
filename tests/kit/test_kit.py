"""The kit for a real card, rehearsed on the simulator."""

import gzip
import json
import os
import signal
import subprocess
import sys
import tarfile

import pytest
from kit_runs import MIB, finish, rehearse, start

from processes import alive, family
from programs import ROOT
from replaying import assert_replays
from rig import JOB, becomes, environment, soon
from tools.realcard import pack, status
from tools.realcard.steps import STEPS


@pytest.mark.slow
def test_a_sick_node_is_recorded_and_replays(make_node, tmp_path):
    node, folder = make_node(5), tmp_path / "results"
    node.set(0, mig=True, instances=2, processes=[(JOB, 900, 1)])
    node.set(1, flips_a_bit=True)
    node.fail(2, nvml=15)
    node.run(3, JOB, 81_200)
    node.read(3, utilization=90, celsius=77)
    assert rehearse(node, folder, "record")[1] == 0
    recording = json.loads((folder / "recording.json").read_text())
    assert recording["source"] == "simulator"
    expected = recording["scenes"]["first"]["expected"]
    verdicts = [expected[f"{gpu['address']} verdict"] for gpu in node.gpus[1:]]
    assert verdicts == ["unavailable probe_failed", "unavailable gpu_lost", "busy memory_full", "ready"]
    assert expected[f"{node.gpus[3]['address']} gpu_temperature_celsius"] == 77
    assert b"cuLaunchKernel" in gzip.decompress((folder / "calls.jsonl.gz").read_bytes())
    assert_replays(folder / "recording.json", "first", tmp_path)


@pytest.mark.slow
def test_no_job_is_started_on_a_gpu_in_use(node, tmp_path):
    node.run(0, JOB, 600)
    node.set(1, leaked_mib=600)  # as a container sees another's job
    names = ("raw-probe", "contexts", "nvml-calls", "job", "qualify-job", "throughput")
    steps, exit_status = rehearse(node, tmp_path / "results", *names)
    assert exit_status == 0
    assert [step["outcome"] for step in steps.values()] == ["skipped"] * len(names)
    assert all(step["reason"].count("someone else is using it") == 2 for step in steps.values())
    assert node.journal("context") == []


def test_a_hung_driver_costs_only_the_time_allowed(node, tmp_path):
    node.fail(None, nvml="hang", cuda="hang")
    steps, exit_status = rehearse(node, tmp_path / "results", "check", "daemon", flags=["--seconds=3"])
    assert exit_status == 1
    assert [step["outcome"] for step in steps.values()] == ["timed out", "not run"]
    becomes(lambda: [entry for entry in node.journal("hang") if alive(entry["pid"])], [])


def test_the_kernels_log_and_the_bundle_are_kept(node, tmp_path):
    folder = tmp_path / "results"
    node.log("an old line of another driver")
    node.fail(None, nvmlInitWithFlags="hang")
    kit = start(folder, f"--simulated-node={node.folder}", "--only=check", "--only=bundle")
    soon(lambda: node.journal("hang"))
    node.log(node.xid_line(0, 13))
    node.fail(None, nvmlInitWithFlags=None)
    finish(kit, folder)
    assert (folder / "dmesg.txt").read_text() == node.kmsg.read_text()
    assert (folder / "summary.txt").read_text().count("    kernel: ") == 1
    with tarfile.open(folder / "bundle.tar.gz") as bundle:
        assert any(
            node.gpus[0]["serial"].encode() in bundle.extractfile(file).read() for file in bundle if file.isfile()
        )


def idle_gpu(**changes):
    memory = {"used_bytes": 3 * MIB, "reserved_bytes": 480 * MIB}
    return {
        "uuid": "GPU-a",
        "state": "ready",
        "available": True,
        "conditions": [],
        "mig_instances": [],
        "processes": [],
        "unexplained_memory_bytes": 0,
        "memory": memory,
        "telemetry": {},
        **changes,
    }


@pytest.mark.parametrize(
    ("changes", "obstacle"),
    [
        ({}, ""),
        ({"memory": {"used_bytes": 500 * MIB, "reserved_bytes": None}}, ""),
        ({"processes": [{"pid": 7}]}, "someone else is using it"),
        ({"telemetry": {"gpu_utilization_ratio": 0.3}}, "someone else is using it"),
        ({"memory": {"used_bytes": 300 * MIB, "reserved_bytes": 0}}, "someone else holds 300 MiB of it"),
        ({"unexplained_memory_bytes": None}, "the exporter can't tell whether someone is using it"),
        ({"state": "unknown", "available": None}, "it is unknown"),
        ({"mig_instances": [idle_gpu(mig_uuid="MIG-a"), idle_gpu(mig_uuid="MIG-b")]}, ""),
        (
            {"mig_instances": [idle_gpu(mig_uuid="MIG-a"), idle_gpu(mig_uuid="MIG-b", processes=[{"pid": 7}])]},
            "someone else is using it",
        ),
    ],
)
def test_which_gpu_the_job_may_have(changes, obstacle):
    document = {"gpus": [idle_gpu(**changes)]}
    assert status.why_not_free(document, next(iter(status.targets(document)))) == obstacle


def sick(reason, action):
    return {"available": False, "conditions": [{"reason": reason, "effect": "unavailable", "action": action}]}


IN_USE, NO_TELLING = "someone else is using it", "the exporter can't tell whether someone is using it"


@pytest.mark.parametrize(
    ("changes", "neighbour", "reserved", "against_a_probe", "against_a_load"),
    [
        (sick("fabric_not_ready", "investigate"), {"processes": [7]}, False, "", ""),
        (sick("reset_required", "reset"), {}, False, "", "it awaits a repair"),
        (
            sick("reset_required", "reset"),
            {"processes": [7]},
            True,
            "it awaits a repair, and someone may be using another GPU",
            "it awaits a repair",
        ),
        (sick("driver_hung", "reboot"), {}, True, "it is driver_hung", "it is driver_hung"),
        ({"unexplained_memory_bytes": 600 * MIB}, {}, False, IN_USE, IN_USE),
        ({"unexplained_memory_bytes": 600 * MIB}, {}, True, "", ""),
        ({"unexplained_memory_bytes": None}, {}, False, NO_TELLING, NO_TELLING),
        ({"unexplained_memory_bytes": None}, {}, True, "", ""),
        ({"processes": [7]}, {}, True, IN_USE, IN_USE),
        ({"telemetry": {"gpu_utilization_ratio": 0.3}}, {}, True, IN_USE, IN_USE),
    ],
)
def test_which_refusals_the_kit_overrides(changes, neighbour, reserved, against_a_probe, against_a_load):
    document = {"conditions": [], "gpus": [idle_gpu(**changes), idle_gpu(uuid="GPU-b", **neighbour)]}
    assert status.why_no_probe(document, "GPU-a", reserved) == against_a_probe
    assert status.why_no_load(document, "GPU-a", reserved) == against_a_load


def test_the_job_does_not_fill_a_gpu_that_someone_joined(node):
    pipe, env = subprocess.PIPE, environment(dict(node.launcher().environment))
    with subprocess.Popen(
        [sys.executable, "-m", "tools.realcard.job"], cwd=ROOT, env=env, stdin=pipe, stdout=pipe
    ) as job:

        def ask(*command):
            os.write(job.stdin.fileno(), json.dumps(command).encode() + b"\n")
            return json.loads(job.stdout.readline())

        ask("devices")
        assert "result" in ask("start", 0)
        node.run(0, JOB, 500)
        assert ask("fill") == {"refusal": "someone else took 500 MiB of the GPU"}
    assert job.returncode == 0


def test_a_folder_that_holds_something_is_refused(tmp_path):
    (tmp_path / "thesis.tex").touch()
    kit = start(tmp_path, "--simulator")
    assert "is not empty" in kit.communicate()[1]
    assert kit.returncode == 2
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_too_large_a_kit_is_refused(tmp_path):
    with pytest.raises(SystemExit, match=r"must stay under 0\.0625 MiB"):
        pack.write_archive(tmp_path / "kit.pyz", pack.own_files(), "3.12", max_bytes=MIB // 16)
    assert not (tmp_path / "kit.pyz").exists()


def test_another_python_is_refused(tmp_path):
    pack.write_archive(tmp_path / "kit.pyz", {"__main__.py": pack.own_files()["__main__.py"]}, "3.99")
    kit = start(tmp_path / "results", "--simulator", program=[sys.executable, tmp_path / "kit.pyz"])
    assert "This kit is for Python 3.99 on linux x86_64" in kit.communicate()[1]
    assert kit.returncode == 2


@pytest.mark.heavy
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_kit_that_is_stopped(node, tmp_path, how, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    kit = start(tmp_path / "results", f"--simulated-node={node.folder}", "--only=job")
    soon(lambda: len(node.journal("launch")) > 50)  # more than the probes make
    processes = family(kit.pid)
    kit.send_signal(how)
    kit.communicate()
    becomes(lambda: list(filter(alive, processes)), [])
    assert ("job: interrupted" in (tmp_path / "results/summary.txt").read_text()) == (how == signal.SIGINT)


@pytest.mark.heavy
def test_a_hung_gpu_is_recorded_and_replays(node, tmp_path):
    node.fail(1, nvmlDeviceGetMemoryInfo="hang")
    rehearse(node, tmp_path / "results", "record")
    recording = tmp_path / "results/recording.json"
    expected = json.loads(recording.read_text())["scenes"]["first"]["expected"]
    assert expected[f"{node.gpus[1]['address']} verdict"] == "unavailable driver_hung"
    assert_replays(recording, "first", tmp_path)


@pytest.mark.heavy
def test_the_packed_kit_does_every_step(node, tmp_path):
    archive, folder, python = tmp_path / "kit.pyz", tmp_path / "results", "{}.{}".format(*sys.version_info)
    subprocess.run([sys.executable, "-m", "tools.realcard.pack", archive, f"--python={python}"], cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    node.run(0, JOB, 600)
    program = [tmp_path / "bare/bin/python", archive]
    steps = finish(start(folder, f"--simulated-node={node.folder}", program=program, cwd=tmp_path), folder)
    outcomes = {name: step["outcome"] for name, step in steps.items()}
    # One GPU is in use, which keeps the calls from being timed. The others need a real driver.
    skipped = ("nvml-calls", "nvidia-smi", "torch-doctor", "torch-power", "sanitizer", "races")
    assert outcomes == {step.name: "skipped" if step.name in skipped else "passed" for step in STEPS}
    assert [(stage["stage"], stage["verdicts"][-1]) for stage in steps["job"]["stages"]] == [
        *(("running", "ready"), ("full", "busy memory_full"), ("exited", "ready")),
        *(("restarted", "ready"), ("refilled", "busy memory_full"), ("killed", "ready")),
    ]
    assert steps["job"]["job"]["uuid"] == node.gpus[1]["uuid"]
    assert set(steps["daemon"]["probes"][0]) == {"init", "context", "memory", "kernel", "verify"}
    assert steps["throughput"]["large_ratio"] > 0
    assert "3 passed" in (folder / "summary.txt").read_text()
    for scene in ("first", "running", "full", "vacated"):
        assert_replays(folder / "recording.json", scene, tmp_path)


@pytest.mark.heavy
def test_qualify_is_held_to_its_targets_and_never_runs_beside_a_job(node, tmp_path):
    node.set(0, mig=True, instances=2, processes=[(JOB, 900, 1)])
    node.read(1, power_mw=350_000)
    steps, _ = rehearse(node, tmp_path / "results", "qualify")
    assert steps["qualify"]["outcome"] == "passed"  # a rehearsal's figures decide nothing
    assert {entry["gpu"] for entry in node.journal("context")} == {1}
    assert "of the power limit: 50%; the target is 90%" in (tmp_path / "results/summary.txt").read_text()
