"""The kit's step that runs Slurm's Prolog and Epilog."""

import pytest
from kit_runs import one_step

from rig import JOB

pytestmark = pytest.mark.slow


def test_the_hooks_probe_the_idle_gpu_with_a_daemon_and_without(node, tmp_path):
    node.run(0, JOB, 600)
    step = one_step(node, tmp_path, "prolog")
    assert (step["outcome"], step["reason"]) == ("passed", "")
    assert [len(times) for way in ("with a daemon", "without a daemon") for times in step[way].values()] == [1] * 4
    assert [entry["gpu"] for entry in node.journal("launch")] == [1, 1]


def test_a_stopped_job_fails_the_step(node, tmp_path):
    node.fail(0, cuCtxCreate=801)
    step = one_step(node, tmp_path, "prolog")
    assert step["outcome"] == "failed"
    assert step["reason"].startswith("the prolog stopped the job")
    assert "probe_failed" in step["reason"]


def test_a_job_that_starts_without_a_probe_fails_the_step(node, tmp_path):
    node.fail(0, cuModuleLoadData=221)  # A missing JIT is no fault of the GPU, so the job may start.
    step = one_step(node, tmp_path, "prolog")
    assert step["outcome"] == "failed"
    assert "stopped the job" not in step["reason"]
