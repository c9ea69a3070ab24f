"""The unit is read by systemd's own tools. It is never started: that would take a booted systemd."""

import shlex
import subprocess

import pytest
from deploying import EXPORTER, NAME, attempt, run

from programs import ROOT, need

UNIT = ROOT / "systemd" / f"{NAME}.service"


def values(key):
    return [line.split("=", 1)[1] for line in UNIT.read_text().splitlines() if line.startswith(f"{key}=")]


def system_calls(name):
    if not name.startswith("@"):
        return {name}
    lines = run(need("systemd-analyze"), "syscall-filter", name).splitlines()[1:]
    members = [line.strip() for line in lines if line.strip() and "#" not in line]
    return set().union(*map(system_calls, members))


def test_systemd_has_no_complaint(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace(f"ExecStart={NAME}", f"ExecStart={EXPORTER}"))
    helpers = sorted(UNIT.parent.glob(f"{NAME}-devices.*"))
    assert len(helpers) == 2
    result = attempt(need("systemd-analyze"), "verify", "--recursive-errors=no", unit, *helpers)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_exposure_is_at_most_3():
    run(need("systemd-analyze"), "security", "--offline=true", "--threshold=30", UNIT)


@pytest.mark.parametrize(
    "setting",
    [
        "DeviceAllow",
        "LimitAS",
        "MemoryDenyWriteExecute",
        "PrivateDevices",
        "PrivateUsers",
        "ProcSubset",
        "ProtectClock",
        "ProtectKernelLogs",
        "ProtectProc",
    ],
)
def test_hardening_that_breaks_the_gpu_is_off_and_explained(setting):
    assert not values(setting)
    assert f"#   {setting} " in UNIT.read_text()


def test_the_filter_allows_what_cuda_calls():
    (group,) = values("SystemCallFilter")
    assert system_calls(group) >= {"ioctl", "memfd_create", "mbind", "get_mempolicy", "sched_setaffinity"}


def test_it_names_its_runtime_folder_for_systemd_239():
    assert f"RUNTIME_DIRECTORY=/run/{values('RuntimeDirectory')[0]}" in values("Environment")


def test_the_exporter_accepts_the_command_line():
    (command,) = values("ExecStart")
    _, *flags = shlex.split(command.replace(f"/etc/{NAME}", shlex.quote(str(ROOT / "examples"))))
    run(EXPORTER, *flags, "--config.check")


@pytest.mark.parametrize(
    ("present", "called"),
    [
        ([], ["nvidia-smi -L", "nvidia-modprobe -u -c 0"]),
        (["nvidia0"], ["nvidia-modprobe -u -c 0"]),
        (["nvidia0", "nvidia-uvm"], []),
    ],
)
def test_the_driver_is_touched_before_start_only_for_missing_device_files(tmp_path, present, called):
    for name in present:
        (tmp_path / name).touch()
    for name in ("nvidia-smi", "nvidia-modprobe"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    commands = [line.lstrip("-+").replace("/dev/", "./") for line in values("ExecStartPre")]
    path = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    output = "".join(run(*shlex.split(each), cwd=tmp_path, env=path, stdin=subprocess.DEVNULL) for each in commands)
    assert output.splitlines() == called
