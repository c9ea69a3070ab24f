"""Keeps a job off its GPUs if they are unusable, and keeps probes away while it starts."""

from __future__ import annotations

import logging
import time

from hooks.exporter import Exporter
from hooks.job import Job
from hooks.node import Node
from hooks.programs import NoAnswer
from hooks.report import label
from hooks.settings import Settings

log = logging.getLogger(__name__)


def run(settings: Settings) -> int:
    job, exporter = Job.current(), Exporter(settings)
    if not job.numbers:
        return 0
    deadline = time.monotonic() + settings.prolog_timeout
    try:
        faults = _faults(job, exporter, settings, deadline)
    except NoAnswer as error:
        log.warning("job %s starts unchecked: %s", job.id, error)
        faults = []

    try:
        if faults:
            log.warning("job %s may not start: %s", job.id, faults[0])
            Node(settings).add_findings(faults)  # first, or Slurm's reason is a bare "Prolog error"
        elif settings.probe_pause:  # last, or it would stop the probes of our own check
            exporter.pause_probes(max(deadline - time.monotonic(), 0) + 2)
    except NoAnswer as error:
        log.warning("%s", error)
    return 1 if faults else 0


def _faults(job: Job, exporter: Exporter, settings: Settings, deadline: float) -> list[str]:
    # A look without probes first, to learn which GPUs are the job's: the others are not ours to touch.
    node_wide = exporter.check(deadline - time.monotonic(), probes=False)
    own = [gpu["pci_bus_id"] or label(gpu) for gpu in job.gpus(node_wide.gpus, settings.numbering)]
    if not own:
        raise NoAnswer("none of its GPU numbers is a known NVIDIA GPU")
    report = exporter.check(deadline - time.monotonic(), own)
    if report.faults and (excuse := report.why_not_drain(settings.boot_grace)):
        log.info("job %s may start, as %s: %s", job.id, excuse, report.document["summary"])
        return []
    return report.faults
