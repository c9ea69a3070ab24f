"""The hooks under a real Slurm, with the real exporter on simulated GPUs."""

import json
import shlex
import sys

import pytest

from programs import ROOT
from rig import JOB, PATIENCE, becomes, soon
from slurm_cluster import OLDEST, RELEASES, Cluster
from slurm_site import in_job

pytestmark = pytest.mark.heavy

PROHIBITED = "gpu-health: GPU 0: compute_prohibited (auto)"

on_both_releases = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture
def release():
    """The release for a test whose result does not depend on how Slurm behaves."""
    return OLDEST


@pytest.fixture
def bare_cluster(tmp_path_factory, node, release):
    """With no daemon. Slurm's first GPU is /dev/nvidia0, which is the simulated node's GPU 1.

    The hooks have their default settings, but for those that put them on the simulator. Slurm does not confine a job to
    its GPUs here, so by default the hooks do not trust Slurm's numbers.
    """
    cluster = Cluster(tmp_path_factory.mktemp("slurm"), release)
    try:
        cluster.settings.write_text(
            f"exporter = {shlex.join(node.program)}\ndaemon-flags = {shlex.join(node.paths())}\naccept-demo = yes\n"
            f"slurm-conf = {cluster.environment['SLURM_CONF']}\npath = {cluster.path}\n"
        )
        cluster.start("HealthCheckInterval=2", f"HealthCheckProgram={cluster.folder}/healthcheck")
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def cluster(bare_cluster, node):
    """With a daemon, and with the settings of `Cluster.set_hooks`."""
    bare_cluster.start_daemon(node)
    bare_cluster.set_hooks(node, url=bare_cluster.url)
    return bare_cluster


def trust_the_numbering(cluster):
    """Only if a GPU is certainly the job's does the Prolog probe it in exclusive mode, or mind who else holds it."""
    with cluster.settings.open("a") as settings:
        settings.write("numbering = device-files\n")


def cuda_job(node, *arguments):
    return shlex.join([sys.executable, str(ROOT / "tests/support/slurm_job.py"), str(node.folder), *arguments])


def failing_contexts(node, is_on):
    node.fail(1, cuCtxCreate=999 if is_on else None)


def library_upgrade(node, is_on):
    node.fail(None, nvmlInitWithFlags=18 if is_on else None, cuInit=803 if is_on else None)
    if not is_on:
        node.reload_driver()


def leaked_holder(node, is_on):
    # In default mode a holder kills jobs only by taking all the memory.
    mib = 81300 if node.gpus[1]["mode"] == "default" else 2000
    node.set(1, processes=[(JOB, mib, None)] * is_on)


@pytest.mark.parametrize("mode", ["default", "exclusive_process"])
@pytest.mark.parametrize("has_daemon", [True, False], ids=["daemon", "no daemon"])
def test_no_job_dies_of_a_fault_and_each_runs_after_the_repair(bare_cluster, node, has_daemon, mode):
    cluster, ran = bare_cluster, []
    for slot in (0, 1):
        node.set(slot, mode=mode)
    if has_daemon:
        cluster.start_daemon(node, "--poll.interval=5s", "--probe.settle=60s")  # its defaults
    held = "memory_full" if mode == "default" else "exclusive_held"

    for fault, named in ((failing_contexts, "probe_failed"), (library_upgrade, ""), (leaked_holder, held)):
        if mode == "exclusive_process" or fault is leaked_holder:
            trust_the_numbering(cluster)
        fault(node, True)
        job = cluster.submit("first", cuda_job(node))
        soon(lambda: cluster.standing().startswith("drained") or cluster.results() != ran)
        assert cluster.results() == ran
        assert cluster.standing().startswith(
            "drained gpu-health: " + (f"GPU 1: {named}" if named else "driver_mismatch")
        )

        fault(node, False)
        becomes(cluster.jobs, [f"{job} PENDING"])
        cluster.start_again(job)
        becomes(lambda: cluster.check_health().startswith("drained"), False)
        ran.append(f"{job} ran")
        becomes(cluster.results, ran)
        becomes(cluster.standing, "idle none")


@pytest.mark.parametrize("has_daemon", [True, False], ids=["daemon", "no daemon"])
def test_jobs_that_start_together_on_neighbouring_exclusive_gpus_both_run(bare_cluster, node, has_daemon):
    cluster = bare_cluster
    trust_the_numbering(cluster)
    for slot in (0, 1):
        node.set(slot, mode="exclusive_process")
    if has_daemon:
        cluster.start_daemon(node)
    cluster.run("scontrol", "update", "PartitionName=all", "State=DOWN")
    jobs = [cluster.submit(gpu, cuda_job(node, "2")) for gpu in ("first", "second")]
    cluster.run("scontrol", "update", "PartitionName=all", "State=UP")
    becomes(lambda: sorted(cluster.results()), [f"{job} ran" for job in jobs])
    assert sorted(entry["gpu"] for entry in node.journal("launch")) == [0, 1]  # each Prolog's probe
    becomes(cluster.standing, "idle none")


