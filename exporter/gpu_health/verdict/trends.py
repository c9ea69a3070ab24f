"""Counts for how many polls a reading has lasted, for the readings that matter only when they last."""

from __future__ import annotations

from dataclasses import replace

from gpu_health.model.facts import Trend
from gpu_health.model.readings import Readings, has_stepped_down, is_loaded, should_run_fast

LASTING = 12  # the polls in a row after which a reading counts as lasting
_LOW_CLOCK = 1 / 3  # a share of the highest clock speed
_SLOWEST_WORKING_STATE = 2  # the P-state P2; a GPU in a slower P-state (a higher number) is idle


def _has_unexplained_low_clock(readings: Readings) -> bool:
    clock, top = readings.get("gpu_clock_hertz:sm"), readings.get("gpu_clock_max_hertz:sm", 0)
    return should_run_fast(readings) and clock is not None and clock < top * _LOW_CLOCK


def link_is_asleep(readings: Readings) -> bool:
    """Says whether the PCIe link runs at a lower generation to save power. Some links then use fewer lanes too."""
    return has_stepped_down(readings) and readings.get("gpu_performance_state", 0) > _SLOWEST_WORKING_STATE


def advance(trend: Trend, readings: Readings, poll_interval: float, now: float) -> Trend:
    """Returns the trend after one more poll."""
    generation = readings.get("gpu_pcie_link_generation", 0)
    lanes = trend.lanes if link_is_asleep(readings) else readings.get("gpu_pcie_link_width")
    # Probes ask for extra polls. Those are not counted, or a brief reading would seem to last.
    if trend.counted_at is not None and now - trend.counted_at < poll_interval / 2:
        return replace(trend, lanes=lanes)
    loaded = is_loaded(readings)
    return Trend(
        counted_at=now,
        lanes=lanes,
        hw_slowdown=trend.hw_slowdown + 1 if readings.get("gpu_clock_event_active:hw_slowdown") else 0,
        sw_thermal=trend.sw_thermal + 1 if readings.get("gpu_clock_event_active:sw_thermal") else 0,
        low_clock=trend.low_clock + 1 if _has_unexplained_low_clock(readings) else 0,
        loaded=(trend.loaded + 1 if generation == trend.generation else 1) if loaded else 0,
        generation=generation,
    )
