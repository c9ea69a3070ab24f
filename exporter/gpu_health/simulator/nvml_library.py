"""A simulated libnvidia-ml.so.1. The worker puts it in `pynvml.nvmlLib` in place of the real library."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import time
from collections.abc import Callable
from typing import Any

import pynvml

from gpu_health.simulator import nvml_readings, world
from gpu_health.simulator.nvml_readings import NOT_SUPPORTED, number, out
from gpu_health.simulator.world import MIB, Gpu, World

_MIG_SLOTS = 7
_MODES = {"default": 0, "prohibited": 2, "exclusive_process": 3}
# A function whose name contains one of these keys exists only from the given driver version onwards.
_FIRST_DRIVER = {
    "Mig": 450,
    "RemappedRows": 450,
    "EventSetWait_v2": 450,
    "RunningProcesses_v2": 450,
    "MPSCompute": 470,
    "Features_v4": 470,
    "RunningProcesses_v3": 510,
    "MemoryInfo_v2": 510,
    "Gpm": 525,
    "FabricInfo": 525,
    "ClocksEventReasons": 535,
    "SramEcc": 535,
    "FabricInfoV": 550,
    "TemperatureV": 570,
    "MarginTemperature": 570,
    "Unrepairable": 580,
    "RepairStatus": 580,
}
# The name prefixes of the functions whose first argument is a device handle. `_TAKE_NONE` lists the exceptions.
_TAKE_A_DEVICE = ("nvmlDevice", "nvmlGpmQueryDevice", "nvmlGpmSampleGet", "nvmlGpmMigSampleGet")
_TAKE_NONE = ("nvmlDeviceGetCount", "nvmlDeviceGetHandleBy")


def _set_text(buffer: Any, text: str) -> None:
    buffer.value = text.encode(errors="surrogateescape")


def _set_handle(reference: Any, slot: int, instance: int | None = None) -> None:
    """Writes a handle that encodes the GPU's slot and, in its lowest byte, the MIG instance."""
    ctypes.c_void_p.from_buffer(out(reference)).value = (slot + 1) << 8 | (0 if instance is None else instance + 1)


