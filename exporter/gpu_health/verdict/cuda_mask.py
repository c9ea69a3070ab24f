"""Reads CUDA_VISIBLE_DEVICES in the way that CUDA does.

The source of CUDA's parser is not public. So this module only explains the result, and CUDA's own answer decides.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from gpu_health.common.text import counted, printable
from gpu_health.model.facts import Facts, Gpu

_NUMBER = re.compile(r"\s*([+-]?[0-9]+)(.*)", re.DOTALL)
_KNOWN_WORDS = {
    "all": "works only in NVIDIA_VISIBLE_DEVICES (to give CUDA every GPU, unset CUDA_VISIBLE_DEVICES)",
    "none": "works only in NVIDIA_VISIBLE_DEVICES, and names no device",
    "void": "works only in NVIDIA_VISIBLE_DEVICES, and names no device",
    "nodevfiles": "is what Slurm sets for a job that was given no GPU",
}


class Mask(NamedTuple):
    """What CUDA makes of a value of CUDA_VISIBLE_DEVICES."""

    kept: tuple[int | str, ...] = ()  # the devices that CUDA shows: indices in CUDA's order, or whole UUIDs
    problem: str = ""  # why CUDA drops entries, if it does
    remarks: tuple[str, ...] = ()  # warnings about entries that CUDA accepts, but may read differently than meant


class _Dropped(Exception):
    """CUDA drops this entry. The text says why, and continues the sentence "The entry ..."."""


def read(text: str, facts: Facts) -> Mask:
    """Parses the variable's value against the GPUs and MIG instances of this node."""
    mask = parse(text, facts.driver.count, device_names(facts))
    if mask.problem and text.startswith("GPU-") and without_uuid(facts):  # the UUID may be that of an unidentified GPU
        return parse(text, None, ())
    return mask


def parse(text: str, count: int | None, uuids: Collection[str]) -> Mask:
    """Parses a value of the variable.

    `count` is the number of GPUs that NVML lists, or None if NVML doesn't answer. `uuids` names those GPUs and their
    MIG instances.
    """
    entries = text.split(",") if text else []
    by_uuid = text.lstrip().startswith(("GPU-", "MIG-"))
    kept: list[int | str] = []
    remarks: list[str] = []
    for place, entry in enumerate(entries):
        shown = repr(printable(entry, 80))
        if not entry.strip() and kept and place == len(entries) - 1:
            break  # CUDA ignores a comma at the end
        try:
            device = _uuid(entry, count, uuids) if by_uuid else _index(entry, count, remarks)
        except _Dropped as why:
            rest = len(entries) - place - 1
            after = f" and the {rest} after it" if rest else ""
            return Mask(tuple(kept), f"The entry {shown} {why}, so CUDA drops it{after}.", tuple(remarks))
        if device in kept:
            return Mask((), f"The entry {shown} names a device a second time, so CUDA shows none at all.")
        kept.append(device)
    return Mask(tuple(kept), "", tuple(remarks))


def _index(entry: str, count: int | None, remarks: list[str]) -> int:
    if entry.strip().startswith(("GPU-", "MIG-")):
        raise _Dropped("is a UUID in a list that began with a number, and the two can't be mixed")
    if not (match := _NUMBER.fullmatch(entry)):
        raise _Dropped(_why_no_device(entry))
    index = int(match[1][:18])
    if index < 0:
        raise _Dropped("is negative, which is a common way to hide GPUs")
    if count is not None and index >= count:
        raise _Dropped(
            f"is out of range: this process may open {counted(count, 'GPU')}, and the numbers start at 0 even if "
            "the host numbers the GPUs differently"
        )
    if match[2].strip():
        remarks.append(f"CUDA reads {printable(entry, 80)!r} as {index}. Put commas between the numbers.")
    return index


def _uuid(entry: str, count: int | None, uuids: Collection[str]) -> str:
    name = entry.strip()
    if not name.startswith(("GPU-", "MIG-")):
        mixed = "is a number in a list that began with a UUID, and the two can't be mixed"
        raise _Dropped(mixed if _NUMBER.fullmatch(entry) else _why_no_device(entry))
    found = [uuid for uuid in uuids if uuid.startswith(name)]
    if count is None or name in found:
        return name
    if len(found) != 1:
        raise _Dropped(
            f"matches {len(found)} devices" if found else "is the UUID of no device that this process may open"
        )
    return found[0]


def _why_no_device(entry: str) -> str:
    word = entry.strip().lower()
    if not word:
        return "is empty"
    if word.startswith(("gpu-", "mig-")):
        return "must begin with GPU- or MIG- in capital letters"
    if word[0] in "\"'[(":
        return "has quotes or brackets in it, which must not be part of the value"
    return _KNOWN_WORDS.get(word, "is neither a number nor a UUID that starts with GPU- or MIG-")


def is_unlisted(gpu: Gpu) -> bool:
    return gpu.trouble is not None and gpu.trouble.kind == "unlisted"


def without_uuid(facts: Facts) -> set[str]:
    """Returns the keys of the GPUs that NVML lists, but that fail before they give their UUIDs."""
    return {gpu.key for gpu in facts.gpus if gpu.trouble and not is_unlisted(gpu) and not gpu.identity.uuid}


def device_names(facts: Facts) -> dict[str, str]:
    """Maps each name that CUDA accepts for a GPU or MIG instance to the key of its GPU."""
    names = {}
    for gpu in facts.gpus:
        if gpu.identity.uuid:
            names[gpu.identity.uuid] = gpu.key
        for instance in gpu.poll.instances if gpu.poll else ():
            names[instance.uuid] = gpu.key
            names[f"MIG-{gpu.identity.uuid}/{instance.gpu_instance}/{instance.compute_instance}"] = gpu.key
    return names


def lists_all_in_order(mask: Mask, facts: Facts) -> bool:
    """Says whether the mask lists every GPU in order, and so hides none.

    Slurm sets such a mask for a job that may open only its own GPUs.
    """
    return mask.kept == tuple(range(facts.driver.count or 0))
