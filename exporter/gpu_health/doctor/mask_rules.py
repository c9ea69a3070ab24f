"""Builds the conditions that come from CUDA_VISIBLE_DEVICES (the mask) and from the numbering of devices."""

from __future__ import annotations

import re

from gpu_health.common.text import counted, listed, printable
from gpu_health.doctor.observations import Environment
from gpu_health.model.facts import Facts
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict.cuda_mask import Mask

_UNSET = "unset CUDA_VISIBLE_DEVICES"
_SHOW_ALL = Step("This is not a scheduler's job, so you can let CUDA see every GPU", _UNSET)


def _setting(seen: Environment) -> str:
    return f"CUDA_VISIBLE_DEVICES={printable(seen.mask, 400)!r}"


def _range(seen: Environment) -> str:
    return "cuda:0" if len(seen.devices) == 1 else f"cuda:0 to cuda:{len(seen.devices) - 1}"


def _mapping(seen: Environment) -> str:
    return listed((f"cuda:{device.cuda} is {device.gpu or device.uuid}" for device in seen.devices), most=16)


def ask_for_a_gpu(seen: Environment) -> Step:
    if seen.scheduler.name == "Slurm":
        return Step("Submit the job again with a GPU, for example with --gpus=1 for sbatch or srun")
    return Step(f"Submit the job again, and ask {seen.scheduler.name} for a GPU")


def hides_gpus(seen: Environment, facts: Facts) -> bool:
    """Says whether CUDA_VISIBLE_DEVICES hides some of the GPUs that NVML lists."""
    return seen.mask is not None and len({device.gpu for device in seen.devices}) < (facts.driver.count or 0)


def has_host_numbers(seen: Environment, facts: Facts) -> bool:
    """Says whether a job's CUDA_VISIBLE_DEVICES uses the host's GPU numbers, and not the job's own.

    The sign is that the variable names as many GPUs as the job may open, but does not number them from 0.
    """
    entries, count = (seen.mask or "").split(","), facts.driver.count
    if not (seen.scheduler.name and all(re.fullmatch(r"[0-9]{1,3}", entry) for entry in entries)):
        return False
    numbers = set(map(int, entries))
    return len(numbers) == len(entries) == count and max(numbers) >= len(numbers)


def invalid(seen: Environment, mask: Mask, facts: Facts) -> Condition:
    """Returns the condition for a CUDA_VISIBLE_DEVICES with an entry that CUDA drops."""
    message = f"{_setting(seen)}: {mask.problem}"
    if has_host_numbers(seen, facts):
        message += f" These are the host's numbers for the GPUs. If you didn't set them, {seen.scheduler.name} did."
        numbers = ",".join(map(str, range(facts.driver.count or 0)))
        step = Step("Number the job's own GPUs from 0", f"export CUDA_VISIBLE_DEVICES={numbers}")
    elif not seen.scheduler.name:
        step = Step("Name each GPU once, separated by commas. Or, to let CUDA see every GPU", _UNSET)
    # A value such as -1 or NoDevFiles hides every GPU on purpose.
    elif not mask.kept and re.match(r"\s*(-|[a-zA-Z]+\s*$)", seen.mask or ""):
        step = ask_for_a_gpu(seen)
    else:
        step = Step(
            f"Keep the value that {seen.scheduler.name} set. If you did not change it, send your admin this report"
        )
    return condition("visible_devices_invalid", message, step)


def all_hidden(seen: Environment, facts: Facts) -> Condition:
    """Returns the condition for a CUDA_VISIBLE_DEVICES that hides every GPU."""
    count = facts.driver.count
    hidden = "every GPU" if not count else "the only GPU" if count == 1 else f"all {count} GPUs that NVML lists"
    step = ask_for_a_gpu(seen) if seen.scheduler.name else _SHOW_ALL
    return condition("no_visible_devices", f"CUDA sees no device: {_setting(seen)} hides {hidden}.", step)


def _how_to_number(seen: Environment, facts: Facts) -> tuple[Step, ...]:
    use = Step(f"In code, use {_range(seen)}, whatever numbers nvidia-smi shows")
    if seen.scheduler.name:
        return use, Step(f"For more GPUs, ask {seen.scheduler.name}")
    return (use, _SHOW_ALL) if hides_gpus(seen, facts) else (use,)


def out_of_range(seen: Environment, facts: Facts, number: int) -> Condition:
    """Returns the condition for a --device number that is too high for the visible devices."""
    why = (
        f", because {_setting(seen)} hides the other GPUs, and numbering starts at 0" if hides_gpus(seen, facts) else ""
    )
    shown = counted(len(seen.devices), "device")
    message = f"cuda:{number} gives 'invalid device ordinal': CUDA shows {shown} here{why}."
    return condition("device_out_of_range", message, *_how_to_number(seen, facts))


def masks(seen: Environment, mask: Mask, facts: Facts) -> Condition | None:
    """Returns a notice that explains how CUDA_VISIBLE_DEVICES hides or renumbers the GPUs, if it does."""
    count, devices = facts.driver.count, seen.devices
    unchanged = count == len(devices) and all(device.gpu and device.gpu.index == device.cuda for device in devices)
    if unchanged and not mask.remarks:
        return None
    of_all = f" of the {counted(count, 'GPU')} that NVML lists" if count else ""
    sentences = [f"{_setting(seen)} shows {len(devices)}{of_all}, numbered from 0: {_mapping(seen)}.", *mask.remarks]
    if hides_gpus(seen, facts):
        sentences.append(f"So cuda:{len(devices)} and higher numbers give 'invalid device ordinal'.")
    by_number = bool(mask.kept) and isinstance(mask.kept[0], int)
    misleading = by_number and any(device.gpu and device.gpu.index not in mask.kept for device in devices)
    if misleading and seen.variables.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        sentences.append("CUDA numbers the GPUs fastest first, unless CUDA_DEVICE_ORDER=PCI_BUS_ID.")
    if len(devices) < len(mask.kept):
        sentences.append(f"The variable names {len(mask.kept)} devices, so CUDA has left some out.")
    if any(device.target for device in devices):
        sentences.append("With MIG on, CUDA shows a GPU's first instance, and may then leave out other devices.")
    return condition("visible_devices_masks", " ".join(sentences), *_how_to_number(seen, facts))
