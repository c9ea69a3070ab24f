"""Checks the units and the shared memory of the multiprocessors against results that are known in advance.

Comparing multiprocessors with each other can't show an error that all of them make alike.
"""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64

from gpu_health.children.stress import answer_kernels, cuda
from gpu_health.children.stress.answer_kernels import SHARED_SWEEPS, SHARED_WORD_BYTES
from gpu_health.children.stress.gpu import GpuContext
from gpu_health.children.stress.measurements import OddMultiprocessor, Part, Unit
from gpu_health.children.stress.patterns import OWN_ADDRESS, STRIPES, random_pattern
from gpu_health.children.stress.questions import questions
from gpu_health.children.stress.records import Records

# These make one warp for each of a multiprocessor's four schedulers. Their 64-bit numbers just fill the input buffer.
_THREADS = 128
_REPEATS = 3  # after a wrong result, the launch is repeated this often, to see whether the error is steady


class KnownAnswers:
    """Runs the kernels whose results are known. It uses the given buffers only while `ask` runs."""

    def __init__(self, gpu: GpuContext, units: Sequence[Unit], records: Records, input_buffer: int) -> None:
        self._gpu, self._units, self._records, self._input = gpu, units, records, input_buffer
        self._threads, self._random = min(_THREADS, gpu.max_threads), random.Random()
        self._multiprocessors = gpu.attribute(cuda.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        gpu.load(answer_kernels.source(gpu.capability))
        if "bf16" in units:
            gpu.load(answer_kernels.bf16_source())
        parts: list[Part] = [*units, "shared_memory"]
        self._kernels = {part: gpu.kernel(f"{part}_answer") for part in parts}
        self.shared_bytes = self._allow_most_shared_memory()
        self.asked: Counter[Part] = Counter()
        self.covered: set[int] = set()  # the multiprocessors whose shared memory has been tested
        self.odd: dict[Part, list[OddMultiprocessor]] = {}

    def _allow_most_shared_memory(self) -> int:
        """Lets the kernel use all the shared memory that one block may have, and returns its size in bytes.

        From compute capability 7.0 on, a kernel gets more than the usual 48 KiB if it asks.
        """
        usual = self._gpu.attribute(cuda.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK)
        most = self._gpu.attribute(cuda.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        if most > usual:
            kernel = self._kernels["shared_memory"]
            self._gpu.call("cuFuncSetAttribute", kernel, cuda.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
        return max(usual, most)

    def ask(self) -> None:
        """Tests each unit and the shared memory with new input, and adds what was wrong to `odd`."""
        for unit in self._units:
            for data, checksum in questions(unit, self._threads, self._random):
                self._gpu.call("cuMemcpyHtoD_v2", self._input, data, len(data))
                self._check(unit, checksum, self._multiprocessors, 0, c_uint64(self._input))
        # A block takes most of a multiprocessor's shared memory, so the blocks spread over all multiprocessors.
        size = self.shared_bytes
        right_words = SHARED_SWEEPS * size // SHARED_WORD_BYTES
        for pattern in (OWN_ADDRESS, STRIPES, random_pattern()):
            arguments = c_uint32(size), c_uint64(pattern.factor), c_uint64(pattern.flip)
            self.covered |= self._check("shared_memory", right_words, self._records.blocks, size, *arguments)

    def _check(self, part: Part, right: int, blocks: int, shared: int, *arguments: c_uint32 | c_uint64) -> set[int]:
        """Runs a kernel of which each block must give the checksum `right`. Returns the multiprocessors that ran it."""
        given: defaultdict[int, set[int]] = defaultdict(set)
        arguments = c_uint64(self._records.pointer), *arguments
        for _ in range(1 + _REPEATS):
            self._records.clear()
            self._gpu.launch(self._kernels[part], blocks, self._threads, None, *arguments, shared_bytes=shared)
            self._gpu.finish()
            for multiprocessor, checksum in self._records.read(part, blocks):
                given[multiprocessor].add(checksum)
            if not (odd := wrong_answers(part, given, right)):
                break
        self.asked[part] += 1
        if odd:
            self.odd.setdefault(part, odd)
        return set(given)


def wrong_answers(part: Part, given: dict[int, set[int]], right: int) -> list[OddMultiprocessor]:
    """Returns the multiprocessors that gave any checksum other than the right one."""
    wrong = {number: checksums for number, checksums in sorted(given.items()) if checksums != {right}}
    return [
        OddMultiprocessor(number, part, unsteady=len(checksums) > 1, all_wrong=len(wrong) == len(given))
        for number, checksums in wrong.items()
    ]
