"""Judges what the user's PyTorch answered. It advises another build only where the build is known to be the cause."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpu_health.common.text import counted
from gpu_health.doctor import job_log
from gpu_health.doctor.known_errors import KnownError
from gpu_health.doctor.observations import Environment, TensorTry, Torch
from gpu_health.doctor.start_rules import DEVICE_UNAVAILABLE, OUT_OF_MEMORY
from gpu_health.model.facts import Facts
from gpu_health.model.verdicts import Condition, Step, condition

_ARCHITECTURE = re.compile(r"(sm|compute)_([0-9]{1,3})([0-9])([af]?)")
_NO_KERNEL_IMAGE, _DRIVER_TOO_OLD, _PTX_TOO_NEW = 209, 35, 222
_WAIT_LONGER = Step("Run doctor again with a longer --probe.timeout")


def judge(torch: Torch, seen: Environment, facts: Facts) -> Condition | None:
    """Returns a condition if PyTorch can't use CUDA, or counts a different number of devices than the driver."""
    count, supported = len(seen.devices), facts.driver.cuda_version
    newest = f"CUDA {supported}" if supported else "the driver's CUDA version"
    install = Step(f"Install a PyTorch built for {newest} or older into that Python")
    if torch.problem or not torch.cuda_version:
        found = _without_cuda(torch, install)
        # Without --python, the job may not use PyTorch at all.
        return found if torch.requested else None if torch.is_missing else replace(found, effect="notice")
    has_worked = any(tried.result == "works" for tried in torch.tensors)
    is_too_new = supported and _version(torch.cuda_version)[:1] > _version(supported)[:1]
    if is_too_new and "compat" not in seen.library and not has_worked:
        built = f"PyTorch {torch.version} is built for CUDA {torch.cuda_version}"
        message = f"{built}, but the driver supports only {supported}.{_its_words(torch.start_error)}"
        return condition("torch_without_cuda", message, install)
    if torch.count != count and not (count and torch.start_error and not _misreads_the_mask(torch, seen)):
        return _miscounts(torch, seen)
    if count and not torch.available:
        message = f"CUDA starts here, but in PyTorch {torch.version} torch.cuda.is_available() is false."
        return _with_its_error(message, torch.start_error, torch, supported, "torch.cuda.init()")
    return next(_cannot_compute(torch, seen, supported), None)


def has_code_for(capability: tuple[int, int], architectures: Sequence[str]) -> bool | None:
    """Says whether a build can run on a GPU. Returns None if its architectures are unknown.

    Machine code (sm_80) also runs on later minor versions, and PTX (compute_80) on every later GPU. The ending "a"
    limits either to that one version, and "f" to that major version.
    """
    matches = [_ARCHITECTURE.fullmatch(name) for name in architectures]
    for kind, major, minor, ending in (match.groups() for match in matches if match):
        built_for = (int(major), int(minor))
        reaches = built_for[0] == capability[0] or (kind == "compute" and not ending)
        if built_for == capability or (built_for < capability and reaches and ending != "a"):
            return True
    return False if matches and all(matches) else None


def was_crowded_out(tried: TensorTry) -> bool:
    """Says whether the tensor failed only because other work had the device, which is not PyTorch's fault."""
    return tried.result == "failed" and _has_code(_known(tried.error), OUT_OF_MEMORY, DEVICE_UNAVAILABLE)


def _known(error: str) -> KnownError | None:
    return next(iter(job_log.from_bytes(error.encode()).errors), None)


def _has_code(error: KnownError | None, *codes: int) -> bool:
    return error is not None and any(code in error.codes for code in codes)


def _its_words(error: str) -> str:
    return f" PyTorch says: {error}." if error else ""


