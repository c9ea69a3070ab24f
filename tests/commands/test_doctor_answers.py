"""`doctor`'s last words for each set of findings, with no process and no clock."""

import asyncio
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from gpu_health.doctor import daemon_knowledge, environment, job_log, pytorch
from gpu_health.doctor.conclusion import conclude
from gpu_health.doctor.diagnosis import diagnose
from gpu_health.doctor.known_errors import KNOWN_ERRORS
from gpu_health.doctor.observations import Environment, Limit, Scheduler, TensorTry, Torch, VisibleDevice
from gpu_health.model.facts import (
    MIB,
    Driver,
    Facts,
    Gpu,
    Identity,
    KernelRecord,
    Machine,
    Memory,
    Owner,
    PciDevice,
    Poll,
    ProbeFailure,
    Process,
    Trouble,
    Usage,
    XidHit,
)
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Step, as_one_line, condition
from gpu_health.model.xids import XIDS
from gpu_health.sources.pci import Bus
from gpu_health.state.daemon_findings import Findings, GpuFindings

NOW, UNIX = 10_000.0, 1.8e9
IDS = [Identity(f"0000:1{index}:00.0", index, f"GPU-a{index}", "H100", minor=index) for index in range(2)]
IDLE = Usage("default", Memory(80_000 * MIB, 0, 80_000 * MIB, 0), (), 0)
EXCLUSIVE = replace(IDLE, mode="exclusive_process")
MPS_SERVER = replace(EXCLUSIVE, processes=(Process(42, MIB, mps_server=True),))
SLURM, LOGIN = Scheduler("Slurm"), Scheduler(launch_command="srun --gpus=1 --pty bash")
NO_DRIVER = Driver(Trouble("error", "nvmlInit", 12))
HANG = Trouble("hung", "nvmlDeviceGetPowerUsage", since=NOW - 60)
BUSY = "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"
ILLEGAL = "CUDA error: an illegal memory access was encountered"
ECC, OOM = "CUDA error: uncorrectable ECC error encountered", "CUDA out of memory"
ON_LOGIN_NODE = {"gpus": 0, "driver": NO_DRIVER, "bus": Bus({}), "scheduler": LOGIN}
A100S = {"capabilities": ((8, 0), (8, 0))}


def tensor(result, error=""):
    return {"tensors": (TensorTry(0, result, error),)}


def fails(code, phase="init"):
    return ProbeFailure(phase, "CUDA_ERROR_X", code, "cuCall")


def xid(number, age=20, job=""):
    return XidHit(number, XIDS[number].severity, UNIX - age, Owner(job))


def torch(version="2.5.0", cuda="12.4", count=2, available=True, **rest):
    return Torch(version, cuda, count, available, **{"requested": False} | rest)


def answer(
    gpus=2, shown=None, mask=None, usage=IDLE, telemetry=None, xids=(), device=None, driver=None, machine=None,
    known=None, error=None, notes=(), job=None, **seen,
):  # fmt: skip
    """`shown` has the GPUs that CUDA lists, `device` the fields of each, and `xids` are GPU 0's."""
    poll = Poll(NOW, usage, telemetry=telemetry or {})
    facts = Facts(
        tuple(Gpu(identity, poll, xid_hits=tuple(xids) * (identity is IDS[0])) for identity in IDS[:gpus]),
        driver or Driver(count=gpus, version="580.65.06", cuda_version="13.0", opened_at=NOW),
        notes=tuple(notes),
        machine=machine or Machine(),
    )
    shown = shown if shown is not None else () if "failure" in seen else range(gpus)
    fields = {"tried": True} | (device or {})
    devices = tuple(VisibleDevice(n, IDS[index].uuid, IDS[index], **fields) for n, index in enumerate(shown))
    variables = {"CUDA_VISIBLE_DEVICES": mask, "SLURM_JOB_ID": job}
    found = Environment({name: value for name, value in variables.items() if value is not None}, devices, **seen)
    diagnosis = diagnose(facts, found, known or Findings(), Policy(), NOW)
    return conclude(diagnosis, found, None if error is None else job_log.from_text(error), UNIX)


def daemon_says(index, reason, message):
    return Findings((GpuFindings(IDS[index], (condition(reason, message, Step("Repair it")),)),))


