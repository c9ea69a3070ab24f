"""`doctor`'s test tensor, with a stand-in for PyTorch that notes each device on which it is used."""

import asyncio
import contextlib
import json
import sys

import pytest

from gpu_health.doctor import pytorch, pytorch_rules
from rig import JOB

STAND_IN = """
import os, types, warnings
__version__, version = "2.9.0", types.SimpleNamespace(cuda="12.8")
capabilities = [(8, 0), (8, 0), (9, 0)]
cuda = types.SimpleNamespace(
    is_available=lambda: True, device_count=lambda: len(capabilities), get_arch_list=lambda: ["sm_80", "sm_90"],
    get_device_capability=lambda number: capabilities[number])
class Tensor:
    def __add__(self, other): return self
    def item(self): return 2.0
def ones(size, device):
    with open(os.path.join(os.path.dirname(__file__), "used"), "a") as file:
        print(device, file=file)
    return Tensor()
"""


def install(folder, body=""):
    (folder / "torch.py").write_text(f"{STAND_IN}\n{body}\n")
    (folder / "used").write_text("")
    return {"PYTHONPATH": str(folder)}


def ask(folder, body):
    def permission(_):
        return contextlib.nullcontext([0, 2])

    return asyncio.run(pytorch.ask(sys.executable, True, install(folder, body), 60, permission))


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((8, 6), "sm_80", True),
        ((8, 0), "sm_86 sm_90", False),
        ((9, 0), "sm_80 sm_86", False),
        ((12, 0), "sm_80 compute_80", True),
        ((7, 0), "sm_75 compute_75", False),
        ((9, 0), "sm_90a", True),
        ((10, 3), "sm_100a compute_90a", False),
        ((10, 3), "sm_100f", True),
        ((12, 0), "compute_100f", False),
        ((9, 0), "", None),
        ((9, 0), "gfx90a", None),
    ],
)
def test_which_builds_have_code_for_a_gpu(capability, architectures, expected):
    assert pytorch_rules.has_code_for(capability, architectures.split()) is expected


@pytest.mark.parametrize(
    ("body", "results"),
    [
        ("", ["works", "works"]),
        ("del ones", ["not_tried", "not_tried"]),
        ("def ones(*_, **__): raise RuntimeError('no')", ["failed"]),
        ("def ones(*_, **__): os._exit(3)", ["failed"]),
        ("def ones(*_, **__): os.kill(os.getpid(), 9)", ["not_tried"]),
        ("cuda.is_available = lambda: False", []),
    ],
)
def test_what_a_tensor_can_do(tmp_path, body, results):
    assert [tried.result for tried in ask(tmp_path, body).tensors] == results


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("cuda.is_available = lambda: warnings.warn('Error 804 (Triggered internally at a.cpp)')", "Error 804"),
        ("def init(): raise RuntimeError('Error 804')\ncuda.init, cuda.is_available = init, bool", "Error 804"),
    ],
)
def test_pytorchs_own_error_is_kept(tmp_path, body, expected):
    assert ask(tmp_path, body).start_error.endswith(expected)


def doctor(node, body="", *flags):
    (site := node.folder / "site").mkdir(exist_ok=True)
    variables = install(site, body) | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    done = node.command("doctor", "--format=json", f"--python={sys.executable}", *flags, env=variables)
    return done.returncode, json.loads(done.stdout), (site / "used").read_text().split()


@pytest.mark.slow
def test_one_idle_device_of_each_capability_gets_a_tensor(make_node):
    node = make_node(3)
    node.set(0, processes=[(JOB, 900, None)])
    status, _, used = doctor(node)
    assert (status, used) == (0, ["cuda:1", "cuda:2"])
    assert doctor(node, "", "--device=2")[2] == ["cuda:2"]


@pytest.mark.slow
def test_no_tensor_goes_where_doctors_own_kernel_did_not_work(make_node):
    node = make_node(3)
    node.set(0, processes=[(JOB, 80_000, None)])
    node.set(1, mode="exclusive_process", processes=[(JOB + 1, 900, None)])
    node.fail(2, cuCtxCreate=801)
    assert doctor(node)[2] == []


def test_a_tensor_that_fails_is_a_failure(make_node):
    body = "capabilities = [(7, 0)]\ndef ones(*_, **__): raise RuntimeError('no kernel image is available')"
    status, document, _ = doctor(make_node(1), body)
    assert (status, document["diagnosis"]["reason"]) == (1, "torch_without_cuda")
    assert "compute capability is 7.0" in document["diagnosis"]["cause"]
