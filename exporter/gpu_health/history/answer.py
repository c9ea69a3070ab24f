"""Answers the question "was it the hardware?" from the history.

Each entry gets a finding, which says who is to blame: the hardware, the job's own code, nothing, or unclear. This
module decides the findings, and puts the overall answer into words.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpu_health.common.text import duration, listed
from gpu_health.history.entries import Entry, Finding
from gpu_health.history.query import Query
from gpu_health.model import xids
from gpu_health.model.facts import Identity, Owner, Severity
from gpu_health.model.history import HistoryEvent
from gpu_health.model.qualification import Qualification, QualifyOutcome, describe_speeds
from gpu_health.model.reasons import HARDWARE_REASONS
from gpu_health.model.status import gpu_label
from gpu_health.model.verdicts import Condition

_OF_BLAME: dict[xids.Blame, Finding] = {"hardware": "hardware", "either": "unclear", "program": "own_code"}
_OF_QUALIFY: dict[QualifyOutcome, tuple[str, Finding]] = {
    "passed": ("Passed qualify", "nothing"),
    "slow": ("Slow in qualify", "unclear"),
    "failed": ("Failed qualify", "hardware"),
    "cant_tell": ("Qualify could not tell whether the card works", "nothing"),
}


def of_xid(xid: int, severity: Severity, owners: int) -> Finding:
    """Returns the finding of an Xid. `owners` is the number of jobs or pods that the Xid is tied to."""
    blame = xids.blame(xid, severity)
    if blame == "program" and owners > 1:  # any of the jobs may have caused the Xid
        return "unclear"
    return _OF_BLAME.get(blame, "unclear" if xids.casts_doubt(severity) else "nothing")


def xid_entry(
    xid: int | None, severity: Severity, unix: float, card: Identity, is_guess: bool, owners: tuple[Owner, ...]
) -> Entry:
    """Returns the history entry for an Xid. If `xid` is None, the entry stands for the Xids counted as "other"."""
    summary = f"{'Other Xids' if xid is None else f'Xid {xid}'}: {severity}"
    detail, finding = "" if xid is None else f"{xids.summary(xid)}.", of_xid(xid or 0, severity, len(owners))
    return Entry(
        "xid", unix, summary, card, is_guess, detail, xid=xid, severity=severity, owners=owners, finding=finding
    )


def qualify_entry(card: Identity, result: Qualification) -> Entry:
    """Returns the history entry for the result of a `qualify` run."""
    summary, finding = _OF_QUALIFY[result.outcome]
    setting = {name: value for name, value in vars(result.setting).items() if isinstance(value, int | float)}
    limit = result.setting.power_limit_watts
    ran = f"The test ran for {duration(result.seconds)}{f', at a power limit of {limit:.0f} W' if limit else ''}"
    sentences = [
        result.target and f"On {result.target}.",
        result.message,
        f"{': '.join(filter(None, [ran, describe_speeds(result.speeds)]))}.",
    ]
    return Entry(
        "qualify",
        result.unix,
        ": ".join(filter(None, [summary, result.cause])),
        replace(card, address=result.address),
        detail=" ".join(filter(None, sentences)),
        reason=f"qualify_{result.outcome}",
        finding=finding,
        counters={"seconds": result.seconds, **setting, **{str(name): speed for name, speed in result.speeds.items()}},
        boot_id=result.boot_id,
    )


def of_condition(found: Condition, owners: int) -> Finding:
    """Returns the finding of a serious condition. `owners` is the number of jobs or pods that were on the GPU."""
    # A memory error on a shared GPU may have hit only one of the jobs.
    if found.reason == "ecc_uncorrectable" and owners > 1:
        return "unclear"
    if found.reason in (*HARDWARE_REASONS, "driver_hung", "nvswitch_fault"):
        return "hardware"
    is_about_the_gpu = found.traits.effect != "unknown" and found.traits.action != "configure"
    return "unclear" if is_about_the_gpu and not found.traits.spares_gpus else "nothing"


def in_words(query: Query, finding: Finding, evidence: HistoryEvent | None, was_watched: bool) -> str:
    """Returns the answer to a query in one or two sentences. `evidence` is the event behind the finding."""
    if finding == "nothing" and not was_watched:
        return f"Can't tell: the daemon was not watching at any time{' in that period' if query.since else ''}."
    who = f"job {query.job}" if query.job else f"pod {query.pod}" if query.pod else ""
    if finding == "nothing" or not evidence:
        about = f" for {who}" if who else ""
        return f"{'No fault' if evidence else 'Nothing'} was recorded{about} while the daemon was watching."
    gpu = gpu_label(evidence)
    xid = evidence["xid"]
    what = f"Xid {xid} ({xids.summary(xid)})" if xid else evidence["reason"]
    fact = f"{what} on {f'GPU {gpu}' if gpu != '' else 'the node'} at {evidence['time']}"
    if finding == "hardware":
        if who:
            return f"The hardware failed while {who} was using it: {fact}."
        return f"The hardware failed. The latest failure was {fact}."
    if not who:
        return f"No hardware failure was recorded while the daemon was watching. The most serious event was {fact}."
    if finding == "own_code":
        return f"{who[0].upper()}{who[1:]}'s own code raised an Xid: {fact}. No hardware fault was recorded for {who}."
    if evidence["severity"] == "application":
        return f"Either {who} or another job on the same GPU raised {fact}."
    return f"No hardware failure was recorded for {who}, but {fact} may have affected it."


def warnings_for_empty_answer(query: Query, unknown_gpus: Sequence[str]) -> Iterator[str]:
    """Yields warnings for an answer that found nothing, when the query could not have found anything."""
    if unknown_gpus:
        yield f"The history has no entry for GPU {listed(unknown_gpus)}."
    if re.match(r"[0-9]+[_+][0-9]", query.job):
        yield "Array jobs and heterogeneous jobs are recorded under their raw id."
        yield f"Ask again with the job's raw id. This command prints the id: sacct -X -n -o JobIDRaw -j {query.job}"
