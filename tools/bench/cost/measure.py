"""Measures scrape time, CPU time and memory in the same way for both exporters."""

import contextlib
import http.client
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from tests.support import processes
from tests.support.daemon_process import PATIENCE, get


class Row(NamedTuple):
    """One line of the results."""

    name: str
    value: float  # the exporter's figure
    peer: float | None = None  # nvitop-exporter's figure
    target: float | None = None  # the highest acceptable value

    @property
    def missed(self) -> bool:
        return self.target is not None and self.value > self.target


class Subject(NamedTuple):
    """A running exporter, with all its processes."""

    pid: int
    port: int

    def _timed(self, path: str) -> tuple[float, http.client.HTTPResponse]:
        """Requests a page. Returns the milliseconds from connecting to the last byte, and the response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        began = time.perf_counter()
        with contextlib.closing(connection):
            connection.request("GET", path, headers={"Accept-Encoding": "gzip"})
            response = connection.getresponse()
            response.read()
            return 1000 * (time.perf_counter() - began), response

    def health_check_ms(self) -> float:
        return self._timed("/-/healthy")[0]

    def scrape_ms(self) -> float:
        took, response = self._timed("/metrics")
        if (response.status, response.getheader("Content-Encoding")) != (200, "gzip"):
            raise RuntimeError(
                f"port {self.port} did not answer with a compressed page; the status was {response.status}"
            )
        return took

    def samples(self) -> list[Sample]:
        families = text_string_to_metric_families(get(self.port, "/metrics")[1].decode())
        return [sample for family in families for sample in family.samples]

    def values(self, name: str, **labels: str) -> list[float]:
        return [
            sample.value for sample in self.samples() if sample.name == name and labels.items() <= sample.labels.items()
        ]

    def cpu_seconds(self) -> float:
        family = processes.family(self.pid)
        return sum(processes.cpu_seconds(pid) + processes.ended_children_cpu_seconds(pid) for pid in family)

    def pss_mib(self) -> float:
        return sum(map(processes.pss_mib, processes.family(self.pid)))


def quantile(values: Sequence[float], share: float) -> float:
    """Returns the quantile by the nearest-rank method."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def scrape_rows(name: str, exporter: Sequence[float], peer: Sequence[float]) -> list[Row]:
    """Returns rows for the median and the slowest scrapes. The target is a tenth of the peer's time."""
    tail = "p99" if len(exporter) >= 100 else f"worst of {len(exporter)}"
    return [
        Row(f"{name}, {label} (ms)", quantile(exporter, share), quantile(peer, share), quantile(peer, share) / 10)
        for label, share in (("median", 0.5), (tail, 0.99))
    ]
