"""A GPU job that needs only libcuda.so.1. It reads one command per line, and answers each with a line of JSON.

The job runs the probe's kernel on plain allocations. No kernel is running while the job waits for a command, because
killing a process during a kernel can log an Xid. The job stops as soon as its standard input closes.
"""

from __future__ import annotations

import ctypes
import statistics
import sys
import time
from ctypes import POINTER, byref, c_size_t, c_uint32, c_ulonglong, c_void_p

from gpu_health.children.probe import cuda, ptx
from tools.realcard import libraries
from tools.realcard.serving import Refusal, has_next_command, serve

MIB = 2**20
PROTOTYPES = cuda.PROTOTYPES | {
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemFree_v2": (c_ulonglong,),
}
_OUT_OF_MEMORY = 2
_CHUNK = 1024 * MIB
_LEFT_FREE = 128 * MIB  # what `fill` leaves free, which is too little for another context
_LESS_THAN_A_CONTEXT = 64 * MIB
_THREADS = 256
_LARGE_LAUNCH = 0.005  # The grid grows until one launch takes this many seconds, or covers the buffer.
_BATCH = 8
_ALLOCATION = 32 * MIB  # This is so large that the driver can't take it from memory that the process has.


class Job:
    """The commands that the kit's steps send to the job."""

    def __init__(self, library: object) -> None:
        self._library = library
        self._address, self._seed = c_ulonglong(), c_uint32(1)
        self._context, self._function = c_void_p(), c_void_p()
        self._blocks = ptx.WORDS // _THREADS
        self._free_when_alone = 0

    def _call(self, symbol: str, *arguments: object, allowed: int = 0) -> int:
        function = getattr(self._library, symbol)
        function.argtypes = PROTOTYPES[symbol]
        if (code := int(function(*arguments))) not in (0, allowed):
            raise RuntimeError(f"{symbol} gives CUDA error {code}")
        return code

    def _integer(self, symbol: str, *arguments: object) -> int:
        result = ctypes.c_int()
        self._call(symbol, byref(result), *arguments)
        return result.value

    def free_bytes(self) -> int:
        free = c_size_t()
        self._call("cuMemGetInfo_v2", byref(free), byref(c_size_t()))
        return free.value

    def _launch(self, blocks: int, times: int = 1) -> float:
        """Launches the kernel, and returns the seconds until the last launch has finished."""
        parameters = (c_void_p * 2)(ctypes.addressof(self._address), ctypes.addressof(self._seed))
        began = time.perf_counter()
        for _ in range(times):
            self._call("cuLaunchKernel", self._function, blocks, 1, 1, _THREADS, 1, 1, 0, None, parameters, None)
        self._call("cuCtxSynchronize")
        return time.perf_counter() - began

    def make_sure_it_is_alone(self) -> None:
        """Raises Refusal if another process has taken memory on the GPU since the job started."""
        deadline = time.monotonic() + 3  # One of the exporter's probes may be about to exit.
        while (taken := self._free_when_alone - self.free_bytes()) > _LESS_THAN_A_CONTEXT:
            if time.monotonic() > deadline:
                raise Refusal(f"someone else took {taken // MIB} MiB of the GPU")
            time.sleep(0.1)
        self._free_when_alone -= min(0, taken)

    def devices(self) -> list[str]:
        """Starts CUDA without making a context. Returns the hex digits of each visible device's UUID."""
        self._call("cuInit", 0)
        symbol = "cuDeviceGetUuid_v2" if hasattr(self._library, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
        uuids = [ctypes.create_string_buffer(16) for _ in range(self._integer("cuDeviceGetCount"))]
        for ordinal, uuid in enumerate(uuids):
            self._call(symbol, uuid, self._integer("cuDeviceGet", ordinal))
        return [uuid.raw.hex() for uuid in uuids]

    def start(self, ordinal: int) -> dict[str, float]:
        """Makes a context, checks one result of the kernel, and chooses the size of the large kernel."""
        device = self._integer("cuDeviceGet", ordinal)
        began = time.perf_counter()
        self._call("cuCtxCreate_v2", byref(self._context), 0, device)
        context_seconds = time.perf_counter() - began
        major = self._integer("cuDeviceGetAttribute", cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = self._integer("cuDeviceGetAttribute", cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        module = c_void_p()
        self._call("cuModuleLoadData", byref(module), ptx.sources(10 * major + minor)[0])
        self._call("cuModuleGetFunction", byref(self._function), module, ptx.ENTRY)
        size = max(MIB, min(_CHUNK, self.free_bytes() // 4))
        self._call("cuMemAlloc_v2", byref(self._address), size)

        words = (c_uint32 * ptx.WORDS)(*range(ptx.WORDS))
        expected = ptx.expected(words[:], self._seed.value)
        self._call("cuMemcpyHtoD_v2", self._address, words, ctypes.sizeof(words))
        self._launch(self._blocks)
        self._call("cuMemcpyDtoH_v2", words, self._address, ctypes.sizeof(words))
        if words[:] != expected:
            raise RuntimeError("the kernel computed a wrong result")

        # Each thread writes one word, so this limit keeps the kernel inside the buffer.
        most_blocks = size // (4 * _THREADS)
        while self._blocks < most_blocks and self._launch(self._blocks) < _LARGE_LAUNCH:
            self._blocks = min(2 * self._blocks, most_blocks)
        self._free_when_alone = self.free_bytes()
        return {"context_seconds": context_seconds, "buffer_bytes": size, "large_kernel_words": self._blocks * _THREADS}

    def measure(self, kernel: str, seconds: float) -> dict[str, float]:
        """Launches kernels for this many seconds, or until the next command, and returns the rate.

        The driver limits the speed of the `small` kernel, and the GPU limits the speed of the `large` kernel.
        """
        self.make_sure_it_is_alone()
        blocks, times = (self._blocks, _BATCH) if kernel == "large" else (1, 1)
        began, launches, longest = time.perf_counter(), 0, 0.0
        while True:
            longest = max(longest, self._launch(blocks, times))
            launches += times
            if (elapsed := time.perf_counter() - began) >= seconds or has_next_command():
                return {"launches_per_second": launches / elapsed, "longest_wait_seconds": longest}

    def allocate(self, seconds: float) -> dict[str, float]:
        """Allocates and frees memory for this many seconds, or until the next command. Returns the timings."""
        address = c_ulonglong()
        times: list[float] = []
        began = latest = time.perf_counter()
        while not (times and (latest - began >= seconds or has_next_command())):
            self._call("cuMemAlloc_v2", byref(address), _ALLOCATION)
            self._call("cuMemFree_v2", address)
            times.append((now := time.perf_counter()) - latest)
            latest = now
        return {
            "count": len(times),
            "seconds": latest - began,
            "median_seconds": statistics.median(times),
            "longest_seconds": max(times),
        }

    def rest(self) -> None:
        """Does nothing. The kit sends this command to end work that runs until the next command."""

    def fill(self) -> dict[str, int]:
        """Allocates nearly all of the GPU's free memory."""
        self.make_sure_it_is_alone()
        wanted, taken, chunk = self.free_bytes() - _LEFT_FREE, 0, _CHUNK
        while (size := min(chunk, wanted - taken)) >= MIB:
            if self._call("cuMemAlloc_v2", byref(c_ulonglong()), size, allowed=_OUT_OF_MEMORY):
                chunk = size // 2
            else:
                taken += size
        return {"taken_bytes": taken, "free_bytes": self.free_bytes()}

    def close(self) -> None:
        if self._context:
            self._call("cuCtxDestroy_v2", self._context)


def main() -> None:
    if libraries.is_rehearsal():
        from tools.realcard.rehearsal import JobLibrary

        job = Job(JobLibrary())
    else:
        job = Job(ctypes.CDLL("libcuda.so.1"))
    serve(job)
    job.close()


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"job: {error}")