def _cannot_compute(torch: Torch, seen: Environment, supported: str) -> Iterator[Condition]:
    """Yields why PyTorch can't compute on a device. A tensor that was tried counts before the list of architectures."""
    for tried in torch.tensors:
        if tried.result == "failed" and not was_crowded_out(tried):
            known = _known(tried.error)
            message = f"PyTorch {torch.version} can't compute with a tensor on cuda:{tried.cuda}."
            may_lack_code = not known or _has_code(known, _NO_KERNEL_IMAGE)
            yield (_lacks_code(torch, tried.cuda, tried.error) if may_lack_code else None) or _with_its_error(
                message, tried.error, torch, supported, f"print(torch.ones(1, device={tried.cuda}) + 1)"
            )
    proven = {torch.capability_of(tried.cuda) for tried in torch.tensors if tried.result == "works"}
    unproven = (device.cuda for device in seen.asked_devices if torch.capability_of(device.cuda) not in proven)
    yield from filter(None, (_lacks_code(torch, cuda) for cuda in unproven))
    for tried in torch.tensors:
        if tried.result == "timed_out":
            message = f"PyTorch in {torch.python} did not finish with a tensor on cuda:{tried.cuda}: {tried.error}."
            found = condition("torch_without_cuda", message, _WAIT_LONGER)
            yield found if torch.requested else replace(found, effect="notice")


def _lacks_code(torch: Torch, cuda: int, error: str = "") -> Condition | None:
    capability = torch.capability_of(cuda)
    if not capability or has_code_for(capability, torch.architectures) is not False:
        return None
    major, minor = capability
    message = (
        f"PyTorch {torch.version} has no code for cuda:{cuda}, whose compute capability is {major}.{minor}. "
        f"It is built only for {', '.join(torch.architectures)}.{_its_words(error)}"
    )
    step = Step(f"Install a PyTorch whose torch.cuda.get_arch_list() has sm_{major}{minor}, or use another GPU model")
    return condition("torch_without_cuda", message, step)


def _with_its_error(message: str, error: str, torch: Torch, supported: str, statement: str) -> Condition:
    """Returns the condition with PyTorch's own error. The advice is for that error, or shows how to learn more."""
    known, message = _known(error), message + _its_words(error)
    is_newer = bool(supported) and _version(torch.cuda_version) > _version(supported)
    if _has_code(known, _DRIVER_TOO_OLD, _PTX_TOO_NEW):
        if is_newer:
            step = Step(f"Install a PyTorch built for CUDA {supported} or older into that Python")
            return condition("torch_without_cuda", f"{message} It is built for CUDA {torch.cuda_version}.", step)
    elif _has_code(known, _NO_KERNEL_IMAGE):
        step = Step("Install another build of PyTorch, one that has code for this GPU's architecture")
        return condition("torch_without_cuda", message, step)
    elif known and known.blame in ("hardware", "node"):
        step = Step("Use another GPU or node, and send your admin this report")
        return condition("torch_without_cuda", f"{message} {known.meaning}", step)
    unknown = "doctor does not know the cause." if error else "PyTorch gives no reason, so the cause is unknown."
    return condition("torch_without_cuda", f"{message} {unknown}", _see_the_error(torch, f"import torch; {statement}"))


def _see_the_error(torch: Torch, code: str) -> Step:
    return Step("See PyTorch's whole error", shlex.join([torch.python or "python", "-c", code]))


def _version(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d{1,4}", version)[:2]]


def _without_cuda(torch: Torch, install: Step) -> Condition:
    if not torch.problem:
        message = f"PyTorch {torch.version} in {torch.python} is a build without CUDA."
        return condition("torch_without_cuda", message, install)
    step = _WAIT_LONGER if torch.timed_out else install if torch.is_missing else _see_the_error(torch, "import torch")
    return condition("torch_without_cuda", f"PyTorch in {torch.python} can't be checked: {torch.problem}.", step)


def _misreads_the_mask(torch: Torch, seen: Environment) -> bool:
    return torch.version.startswith("1.13") and "-" in (seen.mask or "")


def _miscounts(torch: Torch, seen: Environment) -> Condition:
    devices = counted(torch.count, "device")
    message = f"PyTorch {torch.version} counts {devices}, but the driver counts {len(seen.devices)}."
    if not _misreads_the_mask(torch, seen):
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
