"""The transfer passes, which test copies between the host and a GPU, and between two GPUs.

GPU kernels write and check the data, in memory that has just passed its own test. Before each copy to a GPU, the
destination is filled with the complement of the data, so that a copy that never arrives is noticed too.

Between two GPUs, kernels also store to and load from the other GPU's memory. NCCL moves its data that way, and not with
the copy engine.
"""

from __future__ import annotations

import ctypes
from dataclasses import replace
from typing import NamedTuple

from gpu_health.children.probe.cuda import CudaError
from gpu_health.children.stress import cuda
from gpu_health.children.stress.gpu import GpuContext, PassCannotRun, PassTimer, Rate
from gpu_health.children.stress.measurements import BadWord, PeerPath, TransferResult, WrongData
from gpu_health.children.stress.patterns import Checker, Pattern, Region, random_pattern

# The bytes in one copy over PCIe and over NVLink. Both are large enough that the time to start a copy does not matter.
# A copy between GPUs is also larger than any L2 cache.
HOST_COPY, PEER_COPY = 64 * 2**20, 256 * 2**20
_FEWEST_TRIPS = 3
# After this many seconds of copying, a link between GPUs has been timed well enough, even with fewer than
# `_FEWEST_TRIPS` copies. This saves time when links are slow, because eight GPUs have 56 links.
_ENOUGH_COPY_SECONDS = 0.05
# Kernels move only as many bytes as the copy engine moves in this many seconds. Over PCIe, a kernel's loads can be many
# times slower than a copy.
_KERNEL_SECONDS = 0.005
_NO_PEER_ACCESS = (cuda.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, cuda.CUDA_ERROR_TOO_MANY_PEERS)


class LinkEnd(NamedTuple):
    """One end of a link: a GPU, and the region of its memory that the copies use."""

    gpu: GpuContext
    checker: Checker
    region: Region

    def first(self, size: int) -> LinkEnd:
        """Returns this end with only the first `size` bytes of its region."""
        return self._replace(region=self.region._replace(size=size))

    def fill(self, region: Region, pattern: Pattern) -> None:
        """Has this GPU fill a region of either GPU. It waits for the kernel, because the other GPU would not."""
        self.gpu.make_current()
        self.checker.fill(region, pattern)
        self.gpu.finish()

    def check(self, region: Region, pattern: Pattern, path: PeerPath) -> WrongData | None:
        """Has this GPU check a region of either GPU, and returns any wrong data with the path that the data took."""
        self.gpu.make_current()
        self.checker.check(region, pattern)
        wrong = self.checker.findings()
        return wrong and replace(wrong, path=path)

    def check_memory(self) -> WrongData | None:
        """Tests the region itself, so that bad memory is not mistaken for a bad link. Returns any wrong data."""
        self.checker.self_test(self.region)
        pattern = random_pattern()
        for each in (pattern, pattern.complement()):
            self.checker.fill(self.region, each)
            self.checker.check(self.region, each)
        return self.checker.findings()


def pinned_memory(gpu: GpuContext, size: int) -> int:
    """Allocates pinned (page-locked) host memory, and returns its address."""
    try:
        return gpu.call.handle("cuMemAllocHost_v2", size).value or 0
    except CudaError as error:
        if error.code == cuda.CUDA_ERROR_OUT_OF_MEMORY:
            raise PassCannotRun(f"the host can't allocate {size} bytes of pinned memory") from None
        raise


def measure_host_link(end: LinkEnd, pinned: int, timer: PassTimer) -> tuple[TransferResult, TransferResult]:
    """Copies data to the host and back, and returns the results for copies to the GPU and from the GPU."""
    gpu, checker, region = end
    inward, outward = Rate(), Rate()
    trips, wrong = 0, None
    while not wrong and (trips < _FEWEST_TRIPS or not timer.is_over):
        pattern = random_pattern()
        checker.fill(region, pattern)
        with gpu.timed() as copy:
            gpu.call("cuMemcpyDtoHAsync_v2", pinned, region.pointer, region.size, None)
        outward.add(region.size, copy.seconds)
        checker.fill(region, pattern.complement())
        with gpu.timed() as copy:
            gpu.call("cuMemcpyHtoDAsync_v2", region.pointer, pinned, region.size, None)
        inward.add(region.size, copy.seconds)
        checker.check(region, pattern)
        trips, wrong = trips + 1, checker.findings()
        timer.tick()
    wrong_inward, wrong_outward = _split_by_direction(wrong, pinned, region) if wrong else (None, None)
    return TransferResult(inward.per_second, wrong_inward), TransferResult(outward.per_second, wrong_outward)


