"""Takes the readings that need more than one simple NVML call.

A `readings.Call` refers to each public function by its name. A function returns None if its reading is unsupported.
"""

from __future__ import annotations

import ctypes
import time
from typing import Any

import pynvml

from gpu_health.children.nvml.calls import NvmlDevice, NvmlRefused
from gpu_health.model.readings import READINGS, Gpm

_METRICS = [source for row in READINGS for source in row.sources if isinstance(source, Gpm)]
_SHORTEST_SPAN = 0.15  # seconds; NVML needs more than 100 ms between two samples

_LINKS = range(pynvml.NVML_NVLINK_MAX_LINKS)
_FABRIC_CALLS = (
    ("nvmlDeviceGetGpuFabricInfoV", pynvml.c_nvmlGpuFabricInfo_v3_t),
    ("nvmlDeviceGetGpuFabricInfoV", pynvml.c_nvmlGpuFabricInfo_v2_t),
    ("nvmlDeviceGetGpuFabricInfo", pynvml.c_nvmlGpuFabricInfo_t),
)


class ProfilingSampler:
    """Reads the GPU performance monitor (GPM) of a GPU or GPU instance. Only Hopper and later GPUs have it.

    Each figure is computed from two samples that are taken some time apart.
    """

    def __init__(self, device: NvmlDevice, gpu_instance: int | None = None) -> None:
        self._device = device
        self._gpu_instance = gpu_instance
        self._supported: bool | None = None
        self._samples: list[Any] = []
        self._sampled_at: float | None = None
        self._figures: dict[Gpm, float] = {}

    def figures(self) -> dict[Gpm, float] | None:
        """Returns the latest figures. The result is empty until there are two samples, and None without GPM support."""
        if self._supported is None:
            support = self._device.ask("nvmlGpmQueryDeviceSupport")
            self._supported = bool(support and support.isSupportedDevice)
        if not self._supported:
            return None
        if self._sampled_at is None or time.monotonic() - self._sampled_at > _SHORTEST_SPAN:
            try:
                self._take_sample()
            except NvmlRefused:
                self._sampled_at, self._figures = None, {}
                raise
        return self._figures

    def close(self) -> None:
        while self._samples:
            self._device.caller.call("nvmlGpmSampleFree", self._samples.pop())

    def _take_sample(self) -> None:
        """Takes a new sample, and computes the figures from it and the previous sample."""
        call = self._device.caller.call
        while len(self._samples) < 2:
            self._samples.append(call("nvmlGpmSampleAlloc"))
        self._samples.reverse()
        earlier, later = self._samples
        if self._gpu_instance is None:
            self._supported = self._device.fill("nvmlGpmSampleGet", later)
        else:
            self._supported = self._device.fill("nvmlGpmMigSampleGet", ctypes.c_uint(self._gpu_instance), later)
        had_earlier, self._sampled_at = self._sampled_at is not None, time.monotonic()
        if not (self._supported and had_earlier):
            return
        query = pynvml.c_nvmlGpmMetricsGet_t(
            version=pynvml.NVML_GPM_METRICS_GET_VERSION,
            numMetrics=len(_METRICS),
            sample1=earlier,
            sample2=later,
        )
        answers = query.metrics[: len(_METRICS)]
        for metric, answer in zip(_METRICS, answers, strict=True):
            answer.metricId = getattr(pynvml, f"NVML_GPM_METRIC_{metric.name}")
        call("nvmlGpmMetricsGet", query)
        self._figures = {
            metric: answer.value for metric, answer in zip(_METRICS, answers, strict=True) if not answer.nvmlReturn
        }


def nvlinks(device: NvmlDevice) -> tuple[int, int] | None:
    """Returns how many NVLinks are up and how many are down."""
    device.links = device.links or list(_LINKS)
    states = [device.number("nvmlDeviceGetNvLinkState", link) for link in device.links]
    if None in states:
        device.links = [link for link, state in zip(device.links, states, strict=True) if state is not None]
        states = [state for state in states if state is not None]
    return (len(states) - states.count(0), states.count(0)) if states else None