# What was found; whether CUDA works; what the last words must say; what they must not.
# fmt: off
CASES = {
    "healthy": ({}, True, "Nothing here stops.*--error", "admin"),
    "exclusive": ({"usage": EXCLUSIVE}, True, "refuse a second.*helper processes", "sudo"),
    "exclusive under MPS": ({"usage": MPS_SERVER}, True, "Nothing here stops", "refuse"),
    "own mask": (
        {"mask": "1", "shown": [1]}, True, "invalid device ordinal.*NEXT.*unset CUDA_VISIBLE_DEVICES$", "Nothing"),
    "scheduler's mask": ({"mask": "1", "shown": [1], "scheduler": SLURM}, True, "NEXT.*use cuda:0.*ask Slurm", "unset"),
    "past the mask": ({"mask": "1", "shown": [1], "asked": 1}, False, "ordinal.*unset CUDA_VISIBLE_DEVICES$", "Slurm"),
    "past the last": ({"asked": 2}, False, "cuda:0 to cuda:1", "unset"),
    "empty mask": ({"mask": "", "failure": fails(100)}, False, "hides all 2.*unset", "srun"),
    "job with no GPU": ({"mask": "NoDevFiles", "failure": fails(100), "scheduler": SLURM}, False, "--gpus=1", "unset"),
    "host's numbers": (
        {"gpus": 1, "mask": "3", "failure": fails(100), "scheduler": SLURM}, False,
        "host's numbers.*DEVICES=0$", "unset"),
    "host's numbers, one of two left": (
        {"mask": "1,2", "shown": [1], "scheduler": SLURM}, True, "host's numbers.*DEVICES=0,1$", "unset"),
    "a guess could name another job's GPU": (
        {"mask": "5", "failure": fails(100), "scheduler": SLURM}, False, "value that Slurm set", "export|unset"),
    "login node": (
        {"gpus": 0, "driver": NO_DRIVER, "bus": Bus({}), "scheduler": LOGIN}, False,
        "login node.*srun --gpus", "Install"),
    "after salloc": (
        {"gpus": 0, "driver": NO_DRIVER, "bus": Bus({}), "scheduler": Scheduler("Slurm", True)}, False,
        "salloc", "--gpus"),
    "container lost its devices": (
        {"gpus": 0, "driver": Driver(Trouble("error", "nvmlInit", 999)), "failure": fails(100),
         "machine": Machine(container=True)}, False, "NEXT.*restart this container", "exporter"),
    "WSL2": (
        {"failure": fails(100), "machine": Machine(wsl=True), "library": "/usr/lib/libcuda.so.1"}, False,
        "NEXT.*/usr/lib/wsl/lib", "modprobe"),
    "the driver's word comes first": (
        {"failure": fails(999), "telemetry": {"gpu_recovery_action": 2}}, False, "asks for a reboot", "nvidia_uvm"),
    "another job's dead GPU stops cuInit": (
        {"gpus": 1, "failure": fails(999), "scheduler": SLURM, "known": daemon_says(1, "gpu_lost", "It fell.")}, False,
        "GPU 1 can't be used, and keeps CUDA from starting", "nvidia_uvm|For the admin"),
    "a sick GPU doesn't explain every error": (
        {"failure": fails(804), "telemetry": {"gpu_recovery_action": 2}}, False, "compat", "asks for"),
    "a loose cable is not a container's loss": (
        {"gpus": 0, "driver": Driver(Trouble("error", "nvmlInit", 8)), "failure": fails(100)}, False,
        "connect every power cable", "container"),
    "address space": (
        {"failure": fails(2), "limits": {"address space": Limit(6 * 2**30, True)}}, False,
        "6.0 GiB.*ulimit -S -v", "admin"),
    "a limit is not the GPU's fault": (
        {"device": {"failure": fails(2, "context")}, "limits": {"address space": Limit(2**33, False)}}, False,
        "This is a hard limit", "reset|ulimit -S"),
    "a probe that can't start": (
        {"device": {"failure": ProbeFailure("init", "not_started", detail="no memory")}}, False,
        "The GPUs may still be fine", "JIT|reset"),
    "other probes": ({"device": {"tried": False, "skipped": "other_probes"}}, True, "not tried.*probes", "admin"),
    "stale MPS pipe": ({"failure": fails(805), "mps_is_stale": True}, False, "stale.*mktemp", "admin"),
    "MPS holds exclusive GPUs": ({"failure": fails(807), "usage": MPS_SERVER}, False, "pid 42.*restart MPS", "mktemp"),
    "outside that MPS": (
        {"device": {"failure": fails(46, "context")}, "usage": MPS_SERVER}, False, "CUDA_MPS_PIPE_DIRECTORY", "reset"),
    "works without MPS": (
        {"device": {"failure": fails(46, "context"), "works_without_mps": True}}, False,
        "GPU is fine.*mktemp", "reset"),
    "hardware Xid": ({"xids": [xid(94, job="77"), xid(43, 10)]}, True, "Xid 94.*job 77.*not your program", "Xid 43"),
    "program's Xid": ({"xids": [xid(31)]}, True, "Xid 31.*compute-sanitizer", "hardware"),
    "harmless Xid": ({"xids": [xid(63)]}, True, "Nothing here stops", "Xid"),
    "old Xid": ({"xids": [xid(94, 5 * 3600)]}, True, "Nothing here stops", "Xid"),
    "another's Xid": ({"xids": [xid(94)], "mask": "GPU-a1", "shown": [1]}, True, "cuda:0 is GPU 1", "Xid"),
    "daemon saw it lost": (
        {"gpus": 1, "mask": "GPU-a1", "failure": fails(100), "known": daemon_says(1, "gpu_lost", "It fell.")}, False,
        "GPU 1 can't be used. It fell", "UUID of no device"),
    "but it is not ours": (
        {"gpus": 1, "scheduler": SLURM, "known": daemon_says(1, "gpu_lost", "It fell.")}, True, "Nothing here", "fell"),
    "daemon saw it slow": (
        {"known": daemon_says(0, "clocks_stuck", "It crawls.")}, True, "GPU 0: It crawls", "Nothing"),
    "daemon's expectations": ({"known": daemon_says(0, "config_mismatch", "Odd.")}, True, "Nothing here", "Odd"),
    "good PyTorch": ({"torch": torch()}, True, "Nothing here stops", "PyTorch"),
    "no PyTorch": (
        {"torch": torch(problem="ModuleNotFoundError: No module named 'torch'")}, True, "Nothing", "PyTorch"),
    "CPU PyTorch": ({"torch": torch(cuda="")}, True, "without CUDA", "Nothing"),
    "slow PyTorch": ({"torch": torch(problem="slow", timed_out=True)}, True, "probe.timeout", "Install"),
    "CPU PyTorch, asked": ({"torch": torch(cuda="", requested=True)}, False, "without CUDA", "Nothing"),
    "broken PyTorch, asked": ({"torch": torch(problem="no libtorch", requested=True)}, False, "no libtorch", "Nothing"),
    "unavailable PyTorch": ({"torch": torch(available=False)}, False, r"is_available\(\) is false", "Nothing"),
    "too new a PyTorch": ({"torch": torch(cuda="14.0")}, False, "supports only 13.0", "Nothing"),
    "PyTorch 1.13": (
        {"torch": torch("1.13.0", count=0), "mask": "GPU-a1", "shown": [1]}, False,
        "misreads UUIDs.*DEVICES=1$", "admin"),
    "error: busy, exclusive": (
        {"error": BUSY, "usage": EXCLUSIVE}, True, "busy or unavailable.*exclusive mode", "admin"),
    "error: busy, and now fine": ({"error": BUSY}, True, "does not happen here now", "Nothing"),
    "error: ordinal": ({"error": "invalid device ordinal"}, True, "last is cuda:1.*local rank", "unset"),
    "error outranks a remark": ({"error": "device-side assert triggered", "usage": EXCLUSIVE}, True, "index", "second"),
    "error: the program's": ({"error": ILLEGAL}, True, "bug in the program", "hardware"),
    "error: the hardware's": ({"error": ILLEGAL, "xids": [xid(94, 5 * 3600)]}, True, "not your program", "bug"),
    "error: a neighbour's memory": (
        {"error": "out of memory", "usage": replace(IDLE, processes=(Process(42),))}, True, "pid 42 leaves", "admin"),
    "no error in it": ({"error": "loss 0.3"}, True, "no CUDA error", "About"),
    "a survived error": (
        {"error": f"WARNING: {OOM}\nCANCELLED DUE TO TIME LIMIT"}, True, "time limit.*NEXT.*more time", "batch"),
    "a survived fault": ({"error": ECC + "\nstep 1" * 2000}, True, "went on after.*ECC.*NEXT.*admin", "About"),
    "login node: --job": (ON_LOGIN_NODE, False, "no NVIDIA GPU.*doctor --job ID", "About"),
    "login node: the program's error": (ON_LOGIN_NODE | {"error": OOM}, False, "smaller batch", "NVIDIA GPU|--job"),
    "login node: the hardware's error": (ON_LOGIN_NODE | {"error": ECC}, False, "hardware.*--job ID", "NVIDIA GPU"),
    "login node: an error from here": (ON_LOGIN_NODE | {"error": "35"}, False, "this machine.*srun", "NVIDIA GPU"),
    "login node: no known error": (ON_LOGIN_NODE | {"error": "loss"}, False, "no CUDA error.*--job ID", "NVIDIA GPU"),
    "login node that keeps its GPUs for jobs": (
        {"gpus": 0, "failure": fails(100), "scheduler": LOGIN, "error": OOM}, False, "smaller batch", "only jobs"),
    "a GPU node without its driver": (
        {"gpus": 0, "driver": NO_DRIVER, "bus": Bus({IDS[0].address: PciDevice(IDS[0].address, "")}), "error": "100"},
        False, "driver", "About|--job"),
    "program's Xid beside a dead link": (
        {"xids": [xid(31)], "known": daemon_says(0, "nvlink_down", "Down.")}, True, "nvlink_down.*either", "bug|sanit"),
    "error and Xid beside a dead link": (
        {"error": ILLEGAL, "xids": [xid(31)], "known": daemon_says(0, "nvlink_down", "Down.")}, True,
        "Xid 31.*nvlink_down.*either", "bug|sanit"),
    "error beside a dead link": (
        {"error": ILLEGAL, "known": daemon_says(1, "nvlink_down", "Down.")}, True, "nvlink_down.*either", "usual"),
    "this job's Xid": ({"xids": [xid(31, job="77")], "job": "77"}, True, "Xid 31.*compute-sanitizer", "not this"),
    "another job's Xid": ({"xids": [xid(31, job="77")], "job": "78"}, True, "Nothing here stops", "bug"),
    "another job's hardware Xid": ({"xids": [xid(94, job="77")], "job": "78"}, True, "Xid 94.*not this job", "bug"),
    "another user's Xid": (
        {"xids": [replace(xid(31), owner=Owner(user="ann"))], "user": "bob"}, True, "Nothing here stops", "bug"),
    "an Xid on a shared GPU": (
        {"xids": [xid(31)], "job": "78", "usage": replace(IDLE, processes=(Process(42, owner=Owner("77")),))}, True,
        "may have raised the Xid.*either", "bug"),
    "PyTorch's own error": (
        {"torch": torch(cuda="13.0", count=0, available=False, start_error="Error 999: odd")}, False,
        "says: Error 999: odd.*torch.cuda.init", "Install"),
    "PyTorch with no reason": ({"torch": torch(available=False)}, False, "cause is unknown", "Install"),
    "PyTorch that can't be imported": ({"torch": torch(problem="no libtorch")}, True, "import torch", "Install"),
    "PyTorch for a newer minor version": (
        {"torch": torch(cuda="13.1", **tensor("failed", "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"))}, False,
        "13.0 or older", "unknown"),
    "a newer PyTorch that works": ({"torch": torch(cuda="14.0", **tensor("works"))}, True, "Nothing", "PyTorch"),
    "PyTorch without code": (
        {"torch": torch(architectures=("sm_90",), **A100S, **tensor("failed", "no kernel image is available"))}, False,
        "capability is 8.0.*only for sm_90.*NEXT.*sm_80", "or older"),
    "PyTorch without code, not tried": ({"torch": torch(architectures=("sm_90",), **A100S)}, False, "no code", "says"),
    "a tensor counts before the list": (
        {"torch": torch(architectures=("sm_90",), **A100S, **tensor("works"))}, True, "Nothing", "PyTorch"),
    "a tensor that fails oddly": ({"torch": torch(**tensor("failed", "Odd"))}, False, "Odd.*torch.ones", "Install"),
    "a tensor on failing memory": ({"torch": torch(**tensor("failed", ECC))}, False, "hardware.*admin", "Install"),
    "a tensor on a full GPU": ({"torch": torch(**tensor("failed", OOM))}, True, "Nothing", "PyTorch"),
    "a tensor on a held GPU": ({"torch": torch(**tensor("failed", BUSY))}, True, "Nothing", "PyTorch"),
}
# fmt: on


