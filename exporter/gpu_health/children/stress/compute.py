"""The compute pass. Each unit is timed alone; in between they work together, while memory is read, to draw power.

Which multiprocessors disagree, given checksums that should all be the same.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from ctypes import c_uint32, c_uint64, c_void_p

from gpu_health.children.stress import cuda, kernels
from gpu_health.children.stress.gpu import GpuContext, PassCannotRun, PassTimer, Rate
from gpu_health.children.stress.kernels import OPERAND_BYTES, OPERATIONS, RECORD
from gpu_health.children.stress.measurements import ComputeResult, OddMultiprocessor, Unit, WrongData
from gpu_health.children.stress.memory import MemoryPass
from gpu_health.children.stress.patterns import noise


class ChecksumComparison:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._checksums: defaultdict[int, set[int]] = defaultdict(set)
        self._seen: set[int] = set()

    def add(self, records: Iterable[tuple[int, int]]) -> None:
        """Each is a multiprocessor and a checksum."""
        for multiprocessor, checksum in records:
            self._checksums[multiprocessor].add(checksum)
            self._seen.add(checksum)

    def odd(self) -> list[OddMultiprocessor]:
        if len(self._seen) < 2:
            return []
        # Each multiprocessor has one vote, however many blocks it was given. In a tie nobody is known to be right.
        votes = Counter(checksum for checksums in self._checksums.values() for checksum in checksums)
        (common, most), (_, next_most) = votes.most_common(2)
        right = {common} if most > next_most else set()
        return [
            OddMultiprocessor(number, self._unit, unsteady=len(checksums) > 1)
            for number, checksums in sorted(self._checksums.items())
            if checksums != right
        ]


# Sixteen warps keep a multiprocessor's unit busy, and leave room for the other kernels beside them.
_THREADS, _BLOCKS_PER_MULTIPROCESSOR = 128, 4
# Seconds a launch. The gaps between launches then hardly count, and a display's watchdog is far off.
# The tensor cores draw the most, so the other work is to end before theirs does.
_LAUNCH: dict[Unit, float] = {"fp32": 0.03, "fp64": 0.03, "tensor": 0.04}
_READING_SHARE = 0.95
_MOST_ROUNDS, _MOST_GROWTH = 2**26, 16
_TOGETHER = 25  # launches together, for each time that the units are timed alone


class UnitLoad:
    """One unit's kernel, and what its launches have shown."""

    def __init__(self, gpu: GpuContext, unit: Unit, multiprocessors: int, matrices: int) -> None:
        self._gpu, self.unit, self._matrices = gpu, unit, matrices
        self._kernel, self.stream = gpu.kernel(unit), gpu.new_stream()
        self._blocks, self._threads = multiprocessors * _BLOCKS_PER_MULTIPROCESSOR, min(_THREADS, gpu.most_threads)
        self._records = gpu.allocate(self._blocks * RECORD.size)
        self._rounds = 1
        self.rate, self.agreement = Rate(), ChecksumComparison(unit)
        self.covered: set[int] = set()

    def prepare(self) -> None:
        self._gpu.zero(self._records, self._blocks * RECORD.size)

    def launch(self, stream: c_void_p | None) -> None:
        arguments = c_uint64(self._records), c_uint32(self._rounds), c_uint64(self._matrices)
        self._gpu.launch(self._kernel, self._blocks, self._threads, stream, *arguments)

    def collect(self) -> None:
        records = list(RECORD.iter_unpack(self._gpu.read(self._records, self._blocks * RECORD.size)))
        if not any(map(any, records)):
            raise PassCannotRun(f"the {self.unit} kernel left no results")
        self.agreement.add(records)
        self.covered.update(multiprocessor for multiprocessor, _ in records)

    def time_alone(self, pace: PassTimer) -> None:
        """It also fits the length of a launch to this GPU, and to its clocks as they are now."""
        wanted = _LAUNCH[self.unit]
        while True:
            self.prepare()
            with self._gpu.timed() as launch:
                self.launch(None)
            self.collect()
            pace.tick()
            fitting = min(math.ceil(self._rounds * min(wanted / launch.seconds, _MOST_GROWTH)), _MOST_ROUNDS)
            if launch.seconds >= 0.75 * wanted or fitting == self._rounds or self.agreement.odd():
                break
            self._set_rounds(fitting)
        self.rate.add(self._blocks * self._threads * self._rounds * OPERATIONS[self.unit], launch.seconds)
        if launch.seconds > 2 * wanted and fitting < self._rounds and not self.agreement.odd():
            self._set_rounds(fitting)

    def _set_rounds(self, rounds: int) -> None:
        self._rounds, self.agreement = rounds, ChecksumComparison(self.unit)  # other work has another checksum


class ComputePass:
    def __init__(self, gpu: GpuContext) -> None:
        self._gpu = gpu
        self._multiprocessors = gpu.attribute(cuda.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        self._matrices = gpu.allocate(OPERAND_BYTES)
        units = [unit for unit in OPERATIONS if unit != "tensor" or gpu.capability >= kernels.FIRST_WITH_TENSOR_CORES]
        self._loads = [UnitLoad(gpu, unit, self._multiprocessors, self._matrices) for unit in units]
        # On most cards fp64 has few units, and would only take room from kernels that draw more.
        self._hot_loads = [load for load in self._loads if load.unit != "fp64"]
        self._memory_stream = gpu.new_stream()

    def run(self, memory: MemoryPass, pace: PassTimer) -> tuple[ComputeResult, WrongData | None]:
        """And what went wrong in memory meanwhile, which has to keep a pattern while the card is at its hottest."""
        pattern = noise()
        memory.fill(pattern, pace)
        regions, reads = itertools.cycle(memory.regions), 1

        def read_memory(stream: c_void_p) -> None:
            for region in itertools.islice(regions, reads):
                memory.checker.check(region, pattern, stream)

        work = [*((load.stream, load.launch) for load in self._hot_loads), (self._memory_stream, read_memory)]
        for turn in itertools.count():
            if turn % _TOGETHER == 0:
                self._renew_matrices(seed=turn)
                for load in self._loads:
                    load.time_alone(pace)
            for load in self._hot_loads:  # all before any launch, since the null stream would part the launches
                load.prepare()
            *computing, reading = self._gpu.side_by_side(work)
            reads = fitting_reads(reads, reading, max(computing))
            for load in self._hot_loads:
                load.collect()
            pace.tick()
            wrong = memory.checker.findings()
            odd = tuple(each for load in self._loads for each in load.agreement.odd())
            if wrong or odd or pace.is_over:
                break
        if not (wrong or odd):
            wrong = memory.check(pattern, pace)
        covered = set.intersection(*(load.covered for load in self._loads))
        rates = {load.unit: load.rate.per_second for load in self._loads}
        return ComputeResult(rates, self._multiprocessors, len(covered), odd), wrong

    def _renew_matrices(self, seed: int) -> None:
        """With one set, each multiplier in a tensor core would only ever meet a few pairs of numbers."""
        self._gpu.call("cuMemcpyHtoD_v2", self._matrices, kernels.matrices(seed), OPERAND_BYTES)
        for load in self._loads:
            if load.unit == "tensor":
                load.agreement = ChecksumComparison(load.unit)


def fitting_reads(reads: int, reading: float, computing: float) -> int:
    """How many regions to read next, given when each kind of work ended last time.

    Memory draws much of a card's power, so its reading is to last nearly as long as the arithmetic. How fast it goes
    beside that depends on the card.
    """
    return math.ceil(reads * min(2, _READING_SHARE * computing / reading))
