"""Matches the names that people give to `--gpus` with GPUs and MIG instances."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from gpu_health.common.text import listed, printable
from gpu_health.model.facts import WHOLE_GPU, Gpu, Identity

_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(\.[0-7])?")
_NAME = re.compile(rf"[0-9]{{1,9}}|gpu-.+|/dev/nvidia[0-9]+|{_ADDRESS.pattern}")


def parse_names(text: str, instances: bool = False) -> list[str]:
    """Splits a list of GPU names, and raises ValueError if a name is malformed.

    An empty list is an error too, so that an unset variable in a script does not select every GPU.
    """
    names = re.findall(r"[^,\s]+", text)
    if not names or not all(_NAME.fullmatch(name.lower()) or (instances and is_instance(name)) for name in names):
        raise ValueError("expected indices, GPU UUIDs, PCI addresses or /dev/nvidiaN, with commas between them")
    return names


def is_instance(name: str) -> bool:
    return name.lower().startswith("mig-")


def targets(gpu: Gpu, names: Sequence[str]) -> set[str]:
    """Returns the named MIG instances of this GPU, or WHOLE_GPU if the GPU itself is named or `names` is empty."""
    if not names or any(matches(gpu.identity, name) for name in names):
        return {WHOLE_GPU}
    wanted = {name.lower() for name in names}
    return {mig.uuid for mig in (gpu.poll.instances if gpu.poll else ()) if mig.uuid.lower() in wanted}


def address_start(name: str) -> str:
    """Returns the start of the PCI addresses that the name matches, or an empty string if it is not an address."""
    address = _ADDRESS.fullmatch(name.lower())
    return f"{int(address[1] or '0', 16):04x}:{address[2]}{address[3] or '.'}" if address else ""


def matches(gpu: Identity, name: str) -> bool:
    """Says whether the name is the GPU's index, PCI address, device file, UUID or the start of its UUID."""
    name = name.lower()
    if re.fullmatch(r"[0-9]{1,9}", name):
        return gpu.index == int(name)
    if address := address_start(name):
        return gpu.address.startswith(address)
    if name.startswith("gpu-") and len(name) > 4:
        return gpu.uuid.lower().startswith(name)
    return gpu.minor is not None and name == f"/dev/nvidia{gpu.minor}"


def cannot_know(gpu: Identity, name: str) -> bool:
    """Says whether the name can't be compared, because the GPU's index, UUID or device file is not known."""
    kinds = {"gpu-": not gpu.uuid, "mig-": not gpu.uuid, "/dev/": gpu.minor is None}
    return (
        gpu.index is None
        if name.isdecimal()
        else any(name.lower().startswith(start) and lacks for start, lacks in kinds.items())
    )


def pick(gpus: Sequence[Identity], names: Iterable[str]) -> list[Identity]:
    """Returns the GPU for each name. Raises LookupError, with a message for the user, unless exactly one matches."""
    picked = []
    for name in names:
        found = [gpu for gpu in gpus if matches(gpu, name)]
        if len(found) > 1:
            raise LookupError(f"{printable(name)!r} matches {listed(found)}")
        if not found:
            known = listed((gpu.number_or_address for gpu in gpus), most=16) or "none"
            raise LookupError(f"no GPU here matches {printable(name)!r}; this node has {known}")
        picked += found
    return picked
