"""Creates a simulated node in a folder, and changes the node while the exporter runs on it."""

from __future__ import annotations

import json
import os
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

from gpu_health.children.launcher import Launcher
from gpu_health.simulator.world import FOLDER_VARIABLE, Gpu

# A fault is an error code (int), a delay in seconds (float), "hang", "crash", or "babble" (which prints garbage).
Fault = int | float | str | None


def launcher(folder: Path) -> Launcher:
    """Returns a launcher whose child processes use the simulated node in this folder."""
    entries = "gpu_health.simulator.children"
    environment = {FOLDER_VARIABLE: str(folder)}
    return Launcher(f"{entries}:worker", f"{entries}:probe", environment, simulated=True, stress=f"{entries}:stress")


def new_gpu(slot: int) -> Gpu:
    """Returns the state of a healthy, idle GPU."""
    return {
        "slot": slot,
        "address": f"{slot // 14:04x}:{0x18 + 0x10 * (slot % 14):02x}:00.0",
        "uuid": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, str(slot))}",
        "name": "NVIDIA H100 80GB HBM3",
        "serial": f"16540000{slot:05}",
        "minor": slot ^ 1,  # as on real nodes, minor numbers need not follow indices
        "speed_rank": 0,  # CUDA sorts GPUs by this value, unless CUDA_DEVICE_ORDER is PCI_BUS_ID
        "listed": True,  # whether NVML lists the GPU
        "on_bus": True,
        "pci_driver": "nvidia",
        "mode": "default",
        "mig": False,
        "mig_pending": None,
        "instances": 0,
        "empty_mig_is_listed": False,  # true imitates driver 450: CUDA lists a GPU in MIG mode that has no instances
        "memory_mib": 81920,
        "leaked_mib": 0,
        "processes": [],  # each is (PID, MiB, MIG instance or None)
        "graphics": [],
        "hides_process_memory": False,
        "hidden_from_cuda": False,
        "flips_a_bit": False,  # whether one bit of a probe's result is wrong
        # The keys from here to "link_speed" affect only `qualify`, which runs on the GPU in the `device` module.
        "capability": 90,
        "integrated": False,
        "peer_group": 0,  # GPUs of the same group reach each other directly; None means that the GPU has no peers
        "stuck_bit": None,  # (a byte's offset, the number of the stuck bit, the value that it is stuck at)
        "aliased": None,  # (an offset, the offset that accesses reach instead, the number of bytes affected)
        # (the multiprocessor's number or "all", "fp32", "fp64", "bf16" or "tensor", n): every nth block is wrong.
        "bad_multiprocessor": None,
        "stuck_shared_bit": None,  # the multiprocessor's number or "all", and then the same as for "stuck_bit"
        "bad_peer_access": None,  # (a peer's slot, "loads" or "stores"): what this GPU's kernels get wrong there
        "bad_link": None,  # the link that damages data: "to_gpu", "from_gpu", or the slot of a receiving peer
        "speed": 1.0,  # a factor on the speed of memory and of arithmetic
        "peer_speeds": {},  # a factor on the speed of the copies to a peer, by the peer's slot as a string
        "link_speed": 1.0,
        "readings": {},  # see `nvml_readings.DEFAULTS`
        "faults": {},
    }