def _split_by_direction(wrong: WrongData, pinned: int, region: Region) -> tuple[WrongData | None, WrongData | None]:
    """Splits wrong data into the words that were damaged on the way to the GPU, and those damaged on the way from it.

    A word that is correct in the host's buffer was damaged on the way to the GPU. If both directions damaged words,
    each count includes only the few words whose details were recorded.
    """
    inward: list[BadWord] = []
    outward: list[BadWord] = []
    for word in wrong.first:
        # The address comes from a failing GPU and may be wrong, so it is forced to lie within the buffer.
        on_host = ctypes.c_uint64.from_address(pinned + (word.address % region.size & ~7)).value
        if on_host == word.expected:
            inward.append(word)
        else:
            outward.append(replace(word, found=on_host))
    if inward and outward:
        return WrongData(len(inward), tuple(inward)), WrongData(len(outward), tuple(outward))
    return (wrong, None) if inward else (None, WrongData(wrong.count, tuple(outward)))


def measure_peer_link(source: LinkEnd, destination: LinkEnd, timer: PassTimer) -> TransferResult | None:
    """Tests copies from one GPU to another. Returns None if the two GPUs can't reach each other directly.

    Without direct access, the driver would copy through the host, and the links to the host have already been tested.
    """
    call = source.gpu.call
    directions = ((source.gpu, destination.gpu), (destination.gpu, source.gpu))
    if not all(call.integer("cuDeviceCanAccessPeer", gpu.device, peer.device) for gpu, peer in directions):
        return None
    opened = []
    try:
        for gpu, peer in directions:
            gpu.make_current()
            call("cuCtxEnablePeerAccess", peer.context, 0)
            opened.append((gpu, peer))
    except CudaError as error:
        if error.code not in _NO_PEER_ACCESS:
            raise
    transfer = _send_to_peer(source, destination, timer) if len(opened) == len(directions) else None
    for gpu, peer in opened:  # without NVSwitch, a GPU can have only eight peers at a time
        gpu.make_current()
        call("cuCtxDisablePeerAccess", peer.context)
    return transfer


def _send_to_peer(source: LinkEnd, destination: LinkEnd, timer: PassTimer) -> TransferResult:
    """Sends data by each path, until the time is over or a path gives wrong data. Only the copy engine is timed."""
    size, tile = min(source.region.size, destination.region.size), source.checker.tile
    rate = Rate()
    trips, copying, kernel_bytes, wrong = 0, 0.0, 0, None
    while not wrong and ((trips < _FEWEST_TRIPS and copying < _ENOUGH_COPY_SECONDS) or not timer.is_over):
        seconds, wrong = _copy(source.first(size), destination.first(size))
        rate.add(size, seconds)
        if not (wrong or (trips and timer.is_over)):
            part = min(size, max(1, int(rate.per_second * _KERNEL_SECONDS) // tile) * tile)
            ends = source.first(part), destination.first(part)
            wrong = _store(*ends) or _load(*ends)
            kernel_bytes += part
        trips, copying = trips + 1, copying + seconds
        timer.tick()
    return TransferResult(rate.per_second, wrong, kernel_bytes)


def _copy(source: LinkEnd, destination: LinkEnd) -> tuple[float, WrongData | None]:
    """Has the copy engine copy the source's region. Returns the seconds that the copy took, and any wrong data."""
    pattern = random_pattern()
    destination.fill(destination.region, pattern.complement())
    source.gpu.make_current()
    source.checker.fill(source.region, pattern)
    route = (destination.region.pointer, destination.gpu.context, source.region.pointer, source.gpu.context)
    with source.gpu.timed() as copy:
        source.gpu.call("cuMemcpyPeerAsync", *route, source.region.size, None)
    return copy.seconds, destination.check(destination.region, pattern, "copy_engine")


def _store(source: LinkEnd, destination: LinkEnd) -> WrongData | None:
    """Has a kernel on the source write to the destination's memory, and returns any wrong data."""
    pattern = random_pattern()
    destination.fill(destination.region, pattern.complement())
    source.fill(destination.region, pattern)
    return destination.check(destination.region, pattern, "kernel_stores")


def _load(source: LinkEnd, destination: LinkEnd) -> WrongData | None:
    """Has a kernel on the destination read the source's memory, and returns any wrong data."""
    pattern = random_pattern()
    source.fill(source.region, pattern)
    return destination.check(source.region, pattern, "kernel_loads")
