"""The memory pass: nearly all that is free, written whole and then checked whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gpu_health.children.probe.cuda import CudaError
from gpu_health.children.stress import cuda
from gpu_health.children.stress.gpu import GpuContext, PassCannotRun, PassTimer, Rate
from gpu_health.children.stress.measurements import MemoryResult, WrongData
from gpu_health.children.stress.patterns import OWN_ADDRESS, STRIPES, Checker, Pattern, Region, noise

_SHARE = 0.97  # the driver needs a little for itself
_SHARE_OF_THE_HOSTS = 0.5
_FEWEST_CHUNKS = 32  # so that the remainder is at most 3%
_LARGEST_CHUNK = 2**30  # one launch: some milliseconds
_BATCH = 16  # launches between two waits


class MemoryBudget(NamedTuple):
    free: int
    chunk: int  # bytes in each allocation
    chunks: int
    capped: bool


def budget(free: int, cap: int | None, integrated: bool, tile: int) -> MemoryBudget:
    most = int(free * _SHARE)
    allowed = min(int(free * _SHARE_OF_THE_HOSTS) if integrated else most, most if cap is None else cap)
    chunk = tile
    while chunk < _LARGEST_CHUNK and 2 * chunk * _FEWEST_CHUNKS <= allowed:
        chunk *= 2
    if allowed < 2 * chunk:
        raise PassCannotRun(f"only {max(allowed, 0)} bytes of its memory may be used, which is too little to test")
    return MemoryBudget(free, chunk, allowed // chunk, allowed < most)


def budget_of(gpu: GpuContext, cap: int | None, tile: int) -> MemoryBudget:
    return budget(gpu.free_bytes(), cap, bool(gpu.attribute(cuda.CU_DEVICE_ATTRIBUTE_INTEGRATED)), tile)


class MemoryPass:
    def __init__(self, gpu: GpuContext, checker: Checker, budget: MemoryBudget, pace: PassTimer) -> None:
        self._gpu, self.checker, self._budget = gpu, checker, budget
        self.rate, self._copy_rate = Rate(), Rate()
        self.regions: list[Region] = []
        try:
            for number in range(budget.chunks):
                self.regions.append(Region(gpu.allocate(budget.chunk), budget.chunk, number * budget.chunk))
                pace.tick()
        except CudaError as error:  # not all that is free can always be had; the result says how much was
            if error.code != cuda.CUDA_ERROR_OUT_OF_MEMORY or len(self.regions) < 2:
                raise

    def run(self, pace: PassTimer) -> MemoryResult:
        self.checker.prove_itself(self.regions[0])
        while True:
            for pattern in (OWN_ADDRESS, STRIPES, noise()):
                if wrong := self._try(pattern, pace) or self._try(pattern.complement(), pace):
                    self._time_copies()
                    return self.result(wrong)
            self._time_copies()
            if pace.is_over:
                return self.result(None)

    def result(self, wrong: WrongData | None) -> MemoryResult:
        free, chunk, _, capped = self._budget
        return MemoryResult(
            free, chunk * len(self.regions), capped, self.rate.per_second, self._copy_rate.per_second, wrong
        )

    def fill(self, pattern: Pattern, pace: PassTimer) -> None:
        self._sweep(self.checker.fill, pattern, pace)

    def check(self, pattern: Pattern, pace: PassTimer) -> WrongData | None:
        self._sweep(self.checker.check, pattern, pace)
        return self.checker.findings()

    def _try(self, pattern: Pattern, pace: PassTimer) -> WrongData | None:
        """All is written before any is read. So a write that lands elsewhere shows, and no cache holds the answer."""
        seconds = self._sweep(self.checker.fill, pattern, pace) + self._sweep(self.checker.check, pattern, pace)
        self.rate.add(2 * self._budget.chunk * len(self.regions), seconds)
        return self.checker.findings()

    def _sweep(self, launch: Callable[[Region, Pattern], None], pattern: Pattern, pace: PassTimer) -> float:
        seconds = 0.0
        for first in range(0, len(self.regions), _BATCH):
            with self._gpu.timed() as batch:
                for region in self.regions[first : first + _BATCH]:
                    launch(region, pattern)
            seconds += batch.seconds
            pace.tick()
        return seconds

    def _time_copies(self) -> None:
        pairs = list(zip(self.regions[::2], self.regions[1::2], strict=False))[:_BATCH]
        with self._gpu.timed() as batch:
            for source, destination in pairs:
                self._gpu.call("cuMemcpyDtoDAsync_v2", destination.pointer, source.pointer, source.size, None)
        self._copy_rate.add(2 * self._budget.chunk * len(pairs), batch.seconds)
