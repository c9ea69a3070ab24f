"""A simulated libcuda.so.1 for `qualify`. Each context has a `Device`, which runs the real PTX kernels.

Work is done as soon as it is queued. Real contexts do not wait for each other, so the simulator gives an error wherever
two contexts would race on a real GPU.
"""

from __future__ import annotations

import ctypes
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from gpu_health.children.probe import cuda as probe_cuda
from gpu_health.children.stress import cuda
from gpu_health.simulator import device
from gpu_health.simulator.cuda_library import CudaLibrary, Visible
from gpu_health.simulator.device import BadAddress, BadBarrier, Device
from gpu_health.simulator.ptx_translation import InvalidPtx, Kernel, translate
from gpu_health.simulator.world import Gpu

# The speeds of copies in bytes per second. They are low, to match the slow simulated GPU.
_COPY_RATE, _HOST_RATE, _PEER_RATE = 750e3, 250e3, 500e3
_BAD_LINK_SPOILS_EVERY = 1500  # a bad link damages one byte in this many
_NOT_READY = 600

# "to_gpu", "from_gpu", a peer's slot, or a peer's slot with "loads" or "stores".
Link = str | int | tuple[int, str]


@dataclass
class Context:
    """A simulated CUDA context."""

    place: Visible
    device: Device
    peers: set[int] = field(default_factory=set)
    carried: Counter[Link] = field(default_factory=Counter)  # the bytes that were copied over each link
    busy: bool = False  # whether the context has work that nobody has waited for
    sender: Context | None = None  # the context that last copied to this context, or ran a kernel on its memory

    def wait(self) -> None:
        self.device.wait()
        self.busy = False

    def carry(self, link: Link, data: bytes, is_bad: bool) -> bytes:
        """Returns data as it arrives over a link. A bad link damages some bytes."""
        arrived = bytearray(data)
        if is_bad:
            first = -(self.carried[link] + 1) % _BAD_LINK_SPOILS_EVERY
            for place in range(first, len(data), _BAD_LINK_SPOILS_EVERY):
                arrived[place] ^= 0x10
        self.carried[link] += len(data)
        return bytes(arrived)


@dataclass
class Function:
    """A kernel that a context has loaded."""

    context: Context
    kernel: Kernel
    most_shared_bytes: int = device.USUAL_SHARED_BYTES


class Race(Exception):
    """A kernel used the memory of a peer whose work nobody has waited for."""


class MemoryWithPeers(device.Memory):
    """The memory that a context's kernels reach: its own, and that of the peers to which it has access."""

    def __init__(self, context: Context, peers: list[Context], bad_access: Link | None) -> None:
        self._context, self._peers, self._bad_access = context, peers, bad_access

    def read(self, address: int, size: int) -> bytes:
        owner = self._owner(address)
        return self._carry(owner, "loads", owner.device.memory.read(address, size))

    def write(self, address: int, data: bytes) -> None:
        owner = self._owner(address)
        owner.device.memory.write(address, self._carry(owner, "stores", data))

    def _owner(self, address: int) -> Context:
        for peer in self._peers:
            if peer.device.memory.holds(address):
                if peer.busy:
                    raise Race
                peer.sender = self._context
                return peer
        return self._context

    def _carry(self, owner: Context, access: str, data: bytes) -> bytes:
        link = owner.place[0], access
        return data if owner is self._context else self._context.carry(link, data, link == self._bad_access)


def _shared_bytes_on_request(gpu: Gpu) -> int:
    return device.MOST_SHARED_BYTES if gpu["capability"] >= 70 else 0


