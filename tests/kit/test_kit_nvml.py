"""The kit's steps that time NVML's calls, and that hold field values against single calls."""

import gzip
import json

import pytest
from kit_runs import one_step

from rig import JOB
from tools.realcard import fields, nvml_calls


@pytest.mark.slow
def test_each_call_of_the_worker_is_timed_and_only_readings_are_repeated(node, tmp_path):
    node.fail(0, nvmlDeviceGetComputeMode=0.01)
    step = one_step(node, tmp_path, "nvml-calls")
    assert step["outcome"] == "passed"
    calls = step["calls"]
    lines = gzip.decompress((tmp_path / "results/calls.jsonl.gz").read_bytes()).splitlines()
    made = {key.partition("(")[0] for line in lines for key in json.loads(line)["answers"] if "(<0>" in key}
    assert made <= {name.partition("(")[0] for name in calls}
    assert not [name for name in calls if "<1>" in name]
    assert any("with only the field" in name for name in calls)

    slow = calls["nvmlDeviceGetComputeMode(<0>)"]
    assert min(slow["idle"]["median_seconds"], slow["beside_job"]["median_seconds"]) >= 0.01
    assert slow["job"]["count"] > 0
    assert not [name for name, call in calls.items() if call["repeated"] and call["idle"]["errors"]]
    assert not calls["nvmlInitWithFlags(0)"]["repeated"]
    assert {entry["gpu"] for entry in node.journal("context")} == {0}


def test_no_call_is_repeated_beside_a_job_on_another_gpu(node, tmp_path):
    node.run(1, JOB, 600)
    step = one_step(node, tmp_path, "nvml-calls")
    assert (step["outcome"], "another GPU" in step["reason"]) == ("skipped", True)


def test_the_time_that_the_job_lost_is_shared_among_the_calls():
    allocations = {"seconds": 2.0, "count": 500}
    assert nvml_calls.delay_for_each_call(allocations, usual_rate=1000, calls=30) == pytest.approx(0.05)


def test_each_field_is_read_both_ways(node, tmp_path):
    node.read(0, pcie_replays=7)
    node.fail(0, nvmlDeviceGetTotalEnergyConsumption=3)
    step = one_step(node, tmp_path, "fields")
    assert step["outcome"] == "passed"
    assert step["readings"]["gpu_pcie_replays_total"] == {"finding": "agrees", "field": [7] * 4, "single": [7] * 4}
    assert step["readings"]["gpu_energy_joules_total"]["finding"] == fields.NO_SINGLE_CALL
    assert "gpu_utilization_ratio" not in step["readings"]


@pytest.mark.parametrize(
    ("field", "single", "finding"),
    [
        ([10, 12], [11, 13], fields.AGREES),
        ([10, 12], [11_000, 13_000], fields.DIFFERS),
        ([1, 1], [0, 0], fields.DIFFERS),
        ([], [5], fields.DIFFERS),
        ([0, 0], [0, 0], fields.BOTH_ZERO),
    ],
)
def test_when_a_field_agrees(field, single, finding):
    assert fields.finding(field, single) == finding
