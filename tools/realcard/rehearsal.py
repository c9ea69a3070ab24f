"""Extends the simulator's CUDA for the kit's job, so that the job's allocations show in the GPU's used memory."""

import ctypes
import os
from typing import Any

from gpu_health.children.probe import cuda
from gpu_health.simulator.cuda_library import CudaLibrary
from tools.realcard.job import MIB, PROTOTYPES


class JobLibrary(CudaLibrary):
    def __init__(self) -> None:
        super().__init__()
        self._latest_mib = 0
        for symbol in PROTOTYPES.keys() - cuda.PROTOTYPES.keys():
            setattr(self, symbol, ctypes.CFUNCTYPE(ctypes.c_int, *PROTOTYPES[symbol])(self._guarded(symbol)))

    def _cuMemGetInfo_v2(self, free: Any, total: Any) -> None:
        assert self._current
        total[0], reserved, used = self._world.memory(self._gpu(self._current[0]), self._current[1])
        free[0] = max(0, total[0] - reserved - used)

    def _cuMemAlloc_v2(self, address: Any, size: int) -> int:
        super()._cuMemAlloc_v2(address, min(size, MIB))  # The simulated kernel uses at most 1 MiB.
        self._latest_mib = size // MIB
        self._add_used_memory(self._latest_mib)
        return 0

    def _cuMemFree_v2(self, address: int) -> None:
        """Frees the latest allocation, which is the only one that the job ever frees."""
        self._add_used_memory(-self._latest_mib)

    def _add_used_memory(self, mib: int) -> None:
        os.ftruncate(self._context, os.fstat(self._context).st_size + mib)
