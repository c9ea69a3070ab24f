"""The Prolog finds out for itself where the exporter can't tell, and within the time that Slurm allows."""

import shlex
import signal

import pytest

from rig import JOB, becomes
from slurm_site import in_job
from slurm_stand_ins import RESUME, Site, both_ways, drain

pytestmark = pytest.mark.slow


@pytest.fixture
def site(tmp_path, node):
    return Site(tmp_path, node)


@pytest.fixture
def blind_site(site, node):
    """The daemon knows both GPUs, but NVML has stopped answering for them."""
    site.set_exclusive()  # so that only a reserved probe makes a context
    exporter = site.start_daemon()
    for slot in (0, 1):
        node.fail(slot, nvml=999)
    becomes(lambda: [gpu["state"] for gpu in exporter.status()["gpus"]], ["unknown"] * 2)
    return site


@pytest.mark.parametrize(
    ("failure", "stops_job"),
    [
        ({}, False),
        ({"cuInit": 999}, True),
        ({"cuCtxCreate": 801}, True),
        ({"cuCtxCreate": 46}, False),  # busy
        ({"cuCtxCreate": 2}, False),  # out of memory
        ({"cuModuleLoadData": 221}, False),  # no JIT compiler
    ],
)
def test_where_nvml_fails_cuda_decides(blind_site, node, failure, stops_job):
    node.fail(None if "cuInit" in failure else 1, **failure)
    assert blind_site.run("prolog", status=int(stops_job)) == (drain("GPU 1: probe_failed") if stops_job else [])
    assert "the Prolog tries CUDA itself" in blind_site.log
    assert [entry["gpu"] for entry in node.journal("launch")] == ([] if failure else [1])


def test_without_nvml_only_a_reserved_gpu_gets_a_context(blind_site):
    blind_site.configure(gres="gpu:2,shard:16")
    assert blind_site.run("prolog") == []
    assert "the Prolog tries CUDA itself" in blind_site.log
    assert blind_site.probed() == set()


def test_during_a_pause_the_prolog_leaves_cuda_alone(blind_site, node):
    node.command("pause")
    node.fail(None, cuInit=999)
    assert blind_site.run("prolog") == []
    assert "CUDA" not in blind_site.log


@both_ways
def test_a_node_where_nvml_never_worked_takes_a_job_only_while_cuda_starts(site, node, has_daemon):
    node.fail(None, nvmlInitWithFlags=999)
    if has_daemon:
        site.start_daemon()
    assert site.run("prolog") == []
    node.fail(None, cuInit=999)
    assert site.run("prolog", status=1) == drain("cuda_init_failed")
    node.fail(None, nvmlInitWithFlags=None, cuInit=None)
    becomes(lambda: site.run("healthcheck"), RESUME)


def test_a_second_timeout_of_the_prologs_own_probe_stops_the_job(blind_site, node):
    node.fail(1, cuCtxCreate="hang")
    flags = shlex.join([*node.paths(), "--probe.timeout=3s"])
    assert blind_site.run("prolog", status=1, daemon_flags=flags) == drain("GPU 1: probe_failed")
    assert "the probe timed out" in blind_site.log


def test_a_first_probe_of_the_prologs_own_that_is_cut_short_stops_nothing(blind_site, node):
    node.fail(1, cuCtxCreate="hang")
    assert blind_site.run("prolog", prolog_timeout=6) == []
    assert "CUDA does not work" not in blind_site.log


def test_a_frozen_daemon_does_not_keep_the_prolog_from_probing(site, node):
    exporter = site.start_daemon()
    node.fail(1, cuCtxCreate=801)
    exporter.process.send_signal(signal.SIGSTOP)
    try:
        assert site.run("prolog", status=1, prolog_timeout=20) == drain("GPU 1: probe_failed")
    finally:
        exporter.process.send_signal(signal.SIGCONT)


def test_a_job_that_is_not_confined_has_every_gpu_probed_and_none_reserved(site, node):
    site.configure(lines="TaskPlugin=task/none")
    node.set(1, mode="exclusive_process")
    node.fail(0, cuCtxCreate=801)
    assert site.run("prolog", status=1) == drain("GPU 0: probe_failed")
    assert site.probed() == {0}


@both_ways
def test_slurms_own_count_of_gpus_drains_a_node_that_has_lost_one(site, node, has_daemon):
    site.configure("gpu:3", "Name=gpu File=/dev/nvidia[0-2]")
    if has_daemon:
        site.start_daemon()
    assert site.run("prolog") == []  # This job's own GPU is there.
    assert site.run("prolog", status=1, gpus="2") == drain("gpu_missing")
    site.stands("idle")
    assert site.run("healthcheck") == drain("gpu_missing")
    assert "shows 2 of its 3 GPUs" in site.run("healthcheck")[0]
    site.configure()
    assert site.run("healthcheck") == RESUME


@pytest.mark.parametrize(("limit", "finds_it"), [("PrologEpilogTimeout=12", True), ("EpilogTimeout=3", False)])
def test_the_epilog_waits_for_a_leftover_no_longer_than_slurm_allows(site, node, limit, finds_it):
    site.configure(lines=f"TaskPlugin=task/cgroup\n{limit}")
    site.start_daemon()
    node.process(JOB, "python", in_job(77))
    node.run(1, JOB, 2000)
    flags = shlex.join([*node.paths(), "--poll.interval=2s"])
    expected = drain(f"GPU 1: job 77 left pid {JOB}") if finds_it else []
    assert site.run("epilog", leftover_wait=86400, daemon_flags=flags) == expected
