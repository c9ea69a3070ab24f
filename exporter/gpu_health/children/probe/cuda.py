"""The few calls of CUDA's driver API that a probe needs. A test compares their declarations with cuda.h."""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p

LIBRARY = "libcuda.so.1"

CU_CTX_SCHED_BLOCKING_SYNC = 4  # makes a waiting thread sleep instead of spinning on a core that a job could use
CU_DEVICE_ATTRIBUTE_COMPUTE_MODE = 20
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76

# The _v2 suffixes are needed. cuda.h adds them with macros, which ctypes can't see, and the names without a suffix are
# the old 32-bit interface.
PROTOTYPES: dict[str, tuple[type, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDeviceGetUuid": (c_void_p, c_int),
    "cuDeviceGetUuid_v2": (c_void_p, c_int),
    "cuCtxCreate_v2": (POINTER(c_void_p), c_uint, c_int),
    "cuCtxSynchronize": (),
    "cuCtxDestroy_v2": (c_void_p,),
    "cuMemAlloc_v2": (POINTER(c_ulonglong), c_size_t),
    "cuMemcpyHtoD_v2": (c_ulonglong, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_ulonglong, c_size_t),
    "cuModuleLoadData": (POINTER(c_void_p), c_void_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuLaunchKernel": (c_void_p, *(c_uint,) * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
}


class CudaError(Exception):
    """A CUDA call returned an error code."""

    def __init__(self, call: str, code: int, name: str) -> None:
        self.call, self.code, self.name = call, code, name


class UnusableLibrary(Exception):
    """The CUDA library can't be loaded, or it lacks a function that is needed."""


class Cuda:
    """The CUDA library. Calling this object with a function's name runs the function, and raises any error."""

    prototypes = PROTOTYPES

    def __init__(self, library: object = None) -> None:
        try:
            self._library = library or ctypes.CDLL(LIBRARY)
        except OSError as error:
            raise UnusableLibrary(error) from None

    def has(self, call: str) -> bool:
        return hasattr(self._library, call)

    def __call__(self, call: str, *arguments: object) -> None:
        if code := self._invoke(call, *arguments):
            name = c_char_p()
            self._invoke("cuGetErrorName", code, ctypes.byref(name))
            text = name.value.decode(errors="replace") if name.value else f"CUDA_ERROR_{code}"
            raise CudaError(call, code, text)

    def integer(self, call: str, *arguments: object) -> int:
        """Makes a call that writes an int to its first parameter, and returns that int."""
        result = c_int()
        self(call, ctypes.byref(result), *arguments)
        return result.value

    def handle(self, call: str, *arguments: object) -> c_void_p:
        """Makes a call that writes a handle to its first parameter, and returns that handle."""
        result = c_void_p()
        self(call, ctypes.byref(result), *arguments)
        return result

    def _invoke(self, call: str, *arguments: object) -> int:
        try:
            function = getattr(self._library, call)
        except AttributeError as error:
            raise UnusableLibrary(error) from None
        function.argtypes = self.prototypes[call]
        return int(function(*arguments))
