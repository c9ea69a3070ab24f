"""The kit's steps that make contexts with no verdict in between, and the job that arrives during `qualify`."""

import signal

import pytest
from kit_runs import MIB, begin, finish, one_step

from rig import JOB, soon
from tools.realcard import probes


@pytest.mark.slow
def test_a_raw_probe_shows_a_wrong_verdict_and_leaves_a_job_alone(node, tmp_path):
    node.read(0, fabric_state=1)
    node.run(1, JOB, 600)
    step = one_step(node, tmp_path, "raw-probe", "--reserved")
    assert step["outcome"] == "failed"
    assert step["reason"].endswith("a context works, though the verdict is unavailable fabric_not_ready")
    assert list(step["probes"][0]["seconds"]) == ["init", "context", "memory", "kernel", "verify", "release"]
    assert [entry["gpu"] for entry in node.journal("context")] == [0]


@pytest.mark.slow
def test_a_raw_probe_keeps_to_the_visible_gpus_and_names_its_error(node, tmp_path):
    node.fail(1, cuCtxCreate=801)
    step = one_step(node, tmp_path, "raw-probe", env={"CUDA_VISIBLE_DEVICES": "1"})
    assert step["reason"] == f"{node.gpus[1]['uuid']}: CUDA_ERROR_NOT_SUPPORTED (cuCtxCreate_v2) in the phase context"
    assert [entry["gpu"] for entry in node.journal("context")] == [1]


@pytest.mark.slow
def test_no_context_is_made_where_a_job_came_while_cuda_started(make_node, tmp_path):
    node, folder = make_node(1), tmp_path / "results"
    node.fail(0, cuInit="hang")
    kit = begin(node, folder, "raw-probe")
    soon(lambda: node.journal("hang"))
    node.run(0, JOB, 600)
    node.fail(0, cuInit=None)
    assert finish(kit, folder)["raw-probe"]["outcome"] == "skipped"
    assert node.journal("context") == []


@pytest.mark.slow
def test_contexts_are_started_at_once_on_one_gpu_and_a_hang_loses_nothing(make_node, tmp_path):
    node, folder = make_node(1), tmp_path / "results"
    node.fail(0, cuCtxCreate="hang")
    kit = begin(node, folder, "contexts")
    soon(lambda: node.journal("hang"))
    kit.send_signal(signal.SIGINT)
    (probe,) = finish(kit, folder)["contexts"]["rounds"][0]["probes"]
    assert (probe["outcome"], probe["phase"], list(probe["seconds"])) == ("no answer", "context", ["init"])

    node.fail(0, cuCtxCreate=0.05)
    step = one_step(node, tmp_path / "again", "contexts")
    assert step["outcome"] == "passed"
    assert [len(figures["probes"]) for figures in step["rounds"]] == [1, 2, 4, 8]
    assert all(figures["context_seconds"] >= 0.05 for figures in step["rounds"])
    # In each round, every process has started CUDA before the first makes its context.
    events = sorted((entry["at"], name) for name in ("cuda_init", "context") for entry in node.journal(name))
    assert [name for _, name in events[2:]] == [
        name for count in (1, 2, 4, 8) for name in ["cuda_init"] * count + ["context"] * count
    ]


def test_contexts_are_spread_over_the_gpus_that_have_room():
    def gpu(uuid, free_mib, mode="default"):
        return {"uuid": uuid, "mig_instances": [], "compute_mode": mode, "memory": {"free_bytes": free_mib * MIB}}

    document = {"gpus": [gpu("a", 3500), gpu("b", 80_000, "exclusive_process"), gpu("c", 2100), gpu("d", 80_000)]}
    assert "".join(probes.places(document, ["a", "b", "c"])) == "abcaca"


@pytest.mark.slow
def test_qualify_gives_way_to_the_job_that_arrives(make_node, tmp_path):
    node = make_node(1)
    step = one_step(node, tmp_path, "qualify-job")
    assert step["outcome"] == "passed"
    _, job = node.journal("context")
    assert step["output"]["interrupted"].startswith(f"pid {job['pid']} ")
    assert 0 < step["seconds_to_give_way"] <= step["seconds_to_free_memory"]
