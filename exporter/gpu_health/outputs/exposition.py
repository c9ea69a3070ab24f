"""Writes samples in Prometheus's text format and in OpenMetrics.

prometheus-client spells each family's header and each series once. From then on only values that have
changed are formatted, which makes a page about a tenth of the work.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from prometheus_client import Metric, exposition
from prometheus_client.openmetrics import exposition as openmetrics
from prometheus_client.utils import floatToGoString

from gpu_health.outputs.catalogue import Family
from gpu_health.outputs.samples import Group, Labels

TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
_END = b"# EOF\n"

_Series = dict[tuple[str, Labels], tuple[float, bytes, bytes]]  # the value, the line up to it, and the whole line


class _Only:
    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def collect(self) -> Iterable[Metric]:
        return [self._metric]


def _headers(family: Family) -> dict[str, bytes]:
    proper = family.counter and family.name.endswith("_total")
    kind = "counter" if proper else "unknown" if family.counter else "gauge"
    metric = _Only(Metric(family.name.removesuffix("_total") if proper else family.name, family.help, kind))
    return {
        # Only the text format lets a counter go without _total, as dcgm-exporter's do.
        TEXT: exposition.generate_latest(metric).replace(b" untyped\n", b" counter\n"),
        OPENMETRICS: openmetrics.generate_latest(metric).removesuffix(_END),  # type: ignore[no-untyped-call]
    }


def _spell(name: str, labels: Labels) -> bytes:
    """The line up to the value. One label that can't be encoded must not fail the whole page."""
    metric = Metric(name, "", "gauge")
    metric.add_sample(name, {label: text.encode(errors="replace").decode() for label, text in labels}, 0)
    return exposition.generate_latest(_Only(metric)).split(b"\n")[-2].removesuffix(b"0.0")


class Exposition:
    def __init__(self, families: Mapping[str, Family]) -> None:
        self._headers = {name: _headers(family) for name, family in families.items()}
        self._known: dict[Labels, _Series] = {}
        self._lines: dict[str, list[bytes]] = {}

    def update(self, groups: Iterable[Group]) -> None:
        lines: dict[str, list[bytes]] = {name: [] for name in self._headers}
        current: dict[Labels, _Series] = {}
        for shared, samples in groups:
            before, series = self._known.get(shared, {}), current.setdefault(shared, {})
            for name, labels, value in samples:
                key = (name, labels)
                if value is None or key in series:  # Prometheus would refuse a series that appears twice
                    continue
                entry = before.get(key)
                if entry is None or entry[0] != value:
                    if not math.isfinite(value):
                        continue
                    start = entry[1] if entry else _spell(name, shared + labels)
                    entry = value, start, b"%s%s\n" % (start, floatToGoString(value).encode())  # type: ignore[no-untyped-call]
                series[key] = entry
                lines[name].append(entry[2])
        self._known, self._lines = current, lines

    def page(self, content_type: str) -> bytes:
        parts = []
        for name, lines in self._lines.items():
            if lines:
                parts.append(self._headers[name][content_type])
                parts += lines
        return b"".join([*parts, _END] if content_type == OPENMETRICS else parts)
