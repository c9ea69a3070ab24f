"""The repair under a real Slurm. Every test runs on both releases.

The GPUs are simulated, nvidia-smi is a script, and a boot is a new slurmd. tests/guest has a real reboot.
"""

import json
import shlex
import sys

import pytest

from gpu_health.sources.slurm_hooks import INCIDENTS_FILE, read_incidents
from programs import ROOT
from rig import PATIENCE, becomes, soon
from slurm_cluster import OLDEST, RELEASES, Cluster

pytestmark = pytest.mark.heavy

LOST = "gpu-health: GPU 0: gpu_lost"
REMAP_PENDING = "gpu-health: GPU 0: row_remap_pending"
REBOOTING = f"{LOST}; repairing (reboot): Slurm is rebooting the node (auto)"
RESETTING = f"{REMAP_PENDING}; repairing (reset): resetting GPU 0 (auto)"
RETURN = ["test_started", "test_passed", "returned_after_repair"]
# A reset notes its node and its arguments, and lasts until the test ends it.
NVIDIA_SMI = """\
#!/bin/sh
echo "$SLURMD_NODENAME $*" >>"$0.calls"
until [ -e "$0.ends" ] || [ -e "$0.ends-$SLURMD_NODENAME" ]; do sleep 0.05; done
"""


@pytest.fixture(params=RELEASES)
def cluster(request, tmp_path_factory, node):
    """Not started yet. Slurm's second GPU is the simulated node's GPU 0."""
    cluster = Cluster(tmp_path_factory.mktemp("slurm"), request.param)
    (cluster.folder / "bin").mkdir()
    add_program(cluster, "nvidia-smi", NVIDIA_SMI)
    (cluster.folder / "bin/nvidia-smi.calls").touch()
    set_hooks(cluster, node)
    yield cluster
    (cluster.folder / "bin/nvidia-smi.ends").touch()
    cluster.close()


def add_program(cluster, name, text):
    """Only the hooks find it."""
    (cluster.folder / "bin" / name).write_text(text)
    (cluster.folder / "bin" / name).chmod(0o755)


def set_hooks(cluster, node, file=None, **changes):
    settings = {"repair": "reset, reboot", "require_pass": "/bin/true", "path": f"{cluster.folder}/bin:{cluster.path}"}
    cluster.set_hooks(node, file, **settings | changes)


def steps(node):
    return [event.kind for event in read_incidents(node.state).events]


def resets(cluster):
    return (cluster.folder / "bin/nvidia-smi.calls").read_text().splitlines()


def end_reset(cluster, node, name="n1"):
    """The reset mends the GPU. The node must then return without a health check of Slurm's or the test's."""
    node.repair(0)
    (cluster.folder / f"bin/nvidia-smi.ends-{name}").touch()
    becomes(lambda: steps(node), ["reset_started", "reset_done", *RETURN])
    becomes(lambda: cluster.standing(name), "idle none")


def boot(cluster, node):
    """The boot mends the GPU."""
    node.reboot()
    cluster.boot()


def returns_after_one_health_check(cluster, node):
    cluster.check_health()
    becomes(lambda: steps(node), ["reboot_started", "reboot_done", *RETURN])
    becomes(cluster.standing, "idle none")


def submit_gpu_job(cluster, node):
    program = [sys.executable, str(ROOT / "tests/support/slurm_job.py"), str(node.folder)]
    return cluster.submit("second", shlex.join(program))


def was_rebooted(cluster):
    return (cluster.folder / "reboot.asked").exists()


def test_a_gpu_is_reset_only_after_a_suspended_job_has_ended_and_the_node_returns(cluster, node):
    cluster.start()
    job = cluster.submit("first", "touch started; sleep 600")
    soon((cluster.folder / "started").exists)
    cluster.run("scontrol", "suspend", job)
    node.read(0, remap_pending=1)
    note = "a reset of GPU 0 follows once the jobs have ended"
    assert cluster.check_health() == f"drained {REMAP_PENDING}; not resumed: {note} (auto)"  # The state hides the job.
    assert (steps(node), resets(cluster), cluster.jobs()) == ([], [], [f"{job} SUSPENDED"])

    cluster.run("scancel", "--signal=KILL", job)
    becomes(cluster.states, {"idle", "drain"})
    assert cluster.check_health() == f"drained {RESETTING}"
    end_reset(cluster, node)
    assert resets(cluster) == [f"n1 -i {node.gpus[0]['address']} -r"]
    assert not was_rebooted(cluster)


def test_a_job_is_requeued_when_an_admin_resumes_the_node_during_a_reset(cluster, node):
    set_hooks(cluster, node, prolog_timeout=4)  # The Prolog waits for the reset for half of this time.
    cluster.start()
    node.read(0, remap_pending=1)
    assert cluster.check_health() == f"drained {RESETTING}"
    soon(lambda: resets(cluster))
    job = submit_gpu_job(cluster, node)
    cluster.update("State=RESUME")
    becomes(lambda: cluster.runs("prolog"), ["1"])
    becomes(cluster.jobs, [f"{job} PENDING"])
    becomes(cluster.states, {"idle", "drain"})
    assert cluster.results() == []

    set_hooks(cluster, node)
    end_reset(cluster, node)
    cluster.start_again(job)
    becomes(cluster.results, [f"{job} ran"])
    assert len(resets(cluster)) == 1