class SimulatedNode:
    """A simulated node with its own /proc, /sys and kernel log. Tests and the demo use it to cause failures."""

    def __init__(self, folder: Path, gpus: int = 8, journal: bool = False) -> None:
        self.folder = folder
        self.kmsg, self.procfs, self.sysfs = folder / "kmsg", folder / "proc", folder / "sys"
        self.gpus = [new_gpu(slot) for slot in range(gpus)]
        self._node: dict[str, Any] = {
            "driver": "580.65.06",
            "library": None,  # the version of the NVML library, if it differs from the driver's
            "cuda": 13000,
            "newest_ptx": 9.0,
            "lively": False,  # whether readings vary over time, as in the demo
            "journal": journal,
            "faults": {},
            "gpus": self.gpus,
        }
        for place in ("contexts", "proc/sys/kernel/random", "sys/bus/pci/devices", "sys/module/nvidia"):
            (folder / place).mkdir(parents=True)
        (folder / "events").touch()
        self.process(2, "kthreadd")
        self.reboot()
        self.configure()
        for gpu in self.gpus:
            self._update_sysfs(gpu)

    def launcher(self) -> Launcher:
        return launcher(self.folder)

    def configure(self, **changes: object) -> None:
        """Changes settings of the whole node, such as the driver version."""
        _update(self._node, changes)
        if not changes or "driver" in changes:
            (self.sysfs / "module/nvidia/version").write_text(self._node["driver"] + "\n")
        self._save()

    def set(self, slot: int, /, **changes: object) -> None:
        """Changes the state of a GPU. The keywords are the keys of `new_gpu`."""
        _update(self.gpus[slot], changes)
        if changes.keys() & {"on_bus", "pci_driver"}:
            self._update_sysfs(self.gpus[slot])
        self._save()

    def read(self, slot: int, **readings: float | None) -> None:
        """Sets the readings that a GPU gives. The keywords are the keys of `nvml_readings.DEFAULTS`."""
        self.set(slot, readings=self.gpus[slot]["readings"] | readings)

    def fail(self, slot: int | None, **faults: Fault) -> None:
        """Sets faults for one GPU, or for the whole node if `slot` is None. A value of None removes a fault.

        Each keyword is a function's name without a suffix such as _v2, or `nvml` or `cuda` for all calls of that
        library. The keyword `exit` makes each probe of the node take that many seconds to exit.
        """
        holder = self._node if slot is None else self.gpus[slot]
        holder["faults"] = {call: fault for call, fault in (holder["faults"] | faults).items() if fault is not None}
        self._save()

    def repair(self, slot: int) -> None:
        """Makes a GPU healthy and idle again."""
        self.set(slot, **new_gpu(slot))

    def run(self, slot: int, pid: int, mib: int, instance: int | None = None) -> None:
        """Adds a simulated job to a GPU or MIG instance."""
        self.set(slot, processes=[*self.gpus[slot]["processes"], (pid, mib, instance)])

    def process(self, pid: int, name: str, cgroup: str = "0::/user.slice", uid: int = 0) -> None:
        """Adds a process to the simulated /proc."""
        folder = self.procfs / str(pid)
        folder.mkdir(exist_ok=True)
        for file, text in {"comm": name[:15], "cgroup": cgroup, "status": f"Uid:\t{uid}\t{uid}"}.items():
            (folder / file).write_text(text + "\n", errors="surrogateescape")

    def plug_into(self, slot: int, lanes: int) -> None:
        """Makes the simulated /sys show that the GPU sits in a PCIe slot with this many lanes."""
        device = self.sysfs / "bus/pci/devices" / self.gpus[slot]["address"]
        port = self.sysfs / f"devices/port{slot}"
        port.mkdir(parents=True)
        (port / "max_link_width").write_text(f"{lanes}\n")
        device.symlink_to(device.rename(port / device.name))

    def reboot(self) -> None:
        (self.procfs / "sys/kernel/random/boot_id").write_text(f"{uuid.uuid4()}\n")
        self.kmsg.write_text("")
        self.sequence = 0

    def log(self, *messages: str, age: float = 0, facility: int = 0) -> None:
        """Adds messages to the simulated kernel log."""
        stamp = int((time.monotonic() - age) * 1e6)
        with self.kmsg.open("a") as file:
            for message in messages:
                self.sequence += 1
                text = message.replace("\\", "\\x5c").replace("\n", "\\x0a")
                file.write(f"{facility << 3 | 4},{self.sequence},{stamp},-;{text}\n")

    def xid_line(self, slot: int, xid: int, text: str = "Ch 00000008") -> str:
        return f"NVRM: Xid (PCI:{self.gpus[slot]['address'][:-2]}): {xid}, pid=4242, name=python, {text}"

    def xid_event(self, slot: int, xid: int) -> None:
        with (self.folder / "events").open("a") as file:
            file.write(f"{slot} {xid}\n")

    def xid(self, slot: int, xid: int) -> None:
        """Reports an Xid through both NVML and the kernel log, as the real driver does."""
        self.xid_event(slot, xid)
        self.log(self.xid_line(slot, xid))

    def reload_driver(self) -> None:
        self.log(f"NVRM: loading NVIDIA UNIX x86_64 Kernel Module  {self._node['driver']}")

    def journal(self, event: str, **details: object) -> list[dict[str, Any]]:
        """Returns the journal entries of this kind of event that have the given details."""
        path = self.folder / "journal"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        entries = (json.loads(line) for line in lines if f'"event": "{event}"' in line)
        return [entry for entry in entries if details.items() <= entry.items()]

    def _update_sysfs(self, gpu: Gpu) -> None:
        """Creates, updates or removes the GPU's PCI device in the simulated /sys."""
        place = self.sysfs / "bus/pci/devices" / gpu["address"]
        if not gpu["on_bus"]:
            shutil.rmtree(place, ignore_errors=True)
            return
        place.mkdir(exist_ok=True)
        (place / "draft").symlink_to(f"../../drivers/{gpu['pci_driver']}")
        (place / "draft").replace(place / "driver")
        for file, text in {"class": "0x030200", "vendor": "0x10de"}.items():
            if not (place / file).exists():
                (place / file).write_text(text + "\n")

    def _save(self) -> None:
        draft = self.folder / "node.draft"
        draft.write_text(json.dumps(self._node))
        now = time.time_ns()  # readers detect a change by the file's time, and the file system's clock is too coarse
        os.utime(draft, ns=(now, now))
        draft.replace(self.folder / "node.json")


def _update(target: dict[str, Any], changes: dict[str, Any]) -> None:
    if unknown := changes.keys() - target.keys():
        raise KeyError(unknown)
    target.update(changes)