class StressLibrary(CudaLibrary):
    """Adds the calls that `qualify` needs to the simulated CUDA library."""

    def __init__(self) -> None:
        super().__init__()
        self._objects: list[Any] = [None]  # a handle is an index into this list
        self._active: Context
        for symbol in cuda.PROTOTYPES.keys() - probe_cuda.PROTOTYPES.keys():
            setattr(self, symbol, ctypes.CFUNCTYPE(ctypes.c_int, *cuda.PROTOTYPES[symbol])(self._guarded(symbol)))

    def _new_handle(self, value: object) -> int:
        self._objects.append(value)
        return len(self._objects) - 1

    def _card(self, context: Context | None = None) -> Gpu:
        return self._gpu((context or self._active).place[0])

    def _memory_of(self, context: Context) -> device.DeviceMemory:
        """Returns the context's memory, after giving it the faults that are now set for its GPU."""
        memory, gpu = context.device.memory, self._card(context)
        memory.stuck_bit, memory.aliased = gpu["stuck_bit"], gpu["aliased"]
        return memory

    def _copy_over_link(self, link: Link, data: bytes, rate: float) -> bytes:
        """Simulates a copy over a link, and returns the data as it arrives."""
        context, gpu = self._active, self._card()
        context.device.begin_work()
        context.device.work(len(data) / rate / gpu["link_speed"] / gpu["peer_speeds"].get(str(link), 1))
        return context.carry(link, data, gpu["bad_link"] == link)

    def _cuDeviceGetAttribute(self, value: Any, attribute: int, ordinal: int) -> None:
        gpu = self._gpu(self._visible[ordinal][0])
        value[0] = {
            probe_cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: gpu["capability"] // 10,
            probe_cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: gpu["capability"] % 10,
            cuda.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: device.MOST_THREADS,
            cuda.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: device.MULTIPROCESSORS,
            cuda.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: device.USUAL_SHARED_BYTES,
            cuda.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: _shared_bytes_on_request(gpu),
            cuda.CU_DEVICE_ATTRIBUTE_INTEGRATED: gpu["integrated"],
            # With these two, the simulated copies reach 85% of the rated speed, as on a real card.
            cuda.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: 110,
            cuda.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: 64,
        }[attribute]

    def _cuCtxCreate_v2(self, context: Any, flags: int, ordinal: int) -> int:
        if error := super()._cuCtxCreate_v2(context, flags, ordinal):
            return error
        place = self._visible[ordinal]
        self._active = Context(place, Device(place[0]))
        context[0] = self._new_handle(self._active)
        return 0

    def _cuCtxSetCurrent(self, context: int) -> None:
        self._active = self._objects[context]
        self._current = self._active.place

    def _cuCtxSynchronize(self) -> None:
        self._active.wait()

    def _cuDeviceCanAccessPeer(self, can_access: Any, ordinal: int, peer: int) -> None:
        group, peer_group = (self._gpu(self._visible[each][0])["peer_group"] for each in (ordinal, peer))
        can_access[0] = group is not None and group == peer_group

    def _cuCtxEnablePeerAccess(self, peer: int, flags: int) -> int:
        if peer in self._active.peers:
            return 704
        self._active.peers.add(peer)
        return 0

    def _cuCtxDisablePeerAccess(self, peer: int) -> None:
        self._active.peers.remove(peer)

    def _cuStreamCreate(self, stream: Any, flags: int) -> None:
        stream[0] = self._new_handle(None)

    def _cuEventCreate(self, event: Any, flags: int) -> None:
        event[0] = self._new_handle([self._active, None])

    def _cuEventRecord(self, event: int, stream: int | None) -> int:
        if self._objects[event][0] is not self._active:
            return 400
        self._objects[event][1] = self._active.device.clock
        return 0

    def _cuEventSynchronize(self, event: int) -> None:
        self._objects[event][0].wait()

    def _cuEventElapsedTime(self, milliseconds: Any, start: int, end: int) -> None:
        milliseconds[0] = 1000 * (self._objects[end][1] - self._objects[start][1])

    def _cuMemGetInfo_v2(self, free: Any, total: Any) -> None:
        free[0], total[0] = self._active.device.memory.free, device.MEMORY_BYTES

    def _cuMemAlloc_v2(self, address: Any, size: int) -> int:
        self._world.note("alloc", bytes=size)
        address[0] = self._active.device.memory.allocate(size) or 0
        return 0 if address[0] else cuda.CUDA_ERROR_OUT_OF_MEMORY

    def _cuMemAllocHost_v2(self, address: Any, size: int) -> None:
        buffer = ctypes.create_string_buffer(size)
        self._new_handle(buffer)
        address[0] = ctypes.addressof(buffer)

    def _cuMemsetD8_v2(self, address: int, value: int, size: int) -> None:
        self._memory_of(self._active).write(address, bytes([value]) * size)

    def _cuMemcpyHtoD_v2(self, address: int, source: int, size: int) -> None:
        self._memory_of(self._active).write(
            address, self._copy_over_link("to_gpu", ctypes.string_at(source, size), _HOST_RATE)
        )

    def _cuMemcpyDtoH_v2(self, destination: int, address: int, size: int) -> None:
        data = self._memory_of(self._active).read(address, size)
        self._active.busy = False
        ctypes.memmove(destination, self._copy_over_link("from_gpu", data, _HOST_RATE), size)

    def _cuMemcpyHtoDAsync_v2(self, address: int, source: int, size: int, stream: int | None) -> None:
        self._world.note("host_copy", gpu=self._active.place[0])
        self._cuMemcpyHtoD_v2(address, source, size)

    def _cuMemcpyDtoHAsync_v2(self, destination: int, address: int, size: int, stream: int | None) -> None:
        self._cuMemcpyDtoH_v2(destination, address, size)

    def _cuMemcpyDtoDAsync_v2(self, destination: int, source: int, size: int, stream: int | None) -> None:
        memory = self._memory_of(self._active)
        memory.write(destination, memory.read(source, size))
        self._active.device.work(size / _COPY_RATE / self._card()["speed"])

    def _cuMemcpyPeerAsync(self, to: int, receiver: int, source: int, sender: int, size: int, _: int | None) -> int:
        peer: Context = self._objects[receiver]
        if peer.busy:
            return _NOT_READY
        self._active.busy, peer.sender = True, self._active
        data = self._memory_of(self._objects[sender]).read(source, size)
        # Without peer access, the copy goes through the host.
        rate = _PEER_RATE if receiver in self._active.peers else _HOST_RATE / 2
        self._memory_of(peer).write(to, self._copy_over_link(peer.place[0], data, rate))
        return 0

    def _cuModuleLoadData(self, module: Any, image: int) -> int:
        if error := super()._cuModuleLoadData(module, image):
            return error
        source = ctypes.string_at(image).decode()
        if int(source.split()[3].removeprefix("sm_")) > self._card()["capability"]:
            return 218
        try:
            module[0] = self._new_handle(translate(source))
        except InvalidPtx:
            return 218
        return 0

    def _cuModuleGetFunction(self, function: Any, module: int, name: bytes) -> None:
        function[0] = self._new_handle(Function(self._active, self._objects[module][name.decode()]))

    def _cuFuncSetAttribute(self, function: int, attribute: int, value: int) -> int:
        is_known = attribute == cuda.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        if not is_known or value > _shared_bytes_on_request(self._card()):
            return 1
        self._objects[function].most_shared_bytes = value
        return 0

    def _memory_for_kernels(self, context: Context) -> device.Memory:
        own, peers = self._memory_of(context), [self._objects[peer] for peer in context.peers]
        for peer in peers:
            self._memory_of(peer)
        bad_access = self._card()["bad_peer_access"]
        return MemoryWithPeers(context, peers, bad_access and tuple(bad_access)) if peers else own

    def _cuLaunchKernel(self, *arguments: Any) -> int:
        handle, blocks, _, _, threads, _, _, shared_bytes, _, pointers, _ = arguments
        function: Function = self._objects[handle]
        context, kernel = function.context, function.kernel
        if context is not self._active:
            return 400
        if context.sender and context.sender.busy:
            return _NOT_READY
        context.busy, context.sender = True, None
        if not (blocks and 0 < threads <= device.MOST_THREADS and shared_bytes <= function.most_shared_bytes):
            return 1
        parameters = [
            int.from_bytes(ctypes.string_at(pointers[place], size), "little")
            for place, size in enumerate(kernel.parameter_sizes)
        ]
        memory = self._memory_for_kernels(context)
        try:
            context.device.launch(self._card(), memory, kernel, (blocks, threads, shared_bytes), parameters)
        except (BadAddress, BadBarrier, Race) as error:
            return {BadAddress: 700, BadBarrier: 719, Race: _NOT_READY}[type(error)]
        return 0
