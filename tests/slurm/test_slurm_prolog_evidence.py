"""The Prolog finds out for itself where the exporter can't tell, and within the time that Slurm allows."""

import shlex
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_health.slurm.records import Records
from gpu_health.state.folder import StateFolder
from rig import JOB, becomes, soon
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


def test_a_job_that_is_not_confined_is_stopped_if_a_stray_process_fills_its_likely_gpu(site, node):
    site.configure(lines="TaskPlugin=task/none")
    site.settings["held_wait"] = 0
    node.run(0, JOB, 81300)
    assert site.run("prolog", gpus="1") == []
    site.has_steps(78)  # The process may be this job's.
    assert site.run("prolog") == []
    site.has_steps()
    assert site.run("prolog", status=1) == drain("GPU 0: memory_full")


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


def test_a_failed_mig_instance_stops_a_job_that_may_have_it(site, node):
    site.configure("gpu:3", "")
    node.set(1, mig=True, instances=2)
    node.run(1, JOB, 2000, instance=0)  # Only the other instance gets a probe, so the GPU itself is only degraded.
    site.start_daemon()
    node.fail(1, cuCtxCreate=801)
    assert site.run("prolog", status=1, gpus="2") == drain("GPU 1: probe_failed")


def test_a_hung_driver_stops_the_job_although_no_time_is_left_to_see_it_twice(site, node):
    node.fail(None, nvml="hang")
    flags = shlex.join([*node.paths(), "--poll.timeout=6s"])
    [update] = site.run("prolog", status=1, daemon_flags=flags, prolog_timeout=12)
    assert "driver_hung" in update


def test_the_epilog_drains_for_a_leftover_although_slurms_limit_cuts_a_slow_check_short(site, node):
    site.configure(lines="TaskPlugin=task/cgroup\nPrologEpilogTimeout=14")
    node.process(JOB, "python", in_job(77))
    node.run(1, JOB, 2000)
    node.fail(None, nvmlInitWithFlags=2.5)
    flags = shlex.join([*node.paths(), "--poll.interval=1s"])
    assert site.run("epilog", leftover_wait=86400, daemon_flags=flags) == drain(f"GPU 1: job 77 left pid {JOB}")


def test_a_job_does_not_start_on_a_mig_instance_that_is_gone(site, node):
    site.configure("gpu:2", "AutoDetect=nvml")
    node.set(1, mig=True, instances=1)
    second = f"MIG-{node.gpus[1]['uuid'][4:-2]}02"
    updates = site.run("prolog", status=1, gpus="1", env={"CUDA_VISIBLE_DEVICES": second})
    assert updates == drain(f"GPU {second}: probe_failed")
    assert f"{second} is gone" in site.run("healthcheck")[0]
    node.set(1, instances=2)
    assert site.run("healthcheck") == RESUME


@both_ways
@pytest.mark.parametrize("is_unfit", [False, True])
def test_a_probe_that_cannot_be_killed_does_not_outlast_slurms_limit(site, node, unkillable, has_daemon, is_unfit):
    site.configure(lines="TaskPlugin=task/cgroup\nPrologEpilogTimeout=5")
    site.set_exclusive()
    node.read(1, remap_pending=int(is_unfit))
    if has_daemon:
        site.start_daemon()
    node.fail(1, cuLaunchKernel="hang")
    with ThreadPoolExecutor() as pool:
        prolog = pool.submit(site.run, "prolog", status=int(is_unfit), drain_limit="100%")
        soon(lambda: node.journal("hang"))
        unkillable.hold(node.journal("hang")[0]["pid"], node)
        assert prolog.result() == (drain("GPU 1: row_remap_pending") if is_unfit else [])
    assert "did not end within Slurm's time limit" in site.log


def test_a_hook_that_waits_for_the_controller_leaves_the_prolog_time_to_drain(site, node):
    site.configure(lines="TaskPlugin=task/cgroup\nPrologEpilogTimeout=4")
    node.read(1, remap_pending=1)
    site.set_exclusive()
    site.start_daemon()
    node.fail(1, cuCtxCreate="hang")  # so that the Prolog uses up its time for the GPUs
    with Records(StateFolder(node.state), "", print).lock("drain", 0):
        assert site.run("prolog", status=1, drain_limit="100%") == drain("GPU 1: row_remap_pending")
