"""Finds `query_failed` for one GPU, which means that NVML does not say enough to judge the GPU."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_health.common.text import duration, listed
from gpu_health.model.facts import Facts, Gpu, Poll, Trouble
from gpu_health.model.policy import Policy
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.reasons import Action
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import driver, fixes

_MIN_FAILED_READINGS = 3
# A working GPU gives these readings, or says that it does not support them. A GPU that needs a reset often gives errors
# instead.
_BASIC_READINGS: dict[ReadingKey, str] = {
    "gpu_temperature_celsius": "temperature",
    "gpu_power_watts": "power",
    "gpu_clock_hertz:sm": "SM clock",
    "gpu_clock_hertz:memory": "memory clock",
    "gpu_utilization_ratio": "utilisation",
    "gpu_performance_state": "P-state",
    "gpu_fan_speed_ratio": "fan speed",
    "gpu_encoder_utilization_ratio": "encoder load",
    "gpu_decoder_utilization_ratio": "decoder load",
}


def query_failed(
    gpu: Gpu, poll: Poll | None, neighbours: Sequence[Poll], facts: Facts, policy: Policy, now: float
) -> Condition | None:
    tool = "nvidia-smi" if facts.machine.pod else "the host's own tools"
    ask_smi = fixes.smi(f"See whether {tool} can read the GPU", gpu.identity, "-q")
    if gpu.trouble and gpu.trouble.kind in ("error", "crash", "bug"):
        return _refused(gpu.trouble, ask_smi)
    if poll and (erring := _readings_failing_only_here(poll, neighbours)):
        message = (
            f"NVML gives errors for this GPU's {listed(erring, most=9)}, but not for other GPUs of the same model."
        )
        return condition("query_failed", message, ask_smi)
    if not poll and _is_stale(gpu, facts, policy, now):
        message = f"NVML has not finished a poll of this GPU for over {duration(policy.stale_after)}."
        return condition("query_failed", message, ask_smi)
    return None


def _refused(trouble: Trouble, ask_smi: Step) -> Condition:
    if trouble.kind == "bug":
        message = f"The exporter failed to read this GPU, because of a bug in the exporter: {trouble.detail}."
        return condition("query_failed", message, ask_smi, Step("Report this message as a bug in the exporter"))
    if trouble.kind == "crash":
        message = f"A query crashed NVML with {trouble.detail}, so the exporter does not poll this GPU for a while."
        return condition("query_failed", message, ask_smi)
    if trouble.code == driver.NOT_SUPPORTED and "PciInfo" in trouble.call:
        message = "NVML gives this GPU no PCI address, as on a Jetson, so the exporter can't monitor or probe it."
        return condition(
            "query_failed",
            message,
            Step("Nothing needs to be done, because this is not a fault of the GPU"),
            action="none",
        )
    if trouble.code == driver.NO_POWER:
        return condition("query_failed", f"{driver.describe(trouble)}.", fixes.CONNECT_POWER)
    denied = trouble.code in (driver.NO_PERMISSION, driver.BLOCKED_BY_OS)
    action: Action = "configure" if denied else "investigate"
    step = fixes.GIVE_ACCESS if denied else ask_smi
    return condition("query_failed", f"{driver.describe(trouble)}.", step, action=action)


def _readings_failing_only_here(poll: Poll, neighbours: Sequence[Poll]) -> list[str]:
    """Names the basic readings that fail on this GPU but work on a neighbour, if there are enough of them."""
    if not poll.erring:
        return []
    names = [
        name
        for key, name in _BASIC_READINGS.items()
        if key in poll.erring and any(key not in neighbour.erring for neighbour in neighbours)
    ]
    return names if len(names) >= _MIN_FAILED_READINGS else []


def _is_stale(gpu: Gpu, facts: Facts, policy: Policy, now: float) -> bool:
    """Says whether the GPU's last poll is too old.

    Time in which the exporter was stopped does not count. After such a stop, the GPU is unknown without a condition
    until its next poll.
    """
    if facts.paused or facts.driver.trouble or gpu.trouble or not gpu.poll:
        return False
    return now - max(gpu.poll.at, facts.awake_since) > policy.stale_after
