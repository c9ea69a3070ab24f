"""Drains the node if a job has left something on a GPU, or left a GPU unusable. It kills nothing."""

from __future__ import annotations

import logging
import time

from hooks import leftovers
from hooks.exporter import Exporter
from hooks.job import Job
from hooks.leftovers import Leftover
from hooks.node import Node
from hooks.programs import NoAnswer
from hooks.report import Report
from hooks.settings import Settings

_LOOKS = 30  # at most, in a wait

log = logging.getLogger(__name__)


def run(settings: Settings) -> int:
    job, node = Job.current(), Node(settings)
    if job.numbers and (findings := _watch(job, node, settings)):
        node.add_findings(findings)
    return 0  # even then: "Epilog error" would be a reason that nobody resumes


class _Company:
    """Whether the job has the node to itself. The controller is asked only when that matters."""

    def __init__(self, job: Job, node: Node) -> None:
        self._job, self._node = job, node
        self._alone: bool | None = None

    def is_alone(self) -> bool:
        if self._alone is None:
            try:
                self._alone = self._node.jobs() <= {self._job.id}
            except NoAnswer as error:
                log.warning("assuming that other jobs run here: %s", error)
                self._alone = False
        return self._alone


def _watch(job: Job, node: Node, settings: Settings) -> list[str]:
    """Looks until the GPUs are clean or the wait is over: a poll may be old, and freeing takes time."""
    exporter, company = Exporter(settings), _Company(job, node)
    deadline = time.monotonic() + settings.leftover_wait
    history: list[dict[str, int]] = []

    def find(report: Report, company: _Company) -> list[Leftover]:
        own = job.gpus(report.gpus, settings.numbering)
        return leftovers.find(job, report.gpus, own, company.is_alone) if settings.leftover_wait else []

    while True:
        is_last = time.monotonic() >= deadline
        report = exporter.check(settings.check_timeout, probes=False)
        if report.why_not_drain(settings.boot_grace):
            return []
        found = find(report, _Company(job, node) if is_last else company)  # a job may have come meanwhile
        history.append({each.gpu: each.size for each in found})
        if is_last or not found:
            break
        time.sleep(settings.leftover_wait / _LOOKS)

    stuck = (each for each in found if not leftovers.is_being_freed([n.get(each.gpu, 0) for n in history]))
    return [*report.faults, *(each.finding(job) for each in stuck)]
