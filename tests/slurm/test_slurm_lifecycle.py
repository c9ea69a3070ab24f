"""What a real Slurm does to a node, and what the hooks make of it. Every test runs on both releases.

Most tests have no daemon, so each health check reads the simulated GPUs itself and the test need not wait for a poll.
"""

import shlex
import shutil

import pytest

from gpu_health.sources.slurm_hooks import read_report
from rig import JOB, PATIENCE, becomes, soon
from slurm_cluster import GPUS, RELEASES, Cluster
from slurm_site import in_job

pytestmark = pytest.mark.heavy

LOST = "gpu-health: GPU 0: gpu_lost (auto)"
PROHIBITED = "gpu-health: GPU 0: compute_prohibited (auto)"
REMAP_PENDING = "gpu-health: GPU 0: row_remap_pending (auto)"  # The GPU is unfit, but it still starts a process.


@pytest.fixture(params=RELEASES)
def cluster(request, tmp_path_factory, node):
    """Not started yet. Slurm's first GPU is the simulated node's GPU 1."""
    cluster = Cluster(tmp_path_factory.mktemp("slurm"), request.param)
    cluster.set_hooks(node)
    yield cluster
    cluster.close()


def lose_a_gpu(cluster, node):
    """Only a reboot repairs this fault."""
    node.xid(0, 79)
    assert cluster.check_health() == f"drained {LOST}"


def boot(cluster, node):
    node.reboot()
    cluster.boot()


def reboot(cluster, node, *options):
    cluster.ask_for_reboot(*options)
    cluster.wait_for_reboot_program()
    boot(cluster, node)


def start_job(cluster, gpu="first"):
    job = cluster.submit(gpu, "touch started-$SLURM_JOB_ID; sleep 600")
    soon((cluster.folder / f"started-{job}").exists)
    return job


def is_waiting(node):
    """Says whether the hooks have told the daemon that the node waits for an admin."""
    return read_report(node.state).waiting_since is not None


def test_a_node_comes_back_after_scontrol_reboot_unless_its_next_state_is_down(cluster, node):
    cluster.start()
    lose_a_gpu(cluster, node)
    reboot(cluster, node)
    assert cluster.standing() == f"drained {LOST} : reboot issued"
    assert cluster.check_health() == "idle none"

    lose_a_gpu(cluster, node)
    reboot(cluster, node, "ASAP")  # After this, Slurm 22.05 ends the drain by itself.
    assert cluster.check_health() == "idle none"
    assert not read_report(node.state)

    lose_a_gpu(cluster, node)
    reboot(cluster, node, "nextstate=DOWN")
    assert cluster.check_health() == f"down {LOST} : reboot issued : reboot complete"


def test_a_node_comes_back_after_a_quick_power_cycle_that_slurm_did_not_ask_for(cluster, node):
    cluster.start()
    lose_a_gpu(cluster, node)
    boot(cluster, node)  # Slurm 22.05 marks the node DOWN for this.
    assert cluster.check_health() == "idle none"


def test_a_node_comes_back_after_a_reboot_that_took_longer_than_slurm_waits(cluster, node):
    cluster.start("ResumeTimeout=1")
    lose_a_gpu(cluster, node)
    cluster.ask_for_reboot()
    # Slurm 22.05 looks for such nodes every 30 s.
    becomes(cluster.reason, f"{LOST} : reboot issued : reboot timed out", within=30 + PATIENCE)
    boot(cluster, node)
    assert "down" in cluster.states()
    assert cluster.check_health() == "idle none"


def test_a_node_that_slurm_marked_down_comes_back_only_after_a_new_boot(cluster, node):
    cluster.start("SlurmdTimeout=9")  # With less, Slurm may give up on a slurmd that does answer.
    node.set(0, mode="prohibited")
    assert cluster.check_health() == f"drained {PROHIBITED}"
    cluster.stop_slurmd()
    soon(lambda: "down" in cluster.states())
    node.repair(0)
    cluster.start_slurmd()
    becomes(cluster.states, {"down", "drain"})
    for loses_state in (False, True):
        if loses_state:
            shutil.rmtree(node.state)
        assert "not resumed: Slurm marked the node DOWN, and it has not booted since" in cluster.check_health()
        assert is_waiting(node)
    boot(cluster, node)
    assert cluster.check_health() == "idle none"

    lose_a_gpu(cluster, node)
    cluster.update("State=DOWN", f"Reason={LOST}")  # This is what Slurm did above, but without the wait.
    shutil.rmtree(node.state)  # as on a node without a disk
    boot(cluster, node)
    assert cluster.states() == {"down", "drain"}
    assert cluster.check_health() == "idle none"