@pytest.mark.parametrize(("found", "works", "says", "never"), CASES.values(), ids=CASES)
def test_last_words(found, works, says, never):
    conclusion = answer(**found)
    words = f"{conclusion.answer.cause} NEXT: {as_one_line(conclusion.answer.steps)}"
    assert (conclusion.works, bool(re.search(says, words)), re.findall(never, words)) == (works, True, []), words


def test_every_command_can_be_pasted():
    steps = [step for found, *_ in CASES.values() for step in answer(**found).answer.steps]
    commands = {step.command for step in (*steps, *(error.step for error in KNOWN_ERRORS)) if step.command}
    assert len(commands) > 5
    assert subprocess.run(["sh", "-n"], input="\n".join(commands), text=True).returncode == 0


@pytest.mark.parametrize("error", KNOWN_ERRORS, ids=lambda error: error.name)
def test_a_login_node_claims_nothing_that_it_did_not_try(error):
    found = answer(**ON_LOGIN_NODE, error=error.spellings[0])
    words = " ".join([found.answer.cause, as_one_line(found.answer.steps), *found.advice])
    assert found.from_log_only and error.meaning in words
    assert not re.search(r"(works|starts|happen|devices|hung) here|\bnow\b", words)
    assert ("--job ID" in words) == (error.blame != "program" or error.after_xid)


