"""Keeps /metrics ready for the next scrape, without rendering the snapshots that no scrape will see."""

from __future__ import annotations

import asyncio
import itertools
import time
import zlib
from collections import deque

from prometheus_client import ProcessCollector

from gpu_health.model.snapshot import Snapshot
from gpu_health.outputs import catalogue, dcgm, samples
from gpu_health.outputs.exposition import Exposition

_KEEP_READY = 600.0  # a form that was asked for this recently is made before it is asked for again
_USUAL_GAP = 15.0  # between scrapes, until two have been seen
_LEAD = 0.3  # seconds before a scrape is due, from which on the page is kept ready

Form = tuple[str, bool]  # content type, and whether it is compressed


def gzipped(body: bytes) -> bytes:
    packer = zlib.compressobj(level=1, wbits=16 + zlib.MAX_WBITS)  # 16 asks for gzip's framing
    return packer.compress(body) + packer.flush()


class ScrapePredictor:
    """Prometheus scrapes at a fixed interval. With several scrapers, or none that is regular, this errs early."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=5)

    def scraped(self, now: float) -> None:
        self._times.append(now)

    @property
    def next_due(self) -> float:
        gaps = (later - earlier for earlier, later in itertools.pairwise(self._times))
        return self._times[-1] + min(gaps, default=_USUAL_GAP) if self._times else 0


class MetricsPage:
    """A scrape always gets the latest snapshot. One that comes before it is due waits for the rendering."""

    def __init__(self, demo: bool, with_dcgm: bool) -> None:
        self._demo, self._with_dcgm = demo, with_dcgm
        self._exposition = Exposition(catalogue.FAMILIES | dcgm.FAMILIES if with_dcgm else catalogue.FAMILIES)
        self._process = ProcessCollector(registry=None)
        self._unrendered: Snapshot | None = None
        self._bodies: dict[Form, bytes] = {}
        self._asked_at: dict[Form, float] = {}
        self._rhythm = ScrapePredictor()
        self._timer: asyncio.TimerHandle | None = None
        self._bug: Exception | None = None

    def publish(self, snapshot: Snapshot) -> None:
        """Also raises what rendering an earlier snapshot raised, so that such a bug stops the daemon."""
        if self._bug:
            raise self._bug
        self._unrendered = snapshot
        if self._timer:
            self._timer.cancel()
        delay = self._rhythm.next_due - _LEAD - time.monotonic()
        if delay > 0:
            self._timer = asyncio.get_running_loop().call_later(delay, self._get_ready)
        else:
            self._get_ready()

    @property
    def next_scrape(self) -> float:
        return self._rhythm.next_due

    def scrape(self, form: Form) -> bytes:
        now = self._asked_at[form] = time.monotonic()
        self._rhythm.scraped(now)
        self._render()
        return self._body(form)

    def _get_ready(self) -> None:
        self._render()
        for form, asked_at in self._asked_at.items():
            if time.monotonic() - asked_at < _KEEP_READY:
                self._body(form)

    def _render(self) -> None:
        if not (snapshot := self._unrendered):
            return
        extra = dcgm.groups(snapshot) if self._with_dcgm else ()
        try:
            self._exposition.update([*samples.groups(snapshot, self._demo), ((), self._own_cost()), *extra])
        except Exception as error:
            self._bug = error
            raise
        self._unrendered, self._bodies = None, {}

    def _own_cost(self) -> list[samples.Sample]:
        found = (sample for metric in self._process.collect() for sample in metric.samples)
        return [(sample.name, (), sample.value) for sample in found if sample.name in catalogue.FAMILIES]

    def _body(self, form: Form) -> bytes:
        if form not in self._bodies:
            content_type, compressed = form
            page = self._exposition.page(content_type)
            self._bodies[form] = gzipped(page) if compressed else page
        return self._bodies[form]
