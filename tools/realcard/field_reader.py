"""A helper process that takes readings with the worker's code, both from NVML's field values and by single calls."""

from __future__ import annotations

import ctypes
import re
import time
from typing import Any

import pynvml

from gpu_health.children.nvml.calls import NvmlCaller, NvmlDevice, NvmlRefused, driver_version
from gpu_health.children.nvml.telemetry import Telemetry
from gpu_health.model.readings import READINGS, Reading
from tools.realcard import libraries
from tools.realcard.serving import serve


class _SwitchedFields:
    """An NVML library whose field values can be turned off, so that the worker's code uses single calls instead."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self.has_fields = True
        self.has_answered_a_field = False

    def __getattr__(self, symbol: str) -> Any:
        return getattr(self._library, symbol)

    def nvmlDeviceGetFieldValues(self, handle: Any, count: ctypes.c_int, fields: Any) -> int:
        if not self.has_fields:
            return int(pynvml.NVML_ERROR_NOT_SUPPORTED)
        code = int(self._library.nvmlDeviceGetFieldValues(handle, count, fields))
        self.has_answered_a_field |= not code and any(not field.nvmlReturn for field in fields)
        return code


class FieldReader:
    """The commands that the step `fields` sends to this process."""

    def __init__(self) -> None:
        self._library = pynvml.nvmlLib = _SwitchedFields(libraries.nvml())
        self._handle: Any = None

    def open(self, index: int) -> list[str]:
        """Opens the GPU, and returns the keys of the readings that the GPU gives as field values."""
        try:
            pynvml.nvmlInit()
            driver_version[:] = map(int, re.findall(r"[0-9]+", pynvml.nvmlSystemGetDriverVersion()))
            self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError as error:
            raise RuntimeError(f"NVML gives error {error.value}") from None
        # Readings on the "late" schedule take seconds, and profiling readings never come from fields.
        return [row.key for row in READINGS if row.schedule != "late" and not row.is_profiling and self._is_field(row)]

    def compare(self, key: str, times: int, pause: float) -> dict[str, list[float]]:
        """Takes one reading several times in each of the two ways, and returns the values.

        The two ways take turns, so that a reading that changes covers the same range in both.
        """
        row = next(row for row in READINGS if row.key == key)
        values: dict[str, list[float]] = {"field": [], "single": []}
        for _ in range(times):
            for way, found in values.items():
                if (value := self._read(row, has_fields=way == "field")) is not None:
                    found.append(value)
                time.sleep(pause)
        return values

    def _is_field(self, row: Reading) -> bool:
        self._library.has_answered_a_field = False
        self._read(row, has_fields=True)
        return self._library.has_answered_a_field

    def _read(self, row: Reading, has_fields: bool) -> float | None:
        self._library.has_fields = has_fields
        device = NvmlDevice(NvmlCaller(0))  # A new device object does not remember which calls were unsupported.
        device.handle = self._handle
        try:
            return Telemetry(device, [row]).read_all().get(row.key)
        except NvmlRefused as refusal:
            raise RuntimeError(f"{refusal.call} gives NVML error {refusal.code}") from None


if __name__ == "__main__":
    serve(FieldReader())
