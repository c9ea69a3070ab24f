"""The compute pass, which checks the results and the speed of the floating-point units, and checks shared memory.

From time to time, the known answers are checked and each unit is timed alone. In between, the fp32 and tensor units run
together while memory is read, so that the GPU draws as much power as possible.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from ctypes import c_uint32, c_uint64, c_void_p

from gpu_health.children.probe.cuda import CudaError
from gpu_health.children.stress import cuda, kernels
from gpu_health.children.stress.gpu import GpuContext, PassTimer, Rate
from gpu_health.children.stress.kernels import MATRIX_FORMS, OPERAND_BYTES, OPERATIONS
from gpu_health.children.stress.known_answers import KnownAnswers
from gpu_health.children.stress.measurements import ComputeResult, OddMultiprocessor, Part, Unit, WrongData
from gpu_health.children.stress.memory import MemoryPass
from gpu_health.children.stress.patterns import random_pattern
from gpu_health.children.stress.records import Records

# These make 16 warps on each multiprocessor, which keeps one unit busy and leaves room for the other kernels.
_THREADS, _BLOCKS_PER_MULTIPROCESSOR = 128, 4
# How many seconds one launch should take. That is long enough to make the gaps between launches unimportant, and far
# below the limit of a display's watchdog. The tensor cores draw the most power, so their launch is the longest.
_LAUNCH_SECONDS: dict[Unit, float] = {"fp32": 0.03, "fp64": 0.03, "bf16": 0.04, "tensor": 0.04}
_READING_SHARE = 0.95  # in a combined launch, the memory reads should last this share of the arithmetic's time
_MOST_ROUNDS, _MOST_GROWTH = 2**26, 16
_TOGETHER = 25  # the units are timed alone once in this many combined launches


class ChecksumComparison:
    """Finds the multiprocessors that compute wrong results, from checksums that should all be equal."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._checksums: defaultdict[int, set[int]] = defaultdict(set)
        self._seen: set[int] = set()

    def add(self, records: Iterable[tuple[int, int]]) -> None:
        """Adds records, each of which is a multiprocessor's number and a checksum that it computed."""
        for multiprocessor, checksum in records:
            self._checksums[multiprocessor].add(checksum)
            self._seen.add(checksum)

    def odd(self) -> list[OddMultiprocessor]:
        """Returns the multiprocessors that gave any checksum other than the most common one."""
        if len(self._seen) < 2:
            return []
        # Each multiprocessor votes once for a checksum, however many blocks it ran. In a tie, no checksum is known to
        # be right, so every multiprocessor is reported.
        votes = Counter(checksum for checksums in self._checksums.values() for checksum in checksums)
        (common, most), (_, next_most) = votes.most_common(2)
        right = {common} if most > next_most else set()
        return [
            OddMultiprocessor(number, self._unit, unsteady=len(checksums) > 1)
            for number, checksums in sorted(self._checksums.items())
            if checksums != right
        ]


class UnitLoad:
    """Runs the kernel of one floating-point unit, and collects its speed and its checksums."""

    def __init__(self, gpu: GpuContext, unit: Unit, multiprocessors: int, matrices: int) -> None:
        self._gpu, self.unit, self._matrices = gpu, unit, matrices
        self._kernel, self.stream = gpu.kernel(unit), gpu.new_stream()
        self._blocks, self._threads = multiprocessors * _BLOCKS_PER_MULTIPROCESSOR, min(_THREADS, gpu.max_threads)
        self.records = Records(gpu, self._blocks)
        self._rounds = 1
        self.rate, self.agreement = Rate(), ChecksumComparison(unit)
        self.covered: set[int] = set()  # the multiprocessors that have run this kernel

    def renew_input(self, seed: int) -> None:
        """Gives a kernel of the tensor cores new input matrices.

        With fixed matrices, each multiplier in a tensor core would be tested with only a few pairs of numbers.
        """
        if self.unit in MATRIX_FORMS:
            self._gpu.call("cuMemcpyHtoD_v2", self._matrices, kernels.matrices(self.unit, seed), OPERAND_BYTES)
            self.agreement = ChecksumComparison(self.unit)

    def launch(self, stream: c_void_p | None) -> None:
        arguments = c_uint64(self.records.pointer), c_uint32(self._rounds), c_uint64(self._matrices)
        self._gpu.launch(self._kernel, self._blocks, self._threads, stream, *arguments)

    def collect(self) -> None:
        """Reads the records of the latest launch, and adds their checksums to the comparison."""
        records = self.records.read(self.unit, self._blocks)
        self.agreement.add(records)
        self.covered.update(multiprocessor for multiprocessor, _ in records)

    def time_alone(self, timer: PassTimer) -> None:
        """Measures the unit's speed while nothing else runs.

        It also adjusts the number of rounds, so that a launch takes the wanted time at the GPU's current clock speed.
        """
        wanted = _LAUNCH_SECONDS[self.unit]
        while True:
            self.records.clear()
            with self._gpu.timed() as launch:
                self.launch(None)
            self.collect()
            timer.tick()
            adjusted_rounds = min(math.ceil(self._rounds * min(wanted / launch.seconds, _MOST_GROWTH)), _MOST_ROUNDS)
            if launch.seconds >= 0.75 * wanted or adjusted_rounds == self._rounds or self.agreement.odd():
                break
            self._set_rounds(adjusted_rounds)
        self.rate.add(self._blocks * self._threads * self._rounds * OPERATIONS[self.unit], launch.seconds)
        if launch.seconds > 2 * wanted and adjusted_rounds < self._rounds and not self.agreement.odd():
            self._set_rounds(adjusted_rounds)

    def _set_rounds(self, rounds: int) -> None:
        # Another number of rounds gives another checksum, so the comparison starts again.
        self._rounds, self.agreement = rounds, ChecksumComparison(self.unit)


