"""A few steps of the endurance soak. `python -m tools.bench.soak` runs all of it."""

import subprocess
import sys

import pytest

from programs import ROOT

SEED = 39725  # its five steps meet these faults; a new kind of fault reshuffles them, and needs another seed
FAULTS = [
    "NVML hangs on a GPU",
    "CUDA can't start",
    "MIG instances, one with a job",
    "exclusive mode with a job",
    "kill -9 of the daemon",
    "the clock jumps",
    "the worker is stopped",
    "an Xid storm",
]


@pytest.mark.slow
def test_a_short_soak_breaks_no_promise():
    command = [sys.executable, "-m", "tools.bench.soak", f"--seed={SEED}", "--steps=5", "--gpus=3"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    summary = " ".join(done.stdout.split())
    thrown = summary.partition("Not caused")[0]
    assert [fault for fault in FAULTS if fault not in thrown] == []
    assert "Repairs, seed 39725: 1 incidents" in summary
    assert "Violations: 0." in summary
