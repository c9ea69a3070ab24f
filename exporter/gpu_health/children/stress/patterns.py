"""Writes patterns to a GPU's memory and checks them on the GPU itself, so that a bad link can't affect the result."""

from __future__ import annotations

import random
import struct
from ctypes import c_uint64, c_void_p
from typing import NamedTuple

from gpu_health.children.stress.gpu import GpuContext, PassCannotRun
from gpu_health.children.stress.kernels import BYTES_PER_THREAD, KEPT_BAD_WORDS, REPORT_BYTES
from gpu_health.children.stress.measurements import BadWord, WrongData

_THREADS = 256


class Pattern(NamedTuple):
    """A rule for filling memory: the word at an address holds `address * factor ^ flip`."""

    factor: int
    flip: int

    def complement(self) -> Pattern:
        return Pattern(self.factor, self.flip ^ (2**64 - 1))


OWN_ADDRESS = Pattern(1, 0)
STRIPES = Pattern(0, 0x5555_5555_5555_5555)


def random_pattern() -> Pattern:
    """Returns a new random pattern, so that old data left in memory can't pass a check.

    The factor is odd, which gives every address a different value.
    """
    return Pattern(random.getrandbits(64) | 1, random.getrandbits(64))


class Region(NamedTuple):
    """A range of GPU memory."""

    pointer: int
    size: int  # in bytes; always a multiple of `Checker.tile`
    origin: int = 0  # the address that patterns use for the region's first word


class Checker:
    """Runs the GPU kernels that fill a region with a pattern and check it."""

    def __init__(self, gpu: GpuContext) -> None:
        self._gpu = gpu
        self._threads = min(_THREADS, gpu.max_threads)
        self.tile = self._threads * BYTES_PER_THREAD  # the bytes that one block of threads covers
        self._fill, self._check = gpu.kernel("fill"), gpu.kernel("check")
        self._report = gpu.allocate(REPORT_BYTES)
        gpu.zero(self._report, REPORT_BYTES)

    def fill(self, region: Region, pattern: Pattern) -> None:
        self._launch(self._fill, region, pattern, None)

    def check(self, region: Region, pattern: Pattern, stream: c_void_p | None = None) -> None:
        self._launch(self._check, region, pattern, stream, self._report)

    def findings(self) -> WrongData | None:
        """Returns the wrong words that the checks have found since the last call, or None if they found none."""
        count = int.from_bytes(self._gpu.read(self._report, 8), "little")
        if not count:
            return None
        kept = self._gpu.read(self._report + 8, 24 * min(count, KEPT_BAD_WORDS))
        self._gpu.zero(self._report, REPORT_BYTES)
        return WrongData(count, tuple(BadWord(*word) for word in sorted(struct.iter_unpack("<3Q", kept))))

    def self_test(self, region: Region) -> None:
        """Verifies that the check can find errors, by checking against the wrong pattern on purpose."""
        tile, pattern = region._replace(size=self.tile), random_pattern()
        self.fill(tile, pattern)
        self.check(tile, pattern.complement())
        wrong = self.findings()
        if not wrong or wrong.count < tile.size // 8:
            raise PassCannotRun("the memory check missed errors that were inserted on purpose to test it")

    def _launch(self, kernel: c_void_p, region: Region, pattern: Pattern, stream: c_void_p | None, *more: int) -> None:
        arguments = map(c_uint64, (region.pointer, region.origin, *pattern, *more))
        self._gpu.launch(kernel, region.size // self.tile, self._threads, stream, *arguments)