def test_an_admin_takes_a_drain_over_before_or_after_slurm_adds_to_the_reason(cluster, node):
    cluster.start()
    lose_a_gpu(cluster, node)
    cluster.update("State=DRAIN", f"Reason={LOST}, ticket 7")
    reboot(cluster, node)
    assert cluster.check_health() == f"drained {LOST}, ticket 7 : reboot issued"

    for reason in (f"{LOST} : reboot issued, ticket 7", f"ticket 7: {LOST} : reboot issued"):
        cluster.update("State=DRAIN", f"Reason={reason}")
        assert cluster.check_health() == f"drained {reason}"
    cluster.update("State=DRAIN", f"Reason={LOST} : reboot issued")  # The admin hands the drain back.
    assert cluster.check_health() == "idle none"


def test_an_admins_reason_is_kept_while_sinfo_still_shows_the_down_node_as_mixed(cluster, node):
    cluster.start()
    job = start_job(cluster)
    assert cluster.standing() == "mixed none"
    cluster.run("scancel", job)
    becomes(cluster.jobs, [])
    cluster.update("State=DOWN", "Reason=new fans")
    assert cluster.run("sinfo", "--noheader", "--Node", "--nodes=n1", "--Format=StateComplete:0") == "mixed"
    node.set(0, mode="prohibited")
    assert cluster.check_health() == "down new fans"


def test_the_epilog_finds_nameless_memory_while_sinfo_still_shows_the_node_as_mixed(cluster, node):
    cluster.start()
    job = start_job(cluster)
    assert cluster.standing() == "mixed none"
    node.set(1, leaked_mib=4096)
    cluster.run("scancel", job)
    becomes(cluster.jobs, [])  # A look at the nodes would bring sinfo's answer up to date.
    assert cluster.standing() == f"drained gpu-health: GPU 1: job {job} left 4096 MiB (auto)"


def test_a_reason_without_a_drain_protects_nothing_and_a_planned_reboot_is_kept(cluster, node):
    cluster.start()
    job = start_job(cluster)
    cluster.ask_for_reboot("reason=kernel update")
    assert (cluster.states(), cluster.reason()) == ({"mixed", "reboot_requested"}, "kernel update")
    node.set(0, mode="prohibited")
    cluster.check_health()
    assert cluster.states() > {"drain", "reboot_requested"} and cluster.reason() == PROHIBITED

    node.repair(0)
    assert "not resumed: a resume would cancel the reboot that Slurm has planned" in cluster.check_health()
    assert cluster.states() > {"drain", "reboot_requested"}
    cluster.run("scancel", job)
    cluster.wait_for_reboot_program()
    boot(cluster, node)
    assert cluster.check_health() == "idle none"


def test_a_node_in_a_maintenance_reservation_is_drained_and_resumed(cluster, node):
    cluster.start()
    reservation = ["StartTime=now", "Duration=60", "Users=root", "Flags=MAINT", "Nodes=n1"]
    cluster.run("scontrol", "create", "reservation", *reservation)
    becomes(cluster.states, reserved := {"idle", "maintenance", "reserved"})
    node.set(0, mode="prohibited")
    cluster.check_health()
    assert (cluster.states(), cluster.reason()) == (reserved | {"drain"}, PROHIBITED)
    node.repair(0)
    cluster.check_health()
    becomes(cluster.states, reserved)
    assert cluster.reason() == "none"


def test_the_exclusive_gpu_of_a_suspended_job_on_a_dynamic_node_is_not_probed(cluster, node):
    cluster.set_hooks(node, probe_pause=0)
    cluster.start(is_dynamic=True)
    job = start_job(cluster, "second")
    cluster.run("scontrol", "suspend", job)
    node.set(0, mode="prohibited")
    assert cluster.check_health() == f"drained {PROHIBITED}"  # The state does not show the job.
    node.set(0, mode="exclusive_process")
    probes = node.journal("launch", gpu=0)
    assert "not resumed: GPU 0 has not passed a probe yet (exclusive)" in cluster.check_health()
    assert node.journal("launch", gpu=0) == probes

    cluster.run("scancel", "--signal=KILL", job)
    becomes(cluster.states, {"idle", "drain", "dynamic_norm"})
    assert cluster.check_health() == "idle none"


def test_the_prolog_and_the_epilog_end_before_slurm_would_kill_them(cluster, node):
    cluster.start("PrologEpilogTimeout=12")
    cluster.start_daemon(node, "--probe.timeout=5m")
    flags = shlex.join([*node.paths(), "--poll.interval=200ms"])
    cluster.set_hooks(node, url=cluster.url, daemon_flags=flags, leftover_wait=600)
    soon(lambda: all(gpu["probe"]["last_success"] for gpu in cluster.status()["gpus"]))
    node.fail(1, cuCtxCreate="hang")
    job = start_job(cluster)
    assert f"the Prolog's time ran out for job {job}" in cluster.log("prolog")
    node.repair(1)

    node.process(JOB + 1, "python", in_job(job))
    node.run(1, JOB + 1, 2000)
    soon(lambda: cluster.status()["gpus"][1]["processes"])
    cluster.run("scancel", job)
    becomes(cluster.standing, f"drained gpu-health: GPU 1: job {job} left pid {JOB + 1} (auto)")
    assert cluster.runs("epilog") == ["0"]


