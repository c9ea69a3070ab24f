"""Writes samples in Prometheus's text format and in OpenMetrics.

prometheus-client formats each family's header and each series' name and labels once. After that, only the lines whose
values have changed are written again. The whole page is rebuilt only when a series appears or disappears.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeGuard

from prometheus_client import Metric, exposition
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.utils import floatToGoString

from gpu_health.outputs.catalogue import Family
from gpu_health.outputs.samples import Group, Labels, Sample

TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
_END = b"# EOF\n"


class _SingleMetricCollector:
    """A collector of one metric, which is the form that prometheus-client's formatters take."""

    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def collect(self) -> Iterable[Metric]:
        return [self._metric]


def _headers(family: Family) -> dict[str, bytes]:
    """Returns the family's HELP and TYPE lines for each content type."""
    is_standard_counter = family.counter and family.name.endswith("_total")
    kind = "counter" if is_standard_counter else "unknown" if family.counter else "gauge"
    metric = _SingleMetricCollector(
        Metric(family.name.removesuffix("_total") if is_standard_counter else family.name, family.help, kind)
    )
    return {
        # Only the text format allows a counter whose name lacks _total, as dcgm-exporter's counters do.
        TEXT: exposition.generate_latest(metric).replace(b" untyped\n", b" counter\n"),
        OPENMETRICS: openmetrics.generate_latest(metric).removesuffix(_END),  # type: ignore[no-untyped-call]
    }


def _format_series(name: str, labels: Labels) -> bytes:
    """Returns a series' line up to the value.

    Characters that can't be encoded are replaced, so that one bad label does not fail the whole page.
    """
    metric = Metric(name, "", "gauge")
    metric.add_sample(name, {label: text.encode(errors="replace").decode() for label, text in labels}, 0)
    return exposition.generate_latest(_SingleMetricCollector(metric)).split(b"\n")[-2].removesuffix(b"0.0")


def _line(start: bytes, value: float) -> bytes:
    return b"%s%s\n" % (start, floatToGoString(value).encode())  # type: ignore[no-untyped-call]


def _is_shown(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


class _Place(NamedTuple):
    """The position of a sample's line on the page."""

    lines: list[bytes]  # all the lines of the sample's family
    position: int
    start: bytes  # the line up to the value


class _Group(NamedTuple):
    shared: Labels
    samples: list[Sample]
    places: list[_Place | None]  # None for a sample that is not shown


class Exposition:
    """The /metrics page, kept as formatted lines so that an update rewrites only the lines that changed."""

    def __init__(self, families: Mapping[str, Family]) -> None:
        self._headers = {name: _headers(family) for name, family in families.items()}
        self._groups: list[_Group] = []
        self._lines: dict[str, list[bytes]] = {}  # the lines of each family that has any

    def update(self, groups: Iterable[Group]) -> None:
        listed = [(shared, list(samples)) for shared, samples in groups]
        if not (len(listed) == len(self._groups) and all(map(_change_values, self._groups, listed))):
            self._rebuild(listed)

    def _rebuild(self, groups: Iterable[tuple[Labels, list[Sample]]]) -> None:
        starts = {
            (group.shared, name, labels): place.start
            for group in self._groups
            for (name, labels, _), place in zip(group.samples, group.places, strict=True)
            if place
        }
        families: dict[str, list[bytes]] = {name: [] for name in self._headers}
        shown = set()
        self._groups = []
        for shared, samples in groups:
            places: list[_Place | None] = []
            for name, labels, value in samples:
                series = (shared, name, labels)
                if series in shown or not _is_shown(value):  # Prometheus refuses a series that appears twice.
                    places.append(None)
                    continue
                shown.add(series)
                lines, start = families[name], starts.get(series) or _format_series(name, shared + labels)
                places.append(_Place(lines, len(lines), start))
                lines.append(_line(start, value))
            self._groups.append(_Group(shared, samples, places))
        self._lines = {name: lines for name, lines in families.items() if lines}

    def page(self, content_type: str) -> bytes:
        parts = []
        for name, lines in self._lines.items():
            parts.append(self._headers[name][content_type])
            parts += lines
        return b"".join([*parts, _END] if content_type == OPENMETRICS else parts)


def _change_values(group: _Group, new: tuple[Labels, list[Sample]]) -> bool:
    """Rewrites the lines whose values have changed.

    Returns False if a series has appeared or disappeared, so that the page must be rebuilt.
    """
    shared, samples = new
    if shared != group.shared or len(samples) != len(group.samples):
        return False
    for position in itertools.compress(itertools.count(), map(operator.ne, samples, group.samples)):
        (name, labels, value), place = samples[position], group.places[position]
        if not (place and _is_shown(value) and (name, labels) == group.samples[position][:2]):
            return False
        place.lines[place.position] = _line(place.start, value)
        group.samples[position] = samples[position]
    return True
