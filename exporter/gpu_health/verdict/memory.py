"""Interprets a device's memory use, and adds what the GPUs show about the kind of machine.

Memory that no listed process explains is a sign of a job that the exporter can't see.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpu_health.model.facts import MIB, Gpu, Machine, Memory

# Before driver 510, "used" may include memory that the driver reserves. The reserve is taken to be this much, or the
# lowest use ever seen if that is less.
RESERVE_ALLOWANCE = 640 * MIB
_IDLE_NOISE = 64 * MIB  # an idle GPU shows some memory in use
_IDLE_INSTANCE_NOISE, _IDLE_INSTANCE_SHARE = 112 * MIB, 0.01  # an idle MIG instance shows more, depending on its size
_BUSY_NOISE = 512 * MIB  # page tables and similar memory belong to no process
_LARGEST_COMPOSITOR = 256 * MIB
_SMALLEST_DESKTOP = 32 * MIB  # an X server uses a few MiB even on a GPU that has no display
# On Grace machines the GPU shares memory with the CPU. Drivers before 550 have no call that says so.
_SHARES_MEMORY = re.compile(r"\bG[HB](10|\d00)\b")
_RACK_SCALE = re.compile(r"\b(GB|VR)\d00\b")
_PASSED_THROUGH, _VGPU = 1, 2  # NVML's virtualisation modes inside a guest

Sizes = Mapping[int, int | None]  # bytes by pid; a size is None where the driver hides it


class Users(NamedTuple):
    """The processes that the driver lists as using a device's memory."""

    sizes: Collection[int | None]
    is_instance: bool
    is_working: bool  # a job is listed, or a desktop is listed and the list is complete; more noise is then allowed


def os_manages_memory(gpu_name: str) -> bool:
    return bool(_SHARES_MEMORY.search(gpu_name))


def compositors(compute: Sizes, graphics: Sizes) -> set[int]:
    """Returns the pids of desktop compositors. A compositor opens a small compute context, but is not a job."""
    return {pid for pid, size in compute.items() if pid in graphics and size and size <= _LARGEST_COMPOSITOR}


def drives_desktop(compute: Sizes, graphics: Sizes) -> bool:
    """Says whether a desktop is running on the GPU."""
    sizes = [size for pid, size in graphics.items() if pid not in compute]
    return None in sizes or sum(filter(None, sizes)) >= _SMALLEST_DESKTOP or bool(compositors(compute, graphics))


def unexplained(memory: Memory | None, reserve: int, users: Users) -> int | None:
    """Returns how many bytes are in use that no listed process explains.

    The result is 0 if the amount is within the normal noise, and None if it can't be calculated. `reserve` is the part
    of the used memory that the driver reserves.
    """
    if memory is None or None in users.sizes:
        return None
    noise = _IDLE_NOISE
    if users.is_instance:
        noise = max(_IDLE_INSTANCE_NOISE, int(_IDLE_INSTANCE_SHARE * memory.total))
    noise += len(users.sizes) * _IDLE_NOISE + (_BUSY_NOISE - _IDLE_NOISE if users.is_working else 0)
    rest = memory.used - reserve - sum(filter(None, users.sizes))
    return rest if rest > noise else 0


def with_gpus(machine: Machine, gpus: Sequence[Gpu]) -> Machine:
    """Returns the description of the machine, completed with what the GPUs' names and readings show."""
    readings = [gpu.poll.telemetry for gpu in gpus if gpu.poll]
    modes = {reading.get("virtualization_mode") for reading in readings}
    names = " ".join({gpu.identity.name for gpu in gpus})
    return replace(
        machine,
        guest=machine.guest or (bool(modes & {_PASSED_THROUGH, _VGPU}) and not machine.wsl),
        vgpu=_VGPU in modes,
        confidential=machine.confidential or any(reading.get("confidential_mode") for reading in readings),
        rack_scale=bool(_RACK_SCALE.search(names)),
        unified_memory=os_manages_memory(names),
    )
