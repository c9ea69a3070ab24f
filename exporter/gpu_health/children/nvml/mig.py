"""Reads a GPU's MIG mode and instances."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import pynvml

from gpu_health.children.nvml.calls import NvmlDevice, NvmlRefused, optional
from gpu_health.children.nvml.schedule import Schedule
from gpu_health.children.nvml.telemetry import Telemetry
from gpu_health.children.nvml.usage import UsageReader
from gpu_health.model.readings import INSTANCE_READINGS

if TYPE_CHECKING:
    from gpu_health.children.nvml.protocol import Instance

_MAX_SLOTS = 64
# These errors mean that the slot is empty, or that its instance has just been destroyed.
_NO_INSTANCE = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)


class _KnownInstance(NamedTuple):
    """The data about a MIG instance that is kept from one poll to the next."""

    profile: str
    first_slice: int | None
    usage: UsageReader


class MigReader:
    """Reads the MIG mode and the MIG instances of one GPU.

    An error, even a lack of permission, ends the poll. It must never be mistaken for "no MIG" or "no instances".
    """

    def __init__(self, gpu: NvmlDevice) -> None:
        self._gpu = gpu
        self._instance = NvmlDevice(gpu.caller)  # reused for every instance, by changing its handle
        self._telemetry: dict[int, Telemetry] = {}  # by GPU instance ID
        self._known: dict[str, _KnownInstance] = {}  # by UUID

    def forget_unsupported(self) -> None:
        self._instance.forget_unsupported()
        self._known.clear()

    def modes(self) -> tuple[bool | None, bool | None]:
        """Returns whether MIG is on now, and whether it will be on after a reset. Both are None without MIG support."""
        modes = self._gpu.ask("nvmlDeviceGetMigMode", needs_permission=True)
        return (bool(modes[0]), bool(modes[1])) if modes else (None, None)

    def instances(self, gpu_uuid: str, schedule: Schedule) -> list[Instance]:
        call, instances = self._gpu.caller.call, []
        for slot in range(min(call("nvmlDeviceGetMaxMigDeviceCount", self._gpu.handle), _MAX_SLOTS)):
            try:
                # NVML invalidates and reuses the handles of instances, so every poll gets new handles.
                self._instance.handle = call("nvmlDeviceGetMigDeviceHandleByIndex", self._gpu.handle, slot)
                instances.append(self._describe_instance(gpu_uuid, schedule))
            except NvmlRefused as refusal:
                if refusal.code not in _NO_INSTANCE:
                    raise
        for gone in self._telemetry.keys() - {instance["gpu_instance"] for instance in instances}:
            optional(self._telemetry.pop(gone).close)
        return instances

    def _describe_instance(self, gpu_uuid: str, schedule: Schedule) -> Instance:
        instance = self._instance
        gpu_instance = instance.caller.call("nvmlDeviceGetGpuInstanceId", instance.handle)
        compute_instance = instance.caller.call("nvmlDeviceGetComputeInstanceId", instance.handle)
        uuid = instance.text("nvmlDeviceGetUUID")
        if not uuid.startswith("MIG-"):  # before driver 470, CUDA names an instance in the following form
            uuid = f"MIG-{gpu_uuid}/{gpu_instance}/{compute_instance}"
        if gpu_instance not in self._telemetry:
            self._telemetry[gpu_instance] = Telemetry(self._gpu, INSTANCE_READINGS, gpu_instance)
        telemetry = self._telemetry[gpu_instance]
        if schedule.took_scraped or not telemetry.values:
            telemetry.read_all()
        if not ((known := self._known.get(uuid)) and known.profile):
            first_slice = known.first_slice if known else optional(self._first_slice, gpu_instance)
            known = self._known[uuid] = _KnownInstance(self._profile(), first_slice, UsageReader(instance))
        return {
            "uuid": uuid,
            "profile": known.profile,
            "gpu_instance": gpu_instance,
            "compute_instance": compute_instance,
            "first_slice": known.first_slice,
            "telemetry": telemetry.values,
            "usage": known.usage.read(everything=schedule.took_occasional),
        }

    def _first_slice(self, gpu_instance: int) -> int:
        """Returns the first memory slice of a GPU instance. NVML gives it only to a privileged process."""
        call = self._gpu.caller.call
        handle = call("nvmlDeviceGetGpuInstanceById", self._gpu.handle, gpu_instance)
        return int(call("nvmlGpuInstanceGetInfo", handle).placement.start)

    def _profile(self) -> str:
        """Returns the current instance's profile name, such as "1g.10gb", or "" if it is unknown."""
        name: str = optional(self._instance.text, "nvmlDeviceGetName") or ""
        if " MIG " in name:
            return name.rpartition(" MIG ")[2]
        shape = optional(self._instance.ask, "nvmlDeviceGetAttributes_v2")
        return f"{shape.gpuInstanceSliceCount}g.{-(-shape.memorySizeMB // 1024)}gb" if shape else ""
