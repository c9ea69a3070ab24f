"""The simulator's CUDA, with what the job needs beyond a probe: allocations that show in the GPU's memory."""

import ctypes
import os
from typing import Any

from gpu_health.simulator.cuda_library import CudaLibrary
from realcard.job import MIB, PROTOTYPES


class JobLibrary(CudaLibrary):
    def __init__(self) -> None:
        super().__init__()
        symbol = "cuMemGetInfo_v2"
        setattr(self, symbol, ctypes.CFUNCTYPE(ctypes.c_int, *PROTOTYPES[symbol])(self._guarded(symbol)))

    def _cuMemGetInfo_v2(self, free: Any, total: Any) -> None:
        assert self._current
        total[0], reserved, used = self._world.memory(self._gpu(self._current[0]), self._current[1])
        free[0] = max(0, total[0] - reserved - used)

    def _cuMemAlloc_v2(self, address: Any, size: int) -> int:
        super()._cuMemAlloc_v2(address, min(size, MIB))  # the simulated kernel touches no more
        os.ftruncate(self._context, os.fstat(self._context).st_size + size // MIB)
        return 0
