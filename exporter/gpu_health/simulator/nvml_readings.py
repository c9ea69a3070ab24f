"""Answers the simulated NVML's calls for readings.

A GPU's `readings` are in NVML's units. A reading that is set to None is unsupported.
"""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable
from typing import Any

import pynvml

from gpu_health.simulator.world import MIB, Gpu

NOT_SUPPORTED = 3
NVLINKS = 18

DEFAULTS: dict[str, float | None] = {
    "utilization": 0,
    "video_utilization": 0,
    "celsius": 34,
    "memory_celsius": 41,
    "margin_celsius": 53,
    "fan_percent": None,
    "power_mw": 71_000,
    "power_limit_mw": 700_000,
    "power_default_mw": 700_000,
    "energy_mj": 5_400_000_000,
    "sm_mhz": 1980,
    "memory_mhz": 2619,
    "pstate": 0,
    "clock_events": 0x1,
    "clock_event_ns": 0,
    "pcie_generation": 5,
    "pcie_max_generation": 5,
    "pcie_width": 16,
    "pcie_max_width": 16,
    "pcie_replays": 0,
    "pcie_kb_per_second": 1200,
    "nvlinks_up": NVLINKS,
    "nvlink_errors": 0,  # the CRC errors of each link, each of which causes a replay
    "nvlink_recoveries": 0,
    "nvlink_symbol_errors": None,
    "nvlink_kib": 0,
    "ecc_enabled": 1,
    "ecc_corrected": 0,
    "ecc_uncorrected": 0,
    "ecc_lifetime": 0,
    "sram_corrected": 0,
    "sram_uncorrected": 0,
    "exhausted_banks": 0,
    "remapped_rows": 0,
    "remap_pending": 0,
    "remap_failed": 0,
    "retired_pages": None,
    "retirement_pending": None,
    "sram_threshold_exceeded": 0,
    "unrepairable": 0,
    "channel_repair_pending": 0,
    "tpc_repair_pending": 0,
    "bank_remap_pending": None,
    "recovery_action": 0,
    "fabric_state": 3,
    "fabric_status": 0,
    "fabric_health": 1,
    "fabric_mask": 0,
    "persistence": 1,
    "vgpu_licensed": None,
    "inforom_valid": 1,
    "gpm": 1,
    "newer_fields": 1,  # None makes the fields for power and NVLink state unsupported, as on older cards and drivers
    "numa_node": None,
}
# In the demo, these readings follow the load. Each pair is (the rise at full load, the size of the variation).
_LIVELY = {
    "utilization": (0, 4),
    "celsius": (38, 2),
    "memory_celsius": (33, 2),
    "power_mw": (540_000, 20_000),
}