def test_an_untried_device_is_no_proof():
    assert (answer().proven, answer(device={"tried": False, "skipped": "in_use"}).proven) == (True, False)


def test_exclusive_advice_fits_every_launcher():
    advice = " ".join(answer(usage=EXCLUSIVE).advice)
    assert [word for word in ("mp.spawn", "torchrun", "SLURM_LOCALID", "helper process") if word not in advice] == []


def test_the_admin_hears_of_a_wrong_mask_and_not_of_a_login_node():
    assert "ConstrainDevices=yes" in answer(**CASES["host's numbers"][0]).for_admin[-1]
    assert answer(**CASES["login node"][0]).for_admin == ()


@pytest.mark.parametrize(
    ("hung", "mask", "more", "certain", "possible"),
    [
        ([], None, {}, False, False),
        ([1], None, {}, True, True),
        ([1], None, {"scheduler": SLURM}, False, True),
        ([1], None, {"asked": 0}, False, True),
        ([1], "0", {}, False, True),
        ([0, 1], "0", {}, True, True),
        ([1], "GPU-a0", {}, False, False),
        ([1], "GPU-a0,GPU-a1", {}, True, True),
        ([1], "GPU-a0,GPU-a1", {"asked": 0}, False, True),
    ],
)
def test_whose_hang_it_is(hung, mask, more, certain, possible):
    known = Findings(tuple(GpuFindings(gpu, hang=HANG if gpu.index in hung else None) for gpu in IDS))
    seen = Environment({} if mask is None else {"CUDA_VISIBLE_DEVICES": mask}, **more)
    assert bool(daemon_knowledge.certain_hang(known, seen)) == certain
    assert daemon_knowledge.may_meet_a_hang(known, seen) == possible


