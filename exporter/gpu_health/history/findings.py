"""Decides what each event means for a job that it is tied to.

That is the event's finding: the hardware failed, the job's own code failed, the cause is unclear, the daemon could not
see the GPU, or nothing is wrong.
"""

from __future__ import annotations

from dataclasses import replace

from gpu_health.common.text import duration
from gpu_health.history.entries import Entry, Finding
from gpu_health.model import xids
from gpu_health.model.facts import Gpu, Identity, Owner, Severity
from gpu_health.model.qualification import Qualification, QualifyOutcome, describe_speeds
from gpu_health.model.reasons import HARDWARE_REASONS
from gpu_health.model.verdicts import Condition

_OF_BLAME: dict[xids.Blame, Finding] = {"hardware": "hardware", "either": "unclear", "program": "own_code"}
_OF_QUALIFY: dict[QualifyOutcome, tuple[str, Finding]] = {
    "passed": ("Passed qualify", "nothing"),
    "slow": ("Slow in qualify", "unclear"),
    "failed": ("Failed qualify", "hardware"),
    "cant_tell": ("Qualify could not tell whether the card works", "nothing"),
}


def of_xid(xid: int, severity: Severity, owners: int, is_certain: bool) -> Finding:
    """Returns the finding of an Xid that is tied to so many jobs or pods.

    `is_certain` is False if a process of someone else may have raised the Xid.
    """
    blame = xids.blame(xid, severity)
    if blame == "program" and (owners > 1 or not is_certain):
        return "unclear"
    return _OF_BLAME.get(blame, "unclear" if xids.casts_doubt(severity) else "nothing")


def xid_entry(
    xid: int | None,
    severity: Severity,
    unix: float,
    card: Identity,
    is_guess: bool,
    owners: tuple[Owner, ...],
    is_certain: bool = True,
) -> Entry:
    """Returns the history entry for an Xid. If `xid` is None, the entry stands for the Xids counted as "other"."""
    summary = f"{'Other Xids' if xid is None else f'Xid {xid}'}: {severity}"
    detail = "" if xid is None else f"{xids.summary(xid)}."
    finding = of_xid(xid or 0, severity, len(owners), is_certain)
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


def of_reason(reason: str) -> Finding:
    """Returns the finding of a reason that made a GPU or the node unavailable or degraded."""
    return "hardware" if reason in (*HARDWARE_REASONS, "driver_hung", "nvswitch_fault") else "unclear"


def of_condition(found: Condition, gpu: Gpu | None) -> Finding:
    """Returns the finding of a serious condition of this GPU, or of the node."""
    if found.traits.effect == "unknown" or found.traits.spares_gpus:
        return "nothing"
    if found.reason == "probe_failed" and gpu and any(fault.kind == "wrong_result" for fault in gpu.faults):
        return "hardware"
    return of_reason(found.reason)


def for_tenant(found: Condition, gpu: Gpu | None) -> Finding:
    """Returns what a serious condition means for a job on the GPU. A GPU that can't be seen clears no job."""
    return "unknown" if found.traits.effect == "unknown" else of_condition(found, gpu)
