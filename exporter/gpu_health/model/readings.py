"""The table of telemetry readings. To add a reading, add a row here and its key to `reading_keys`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, cast

from gpu_health.model.reading_keys import ReadingKey

Readings = Mapping[ReadingKey, float]
Schedule = Literal[
    "every_poll",  # for readings that keep probes safe, and for faults that may have no other sign
    "scraped",  # in the last poll before a scrape, and at least at every sixth poll
    "occasional",  # at every sixth poll, for readings that change seldom, or only with one of `SIGNS` or an Xid
    "slow",  # at every sixth poll, on a separate thread, because the call sleeps and the verdict must not wait
    "late",  # only once, on that thread and after a delay, so that short commands never make the call
]


class Call(NamedTuple):
    """A function of pynvml, or of `worker.derived_readings`, that takes the GPU's handle first."""

    function: str
    args: tuple[int, ...] = ()
    pick: str | int | None = None  # the member or position to take, if the result has several values
    schedule: Schedule | None = None  # replaces the row's schedule, if this source needs many more calls


class Number(NamedTuple):
    """A function of the NVML library that takes the GPU's handle first, and a pointer to an unsigned int last."""

    function: str
    args: tuple[int, ...] = ()


class Field(NamedTuple):
    """One of NVML's field values. All fields that a poll needs are read in one call."""

    name: str
    scope: int = 0
    first_driver: tuple[int, ...] = ()  # the first driver in which the field's number has this meaning
    over_links: Literal["sum", "up", "down"] | None = None  # how the values are combined, if each NVLink is read


class Gpm(NamedTuple):
    """A value from the GPU's performance monitor (Hopper and later). It covers the time since it was last read."""

    name: str


Source = Call | Number | Field | Gpm


class Unit(NamedTuple):
    """The conversion from NVML's unit to the base unit, and the range of believable answers."""

    multiplier: int = 1
    divisor: int = 1
    low: float = 0
    high: float = 2**32 - 2  # NVML sets all bits to mean "not available"


BYTES = Unit(high=2**50)
CELSIUS = Unit(low=1, high=200)  # cards without the sensor answer 0
CELSIUS_MARGIN = Unit(low=-200, high=200)
COUNT = Unit()
FAN_PERCENT = Unit(divisor=100, high=300)  # a fan may run past its nominal maximum
FLAG = Unit(high=1)
KB_PER_SECOND = Unit(multiplier=1024)
KIB = Unit(multiplier=1024, high=2**50)
LINK = Unit(low=1, high=64)
MEGAHERTZ = Unit(multiplier=10**6, high=10**5)
MIB_PER_SECOND = Unit(multiplier=2**20, high=10**7)
MILLIJOULES = Unit(divisor=1000, high=2**56)
MILLIWATTS = Unit(divisor=1000, high=10**7)
NANOSECONDS = Unit(divisor=10**9, high=2**60)
PERCENT = Unit(divisor=100, high=100)
SMALL = Unit(high=255)
WIDE_COUNT = Unit(high=2**56)


class Reading(NamedTuple):
    """One row of the table: a value that is read from each GPU."""

    metric: str  # a name that ends in _total is a counter; a name without the gpu_ prefix is not served
    help: str
    unit: Unit
    sources: tuple[Source, ...]  # the first source that the driver supports is used
    label: tuple[str, str] | None = None
    mask: int = 0  # if not 0, the reading says whether any of these bits is set
    once: bool = False  # the value never changes, so it is read only once
    schedule: Schedule = "every_poll"
    urgent: Callable[[Readings], bool] | None = None  # while this is true, a rule needs the reading at every poll

    @property
    def key(self) -> ReadingKey:
        """Returns the name of the reading in a GPU's telemetry."""
        return cast(ReadingKey, f"{self.metric}:{self.label[1]}" if self.label else self.metric)

    @property
    def is_profiling(self) -> bool:
        """Says whether the reading comes from the performance monitor, which also covers each MIG instance."""
        return isinstance(self.sources[0], Gpm)


