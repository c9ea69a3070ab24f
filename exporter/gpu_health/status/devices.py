"""Lists and looks up the GPUs and MIG instances of a status document."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpu_health.model.status import DeviceStatus, GpuStatus, InstanceStatus, ProcessStatus


class Device(NamedTuple):
    """A whole GPU, or one of its MIG instances."""

    gpu: GpuStatus
    instance: InstanceStatus | None = None

    @property
    def status(self) -> DeviceStatus:
        return self.instance or self.gpu

    @property
    def name(self) -> str:
        """Returns a name that `--gpus` accepts, and that means the same device inside and outside a job's cgroup."""
        return self.instance["mig_uuid"] if self.instance else self.gpu["uuid"] or self.gpu["pci_bus_id"]

    @property
    def parts(self) -> list[Device]:
        """Returns the devices that jobs run on: the GPU's MIG instances if it has any, or else the device itself."""
        instances = [] if self.instance else self.gpu["mig_instances"]
        return [Device(self.gpu, instance) for instance in instances] or [self]

    @property
    def processes(self) -> list[ProcessStatus]:
        return [process for part in self.parts for process in part.status["processes"]]

    def has_name(self, name: str) -> bool:
        gpu, instance = self
        if instance:  # Drivers before 470 name an instance only as MIG-<GPU UUID>/<GPU instance>/<compute instance>.
            old_form = f"MIG-{gpu['uuid']}/{instance['gpu_instance']}/{instance['compute_instance']}"
            return name.lower() in (instance["mig_uuid"].lower(), old_form.lower())
        return bool(name) and name.lower() in (gpu["uuid"].lower(), gpu["pci_bus_id"], f"/dev/nvidia{gpu['minor']}")


def all_devices(gpus: Iterable[GpuStatus]) -> Iterator[Device]:
    for gpu in gpus:
        yield Device(gpu)
        yield from (Device(gpu, instance) for instance in gpu["mig_instances"])


def named(gpus: Iterable[GpuStatus], names: Iterable[str]) -> list[Device]:
    """Returns the GPUs and MIG instances that have any of these names."""
    names = list(names)
    return [device for device in all_devices(gpus) if any(map(device.has_name, names))]


def all_parts(gpus: Iterable[GpuStatus]) -> list[Device]:
    """Returns every device that jobs can run on: the MIG instances, and the GPUs that have no instances."""
    return [part for gpu in gpus for part in Device(gpu).parts]
