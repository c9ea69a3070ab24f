"""The format in which a driver call and its answer are recorded. Both the recorder and the replay use it.

A call's key is the function's name and the arguments that decide the answer, as in `nvmlDeviceGetClockInfo(<0>, 1)`. A
handle is named after the arguments of the call that returned it, so `<0>` means GPU 0 in every process.

An answer is a list: first the return code, then the contents of each output after the call, in hex without trailing
zeros.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from gpu_health.children.probe import ptx

Answer = list[Any]
HandleNames = dict[tuple[type, bytes], str]

ABSENT = "absent"  # Recorded as the return code, under the function's bare name, if the library lacks that function.
HANG = "hang"  # Recorded as the return code if the call has not returned.
HANDLE = "handle"  # Recorded for an output that is a handle, whose value means nothing in another process.
# The keys of these calls leave out the arguments, because input data and device addresses differ in every probe.
_KEYED_BY_SYMBOL = ("cuMemcpy", "cuLaunchKernel", "cuMemFree")
_FIELDS, _METRICS = "nvmlDeviceGetFieldValues", "nvmlGpmMetricsGet"


def to_hex(data: bytes) -> str:
    return data.rstrip(b"\0").hex()


def write(target: Any, text: str) -> None:
    """Fills a ctypes object with the bytes that `to_hex` recorded."""
    size = ctypes.sizeof(target)
    ctypes.memmove(ctypes.addressof(target), bytes.fromhex(text).ljust(size, b"\0"), size)


def is_handle(value: object) -> bool:
    opaque = isinstance(value, ctypes._Pointer) and not ctypes.sizeof(value._type_)
    return opaque or isinstance(value, ctypes.c_void_p)


def _identity(handle: Any) -> tuple[type, bytes]:
    return type(handle), bytes(handle)


def _target(argument: Any) -> Any:
    """Returns the memory that the driver may write through this argument, or None."""
    if isinstance(argument, ctypes._Pointer):
        return argument.contents if argument and not is_handle(argument) else None
    return argument if isinstance(argument, ctypes.Array) else getattr(argument, "_obj", None)


def _is_text_buffer(argument: Any) -> bool:
    target = _target(argument)
    return isinstance(target, ctypes.Array) and target._type_ is ctypes.c_char


class Call:
    """The description of one call, made before the call runs. `handles` names the handles that this process has."""

    def __init__(self, symbol: str, arguments: Sequence[Any], handles: HandleNames, scope: str = "") -> None:
        self.symbol, self.arguments = symbol, arguments
        self._handles, self._scope = handles, scope
        self.outputs = [target for target in map(_target, arguments) if target is not None]
        if symbol.startswith(_KEYED_BY_SYMBOL) or symbol.startswith("nvmlEventSetWait"):
            self._inputs = []
        elif symbol == _FIELDS:
            self._inputs = [self._name(arguments[0])]
        elif symbol == _METRICS:
            self._inputs = [self._name(self.outputs[0].sample2)]
        else:
            self._inputs = list(self._describe())
        self.key = self._key()
        self.items = list(self._items())
        if symbol.startswith(_KEYED_BY_SYMBOL) or symbol in (_FIELDS, _METRICS):
            self.outputs = []

    @property
    def handle_name(self) -> str:
        return f"<{', '.join(self._inputs)}>"

    def name_handles(self) -> None:
        """Gives names to the handles that the call returned. Use this only after the call has succeeded."""
        for handle in filter(is_handle, self.outputs):
            self._handles[_identity(handle)] = self.handle_name
        # The sample now identifies the device that it was taken from.
        if self.symbol in ("nvmlGpmSampleGet", "nvmlGpmMigSampleGet"):
            self._handles[_identity(self.arguments[-1])] = self.handle_name

    def _key(self, *item: int) -> str:
        return f"{self._scope}{self.symbol}({', '.join([*self._inputs, *map(str, item)])})"

    def _name(self, handle: Any) -> str:
        return self._handles.get(_identity(handle), "<?>")

    def _describe(self) -> Iterator[str]:
        """Yields the text of each argument that decides the answer."""
        for place, argument in enumerate(self.arguments):
            target = _target(argument)
            if target is not None:
                # A struct may hold input, such as a version or a sensor. Any other memory only receives the answer.
                if not (is_handle(target) or _is_text_buffer(argument) or isinstance(target, ctypes._SimpleCData)):
                    yield "{" + to_hex(bytes(target)) + "}"
            elif is_handle(argument):
                # CUDA handles are left out, because a probe has only one of each kind. GPM samples are left out,
                # because it does not matter which sample is filled.
                if self.symbol.startswith("nvml") and "GpmSample" not in type(argument).__name__:
                    yield self._name(argument)
            elif not (place and self.symbol.startswith("nvml") and _is_text_buffer(self.arguments[place - 1])):
                value = getattr(argument, "value", argument)
                if isinstance(value, bytes):  # Of PTX source, keep only the lines with the version and the target.
                    value = " ".join(value.decode(errors="replace").split("\n")[:2])
                yield str(value)

    def _items(self) -> Iterator[tuple[str, Any, Any]]:
        """Yields the key, the struct and the result's memory for each item of a batch call.

        Items are recorded one by one, so that a replay can answer a batch that combines them differently.
        """
        if self.symbol == _FIELDS:
            count = getattr(self.arguments[1], "value", self.arguments[1])
            for field in self.outputs[0][:count]:
                yield self._key(field.fieldId, field.scopeId), field, _part(field, "valueType", 16)
        elif self.symbol == _METRICS:
            for metric in self.outputs[0].metrics[: self.outputs[0].numMetrics]:
                yield self._key(metric.metricId), metric, _part(metric, "nvmlReturn", 12)


def _part(item: Any, first_member: str, size: int) -> Any:
    return (ctypes.c_ubyte * size).from_buffer(item, getattr(type(item), first_member).offset)


class ProbeData:
    """Tracks the correct result of a probe, whose input is new each time.

    The recording keeps only the bits of the result that were wrong, so it can be replayed with any input.
    """

    def __init__(self) -> None:
        self._words: list[int] = []

    def follow(self, call: Call) -> None:
        """Updates the correct result when the probe uploads its input or launches its kernel."""
        if call.symbol.startswith("cuMemcpyHtoD"):
            self._words = call.arguments[1][:]
        elif call.symbol == "cuLaunchKernel":
            self._words = ptx.expected(self._words, ctypes.c_uint32.from_address(call.arguments[9][1]).value)

    def xor_right_result(self, data: bytes) -> str:
        """Returns the data XORed with the correct result. This turns a result into its wrong bits, and back again."""
        right = struct.pack(f"{len(self._words)}I", *self._words)
        return to_hex(bytes(a ^ b for a, b in zip(right, data.ljust(len(right), b"\0"), strict=False)))