def _one(
    metric: str,
    help: str,
    unit: Unit,
    *sources: Source,
    once: bool = False,
    schedule: Schedule = "every_poll",
    urgent: Callable[[Readings], bool] | None = None,
) -> list[Reading]:
    """Returns the row for a metric that has no label."""
    return [Reading(metric, help, unit, sources, once=once, schedule=schedule, urgent=urgent)]


def _by(
    label: str,
    metric: str,
    help: str,
    unit: Unit,
    once: bool = False,
    schedule: Schedule = "every_poll",
    **sources: Source | list[Source],
) -> list[Reading]:
    """Returns one row for each value of a metric's label."""
    choices = {value: tuple(given) if isinstance(given, list) else (given,) for value, given in sources.items()}
    return [
        Reading(metric, help, unit, choice, (label, value), once=once, schedule=schedule)
        for value, choice in choices.items()
    ]


def _time_held(reason: str) -> Field:
    return Field(f"CLOCKS_EVENT_REASON_{reason}", first_driver=(580, 82))


def _link_states(state: Literal["up", "down"]) -> list[Source]:
    """Returns the sources for the number of NVLinks in a state. Without the field, each link needs its own call."""
    field = Field("NVLINK_GET_STATE", first_driver=(525,), over_links=state)
    return [field, Call("nvlinks", pick=("up", "down").index(state), schedule="occasional")]


def _link_sum(name: str) -> Field:
    return Field(f"NVLINK_{name}", over_links="sum")


# These functions say when a rule needs a reading that is otherwise only telemetry. The rules use them too.


def is_loaded(readings: Readings) -> bool:
    return readings.get("gpu_utilization_ratio", 0) >= _LOADED


def should_run_fast(readings: Readings) -> bool:
    """Says whether the GPU is under load, and the driver reports no reason to lower its clocks.

    This is false if the driver does not report clock events, because there may then be such a reason.
    """
    return is_loaded(readings) and readings.get("any_clock_event") == 0


def has_stepped_down(readings: Readings) -> bool:
    """Says whether the PCIe link runs below its highest generation."""
    return readings.get("gpu_pcie_link_generation", 0) < readings.get("gpu_pcie_link_max_generation", 0)


def _may_be_too_hot(readings: Readings) -> bool:
    return any(map(readings.get, _HEAT_EVENTS))


def _is_on_a_fabric(readings: Readings) -> bool:
    return "gpu_fabric_state" in readings


_LOADED = 0.9
_HEAT_EVENTS: tuple[ReadingKey, ...] = (
    "gpu_clock_event_active:hw_slowdown",
    "gpu_clock_event_active:sw_thermal",
    "gpu_clock_event_active:hw_thermal",
)
# When one of these readings changes, those that are not read at every poll may have changed too, so all are read.
SIGNS: tuple[ReadingKey, ...] = (
    "gpu_ecc_errors_total:uncorrected",
    "gpu_remapped_rows_total:corrected",
    "gpu_remapped_rows_total:uncorrected",
    "gpu_row_remap_pending",
    "gpu_row_remap_failed",
    "gpu_retired_pages_pending",
    "gpu_recovery_action",
    "gpu_fabric_state",
    "gpu_fabric_ready",
    "gpu_fabric_limited",
)
ALL_LINKS = 2**32 - 1
NVLINK_RATE: ReadingKey = "nvlink_bytes_per_second"  # calculated from the totals, for dcgm-exporter's names
CLOCK_EVENT_BITS = {
    "idle": 0x1,
    "application_clocks": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "power_brake": 0x80,
}
_CLOCK_EVENTS = (
    Call("nvmlDeviceGetCurrentClocksEventReasons"),
    Call("nvmlDeviceGetCurrentClocksThrottleReasons"),
)

