"""The demo, the report for people with a real card, and the installed package."""

import json
import os
import subprocess
import sys

import pytest

from programs import ROOT
from rig import Exporter, becomes, run

FAILURES = {"exclusive_held", "mig_no_instances", "driver_hung", "probe_failed", "gpu_lost"}


def shows_the_failures(command, folder):
    exporter = Exporter([*command, "--demo"], folder / "log", {"TMPDIR": str(folder)})
    try:
        exporter.wait_for_port()
        becomes(lambda: FAILURES - exporter.labels("gpu_condition", "reason"), set())
        assert len(exporter.series("gpu_info")) == 8
        assert exporter.labels("gpu_exporter_build_info", "demo") == {"true"}
        assert b"This is a demo" in exporter.get("/").body
        assert exporter.stop() == 0
        assert not list(folder.glob("gpu-health-demo-*"))
    finally:
        exporter.destroy()


@pytest.mark.slow
def test_demo(tmp_path):
    shows_the_failures([sys.executable, "-m", "gpu_health"], tmp_path)


def test_demos_script_comes_round_to_its_start(tmp_path):
    from gpu_health.simulator.demo import Demo

    demo = Demo(tmp_path)
    start = json.dumps(demo.node.gpus)
    stages = {json.dumps(demo.node.gpus) for _ in demo.one_round()}
    assert len(stages) > 5 and json.dumps(demo.node.gpus) == start


@pytest.mark.slow
@pytest.mark.parametrize(("command", "words"), [("check", "GPU 4: probe_failed"), ("doctor", "Cause: cuda:1")])
def test_commands_on_the_demo(command, words):
    done = run(command, "--demo")
    assert (done.returncode, words in done.stdout, "This is a demo" in done.stdout) == (1, True, True)


def test_report_lists_where_nvidia_smi_differs(make_node, tmp_path):
    node = make_node(1)
    gpu = node.gpus[0]
    answer = f"{gpu['uuid']}, 0, {gpu['name']}, {gpu['serial']}, Default, "
    answer += "81920, 0, 0, 77, N/A, 71.5, 700.00, 1980, 2619, 16, 5, 0, 0, 0"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    done = node.command("report", f"--output={tmp_path}/r.json", env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert done.returncode == 0
    (reported,) = json.loads((tmp_path / "r.json").read_text())["gpus"]
    assert [each["field"] for each in reported["differs_from_nvidia_smi"]] == ["temperature.gpu", "temperature.memory"]
    assert list(reported["probe"]["seconds"]) == ["init", "context", "memory", "kernel", "verify"]
    assert "gpu_fan_speed_ratio" in reported["absent_readings"]


@pytest.mark.heavy
def test_wheel_runs_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    subprocess.run(["venv/bin/pip", "wheel", "-q", "--no-deps", ROOT], check=True)
    subprocess.run(["venv/bin/pip", "install", "-q", *tmp_path.glob("*.whl")], check=True)
    shows_the_failures(["venv/bin/gpu-health-exporter"], tmp_path)
