"""Asks the user's own Python what its PyTorch sees, and judges the answer."""

from __future__ import annotations

import ast
import contextlib
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace

from gpu_health.common.text import counted, duration, printable
from gpu_health.doctor.observations import Environment, Torch
from gpu_health.model.facts import Facts
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.sources.external_command import run_external

_MARK = b"torch answers: "
# It makes no context. The current folder, which -c puts on the path, may be anyone's.
# It imports nothing else, since the job's PYTHONPATH may have a module of any name.
_QUESTION = f"""
import sys
if sys.path[:1] == [""]:
    del sys.path[0]
try:
    import torch
    count = int(torch.cuda.device_count())
    answer = [str(torch.__version__), str(torch.version.cuda or ""), count, bool(torch.cuda.is_available()), ""]
except BaseException as error:
    answer = ["", "", 0, False, "%s: %s" % (type(error).__name__, error)]
print("\\n" + {_MARK.decode()!r} + ascii(answer), flush=True)
"""


def active_python(variables: Mapping[str, str]) -> str | None:
    """From the first folder on the PATH that has one, which is an activated environment's."""
    folders = filter(None, variables.get("PATH", "").split(":"))
    found = (shutil.which(name, path=folder) for folder in folders for name in ("python3", "python"))
    return next(filter(None, found), None)


def ask(python: str, requested: bool, variables: Mapping[str, str], timeout: float) -> Torch:
    """With the job's variables as they are, PYTHONPATH included."""
    return replace(_answer(python, variables, timeout), python=printable(python), requested=requested)


def _answer(python: str, variables: Mapping[str, str], timeout: float) -> Torch:
    try:
        status, output = run_external([python, "-c", _QUESTION], variables, timeout)
    except OSError as error:
        return Torch(problem=f"it can't be run: {error.strerror}")
    _, marked, answer = output.rpartition(_MARK)
    with contextlib.suppress(ValueError, TypeError, SyntaxError):
        if marked:
            version, cuda_version, count, available, problem = ast.literal_eval(answer.partition(b"\n")[0].decode())
            return Torch(printable(version), printable(cuda_version), int(count), bool(available), printable(problem))
    if status is None:
        return Torch(problem=f"it did not answer within {duration(timeout)}", timed_out=True)
    return Torch(problem=f"it ended with status {status} and no answer")


def judge(torch: Torch, seen: Environment, facts: Facts) -> Condition | None:
    count, supported = len(seen.devices), facts.driver.cuda_version
    install = Step(f"Install a PyTorch built for CUDA {supported or 'as new as the driver'} or older into that Python")
    if torch.problem or not torch.cuda_version:
        found = _without_cuda(torch, install)
        # Unasked, we don't know that the job uses PyTorch at all.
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
    step = Step("Run this again with a longer --probe.timeout") if torch.timed_out else install
    return condition("torch_without_cuda", f"The PyTorch of {torch.python} can't be asked: {torch.problem}.", step)


def _miscounts(torch: Torch, seen: Environment) -> Condition:
    message = f"PyTorch {torch.version} counts {counted(torch.count, 'device')}, but the driver {len(seen.devices)}."
    if not (torch.version.startswith("1.13") and "-" in (seen.mask or "")):
        message += " Its count comes from NVML, which doesn't know what CUDA will do."
        return condition("torch_miscounts", message, Step("Fix whatever else is listed here, or else upgrade PyTorch"))
    message += " PyTorch 1.13 misreads UUIDs and negative numbers in CUDA_VISIBLE_DEVICES."
    upgrade = Step("Upgrade to PyTorch 2.0 or later")
    indices = [device.gpu.index if device.gpu and not device.target else None for device in seen.devices]
    if not indices or None in indices:
        return condition("torch_miscounts", message, upgrade)
    # NVML numbers the GPUs that this process may open in bus order.
    numbers = f"export CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={','.join(map(str, indices))}"
    if seen.scheduler.name:  # where our labels may be the host's numbers, which could name another job's GPU
        return condition("torch_miscounts", message, Step(f"{upgrade.text}, or have your admin set plain numbers"))
    return condition("torch_miscounts", message, Step(f"{upgrade.text}. Until then, name the GPUs by number", numbers))
