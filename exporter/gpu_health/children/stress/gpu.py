"""The tools that all passes use: a CUDA context with the kernels loaded, and timers."""

from __future__ import annotations

import contextlib
import ctypes
import re
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_float, c_size_t, c_uint32, c_uint64, c_ulonglong, c_void_p
from typing import NamedTuple

from gpu_health.children.probe import cuda as probe_cuda
from gpu_health.children.stress import cuda, kernels
from gpu_health.children.stress.cuda import StressCuda

_REPORT_EVERY = 0.2  # seconds between progress reports

_MAX_READS = 6  # the most times that a result is copied from the GPU to get two equal copies


class PassTimer:
    """Says when a pass has run for long enough, and reports the pass's progress to the parent."""

    def __init__(self, seconds: float, report: Callable[[float], None]) -> None:
        self._seconds, self._report = seconds, report
        self._began = self._reported = time.monotonic()

    @property
    def is_over(self) -> bool:
        return time.monotonic() - self._began >= self._seconds

    def tick(self) -> None:
        """Reports progress if a report is due.

        Call this whenever the GPU has answered, because the parent treats a long silence as a hang.
        """
        now = time.monotonic()
        if now - self._reported >= _REPORT_EVERY:
            self._reported = now
            self._report(min(1.0, (now - self._began) / self._seconds) if self._seconds > 0 else 1.0)


class PassCannotRun(Exception):
    """A pass can't run, and there is no sign that the GPU is at fault."""


class Rate:
    """A speed, taken as the median of the latest timings so that a warm-up or a pause does not distort it."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=256)

    def add(self, amount: float, seconds: float) -> None:
        self._samples.append(amount / seconds)

    @property
    def per_second(self) -> float:
        return statistics.median_high(self._samples)


class Stopwatch:
    """Receives the duration that `GpuContext.timed` measures."""

    seconds = 0.0


class Stream(NamedTuple):
    handle: c_void_p
    ended: c_void_p  # the CUDA event that marks the end of the stream's work


class GpuContext:
    """A CUDA context on one GPU, with the kernels loaded. It allocates memory, and launches and times kernels."""

    def __init__(self, call: StressCuda, ordinal: int) -> None:
        self.call = call
        self.device = call.integer("cuDeviceGet", ordinal)
        major = self.attribute(probe_cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        self.capability = 10 * major + self.attribute(probe_cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self.max_threads = self.attribute(cuda.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        self.allocated_bytes = 0
        self.context = call.handle("cuCtxCreate_v2", probe_cuda.CU_CTX_SCHED_BLOCKING_SYNC, self.device)
        self._modules: dict[str, c_void_p] = {}  # by the name of each kernel in them
        self.load(kernels.source(self.capability))
        self._began, self._ended = self._new_event(), self._new_event()

    def make_current(self) -> None:
        self.call("cuCtxSetCurrent", self.context)

    def attribute(self, which: int) -> int:
        return self.call.integer("cuDeviceGetAttribute", which, self.device)

    def load(self, source: bytes) -> None:
        """Has the driver compile a PTX module, so that `kernel` finds the module's kernels."""
        module = self.call.handle("cuModuleLoadData", source)
        self._modules |= dict.fromkeys(re.findall(r"\.entry (\w+)", source.decode()), module)

    def kernel(self, name: str) -> c_void_p:
        return self.call.handle("cuModuleGetFunction", self._modules[name], name.encode())

    def new_stream(self) -> Stream:
        return Stream(self.call.handle("cuStreamCreate", cuda.CU_STREAM_DEFAULT), self._new_event())

    def _new_event(self) -> c_void_p:
        return self.call.handle("cuEventCreate", cuda.CU_EVENT_BLOCKING_SYNC)

    def free_bytes(self) -> int:
        free = c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(c_size_t()))
        return free.value

    def allocate(self, size: int) -> int:
        """Allocates GPU memory, and returns its address. The memory is freed only when the process ends.

        Managed memory is never used, because the driver could move it to the host.
        """
        address = c_ulonglong()
        self.call("cuMemAlloc_v2", byref(address), size)
        self.allocated_bytes += size
        return address.value

    def zero(self, address: int, size: int) -> None:
        self.call("cuMemsetD8_v2", address, 0, size)

    def launch(
        self,
        kernel: c_void_p,
        blocks: int,
        threads: int,
        stream: c_void_p | None,
        *arguments: c_uint32 | c_uint64,
        shared_bytes: int = 0,
    ) -> None:
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self.call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, pointers, None)

    def finish(self) -> None:
        """Waits until the GPU has finished all queued work."""
        self.call("cuCtxSynchronize")

    @contextlib.contextmanager
    def timed(self) -> Iterator[Stopwatch]:
        """Times the work that is queued inside the `with` block by the GPU's own clock, and waits for that work."""
        stopwatch = Stopwatch()
        self.call("cuEventRecord", self._began, None)
        yield stopwatch
        self.call("cuEventRecord", self._ended, None)
        stopwatch.seconds = self._seconds_until(self._ended)

    def side_by_side(self, work: Sequence[tuple[Stream, Callable[[c_void_p], None]]]) -> list[float]:
        """Runs work in several streams at once, and returns how many seconds after the start each stream finished.

        Each item of `work` is a stream, and a function that queues work in that stream.
        """
        self.call("cuEventRecord", self._began, None)
        for stream, queue in work:
            queue(stream.handle)
            self.call("cuEventRecord", stream.ended, stream.handle)
        return [self._seconds_until(stream.ended) for stream, _ in work]

    def _seconds_until(self, event: c_void_p) -> float:
        milliseconds = c_float()
        self.call("cuEventSynchronize", event)
        self.call("cuEventElapsedTime", byref(milliseconds), self._began, event)
        return max(milliseconds.value / 1000, 1e-6)  # CUDA events can't measure a shorter time

    def read(self, address: int, size: int) -> bytes:
        """Copies bytes from the GPU, and repeats the copy a few times if needed until two copies in a row are equal.

        Otherwise a bad link could be mistaken for bad memory or a bad multiprocessor.
        """
        buffer, previous = ctypes.create_string_buffer(size), b""
        for _ in range(_MAX_READS):
            self.call("cuMemcpyDtoH_v2", buffer, address, size)
            if buffer.raw == previous:
                break
            previous = buffer.raw
        return previous
