"""Reads the rows of the telemetry table from one GPU."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

import pynvml

from gpu_health.children import composite
from gpu_health.children.gpm import Sampler
from gpu_health.children.nvml import GRAVE, Device, FieldId, Refused, driver_version
from gpu_health.readings import NVLINK_RATE, Call, Field, Reading, Source

_NOT_YET = Refused("", pynvml.NVML_ERROR_NOT_READY)
_NVLINK_TOTALS = ("gpu_nvlink_transmit_bytes_total", "gpu_nvlink_receive_bytes_total")


def _field_id(field: Field) -> FieldId:
    return getattr(pynvml, f"NVML_FI_DEV_{field.name}"), field.scope


def _is_known_to_driver(source: Source) -> bool:
    return not isinstance(source, Field) or tuple(driver_version) >= source.first_driver


class Telemetry:
    def __init__(self, device: Device, rows: Iterable[Reading], gpu_instance: int | None = None) -> None:
        self._device = device
        self._rows = tuple(rows)
        self._sampler = Sampler(device, gpu_instance)
        self._constants: dict[str, float] = {}
        self._nvlink: tuple[float, float] | None = None
        self.ask_everything_again()

    def ask_everything_again(self) -> None:
        """What is supported can change, as when MIG is switched."""
        self._plan = [
            (row, row.key, list(filter(_is_known_to_driver, row.sources)))
            for row in self._rows
            if row.key not in self._constants
        ]
        self._field_ids = {
            source: _field_id(source)
            for row in self._rows
            for source in row.sources
            if isinstance(source, Field) and _is_known_to_driver(source)
        }

    def close(self) -> None:
        self._sampler.close()

    def read(self) -> dict[str, float]:
        """The readings that can be had, in base units."""
        values = dict(self._constants)
        answers: dict[object, Any] = {}  # each call is made once, however many rows it serves
        for row, key, sources in self._plan:
            raw = self._first_supported(sources, answers)
            multiplier, divisor, low, high = row.unit
            if raw is None or not low <= raw <= high:
                continue
            if row.mask:
                values[key] = int(bool(int(raw) & row.mask))
            else:
                values[key] = raw * multiplier / divisor if divisor > 1 else raw * multiplier
            if row.once:
                self._constants[key] = values[key]
                sources.clear()
        self._plan = [step for step in self._plan if step[2]]
        self._add_nvlink_rate(values)
        return values

    def _first_supported(self, sources: list[Source], answers: dict[object, Any]) -> float | None:
        while sources:
            answer = self._answer(sources[0], answers)
            if isinstance(answer, Refused):
                if answer.code in GRAVE:
                    raise answer
                return None
            if answer is not None:
                return answer  # type: ignore[no-any-return]
            del sources[0]
        return None

    def _answer(self, source: Source, answers: dict[object, Any]) -> Any:
        """A number, the refusal, or None if the source is unsupported."""
        key = source[:2] if isinstance(source, Call) else type(source)
        if key not in answers:
            try:
                answers[key] = self._fetch(source)
            except Refused as refusal:
                answers[key] = refusal.with_traceback(None)
        answer = answers[key]
        if answer is None or isinstance(answer, Refused):
            return answer
        if isinstance(source, Call):
            if source.pick is None:
                return answer
            return answer[source.pick] if isinstance(source.pick, int) else getattr(answer, source.pick)
        if isinstance(source, Field):
            return answer.get(self._field_ids[source])
        return answer.get(source, _NOT_YET)

    def _fetch(self, source: Source) -> Any:
        if isinstance(source, Field):
            return self._device.fields(self._field_ids.values())
        if not isinstance(source, Call):
            return self._sampler.figures()
        if source.function.startswith("nvml"):
            return self._device.ask(source.function, *source.args)
        return getattr(composite, source.function)(self._device, *source.args)

    def _add_nvlink_rate(self, values: dict[str, float]) -> None:
        if not all(key in values for key in _NVLINK_TOTALS):
            return
        now, total = time.monotonic(), sum(values[key] for key in _NVLINK_TOTALS)
        then, before = self._nvlink or (now, total)
        if now > then and total >= before:
            values[NVLINK_RATE] = (total - before) / (now - then)
        self._nvlink = now, total
