"""The kit's steps that use the machine's own PyTorch and compute-sanitizer. Stand-ins play both."""

import json
import sys

import pytest
from kit_runs import one_step, rehearse

from tools.realcard import sanitizer
from tools.realcard.session import Failed, Skipped

TORCH = """
import os, time, types
__version__, float16 = "2.11.0", "float16"
version = types.SimpleNamespace(cuda={cuda!r})
cuda = types.SimpleNamespace(device_count=lambda: {count}, is_available=lambda: True)

class Matrix:
    def __getitem__(self, place):
        return types.SimpleNamespace(item=lambda: time.sleep(0.01))

def randn(rows, columns, device, dtype):
    with open(os.path.dirname(__file__) + "/matrices", "a") as file:
        print(os.environ["CUDA_VISIBLE_DEVICES"], device, file=file)
    return Matrix()

def matmul(left, right, out):
    pass
"""
SANITIZER = """#!/bin/sh
while [ "$1" != --log-file ]; do shift; done
log=$2
shift 2
"$@" && printf '========= COMPUTE-SANITIZER\\n========= ERROR SUMMARY: 0 errors\\n' >"$log"
"""
PYTHON = f"--python={sys.executable}"
TORCH_STEPS = ("torch-doctor", "torch-power")


def with_torch(tmp_path, cuda="13.0", count=1):
    (tmp_path / "torch.py").write_text(TORCH.format(cuda=cuda, count=count))
    return {"PYTHONPATH": str(tmp_path)}


@pytest.mark.slow
def test_doctor_asks_pytorch_whose_product_is_the_yardstick_for_power(make_node, tmp_path):
    node, folder = make_node(1), tmp_path / "results"
    node.read(0, power_mw=350_000)
    steps, exit_status = rehearse(node, folder, "qualify", *TORCH_STEPS, flags=[PYTHON], env=with_torch(tmp_path))
    assert exit_status == 0
    masks = [run["environment"].get("CUDA_VISIBLE_DEVICES") for run in steps["torch-doctor"]["runs"].values()]
    assert masks == [None, node.gpus[0]["uuid"]]
    assert (steps["torch-power"]["watts"], steps["torch-power"]["qualify_share"]) == (350, 1)
    assert set((tmp_path / "matrices").read_text().splitlines()) == {f"{node.gpus[0]['uuid']} cuda"}


@pytest.mark.slow
def test_a_pytorch_that_counts_wrongly_fails_the_step(node, tmp_path):
    step = one_step(node, tmp_path, "torch-doctor", PYTHON, env=with_torch(tmp_path, count=0))
    assert step["outcome"] == "failed"
    assert [condition["reason"] for condition in step["runs"]["as it is"]["conditions"]] == ["torch_miscounts"]


@pytest.mark.slow
def test_a_pytorch_without_cuda_is_skipped(node, tmp_path):
    steps, _ = rehearse(node, tmp_path / "results", *TORCH_STEPS, flags=[PYTHON], env=with_torch(tmp_path, cuda=None))
    assert [(step["outcome"], "without CUDA" in step["reason"]) for step in steps.values()] == [("skipped", True)] * 2


def test_absent_tools_are_skipped_with_the_reason(node, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S -E "$@"\n')  # it has no packages
    python.chmod(0o755)
    steps, _ = rehearse(node, tmp_path / "results", *TORCH_STEPS, "sanitizer", flags=[f"--python={python}"])
    assert [step["outcome"] for step in steps.values()] == ["skipped"] * 3
    assert steps["torch-power"]["reason"].startswith(f"there is no PyTorch in {python}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fault", "tools", "reason"),
    [
        ("sanitizer", {}, ["memcheck", "initcheck"], ""),
        ("sanitizer", {"stuck_bit": (20_000, 3, 1)}, ["memcheck"], "a pass found wrong data"),
        ("races", {}, ["synccheck", "racecheck"], ""),
        ("races", {"stuck_shared_bit": (1, 9, 3, 1)}, ["synccheck"], "a pass found wrong data"),
    ],
)
def test_the_passes_run_under_the_sanitizer(make_node, tmp_path, name, fault, tools, reason):
    node, program = make_node(1), tmp_path / "compute-sanitizer"
    node.set(0, **fault)
    program.write_text(SANITIZER)
    program.chmod(0o755)
    step = one_step(node, tmp_path, name, f"--sanitizer={program}")
    assert (step["outcome"], step["reason"]) == ("failed" if reason else "passed", reason)
    assert len(node.journal("context")) == len(tools)
    assert all("0 errors" in step[tool] for tool in tools)


def answers(count):
    return "\n".join([json.dumps({"kind": "answered", "answer": {}})] * count)


@pytest.mark.parametrize(
    ("log", "output", "outcome", "words"),
    [
        ("Invalid __global__ write of size 8\nERROR SUMMARY: 1 error", answers(2), Failed, "Invalid __global__ write"),
        ("Error: Device not supported. Please refer\nERROR SUMMARY: 2 errors", answers(5), Skipped, "support"),
        ("Error: Target application terminated before first instrumented API call", "", Skipped, "could not start"),
        ("ERROR SUMMARY: 0 errors", "", Skipped, "could not start"),
        ("ERROR SUMMARY: 0 errors", answers(3), Failed, "answered 2 of 4"),
        ("RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)", answers(5), Failed, "counts 2"),
        ("", answers(5), Failed, "no summary"),
    ],
)
def test_the_sanitizer_passes_only_what_it_has_checked(log, output, outcome, words):
    with pytest.raises(outcome, match=words):
        sanitizer.judge(f"========= COMPUTE-SANITIZER\n========= {log}", output, exit_status=0)
