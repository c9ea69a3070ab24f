"""Writes patterns to a GPU's memory and checks them there, so that no link is involved."""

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
    """The word at an address holds `address * factor ^ flip`."""

    factor: int
    flip: int

    def complement(self) -> Pattern:
        return Pattern(self.factor, self.flip ^ (2**64 - 1))


OWN_ADDRESS = Pattern(1, 0)
STRIPES = Pattern(0, 0x5555_5555_5555_5555)


def noise() -> Pattern:
    """A new one each time, so that stale data can't pass. An odd factor gives every address its own value."""
    return Pattern(random.getrandbits(64) | 1, random.getrandbits(64))


class Region(NamedTuple):
    pointer: int
    size: int  # a whole number of tiles
    origin: int = 0  # the address that its first word has in a pattern


class Checker:
    def __init__(self, gpu: GpuContext) -> None:
        self._gpu = gpu
        self._threads = min(_THREADS, gpu.most_threads)
        self.tile = self._threads * BYTES_PER_THREAD
        self._fill, self._check = gpu.kernel("fill"), gpu.kernel("check")
        self._report = gpu.allocate(REPORT_BYTES)
        gpu.zero(self._report, REPORT_BYTES)

    def fill(self, region: Region, pattern: Pattern) -> None:
        self._launch(self._fill, region, pattern, None)

    def check(self, region: Region, pattern: Pattern, stream: c_void_p | None = None) -> None:
        self._launch(self._check, region, pattern, stream, self._report)

    def findings(self) -> WrongData | None:
        """Of all the checks since it was last asked."""
        count = int.from_bytes(self._gpu.read(self._report, 8), "little")
        if not count:
            return None
        kept = self._gpu.read(self._report + 8, 24 * min(count, KEPT_BAD_WORDS))
        self._gpu.zero(self._report, REPORT_BYTES)
        return WrongData(count, tuple(BadWord(*word) for word in sorted(struct.iter_unpack("<3Q", kept))))

    def prove_itself(self, region: Region) -> None:
        """A check that finds nothing is only evidence if it can find something."""
        tile, pattern = region._replace(size=self.tile), noise()
        self.fill(tile, pattern)
        self.check(tile, pattern.complement())
        wrong = self.findings()
        if not wrong or wrong.count < tile.size // 8:
            raise PassCannotRun("the kernel that checks memory missed errors that were put there to try it")

    def _launch(self, kernel: c_void_p, region: Region, pattern: Pattern, stream: c_void_p | None, *more: int) -> None:
        arguments = map(c_uint64, (region.pointer, region.origin, *pattern, *more))
        self._gpu.launch(kernel, region.size // self.tile, self._threads, stream, *arguments)
