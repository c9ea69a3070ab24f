"""One CUDA probe.

It starts CUDA, lists the devices that it sees, and waits. It makes a context only if its parent then
names a device on standard input, so the parent decides on what is true after the slow cuInit.

Writes the probe's messages. Importing the json package would add a third to a probe's start-up time.
"""

import ctypes
import os
import time

from gpu_health.children import channel
from gpu_health.children.probe import cuda, ptx
from gpu_health.children.probe.cuda import Cuda, CudaError, UnusableLibrary

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpu_health.children.probe.protocol import Message

_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x20), ord('"'), ord("\\"))}


def to_json(value: object) -> str:
    """For dicts, lists, strings and finite numbers."""
    if isinstance(value, str):
        return '"' + value.translate(_ESCAPES) + '"'
    if isinstance(value, dict):
        return "{" + ",".join(f"{to_json(name)}:{to_json(member)}" for name, member in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(to_json, value)) + "]"
    return repr(value)


def send(message: "Message") -> None:
    channel.send_line(to_json(message))


if TYPE_CHECKING:
    from gpu_health.children.probe.protocol import Device
    from gpu_health.model.facts import Phase

# No code for this GPU, PTX that didn't compile, PTX that is too new: an older target may do.
TRY_OLDER_TARGET = (209, 218, 222)


def begin(phase: "Phase") -> None:
    send({"kind": "phase", "at": time.monotonic(), "phase": phase})


def fail(error: str, code: int, detail: str) -> None:
    send({"kind": "failed", "at": time.monotonic(), "error": error, "code": code, "detail": detail})


def library_path() -> str:
    try:
        with open("/proc/self/maps", errors="replace") as maps:
            return next((line[line.index("/") : -1] for line in maps if "/libcuda.so" in line), "")
    except OSError:
        return ""


def list_devices(call: Cuda) -> list[int]:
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
    begin("context")
    context = call.handle("cuCtxCreate_v2", cuda.CU_CTX_SCHED_BLOCKING_SYNC, device)

    begin("memory")
    words = (ctypes.c_uint32 * ptx.WORDS).from_buffer_copy(os.urandom(4 * ptx.WORDS))
    seed = ctypes.c_uint32.from_buffer_copy(os.urandom(4))
    expected = ptx.expected(words[:], seed.value)
    address = ctypes.c_ulonglong()
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.sizeof(words))
    call("cuMemcpyHtoD_v2", address, words, ctypes.sizeof(words))

    begin("kernel")
    function = call.handle("cuModuleGetFunction", load_kernel(call, device), ptx.ENTRY)
    parameters = (ctypes.c_void_p * 2)(ctypes.addressof(address), ctypes.addressof(seed))
    call("cuLaunchKernel", function, ptx.BLOCKS, 1, 1, ptx.THREADS, 1, 1, 0, None, parameters, None)
    call("cuCtxSynchronize")

    begin("verify")
    call("cuMemcpyDtoH_v2", words, address, ctypes.sizeof(words))
    if words[:] != expected:
        wrong = sum(got != wanted for got, wanted in zip(words[:], expected, strict=True))
        fail("wrong_result", 0, f"{wrong} of {ptx.WORDS} words differ")
        return

    begin("context")  # a hang while letting go is the context's
    call("cuCtxDestroy_v2", context)
    send({"kind": "passed", "at": time.monotonic()})


def main(library: object = None) -> None:
    channel.die_with_parent()
    channel.take_name(channel.PROBE_NAME)
    begin("init")
    try:
        call = Cuda(library)
        send({"kind": "library", "path": library_path()})
        devices = list_devices(call)
        if ordinal := os.read(0, 16).strip():
            exercise(call, devices[int(ordinal)])
    except CudaError as error:
        fail(error.name, error.code, error.call)
    except UnusableLibrary as error:
        send({"kind": "obstacle", "at": time.monotonic(), "error": "no_library", "detail": str(error)})
    except Exception as error:
        detail = channel.describe_bug(error)
        send({"kind": "obstacle", "at": time.monotonic(), "error": "not_started", "detail": detail})
    os._exit(0)  # the kernel frees everything, and the driver's exit handlers could hang
