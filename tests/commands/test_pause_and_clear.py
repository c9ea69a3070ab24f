"""`pause`, `resume` and `clear`."""

import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from gpu_health import cli
from rig import becomes, environment, run, soon


@pytest.mark.slow
def test_pause_lets_go_and_resume_finds_the_gpus_afresh(node):
    node.fail(0, cuLaunchKernel="hang")
    exporter = node.start()
    soon(lambda: node.journal("hang"))
    assert node.command("pause").returncode == 0
    assert node.driver_users() == set()
    assert (exporter.node_reasons(), exporter.verdicts()) == ({"paused"}, ["unknown"] * 2)
    assert (exporter.get("/-/ready").status, exporter.value("gpu_memory_total_bytes")) == (200, None)
    node.repair(0)
    node.set(1, mig=True, instances=2)
    assert node.command("resume").returncode == 0
    becomes(lambda: (exporter.verdicts(), exporter.value("gpu_probe_success")), (["ready"] * 2, 3))
    assert exporter.value("gpu_probe_failures_total") == 0


@pytest.mark.slow
def test_pause_around_a_command(node):
    exporter = node.start()
    assert node.command("pause", "--", "sh", "-c", "echo $0; exit 7", "check").stdout == "check\n"
    assert node.command("pause", "--", "sh", "-c", "exit 7").returncode == 7
    assert node.command("pause", "--", "sh", "-c", "kill -9 $$").returncode == 137
    assert node.command("pause", "--", "no-such-program").returncode == 127
    becomes(exporter.verdicts, ["ready"] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_pause_ends_when_its_process_is_killed(node, how):
    exporter = node.start()
    command = [*node.program, "pause", *node.paths(), "--", "sh", "-c", "echo begun; exec cat"]
    with subprocess.Popen(command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as pause:
        assert pause.stdout.readline() == b"begun\n"
        assert node.driver_users() == set()
        pause.send_signal(how)
        becomes(exporter.verdicts, ["ready"] * 2)


@pytest.mark.slow
def test_pauses_overlap_expire_and_outlast_a_restart(node):
    assert node.command("pause", "--for=1h").returncode == 0  # before any daemon runs
    exporter = node.start()
    assert node.command("pause", "--", "true").returncode == 0
    assert (exporter.node_reasons(), node.journal("nvml_open")) == ({"paused"}, [])
    node.command("resume")
    node.command("pause", "--for=1s")
    becomes(exporter.verdicts, ["ready"] * 2)
    assert not list(node.state.glob("pause-*"))


@pytest.mark.slow
def test_pause_of_only_the_probes(node):
    exporter = node.start()
    assert node.command("pause", "--probes").returncode == 0
    started = node.journal("cuda_init")
    node.set(1, mode="prohibited")
    becomes(exporter.verdicts, ["ready", "unavailable compute_prohibited"])
    soon(lambda: exporter.value("gpu_probe_skipped_total", gpu=0, reason="paused") >= 2)
    assert node.journal("cuda_init") == started
    node.command("resume")
    soon(lambda: node.journal("cuda_init") != started)


@pytest.mark.slow
def test_clear_forgets_faults_for_good_and_keeps_counts(node):
    node.log(node.xid_line(0, 95), node.xid_line(1, 95), "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 24007, Fatal, x")
    exporter = node.start()
    done = node.command("clear", "--gpus=1,9")
    assert (done.returncode, done.stderr.count("\n"), "'9'" in done.stderr) == (1, 1, True)
    assert node.command("clear", "--gpus=1").returncode == 0
    exporter.stop(signal.SIGKILL)
    assert node.command("clear").returncode == 1
    exporter = node.start()
    assert exporter.verdicts() == ["unavailable xid_fault", "degraded"]
    assert node.command("clear").returncode == 0
    assert (exporter.verdicts(), exporter.value("gpu_xid_errors_total")) == (["ready"] * 2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("daemon", [True, False])
def test_only_clear_recurring_starts_the_fault_count_again(node, daemon):
    exporter = node.start("--probe.interval=0")
    for count in (1, 2, 3):
        node.log(node.xid_line(0, 95), node.xid_line(1, 95))
        soon(lambda: all("xid_fault" in verdict for verdict in exporter.verdicts()))
        done = node.command("clear", *["--gpus=0,1"] * (count == 2))
        assert (done.returncode, "fault_recurring still stands" in done.stdout) == (0, count == 3)
    assert exporter.verdicts() == ["degraded fault_recurring"] * 2
    assert "clear --recurring" in exporter.condition("fault_recurring")["fix"]
    if not daemon:
        exporter.stop()
        assert node.command("clear").returncode == 1
    done = node.command("clear", "--recurring", "--gpus=1")
    assert (done.returncode, "still stands" in done.stdout) == (0, False)
    if daemon:
        exporter.stop(signal.SIGKILL)
    node.reboot()
    assert node.start("--probe.interval=0").verdicts() == ["degraded fault_recurring", "ready"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["pause", "resume", "clear"])
def test_without_permission(node, capsys, command):
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        Path(folder).chmod(0o755)
        exporter = node.start(f"--state.dir={folder}")
        flag = f"--state.dir={folder}"
        assert cli.main(["pause", "--probes", flag]) == 0  # also loads the code, which another user may not read
        cli.main(["clear", flag])
        __import__("gpu_health.commands.resume")
        capsys.readouterr()
        root = os.geteuid() == 0
        for path in () if root else (Path(folder, "control.sock"), Path(folder)):
            path.chmod(0o555)
        try:
            os.seteuid(65534 if root else os.geteuid())
            status = cli.main([command, flag])
        finally:
            os.seteuid(os.getuid())
            Path(folder).chmod(0o755)
            exporter.stop()  # or it would take the folder back while that is removed
    said = capsys.readouterr().err
    assert (status, said.count("\n"), "Permission denied" in said) == (1, 1, True)


@pytest.mark.parametrize("command", ["pause", "resume", "clear"])
def test_a_command_meant_for_the_demo_leaves_the_real_state_folder_alone(tmp_path, command):
    done = run(command, "--demo", env={"STATE_DIRECTORY": str(tmp_path)})
    assert (done.returncode, "--state.dir" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])
