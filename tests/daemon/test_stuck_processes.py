"""Children that outlive SIGKILL: they are named, they don't pile up, and no restart forgets them."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_health.monitor.probing.plan import MAX_AT_ONCE
from gpu_health.monitor.probing.runner import MAX_STUCK
from gpu_health.sources import stuck_processes
from gpu_health.sources.nvml import MAX_STUCK_WORKERS
from processes import alive, children
from rig import becomes, soon

IN_OUR_IMAGE = {"container": "gpu-health-exporter"}


def last_worker(node):
    return node.journal("nvml_open")[-1]["pid"]


@pytest.mark.slow
def test_workers_that_will_not_die_are_reported_and_do_not_pile_up(node, unkillable):
    exporter = node.start("--probe.interval=0", "--poll.timeout=5s")
    for count in range(1, MAX_STUCK_WORKERS + 1):
        becomes(lambda: len(node.journal("nvml_open")), count)
        unkillable.hold(worker := node.journal("nvml_open")[-1]["pid"], node)
        done = node.command("pause", "--", "touch", node.folder / "reset")
        assert (done.returncode, "still held" in done.stderr, str(worker) in done.stderr) == (1, True, True)
        assert not (node.folder / "reset").exists()
        if count < MAX_STUCK_WORKERS:
            becomes(exporter.verdicts, ["ready"] * 2)
    becomes(exporter.node_reasons, {"query_failed"})
    becomes(lambda: exporter.value("gpu_exporter_stuck_children"), MAX_STUCK_WORKERS)
    assert len(children(exporter.process.pid)) == MAX_STUCK_WORKERS
    unkillable.release()
    becomes(exporter.verdicts, ["ready"] * 2)


@pytest.mark.slow
def test_probes_that_will_not_die_do_not_pile_up(make_node, unkillable):
    node = make_node(8)
    node.fail(None, cuCtxCreate="hang")
    exporter = node.start("--probe.timeout=5s", ready=False)
    for count in range(MAX_STUCK):
        soon(lambda: len(node.journal("hang")) > count)  # noqa: B023
        unkillable.hold(node.journal("hang")[count]["pid"], node)
    becomes(lambda: exporter.value("gpu_exporter_stuck_children"), MAX_STUCK)
    becomes(lambda: exporter.value("gpu_exporter_source_up", source="cuda"), 0)
    soon(lambda: exporter.value("gpu_probe_skipped_total", reason="unavailable"))
    assert len(node.journal("hang")) < MAX_STUCK + MAX_AT_ONCE
    soon(lambda: exporter.verdicts().count("unavailable probe_failed") >= MAX_STUCK)
    assert "ready" not in exporter.verdicts()
    node.fail(None, cuCtxCreate=None)
    unkillable.release()
    becomes(exporter.verdicts, ["ready"] * 8)


@pytest.mark.slow
def test_a_probe_that_is_slow_to_die_condemns_nothing_and_is_reported(node, unkillable):
    node.fail(0, cuLaunchKernel="hang")
    exporter = node.start("--probe.timeout=1h")
    soon(lambda: node.journal("hang"))
    unkillable.hold(pid := node.journal("hang")[0]["pid"], node)
    done = node.command("probe", "--reserved", "--timeout=6s")
    assert (done.returncode, f"pid {pid} is stuck" in done.stdout) == (1, True)
    assert (exporter.verdicts(), exporter.value("gpu_probe_failures_total")) == (["ready"] * 2, 0)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_pause_fails_while_an_earlier_daemons_worker_is_stuck(node, unkillable, how):
    exporter = node.start("--probe.interval=0")
    unkillable.hold(worker := last_worker(node), node)
    exporter.stop(how)
    for has_daemon in (False, True):
        if has_daemon:
            exporter = node.start("--probe.interval=0")
        done = node.command("pause", "--", "touch", node.folder / "reset")
        assert (done.returncode, f"pid {worker} is stuck" in done.stderr) == (1, True)
        assert not (node.folder / "reset").exists()
    assert exporter.value("gpu_exporter_stuck_children") == 1
    unkillable.release()
    becomes(lambda: exporter.value("gpu_exporter_stuck_children"), 0)
    assert node.command("pause", "--", "true").returncode == 0


@pytest.mark.slow
def test_restarts_and_commands_add_no_workers_past_the_limit(node, unkillable):
    for _ in range(MAX_STUCK_WORKERS):
        exporter = node.start("--probe.interval=0")
        unkillable.hold(last_worker(node), node)
        exporter.stop()
    done = node.command("check", "--poll.timeout=1s")
    assert (done.returncode, "sudo reboot" in done.stdout) == (1, True)  # a node that needs a reboot is unfit
    exporter = node.start("--probe.interval=0", "--poll.timeout=1s")
    assert str(last_worker(node)) in exporter.condition("query_failed")["message"]
    assert exporter.verdicts() == ["unknown"] * 2
    assert len(node.journal("nvml_open")) == MAX_STUCK_WORKERS
    unkillable.release()
    becomes(exporter.verdicts, ["ready"] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["nvmlDeviceGetComputeMode", "nvmlDeviceGetPcieThroughput"])
def test_a_hung_gpu_is_hung_from_the_first_answer_after_a_restart_until_it_answers(node, call):
    exporter = node.start("--poll.timeout=3s", "--probe.interval=0")
    node.fail(1, **{call: "hang"})
    becomes(exporter.verdicts, ["ready", "unavailable driver_hung"])
    exporter.stop()
    exporter = node.start("--poll.timeout=1h", "--probe.interval=0", ready=False)
    assert exporter.verdict(1) == "unavailable driver_hung"
    becomes(exporter.verdicts, ["ready", "unavailable driver_hung"])
    exporter.after_polls()
    assert exporter.verdict(1) == "unavailable driver_hung"
    assert not exporter.status()["ready"]  # so no scheduler acts on the memory alone
    exporter.stop()
    node.repair(1)
    assert node.command("check").returncode == 0
    assert node.start().verdicts() == ["ready"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("is_stuck", [False, True])
def test_only_a_pause_that_frees_the_driver_ends_a_hang(node, unkillable, is_stuck):
    exporter = node.start("--poll.timeout=3s", "--probe.interval=0")
    node.fail(1, nvmlDeviceGetComputeMode="hang")
    becomes(exporter.verdicts, ["ready", "unavailable driver_hung"])
    if is_stuck:
        unkillable.hold(last_worker(node), node)
    assert node.command("pause").returncode == int(is_stuck)
    exporter.after_polls()
    assert exporter.verdict(1) == ("unavailable driver_hung" if is_stuck else "unknown")


@pytest.mark.slow
def test_a_probe_that_cannot_be_killed_is_named_and_no_other_joins_it_after_a_restart(node, unkillable):
    node.fail(0, cuCtxCreate="hang")
    exporter = node.start("--probe.timeout=5s")
    soon(lambda: node.journal("hang"))
    unkillable.hold(pid := node.journal("hang")[0]["pid"], node)
    for is_restarted in (False, True):
        if is_restarted:
            exporter.stop()
            exporter = node.start("--probe.timeout=5s")
            soon(lambda: exporter.value("gpu_probe_failures_total", gpu=0))  # noqa: B023
        becomes(exporter.verdicts, ["unavailable probe_failed", "ready"])
        found = exporter.condition("probe_failed")
        assert (f"pid {pid}" in found["message"], found["action"]) == (True, "reboot")
        assert found["steps"][-1]["command"] == "sudo reboot"
    assert len(node.journal("hang")) == 1
    assert node.command("pause", "--probes", "--gpus=0").returncode == 1
    node.repair(0)
    unkillable.release()
    becomes(exporter.verdicts, ["ready"] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["cuInit", "cuCtxCreate"])
def test_doctor_names_its_own_probe_that_cannot_be_killed(make_node, unkillable, call):
    node = make_node(1)
    node.fail(None, **{call: "hang"})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(node.command, "doctor", "--no-python", "--probe.timeout=5s")
        soon(lambda: node.journal("hang"))
        unkillable.hold(pid := node.journal("hang")[0]["pid"], node)
        report = " ".join(running.result().stdout.split())
    assert (f"(pid {pid}) is stuck" in report, "sudo reboot" in report, "not known" in report) == (True, True, False)


def test_only_our_own_dying_children_are_found(node, unkillable):
    exporter = node.start("--probe.interval=0")
    unkillable.hold(worker := last_worker(node), node)
    unkillable.hold(stranger := os.posix_spawnp("sleep", ["sleep", "600"], os.environ), node)
    os.kill(stranger, signal.SIGKILL)
    assert stuck_processes.find(node.procfs, 0) == []
    exporter.stop()
    becomes(lambda: [process.pid for process in stuck_processes.find(node.procfs, 0)], [worker])
    unkillable.release()
    becomes(lambda: stuck_processes.find(node.procfs, 0), [])


# In the exporter's image


@pytest.mark.slow
def test_the_daemon_comes_back_inside_a_container_that_a_stuck_worker_holds_up(node, unkillable):
    exporter = node.start("--probe.interval=0", env=IN_OUR_IMAGE)
    (daemon,) = children(exporter.process.pid)
    unkillable.hold(last_worker(node), node)
    os.kill(daemon, signal.SIGKILL)
    soon(lambda: exporter.log.read_text().count("listening") == 2)
    becomes(lambda: exporter.value("gpu_exporter_stuck_children"), 1)
    assert exporter.stop() == 0


@pytest.mark.parametrize(("victim", "how", "status"), [(0, signal.SIGKILL, 137), (None, signal.SIGTERM, 0)])
def test_the_container_ends_with_the_daemon_if_nothing_is_stuck(node, victim, how, status):
    exporter = node.start("--probe.interval=0", env=IN_OUR_IMAGE)
    os.kill(exporter.process.pid if victim is None else children(exporter.process.pid)[victim], how)
    becomes(exporter.process.poll, status)
    assert not node.driver_users()


def test_the_daemon_dies_with_its_supervisor(node):
    exporter = node.start("--probe.interval=0", env=IN_OUR_IMAGE)
    (daemon,) = children(exporter.process.pid)
    exporter.stop(signal.SIGKILL)
    becomes(lambda: alive(daemon), False)


@pytest.mark.slow
def test_a_daemon_whose_main_loop_has_stopped_is_killed(node):
    code = "import runpy, gpu_health.commands.supervisor as supervisor; supervisor.WATCHDOG = 8\n"
    code += "runpy.run_module('gpu_health.simulator', run_name='__main__')"
    node.program = [node.program[0], "-c", code, str(node.folder)]
    exporter = node.start("--probe.interval=0", env=IN_OUR_IMAGE)
    exporter.after_polls(60)  # these take longer than the watchdog allows, so a daemon that runs must feed it
    os.kill(children(exporter.process.pid)[0], signal.SIGSTOP)
    becomes(exporter.process.poll, 137)
    assert "main loop has stopped" in exporter.log.read_text()