# The calls that write one number to their last parameter, and the reading that each call gives.
_NUMBERS = {
    "GetTemperature": "celsius",
    "GetFanSpeed": "fan_percent",
    "GetPowerUsage": "power_mw",
    "GetEnforcedPowerLimit": "power_limit_mw",
    "GetPowerManagementLimit": "power_limit_mw",
    "GetPowerManagementDefaultLimit": "power_default_mw",
    "GetTotalEnergyConsumption": "energy_mj",
    "GetPerformanceState": "pstate",
    "GetCurrentClocksEventReasons": "clock_events",
    "GetCurrentClocksThrottleReasons": "clock_events",
    "GetCurrPcieLinkGeneration": "pcie_generation",
    "GetMaxPcieLinkGeneration": "pcie_max_generation",
    "GetCurrPcieLinkWidth": "pcie_width",
    "GetMaxPcieLinkWidth": "pcie_max_width",
    "GetPcieReplayCounter": "pcie_replays",
    "GetPcieThroughput": "pcie_kb_per_second",
    "GetPersistenceMode": "persistence",
    "GetNumaNodeId": "numa_node",
}
# The calls that fill a struct, and the reading that goes into each member of the struct.
_STRUCTS = {
    "GetTemperatureV": {"temperature": "celsius"},
    "GetMarginTemperature": {"marginTemperature": "margin_celsius"},
    "GetUtilizationRates": {"gpu": "utilization", "memory": "utilization"},
    "GetGpuFabricInfo": {"state": "fabric_state", "status": "fabric_status"},
    "GetGpuFabricInfoV": {
        "state": "fabric_state",
        "status": "fabric_status",
        "healthSummary": "fabric_health",
        "healthMask": "fabric_mask",
    },
    "GetRepairStatus": {"bChannelRepairPending": "channel_repair_pending", "bTpcRepairPending": "tpc_repair_pending"},
    "GetRowRemapperHistogram": {"none": "exhausted_banks"},
    "GetSramEccErrorStatus": {"bThresholdExceeded": "sram_threshold_exceeded"},
    "GpmQueryDeviceSupport": {"isSupportedDevice": "gpm"},
}
_FIELDS = {
    getattr(pynvml, f"NVML_FI_DEV_{field}"): reading
    for reading, fields in {
        "memory_celsius": "MEMORY_TEMP",
        "power_mw": "POWER_AVERAGE",
        "nvlinks_up": "NVLINK_GET_STATE NVLINK_LINK_COUNT",
        "energy_mj": "TOTAL_ENERGY_CONSUMPTION",
        "clock_event_ns": "PERF_POLICY_POWER PERF_POLICY_THERMAL CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN "
        "CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN",
        "pcie_replays": "PCIE_REPLAY_COUNTER",
        "nvlink_errors": "NVLINK_ERROR_DL_CRC NVLINK_ERROR_DL_REPLAY",
        "nvlink_recoveries": "NVLINK_ERROR_DL_RECOVERY",
        "nvlink_symbol_errors": "NVLINK_COUNT_SYMBOL_ERRORS",
        "nvlink_kib": "NVLINK_THROUGHPUT_DATA_TX NVLINK_THROUGHPUT_DATA_RX",
        "ecc_enabled": "ECC_CURRENT",
        "ecc_corrected": "ECC_SBE_VOL_TOTAL",
        "ecc_uncorrected": "ECC_DBE_VOL_TOTAL",
        "ecc_lifetime": "ECC_SBE_AGG_TOTAL ECC_DBE_AGG_TOTAL",
        "remapped_rows": "REMAPPED_COR REMAPPED_UNC",
        "remap_pending": "REMAPPED_PENDING",
        "remap_failed": "REMAPPED_FAILURE",
        "retired_pages": "RETIRED_SBE RETIRED_DBE",
        "retirement_pending": "RETIRED_PENDING",
        "bank_remap_pending": "PENDING_BANK_REMAPPING",
        "recovery_action": "GET_GPU_RECOVERY_ACTION",
    }.items()
    for field in fields.split()
    if hasattr(pynvml, f"NVML_FI_DEV_{field}")
}

_NEWER_FIELDS = (pynvml.NVML_FI_DEV_POWER_AVERAGE, pynvml.NVML_FI_DEV_NVLINK_GET_STATE)

Read = Callable[[str], int]
_samples: dict[int | None, int] = {}  # the GPU's utilization at the time of each GPM sample, by the sample's address


class _Unsupported(Exception):
    pass


def out(reference: Any) -> Any:
    """Returns the object that a `ctypes.byref` argument refers to."""
    return getattr(reference, "_obj", reference)


def number(argument: Any) -> int:
    """Returns the value of an argument that is either a Python int or a ctypes integer."""
    return int(getattr(argument, "value", argument))


def _reader(gpu: Gpu, node: dict[str, Any]) -> Read:
    """Returns a function that gives this GPU's readings by name, and raises `_Unsupported` for an unsupported one."""

    def read(name: str) -> int:
        value = gpu["readings"].get(name, DEFAULTS[name])
        if value is None or (name == "recovery_action" and int(node["driver"].split(".")[0]) < 570):
            raise _Unsupported
        if node["lively"] and name in _LIVELY and (load := gpu["readings"].get("utilization", 0) / 100):
            rise, swing = _LIVELY[name]
            value += load * rise + swing * math.sin(time.time() / 7 + gpu["slot"])
        elif node["lively"] and name == "energy_mj":
            value += time.monotonic() * 200_000
        return int(value)

    return read


def answer(call: str, gpu: Gpu, node: dict[str, Any], *arguments: Any) -> int:
    """Answers a call about one GPU by writing to the call's arguments, and returns the NVML result code."""
    read = _reader(gpu, node)
    try:
        if call == "GetUtilizationRates" and gpu["mig"]:
            return NOT_SUPPORTED
        if call == "GetPcieThroughput":
            time.sleep(0.02)  # the real call takes this long too
        if call in _NUMBERS:
            out(arguments[-1]).value = read(_NUMBERS[call])
        elif call in _STRUCTS:
            for member, reading in _STRUCTS[call].items():
                setattr(out(arguments[-1]), member, read(reading))
        else:
            return (_OTHERS[call](read, *map(out, arguments)) or 0) if call in _OTHERS else NOT_SUPPORTED
    except _Unsupported:
        return NOT_SUPPORTED
    return 0


