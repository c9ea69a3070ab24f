"""Reads many of NVML's field values in one call."""

from __future__ import annotations

import ctypes
import operator
import struct
from collections.abc import Callable, Iterable
from typing import Any

import pynvml

from gpu_health.children.nvml.calls import UNSUPPORTED, NvmlDevice, NvmlRefused, driver_version
from gpu_health.model.readings import Field

_CALL = "nvmlDeviceGetFieldValues"
_REQUEST = struct.Struct("II32x")  # the field ID and scope ID of an nvmlFieldValue_t
# The type, result code and value of an nvmlFieldValue_t. Reading them through pynvml's structs costs three times more.
_ANSWER = struct.Struct("24xII8s")
_UNION_MEMBERS = [struct.Struct(code) for code in "dILQqiH"]  # indexed by nvmlValueType_t
_WORKING_LINK_STATES = (
    pynvml.NVML_NVLINK_STATE_ACTIVE,
    pynvml.NVML_NVLINK_STATE_SLEEP,
)  # a sleeping link wakes for traffic

Value = float | NvmlRefused | None  # None if the field is unsupported


def is_known(field: Field) -> bool:
    """Says whether both the installed driver and the installed pynvml know this field."""
    return tuple(driver_version) >= field.first_driver and hasattr(pynvml, f"NVML_FI_DEV_{field.name}")


class FieldBatch:
    """A set of fields that are read together in one NVML call."""

    def __init__(self, fields: Iterable[Field], link_count: int) -> None:
        self._link_count = link_count
        self._ids = list(dict.fromkeys(each for field in fields for each in self._ids_of(field)))
        self.request = b"".join(_REQUEST.pack(*each) for each in self._ids)
        self._array = pynvml.c_nvmlFieldValue_t * len(self._ids)

    def read(self, device: NvmlDevice) -> list[Value] | None:
        buffer = self._array.from_buffer_copy(self.request)
        if not device.fill(_CALL, ctypes.c_int(len(buffer)), buffer):
            return None
        return [
            _UNION_MEMBERS[kind].unpack_from(union)[0] if not code and kind < len(_UNION_MEMBERS) else _failure(code)
            for kind, code, union in _ANSWER.iter_unpack(bytes(buffer))
        ]

    def picker(self, field: Field) -> Callable[[list[Value]], Value]:
        """Returns a function that picks this field's value from the result of `read`."""
        positions = [self._ids.index(each) for each in self._ids_of(field)]
        if field.over_links is None:
            return operator.itemgetter(positions[0])
        return lambda values: _combine_links(field, [values[position] for position in positions])

    def _ids_of(self, field: Field) -> list[tuple[int, int]]:
        number = getattr(pynvml, f"NVML_FI_DEV_{field.name}")
        return [(number, scope) for scope in (range(self._link_count) if field.over_links else [field.scope])]


def _failure(code: int) -> NvmlRefused | None:
    return None if code in UNSUPPORTED else NvmlRefused(_CALL, code or pynvml.NVML_ERROR_UNKNOWN)


def _combine_links(field: Field, values: list[Any]) -> Value:
    """Combines a field's values for all NVLinks into a sum, or into a count of the links that are up or down."""
    known: list[float] = []
    for value in values:
        if isinstance(value, NvmlRefused):
            return value
        if value is not None:
            known.append(value)
    if field.over_links == "sum":
        return sum(known) if known else None
    # The link state field is only known to work on Hopper and later. If it shows no link up, it is treated as
    # unsupported, so that the older call nvmlDeviceGetNvLinkState decides.
    if not (up := sum(map(known.count, _WORKING_LINK_STATES))):
        return None
    return up if field.over_links == "up" else len(known) - up
