"""A simulated libcuda.so.1 for probes, made of C callbacks.

It runs no PTX, and computes the probe's result in Python.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Callable
from typing import Any

from gpu_health.children.probe import cuda, ptx
from gpu_health.simulator import world
from gpu_health.simulator.world import CONTEXT_MIB, MIB, Gpu, World

ERRORS = {
    2: b"CUDA_ERROR_OUT_OF_MEMORY",
    3: b"CUDA_ERROR_NOT_INITIALIZED",
    34: b"CUDA_ERROR_STUB_LIBRARY",
    46: b"CUDA_ERROR_DEVICE_UNAVAILABLE",
    100: b"CUDA_ERROR_NO_DEVICE",
    101: b"CUDA_ERROR_INVALID_DEVICE",
    214: b"CUDA_ERROR_ECC_UNCORRECTABLE",
    218: b"CUDA_ERROR_INVALID_PTX",
    221: b"CUDA_ERROR_JIT_COMPILER_NOT_FOUND",
    222: b"CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    700: b"CUDA_ERROR_ILLEGAL_ADDRESS",
    719: b"CUDA_ERROR_LAUNCH_FAILED",
    801: b"CUDA_ERROR_NOT_SUPPORTED",
    802: b"CUDA_ERROR_SYSTEM_NOT_READY",
    803: b"CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
    805: b"CUDA_ERROR_MPS_CONNECTION_FAILED",
    999: b"CUDA_ERROR_UNKNOWN",
}
_MODES = {"default": 0, "prohibited": 2, "exclusive_process": 3}
_DEVICE_ADDRESS = 0x7F00_0000_0000

Visible = tuple[int, int | None]  # a GPU's slot, and the number of its MIG instance if there is one


class CudaLibrary:
    """Answers CUDA calls from the state of the simulated node. A call such as cuInit goes to the method `_cuInit`."""

    def __init__(self) -> None:
        self._world = World()
        self._visible: list[Visible] = []
        self._current: Visible | None = None
        self._context = -1
        self._memory = ctypes.create_string_buffer(0)
        for symbol, parameters in cuda.PROTOTYPES.items():
            if symbol != "cuDeviceGetUuid_v2" or int(self._world.node["driver"].split(".")[0]) >= 470:
                setattr(self, symbol, ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(self._guarded(symbol)))

    def _guarded(self, symbol: str) -> Callable[..., int]:
        """Returns the function for a CUDA call, wrapped so that it simulates faults and never raises an exception."""

        def call(*arguments: object) -> int:
            try:  # an exception can't pass through a C callback, and the call would seem to succeed
                fault = self._world.fault(self._current[0], symbol, "cuda") if self._current else 0
                if fault and symbol != "cuGetErrorName":
                    return fault
                return getattr(self, f"_{symbol}")(*arguments) or 0
            except Exception:
                return 999

        return call

    def _gpu(self, slot: int) -> Gpu:
        return self._world.node["gpus"][slot]  # type: ignore[no-any-return]

    def _selected_devices(self) -> list[Visible] | None:
        """Returns the devices that CUDA_VISIBLE_DEVICES selects, or None if it names a device twice."""
        gpus = self._world.listed()
        if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            gpus.sort(key=lambda gpu: gpu["speed_rank"])
        if (mask := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return [(gpu["slot"], None) for gpu in gpus]
        names = {world.uuid(gpu, each): (gpu["slot"], each) for gpu in gpus for each in (None, *world.instances(gpu))}
        for gpu in gpus:  # drivers before 470 know only this form of a MIG instance's name
            names |= {f"MIG-{gpu['uuid']}/{7 + each}/0": (gpu["slot"], each) for each in world.instances(gpu)}
        by_name = mask.startswith(("GPU-", "MIG-"))
        chosen: list[Visible] = []
        for entry in mask.split(","):
            if by_name:
                found = [device for name, device in names.items() if len(entry) > 4 and name.startswith(entry)]
            else:
                number = re.match(r"\s*\+?(\d+)", entry)
                found = [(gpu["slot"], None) for gpu in gpus[int(number[1]) :][:1]] if number else []
            if len(found) != 1:
                break
            if found[0] in chosen:
                return None
            chosen += found
        return chosen

    def _cuInit(self, flags: int) -> int:
        has_pipe = os.path.exists(f"{os.environ.get('CUDA_MPS_PIPE_DIRECTORY')}/control")
        # Only a client of the MPS daemon gets this fault.
        if has_pipe and (fault := self._world.fault(None, "mps", "mps")):
            return fault
        self._world.note("cuda_init", environment={k: v for k, v in os.environ.items() if k.startswith("CUDA_")})
        if (selected := self._selected_devices()) is None:
            return 101
        for slot, instance in selected:
            gpu = self._gpu(slot)
            if gpu["hidden_from_cuda"] or (gpu["mig"] and not gpu["instances"] and not gpu["empty_mig_is_listed"]):
                continue
            if world.instances(gpu):  # when a MIG instance is visible, CUDA shows no other device
                self._visible = [(slot, instance or 0)]
                break
            self._visible.append((slot, None))
        slots: list[int | None] = [slot for slot, _ in self._visible]
        faults = (self._world.fault(slot, "cuInit", "cuda") for slot in slots or [None])
        return next(filter(None, faults), 0 if self._visible else 100)

    def _cuGetErrorName(self, code: int, name: Any) -> int:
        name[0] = ERRORS.get(code)
        return 0 if code in ERRORS else 1

    def _cuDeviceGetCount(self, count: Any) -> None:
        self._world.note("cuda_started")
        count[0] = len(self._visible)

    def _cuDeviceGet(self, device: Any, ordinal: int) -> None:
        device[0] = ordinal

    def _cuDeviceGetAttribute(self, value: Any, attribute: int, device: int) -> None:
        mode = _MODES[self._gpu(self._visible[device][0])["mode"]]
        answers = {
            cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: mode,
            cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: 9,
        }
        value[0] = answers.get(attribute, 0)

    def _cuDeviceGetUuid(self, buffer: int, device: int, with_instance: bool = False) -> None:
        slot, instance = self._visible[device]
        text = world.uuid(self._gpu(slot), instance if with_instance else None)
        ctypes.memmove(buffer, bytes.fromhex(text[4:].replace("-", "")), 16)

    def _cuDeviceGetUuid_v2(self, buffer: int, device: int) -> None:
        self._cuDeviceGetUuid(buffer, device, with_instance=True)

    def _cuCtxCreate_v2(self, context: Any, flags: int, device: int) -> int:
        slot, instance = self._visible[device]
        self._world.note("context", gpu=slot, instance=instance)
        if fault := self._world.fault(slot, "cuCtxCreate", "cuda"):
            return fault
        gpu = self._gpu(slot)
        taken = gpu["mode"] == "exclusive_process" and (self._world.clients(gpu, instance) or gpu["leaked_mib"])
        if taken or gpu["mode"] == "prohibited" or (gpu["mig"] and instance is None):
            return 46
        total, reserved, used = self._world.memory(gpu, instance)
        if total - reserved - used < CONTEXT_MIB * MIB:
            return 2
        self._context, self._current = self._world.hold_context(gpu, instance), (slot, instance)
        context[0] = 1
        return 0

    def _cuCtxDestroy_v2(self, context: int) -> None:
        with contextlib.suppress(OSError):
            os.close(self._context)
        self._current = None

    def _cuCtxSynchronize(self) -> None:
        """Does nothing, because a simulated launch has already finished when it returns."""

    def _cuMemAlloc_v2(self, address: Any, size: int) -> int:
        self._world.note("alloc", bytes=size)
        self._memory = ctypes.create_string_buffer(size)
        address[0] = _DEVICE_ADDRESS
        return 0

    def _cuMemcpyHtoD_v2(self, address: int, source: int, size: int) -> None:
        ctypes.memmove(self._memory, source, size)

    def _cuMemcpyDtoH_v2(self, destination: int, address: int, size: int) -> None:
        ctypes.memmove(destination, self._memory, size)

    def _cuModuleLoadData(self, module: Any, image: int) -> int:
        version = float(ctypes.string_at(image).split()[1])
        module[0] = 1
        return 222 if version > self._world.node["newest_ptx"] else 0

    def _cuModuleGetFunction(self, function: Any, module: int, name: bytes) -> None:
        function[0] = 1

    def _cuLaunchKernel(self, *arguments: Any) -> int:
        if not self._current:
            return 201
        slot, instance = self._current
        self._world.note("launch", gpu=slot, instance=instance)
        seed = ctypes.c_uint32.from_address(arguments[9][1]).value
        words = (ctypes.c_uint32 * ptx.WORDS).from_buffer(self._memory)
        words[:] = [*ptx.expected(words[:], seed)]
        words[-1] ^= self._gpu(slot)["flips_a_bit"]
        return 0
