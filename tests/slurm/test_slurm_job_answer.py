"""`doctor --job` and the hooks' messages, under a real Slurm with two nodes and no accounting database."""

import json
import subprocess

import pytest

from rig import PATIENCE, becomes, soon
from slurm_cluster import ADDRESS, RELEASES, Cluster

pytestmark = pytest.mark.heavy

OUT_OF_MEMORY = "echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 3"
SLURMS_FIRST_GPU = 1


@pytest.fixture(params=RELEASES)
def cluster(tmp_path_factory, node, request):
    """Only n1 has a daemon. The hooks of n2 see the same simulated GPUs."""
    cluster = Cluster(tmp_path_factory.mktemp("slurm"), request.param)
    cluster.url = f"http://{ADDRESS}:9723"
    try:
        cluster.set_hooks(node, url=cluster.url)
        # Only the backfill scheduler starts a heterogeneous job.
        cluster.start("SchedulerParameters=batch_sched_delay=0,bf_interval=1,nohold_on_prolog_fail", neighbours=["n2"])
        cluster.start_daemon(node)
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def ask(cluster, node):
    def ask(job):
        command = [*node.program, "doctor", f"--job={job}", "--format=json"]
        return json.loads(cluster.run("sh", "-c", '"$@" || :', "-", *command))

    return ask


def submit(cluster, script, *flags):
    return cluster.run("sbatch", "--parsable", *flags, f"--wrap={script}")


def test_an_array_and_a_heterogeneous_job(cluster, node, ask):
    on_n1 = ("--nodelist=n1", "--gres=gpu:first:1")
    array = submit(cluster, f'[ "$SLURM_ARRAY_TASK_ID" != 2 ] || {{ {OUT_OF_MEMORY}; }}', "--array=1-3", *on_n1)
    becomes(cluster.jobs, [])
    answer = ask(array)
    assert (answer["job"], answer["finding"], answer["blame"]) == (f"{array}_2", "nothing", "program")
    assert ("exit code 3" in answer["summary"], answer["logs"]) == (True, [f"{cluster.folder}/slurm-{array}_2.out"])
    assert ask(f"{array}_3")["blame"] == "none"

    script = "srun --het-group=1 true; touch started; until [ -e fail ]; do sleep 0.1; done; exit 1"
    job = submit(cluster, script, "--job-name=a b\nNodeList=x", "--output=%j-%N.log", "--nodelist=n2", ":", *on_n1)
    soon((cluster.folder / "started").exists)
    node.xid(SLURMS_FIRST_GPU, 79)
    soon(lambda: cluster.status()["fit"] is False)
    (cluster.folder / "fail").touch()
    becomes(cluster.jobs, [])
    for name in (job, f"{job}+0", int(job) + 1):
        answer = ask(name)
        assert (answer["blame"], answer["bad_nodes"], answer["evidence"]["xid"]) == ("hardware", ["n1"], 79)
        assert answer["notes"] == ["n2 did not answer (Connection refused)."]
        assert answer["logs"] == [str(path) for path in cluster.folder.glob(f"{job}-*.log")] != []


def test_a_job_that_the_prolog_stopped_is_told_why(cluster, node, ask):
    node.fail(SLURMS_FIRST_GPU, cuCtxCreate=801)
    flags = ("--nodelist=n1", "--gres=gpu:first:1")
    job = submit(cluster, "true", *flags)
    soon(lambda: cluster.runs("epilog") and cluster.jobs() == [f"{job} PENDING"])
    assert "n1 did not start this job" in cluster.run("squeue", "--noheader", f"--jobs={job}", "--format=%k")
    answer = ask(job)
    assert (answer["state"], answer["blame"], answer["bad_nodes"]) == ("REQUEUED", "node", ["n1"])
    assert "probe_failed" in answer["cause"]

    cluster.run("scancel", job)
    cluster.update("State=RESUME")
    command = [*cluster.inside, cluster.find("srun"), *flags, "true"]
    done = subprocess.run(command, env=cluster.environment, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert "gpu-health: n1 did not start this job, because of a GPU problem (GPU 1: probe_failed)" in done.stderr


def test_a_running_job_finds_the_fault_in_its_own_output(cluster, node):
    job = submit(cluster, "touch started; sleep 600", "--nodelist=n1", "--gres=gpu:first:1")
    soon((cluster.folder / "started").exists)
    node.xid(SLURMS_FIRST_GPU, 79)
    soon(lambda: cluster.status()["fit"] is False)
    cluster.check_health()
    soon(lambda: "a GPU fault on n1 may affect this job" in (cluster.folder / f"slurm-{job}.out").read_text())
