"""Finds the conditions that one GPU's readings show: of its memory, clocks, licence and persistence mode."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_health.model.facts import Gpu, Poll
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.reasons import REASONS, ReasonName
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import fixes, trends

_LASTING_HW_SLOWDOWN = 2  # polls in a row, because the flag is also set briefly while the clocks change

# A reason applies while one of its readings is not 0. The first row with such a reading gives the message.
# fmt: off
MEMORY_FLAGS: tuple[tuple[ReasonName, ReadingKey, str], ...] = (
    ("row_remap_failed", "gpu_row_remap_failed", "A faulty memory row could not be replaced by a spare."),
    ("memory_unrepairable", "gpu_sram_threshold_exceeded", "Uncorrectable SRAM errors exceed NVIDIA's limit."),
    ("memory_unrepairable", "gpu_memory_unrepairable", "The driver marks the GPU's memory as beyond repair."),
    ("row_remap_pending", "gpu_row_remap_pending", "A faulty memory row will be replaced at the next reset."),
    ("row_remap_pending", "gpu_retired_pages_pending",
     "A faulty memory page will be retired when the driver next loads. If a reset is not enough, reboot."),
    ("row_remap_pending", "bank_remap_pending", "A faulty memory bank will be replaced at the next reset."),
    ("row_remap_pending", "channel_repair_pending", "A faulty memory channel will be replaced at the next reset."),
    ("row_remap_pending", "tpc_repair_pending",
     "A faulty group of multiprocessors (a TPC) will be replaced at the next reset."),
    ("ecc_uncorrectable", "gpu_ecc_errors_total:uncorrected",
     "The GPU has had uncorrected ECC errors since the driver loaded (count: {:.0f})."),
)
# fmt: on


def conditions(gpu: Gpu, poll: Poll) -> Iterator[Condition]:
    yield from _memory(gpu, poll)
    yield from _clocks(gpu, poll)
    if poll.telemetry.get("gpu_vgpu_licensed") == 0:
        yield condition(
            "vgpu_unlicensed",
            "This vGPU has no licence, so the driver slows or refuses CUDA work.",
            Step(
                "See whether nvidia-gridd runs, and read its messages",
                "systemctl status nvidia-gridd",
                operator_task="read_driver_log",
            ),
            Step(
                "Check the licence token and the licence server, then restart nvidia-gridd",
                "systemctl restart nvidia-gridd",
                needs_root=True,
                operator_task="restart_driver",
            ),
        )
    if poll.telemetry.get("gpu_persistence_enabled") == 0:
        yield condition(
            "persistence_off",
            "Persistence mode is off, so a program that starts on the idle GPU must wait for the driver to set it up.",
            fixes.smi(
                "Enable nvidia-persistenced, or turn the mode on until the next boot",
                gpu.identity,
                "-pm 1",
                needs_root=True,
            ),
        )


def marks_of_replacement(gpu: Gpu, last_poll: Poll) -> list[Condition]:
    """Returns the conditions that the card stores for life. They still hold after the GPU has stopped answering."""
    return [found for found in _memory(gpu, last_poll) if found.traits.action == "replace"]


def _memory(gpu: Gpu, poll: Poll) -> Iterator[Condition]:
    reported = set()
    for reason, key, message in MEMORY_FLAGS:
        if (value := poll.telemetry.get(key)) and reason not in reported:
            reported.add(reason)
            step = fixes.SEND_BACK if REASONS[reason].action == "replace" else fixes.reset(gpu.identity)
            yield condition(reason, message.format(value), step)


def _clocks(gpu: Gpu, poll: Poll) -> Iterator[Condition]:
    readings, identity = poll.telemetry, gpu.identity
    if message := _thermal_slowdown(poll):
        watch = fixes.smi("Watch the temperature and the clocks", identity, "-q -d TEMPERATURE,PERFORMANCE")
        check = Step("Check the fans, the airflow and the inlet temperature", repair="hands_on")
        yield condition("thermal_slowdown", message, check, watch)
    if readings.get("gpu_clock_event_active:power_brake"):
        yield condition(
            "power_brake",
            "The power supply has told the GPU to use less power (the power brake), so the GPU runs slowly.",
            Step("Check the power supplies and the GPU's power cables", repair="hands_on"),
            Step("Read the BMC's log", "ipmitool sel elist", needs_root=True, repair="hands_on"),
        )
    clock, top = readings.get("gpu_clock_hertz:sm"), readings.get("gpu_clock_max_hertz:sm")
    if poll.trend.low_clock >= trends.LASTING and clock is not None and top:
        yield condition(
            "clocks_stuck",
            f"Under load the GPU's clock stays at {clock / 1e6:.0f} MHz, far below its maximum of {top / 1e6:.0f} MHz. "
            "The driver gives no reason.",
            fixes.smi("Unless the clocks are locked on purpose, unlock them", identity, "-rgc", needs_root=True),
            Step(
                "If the clocks stay low, shut the machine down and disconnect its power for a minute", repair="hands_on"
            ),
        )


def _thermal_slowdown(poll: Poll) -> str | None:
    readings = poll.telemetry
    celsius = readings.get("gpu_temperature_celsius")
    heat = f" (the GPU is at {celsius:.0f} °C)" if celsius else ""
    if readings.get("gpu_clock_event_active:hw_thermal"):
        return f"The hardware has lowered the clocks because of heat{heat}."
    if poll.trend.sw_thermal >= trends.LASTING:  # healthy GPUs also slow down for a few seconds
        return f"The driver has lowered the clocks because of heat{heat}."
    # The power brake also sets the general flag for hardware slowdown, and has its own condition.
    if poll.trend.hw_slowdown >= _LASTING_HW_SLOWDOWN and not readings.get("gpu_clock_event_active:power_brake"):
        return f"The hardware has lowered the clocks{heat}. The cause is either heat or power."
    return None
