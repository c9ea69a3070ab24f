"""Takes the readings of the table in `model.readings` from one GPU, with as few NVML calls as possible."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import pynvml

from gpu_health.children.nvml import derived_readings, fields
from gpu_health.children.nvml.calls import WHOLE_GPU_ERRORS, NvmlDevice, NvmlRefused
from gpu_health.children.nvml.derived_readings import ProfilingSampler
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.readings import NVLINK_RATE, Call, Field, Gpm, Number, Reading, Schedule, Source

# Marks a reading that has no answer yet, which does not count as an error.
_NOT_YET = NvmlRefused("", pynvml.NVML_ERROR_NOT_READY)
_NVLINK_SENT: ReadingKey = "gpu_nvlink_transmit_bytes_total"
_NVLINK_RECEIVED: ReadingKey = "gpu_nvlink_receive_bytes_total"
_COMPARABLE_TYPES = (int, tuple, list)  # the types of answer that can be compared with the previous answer
_MAX_PLANS = 32

Keys = frozenset[ReadingKey]


class _Query:
    """One NVML call, and the readings that are taken from its answer."""

    def __init__(self, name: object, fetch: Callable[[], Any]) -> None:
        self.name, self.fetch = name, fetch
        # Each row is (key, source, the function that picks the value from the answer, the `Reading` with that key).
        self.rows: list[tuple[ReadingKey, Source, Callable[[Any], Any], Reading]] = []
        self.answer: object = _NOT_YET  # the previous answer, if its type can be compared
        self.values: dict[ReadingKey, float] = {}  # the values taken from the previous answer
        self.refusals: dict[ReadingKey, NvmlRefused] = {}


class Telemetry:
    """Takes a set of readings from one GPU or GPU instance, and keeps their latest values."""

    def __init__(self, device: NvmlDevice, rows: Iterable[Reading], gpu_instance: int | None = None) -> None:
        self._device = device
        self._rows = {row.key: row for row in rows}
        self._sampler = ProfilingSampler(device, gpu_instance)
        self.values: dict[ReadingKey, float] = {}  # the latest values, in base units such as bytes
        self._refusals: dict[ReadingKey, NvmlRefused] = {}
        self._nvlink: tuple[float, float] | None = None  # the time and the byte total of the previous NVLink reading
        self.ask_everything_again()

    def ask_everything_again(self) -> None:
        """Forgets which sources were unsupported. Support can change, for example when MIG is switched on or off."""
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
        """Returns the keys of the readings that gave an error when they were last read."""
        return [key for key, refusal in self._refusals.items() if refusal is not _NOT_YET]

    def scheduled(self, *schedules: Schedule) -> Keys:
        """Returns the keys of the readings on these schedules, and of the readings that gave no answer last time."""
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
        """Updates these readings in `values`. A reading that can't be taken is removed from `values`."""
        found, refusals = self._ask(keys, use_fields=True)
        if failed_fields := frozenset(key for key in refusals if isinstance(self._sources[key][0], Field)):
            found |= self._ask(failed_fields, use_fields=False)[0]
        self.values |= found
        for key in keys.difference(found):
            if key in self._sources:  # a key without sources is a constant that has already been read
                self.values.pop(key, None)
        if refusals or self._refusals:
            earlier = {key: refusal for key, refusal in self._refusals.items() if key not in keys}
            self._refusals = earlier | {key: refusal for key, refusal in refusals.items() if key not in found}
        if _NVLINK_SENT in keys:
            self._add_nvlink_rate()

    def _ask(self, keys: Keys, use_fields: bool) -> tuple[dict[ReadingKey, float], dict[ReadingKey, NvmlRefused]]:
        """Makes the calls for these readings, and returns the values and the errors by key."""
        answers: dict[object, Any] = {}  # kept so that no call is repeated if the plan has to be made again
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
            if self._plans:  # the plans are cleared when a source is dropped, and then the loop runs again
                return found, refusals

    def _plan(self, keys: Keys, use_fields: bool) -> list[_Query]:
        """Returns the queries that take these readings, from a cache if possible."""
        if (plan := self._plans.get((keys, use_fields))) is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[keys, use_fields] = self._make_plan(keys, use_fields)
        return plan

    def _make_plan(self, keys: Keys, use_fields: bool) -> list[_Query]:
        """Groups the readings by the call that serves their first usable source, so that each call is made once."""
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
        """Returns a name for the source's call, a function that makes the call, and a function that picks the value.

        Either function returns None if the source is unsupported.
        """
        device = self._device
        if isinstance(source, Field):
            return batch.request, partial(batch.read, device), batch.picker(source)
        if isinstance(source, Gpm):
            return Gpm, self._sampler.figures, operator.methodcaller("get", source, _NOT_YET)
        if isinstance(source, Number):
            return source, partial(device.number, source.function, *source.args), _whole_answer
        if source.function.startswith("nvml"):
            return source[:2], partial(device.ask, source.function, *source.args), _picker(source)
        return source[:2], partial(getattr(derived_readings, source.function), device, *source.args), _picker(source)

    def _convert(self, query: _Query, answer: Any) -> None:
        """Converts a call's answer into the values and errors of the query's readings."""
        has_parts = not (answer is None or isinstance(answer, NvmlRefused))
        query.answer, query.values, query.refusals = _NOT_YET, {}, {}
        for key, source, pick, row in query.rows:
            raw = pick(answer) if has_parts else answer
            multiplier, divisor, low, high = row.unit
            if raw is None:  # this source is unsupported, so the reading's next source is tried
                self._sources[key].remove(source)
                self._forget_plans()
            elif isinstance(raw, NvmlRefused):
                if raw.code in WHOLE_GPU_ERRORS:
                    raise raw
                query.refusals[key] = raw
            elif low <= raw <= high:
                value = min(raw & row.mask, 1) if row.mask else raw * multiplier
                query.values[key] = value / divisor if divisor > 1 else value
                if row.once:
                    self.values[key] = query.values[key]
                    del self._sources[key]
                    self._forget_plans()
        if isinstance(answer, _COMPARABLE_TYPES):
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


def _whole_answer(answer: Any) -> Any:
    return answer


def _picker(call: Call) -> Callable[[Any], Any]:
    """Returns a function that picks a reading's value from the answer of the call."""
    if call.pick is None:
        return _whole_answer
    return operator.attrgetter(call.pick) if isinstance(call.pick, str) else operator.itemgetter(call.pick)
