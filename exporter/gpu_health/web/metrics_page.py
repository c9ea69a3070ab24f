"""Renders /metrics shortly before each expected scrape, and skips the snapshots that no scrape will see."""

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

# The page is prepared in advance in each content type and compression that was requested within this many seconds.
_KEEP_READY = 600.0
_USUAL_GAP = 15.0  # the assumed seconds between scrapes, until two scrapes have been seen
_LEAD = 0.3  # The page is kept ready from this many seconds before a scrape is due.

Form = tuple[str, bool]  # a form of a page: its content type, and whether it is compressed


def gzipped(body: bytes) -> bytes:
    packer = zlib.compressobj(level=1, wbits=16 + zlib.MAX_WBITS)  # Adding 16 selects the gzip format.
    return packer.compress(body) + packer.flush()


class ScrapePredictor:
    """Predicts the next scrape from the gaps between recent scrapes.

    Prometheus scrapes at a fixed interval. With several scrapers or irregular scrapes, the prediction tends to be too
    early.
    """

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=5)

    def scraped(self, now: float) -> None:
        self._times.append(now)

    @property
    def next_due(self) -> float:
        gaps = (later - earlier for earlier, later in itertools.pairwise(self._times))
        return self._times[-1] + min(gaps, default=_USUAL_GAP) if self._times else 0


class MetricsPage:
    """The /metrics page.

    A scrape always gets the latest snapshot, so a scrape that comes earlier than predicted waits while the page is
    rendered.
    """

    def __init__(self, demo: bool, with_dcgm: bool) -> None:
        self._demo, self._with_dcgm = demo, with_dcgm
        self._exposition = Exposition(catalogue.FAMILIES | dcgm.FAMILIES if with_dcgm else catalogue.FAMILIES)
        self._process = ProcessCollector(registry=None)
        self._unrendered: Snapshot | None = None
        self._bodies: dict[Form, bytes] = {}
        self._asked_at: dict[Form, float] = {}
        self._predictor = ScrapePredictor()
        self._timer: asyncio.TimerHandle | None = None
        self._render_error: Exception | None = None

    def publish(self, snapshot: Snapshot) -> None:
        """Accepts a new snapshot.

        Raises any error from rendering an earlier snapshot, so that a bug stops the daemon.
        """
        if self._render_error:
            raise self._render_error
        self._unrendered = snapshot
        if self._timer:
            self._timer.cancel()
        delay = self._predictor.next_due - _LEAD - time.monotonic()
        if delay > 0:
            self._timer = asyncio.get_running_loop().call_later(delay, self._prepare)
        else:
            self._prepare()

    @property
    def next_scrape(self) -> float:
        return self._predictor.next_due

    def scrape(self, form: Form) -> bytes:
        now = self._asked_at[form] = time.monotonic()
        self._predictor.scraped(now)
        self._render()
        return self._body(form)

    def _prepare(self) -> None:
        self._render()
        for form, asked_at in self._asked_at.items():
            if time.monotonic() - asked_at < _KEEP_READY:
                self._body(form)

    def _render(self) -> None:
        if not (snapshot := self._unrendered):
            return
        extra = dcgm.groups(snapshot) if self._with_dcgm else ()
        try:
            self._exposition.update([*samples.groups(snapshot, self._demo), ((), self._process_samples()), *extra])
        except Exception as error:
            self._render_error = error
            raise
        self._unrendered, self._bodies = None, {}

    def _process_samples(self) -> list[samples.Sample]:
        found = (sample for metric in self._process.collect() for sample in metric.samples)
        return [(sample.name, (), sample.value) for sample in found if sample.name in catalogue.FAMILIES]

    def _body(self, form: Form) -> bytes:
        if form not in self._bodies:
            content_type, compressed = form
            page = self._exposition.page(content_type)
            self._bodies[form] = gzipped(page) if compressed else page
        return self._bodies[form]
