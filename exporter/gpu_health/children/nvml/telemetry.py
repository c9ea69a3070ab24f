"""Reads rows of the telemetry table from one GPU, with as few calls as it can, and holds their latest values."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import pynvml

from gpu_health.children.nvml import derived_readings, fields
from gpu_health.children.nvml.calls import GRAVE, NvmlDevice, NvmlRefused
from gpu_health.children.nvml.derived_readings import ProfilingSampler
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.readings import NVLINK_RATE, Call, Field, Gpm, Number, Reading, Schedule, Source

_NOT_YET = NvmlRefused("", pynvml.NVML_ERROR_NOT_READY)
_NVLINK_SENT: ReadingKey = "gpu_nvlink_transmit_bytes_total"
_NVLINK_RECEIVED: ReadingKey = "gpu_nvlink_receive_bytes_total"
_PLAIN = (int, tuple, list)  # answers that can be compared with the last one
_MAX_PLANS = 32

Keys = frozenset[ReadingKey]


class _Query:
    """One call, and the rows that it answers."""

    def __init__(self, name: object, fetch: Callable[[], Any]) -> None:
        self.name, self.fetch = name, fetch
        self.rows: list[tuple[ReadingKey, Source, Callable[[Any], Any], Reading]] = []  # the third is the picker
        self.answer: object = _NOT_YET  # the last one, if it is plain
        self.values: dict[ReadingKey, float] = {}  # that it gave
        self.refusals: dict[ReadingKey, NvmlRefused] = {}


class Telemetry:
    def __init__(self, device: NvmlDevice, rows: Iterable[Reading], gpu_instance: int | None = None) -> None:
        self._device = device
        self._rows = {row.key: row for row in rows}
        self._sampler = ProfilingSampler(device, gpu_instance)
        self.values: dict[ReadingKey, float] = {}  # in base units
        self._refusals: dict[ReadingKey, NvmlRefused] = {}
        self._nvlink: tuple[float, float] | None = None
        self.ask_everything_again()

    def ask_everything_again(self) -> None:
        """What is supported can change, as when MIG is switched."""
        self._sources = {
            key: [source for source in row.sources if not isinstance(source, Field) or fields.is_known(source)]
            for key, row in self._rows.items()
            if not (row.once and key in self.values)
        }
        self._plans: dict[tuple[Keys, bool], list[_Query]] = {}
        self._scheduled: dict[tuple[Schedule, ...], Keys] = {}

    def close(self) -> None:
        self._sampler.close()

    @property
    def erring(self) -> list[ReadingKey]:
        """The readings whose calls gave an error when they were last read."""
        return [key for key, refusal in self._refusals.items() if refusal is not _NOT_YET]

    def scheduled(self, *schedules: Schedule) -> Keys:
        """The readings on these schedules, and those that gave no answer last time."""
        if schedules not in self._scheduled:
            self._scheduled[schedules] = frozenset(
                key
                for key, sources in self._sources.items()
                if sources and (getattr(sources[0], "schedule", None) or self._rows[key].schedule) in schedules
            )
        return self._scheduled[schedules].union(self._refusals) if self._refusals else self._scheduled[schedules]

    def read_all(self) -> dict[ReadingKey, float]:
        self.read(frozenset(self._rows))
        return dict(self.values)

    def read(self, keys: Keys) -> None:
        """Brings these up to date in `values`. One that can't be had is taken out."""
        found, refusals = self._ask(keys, use_fields=True)
        if failed_fields := frozenset(key for key in refusals if isinstance(self._sources[key][0], Field)):
            found |= self._ask(failed_fields, use_fields=False)[0]
        self.values |= found
        for key in keys.difference(found):
            if key in self._sources:  # else it never changes, and has been read
                self.values.pop(key, None)
        if refusals or self._refusals:
            earlier = {key: refusal for key, refusal in self._refusals.items() if key not in keys}
            self._refusals = earlier | {key: refusal for key, refusal in refusals.items() if key not in found}
        if _NVLINK_SENT in keys:
            self._add_nvlink_rate()

    def _ask(self, keys: Keys, use_fields: bool) -> tuple[dict[ReadingKey, float], dict[ReadingKey, NvmlRefused]]:
        answers: dict[object, Any] = {}  # these spare a second call when the plan has to be made anew
        while True:
            plan = self._plan(keys, use_fields)
            found: dict[ReadingKey, float] = {}
            refusals: dict[ReadingKey, NvmlRefused] = {}
            for query in plan:
                if query.name not in answers:
                    try:
                        answers[query.name] = query.fetch()
                    except NvmlRefused as refusal:
                        answers[query.name] = refusal.with_traceback(None)
                if (answer := answers[query.name]) != query.answer:
                    self._convert(query, answer)
                found |= query.values
                refusals |= query.refusals
            if self._plans:  # else a source has been dropped
                return found, refusals

    def _plan(self, keys: Keys, use_fields: bool) -> list[_Query]:
        if (plan := self._plans.get((keys, use_fields))) is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[keys, use_fields] = self._make_plan(keys, use_fields)
        return plan

    def _make_plan(self, keys: Keys, use_fields: bool) -> list[_Query]:
        """Groups the rows under the call that answers each one's first source, so that it is made once."""
        chosen: dict[ReadingKey, Source] = {}
        for key, sources in self._sources.items():
            usable = [source for source in sources if use_fields or not isinstance(source, Field)]
            if usable and key in keys:
                chosen[key] = usable[0]
        batch = fields.FieldBatch((each for each in chosen.values() if isinstance(each, Field)), self._link_count())
        queries: dict[object, _Query] = {}
        for key, source in chosen.items():
            name, fetch, pick = self._way_to_read(source, batch)
            queries.setdefault(name, _Query(name, fetch)).rows.append((key, source, pick, self._rows[key]))
        return list(queries.values())

    def _link_count(self) -> int:
        return min(int(self.values.get("nvlink_count", pynvml.NVML_NVLINK_MAX_LINKS)), pynvml.NVML_NVLINK_MAX_LINKS)

    def _way_to_read(
        self, source: Source, batch: fields.FieldBatch
    ) -> tuple[object, Callable[[], Any], Callable[[Any], Any]]:
        """A name for the call, the call, and what takes the source's part from its answer. None means unsupported."""
        device = self._device
        if isinstance(source, Field):
            return batch.request, partial(batch.read, device), batch.picker(source)
        if isinstance(source, Gpm):
            return Gpm, self._sampler.figures, operator.methodcaller("get", source, _NOT_YET)
        if isinstance(source, Number):
            return source, partial(device.number, source.function, *source.args), _whole
        if source.function.startswith("nvml"):
            return source[:2], partial(device.ask, source.function, *source.args), _picker(source)
        return source[:2], partial(getattr(derived_readings, source.function), device, *source.args), _picker(source)

    def _convert(self, query: _Query, answer: Any) -> None:
        """Turns an answer into its rows' values."""
        has_parts = not (answer is None or isinstance(answer, NvmlRefused))
        query.answer, query.values, query.refusals = _NOT_YET, {}, {}
        for key, source, pick, row in query.rows:
            raw = pick(answer) if has_parts else answer
            multiplier, divisor, low, high = row.unit
            if raw is None:  # unsupported, so the next source gets its turn
                self._sources[key].remove(source)
                self._forget_plans()
            elif isinstance(raw, NvmlRefused):
                if raw.code in GRAVE:
                    raise raw
                query.refusals[key] = raw
            elif low <= raw <= high:
                value = min(raw & row.mask, 1) if row.mask else raw * multiplier
                query.values[key] = value / divisor if divisor > 1 else value
                if row.once:
                    self.values[key] = query.values[key]
                    del self._sources[key]
                    self._forget_plans()
        if isinstance(answer, _PLAIN):
            query.answer = answer

    def _forget_plans(self) -> None:
        self._plans.clear()
        self._scheduled.clear()

    def _add_nvlink_rate(self) -> None:
        values = self.values
        values.pop(NVLINK_RATE, None)
        if _NVLINK_SENT not in values or _NVLINK_RECEIVED not in values:
            return
        now, total = time.monotonic(), values[_NVLINK_SENT] + values[_NVLINK_RECEIVED]
        then, before = self._nvlink or (now, total)
        if now > then and total >= before:
            values[NVLINK_RATE] = (total - before) / (now - then)
        self._nvlink = now, total


def _whole(answer: Any) -> Any:
    return answer


def _picker(call: Call) -> Callable[[Any], Any]:
    if call.pick is None:
        return _whole
    return operator.attrgetter(call.pick) if isinstance(call.pick, str) else operator.itemgetter(call.pick)
