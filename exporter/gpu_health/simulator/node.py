"""Sets up a simulated node in a folder, and changes it while its processes watch."""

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

Fault = int | float | str | None  # an error code, seconds of delay, "hang", "crash" or "babble"


def launcher(folder: Path) -> Launcher:
    entries = "gpu_health.simulator.children"
    environment = {FOLDER_VARIABLE: str(folder)}
    return Launcher(f"{entries}:worker", f"{entries}:probe", environment, simulated=True, stress=f"{entries}:stress")


def new_gpu(slot: int) -> Gpu:
    return {
        "slot": slot,
        "address": f"{slot // 14:04x}:{0x18 + 0x10 * (slot % 14):02x}:00.0",
        "uuid": f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, str(slot))}",
        "name": "NVIDIA H100 80GB HBM3",
        "serial": f"16540000{slot:05}",
        "minor": slot ^ 1,  # as on real nodes, minor numbers need not follow indices
        "speed_rank": 0,  # CUDA numbers GPUs by this first, unless told to go by the bus
        "listed": True,  # by NVML
        "on_bus": True,
        "pci_driver": "nvidia",
        "mode": "default",
        "mig": False,
        "mig_pending": None,
        "instances": 0,
        "empty_mig_is_listed": False,  # by CUDA, as on driver 450
        "memory_mib": 81920,
        "leaked_mib": 0,
        "processes": [],  # of (pid, MiB, MIG instance or None)
        "graphics": [],
        "hides_process_memory": False,
        "hidden_from_cuda": False,
        "flips_a_bit": False,  # in a probe's result
        # From here to "link_speed", what `qualify` meets. See `device` for the GPU that it runs on.
        "capability": 90,
        "integrated": False,
        "peer_group": 0,  # GPUs of one group reach each other directly; None for no peers
        "stuck_bit": None,  # (a byte's offset, which of its bits, 0 or 1)
        "aliased": None,  # (an offset, the offset that it really reaches, a length)
        "bad_multiprocessor": None,  # (its number, "fp32", "fp64" or "tensor", in every how many blocks)
        "bad_link": None,  # "to_gpu", "from_gpu", or the slot of the peer that it sends to
        "speed": 1.0,  # of memory and compute
        "link_speed": 1.0,
        "readings": {},  # see `nvml_readings.DEFAULTS`
        "faults": {},
    }


class SimulatedNode:
    def __init__(self, folder: Path, gpus: int = 8, journal: bool = False) -> None:
        self.folder = folder
        self.kmsg, self.procfs, self.sysfs = folder / "kmsg", folder / "proc", folder / "sys"
        self.gpus = [new_gpu(slot) for slot in range(gpus)]
        self._node: dict[str, Any] = {
            "driver": "580.65.06",
            "library": None,  # its version, if that is not the driver's
            "cuda": 13000,
            "newest_ptx": 9.0,
            "lively": False,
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
            self._seat(gpu)

    def launcher(self) -> Launcher:
        return launcher(self.folder)

    def configure(self, **changes: object) -> None:
        _update(self._node, changes)
        if not changes or "driver" in changes:
            (self.sysfs / "module/nvidia/version").write_text(self._node["driver"] + "\n")
        self._save()

    def set(self, slot: int, /, **changes: object) -> None:
        """Any of the keys of `new_gpu`."""
        _update(self.gpus[slot], changes)
        if changes.keys() & {"on_bus", "pci_driver"}:
            self._seat(self.gpus[slot])
        self._save()

    def read(self, slot: int, **readings: float | None) -> None:
        self.set(slot, readings=self.gpus[slot]["readings"] | readings)

    def fail(self, slot: int | None, **faults: Fault) -> None:
        """By a function's name without its _vN, or `nvml` or `cuda` for all. None mends it."""
        holder = self._node if slot is None else self.gpus[slot]
        holder["faults"] = {call: how for call, how in (holder["faults"] | faults).items() if how is not None}
        self._save()

    def repair(self, slot: int) -> None:
        self.set(slot, **new_gpu(slot))

    def run(self, slot: int, pid: int, mib: int, instance: int | None = None) -> None:
        self.set(slot, processes=[*self.gpus[slot]["processes"], (pid, mib, instance)])

    def process(self, pid: int, name: str, cgroup: str = "0::/user.slice", uid: int = 0) -> None:
        folder = self.procfs / str(pid)
        folder.mkdir(exist_ok=True)
        for file, text in {"comm": name[:15], "cgroup": cgroup, "status": f"Uid:\t{uid}\t{uid}"}.items():
            (folder / file).write_text(text + "\n", errors="surrogateescape")

    def reboot(self) -> None:
        (self.procfs / "sys/kernel/random/boot_id").write_text(f"{uuid.uuid4()}\n")
        self.kmsg.write_text("")
        self.sequence = 0

    def log(self, *messages: str, age: float = 0, facility: int = 0) -> None:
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
        """Through both NVML and the kernel log, as a real one comes."""
        self.xid_event(slot, xid)
        self.log(self.xid_line(slot, xid))

    def reload_driver(self) -> None:
        self.log(f"NVRM: loading NVIDIA UNIX x86_64 Kernel Module  {self._node['driver']}")

    def journal(self, event: str, **details: object) -> list[dict[str, Any]]:
        path = self.folder / "journal"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        entries = (json.loads(line) for line in lines if f'"event": "{event}"' in line)
        return [entry for entry in entries if details.items() <= entry.items()]

    def _seat(self, gpu: Gpu) -> None:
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
        now = time.time_ns()  # readers tell a new version by this, and the file system's own clock is coarse
        os.utime(draft, ns=(now, now))
        draft.replace(self.folder / "node.json")


def _update(target: dict[str, Any], changes: dict[str, Any]) -> None:
    if unknown := changes.keys() - target.keys():
        raise KeyError(unknown)
    target.update(changes)
