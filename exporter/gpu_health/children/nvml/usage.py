"""Reads how a GPU or MIG instance is used: its processes, its memory and its compute mode."""

from __future__ import annotations

import ctypes
import struct
from typing import TYPE_CHECKING

import pynvml

from gpu_health.children.nvml.calls import NvmlDevice, NvmlRefused, optional

if TYPE_CHECKING:
    from gpu_health.children.nvml.protocol import Memory, Usage

_LARGEST_PID = 2**22
_LARGEST_MEMORY = 2**50  # a larger value can't be real; NVML sets all bits to mean "not available"
_MAX_PROCESSES = 16384
_MAX_NUMA_NODES = 1024
# The suffix of each version of the call that lists processes, and the length of its records in bytes. pynvml knows only
# the newest version. In every version, a record starts with a PID and a memory size.
_VERSIONS = (("_v3", 24), ("_v2", 24), ("", 16))
_LONG_RECORD = 32  # the record length that drivers 535.43 to 535.86 use instead of 24
_RECORD_START = struct.Struct("I4xQ")

Processes = dict[int, int | None]  # the memory of each process in bytes, by PID


def parse_processes(data: bytes, count: int, length: int) -> Processes:
    """Parses `count` process records of `length` bytes each. Tries the longer record if the PIDs are impossible."""

    def records(step: int) -> list[tuple[int, int]]:
        return [_RECORD_START.unpack_from(data, position * step) for position in range(count)]

    def with_valid_pids(found: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [(pid, size) for pid, size in found if 0 < pid <= _LARGEST_PID]

    found = with_valid_pids(records(length))
    if len(found) < count and len(longer := with_valid_pids(records(_LONG_RECORD))) == count:
        found = longer
    processes: Processes = {}
    for pid, size in found:
        processes[pid] = (processes.get(pid) or 0) + size if size < _LARGEST_MEMORY else None
    return processes


def _processes(device: NvmlDevice, kind: str) -> Processes | None:
    """Returns the processes of one kind, such as "Compute", or None if the driver can't list them."""
    capacity = 16
    versions = list(_VERSIONS)
    while versions:
        suffix, length = versions[0]
        count, buffer = ctypes.c_uint(capacity), (ctypes.c_char * (capacity * _LONG_RECORD))()
        try:
            if device.fill(f"nvmlDeviceGet{kind}RunningProcesses{suffix}", ctypes.byref(count), buffer):
                return parse_processes(buffer.raw, min(count.value, capacity), length) if count.value else {}
            del versions[0]
        except NvmlRefused as refusal:
            if refusal.code != pynvml.NVML_ERROR_INSUFFICIENT_SIZE or capacity >= _MAX_PROCESSES:
                raise
            capacity *= 4
    return None


def _memory(device: NvmlDevice) -> Memory | None:
    """Returns the device's memory sizes, or None if the driver gives none or impossible ones."""
    answer = device.ask("nvmlDeviceGetMemoryInfo", pynvml.nvmlMemory_v2)
    reserved = None if answer is None else answer.reserved
    if answer is None and (answer := device.ask("nvmlDeviceGetMemoryInfo")) is None:
        return None
    total, used, free = answer.total, answer.used, answer.free
    if _LARGEST_MEMORY < free < 2**64 - 1:  # on an overfull GPU, the free size goes below zero and wraps around
        free = 0
    if reserved is not None:  # nvml.h says that "used" includes reserved memory, but real drivers leave it out
        used = max(0, min(used, total - free - reserved))
    if not total or max(total, used, free, reserved or 0) >= _LARGEST_MEMORY:
        return None
    return {"total": total, "used": used, "free": free, "reserved": reserved}


def _processes_or_empty(device: NvmlDevice, kind: str) -> Processes:
    """Returns the graphics or MPS processes, or none if the call fails.

    An error is ignored, because these lists only add detail to what the compute list and the used memory show.
    """
    try:
        return _processes(device, kind) or {}
    except NvmlRefused:
        return {}


class UsageReader:
    """Reads the usage of one GPU or MIG instance at each poll.

    Every graphics or MPS process holds memory. So those two lists are normally read again only when the compute
    processes change, or when the amount of memory used outside the compute processes changes.
    """

    def __init__(self, device: NvmlDevice) -> None:
        self._device = device
        self._graphics: Processes = {}
        self._mps_clients: Processes = {}
        self._os_managed = False
        self._last_seen: object = None

    def read(self, everything: bool) -> Usage:
        """Returns the current usage. With `everything`, nothing is reused from earlier polls."""
        device = self._device
        if everything or self._last_seen is None:
            numa_node = optional(device.number, "nvmlDeviceGetNumaNodeId")
            self._os_managed = numa_node is not None and 0 <= numa_node < _MAX_NUMA_NODES
        compute, memory = _processes(device, "Compute"), _memory(device)
        seen = (list(compute), memory["used"] - sum(filter(None, compute.values()))) if memory and compute else memory
        # The lists are always read while there are MPS clients, because a client may replace another of the same size.
        if everything or seen != self._last_seen or self._mps_clients or self._os_managed or not memory:
            self._graphics, self._mps_clients = (
                _processes_or_empty(device, "Graphics"),
                _processes_or_empty(device, "MPSCompute"),
            )
        self._last_seen = seen or ()
        return {
            "processes": None if compute is None else list((self._mps_clients | compute).items()),
            "graphics": list(self._graphics.items()),
            "memory": memory,
            "os_managed": self._os_managed,
            "mode": device.number("nvmlDeviceGetComputeMode"),
        }