class NvmlLibrary:
    """Answers NVML calls from the state of the simulated node.

    A call such as nvmlDeviceGetName goes to the method `_GetName`. Calls without a method go to `nvml_readings`.
    """

    def __init__(self) -> None:
        self._world = World()
        self._driver = [int(part) for part in self._world.node["driver"].split(".")]
        self._watched: set[int] = set()
        self._events_read = 0

    def __getattr__(self, symbol: str) -> Callable[..., Any]:
        too_new = any(part in symbol and self._driver[0] < first for part, first in _FIRST_DRIVER.items())
        if too_new or not symbol.startswith("nvml"):
            raise AttributeError(symbol)
        on_device = symbol.startswith(_TAKE_A_DEVICE) and not symbol.startswith(_TAKE_NONE)
        name = symbol.removeprefix("nvml").removeprefix("Device")
        method = getattr(type(self), f"_{name}", None) or getattr(type(self), f"_{name.partition('_')[0]}", None)

        def call(*arguments: Any) -> int:
            if not on_device:
                if fault := symbol != "nvmlSystemGetNVMLVersion" and self._world.fault(None, symbol, "nvml"):
                    return fault
                return (method(self, *arguments) if method else nvml_readings.without_device(name, *arguments)) or 0
            handle = ctypes.cast(arguments[0], ctypes.c_void_p).value or 0
            slot, instance = (handle >> 8) - 1, (handle & 0xFF) - 1 if handle & 0xFF else None
            if fault := self._world.fault(slot, symbol, "nvml"):
                return fault
            node = self._world.node
            gpu = node["gpus"][slot]
            if "RunningProcesses" in name:
                return self._processes(gpu, instance, name, *arguments[1:])
            if method:
                return method(self, gpu, instance, *arguments[1:]) or 0
            if instance is not None:
                return NOT_SUPPORTED
            return nvml_readings.answer(name, gpu, node, *arguments[1:])

        function = (lambda _: b"simulated error") if symbol == "nvmlErrorString" else call
        setattr(self, symbol, functools.partial(function))  # pynvml sets attributes on each function that it gets
        return getattr(self, symbol)  # type: ignore[no-any-return]

    # Calls that take no device

    def _InitWithFlags(self, flags: object) -> None:
        self._world.note("nvml_open")

    def _Shutdown(self) -> None:
        self._world.note("nvml_close")

    def _SystemGetDriverVersion(self, buffer: Any, capacity: object) -> None:
        _set_text(buffer, self._world.node["driver"])

    def _SystemGetNVMLVersion(self, buffer: Any, capacity: object) -> None:
        _set_text(buffer, f"13.{self._world.node['library'] or self._world.node['driver']}")

    def _SystemGetCudaDriverVersion(self, version: Any) -> None:
        out(version).value = self._world.node["cuda"]

    def _GetCount(self, count: Any) -> None:
        out(count).value = len(self._world.listed())

    def _GetHandleByIndex(self, index: Any, handle: Any) -> int:
        for gpu in self._world.listed()[number(index) :][:1]:
            _set_handle(handle, gpu["slot"])
            return self._world.fault(gpu["slot"], "nvmlDeviceGetHandleByIndex", "nvml")
        return int(pynvml.NVML_ERROR_INVALID_ARGUMENT)

    # Identity and modes

    def _GetUUID(self, gpu: Gpu, instance: int | None, buffer: Any, capacity: object) -> None:
        _set_text(buffer, world.uuid(gpu, instance if self._driver[0] >= 470 else None))

    def _GetName(self, gpu: Gpu, instance: int | None, buffer: Any, capacity: object) -> None:
        _set_text(buffer, gpu["name"] + ("" if instance is None else " MIG 1g.10gb"))

    def _GetSerial(self, gpu: Gpu, instance: int | None, buffer: Any, capacity: object) -> None:
        _set_text(buffer, gpu["serial"])

    def _GetVbiosVersion(self, gpu: Gpu, instance: int | None, buffer: Any, capacity: object) -> None:
        _set_text(buffer, "96.00.74.00.01")

    def _GetBoardPartNumber(self, gpu: Gpu, instance: int | None, buffer: Any, capacity: object) -> None:
        _set_text(buffer, "692-2G520-0200-000")

    def _GetIndex(self, gpu: Gpu, instance: int | None, index: Any) -> None:
        out(index).value = [each["slot"] for each in self._world.listed()].index(gpu["slot"])

    def _GetMinorNumber(self, gpu: Gpu, instance: int | None, minor: Any) -> None:
        out(minor).value = gpu["minor"]

    def _GetPciInfo(self, gpu: Gpu, instance: int | None, info: Any) -> None:
        domain, bus, _ = gpu["address"].split(":")
        out(info).domain, out(info).bus = int(domain, 16), int(bus, 16)
        out(info).busId = gpu["address"].upper().rjust(16, "0")

    def _GetComputeMode(self, gpu: Gpu, instance: int | None, mode: Any) -> None:
        out(mode).value = _MODES[gpu["mode"]]

    def _GetMigMode(self, gpu: Gpu, instance: int | None, current: Any, pending: Any) -> None:
        out(current).value = gpu["mig"]
        out(pending).value = gpu["mig"] if gpu["mig_pending"] is None else gpu["mig_pending"]

    def _GetMaxMigDeviceCount(self, gpu: Gpu, instance: int | None, count: Any) -> None:
        out(count).value = _MIG_SLOTS

    def _GetMigDeviceHandleByIndex(self, gpu: Gpu, _: int | None, index: Any, handle: Any) -> int:
        instance = number(index) - (_MIG_SLOTS - len(world.instances(gpu)))  # the first slots are the empty ones
        if instance < 0:
            return int(pynvml.NVML_ERROR_NOT_FOUND)
        _set_handle(handle, gpu["slot"], instance)
        return 0

    def _GetGpuInstanceId(self, gpu: Gpu, instance: int, answer: Any) -> None:
        out(answer).value = 7 + instance

    def _GetGpuInstanceById(self, gpu: Gpu, _: int | None, gpu_instance: Any, handle: Any) -> None:
        _set_handle(handle, gpu["slot"], number(gpu_instance) - 7)

    def _GpuInstanceGetInfo(self, handle: Any, info: Any) -> None:
        instance = ((ctypes.cast(handle, ctypes.c_void_p).value or 0) & 0xFF) - 1
        # As on a real card, the instances do not lie in memory in the order of their IDs.
        out(info).placement.start, out(info).placement.size = (instance + 4) % _MIG_SLOTS, 1

    def _GetComputeInstanceId(self, gpu: Gpu, instance: int, answer: Any) -> None:
        out(answer).value = 0

    # Memory and processes

    def _GetMemoryInfo(self, gpu: Gpu, instance: int | None, memory: Any) -> None:
        total, reserved, used = self._world.memory(gpu, instance)
        memory = out(memory)
        memory.total, memory.free, memory.used = total, max(0, total - reserved - used), used + reserved
        if hasattr(memory, "reserved"):
            memory.used, memory.reserved = used, reserved

    def _processes(self, gpu: Gpu, instance: int | None, name: str, count: Any, buffer: Any) -> int:
        lists = {"GetCompute": self._world.clients(gpu, instance), "GetGraphics": gpu["graphics"]}
        clients = lists.get(name.partition("Running")[0], ())
        capacity, out(count).value = out(count).value, len(clients)
        if len(clients) > capacity:
            return int(pynvml.NVML_ERROR_INSUFFICIENT_SIZE)
        length = 16 if "_v" not in name else 32 if [535, 43] <= self._driver < [535, 98] else 24
        for position, (pid, mib, _) in enumerate(clients):
            size = 2**64 - 1 if gpu["hides_process_memory"] else mib * MIB
            struct.pack_into("I4xQ", buffer, position * length, pid, size)
        return 0

    # Xid events. Each line of the file `events` holds a GPU's slot and an Xid number.

    def _EventSetCreate(self, event_set: Any) -> None:
        self._events_read = os.path.getsize(f"{self._world.folder}/events")
        _set_handle(event_set, 0)

    def _RegisterEvents(self, gpu: Gpu, instance: int | None, kinds: object, event_set: object) -> None:
        self._watched.add(gpu["slot"])
        self._world.note("events", gpu=gpu["slot"])

    def _EventSetWait(self, event_set: object, event: Any, milliseconds: Any) -> int:
        deadline = time.monotonic() + number(milliseconds) / 1000
        with open(f"{self._world.folder}/events", "rb", buffering=0) as file:
            while True:
                line, complete, _ = os.pread(file.fileno(), 64, self._events_read).partition(b"\n")
                if not complete:
                    if time.monotonic() >= deadline:
                        return int(pynvml.NVML_ERROR_TIMEOUT)
                    time.sleep(0.1)
                    continue
                self._events_read += len(line) + 1
                slot, xid = map(int, line.split())
                if slot in self._watched:
                    _set_handle(out(event).device, slot)
                    out(event).eventType, out(event).eventData = pynvml.nvmlEventTypeXidCriticalError, xid
                    return 0
