"""The child's commands. It makes no context until its parent, which looks at the GPU after cuInit, says so."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import sys

from gpu_health.children import channel
from gpu_health.children.probe.cuda import CudaError, UnusableLibrary
from gpu_health.children.stress import transfers
from gpu_health.children.stress.compute import ComputePass
from gpu_health.children.stress.cuda import StressCuda
from gpu_health.children.stress.gpu import GpuContext, PassCannotRun, PassTimer
from gpu_health.children.stress.memory import MemoryPass, budget_of
from gpu_health.children.stress.patterns import Checker, Region
from gpu_health.children.stress.protocol import Answer, Message

# These say that we asked for something wrong, or that the driver can't compile our kernels.
OUR_ERRORS = {
    1: "CUDA_ERROR_INVALID_VALUE",
    200: "CUDA_ERROR_INVALID_IMAGE",
    201: "CUDA_ERROR_INVALID_CONTEXT",
    209: "CUDA_ERROR_NO_BINARY_FOR_GPU",
    218: "CUDA_ERROR_INVALID_PTX",
    221: "CUDA_ERROR_JIT_COMPILER_NOT_FOUND",
    222: "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
    223: "CUDA_ERROR_JIT_COMPILATION_DISABLED",
    400: "CUDA_ERROR_INVALID_HANDLE",
    500: "CUDA_ERROR_NOT_FOUND",
    701: "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
}


def send(message: Message) -> None:
    channel.send_line(json.dumps(message, separators=(",", ":"), default=dataclasses.asdict))


def report(fraction: float) -> None:
    send({"kind": "alive", "fraction": fraction})


def give_up(detail: str) -> None:
    send({"kind": "failed", "ours": True, "detail": detail, "error": "", "code": 0})


class Passes:
    """One child runs `open`, `memory`, `host` and `compute` on one GPU. Another runs `open_peer` and `link` on all."""

    def __init__(self, call: StressCuda) -> None:
        self._call = call
        self._peers: dict[int, transfers.LinkEnd] = {}

    def open(self, cap: int | None) -> Answer:
        """Everything is allocated here, so that from now on any change in the GPU's memory is someone else's."""
        gpu = GpuContext(self._call, 0)
        checker = Checker(gpu)
        self._compute = ComputePass(gpu)
        budget = budget_of(gpu, cap, checker.tile)
        size = min(budget.chunk, transfers.HOST_COPY)
        self._pinned = transfers.pinned_memory(gpu, size)
        self._memory = MemoryPass(gpu, checker, budget, PassTimer(0, report))
        self._end = transfers.LinkEnd(gpu, checker, self._memory.regions[0]._replace(size=size))
        return Answer(held=gpu.held)

    def memory(self, seconds: float) -> Answer:
        return Answer(memory=self._memory.run(PassTimer(seconds, report)))

    def host(self, seconds: float) -> Answer:
        to_gpu, from_gpu = transfers.with_host(self._end, self._pinned, PassTimer(seconds, report))
        return Answer(to_gpu=to_gpu, from_gpu=from_gpu)

    def compute(self, seconds: float) -> Answer:
        compute, wrong = self._compute.run(self._memory, PassTimer(seconds, report))
        return Answer(compute=compute, memory=self._memory.result(wrong) if wrong else None)

    def open_peer(self, ordinal: int, cap: int | None) -> Answer:
        gpu = GpuContext(self._call, ordinal)
        checker = Checker(gpu)
        size = min(budget_of(gpu, cap, checker.tile).chunk, transfers.PEER_COPY)
        self._peers[ordinal] = end = transfers.LinkEnd(gpu, checker, Region(gpu.allocate(size), size))
        return Answer(held=gpu.held, bad_peer_buffer=end.check_memory())

    def link(self, source: int, destination: int, seconds: float) -> Answer:
        return Answer(
            to_peer=transfers.to_peer(self._peers[source], self._peers[destination], PassTimer(seconds, report))
        )


def end_between_launches(call: StressCuda) -> None:
    """A process that dies in mid-kernel can log an Xid. If the GPU hangs, the parent's SIGKILL follows."""

    def on_term(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with contextlib.suppress(CudaError):
            call("cuCtxSynchronize")
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, on_term)


def serve(call: StressCuda, devices: int) -> None:
    call("cuInit", 0)
    if (listed := call.integer("cuDeviceGetCount")) != devices:
        raise PassCannotRun(f"CUDA lists {listed} devices where {devices} were named")
    end_between_launches(call)
    passes = Passes(call)
    send({"kind": "answered", "answer": Answer()})
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        send({"kind": "answered", "answer": getattr(passes, command)(*arguments)})


def main(library: object = None) -> None:
    channel.die_with_parent()
    channel.take_name(channel.STRESS_NAME)
    report(0.0)
    try:
        serve(StressCuda(library), devices=int(sys.argv[1]))
    except CudaError as error:
        ours = error.code in OUR_ERRORS
        send({"kind": "failed", "ours": ours, "detail": error.call, "error": error.name, "code": error.code})
    except (PassCannotRun, UnusableLibrary) as error:
        give_up(str(error))
    except Exception as error:
        give_up(channel.describe_bug(error))
    os._exit(0)  # the kernel frees everything, and the driver's exit handlers could hang
