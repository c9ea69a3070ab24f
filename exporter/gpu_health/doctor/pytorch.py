"""Asks the user's own Python what its PyTorch sees, and judges the answer."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import math
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import replace

from gpu_health.children.channel import PROBE_NAME
from gpu_health.common.text import counted, duration, printable
from gpu_health.doctor.observations import Environment, Torch
from gpu_health.model.facts import Facts
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.sources.child import GRACE
from gpu_health.sources.external_command import ExternalCommand

_ANSWER_PREFIX = b"torch answers: "
_CHECK_EVERY = 0.02  # the seconds between two checks for whether Python has ended
# This script creates no CUDA context. It removes the current folder, which -c adds to sys.path, because another user
# could have put a harmful torch.py there.
# The script imports only torch and built-in modules, because the job's PYTHONPATH may replace any other module.
# PyTorch opens the driver. So, like a probe, the script takes a name that `pause` looks for, and ends when `doctor`
# ends or is suspended.
_SCRIPT = f"""
import sys
if sys.path[:1] == [""]:
    del sys.path[0]
try:
    import _thread, posix, time
    def stat(pid):
        with open("/proc/%s/stat" % pid, "rb") as file:
            return file.read().rpartition(b") ")[2].split()
    def follow(parent):
        while int(stat("self")[1]) == parent and stat(parent)[0] != b"T":
            time.sleep(0.1)
        posix._exit(1)
    _thread.start_new_thread(follow, (int(stat("self")[1]),))
    with open("/proc/self/comm", "w") as file:
        file.write({PROBE_NAME!r})
except Exception:
    pass
try:
    import torch
    count = int(torch.cuda.device_count())
    answer = [str(torch.__version__), str(torch.version.cuda or ""), count, bool(torch.cuda.is_available()), ""]
except BaseException as error:
    answer = ["", "", 0, False, "%s: %s" % (type(error).__name__, error)]
print("\\n" + {_ANSWER_PREFIX.decode()!r} + ascii(answer), flush=True)
"""


def active_python(variables: Mapping[str, str]) -> str | None:
    """Returns the Python in the first PATH folder that has one. That is the activated environment's Python."""
    folders = filter(None, variables.get("PATH", "").split(":"))
    found = (shutil.which(name, path=folder) for folder in folders for name in ("python3", "python"))
    return next(filter(None, found), None)


async def ask(python: str, requested: bool, variables: Mapping[str, str], timeout: float) -> Torch:
    """Asks this Python what its PyTorch sees. The job's variables are passed on unchanged, PYTHONPATH included."""
    return replace(await _answer(python, variables, timeout), python=printable(python), requested=requested)


async def _run_script(python: str, variables: Mapping[str, str], timeout: float) -> tuple[int | None, bytes]:
    """Returns the script's exit status, or None if it timed out, and the end of its output. Cancelling kills it."""
    with contextlib.closing(ExternalCommand([python, "-c", _SCRIPT], variables)) as script:
        try:
            status = await _status_within(script.process, timeout)
        finally:
            if script.process.poll() is None:
                script.kill()
                await _status_within(script.process, GRACE)
        return status, script.end_of_output()


async def _status_within(child: subprocess.Popen[bytes], timeout: float) -> int | None:
    for _ in range(math.ceil(timeout / _CHECK_EVERY)):
        if child.poll() is not None:
            break
        await asyncio.sleep(_CHECK_EVERY)
    return child.poll()


async def _answer(python: str, variables: Mapping[str, str], timeout: float) -> Torch:
    try:
        status, output = await _run_script(python, variables, timeout)
    except OSError as error:
        return Torch(problem=f"Python can't be run: {error.strerror}")
    _, marked, answer = output.rpartition(_ANSWER_PREFIX)
    with contextlib.suppress(ValueError, TypeError, SyntaxError):
        if marked:
            version, cuda_version, count, available, problem = ast.literal_eval(answer.partition(b"\n")[0].decode())
            return Torch(printable(version), printable(cuda_version), int(count), bool(available), printable(problem))
    if status is None:
        return Torch(problem=f"Python did not answer within {duration(timeout)}", timed_out=True)
    return Torch(problem=f"Python ended with status {status} and no answer")


def judge(torch: Torch, seen: Environment, facts: Facts) -> Condition | None:
    """Returns a condition if PyTorch can't use CUDA, or counts a different number of devices than the driver."""
    count, supported = len(seen.devices), facts.driver.cuda_version
    newest = f"CUDA {supported}" if supported else "the driver's CUDA version"
    install = Step(f"Install a PyTorch built for {newest} or older into that Python")
    if torch.problem or not torch.cuda_version:
        found = _without_cuda(torch, install)
        # Without --python, the job may not use PyTorch at all.
        return found if torch.requested else None if torch.is_missing else replace(found, effect="notice")
    if supported and _major(torch.cuda_version) > _major(supported) and "compat" not in seen.library:
        built = f"PyTorch {torch.version} is built for CUDA {torch.cuda_version}"
        return condition("torch_without_cuda", f"{built}, but the driver supports only {supported}.", install)
    if torch.count != count:
        return _miscounts(torch, seen)
    message = f"PyTorch {torch.version} counts the devices, but torch.cuda.is_available() is false."
    return condition("torch_without_cuda", message, install) if count and not torch.available else None


def _major(version: str) -> int:
    return int(found[0]) if (found := re.match(r"\d{1,4}", version)) else 0


def _without_cuda(torch: Torch, install: Step) -> Condition:
    if not torch.problem:
        message = f"PyTorch {torch.version} in {torch.python} is a build without CUDA."
        return condition("torch_without_cuda", message, install)
    step = Step("Run doctor again with a longer --probe.timeout") if torch.timed_out else install
    return condition("torch_without_cuda", f"PyTorch in {torch.python} can't be checked: {torch.problem}.", step)


def _miscounts(torch: Torch, seen: Environment) -> Condition:
    devices = counted(torch.count, "device")
    message = f"PyTorch {torch.version} counts {devices}, but the driver counts {len(seen.devices)}."
    if not (torch.version.startswith("1.13") and "-" in (seen.mask or "")):
        message += " PyTorch gets its count from NVML, which can list other devices than CUDA does."
        return condition("torch_miscounts", message, Step("Fix the other problems listed here, or upgrade PyTorch"))
    message += " PyTorch 1.13 misreads UUIDs and negative numbers in CUDA_VISIBLE_DEVICES."
    upgrade = Step("Upgrade to PyTorch 2.0 or later")
    indices = [device.gpu.index if device.gpu and not device.target else None for device in seen.devices]
    if not indices or None in indices:
        return condition("torch_miscounts", message, upgrade)
    # NVML numbers the GPUs that this process may open in bus order.
    numbers = f"export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={','.join(map(str, indices))}"
    if seen.scheduler.name:  # In a job, the GPU indices may be the host's numbers, which could name another job's GPU.
        return condition(
            "torch_miscounts",
            message,
            Step(f"{upgrade.text}, or ask your admin to have the scheduler name the GPUs by number"),
        )
    return condition("torch_miscounts", message, Step(f"{upgrade.text}. Until then, name the GPUs by number", numbers))
