"""Formats the outcome of a soak as text that can go into a release note."""

import statistics
import textwrap
from collections.abc import Iterator

from tools.bench.soak.faults import FAULTS
from tools.bench.soak.repairs import run as repairs
from tools.bench.soak.run import Outcome
from tools.bench.soak.stage import SPEED
from tools.bench.soak.upsets import UPSETS


def _paragraph(title: str, items: list[str]) -> str:
    return textwrap.fill(f"{title}: {'; '.join(items) or 'none'}.", 100, subsequent_indent="  ")


def _footprints(outcome: Outcome) -> Iterator[str]:
    yield f"{'Longest life':28}{'heap MiB':>14}{'threads':>10}{'descriptors':>13}{'children':>10}"
    for role in ("daemon", "worker"):
        if life := max((each for key, each in outcome.lives.items() if key[0] == role), key=len, default=[]):
            cells = (f"{round(a, 1)} -> {round(b, 1)}" for a, b in zip(life[0], life[-1], strict=True))
            yield "  {:26}{:>14}{:>10}{:>13}{:>10}".format(f"{role}, {len(life) - 1} steps", *cells)


def lines(outcome: Outcome, seed: int, gpus: int) -> Iterator[str]:
    yield (
        f"Soak, seed {seed}: {outcome.steps} steps in {outcome.seconds / 60:.1f} minutes, "
        f"on {gpus} simulated GPUs at {SPEED} times the usual rates."
    )
    yield _paragraph("Caused", [f"{name} x{count}" for name, count in sorted(outcome.caused.items())])
    names = [*(each.name for each in FAULTS), *(each.name for each in UPSETS)]
    yield _paragraph("Not caused", [name for name in names if not outcome.caused[name]])
    yield f"Scrapes: {outcome.scrapes}, the slowest in {1000 * outcome.slowest_scrape:.0f} ms."
    yield f"Xids: {outcome.xids}. Contexts made by probes: {outcome.contexts}."
    if outcome.delays:
        median, (worst, after) = statistics.median(each[0] for each in outcome.delays), max(outcome.delays)
        yield f"Time to the right verdict: median {median:.1f} s, at worst {worst:.1f} s ({after})."
    yield from _footprints(outcome)


def repair_lines(outcome: repairs.Outcome, seed: int) -> Iterator[str]:
    events = outcome.events
    yield (
        f"Repairs, seed {seed}: {outcome.incidents} incidents in {outcome.seconds / 60:.1f} minutes, "
        f"with a health check every {repairs.INTERVAL} s."
    )
    yield _paragraph("Caused", [f"{name} x{count}" for name, count in sorted(outcome.caused.items()) if count])
    yield f"Back in service: {outcome.returned}. Rightly left to an admin: {outcome.left_to_an_admin}."
    yield (
        f"Jobs: {events['job_started']}. Resets: {events['reset_began']}. Reboots: {events['slurmd_started']}. "
        f"Tests passed: {events['test_passed']} of {events['test_began']}."
    )
