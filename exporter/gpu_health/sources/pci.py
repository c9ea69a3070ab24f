"""Lists NVIDIA's devices on the PCI bus, from sysfs. Reading these files never accesses a GPU, so it can't hang."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpu_health.common.files import read_text
from gpu_health.model.facts import PciDevice

_NVIDIA = "0x10de"
_DISPLAY_CLASS, _VGA_CLASS, _NVSWITCH_CLASS = "0x03", "0x0300", "0x0680"
_PASSED_THROUGH = {"vfio-pci", "nvgrace_gpu_vfio_pci", "pci-stub", "pciback"}
_GENERATIONS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}  # the PCIe generation for each speed in GT/s


class Bus(NamedTuple):
    gpus: dict[str, PciDevice]
    passed_through: frozenset[str] = frozenset()  # GPUs given to virtual machines, which are not monitored
    has_nvswitch: bool = False


def _slot(folder: str) -> tuple[int | None, int | None]:
    """Returns the lanes and the PCIe generation of the port that the device is plugged into.

    NVML can't give these, because its maximum width describes only the card.
    """
    port = os.path.dirname(os.path.realpath(folder))
    lanes = re.fullmatch(r"(1|2|4|8|12|16|32)\s*", read_text(f"{port}/max_link_width"))
    speed = re.match(r"\d+(\.\d+)?", read_text(f"{port}/max_link_speed"))
    return int(lanes[1]) if lanes else None, _GENERATIONS.get(float(speed[0])) if speed else None


class PciScanner:
    def __init__(self, sysfs: Path) -> None:
        self._folder = str(sysfs / "bus/pci/devices")
        self._seen: set[str] = set()  # A server has hundreds of devices, so each device is read only once.
        self._gpus: dict[str, PciDevice] = {}
        self._nvswitches: set[str] = set()

    def scan(self) -> Bus | None:
        """Returns NVIDIA's devices that are on the bus now, or None if the bus can't be read."""
        try:
            addresses = set(os.listdir(self._folder))
        except OSError:
            return None
        self._seen &= addresses
        self._nvswitches &= addresses
        for address in addresses - self._seen:
            self._classify(address)
        self._gpus = {address: self._with_driver(gpu) for address, gpu in self._gpus.items() if address in addresses}
        passed_through = frozenset(address for address, gpu in self._gpus.items() if gpu.driver in _PASSED_THROUGH)
        host_gpus = {address: gpu for address, gpu in self._gpus.items() if address not in passed_through}
        return Bus(host_gpus, passed_through, bool(self._nvswitches))

    def _classify(self, address: str) -> None:
        folder = f"{self._folder}/{address}"
        vendor, kind = read_text(f"{folder}/vendor").strip(), read_text(f"{folder}/class")
        if not (vendor and kind):  # The kernel is still adding the device.
            return
        self._seen.add(address)
        if vendor != _NVIDIA:
            return
        if kind.startswith(_NVSWITCH_CLASS):
            self._nvswitches.add(address)
        # A virtual function (which has a physfn link) is part of another GPU, so it is not listed.
        elif kind.startswith(_DISPLAY_CLASS) and not os.path.lexists(f"{folder}/physfn"):
            model = read_text(f"{folder}/device").strip()
            self._gpus[address] = PciDevice(address, "", model, kind.startswith(_VGA_CLASS), *_slot(folder))

    def _with_driver(self, gpu: PciDevice) -> PciDevice:
        driver = ""
        with contextlib.suppress(OSError):
            driver = os.path.basename(os.readlink(f"{self._folder}/{gpu.address}/driver"))
        return gpu if driver == gpu.driver else replace(gpu, driver=driver)