def without_device(call: str, *arguments: Any) -> int:
    """Answers a call that takes no device, and returns the NVML result code."""
    if call == "GpmSampleAlloc":
        ctypes.c_void_p.from_buffer(out(arguments[0])).value = address = max(filter(None, _samples), default=0) + 8
        _samples[address] = 0
    elif call == "GpmMetricsGet":
        query = out(arguments[0])
        for metric in query.metrics[: query.numMetrics]:
            metric.value = _samples[_address(query.sample2)] / (1 if metric.metricId == 1 else 2)
    return 0 if call.startswith("Gpm") else NOT_SUPPORTED


def _address(pointer: Any) -> int | None:
    return ctypes.cast(pointer, ctypes.c_void_p).value


def _fields(read: Read, count: Any, fields: Any) -> None:
    for field in fields:
        try:
            field.valueType, field.value.ullVal = pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG, _field(read, field)
        except _Unsupported:
            field.nvmlReturn = NOT_SUPPORTED


def _field(read: Read, field: Any) -> int:
    name, link = _FIELDS.get(field.fieldId), field.scopeId
    if name is None or (name.endswith(("_errors", "_recoveries", "_up")) and link >= NVLINKS):
        raise _Unsupported
    if field.fieldId in _NEWER_FIELDS:
        read("newer_fields")
    value = read(name)
    if field.fieldId == pynvml.NVML_FI_DEV_NVLINK_GET_STATE:
        return int(link < value)
    return NVLINKS if field.fieldId == pynvml.NVML_FI_DEV_NVLINK_LINK_COUNT else value


def _nvlink_state(read: Read, link: Any, state: Any) -> int:
    state.value = number(link) < read("nvlinks_up")
    return 0 if number(link) < NVLINKS else int(pynvml.NVML_ERROR_INVALID_ARGUMENT)


def _licence(read: Read, licence: Any) -> None:
    licence.isGridLicenseSupported = licence.licensableFeaturesCount = 1
    feature = licence.gridLicensableFeatures[0]
    feature.featureEnabled, feature.featureState = 1, read("vgpu_licensed")


def _virtualization(read: Read, mode: Any) -> None:
    read("vgpu_licensed")  # only a vGPU guest has that reading
    mode.value = pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU


def _bar1(read: Read, memory: Any) -> None:
    memory.bar1Total, memory.bar1Used = 131072 * MIB, MIB


def _clock(read: Read, kind: Any, mhz: Any) -> None:
    mhz.value = read("memory_mhz" if number(kind) == pynvml.NVML_CLOCK_MEM else "sm_mhz")


def _memory_errors(read: Read, kind: Any, counter: Any, location: Any, count: Any) -> None:
    if (number(counter), number(location)) != (pynvml.NVML_VOLATILE_ECC, pynvml.NVML_MEMORY_LOCATION_SRAM):
        raise _Unsupported
    corrected = number(kind) == pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED
    count.value = read("sram_corrected" if corrected else "sram_uncorrected")


def _sample(read: Read, *arguments: Any) -> None:
    _samples[_address(arguments[-1])] = read("utilization")


_OTHERS: dict[str, Callable[..., int | None]] = {
    "GetFieldValues": _fields,
    "GetNvLinkState": _nvlink_state,
    "GetGridLicensableFeatures_v4": _licence,
    "GetVirtualizationMode": _virtualization,
    "GetBAR1MemoryInfo": _bar1,
    "GetMemoryErrorCounter": _memory_errors,
    "GetClockInfo": _clock,
    "GetMaxClockInfo": lambda read, kind, mhz: _clock(lambda name: int(DEFAULTS[name] or 0), kind, mhz),
    "GetTemperatureThreshold": lambda read, kind, celsius: setattr(celsius, "value", (95, 92, 95, 87)[number(kind)]),
    "GetEncoderUtilization": lambda read, load, period: setattr(load, "value", read("video_utilization")),
    "GetDecoderUtilization": lambda read, load, period: setattr(load, "value", read("video_utilization")),
    "GetUnrepairableMemoryFlag_v1": lambda read, status: status.__setitem__(0, read("unrepairable")),
    "ValidateInforom": lambda read: 0 if read("inforom_valid") else pynvml.NVML_ERROR_CORRUPTED_INFOROM,
    "GpmSampleGet": _sample,
    "GpmMigSampleGet": _sample,
}
