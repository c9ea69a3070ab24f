"""Loads NVML and CUDA for the kit's child processes. In a rehearsal, loads the simulator's libraries instead."""

import ctypes
import os
from types import SimpleNamespace

from gpu_health.simulator.world import FOLDER_VARIABLE

_NVML_LIBRARY_NOT_FOUND = 12


def is_rehearsal() -> bool:
    """Returns whether the kit is running on the simulator instead of a real driver."""
    return FOLDER_VARIABLE in os.environ


def _load(name: str, if_missing: object) -> object:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return if_missing


def nvml() -> object:
    if is_rehearsal():
        from gpu_health.simulator.nvml_library import NvmlLibrary

        return NvmlLibrary()
    return _load("libnvidia-ml.so.1", SimpleNamespace(nvmlInitWithFlags=lambda _: _NVML_LIBRARY_NOT_FOUND))


def cuda() -> object:
    """Returns the CUDA library for a probe."""
    if is_rehearsal():
        from gpu_health.simulator.cuda_library import CudaLibrary

        return CudaLibrary()
    return _load("libcuda.so.1", object())
