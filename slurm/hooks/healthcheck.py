"""Drains the node while a GPU is unusable, and resumes it once all that we drained it for is gone."""

from __future__ import annotations

import logging

from hooks import leftovers
from hooks.exporter import Exporter
from hooks.node import Node
from hooks.report import FINE
from hooks.settings import Settings

log = logging.getLogger(__name__)


def run(settings: Settings) -> int:
    node = Node(settings)
    before = node.standing()
    # While a job ends, a site's epilog may take our own probe for a leftover.
    report = Exporter(settings).check(settings.check_timeout, probes="COMPLETING" not in before.states)
    left = [each for each in before.findings if leftovers.remains(each, report.gpus)]

    if report.faults:
        if excuse := report.why_not_drain(settings.boot_grace):
            log.info("not draining, as %s: %s", excuse, report.document["summary"])
        elif (now := node.standing()).findings == before.findings:
            node.drain([*report.faults, *left], now)
    elif report.status != FINE:
        log.info("%s", report.document["summary"])
    elif before.findings and settings.resume and not report.why_not_drain(boot_grace=0):
        if waiting := left + [each for each in before.findings if report.awaits_probe(each)]:
            log.info("not resuming before this is seen to be over: %s", waiting[0])
        elif node.standing() == before:  # else someone knows more than our report does
            node.resume(before)
    return 0
