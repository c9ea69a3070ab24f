"""Reads who uses a GPU or MIG instance: its processes, its memory and its compute mode."""

from __future__ import annotations

import ctypes
import struct
from typing import TYPE_CHECKING

import pynvml

from gpu_health.children.nvml.calls import NvmlDevice, NvmlRefused, optional

if TYPE_CHECKING:
    from gpu_health.children.nvml.protocol import Memory, Usage

_LARGEST_PID = 2**22
_LARGEST_MEMORY = 2**50  # all ones means "not available"
_MAX_PROCESSES = 16384
_MAX_NUMA_NODES = 1024
# pynvml only knows the newest symbol. Each record starts with a pid and a size, but they differ in length.
_VERSIONS = (("_v3", 24), ("_v2", 24), ("", 16))
_LONG_RECORD = 32  # what drivers 535.43 to 535.86 write in place of 24
_RECORD_START = struct.Struct("I4xQ")

Processes = dict[int, int | None]  # pid: bytes


def parse_processes(data: bytes, count: int, length: int) -> Processes:
    def records(step: int) -> list[tuple[int, int]]:
        return [_RECORD_START.unpack_from(data, place * step) for place in range(count)]

    def sensible(found: list[tuple[int, int]]) -> list[tuple[int, int]]:
        return [(pid, size) for pid, size in found if 0 < pid <= _LARGEST_PID]

    found = sensible(records(length))
    if len(found) < count and len(longer := sensible(records(_LONG_RECORD))) == count:
        found = longer
    processes: Processes = {}
    for pid, size in found:
        processes[pid] = (processes.get(pid) or 0) + size if size < _LARGEST_MEMORY else None
    return processes


def _processes(device: NvmlDevice, kind: str) -> Processes | None:
    room = 16
    versions = list(_VERSIONS)
    while versions:
        suffix, length = versions[0]
        count, buffer = ctypes.c_uint(room), (ctypes.c_char * (room * _LONG_RECORD))()
        try:
            if device.fill(f"nvmlDeviceGet{kind}RunningProcesses{suffix}", ctypes.byref(count), buffer):
                return parse_processes(buffer.raw, min(count.value, room), length) if count.value else {}
            del versions[0]
        except NvmlRefused as refusal:
            if refusal.code != pynvml.NVML_ERROR_INSUFFICIENT_SIZE or room >= _MAX_PROCESSES:
                raise
            room *= 4
    return None


def _memory(device: NvmlDevice) -> Memory | None:
    answer = device.ask("nvmlDeviceGetMemoryInfo", pynvml.nvmlMemory_v2)
    reserved = None if answer is None else answer.reserved
    if answer is None and (answer := device.ask("nvmlDeviceGetMemoryInfo")) is None:
        return None
    total, used, free = answer.total, answer.used, answer.free
    if _LARGEST_MEMORY < free < 2**64 - 1:  # it wraps below zero on an overfull GPU
        free = 0
    if reserved is not None:  # nvml.h says that "used" includes the reserve; drivers are seen to leave it out
        used = max(0, min(used, total - free - reserved))
    if not total or max(total, used, free, reserved or 0) >= _LARGEST_MEMORY:
        return None
    return {"total": total, "used": used, "free": free, "reserved": reserved}


def _list_of(device: NvmlDevice, kind: str) -> Processes:
    """Graphics and MPS lists only add to what the compute list and the memory already show."""
    try:
        return _processes(device, kind) or {}
    except NvmlRefused:
        return {}


class UsageReader:
    """Follows one GPU or instance.

    A process in the graphics or MPS list holds memory. So those lists can't have changed while the compute
    processes are the same, and so is the memory that they don't hold.
    """

    def __init__(self, device: NvmlDevice) -> None:
        self._device = device
        self._graphics: Processes = {}
        self._mps_clients: Processes = {}
        self._os_managed = False
        self._last_seen: object = None

    def read(self, everything: bool) -> Usage:
        device = self._device
        if everything or self._last_seen is None:
            numa_node = optional(device.number, "nvmlDeviceGetNumaNodeId")
            self._os_managed = numa_node is not None and 0 <= numa_node < _MAX_NUMA_NODES
        compute, memory = _processes(device, "Compute"), _memory(device)
        seen = (list(compute), memory["used"] - sum(filter(None, compute.values()))) if memory and compute else memory
        # One MPS client may take the place of another of the same size.
        if everything or seen != self._last_seen or self._mps_clients or self._os_managed or not memory:
            self._graphics, self._mps_clients = _list_of(device, "Graphics"), _list_of(device, "MPSCompute")
        self._last_seen = seen or ()
        return {
            "processes": None if compute is None else list((self._mps_clients | compute).items()),
            "graphics": list(self._graphics.items()),
            "memory": memory,
            "os_managed": self._os_managed,
            "mode": device.number("nvmlDeviceGetComputeMode"),
        }
