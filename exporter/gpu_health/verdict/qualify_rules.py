"""Conditions that come from `qualify`: that it is running, and what it last found."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_health.common.text import duration, iso_time
from gpu_health.model.facts import WHOLE_GPU, Gpu
from gpu_health.model.qualification import Qualification
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import fixes


def running(gpu: Gpu, target: str, now: float) -> Iterator[Condition]:
    if run := gpu.qualify_run(target):
        left = f"It has about {duration(run.until - now)} to go." if run.until > now + 1 else "It is about to end."
        yield condition(
            "qualifying",
            f"gpu-health-exporter qualify is testing it at full load, with nearly all of its memory. {left}",
            Step("Wait. It gives way by itself to a job, to probe --reserved and to pause"),
        )


def results(gpu: Gpu, target: str) -> Iterator[Condition]:
    """Once its MIG instance is gone, a failure is the whole GPU's: any new one may have the same silicon."""
    standing = [result for result in reversed(gpu.qualify_findings) if _holder(result, gpu) == target]
    name = fixes.name(gpu.identity)
    if failed := next((result for result in standing if result.outcome == "failed"), None):
        yield condition(
            "qualify_failed",
            f"{_said(failed, 'It failed qualify')} That holds until it passes, also after a reset or a reboot.",
            fixes.exporter("Keep it out of service, and make the vendor's ticket", "bundle", name),
            fixes.exporter(
                "After a repair, test it again", "qualify", "" if failed.cause == "peer_link" else target or name
            ),
            fixes.exporter("If you trust it without that, forget the result", "clear", name),
            since=failed.at,
        )
    elif standing:
        yield condition(
            "qualify_slow",
            _said(standing[0], "It was slow in qualify"),
            Step("Check its cooling, its power cables and its seat in the slot", repair="hands_on"),
            fixes.exporter("Then test it again, beside the node's other idle GPUs", "qualify"),
            fixes.exporter("If it is meant to be slower, forget the result", "clear", name),
            since=standing[0].at,
        )


def _holder(result: Qualification, gpu: Gpu) -> str | None:
    """None while it can't be told, and for the speed of an instance that is gone."""
    if result.target == WHOLE_GPU or (gpu.poll and result.target in gpu.poll.targets()):
        return result.target
    return WHOLE_GPU if gpu.poll and result.outcome == "failed" else None


def _said(result: Qualification, what: str) -> str:
    return f"{what} at {iso_time(result.unix)}. {result.message}".rstrip()
