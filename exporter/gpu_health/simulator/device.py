"""A very small simulated GPU that runs kernels. Its memory and its multiprocessors can be given faults.

The GPU's clock advances by the amount of work done, so measured speeds are the same on any host and under any load.
"""

from __future__ import annotations

import array
import functools
import operator
import struct
import time
from collections.abc import Sequence

from gpu_health.simulator.ptx_translation import Kernel
from gpu_health.simulator.world import Gpu

MEMORY_BYTES = 64 * 1024
MULTIPROCESSORS = 4
MOST_THREADS = 32
_INSTRUCTIONS_A_SECOND = 1e6
_BASE, _ALIGNMENT = 0x7F00_0000_0000, 256
_FAULTY_THREAD = 5
_SIDE = 16  # the number of rows and of columns in a matrix


class BadAddress(Exception):
    """An address is outside every allocation, or is not aligned."""


class DeviceMemory:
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
            place, bit, value = self.stuck_bit
            self._cells[place] = self._cells[place] & ~(1 << bit) | value << bit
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


def _aligned(address: int, size: int) -> int:
    if address % size:
        raise BadAddress
    return address


@functools.lru_cache(maxsize=1024)
def _products_of_lane(lane: int, left: bytes, right: bytes) -> list[float]:
    """Returns the eight elements of a matrix product that belong to one lane (one thread of a warp).

    `left` is stored by rows, and `right` is stored by columns.
    """
    row = struct.unpack_from("<16e", left, 32 * (lane // 2))
    columns = (struct.unpack_from("<16e", right, 32 * (8 * (lane % 2) + column)) for column in range(8))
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
        return array.array("f", map(operator.add, _products_of_lane(lane, left, right), totals))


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

    def _flip_last_bit(self, unit: str, layout: str, value: float) -> float:
        data = bytearray(struct.pack(layout, value))
        data[0] ^= unit == self._unit
        return float(struct.unpack(layout, data)[0])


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

    def launch(self, gpu: Gpu, kernel: Kernel, blocks: int, threads: int, parameters: Sequence[int]) -> None:
        self.begin_work()
        healthy, instructions = Units(), 0
        for block in range(blocks):
            multiprocessor = block % MULTIPROCESSORS
            maybe_faulty = self._faulty_units(gpu, multiprocessor) or healthy
            for thread in range(threads):
                units = maybe_faulty if thread == _FAULTY_THREAD else healthy
                instructions += kernel.run_thread(
                    self.memory, units, multiprocessor, block, threads, thread, *parameters
                )
        self.work(instructions / _INSTRUCTIONS_A_SECOND / gpu["speed"])

    def _faulty_units(self, gpu: Gpu, multiprocessor: int) -> Units | None:
        """Returns faulty units if the next block on this multiprocessor must go wrong, and otherwise None."""
        number, unit, every = gpu["bad_multiprocessor"] or (None, "", 1)
        if number != multiprocessor:
            return None
        self._blocks_on_faulty_multiprocessor += 1
        return None if self._blocks_on_faulty_multiprocessor % every else FaultyUnits(unit)
