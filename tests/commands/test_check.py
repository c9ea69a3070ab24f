"""`check`, by itself and through a daemon."""

import json
import os
import pty
import socket
import subprocess

import pytest

from rig import JOB, becomes, environment, run, soon


@pytest.mark.parametrize(
    ("setup", "flags", "status", "first_line"),
    [
        ({}, [], 0, "ok: 2 ready"),
        ({"mig": True}, [], 1, "GPU 1: mig_no_instances"),
        ({"faults": {"cuCtxCreate": 46}}, [], 1, "GPU 1: probe_failed"),
        ({"mig_pending": True}, [], 0, "ok: 1 degraded, 1 ready"),
        ({"mig_pending": True}, ["--fail-on=busy,degraded"], 1, "GPU 1: mig_change_pending"),
        ({"faults": {"nvml": 999}}, [], 3, "can't tell: GPU 1: query_failed"),
        ({"faults": {"cuCtxCreate": "hang"}}, ["--timeout=3s"], 3, "can't tell"),
    ],
)
def test_own_look(node, setup, flags, status, first_line):
    node.set(1, **setup)
    done = node.command("check", *flags)
    assert done.returncode == status
    assert done.stdout.startswith(first_line)
    assert "\033" not in done.stdout
    assert not node.state.exists()
    becomes(node.driver_users, set())


def test_at_the_timeout_a_call_past_poll_timeout_is_a_hang(node):
    node.fail(None, nvml="hang")
    done = node.command("check", "--timeout=10s", "--poll.timeout=3s", "--format=json")  # start-up alone gets 12 s
    assert (done.returncode, json.loads(done.stdout)["summary"]) == (1, "driver_hung")


def test_narrowing_probes_only_those_gpus(node):
    node.log(node.xid_line(1, 95))
    assert node.command("check", "--gpus=0", "--expect.gpus=3").returncode == 0
    assert {each["gpu"] for each in node.journal("context")} == {0}


@pytest.mark.slow
def test_narrowing_to_a_gpu_that_never_gave_its_name_or_past_one_that_hangs(node):
    node.fail(1, nvml=15)
    assert node.command("check", f"--gpus={node.gpus[1]['uuid']}").stdout.startswith("GPU 1: gpu_lost")
    node.fail(1, nvml="hang")
    assert node.command("check", "--gpus=0", "--timeout=1h", "--poll.timeout=1h").returncode == 0


@pytest.mark.slow
def test_through_a_daemon(node):
    node.set(1, mode="exclusive_process", processes=[(JOB, 900, None)])
    exporter = node.start()
    gpu = node.gpus[1]
    names = {
        "1": 1,
        gpu["uuid"][:12]: 1,
        "0000" + gpu["address"].upper(): 1,
        "/dev/nvidia0": 1,
        "/dev/nvidia1": 0,
        "7": 3,
    }
    for name, status in names.items():
        assert run("check", "--url", exporter.url, "--fail-on=exclusive_held", f"--gpus={name}").returncode == status
    exporter.stop()
    done = run("check", f"--url={exporter.url}/metrics")
    assert (done.returncode, len(done.stderr.splitlines())) == (3, 1)


def test_asking_a_daemon_loads_nothing_heavy(node):
    done = run("check", f"--url={node.start().url}", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0
    assert "argparse" in done.stderr and "pynvml" not in done.stderr and "asyncio" not in done.stderr


def test_server_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        done = run("check", f"--url=127.0.0.1:{silent.getsockname()[1]}", "--timeout=1s")
    assert (done.returncode, "in time" in done.stderr) == (3, True)


@pytest.mark.slow
def test_it_heeds_the_daemons_faults_and_pauses(node):
    exporter = node.start()
    node.xid_event(1, 95)  # the kernel log doesn't have it
    becomes(lambda: exporter.verdict(1), "unavailable xid_fault")
    exporter.stop()
    assert node.command("check").stdout.startswith("GPU 1: xid_fault")
    node.command("pause")
    opened = node.journal("nvml_open")
    assert node.command("check", "--gpus=0").stdout.startswith("can't tell: paused")
    assert node.journal("nvml_open") == opened


@pytest.mark.parametrize(
    "flag", ["--gpus=", "--gpus=first", "--fail-on=sad", "--timeout=0", "--url=ftp://x", "--url=http://[x"]
)
def test_bad_flag(flag):
    done = run("check", flag)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert flag.partition("=")[0] in done.stderr


def test_colour_on_a_terminal_and_no_escape_from_a_name(node):
    node.process(JOB, "\033]0;pwned\a")
    node.run(0, JOB, 900)
    reader, terminal = pty.openpty()
    command = [*node.program, "check", *node.paths()]
    subprocess.run(command, stdout=terminal, env=environment({"TERM": "xterm", "NO_COLOR": ""}), check=True)
    os.close(terminal)
    with open(reader, "rb", buffering=0) as screen:
        shown = screen.read(65536)
    assert b"\033[32mready" in shown and b"pwned" in shown and b"\033]" not in shown


@pytest.mark.slow
def test_it_counts_the_daemons_failed_probes_where_it_may_not_try_its_own(make_node):
    node = make_node(1)
    node.fail(0, cuCtxCreate=801)
    exporter = node.start()
    becomes(exporter.verdicts, ["unavailable probe_failed"])
    node.run(0, JOB, 900)
    becomes(lambda: exporter.value("gpu_processes"), 1)
    done = node.command("check")
    assert (done.returncode, done.stdout.splitlines()[0]) == (1, "GPU 0: probe_failed")
    exporter.stop()
    assert [node.command("check", *flags).returncode for flags in ([], ["--fault.hold=0s"])] == [1, 0]


@pytest.mark.slow
def test_its_probe_is_no_job_to_the_daemon(make_node):
    node = make_node(1)
    exporter = node.start("--probe.interval=0")
    node.fail(0, cuLaunchKernel="hang")
    with subprocess.Popen([*node.program, "check", "--probe.interval=1h", *node.paths()], env=environment()) as check:
        soon(lambda: node.journal("hang"))
        soon(lambda: exporter.value("gpu_memory_used_bytes"))
        processes = exporter.value("gpu_processes")
        node.repair(0)
    assert (processes, check.returncode) == (0, 0)


def test_a_gpu_that_is_asked_about_alone_is_still_held_against_its_neighbours(node):
    node.read(0, pcie_width=4)
    node.fail(1, nvmlDeviceGetUtilizationRates=0.1)
    assert node.command("check", "--gpus=0", "--fail-on=degraded", "--probe.interval=0").returncode == 1


@pytest.mark.parametrize("flag", ["--gpus", "--timeout", "--url"])
def test_two_dashes_are_no_value(flag):
    done = run("check", "--demo", f"{flag}=--")
    assert (done.returncode, flag in done.stderr) == (2, True)