def test_slurm_reboots_the_node_and_it_stays_drained_until_it_has_passed_its_test(cluster, node):
    cluster.start()
    node.xid(0, 79)
    cluster.check_health()
    cluster.wait_for_reboot_program()
    assert cluster.reason() == f"{REBOOTING} : reboot issued"
    boot(cluster, node)
    assert cluster.standing() == f"drained {REBOOTING} : reboot issued"
    returns_after_one_health_check(cluster, node)
    assert not was_rebooted(cluster) and not resets(cluster)


def test_the_node_returns_after_a_reboot_that_took_longer_than_slurm_waits(cluster, node):
    cluster.start("ResumeTimeout=1")
    node.xid(0, 79)
    cluster.check_health()
    cluster.wait_for_reboot_program()
    cluster.stop_slurmd()
    # Slurm 22.05 looks for such nodes every 30 s.
    becomes(cluster.reason, f"{REBOOTING} : reboot issued : reboot timed out", within=30 + PATIENCE)
    assert ("drain" in cluster.states()) == (cluster.release != OLDEST)
    boot(cluster, node)
    returns_after_one_health_check(cluster, node)


def test_the_repair_gives_up_when_the_reboot_program_does_nothing(cluster, node):
    """Slurm itself runs the health checks here, because it sends none to a node that it is waiting for."""
    cluster.start("ResumeTimeout=1", f"HealthCheckProgram={cluster.folder}/healthcheck", "HealthCheckInterval=2")
    node.xid(0, 79)
    cluster.check_health()
    cluster.wait_for_reboot_program()
    becomes(cluster.reason, f"{REBOOTING} : reboot issued : reboot timed out", within=30 + PATIENCE)
    cluster.check_health()
    assert steps(node) == ["reboot_started"]

    log = json.loads((node.state / INCIDENTS_FILE).read_text())
    log["events"][0]["at"] -= 16 * 60  # The repair waits for a quarter of an hour.
    (node.state / INCIDENTS_FILE).write_text(json.dumps(log))
    cluster.health_checks(True)
    note = "Slurm marked the node DOWN, and it has not booted since, so an admin must decide"
    becomes(cluster.reason, f"{LOST}; not resumed after reboot: {note} (auto)")
    cluster.after_health_checks()
    assert (steps(node), cluster.states()) == (["reboot_started", "gave_up"], {"down", "drain"})
    assert not was_rebooted(cluster)


def test_the_repair_gives_up_when_slurm_has_no_reboot_program(cluster, node):
    cluster.start(can_reboot=False)
    node.xid(0, 79)
    for _ in range(2):
        standing = cluster.check_health()
        assert standing.startswith(f"drained {LOST}; not resumed: the reboot did not start: ")
        assert "RebootProgram" in standing
        assert steps(node) == ["gave_up"]


def test_a_reboot_that_an_admin_has_cancelled_is_not_asked_for_again(cluster, node):
    cluster.start()
    # Slurm reboots an empty node within a second, unless the node does not respond. That gives the admin time.
    cluster.stop_slurmd()
    scontrol = cluster.find("scontrol")
    silence = f'[ "$1" != reboot ] || {scontrol} update NodeName=n1 State=NoResp'
    add_program(cluster, "scontrol", f'#!/bin/sh\n{silence}\nexec {scontrol} "$@"\n')
    node.xid(0, 79)
    cluster.check_health()
    assert cluster.states() > {"drain", "reboot_requested"}
    cluster.run("scontrol", "cancel_reboot", "n1")
    cluster.start_slurmd()
    becomes(cluster.states, {"idle"})  # Slurm ends the drain together with the request.
    assert cluster.check_health().startswith(f"drained {LOST}; not resumed: the hooks try no reboot until ")
    assert steps(node) == ["reboot_started", "returned_by_admin", "gave_up"]
    assert cluster.states() == {"idle", "drain"}
    assert not was_rebooted(cluster)


def test_of_several_nodes_that_ask_for_the_only_place_at_once_one_is_repaired_at_a_time(cluster, node, make_node):
    nodes = {"n1": node, "n2": make_node(), "n3": make_node()}
    cluster.start(neighbours=["n2", "n3"])
    # Each hook's request for a place waits here for the others, so all of them have seen that the place is free.
    (arrived := cluster.folder / "arrived").mkdir()
    add_program(
        cluster,
        "scontrol",
        f'#!/bin/sh\ncase $* in *"about to start"*)\n  touch {arrived}/$SLURMD_NODENAME\n'
        f"  while [ $(ls {arrived} | wc -l) -lt {len(nodes)} ]; do sleep 0.05; done\nesac\n"
        f'exec {cluster.find("scontrol")} "$@"\n',
    )
    for name, each in nodes.items():
        each.read(0, remap_pending=1)
        set_hooks(cluster, each, cluster.folder / f"{name}.conf", drain_limit="100%", check_timeout=12 * PATIENCE)

    waiting = f"{REMAP_PENDING}; not resumed: a reset of GPU 0 follows once repair-limit allows it (auto)"
    for _ in range(2):
        checks = [cluster.start_health_check(name, cluster.folder / f"{name}.conf") for name in nodes]
        assert [check.wait(2 * PATIENCE) for check in checks] == [0] * len(nodes)
        reasons = {name: cluster.reason(name) for name in nodes}
        assert sorted(reasons.values()) == [waiting] * (len(nodes) - 1) + [RESETTING]
        (first,) = (name for name in nodes if reasons[name] == RESETTING)
        end_reset(cluster, nodes.pop(first), first)
    assert len(list(arrived.iterdir())) == 3
    assert len(resets(cluster)) == 2