class ComputePass:
    def __init__(self, gpu: GpuContext) -> None:
        self._gpu = gpu
        self._multiprocessors = gpu.attribute(cuda.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        # All kernels read their input from this one buffer, each in its turn. The tensor unit comes last, so that its
        # matrices stay there for the combined load.
        inputs = gpu.allocate(OPERAND_BYTES)
        units: list[Unit] = ["fp32", "fp64"]
        if _load_bf16(gpu):
            units.append("bf16")
        if gpu.capability >= kernels.FIRST_WITH_TENSOR_CORES:
            units.append("tensor")
        self._loads = [UnitLoad(gpu, unit, self._multiprocessors, inputs) for unit in units]
        self._known = KnownAnswers(gpu, units, self._loads[0].records, inputs)
        # fp64 is left out of the combined load. Most cards have few fp64 units, so it would only displace kernels that
        # draw more power. bf16 is left out because the tensor kernel already keeps the tensor cores busy.
        self._combined_loads = [load for load in self._loads if load.unit in ("fp32", "tensor")]
        self._memory_stream = gpu.new_stream()

    def run(self, memory: MemoryPass, timer: PassTimer) -> tuple[ComputeResult, WrongData | None]:
        """Runs the pass, and returns its result and any wrong data that was found in memory.

        Memory is checked too, because it must keep its contents while the card is at its hottest.
        """
        pattern = random_pattern()
        memory.fill(pattern, timer)
        regions, reads = itertools.cycle(memory.regions), 1

        def read_memory(stream: c_void_p) -> None:
            for region in itertools.islice(regions, reads):
                memory.checker.check(region, pattern, stream)

        work = [*((load.stream, load.launch) for load in self._combined_loads), (self._memory_stream, read_memory)]
        for turn in itertools.count():
            if turn % _TOGETHER == 0:
                self._known.ask()
                for load in self._loads:
                    load.renew_input(seed=turn)
                    load.time_alone(timer)
            # Clear all records before any launch. Clearing uses the null stream, so between two launches it would keep
            # them from running together.
            for load in self._combined_loads:
                load.records.clear()
            *computing, reading = self._gpu.side_by_side(work)
            reads = fitting_reads(reads, reading, max(computing))
            for load in self._combined_loads:
                load.collect()
            timer.tick()
            wrong = memory.checker.findings()
            odd = self._odd()
            if wrong or odd or timer.is_over:
                break
        if not (wrong or odd):
            wrong = memory.check(pattern, timer)
        known = self._known
        covered = known.covered.intersection(*(load.covered for load in self._loads))
        rates = {load.unit: load.rate.per_second for load in self._loads}
        result = ComputeResult(rates, self._multiprocessors, len(covered), odd, dict(known.asked), known.shared_bytes)
        return result, wrong

    def _odd(self) -> tuple[OddMultiprocessor, ...]:
        """Returns the multiprocessors that were wrong. A known answer overrules the majority, which may be wrong."""
        by_majority: dict[Part, list[OddMultiprocessor]] = {load.unit: load.agreement.odd() for load in self._loads}
        return tuple(itertools.chain(*(by_majority | self._known.odd).values()))


def _load_bf16(gpu: GpuContext) -> bool:
    """Loads the kernel for BF16. Returns False if the GPU or the driver is too old for it."""
    if gpu.capability < kernels.FIRST_WITH_BF16:
        return False
    try:
        gpu.load(kernels.BF16_TRIAL)
    except CudaError as error:
        if error.code in (cuda.CUDA_ERROR_INVALID_PTX, cuda.CUDA_ERROR_UNSUPPORTED_PTX_VERSION):
            return False
        raise
    gpu.load(kernels.bf16_source())
    return True


def fitting_reads(reads: int, reading: float, computing: float) -> int:
    """Returns how many regions to read in the next launch, from the seconds that reading and computing last took.

    Memory draws much of a card's power, so the reading should last nearly as long as the arithmetic. The speed of
    reading during arithmetic depends on the card, so the number has to be adjusted while the pass runs.
    """
    return math.ceil(reads * min(2, _READING_SHARE * computing / reading))
