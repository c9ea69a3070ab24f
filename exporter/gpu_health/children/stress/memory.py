"""The memory pass. It fills nearly all free GPU memory with a pattern, and then checks all of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gpu_health.children.probe.cuda import CudaError
from gpu_health.children.stress import cuda
from gpu_health.children.stress.gpu import GpuContext, PassCannotRun, PassTimer, Rate
from gpu_health.children.stress.measurements import MemoryResult, WrongData
from gpu_health.children.stress.patterns import OWN_ADDRESS, STRIPES, Checker, Pattern, Region, random_pattern

_TESTED_SHARE = 0.97  # the share of free memory that is tested; the driver needs a little for itself
_INTEGRATED_SHARE = 0.5  # the share that is tested on an integrated GPU, which uses the host's memory
_FEWEST_CHUNKS = 32  # with this many chunks, at most 3% of the allowed memory is left over
_LARGEST_CHUNK = 2**30  # bytes; one launch covers one chunk, and takes a few milliseconds at this size
_LAUNCHES_PER_BATCH = 16  # the number of launches that are queued before each wait for the GPU


class MemoryBudget(NamedTuple):
    """How much GPU memory the pass tests, and how that memory is divided into allocations."""

    free: int
    chunk: int  # bytes in each allocation
    chunks: int
    capped: bool  # whether less than the usual share of the free memory is tested


def budget(free: int, cap: int | None, integrated: bool, tile: int) -> MemoryBudget:
    """Returns how much of the free memory to test, and in which chunks. `cap` is an upper limit in bytes."""
    most = int(free * _TESTED_SHARE)
    allowed = min(int(free * _INTEGRATED_SHARE) if integrated else most, most if cap is None else cap)
    chunk = tile
    while chunk < _LARGEST_CHUNK and 2 * chunk * _FEWEST_CHUNKS <= allowed:
        chunk *= 2
    if allowed < 2 * chunk:
        raise PassCannotRun(f"only {max(allowed, 0)} bytes of GPU memory are available, which is too little to test")
    return MemoryBudget(free, chunk, allowed // chunk, allowed < most)


def budget_for_gpu(gpu: GpuContext, cap: int | None, tile: int) -> MemoryBudget:
    return budget(gpu.free_bytes(), cap, bool(gpu.attribute(cuda.CU_DEVICE_ATTRIBUTE_INTEGRATED)), tile)


class MemoryPass:
    def __init__(self, gpu: GpuContext, checker: Checker, budget: MemoryBudget, timer: PassTimer) -> None:
        self._gpu, self.checker, self._budget = gpu, checker, budget
        self.rate, self._copy_rate = Rate(), Rate()
        hertz = 1000 * gpu.attribute(cuda.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)
        # The bus carries data twice in each cycle of the clock.
        self._rated = 2 * hertz * gpu.attribute(cuda.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8
        self.regions: list[Region] = []
        try:
            for number in range(budget.chunks):
                self.regions.append(Region(gpu.allocate(budget.chunk), budget.chunk, number * budget.chunk))
                timer.tick()
        except CudaError as error:  # free memory can't always be allocated; the result says how much was tested
            if error.code != cuda.CUDA_ERROR_OUT_OF_MEMORY or len(self.regions) < 2:
                raise

    def run(self, timer: PassTimer) -> MemoryResult:
        """Tests memory with each pattern and its complement, until the time is over or wrong data is found."""
        self.checker.self_test(self.regions[0])
        while True:
            for pattern in (OWN_ADDRESS, STRIPES, random_pattern()):
                if wrong := self._test_pattern(pattern, timer) or self._test_pattern(pattern.complement(), timer):
                    self._time_copies()
                    return self.result(wrong)
            self._time_copies()
            if timer.is_over:
                return self.result(None)

    def result(self, wrong: WrongData | None) -> MemoryResult:
        free, chunk, _, capped = self._budget
        return MemoryResult(
            free,
            chunk * len(self.regions),
            capped,
            self.rate.per_second,
            self._copy_rate.per_second,
            wrong,
            self._rated,
        )

    def fill(self, pattern: Pattern, timer: PassTimer) -> None:
        self._run_on_all_regions(self.checker.fill, pattern, timer)

    def check(self, pattern: Pattern, timer: PassTimer) -> WrongData | None:
        self._run_on_all_regions(self.checker.check, pattern, timer)
        return self.checker.findings()

    def _test_pattern(self, pattern: Pattern, timer: PassTimer) -> WrongData | None:
        """Writes a pattern to all regions, checks it, and returns any wrong data.

        Everything is written before anything is read. So a write to a wrong address is noticed, and a cache can't hide
        bad memory.
        """
        seconds = self._run_on_all_regions(self.checker.fill, pattern, timer) + self._run_on_all_regions(
            self.checker.check, pattern, timer
        )
        self.rate.add(2 * self._budget.chunk * len(self.regions), seconds)
        return self.checker.findings()

    def _run_on_all_regions(
        self, launch: Callable[[Region, Pattern], None], pattern: Pattern, timer: PassTimer
    ) -> float:
        """Runs a kernel on every region, and returns how many seconds the GPU needed."""
        seconds = 0.0
        for first in range(0, len(self.regions), _LAUNCHES_PER_BATCH):
            with self._gpu.timed() as batch:
                for region in self.regions[first : first + _LAUNCHES_PER_BATCH]:
                    launch(region, pattern)
            seconds += batch.seconds
            timer.tick()
        return seconds

    def _time_copies(self) -> None:
        """Measures the speed of the driver's own copies within the GPU's memory."""
        pairs = list(zip(self.regions[::2], self.regions[1::2], strict=False))[:_LAUNCHES_PER_BATCH]
        with self._gpu.timed() as batch:
            for source, destination in pairs:
                self._gpu.call("cuMemcpyDtoDAsync_v2", destination.pointer, source.pointer, source.size, None)
        self._copy_rate.add(2 * self._budget.chunk * len(pairs), batch.seconds)
