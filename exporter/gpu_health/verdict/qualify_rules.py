"""Finds the conditions that come from `qualify`: a test is running, or the last test found a problem."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_health.common.text import duration, iso_time
from gpu_health.model.facts import WHOLE_GPU, Gpu
from gpu_health.model.qualification import Qualification
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import fixes


def running(gpu: Gpu, target: str, now: float) -> Iterator[Condition]:
    if run := gpu.qualify_run(target):
        left = (
            f"The test ends in about {duration(run.until - now)}."
            if run.until > now + 1
            else "The test is about to end."
        )
        yield condition(
            "qualifying",
            f"gpu-health-exporter qualify is testing this GPU at full load, with nearly all of its memory. {left}",
            Step("Wait. The test stops by itself if a job needs the GPU, or if someone runs pause or probe --reserved"),
        )


def results(gpu: Gpu, target: str) -> Iterator[Condition]:
    """Yields `qualify_failed` or `qualify_slow`, if such a result still applies to this GPU or MIG instance."""
    findings = [result for result in reversed(gpu.qualify_findings) if _affected_target(result, gpu) == target]
    name = fixes.name(gpu.identity)
    if failed := next((result for result in findings if result.outcome == "failed"), None):
        yield condition(
            "qualify_failed",
            f"{_describe(failed, 'The GPU failed qualify')} This condition lasts until the GPU passes qualify. "
            "A reset or a reboot does not end it.",
            fixes.exporter(
                "Keep the card out of service, and collect the evidence for the vendor's ticket", "bundle", name
            ),
            fixes.exporter(
                "After a repair, test the card again", "qualify", "" if failed.cause == "peer_link" else target or name
            ),
            fixes.exporter("If you trust the card without a test, clear the result", "clear", name),
            since=failed.at,
        )
    elif slow := next((result for result in findings if result.outcome == "slow"), None):
        yield condition(
            "qualify_slow",
            _describe(slow, "The GPU was slow in the qualify test"),
            Step("Check the card's cooling and power cables, and that it sits firmly in its slot", repair="hands_on"),
            fixes.exporter("Then test the card again, together with the node's other idle GPUs", "qualify"),
            fixes.exporter("If the card is meant to be slower, clear the result", "clear", name),
            since=slow.at,
        )


def _affected_target(result: Qualification, gpu: Gpu) -> str | None:
    """Returns the GPU or MIG instance that a result applies to now, or None while that is not known.

    If the tested MIG instance no longer exists, a failure applies to the whole GPU, because a new instance may use the
    same hardware. A slow result of such an instance applies to nothing.
    """
    if result.target == WHOLE_GPU or (gpu.poll and result.target in gpu.poll.targets()):
        return result.target
    return WHOLE_GPU if gpu.poll and result.outcome == "failed" else None


def _describe(result: Qualification, what: str) -> str:
    return f"{what} at {iso_time(result.unix)}. {result.message}".rstrip()
