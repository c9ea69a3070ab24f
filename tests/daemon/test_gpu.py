"""On a real card: `pytest -m gpu`. These change no setting, and probe only as the daemon would."""

import glob
import json
import os
import sys

import pytest

from rig import Exporter, becomes, run

DEVICE_FILES = glob.glob("/dev/nvidia[0-9]*")
# The real-card kit says how to start the exporter, which in a rehearsal is on a driver without device files.
FROM_THE_KIT = json.loads(os.environ.get("REALCARD_PROGRAM", "[]"))
PROGRAM = FROM_THE_KIT or [sys.executable, "-m", "gpu_health"]

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not (DEVICE_FILES or FROM_THE_KIT), reason="needs an NVIDIA GPU")]


@pytest.fixture
def flags(tmp_path):
    # A container sees the whole bus, but only its own device files.
    return [f"--state.dir={tmp_path}/state", *([f"--expect.gpus={len(DEVICE_FILES)}"] if DEVICE_FILES else [])]


def test_worker_reads_the_card(flags, tmp_path):
    exporter = Exporter([*PROGRAM, *flags, "--probe.interval=0"], tmp_path / "log")
    try:
        exporter.wait_for_port()
        becomes(lambda: exporter.value("gpu_driver_up"), 1, within=150)
        exporter.wait_until_ready()
        assert exporter.series("gpu_memory_total_bytes") or exporter.series("gpu_mig_memory_total_bytes")
        assert all(gpu["uuid"].startswith("GPU-") and gpu["state"] != "unknown" for gpu in exporter.status()["gpus"])
        assert exporter.stop() == 0
    finally:
        exporter.destroy()


def test_probe_passes_and_nvidia_smi_agrees(flags, tmp_path):
    assert run("report", *flags, f"--output={tmp_path}/report.json", program=PROGRAM).returncode == 0
    gpus = json.loads((tmp_path / "report.json").read_text())["gpus"]
    assert gpus
    steady = {"name", "compute_mode", "memory.total", "pcie.link.gen.max"}
    assert not [each for gpu in gpus for each in gpu["differs_from_nvidia_smi"] or () if each["field"] in steady]
    probes = [device["probe"] for gpu in gpus for device in gpu["mig_instances"] or [gpu]]
    if all(probe["skipped"] in ("in_use", "exclusive") for probe in probes):
        pytest.skip("every GPU is in use or exclusive")
    assert all(probe["success"] for probe in probes if probe["skipped"] not in ("in_use", "exclusive"))


def test_qualify_passes_each_gpu_that_it_may_take(flags):
    done = run("qualify", *flags, "--for=10s", "--format=json", program=PROGRAM)
    document = json.loads(done.stdout)
    if not (tested := [gpu for gpu in document["gpus"] if gpu["tested"]]):
        pytest.skip(document["summary"])
    for gpu in tested:
        assert gpu["outcome"] in ("passed", "slow"), gpu["message"]
        assert gpu["memory"]["capped"] or gpu["memory"]["tested_bytes"] >= 0.9 * gpu["memory"]["free_bytes"]
        assert gpu["compute"]["covered"] == gpu["compute"]["multiprocessors"]
