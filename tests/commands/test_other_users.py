"""What a user's suspended, slow or paused command does to the Prolog's probe, to `pause` and to the daemon's proof."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_health.children.channel import PROBE_NAME
from gpu_health.common import locks
from gpu_health.sources import driver_holders
from gpu_health.state import pauses
from gpu_health.state.folder import StateFolder
from processes import alive, children, family
from rig import JOB, becomes, environment, soon

pytestmark = pytest.mark.slow

DOCTOR = ("doctor", "--no-python")
CHECK = ("check", "--probe.interval=5m")


@contextlib.contextmanager
def started(node, name, *arguments, env=None):
    """A command in a process group of its own, as a shell starts it. Linux discards Ctrl-Z for an orphaned group."""
    command = [*node.program, name, *node.paths(), "--format=json", *arguments]
    with subprocess.Popen(command, env=environment(env), stdout=subprocess.PIPE, preexec_fn=os.setpgrp) as process:
        try:
            yield process
        finally:
            for pid in family(process.pid) if process.poll() is None else ():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def with_a_context(node, *command):
    """A command whose probe of GPU 0 has a context, and hangs in it."""
    node.fail(0, cuLaunchKernel="hang")
    with started(node, *command) as process:
        soon(lambda: node.journal("hang"))
        yield process


def suspend(pid, how=signal.SIGSTOP):
    os.kill(pid, how)
    soon(lambda: "State:\tT" in Path(f"/proc/{pid}/status").read_text())


def answer(process):
    document = json.loads(process.communicate(timeout=60)[0] or "null")
    return process.returncode, document


@pytest.mark.parametrize("how", [signal.SIGTSTP, signal.SIGSTOP])
@pytest.mark.parametrize("command", [DOCTOR, CHECK, ("probe",)])
def test_a_suspended_command_holds_nothing_and_carries_on(node, command, how):
    node.state.mkdir()
    node.set(0, mode="exclusive_process")
    with with_a_context(node, *command, "--probe.exclusive") as process:
        suspend(process.pid, how)
        becomes(node.driver_users, set())
        assert StateFolder(node.state).is_announced("driver") == (how == signal.SIGSTOP)
        node.repair(0)
        process.send_signal(signal.SIGCONT)
        status, document = answer(process)
    assert (status, [gpu["state"] for gpu in document["gpus"]]) == (0, ["ready"] * 2)


def test_a_claim_does_not_outlast_a_suspension(node):
    with with_a_context(node, "probe", "--reserved") as process:
        suspend(process.pid, signal.SIGTSTP)
        node.repair(0)
        contexts = node.journal("context")
        process.send_signal(signal.SIGCONT)
        assert (answer(process), node.journal("context")) == ((3, None), contexts)


@pytest.mark.parametrize("command", [DOCTOR, CHECK, ("qualify", "--for=1h")])
def test_a_stopped_command_stops_neither_the_prologs_probe_nor_a_pause(node, command):
    node.set(0, mode="exclusive_process")
    node.start("--probe.interval=0")
    with with_a_context(node, *command, "--probe.exclusive") as process:
        suspend(process.pid)
        soon(lambda: not any(map(alive, children(process.pid))))
        node.fail(0, cuLaunchKernel=None)
        assert node.command("probe", "--reserved", "--gpus=0").returncode == 0
        assert node.command("pause", "--", "true").returncode == 0
        process.send_signal(signal.SIGCONT)
        status, document = answer(process)
    assert status == (3 if command[0] == "qualify" else 0), document


@pytest.mark.parametrize("claim", ["--reserved", "--before-job"])
def test_locks_alone_stop_neither_the_prologs_probe_nor_a_pause(node, claim):
    node.start("--probe.interval=0")
    folder = StateFolder(node.state)
    with contextlib.ExitStack() as held, folder.announce("driver"), folder.announce("context"):
        assert locks.try_device_lock(held, "gpu-health", node.state, node.gpus[0]["uuid"])
        assert node.command("probe", claim, "--gpus=0", "--timeout=10s").returncode == 0
        assert node.command("pause", "--probes", "--", "true").returncode == 0
        assert node.command("pause", "--", "true").returncode == 0


def test_a_probe_that_was_suspended_too_is_shown_and_named_and_probed_beside(node):
    exporter = node.start("--probe.interval=0")
    with with_a_context(node, *DOCTOR, "--device=0") as doctor:
        probe = node.journal("hang")[0]["pid"]
        for pid in (probe, doctor.pid):
            suspend(pid)
        node.fail(0, cuLaunchKernel=None)
        becomes(lambda: [each["pid"] for each in exporter.status()["gpus"][0]["processes"]], [probe])
        exporter.after_polls()
        assert exporter.status()["gpus"][0]["proof"] is None
        assert node.command("probe", "--reserved", "--gpus=0").returncode == 0
        done = node.command("pause", "--", "echo", "reset")
    assert (done.returncode, done.stdout) == (1, "")
    assert f"pid {probe} ({PROBE_NAME}, suspended, user " in done.stderr
    assert f"`doctor` with pid {doctor.pid}" in done.stderr


def test_the_prologs_probe_waits_for_a_users_probe_to_leave_an_exclusive_gpu(node):
    node.set(0, mode="exclusive_process")
    node.start("--probe.interval=0")
    with with_a_context(node, *DOCTOR, "--device=0"):
        starts = len(node.journal("cuda_init"))
        with started(node, "probe", "--reserved", "--gpus=0") as probe:
            soon(lambda: len(node.journal("cuda_init")) > starts)
            node.exporters[0].after_polls(8)
            node.fail(0, cuLaunchKernel=None)
            assert answer(probe)[0] == 0


@pytest.mark.parametrize(("mib", "status"), [(420, 0), (4000, 3)])
def test_a_name_like_our_probes_is_no_proof_and_hides_nothing(node, mib, status):
    exporter = node.start("--probe.interval=0")
    node.process(JOB, PROBE_NAME, uid=1234)
    node.run(0, JOB, mib)
    becomes(lambda: exporter.value("gpu_processes", gpu=0), 1)
    exporter.after_polls()
    assert exporter.status()["gpus"][0]["proof"] is None
    assert node.command("probe", "--gpus=0").returncode == 3
    assert node.command("probe", "--reserved", "--gpus=0").returncode == status


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process of another user")
@pytest.mark.parametrize(("library", "is_found"), [("libother.so", False), ("libcuda.so.1", True)])
def test_another_users_process_holds_the_driver_only_if_it_has_loaded_it(tmp_path, library, is_found):
    (tmp_path / library).write_bytes(b"x")
    code = (
        f"import mmap, os; file = open({library!r}); kept = mmap.mmap(file.fileno(), 1, prot=mmap.PROT_READ); "
        f"print({PROBE_NAME!r}, end='', file=open('/proc/self/comm', 'w'), flush=True); "
        "os.setuid(65534); print(flush=True); os.read(0, 1)"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        found = driver_holders.find([PROBE_NAME], lambda pid: pid == os.getpid(), 0)
    assert [(each.pid, each.uid) for each in found if each.is_certain] == ([(process.pid, 65534)] if is_found else [])


def test_doctor_leaves_the_driver_alone_during_a_pause(node, tmp_path):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\ntouch {tmp_path}/asked\n")
    python.chmod(0o755)
    pauses.add(StateFolder(node.state), False, 600, False)
    done = node.command("doctor", f"--python={python}", "--error=CUDA out of memory")
    assert (done.returncode, node.journal("nvml_open"), node.journal("cuda_init")) == (3, [], [])
    assert not (tmp_path / "asked").exists()
    for words in ("can't tell", "is paused", "Run doctor again when the pause has ended", "resume", "out of memory"):
        assert words in " ".join(done.stdout.split())


def test_a_pause_that_begins_stops_a_running_doctor(node):
    node.state.mkdir()
    with with_a_context(node, *DOCTOR) as doctor:
        assert (node.command("pause").returncode, node.driver_users()) == (0, set())
        status, document = answer(doctor)
    assert (status, document["diagnosis"]["reason"], document["diagnosis"]["proven"]) == (3, "paused", False)


@pytest.mark.parametrize("event", ["pause", "SIGSTOP", "SIGTSTP"])
def test_pytorch_is_ended_by_a_pause_or_a_suspension(node, tmp_path, event):
    node.state.mkdir()
    (tmp_path / "torch.py").write_text(
        f"import os, time\nos.mkdir(f'{tmp_path}/torch-{{os.getpid()}}')\ntime.sleep(600)"
    )
    flags = f"--python={sys.executable}", "--probe.timeout=10m"
    with started(node, "doctor", *flags, env={"PYTHONPATH": str(tmp_path)}) as doctor:
        soon(lambda: list(tmp_path.glob("torch-*")))
        pid = int(next(tmp_path.glob("torch-*")).name.removeprefix("torch-"))
        if event == "pause":
            assert (node.command("pause").returncode, alive(pid)) == (0, False)
        else:
            suspend(doctor.pid, signal.Signals[event])
            becomes(lambda: alive(pid), False)


def test_doctor_answers_while_only_the_probes_are_paused(node):
    pauses.add(StateFolder(node.state), True, 600, False, [node.gpus[0]["uuid"]])
    pauses.add(StateFolder(node.state), True, 600, False)
    done = node.command(*DOCTOR, "--format=json")
    assert (done.returncode, json.loads(done.stdout)["diagnosis"]["proven"]) == (0, True)
