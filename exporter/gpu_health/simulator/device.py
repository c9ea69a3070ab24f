"""A very small simulated GPU that runs kernels. Its memory and its multiprocessors can be given faults.

The GPU's clock advances by the amount of work done, so measured speeds are the same on any host and under any load.
"""

from __future__ import annotations

import array
import functools
import operator
import struct
import time
from collections.abc import Generator, Sequence

from gpu_health.simulator.ptx_translation import SHARED_BASE, Kernel
from gpu_health.simulator.world import Gpu

MEMORY_BYTES = 64 * 1024
MULTIPROCESSORS = 4
MOST_THREADS = 32
USUAL_SHARED_BYTES, MOST_SHARED_BYTES = 256, 512  # for a block; a kernel must ask for more than the usual
_INSTRUCTIONS_A_SECOND = 1e6
_BASE, _ALIGNMENT = 0x7F00_0000_0000, 256
_FAULTY_THREAD = 5
_SIDE = 16  # the number of rows and of columns in a matrix


class BadAddress(Exception):
    """An address is outside every allocation, or is not aligned."""


class BadBarrier(Exception):
    """Some threads of a block ended while others waited at a barrier."""


class Memory:
    """The accesses that kernels make, for any memory that can read and write bytes."""

    def read(self, address: int, size: int) -> bytes:
        raise NotImplementedError

    def write(self, address: int, data: bytes) -> None:
        raise NotImplementedError

    def load(self, layout: str, address: int) -> tuple[int, ...]:
        size = struct.calcsize(layout)
        return struct.unpack(layout, self.read(_aligned(address, size), size))

    def store(self, layout: str, address: int, *values: int) -> None:
        data = struct.pack(layout, *values)
        self.write(_aligned(address, len(data)), data)

    def matrix(self, address: int, stride: int) -> bytes:
        if stride != _SIDE:
            raise NotImplementedError("the simulator does not support matrices with gaps between their rows")
        return self.read(_aligned(address, 32), 2 * _SIDE**2)


class SharedMemory(Memory):
    """The shared memory that a block has on its multiprocessor."""

    def __init__(self, size: int, stuck_bit: Sequence[int] | None = None) -> None:
        self._cells, self._stuck_bit = bytearray(b"\xa7" * size), stuck_bit

    def read(self, address: int, size: int) -> bytes:
        if self._stuck_bit and self._stuck_bit[0] < len(self._cells):
            _stick(self._cells, *self._stuck_bit)
        return bytes(self._cells[self._range(address, size)])

    def write(self, address: int, data: bytes) -> None:
        self._cells[self._range(address, len(data))] = data

    def _range(self, address: int, size: int) -> slice:
        offset = address - SHARED_BASE
        if not 0 <= offset <= len(self._cells) - size:
            raise BadAddress
        return slice(offset, offset + size)