def test_the_health_check_drains_and_resumes_but_never_touches_an_admins_drain(cluster, node):
    cluster.health_checks(True)
    node.set(0, mode="prohibited")
    becomes(cluster.standing, f"drained {PROHIBITED}")
    node.set(0, mode="default")
    becomes(cluster.standing, "idle none")

    cluster.update("State=DRAIN", "Reason=new fans")
    for mode, state in (("prohibited", "unavailable"), ("default", "ready")):
        node.set(0, mode=mode)
        becomes(lambda: cluster.status()["gpus"][0]["state"], state)
        cluster.after_health_checks()
        assert cluster.standing() == "drained new fans"

    cluster.update("State=DOWN", f"Reason={PROHIBITED}")
    cluster.after_health_checks()
    assert "down" in cluster.states()


@on_both_releases
def test_the_prolog_stops_only_the_job_whose_gpu_is_bad(cluster, node):
    node.set(0, mode="prohibited")
    becomes(lambda: cluster.status()["gpus"][0]["state"], "unavailable")
    cluster.submit("first", "touch first; sleep 600")
    soon((cluster.folder / "first").exists)

    job = cluster.submit("second", "touch second")
    becomes(lambda: cluster.runs("prolog"), ["0", "1"])
    becomes(lambda: cluster.jobs()[-1], f"{job} PENDING")
    assert cluster.standing() == f"draining {PROHIBITED}"
    assert not (cluster.folder / "second").exists()

    node.set(0, mode="default")
    cluster.health_checks(True)
    becomes(cluster.standing, "mixed none")
    cluster.start_again(job)
    soon((cluster.folder / "second").exists)


def test_the_epilog_drains_for_as_long_as_a_leftover_stays(cluster, node):
    job = cluster.submit("first", "sleep 600")
    becomes(lambda: cluster.runs("prolog"), ["0"])
    node.process(JOB + 1, "python", in_job(job))
    node.run(1, JOB + 1, 2000)
    soon(lambda: cluster.status()["gpus"][1]["processes"])
    cluster.run("scancel", job)
    drained = f"drained gpu-health: GPU 1: job {job} left pid {JOB + 1} (auto)"
    becomes(cluster.standing, drained)

    cluster.health_checks(True)
    cluster.after_health_checks()
    assert cluster.standing() == drained
    node.set(1, processes=[])
    becomes(cluster.standing, "idle none")


def test_the_epilog_blames_nameless_memory_only_on_the_last_job(cluster, node):
    jobs = [cluster.submit(gpu, f"touch {gpu}; sleep 600") for gpu in ("first", "second")]
    soon(lambda: all((cluster.folder / gpu).exists() for gpu in ("first", "second")))
    for slot in (0, 1):
        node.set(slot, leaked_mib=4096)
    soon(lambda: all(gpu["unexplained_memory_bytes"] for gpu in cluster.status()["gpus"]))

    cluster.run("scancel", jobs[0])
    becomes(cluster.jobs, [f"{jobs[1]} RUNNING"])
    assert cluster.standing() == "mixed none"
    cluster.run("scancel", jobs[1])
    becomes(cluster.standing, f"drained gpu-health: GPU 0: job {jobs[1]} left 4096 MiB (auto)")