def fabric(device: NvmlDevice) -> tuple[int, bool | None, bool] | None:
    """Returns the GPU's fabric registration state, whether the fabric is usable, and whether it is limited."""
    for variant, (symbol, struct) in enumerate(_FABRIC_CALLS):
        info = struct()
        if device.fill(symbol, ctypes.byref(info), variant=variant):
            registered = info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and not info.status
            summary = getattr(info, "healthSummary", 0) or _fabric_summary(getattr(info, "healthMask", 0))
            unhealthy = summary == pynvml.NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY
            limited = summary == pynvml.NVML_GPU_FABRIC_HEALTH_SUMMARY_LIMITED_CAPACITY
            # State 0 means that the GPU has no fabric. That must not be reported as a fabric that is not ready.
            return info.state, (registered and not unhealthy) if info.state else None, registered and limited
    return None


def _fabric_summary(mask: int) -> int:
    """Returns the fabric's health summary, computed from its health mask.

    Drivers before 580 give only the mask. Later drivers summarise the route and bandwidth parts in the same way.
    """
    route = mask >> pynvml.NVML_GPU_FABRIC_HEALTH_MASK_SHIFT_ROUTE_UNHEALTHY
    route &= pynvml.NVML_GPU_FABRIC_HEALTH_MASK_WIDTH_ROUTE_UNHEALTHY
    if route == pynvml.NVML_GPU_FABRIC_HEALTH_MASK_ROUTE_UNHEALTHY_TRUE:
        return int(pynvml.NVML_GPU_FABRIC_HEALTH_SUMMARY_UNHEALTHY)
    bandwidth = mask & pynvml.NVML_GPU_FABRIC_HEALTH_MASK_WIDTH_DEGRADED_BW
    if bandwidth == pynvml.NVML_GPU_FABRIC_HEALTH_MASK_DEGRADED_BW_TRUE:
        return int(pynvml.NVML_GPU_FABRIC_HEALTH_SUMMARY_LIMITED_CAPACITY)
    return 0


def sram_threshold_exceeded(device: NvmlDevice) -> int | None:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    answered = device.fill("nvmlDeviceGetSramEccErrorStatus", ctypes.byref(status))
    return status.bThresholdExceeded if answered else None


def memory_unrepairable(device: NvmlDevice) -> int | None:
    """Returns 1 if the GPU's memory is flagged as unrepairable, and 0 if it is not."""
    # In nvml.h the struct holds only the flag, but in pynvml a version comes first. This buffer fits both layouts.
    version = 1 << 24 | 8
    status = (ctypes.c_uint * 2)(version, 0)
    if not device.fill("nvmlDeviceGetUnrepairableMemoryFlag_v1", status):
        return None
    return int(bool(status[1] if status[0] == version else status[0]))


def vgpu_licensed(device: NvmlDevice) -> bool | None:
    """Returns whether a vGPU has a licence, or None if the GPU is not a vGPU that needs one."""
    if device.ask("nvmlDeviceGetVirtualizationMode") != pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU:
        return None
    licence = device.ask("nvmlDeviceGetGridLicensableFeatures_v4")
    if licence is None or not licence.isGridLicenseSupported:
        return None
    features = licence.gridLicensableFeatures[: licence.licensableFeaturesCount]
    return any(feature.featureEnabled and feature.featureState for feature in features)


def confidential_mode(device: NvmlDevice) -> bool | None:
    """Returns whether confidential computing is on.

    The mode belongs to the whole system and only affects advice, so an error here never counts against a GPU.
    """
    try:
        return bool(device.caller.call("nvmlSystemGetConfComputeState").ccFeature)
    except NvmlRefused:
        return None


def inforom_valid(device: NvmlDevice) -> bool | None:
    try:
        return device.fill("nvmlDeviceValidateInforom") or None
    except NvmlRefused as refusal:
        if refusal.code == pynvml.NVML_ERROR_CORRUPTED_INFOROM:
            return False
        raise
