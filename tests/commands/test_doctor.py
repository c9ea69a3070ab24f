"""`doctor`, on each of the failures that it exists for, and on every form of CUDA_VISIBLE_DEVICES."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_health.doctor.environment import device_file_problems
from gpu_health.state import daemon_findings
from gpu_health.state.folder import StateFolder
from gpu_health.verdict import cuda_mask
from rig import JOB, soon

A, B, C = "GPU-aa11", "GPU-ab22", "MIG-cc33"


def doctor(node, *flags, mask=None, **variables):
    variables |= {} if mask is None else {"CUDA_VISIBLE_DEVICES": mask}
    if "PATH" not in variables and not any(flag.startswith("--python") for flag in flags):
        flags += ("--no-python",)  # whatever this machine's Python has
    done = node.command("doctor", "--format=json", *flags, env=variables)
    document = json.loads(done.stdout)
    document["reasons"] = {each["reason"] for holder in (document, *document["gpus"]) for each in holder["conditions"]}
    assert done.returncode == (0 if document["diagnosis"]["works"] else 1)
    return document | document["diagnosis"]


def python_with_torch(node, body):
    (node.folder / "torch.py").write_text(f"from types import SimpleNamespace as N\n{body}\n")
    script = node.folder / "python"
    script.write_text(f'#!/bin/sh\nPYTHONPATH={node.folder} exec {sys.executable} "$@"\n')
    script.chmod(0o755)
    return f"--python={script}"


@pytest.mark.slow
def test_exclusive_mode(node):
    node.set(0, mode="prohibited")  # not the user's
    node.set(1, mode="exclusive_process")
    mine = {"CUDA_VISIBLE_DEVICES": node.gpus[1]["uuid"]}
    done = node.command("doctor", "--no-python", env=mine)
    assert done.returncode == 0
    for words in ("A second process", "set_device", "pin_memory", "To send to your admin", "-c DEFAULT"):
        assert words in done.stdout
    assert {each["gpu"] for each in node.journal("context")} == {1}
    node.run(1, JOB, 900)
    done = node.command("doctor", "--no-python", env=mine)
    assert done.returncode == 1
    assert f"pid {JOB}" in done.stdout.splitlines()[-2] and done.stdout.splitlines()[-1].startswith("Next step:")


@pytest.mark.slow
@pytest.mark.parametrize("listed", [True, False])
def test_mig_with_no_instances(node, listed):
    node.set(0, mig=True, empty_mig_is_listed=listed)
    found = doctor(node, mask="0")
    assert not found["works"] and "MIG is on" in found["cause"] and "admin" in found["next_step"]


def test_hung_driver(node):
    node.fail(None, nvml="hang", cuda="hang")
    found = doctor(node, "--poll.timeout=1s", "--probe.timeout=1s")
    assert (found["works"], found["reasons"]) == (False, {"driver_hung"})


def test_context_that_fails_while_nvml_looks_fine(node):
    node.fail(1, cuCtxCreate=801)
    found = doctor(node)
    assert found["reasons"] == {"probe_failed"}
    assert "cuda:1" in found["cause"] and "CUDA_ERROR_NOT_SUPPORTED" in found["cause"]
    assert doctor(node, "--device=0")["works"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "reason"), [({"hidden_from_cuda": True}, "cuda_invisible"), ({"faults": {"nvml": 15}}, "gpu_lost")]
)
def test_own_gpu_that_cuda_or_nvml_cannot_name(node, setup, reason):
    node.set(1, **setup)
    first, second = (gpu["uuid"] for gpu in node.gpus)
    found = doctor(node, mask=f"{first},{second}")
    assert (found["works"], reason in found["reasons"], found["cause"][:5]) == (False, True, "GPU 1")
    assert doctor(node, mask=first)["works"]


@pytest.mark.slow
def test_masking_and_renumbering(make_node):
    node = make_node(8)
    node.set(5, speed_rank=-1)
    found = doctor(node, "--expect.gpus=16", mask="0,3")
    assert [(each["cuda"], each["gpu"]) for each in found["devices"]] == [(0, 5), (1, 2)]
    assert (found["works"], found["reasons"]) == (True, {"visible_devices_masks"})
    found = doctor(node, "--device=cuda:3", mask="3")
    assert not found["works"] and "invalid device ordinal" in found["cause"]


def torch_that_says(version, cuda, count, available=True):
    counting = f"is_available=lambda: {available}, device_count=lambda: {count}"
    return f"__version__ = {version!r}; version = N(cuda={cuda!r}); cuda = N({counting}); print('a banner')"


def test_the_active_pytorch_is_asked_with_the_jobs_own_path(node):
    (site := node.folder / "site").mkdir()
    (site / "torch.py").write_text(f"from types import SimpleNamespace as N\n{torch_that_says('1.13.0', '11.7', 0)}")
    found = doctor(node, mask=node.gpus[1]["uuid"], PATH=os.path.dirname(sys.executable), PYTHONPATH=str(site))
    assert (found["works"], found["reason"]) == (False, "torch_miscounts")


def test_a_pytorch_that_was_asked_for_must_work(node):
    found = doctor(node, python_with_torch(node, "raise ImportError('no libtorch')"), mask="0")
    assert (found["works"], "no libtorch" in found["cause"]) == (False, True)


@pytest.mark.slow
def test_what_the_daemon_knows_reaches_a_user_with_no_kernel_log(node):
    exporter = node.start("--probe.interval=0", "--poll.timeout=3s")
    node.log(node.xid_line(0, 94, "Contained: SM (0x1)"))
    soon(lambda: exporter.status()["recent_xids"])
    (log := node.folder / "job.log").write_text("CUDA error: unspecified launch failure", encoding="utf-16")
    found = doctor(node, f"--log={log}", f"--kmsg.path={node.folder}/absent", mask=node.gpus[0]["uuid"])
    assert "Xid 94" in found["cause"] and "not your program" in found["cause"] and len(found["recent_xids"]) == 1

    node.fail(None, nvml="hang", cuda="hang")
    soon(lambda: sum(bool(gpu.hang) for gpu in daemon_findings.read(StateFolder(node.state)).gpus) == 2)
    calls = len(node.journal("cuda_init") + node.journal("nvml_open"))
    found = doctor(node, "--poll.timeout=1h", "--probe.timeout=1h", mask="0")
    assert (found["works"], found["reason"]) == (False, "driver_hung")
    assert len(node.journal("cuda_init") + node.journal("nvml_open")) == calls


@pytest.mark.slow
def test_doctors_take_turns_on_an_exclusive_gpu(make_node):
    node = make_node(1)
    node.set(0, mode="exclusive_process")
    node.fail(0, cuCtxSynchronize=0.5)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: doctor(node)["proven"], range(3))) == [True] * 3


def test_pytorch_that_hangs(node):
    found = doctor(node, python_with_torch(node, "import time; time.sleep(600)"), "--probe.timeout=2s")
    assert "did not answer" in found["torch"]["problem"]


@pytest.mark.slow
def test_stub_library_and_stale_mps_pipe(node):
    node.fail(None, cuInit=34)
    found = doctor(node)
    assert not found["works"] and "stub" in found["cause"]
    (node.folder / "control").touch()
    node.fail(None, cuInit=None, mps=805)
    found = doctor(node, CUDA_MPS_PIPE_DIRECTORY=str(node.folder))
    assert f"{node.folder} (owned by uid" in found["cause"] and "stale" in found["cause"]
    assert "Without MPS, CUDA works" in found["cause"] and "mktemp" in found["next_step"]


@pytest.mark.slow
def test_mig_instance_and_a_neighbours_nearly_full_gpu(node):
    node.set(0, processes=[(JOB, 80_000, None)])
    node.set(1, mig=True, instances=2, processes=[(JOB, 10_200, 1)])
    assert f"not tried, since pid {JOB}" in doctor(node, mask="0")["cause"]
    found = doctor(node, mask="1")
    assert found["works"] and found["devices"][0]["uuid"].startswith("MIG-")
    assert [len(found["gpus"][0][key]) for key in ("mig_instances", "processes")] == [1, 0]
    assert [(each["gpu"], each["instance"]) for each in node.journal("context")] == [(1, 0)]


@pytest.mark.slow
@pytest.mark.parametrize(("mask", "works"), [("", False), ("0,0", False), ("0,7,1", True)])
def test_bad_mask(node, mask, works):
    found = doctor(node, mask=mask)
    assert found["works"] == works
    assert ("visible_devices_invalid" in found["reasons"], "no_visible_devices" in found["reasons"]) == (
        bool(mask),
        not works,
    )


@pytest.mark.parametrize(
    ("mask", "kept", "words"),
    [
        ("2,1", (2, 1), ""),
        ("0, 1,", (0, 1), ""),
        ("+1", (1,), ""),
        ("0,2,-1,1", (0, 2), "negative"),
        ("0,4", (0,), "out of range"),
        ("0,,1", (0,), "empty"),
        ("0,0", (), "second time"),
        ("0,-1,0", (0,), "negative"),
        ("NoDevFiles", (), "Slurm"),
        ("all", (), "NVIDIA_VISIBLE_DEVICES"),
        ("[0,1]", (), "brackets"),
        ('"0"', (), "quotes"),
        ("1gpu2", (1,), "as 1. Put commas"),
        ("0-3", (0,), "as 0. Put commas"),
        ("0;1", (0,), "as 0. Put commas"),
        ("GPU-ab,GPU-aa", (B, A), ""),
        ("GPU-a", (), "matches 2"),
        ("GPU-dead", (), "no device"),
        ("GPU-aa,GPU-aa1", (), "second time"),
        ("gpu-aa11", (), "capital letters"),
        (f"0,{A}", (0,), "mixed"),
        (f"{A},0", (A,), "mixed"),
        (C, (C,), ""),
    ],
)
def test_forms_of_the_mask(mask, kept, words):
    parsed = cuda_mask.parse(mask, 4, [A, B, C])
    said = " ".join([parsed.problem, *parsed.remarks]).strip()
    assert (parsed.kept, bool(said), words in said) == (kept, bool(words), True)


def test_missing_device_files(tmp_path):
    (tmp_path / "nvidiactl").touch()
    assert tuple(map(str, device_file_problems([3], tmp_path))) == (
        f"{tmp_path}/nvidia-uvm is missing",
        f"{tmp_path}/nvidia3 is missing",
    )


@pytest.mark.slow
def test_a_gpu_that_cuda_cannot_see_under_a_mask_of_numbers(make_node):
    node = make_node(3)
    node.set(2, hidden_from_cuda=True)
    whole = doctor(node, mask="0,1,2")
    assert (whole["works"], "cuda_invisible" in whole["reasons"]) == (False, True)
    assert "visible_devices_invalid" in doctor(node, mask="0,2")["reasons"]
    assert doctor(node, mask="0,1")["reasons"] == {"visible_devices_masks"}
