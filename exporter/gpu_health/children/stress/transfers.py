"""The transfer passes. A kernel writes the data and a kernel checks it, in memory that has just passed.

The destination holds the data's complement beforehand, so that a copy that is lost shows too.
"""

from __future__ import annotations

import ctypes
from dataclasses import replace
from typing import NamedTuple

from gpu_health.children.probe.cuda import CudaError
from gpu_health.children.stress import cuda
from gpu_health.children.stress.gpu import GpuContext, PassCannotRun, PassTimer, Rate
from gpu_health.children.stress.measurements import BadWord, TransferResult, WrongData
from gpu_health.children.stress.patterns import Checker, Region, noise

# Bytes in one copy: enough that its start doesn't count, over PCIe and over NVLink, and the latter more than any L2.
HOST_COPY, PEER_COPY = 64 * 2**20, 256 * 2**20
_FEWEST_TRIPS = 3
_LONG_ENOUGH = 0.05  # seconds of copying that time a slow link between peers, of which there can be 56, in fewer trips
_NO_PEER_ACCESS = (cuda.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, cuda.CUDA_ERROR_TOO_MANY_PEERS)


class LinkEnd(NamedTuple):
    """A GPU's end of a link."""

    gpu: GpuContext
    checker: Checker
    region: Region

    def check_memory(self) -> WrongData | None:
        self.checker.prove_itself(self.region)
        pattern = noise()
        for each in (pattern, pattern.complement()):
            self.checker.fill(self.region, each)
            self.checker.check(self.region, each)
        return self.checker.findings()


def pinned_memory(gpu: GpuContext, size: int) -> int:
    try:
        return gpu.call.handle("cuMemAllocHost_v2", size).value or 0
    except CudaError as error:
        if error.code == cuda.CUDA_ERROR_OUT_OF_MEMORY:
            raise PassCannotRun(f"the host has no {size} bytes of memory to pin") from None
        raise


def with_host(end: LinkEnd, pinned: int, pace: PassTimer) -> tuple[TransferResult, TransferResult]:
    """To the GPU, and from it."""
    gpu, checker, region = end
    inward, outward = Rate(), Rate()
    trips, wrong = 0, None
    while not wrong and (trips < _FEWEST_TRIPS or not pace.is_over):
        pattern = noise()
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
        pace.tick()
    wrong_inward, wrong_outward = _by_direction(wrong, pinned, region) if wrong else (None, None)
    return TransferResult(inward.per_second, wrong_inward), TransferResult(outward.per_second, wrong_outward)


def _by_direction(wrong: WrongData, pinned: int, region: Region) -> tuple[WrongData | None, WrongData | None]:
    """What the host holds of each bad word says on which way it went bad. With both, only those are counted."""
    inward: list[BadWord] = []
    outward: list[BadWord] = []
    for word in wrong.first:
        # The address comes from a GPU that is failing, so it is kept within the buffer.
        on_host = ctypes.c_uint64.from_address(pinned + (word.address % region.size & ~7)).value
        if on_host == word.expected:
            inward.append(word)
        else:
            outward.append(replace(word, found=on_host))
    if inward and outward:
        return WrongData(len(inward), tuple(inward)), WrongData(len(outward), tuple(outward))
    return (wrong, None) if inward else (None, WrongData(wrong.count, tuple(outward)))


def to_peer(source: LinkEnd, destination: LinkEnd, pace: PassTimer) -> TransferResult | None:
    """None if there is no direct way: the driver would then copy through the host, whose links are already tested."""
    call = source.gpu.call
    ways = ((source.gpu, destination.gpu), (destination.gpu, source.gpu))
    if not all(call.integer("cuDeviceCanAccessPeer", gpu.device, peer.device) for gpu, peer in ways):
        return None
    opened = []
    try:
        for gpu, peer in ways:
            gpu.make_current()
            call("cuCtxEnablePeerAccess", peer.context, 0)
            opened.append((gpu, peer))
    except CudaError as error:
        if error.code not in _NO_PEER_ACCESS:
            raise
    transfer = _copy_to_peer(source, destination, pace) if len(opened) == len(ways) else None
    for gpu, peer in opened:  # without NVSwitch, a GPU can have only eight peers at a time
        gpu.make_current()
        call("cuCtxDisablePeerAccess", peer.context)
    return transfer


def _copy_to_peer(source: LinkEnd, destination: LinkEnd, pace: PassTimer) -> TransferResult:
    size = min(source.region.size, destination.region.size)
    sent, received = source.region._replace(size=size), destination.region._replace(size=size)
    route = (received.pointer, destination.gpu.context, sent.pointer, source.gpu.context)
    rate = Rate()
    trips, copying, wrong = 0, 0.0, None
    while not wrong and ((trips < _FEWEST_TRIPS and copying < _LONG_ENOUGH) or not pace.is_over):
        pattern = noise()
        destination.gpu.make_current()
        destination.checker.fill(received, pattern.complement())
        destination.gpu.finish()
        source.gpu.make_current()
        source.checker.fill(sent, pattern)
        with source.gpu.timed() as copy:
            source.gpu.call("cuMemcpyPeerAsync", *route, size, None)
        rate.add(size, copy.seconds)
        destination.gpu.make_current()
        destination.checker.check(received, pattern)
        trips, copying, wrong = trips + 1, copying + copy.seconds, destination.checker.findings()
        pace.tick()
    return TransferResult(rate.per_second, wrong)