def test_a_node_that_shows_fewer_gpus_than_slurm_has_takes_no_job(cluster, node):
    node.set(0, listed=False, on_bus=False)  # Nothing but Slurm's count shows that this GPU ever existed.
    cluster.start()
    job = cluster.submit("second", "touch ran")
    becomes(lambda: cluster.runs("prolog"), ["1"])
    becomes(cluster.standing, "drained gpu-health: gpu_missing (auto)")
    assert "not resumed: the node shows 1 of its 2 GPUs" in cluster.check_health()
    assert cluster.jobs() == [f"{job} PENDING"]
    node.repair(0)
    assert cluster.check_health() == "idle none"


def test_a_dry_run_says_what_it_would_do_and_changes_nothing(cluster, node):
    cluster.set_hooks(node, dry_run="yes")
    cluster.start()
    node.set(0, mode="prohibited")
    assert cluster.check_health() == "idle none"
    assert f"dry run: would drain n1: {PROHIBITED}" in cluster.log("healthcheck")
    job = cluster.submit("second", "touch ran")
    becomes(lambda: cluster.runs("epilog"), ["0"])
    assert (cluster.folder / "ran").exists()
    assert f"dry run: would stop job {job}" in cluster.log("prolog")
    assert "dry run: would drain" in cluster.log("epilog")
    becomes(cluster.standing, "idle none")

    cluster.update("State=DRAIN", f"Reason={PROHIBITED}")
    node.repair(0)
    assert cluster.check_health() == f"drained {PROHIBITED}"
    assert "dry run: would resume n1" in cluster.log("healthcheck")


def start_large_cluster(cluster):
    """With 20 GPU nodes the default limit is 2. Nodes without GPUs don't count, nor does a second partition."""
    cluster.start(
        f"NodeName=g[2-20] NodeAddr=127.0.1.[2-20] Port=6900 CPUs=2 {GPUS}",
        "NodeName=c[1-30] NodeAddr=127.0.2.[1-30] Port=6900 CPUs=2",
        "PartitionName=hidden Nodes=g[2-20] Hidden=YES",
    )
    cluster.update("State=DRAIN", f"Reason={REMAP_PENDING}", name="g2")  # This drain takes a place, and the next don't.
    cluster.update("State=DRAIN", f"Reason={LOST}", name="g3")
    cluster.update("State=DRAIN", f"Reason={REMAP_PENDING}, ticket 7", name="g4")


def test_past_the_drain_limit_jobs_start_unless_they_would_die(cluster, node):
    start_large_cluster(cluster)
    cluster.update("State=DRAIN", f"Reason={REMAP_PENDING} : reboot issued", name="g5")
    node.read(0, remap_pending=1)
    assert cluster.check_health() == "idle none"
    assert "drain-limit is reached (2 of 20 GPU nodes)" in cluster.log("healthcheck")
    assert read_report(node.state).over_limit_at
    start_job(cluster, "second")

    node.set(1, mode="prohibited")
    assert "GPU 1: compute_prohibited" in cluster.check_health()
    assert "drain" in cluster.states()


def test_of_several_nodes_that_take_the_last_place_at_once_only_one_stays_drained(cluster, node):
    start_large_cluster(cluster)
    node.read(0, remap_pending=1)
    racers, gate = ["g7", "g8", "g9", "n1"], cluster.folder / "gate"
    # Each hook's first update waits here for the others, so all of them have seen that one place is free.
    (gate / "arrived").mkdir(parents=True)
    (gate / "scontrol").write_text(
        f'#!/bin/sh\n[ "$1" != update ] || touch {gate}/arrived/$SLURMD_NODENAME\n'
        f'while [ "$1" = update ] && [ $(ls {gate}/arrived | wc -l) -lt {len(racers)} ]; do sleep 0.05; done\n'
        f'exec {cluster.find("scontrol")} "$@"\n'
    )
    (gate / "scontrol").chmod(0o755)
    checks = []
    for name in racers:
        flags = shlex.join([*node.paths(), f"--state.dir={node.folder / name}"])
        file = cluster.folder / f"{name}.conf"
        cluster.set_hooks(node, file, daemon_flags=flags, path=f"{gate}:{cluster.path}", check_timeout=12 * PATIENCE)
        checks.append(cluster.start_health_check(name, file))
    assert [check.wait(2 * PATIENCE) for check in checks] == [0] * len(racers)

    assert cluster.log("healthcheck").count("healthcheck: drained") == len(racers)
    outcomes = sorted(("drain" in cluster.states(name), cluster.reason(name)) for name in racers)
    assert outcomes == [(False, "none")] * (len(racers) - 1) + [(True, REMAP_PENDING)]
    assert cluster.reason("g2") == REMAP_PENDING