class DeviceMemory(Memory):
    """The memory of the simulated GPU.

    The position of a fault is an offset from the start of the whole memory. `qualify` uses the first few KiB for the
    results of its kernels.
    """

    def __init__(self, slot: int) -> None:
        self._base = _BASE + (slot << 32)
        # The cells do not start as zeros, because a real card's memory does not either.
        self._cells = bytearray(b"\xa7" * MEMORY_BYTES)
        self._allocation_ends: list[int] = []  # for each page of 256 bytes, the offset at which its allocation ends
        self.stuck_bit: Sequence[int] | None = None
        self.aliased: Sequence[int] | None = None

    @property
    def free(self) -> int:
        return MEMORY_BYTES - len(self._allocation_ends) * _ALIGNMENT

    def allocate(self, size: int) -> int | None:
        if size > self.free:
            return None
        offset = MEMORY_BYTES - self.free
        self._allocation_ends += [offset + size] * -(-size // _ALIGNMENT)
        return self._base + offset

    def read(self, address: int, size: int) -> bytes:
        offset = self._offset(address, size)
        if self.stuck_bit:
            _stick(self._cells, *self.stuck_bit)
        if self._is_aliased(offset, size):
            return bytes(self._cells[self._cell(each)] for each in range(offset, offset + size))
        return bytes(self._cells[offset : offset + size])

    def write(self, address: int, data: bytes) -> None:
        offset = self._offset(address, len(data))
        if self._is_aliased(offset, len(data)):
            for each, byte in enumerate(data, offset):
                self._cells[self._cell(each)] = byte
        else:
            self._cells[offset : offset + len(data)] = data

    def holds(self, address: int) -> bool:
        return 0 <= address - self._base < MEMORY_BYTES

    def _offset(self, address: int, size: int) -> int:
        offset = address - self._base
        page = offset // _ALIGNMENT
        if not (0 <= page < len(self._allocation_ends) and offset + size <= self._allocation_ends[page]):
            raise BadAddress
        return offset

    def _is_aliased(self, offset: int, size: int) -> bool:
        return self.aliased is not None and -size < offset - self.aliased[0] < self.aliased[2]

    def _cell(self, offset: int) -> int:
        """Returns the offset that an access really reaches, which differs from `offset` in an aliased range."""
        start, other, length = self.aliased or (0, 0, 0)
        return other + offset - start if 0 <= offset - start < length else offset


def _stick(cells: bytearray, place: int, bit: int, value: int) -> None:
    cells[place] = cells[place] & ~(1 << bit) | value << bit


def _aligned(address: int, size: int) -> int:
    if address % size:
        raise BadAddress
    return address


@functools.lru_cache(maxsize=64)
def _elements(unit: str, matrix: bytes) -> tuple[float, ...]:
    if unit == "bf16":
        return struct.unpack("<256f", struct.pack("<256I", *(half << 16 for half in struct.unpack("<256H", matrix))))
    return struct.unpack("<256e", matrix)


@functools.lru_cache(maxsize=1024)
def _products_of_lane(unit: str, lane: int, left: bytes, right: bytes) -> list[float]:
    """Returns the eight elements of a matrix product that belong to one lane (one thread of a warp).

    `left` is stored by rows, and `right` is stored by columns.
    """
    row = _elements(unit, left)[_SIDE * (lane // 2) :][:_SIDE]
    columns = (_elements(unit, right)[_SIDE * (8 * (lane % 2) + column) :][:_SIDE] for column in range(8))
    return [sum(map(operator.mul, row, column)) for column in columns]


class Units:
    """A multiprocessor's floating-point units."""

    def __init__(self) -> None:
        self._single = array.array("f", [0])

    def fp32(self, exact: float) -> float:
        self._single[0] = exact
        return self._single[0]

    def fp64(self, exact: float) -> float:
        return float(exact)

    def tensor(self, lane: int, left: bytes, right: bytes, totals: Sequence[float]) -> Sequence[float]:
        return array.array("f", map(operator.add, _products_of_lane("tensor", lane, left, right), totals))

    def bf16(self, lane: int, left: bytes, right: bytes, totals: Sequence[float]) -> Sequence[float]:
        return array.array("f", map(operator.add, _products_of_lane("bf16", lane, left, right), totals))


class FaultyUnits(Units):
    """Floating-point units of which one gets the last bit of its results wrong."""

    def __init__(self, unit: str) -> None:
        super().__init__()
        self._unit = unit

    def fp32(self, exact: float) -> float:
        return self._flip_last_bit("fp32", "<f", super().fp32(exact))

    def fp64(self, exact: float) -> float:
        return self._flip_last_bit("fp64", "<d", exact)

    def tensor(self, lane: int, left: bytes, right: bytes, totals: Sequence[float]) -> Sequence[float]:
        first, *others = super().tensor(lane, left, right, totals)
        return [self._flip_last_bit("tensor", "<f", first), *others]

    def bf16(self, lane: int, left: bytes, right: bytes, totals: Sequence[float]) -> Sequence[float]:
        first, *others = super().bf16(lane, left, right, totals)
        return [self._flip_last_bit("bf16", "<f", first), *others]

    def _flip_last_bit(self, unit: str, layout: str, value: float) -> float:
        data = bytearray(struct.pack(layout, value))
        data[0] ^= unit == self._unit
        return float(struct.unpack(layout, data)[0])


def run_block(threads: Sequence[Generator[None, None, int]]) -> int:
    """Runs the threads of a block, and returns the number of instructions that they ran.

    Each thread runs alone up to the next barrier. So a barrier that is missing gives wrong data every time.
    """
    while True:
        ended = []
        for thread in threads:
            try:
                next(thread)
            except StopIteration as end:
                ended.append(end.value)
        if len(ended) == len(threads):
            return sum(ended)
        if ended:
            raise BadBarrier


class Device:
    """The simulated GPU of one context."""

    def __init__(self, slot: int) -> None:
        self.memory = DeviceMemory(slot)
        self.clock = 0.0
        self._idle_at = 0.0
        self._blocks_on_faulty_multiprocessor = 0

    def work(self, seconds: float) -> None:
        """Advances the GPU's clock by the duration of some work."""
        self.clock += seconds
        self._idle_at = max(self._idle_at + seconds, time.monotonic())

    def begin_work(self) -> None:
        self._idle_at = max(self._idle_at, time.monotonic())

    def wait(self) -> None:
        """Sleeps until the simulated GPU would have finished its work. The host usually computes the work sooner."""
        time.sleep(max(0, self._idle_at - time.monotonic()))

    def launch(
        self, gpu: Gpu, memory: Memory, kernel: Kernel, shape: tuple[int, int, int], parameters: Sequence[int]
    ) -> None:
        """Runs a kernel. `shape` holds the number of blocks, and the threads and the shared bytes of each block."""
        self.begin_work()
        blocks, threads, shared_bytes = shape
        healthy, instructions = Units(), 0
        for block in range(blocks):
            multiprocessor = block % MULTIPROCESSORS
            units = {_FAULTY_THREAD: self._faulty_units(gpu, multiprocessor) or healthy}
            number, *stuck_bit = gpu["stuck_shared_bit"] or [-1]
            shared = SharedMemory(shared_bytes, stuck_bit if number in (multiprocessor, "all") else None)
            place = multiprocessor, block, threads
            instructions += run_block(
                [
                    kernel.start_thread(memory, shared, units.get(thread, healthy), *place, thread, *parameters)
                    for thread in range(threads)
                ]
            )
        self.work(instructions / _INSTRUCTIONS_A_SECOND / gpu["speed"])

    def _faulty_units(self, gpu: Gpu, multiprocessor: int) -> Units | None:
        """Returns faulty units if the next block on this multiprocessor must go wrong, and otherwise None."""
        number, unit, every = gpu["bad_multiprocessor"] or (None, "", 1)
        if number not in (multiprocessor, "all"):
            return None
        self._blocks_on_faulty_multiprocessor += 1
        return None if self._blocks_on_faulty_multiprocessor % every else FaultyUnits(unit)
