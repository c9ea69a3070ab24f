"""Runs one CUDA probe.

The probe starts CUDA, lists the devices that it sees, and waits. It creates a context only if its parent then names a
device on standard input. cuInit is slow, so this lets the parent decide from the GPU's state after cuInit.
"""

import ctypes
import os
import time

from gpu_health.children import channel
from gpu_health.children.probe import cuda, ptx
from gpu_health.children.probe.cuda import Cuda, CudaError, UnusableLibrary

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpu_health.children.probe.protocol import Device, Message
    from gpu_health.model.facts import Phase

_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x20), ord('"'), ord("\\"))}

# After these CUDA errors, PTX for an older target may still load. They mean that there is no code for this GPU, that
# the PTX did not compile, and that the PTX is too new.
TRY_OLDER_TARGET = (209, 218, 222)


def to_json(value: object) -> str:
    """Returns the JSON text of a dict, list, string or finite number.

    The json package is not used, because importing it would make a probe's start-up a third slower.
    """
    if isinstance(value, str):
        return '"' + value.translate(_ESCAPES) + '"'
    if isinstance(value, dict):
        return "{" + ",".join(f"{to_json(name)}:{to_json(member)}" for name, member in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(to_json, value)) + "]"
    return repr(value)


def send(message: "Message") -> None:
    channel.send_line(to_json(message))


def begin_phase(phase: "Phase") -> None:
    """Tells the parent that a phase of the probe begins."""
    send({"kind": "phase", "at": time.monotonic(), "phase": phase})


def report_failure(error: str, code: int, detail: str) -> None:
    """Tells the parent that the probe has failed."""
    send({"kind": "failed", "at": time.monotonic(), "error": error, "code": code, "detail": detail})


def library_path() -> str:
    """Returns the path of the CUDA library that this process has loaded, or "" if the path can't be found."""
    try:
        with open("/proc/self/maps", errors="replace") as maps:
            return next((line[line.index("/") : -1] for line in maps if "/libcuda.so" in line), "")
    except OSError:
        return ""


def list_devices(call: Cuda) -> list[int]:
    """Starts CUDA, sends the list of visible devices to the parent, and returns their CUDA device handles."""
    call("cuInit", 0)
    devices = [call.integer("cuDeviceGet", ordinal) for ordinal in range(call.integer("cuDeviceGetCount"))]
    listed: list[Device] = []
    for device in devices:
        uuid = ctypes.create_string_buffer(16)
        call("cuDeviceGetUuid_v2" if call.has("cuDeviceGetUuid_v2") else "cuDeviceGetUuid", uuid, device)
        mode = call.integer("cuDeviceGetAttribute", cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device)
        listed.append({"uuid": uuid.raw.hex(), "mode": mode})
    send({"kind": "listed", "at": time.monotonic(), "devices": listed})
    return devices


def load_kernel(call: Cuda, device: int) -> ctypes.c_void_p:
    """Loads the probe's kernel for the newest target that the driver accepts, and returns the CUDA module."""
    major = call.integer("cuDeviceGetAttribute", cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call.integer("cuDeviceGetAttribute", cuda.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    *newer, oldest = ptx.sources(10 * major + minor)
    for source in newer:
        try:
            return call.handle("cuModuleLoadData", source)
        except CudaError as error:
            if error.code not in TRY_OLDER_TARGET:
                raise
    return call.handle("cuModuleLoadData", oldest)


def exercise(call: Cuda, device: int) -> None:
    """Creates a context on the device, runs the kernel, checks its result, and reports the outcome to the parent."""
    begin_phase("context")
    context = call.handle("cuCtxCreate_v2", cuda.CU_CTX_SCHED_BLOCKING_SYNC, device)

    begin_phase("memory")
    words = (ctypes.c_uint32 * ptx.WORDS).from_buffer_copy(os.urandom(4 * ptx.WORDS))
    seed = ctypes.c_uint32.from_buffer_copy(os.urandom(4))
    expected = ptx.expected(words[:], seed.value)
    address = ctypes.c_ulonglong()
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.sizeof(words))
    call("cuMemcpyHtoD_v2", address, words, ctypes.sizeof(words))

    begin_phase("kernel")
    function = call.handle("cuModuleGetFunction", load_kernel(call, device), ptx.ENTRY)
    parameters = (ctypes.c_void_p * 2)(ctypes.addressof(address), ctypes.addressof(seed))
    call("cuLaunchKernel", function, ptx.BLOCKS, 1, 1, ptx.THREADS, 1, 1, 0, None, parameters, None)
    call("cuCtxSynchronize")

    begin_phase("verify")
    call("cuMemcpyDtoH_v2", words, address, ctypes.sizeof(words))
    if words[:] != expected:
        wrong = sum(got != wanted for got, wanted in zip(words[:], expected, strict=True))
        report_failure("wrong_result", 0, f"{wrong} of {ptx.WORDS} values were wrong")
        return

    begin_phase("context")  # a hang while the context is destroyed counts as a hang in the context phase
    call("cuCtxDestroy_v2", context)
    send({"kind": "passed", "at": time.monotonic()})


def main(library: object = None) -> None:
    """Runs the probe, and exits. If `library` is given, it is used in place of the real CUDA library."""
    channel.die_with_parent()
    channel.take_name(channel.PROBE_NAME)
    begin_phase("init")
    try:
        call = Cuda(library)
        send({"kind": "library", "path": library_path()})
        devices = list_devices(call)
        if ordinal := os.read(0, 16).strip():
            exercise(call, devices[int(ordinal)])
    except CudaError as error:
        report_failure(error.name, error.code, error.call)
    except UnusableLibrary as error:
        send({"kind": "obstacle", "at": time.monotonic(), "error": "no_library", "detail": str(error)})
    except Exception as error:
        detail = channel.describe_bug(error)
        send({"kind": "obstacle", "at": time.monotonic(), "error": "not_started", "detail": detail})
    os._exit(0)  # skips the driver's exit handlers, which could hang; Linux frees everything anyway
