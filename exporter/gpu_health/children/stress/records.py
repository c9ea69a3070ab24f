"""The GPU memory in which each block of a compute kernel leaves its multiprocessor's number and its checksum."""

from __future__ import annotations

from gpu_health.children.stress.gpu import GpuContext, PassCannotRun
from gpu_health.children.stress.kernels import RECORD


class Records:
    def __init__(self, gpu: GpuContext, blocks: int) -> None:
        self._gpu, self.blocks = gpu, blocks
        self.pointer = gpu.allocate(blocks * RECORD.size)

    def clear(self) -> None:
        """Clears the records. This is needed before each launch, because the threads add to the checksums."""
        self._gpu.zero(self.pointer, self.blocks * RECORD.size)

    def read(self, test: str, blocks: int) -> list[tuple[int, int]]:
        """Returns the multiprocessor and the checksum of each block in the latest launch, which had this many."""
        records = list(RECORD.iter_unpack(self._gpu.read(self.pointer, blocks * RECORD.size)))
        if not any(map(any, records)):
            raise PassCannotRun(f"the {test} test ran on the GPU but left no results")
        return records
