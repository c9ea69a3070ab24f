"""A very small GPU that runs kernels, and the ways in which its memory and its multiprocessors can be broken.

Its clock counts the work that it has done, so its speeds are the same on any host and under any load.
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
_SIDE = 16  # of a matrix


class BadAddress(Exception):
    """Outside every allocation, or not aligned."""


class DeviceMemory:
    """Its faults are placed by their offset in the whole. The first few KiB go to the kernels' own results."""

    def __init__(self, slot: int) -> None:
        self._base = _BASE + (slot << 32)
        self._cells = bytearray(b"\xa7" * MEMORY_BYTES)  # a card's memory doesn't begin as zeros either
        self._allocation_ends: list[int] = []  # for each 256 bytes, where the allocation that they are in ends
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
            raise NotImplementedError("matrices with gaps")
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
        start, other, length = self.aliased or (0, 0, 0)
        return other + offset - start if 0 <= offset - start < length else offset


def _aligned(address: int, size: int) -> int:
    if address % size:
        raise BadAddress
    return address


@functools.lru_cache(maxsize=1024)
def _lanes_products(lane: int, left: bytes, right: bytes) -> list[float]:
    """A lane's eight elements of the product. `left` is stored by rows, and `right` by columns."""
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
        return array.array("f", map(operator.add, _lanes_products(lane, left, right), totals))


class FaultyUnits(Units):
    """One of them gets the last bit of its results wrong."""

    def __init__(self, unit: str) -> None:
        super().__init__()
        self._unit = unit

    def fp32(self, exact: float) -> float:
        return self._spoil("fp32", "<f", super().fp32(exact))

    def fp64(self, exact: float) -> float:
        return self._spoil("fp64", "<d", exact)

    def tensor(self, lane: int, left: bytes, right: bytes, totals: Sequence[float]) -> Sequence[float]:
        first, *others = super().tensor(lane, left, right, totals)
        return [self._spoil("tensor", "<f", first), *others]

    def _spoil(self, unit: str, layout: str, value: float) -> float:
        data = bytearray(struct.pack(layout, value))
        data[0] ^= unit == self._unit
        return float(struct.unpack(layout, data)[0])


class Device:
    def __init__(self, slot: int) -> None:
        self.memory = DeviceMemory(slot)
        self.clock = 0.0
        self._idle_at = 0.0
        self._blocks_on_the_faulty = 0

    def work(self, seconds: float) -> None:
        self.clock += seconds
        self._idle_at = max(self._idle_at + seconds, time.monotonic())

    def begin_work(self) -> None:
        self._idle_at = max(self._idle_at, time.monotonic())

    def wait(self) -> None:
        """The host is mostly faster than this GPU is meant to be, and rests for the difference."""
        time.sleep(max(0, self._idle_at - time.monotonic()))

    def launch(self, gpu: Gpu, kernel: Kernel, blocks: int, threads: int, parameters: Sequence[int]) -> None:
        self.begin_work()
        sound, instructions = Units(), 0
        for block in range(blocks):
            multiprocessor = block % MULTIPROCESSORS
            suspect = self._faulty_units(gpu, multiprocessor) or sound
            for thread in range(threads):
                units = suspect if thread == _FAULTY_THREAD else sound
                instructions += kernel.run_thread(
                    self.memory, units, multiprocessor, block, threads, thread, *parameters
                )
        self.work(instructions / _INSTRUCTIONS_A_SECOND / gpu["speed"])

    def _faulty_units(self, gpu: Gpu, multiprocessor: int) -> Units | None:
        number, unit, every = gpu["bad_multiprocessor"] or (None, "", 1)
        if number != multiprocessor:
            return None
        self._blocks_on_the_faulty += 1
        return None if self._blocks_on_the_faulty % every else FaultyUnits(unit)