# fmt: off
READINGS: tuple[Reading, ...] = (
    # Work
    *_one("gpu_utilization_ratio", "Share of the time in which a kernel ran.", PERCENT,
          Call("nvmlDeviceGetUtilizationRates", pick="gpu")),
    *_one("gpu_memory_utilization_ratio", "Share of the time in which memory was read or written.", PERCENT,
          Call("nvmlDeviceGetUtilizationRates", pick="memory")),
    *_one("gpu_encoder_utilization_ratio", "Load on the video encoder.", PERCENT,
          Call("nvmlDeviceGetEncoderUtilization", pick=0), schedule="scraped"),
    *_one("gpu_decoder_utilization_ratio", "Load on the video decoder.", PERCENT,
          Call("nvmlDeviceGetDecoderUtilization", pick=0), schedule="scraped"),
    *_one("gpu_graphics_activity_ratio", "Share of the time in which the compute or graphics engine ran.",
          PERCENT, Gpm("GRAPHICS_UTIL"), schedule="scraped"),
    *_one("gpu_sm_activity_ratio", "Share of the multiprocessors that were busy.", PERCENT, Gpm("SM_UTIL"),
          schedule="scraped"),
    *_one("gpu_tensor_activity_ratio", "Share of the time in which tensor cores ran.", PERCENT,
          Gpm("ANY_TENSOR_UTIL"), schedule="scraped"),
    *_one("gpu_dram_activity_ratio", "Share of the memory bandwidth in use.", PERCENT, Gpm("DRAM_BW_UTIL"),
          schedule="scraped"),
    *_one("gpu_bar1_used_bytes", "BAR1 address space in use.", BYTES,
          Call("nvmlDeviceGetBAR1MemoryInfo", pick="bar1Used"), schedule="occasional"),
    *_one("gpu_bar1_total_bytes", "BAR1 address space.", BYTES,
          Call("nvmlDeviceGetBAR1MemoryInfo", pick="bar1Total"), schedule="occasional"),

    # Heat and power
    *_one("gpu_temperature_celsius", "Temperature of the GPU's die.", CELSIUS,
          Call("nvmlDeviceGetTemperatureV", (0,)), Number("nvmlDeviceGetTemperature", (0,)),
          schedule="scraped", urgent=_may_be_too_hot),
    *_one("gpu_memory_temperature_celsius", "Temperature of the GPU's memory.", CELSIUS, Field("MEMORY_TEMP"),
          schedule="scraped"),
    *_one("gpu_temperature_margin_celsius", "Degrees left before the nearest slowdown limit.", CELSIUS_MARGIN,
          Call("nvmlDeviceGetMarginTemperature"), schedule="scraped"),
    *_by("limit", "gpu_temperature_limit_celsius", "The card's own temperature limits.", CELSIUS, once=True,
         shutdown=Number("nvmlDeviceGetTemperatureThreshold", (0,)),
         slowdown=Number("nvmlDeviceGetTemperatureThreshold", (1,)),
         memory_max=Number("nvmlDeviceGetTemperatureThreshold", (2,)),
         gpu_max=Number("nvmlDeviceGetTemperatureThreshold", (3,))),
    *_one("gpu_fan_speed_ratio", "Fan speed, as a share of its nominal maximum.", FAN_PERCENT,
          Number("nvmlDeviceGetFanSpeed"), schedule="scraped"),
    # On a card that has the field POWER_AVERAGE, nvmlDeviceGetPowerUsage gives the same average. Power is read at every
    # poll, and an error in reading it makes the worker read all other sensors too.
    *_one("gpu_power_watts", "Power drawn by the board.", MILLIWATTS,
          Field("POWER_AVERAGE", first_driver=(535,)), Number("nvmlDeviceGetPowerUsage")),
    *_one("gpu_power_limit_watts", "The power limit in force.", MILLIWATTS,
          Number("nvmlDeviceGetEnforcedPowerLimit"), Number("nvmlDeviceGetPowerManagementLimit"),
          schedule="occasional"),
    *_one("gpu_power_default_limit_watts", "The power limit that the card starts with.", MILLIWATTS,
          Number("nvmlDeviceGetPowerManagementDefaultLimit"), once=True),
    *_one("gpu_energy_joules_total", "Energy used since the driver loaded.", MILLIJOULES,
          Field("TOTAL_ENERGY_CONSUMPTION"), Call("nvmlDeviceGetTotalEnergyConsumption"), schedule="scraped"),

    # Clocks
    Reading("gpu_clock_hertz", "Clock speed.", MEGAHERTZ, (Number("nvmlDeviceGetClockInfo", (1,)),), ("clock", "sm"),
            schedule="scraped", urgent=should_run_fast),
    *_by("clock", "gpu_clock_hertz", "Clock speed.", MEGAHERTZ, schedule="scraped",
         memory=Number("nvmlDeviceGetClockInfo", (2,))),
    *_by("clock", "gpu_clock_max_hertz", "The highest clock speed.", MEGAHERTZ, once=True,
         sm=Number("nvmlDeviceGetMaxClockInfo", (1,)), memory=Number("nvmlDeviceGetMaxClockInfo", (2,))),
    *_one("gpu_performance_state", "P-state, from 0 (fastest) to 15.", Unit(high=15),
          Number("nvmlDeviceGetPerformanceState"), schedule="scraped", urgent=has_stepped_down),
    *(Reading("gpu_clock_event_active", "1 while the clocks are lowered for this reason.", WIDE_COUNT,
              _CLOCK_EVENTS, ("reason", reason), mask=bit) for reason, bit in CLOCK_EVENT_BITS.items()),
    Reading("any_clock_event", "1 while the driver gives any reason for lower clocks, even a reason without a metric.",
            WIDE_COUNT, _CLOCK_EVENTS, mask=2**56 - 1),
    *_by("reason", "gpu_clock_event_seconds_total", "Time for which the clocks were lowered.", NANOSECONDS,
         schedule="scraped",
         sw_power_cap=Field("PERF_POLICY_POWER"),
         sw_thermal=[_time_held("SW_THERM_SLOWDOWN"), Field("PERF_POLICY_THERMAL")],
         hw_thermal=_time_held("HW_THERM_SLOWDOWN"),
         power_brake=_time_held("HW_POWER_BRAKE_SLOWDOWN")),

    # PCIe
    *_one("gpu_pcie_link_generation", "PCIe generation in use; it is lower while the link is idle.", LINK,
          Number("nvmlDeviceGetCurrPcieLinkGeneration")),
    *_one("gpu_pcie_link_max_generation", "The highest PCIe generation of this GPU in this slot.", LINK,
          Number("nvmlDeviceGetMaxPcieLinkGeneration"), once=True),
    *_one("gpu_pcie_link_width", "PCIe lanes in use.", LINK, Number("nvmlDeviceGetCurrPcieLinkWidth")),
    *_one("gpu_pcie_link_max_width", "The most PCIe lanes that this GPU can use.", LINK,
          Number("nvmlDeviceGetMaxPcieLinkWidth"), once=True),
    *_one("gpu_pcie_replays_total", "PCIe packets sent again after an error.", COUNT,
          Field("PCIE_REPLAY_COUNTER"), Number("nvmlDeviceGetPcieReplayCounter"), schedule="scraped"),
    *_one("gpu_pcie_transmit_bytes_per_second", "PCIe traffic from the GPU, sampled for 20 ms.", KB_PER_SECOND,
          Number("nvmlDeviceGetPcieThroughput", (0,)), schedule="slow"),
    *_one("gpu_pcie_receive_bytes_per_second", "PCIe traffic to the GPU, sampled for 20 ms.", KB_PER_SECOND,
          Number("nvmlDeviceGetPcieThroughput", (1,)), schedule="slow"),
    *_one("gpm_pcie_transmit", "PCIe traffic, served only under dcgm-exporter's metric names.",
                               MIB_PER_SECOND, Gpm("PCIE_TX_PER_SEC"),
          schedule="scraped"),
    *_one("gpm_pcie_receive", "PCIe traffic, served only under dcgm-exporter's metric names.",
                              MIB_PER_SECOND, Gpm("PCIE_RX_PER_SEC"),
          schedule="scraped"),

    # NVLink
    *_one("nvlink_count", "Number of NVLinks, which limits how many are queried.",
                          LINK, Field("NVLINK_LINK_COUNT"), once=True,
          schedule="occasional"),
    *_by("state", "gpu_nvlinks", "NVLinks in each state; a link without a bridge is down.", SMALL,
         up=_link_states("up"), down=_link_states("down")),
    *_by("error_type", "gpu_nvlink_errors_total", "Errors on all of the GPU's NVLinks.", WIDE_COUNT,
         schedule="occasional",
         crc_flit=[Field("NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL"), _link_sum("ERROR_DL_CRC")],
         crc_data=Field("NVLINK_CRC_DATA_ERROR_COUNT_TOTAL"),
         replay=[Field("NVLINK_REPLAY_ERROR_COUNT_TOTAL"), _link_sum("ERROR_DL_REPLAY")],
         recovery=[Field("NVLINK_RECOVERY_ERROR_COUNT_TOTAL"), _link_sum("ERROR_DL_RECOVERY"),
                   _link_sum("COUNT_LINK_RECOVERY_EVENTS")],
         symbol=_link_sum("COUNT_SYMBOL_ERRORS")),
    *_one("gpu_nvlink_transmit_bytes_total", "Data sent over all NVLinks.", KIB,
          Field("NVLINK_THROUGHPUT_DATA_TX", ALL_LINKS), schedule="scraped"),
    *_one("gpu_nvlink_receive_bytes_total", "Data received over all NVLinks.", KIB,
          Field("NVLINK_THROUGHPUT_DATA_RX", ALL_LINKS), schedule="scraped"),

    # Memory health
    *_one("gpu_ecc_enabled", "1 if ECC is on.", FLAG, Field("ECC_CURRENT"), Call("nvmlDeviceGetEccMode", pick=0),
          schedule="occasional"),
    *_by("error_type", "gpu_ecc_errors_total", "ECC errors since the driver loaded.", WIDE_COUNT,
         corrected=[Field("ECC_SBE_VOL_TOTAL"), Call("nvmlDeviceGetTotalEccErrors", (0, 0))],
         uncorrected=[Field("ECC_DBE_VOL_TOTAL"), Call("nvmlDeviceGetTotalEccErrors", (1, 0))]),
    *_by("error_type", "gpu_ecc_sram_errors_total", "The part of gpu_ecc_errors_total that was in SRAM.", WIDE_COUNT,
         schedule="slow",
         corrected=Call("nvmlDeviceGetMemoryErrorCounter", (0, 0, 7)),
         uncorrected=Call("nvmlDeviceGetMemoryErrorCounter", (1, 0, 7))),
    *_by("error_type", "gpu_ecc_lifetime_errors_total", "ECC errors in the card's life.", WIDE_COUNT,
         schedule="occasional",
         corrected=[Field("ECC_SBE_AGG_TOTAL"), Call("nvmlDeviceGetTotalEccErrors", (0, 1))],
         uncorrected=[Field("ECC_DBE_AGG_TOTAL"), Call("nvmlDeviceGetTotalEccErrors", (1, 1))]),
    *_by("error_type", "gpu_remapped_rows_total", "Memory rows replaced by spares, by cause.", COUNT,
         corrected=[Field("REMAPPED_COR"), Call("nvmlDeviceGetRemappedRows", pick=0)],
         uncorrected=[Field("REMAPPED_UNC"), Call("nvmlDeviceGetRemappedRows", pick=1)]),
    *_one("gpu_row_remap_pending", "1 if a row replacement awaits a reset.", FLAG,
          Field("REMAPPED_PENDING"), Call("nvmlDeviceGetRemappedRows", pick=2)),
    *_one("gpu_row_remap_failed", "1 if a row replacement has ever failed.", FLAG,
          Field("REMAPPED_FAILURE"), Call("nvmlDeviceGetRemappedRows", pick=3)),
    *_one("gpu_row_remap_exhausted_banks", "Memory banks that have no spare row left.", COUNT,
          Call("nvmlDeviceGetRowRemapperHistogram", pick="none"), schedule="slow"),
    *_by("error_type", "gpu_retired_pages_total", "Memory pages retired (before Ampere), by cause.", COUNT,
         schedule="occasional",
         corrected=Field("RETIRED_SBE"), uncorrected=Field("RETIRED_DBE")),
    *_one("gpu_retired_pages_pending", "1 if a page's retirement awaits a driver reload.", FLAG,
          Field("RETIRED_PENDING"), Number("nvmlDeviceGetRetiredPagesPendingStatus")),
    *_one("gpu_sram_threshold_exceeded", "1 if SRAM errors have passed NVIDIA's limit.", FLAG,
          Call("sram_threshold_exceeded"), schedule="occasional"),
    *_one("gpu_memory_unrepairable", "1 if the driver marks memory as beyond repair.", FLAG,
          Call("memory_unrepairable"), schedule="occasional"),
    *_one("channel_repair_pending", "1 if a memory channel's replacement awaits a reset.", FLAG,
          Call("nvmlDeviceGetRepairStatus", pick=0), schedule="occasional"),
    *_one("tpc_repair_pending", "1 if the replacement of a group of multiprocessors awaits a reset.", FLAG,
          Call("nvmlDeviceGetRepairStatus", pick=1), schedule="occasional"),
    *_one("bank_remap_pending", "1 if a memory bank's replacement awaits a reset.", FLAG,
          Field("PENDING_BANK_REMAPPING", first_driver=(615,))),

    # The driver's own view
    *_one("gpu_recovery_action",
          "What the driver asks for: 0 nothing, 1 reset, 2 reboot, 3 drain peer traffic, 4 drain and reset, "
          "5 recover the IMEX domain, 6 bus reset, 7 system reboot.", SMALL, Field("GET_GPU_RECOVERY_ACTION")),
    *_one("gpu_fabric_state", "Registration with the NVSwitch fabric: 1 not started, 2 in progress, 3 done.",
          Unit(low=1, high=255), Call("fabric", pick=0), schedule="occasional", urgent=_is_on_a_fabric),
    *_one("gpu_fabric_ready", "1 if the GPU has registered with the fabric, and the fabric is not unhealthy.", FLAG,
          Call("fabric", pick=1), schedule="occasional", urgent=_is_on_a_fabric),
    *_one("gpu_fabric_limited", "1 while the fabric works with limited capacity; absent otherwise.",
          Unit(low=1, high=1), Call("fabric", pick=2), schedule="occasional", urgent=_is_on_a_fabric),
    *_one("gpu_persistence_enabled", "1 if persistence mode is on.", FLAG, Number("nvmlDeviceGetPersistenceMode"),
          schedule="occasional"),
    *_one("gpu_vgpu_licensed", "1 if this vGPU guest has its licence.", FLAG, Call("vgpu_licensed")),
    *_one("virtualization_mode", "Virtualisation mode, used to adapt fixes to the machine.", SMALL,
          Call("nvmlDeviceGetVirtualizationMode"), once=True),
    *_one("confidential_mode", "1 in confidential computing mode, used to adapt fixes to the machine.", FLAG,
          Call("confidential_mode"), once=True),
    *_one("gpu_inforom_valid", "1 if the InfoROM's checksum was right, as read once after the start.", FLAG,
          Call("inforom_valid"), schedule="late"),
)
# fmt: on

INSTANCE_READINGS = [row for row in READINGS if row.metric.startswith("gpu_") and row.is_profiling]


def scheduled(*schedules: Schedule) -> list[Reading]:
    return [row for row in READINGS if row.schedule in schedules]


def slow_counters() -> list[Reading]:
    """Returns the error counters among the slow readings, as readings that the polls themselves take."""
    return [row._replace(schedule="occasional") for row in scheduled("slow") if row.unit in (COUNT, WIDE_COUNT)]


def without_scraped(readings: Readings) -> Readings:
    """Returns the readings, except those that are taken only for scrapes. Use it when those have become stale.

    Urgent readings are kept, because they are read at every poll.
    """
    stale = {NVLINK_RATE, *(row.key for row in scheduled("scraped") if not (row.urgent and row.urgent(readings)))}
    return {key: value for key, value in readings.items() if key not in stale}
