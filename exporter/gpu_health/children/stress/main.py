"""Carries out the commands that `qualify` sends to its child process.

The child creates no context until it gets a command. So the parent can first check that the GPU is still free after
cuInit.
"""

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
from gpu_health.children.stress.memory import MemoryPass, budget_for_gpu
from gpu_health.children.stress.patterns import Checker, Region
from gpu_health.children.stress.protocol import Answer, Message

# These errors are not the GPU's fault. They mean that the exporter made a wrong request, or that the driver can't
# compile the exporter's kernels.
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
    """Tells the parent that this process is still working, and what fraction of the current pass is done."""
    send({"kind": "alive", "fraction": fraction})


def report_cannot_run(detail: str) -> None:
    """Tells the parent that the test can't run, through no fault of the GPU."""
    send({"kind": "failed", "ours": True, "detail": detail, "error": "", "code": 0})


class Passes:
    """The commands that the parent can send. Each public method is one command.

    Each GPU gets its own child, which runs `open`, `memory`, `host` and `compute`. One more child then runs `open_peer`
    and `link` on all the GPUs.
    """

    def __init__(self, call: StressCuda) -> None:
        self._call = call
        self._peers: dict[int, transfers.LinkEnd] = {}

    def open(self, cap: int | None) -> Answer:
        """Creates the context, and allocates all the memory that the passes need. `cap` limits the bytes tested.

        Nothing is allocated later, so any later change in the GPU's used memory comes from another process.
        """
        gpu = GpuContext(self._call, 0)
        checker = Checker(gpu)
        self._compute = ComputePass(gpu)
        budget = budget_for_gpu(gpu, cap, checker.tile)
        size = min(budget.chunk, transfers.HOST_COPY)
        self._pinned = transfers.pinned_memory(gpu, size)
        self._memory = MemoryPass(gpu, checker, budget, PassTimer(0, report))
        self._link_end = transfers.LinkEnd(gpu, checker, self._memory.regions[0]._replace(size=size))
        return Answer(held=gpu.allocated_bytes)

    def memory(self, seconds: float) -> Answer:
        """Tests the GPU's memory."""
        return Answer(memory=self._memory.run(PassTimer(seconds, report)))

    def host(self, seconds: float) -> Answer:
        """Tests copies between the host and the GPU."""
        to_gpu, from_gpu = transfers.measure_host_link(self._link_end, self._pinned, PassTimer(seconds, report))
        return Answer(to_gpu=to_gpu, from_gpu=from_gpu)

    def compute(self, seconds: float) -> Answer:
        """Tests the GPU's arithmetic and shared memory, and its memory under that load."""
        compute, wrong = self._compute.run(self._memory, PassTimer(seconds, report))
        return Answer(compute=compute, memory=self._memory.result(wrong) if wrong else None)

    def open_peer(self, ordinal: int, cap: int | None) -> Answer:
        """Creates a context on one GPU, and allocates and checks its buffer for copies between GPUs."""
        gpu = GpuContext(self._call, ordinal)
        checker = Checker(gpu)
        size = min(budget_for_gpu(gpu, cap, checker.tile).chunk, transfers.PEER_COPY)
        self._peers[ordinal] = end = transfers.LinkEnd(gpu, checker, Region(gpu.allocate(size), size))
        return Answer(held=gpu.allocated_bytes, bad_peer_buffer=end.check_memory())

    def link(self, source: int, destination: int, seconds: float) -> Answer:
        """Tests copies, and the stores and loads of kernels, from one GPU to another."""
        return Answer(
            to_peer=transfers.measure_peer_link(
                self._peers[source], self._peers[destination], PassTimer(seconds, report)
            )
        )


def finish_kernel_on_sigterm(call: StressCuda) -> None:
    """Makes SIGTERM wait for the running GPU kernel before it ends this process.

    A process that dies while a GPU kernel runs can cause an Xid. If the GPU hangs, the parent sends SIGKILL later.
    """

    def on_term(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with contextlib.suppress(CudaError):
            call("cuCtxSynchronize")
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, on_term)


def serve(call: StressCuda, devices: int) -> None:
    """Starts CUDA, checks that it lists the expected number of devices, and answers commands until the input ends."""
    call("cuInit", 0)
    if (listed := call.integer("cuDeviceGetCount")) != devices:
        raise PassCannotRun(f"CUDA lists {listed} devices, but the test expected {devices}")
    finish_kernel_on_sigterm(call)
    passes = Passes(call)
    send({"kind": "answered", "answer": Answer()})
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        send({"kind": "answered", "answer": getattr(passes, command)(*arguments)})


def main(library: object = None) -> None:
    """Runs the child, and exits. If `library` is given, it is used in place of the real CUDA library."""
    channel.die_with_parent()
    channel.take_name(channel.STRESS_NAME)
    report(0.0)
    try:
        serve(StressCuda(library), devices=int(sys.argv[1]))
    except CudaError as error:
        is_exporter_error = error.code in OUR_ERRORS
        send(
            {"kind": "failed", "ours": is_exporter_error, "detail": error.call, "error": error.name, "code": error.code}
        )
    except (PassCannotRun, UnusableLibrary) as error:
        report_cannot_run(str(error))
    except Exception as error:
        report_cannot_run(channel.describe_bug(error))
    os._exit(0)  # skips the driver's exit handlers, which could hang; Linux frees everything anyway