def test_a_job_is_told_that_its_gpu_failed_and_a_card_that_keeps_failing_stays_out(cluster, node):
    def reasons():
        return {condition["reason"] for condition in cluster.status()["gpus"][1]["conditions"]}

    # The cluster has no accounting database, so its two commands are stand-ins.
    for name, script in (("sacct", 'echo "${1#--jobs=}|theirs"'), ("sacctmgr", 'echo "$*" >>"${0%/*}/noted"')):
        (cluster.folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (cluster.folder / name).chmod(0o755)
    with cluster.settings.open("a") as settings:
        settings.write(f"admin-comment = yes\npath = {cluster.folder}:{cluster.path}\n")
    jobs = [cluster.submit(gpu, f"touch {gpu}; sleep 600") for gpu in ("first", "second")]
    soon(lambda: all((cluster.folder / gpu).exists() for gpu in ("first", "second")))
    for slot, job in zip((1, 0), jobs, strict=True):
        node.process(JOB + slot, "python", in_job(job))
        node.run(slot, JOB + slot, 2000)
    soon(lambda: all(gpu["processes"] for gpu in cluster.status()["gpus"]))
    for slot, xid in ((0, 13), (1, 95)):
        node.set(slot, processes=[])
        node.xid(slot, xid)
    becomes(reasons, {"xid_fault"})
    cluster.run("scancel", *jobs)
    becomes(cluster.standing, "drained gpu-health: GPU 1: xid_fault (auto)")
    assert (cluster.folder / "noted").read_text() == (
        f"--immediate modify job where JobId={jobs[0]} set "
        "AdminComment=theirs,gpu-health: gpu 1 of n1 failed under this job (xid 95)\n"
    )

    for left in (set(), set(), {"fault_recurring"}):
        node.xid(1, 95)
        soon(lambda: "xid_fault" in reasons())
        assert cluster.check_health().startswith("drained")
        node.reload_driver()
        becomes(reasons, left)
        if not left:
            becomes(cluster.check_health, "idle none")
    assert "GPU 1: fault_recurring" in cluster.check_health()
    assert node.command("clear", "--recurring", "--gpus=1").returncode == 0
    becomes(cluster.check_health, "idle none")


@on_both_releases
def test_a_required_test_outlives_the_health_check_that_began_it_and_runs_once(cluster, node):
    test = f"sh -c 'echo began >>{cluster.folder}/began; until [ -e {cluster.folder}/enough ]; do sleep 0.1; done'"
    with cluster.settings.open("a") as settings:
        settings.write(f"require-pass = {test}\n")
    cluster.health_checks(True)  # slurmd's own, whose process group it kills
    node.set(0, mode="prohibited")
    becomes(cluster.standing, f"drained {PROHIBITED}")
    node.repair(0)
    soon(lambda: "the node must pass the site's test, which began at" in cluster.standing())
    cluster.after_health_checks()
    assert cluster.standing().startswith("drained")
    (cluster.folder / "enough").touch()
    becomes(cluster.standing, "idle none")
    assert (cluster.folder / "began").read_text() == "began\n"


@on_both_releases
def test_qualify_runs_only_inside_a_job_or_on_a_drained_node(cluster, node):
    def qualify(*launch):
        command = [*launch, *node.program, "qualify", *node.paths(), f"--slurm.config={cluster.settings}"]
        document = json.loads(cluster.run("sh", "-c", '"$@" || :', "-", *command, "--for=1ms", "--format=json"))
        return document["summary"], [gpu["gpu"] for gpu in document["gpus"]]

    assert "Slurm node n1 is not drained" in qualify()[0]  # which is not its host name
    assert qualify("srun", "--gres=gpu:first:1") == ("ok: 1 passed", [1])
    becomes(cluster.standing, "idle none")
    assert "no GPU" in qualify("srun")[0]
    becomes(cluster.standing, "idle none")
    cluster.update("State=DRAIN", "Reason=repair")
    assert qualify() == ("ok: 2 passed", [0, 1])


def require_qualify(cluster, node, seconds):
    """After a fault that has been mended."""
    with cluster.settings.open("a") as settings:
        settings.write(f"require-pass = qualify --for {seconds}\n")
    node.set(0, mode="prohibited")
    becomes(cluster.check_health, f"drained {PROHIBITED}")
    node.set(0, mode="default")
    soon(lambda: "the node must pass qualify, which began at" in cluster.check_health())


def test_a_node_comes_back_only_once_qualify_passes(cluster, node):
    node.set(0, stuck_bit=[30000, 3, 1])
    require_qualify(cluster, node, "1ms")
    failed = "drained gpu-health: GPU 0: qualify_failed (auto)"
    becomes(cluster.check_health, failed, within=3 * PATIENCE)
    node.repair(0)
    assert cluster.check_health() == failed
    assert node.command("clear").returncode == 0
    becomes(cluster.check_health, "idle none", within=3 * PATIENCE)
    assert [gpu["qualify"]["outcome"] for gpu in cluster.status()["gpus"]] == ["passed", "passed"]


def test_a_job_gets_its_gpu_from_a_qualify_when_the_node_is_resumed_by_hand(cluster, node):
    for slot in (0, 1):
        node.set(slot, mode="exclusive_process")
    require_qualify(cluster, node, "9m")
    soon(lambda: all(gpu["memory"]["used_bytes"] for gpu in cluster.status()["gpus"]))
    assert "which began at" in cluster.check_health()
    assert [(gpu["state"], gpu["processes"]) for gpu in cluster.status()["gpus"]] == [("busy", [])] * 2
    cluster.update("State=RESUME")
    job = cluster.submit("first", cuda_job(node))
    becomes(cluster.results, [f"{job} ran"])
    becomes(cluster.standing, "idle none")
    assert "unavailable" not in [gpu["state"] for gpu in cluster.status()["gpus"]]