@pytest.mark.parametrize(
    ("variables", "in_cgroup", "expected"),
    [
        ({}, False, Scheduler()),
        ({}, True, SLURM),
        ({"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "a"}, False, SLURM),
        ({"SLURM_JOB_ID": "7"}, False, Scheduler("Slurm", on_submit_host=True)),
        ({"PBS_JOBID": "7.a"}, False, Scheduler("PBS")),
    ],
)
def test_which_scheduler(variables, in_cgroup, expected):
    assert environment.scheduler(variables, in_cgroup) == expected


@pytest.mark.parametrize(
    ("kind", "age", "given", "works", "is_named"),
    [
        ("power_cable", 900, {}, True, True),
        ("power_cable", 900, {"error": "invalid device ordinal"}, True, True),
        ("power_cable", 0, {"machine": Machine(container=True), "asked": 1}, False, True),
        ("bar_invalid", 900, {"asked": 1}, False, True),
        ("power_cable", 900, {"machine": Machine(container=True)}, True, False),
        ("power_cable", 900, {"asked": 0}, True, False),
        ("power_cable", 900, {"scheduler": SLURM}, True, False),
        ("power_cable", 900, {"mask": "0"}, True, False),
        ("legacy_ignored", 900, {}, True, False),
    ],
)
def test_a_gpu_that_never_came_up_beside_one_that_works(kind, age, given, works, is_named):
    bus = Bus({identity.address: PciDevice(identity.address, "nvidia") for identity in IDS})
    found = answer(gpus=1, bus=bus, notes=[KernelRecord(kind, NOW - age, IDS[1].address)], **given)
    assert (found.works, f"{IDS[1].address} failed to start" in found.answer.cause) == (works, is_named)


def test_a_missing_pytorch_is_known_whatever_the_jobs_path_hides(tmp_path):
    (tmp_path / "json.py").write_text("raise ImportError('the job has its own')")
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(\"No module named 'torch'\")")
    assert asyncio.run(pytorch.ask(sys.executable, False, {"PYTHONPATH": str(tmp_path)}, 60)).is_missing


def test_the_active_python_is_in_the_first_folder_that_has_one(tmp_path):
    for name in ("venv/python", "system/python3"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch(0o755)
    path = f"{tmp_path}:{tmp_path}/venv:{tmp_path}/system"
    assert (pytorch.active_python({"PATH": path}), pytorch.active_python({})) == (f"{tmp_path}/venv/python", None)
