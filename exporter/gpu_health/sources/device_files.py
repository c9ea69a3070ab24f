"""The device files that NVIDIA's libraries make on first use, through a setuid helper that a sandbox disarms."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from gpu_health.model.facts import MigInstance
from gpu_health.sources.files import read_text
from gpu_health.sources.machine import in_own_image

_DEV = Path("/dev")


def _cannot_be_made(file: Path) -> bool:
    # The file outlives its module, which the same helper would load.
    devices = read_text("/proc/devices") if file.name == "nvidia-uvm" else ""
    is_there = file.exists() and (not devices or "nvidia-uvm" in devices)
    if is_there or (_DEV / "dxg").exists():  # WSL2 has that one instead of all the others
        return False
    return in_own_image() or "NoNewPrivs:\t1" in read_text("/proc/self/status")  # the image has no such helper


def _may_open(file: Path) -> bool:
    """This heeds the device cgroup too, and unlike an open never reaches the driver."""
    return os.access(file, os.R_OK)


def _mig_folder(procfs: Path, minor: int | None) -> Path:
    return procfs / f"driver/nvidia/capabilities/gpu{minor}/mig"


def missing_for_nvml() -> str:
    control = _DEV / "nvidiactl"
    return str(control) if _cannot_be_made(control) else ""


def missing_for_cuda(procfs: Path, minor: int | None, instance: MigInstance | None) -> str:
    """A file that cuInit needs, and that a job would have or make, but we can't."""
    needed = [_DEV / "nvidia-uvm"]
    if instance:
        folder = _mig_folder(procfs, minor) / f"gi{instance.gpu_instance}"
        for access in (folder / "access", folder / f"ci{instance.compute_instance}/access"):
            if number := re.search(r"DeviceFileMinor: (\d+)", read_text(access)):
                needed.append(_DEV / f"nvidia-caps/nvidia-cap{number[1]}")
    # NVML goes on with the files that it has open, after the container has lost the right to them.
    shared_with_nvml = [_DEV / "nvidiactl", _DEV / f"nvidia{minor}"]
    denied = [file for file in (*needed, *shared_with_nvml) if file.exists() and not _may_open(file)]
    return next(map(str, (*denied, *filter(_cannot_be_made, needed))), "")


def count_gpu_files() -> int:
    return sum(map(_may_open, _DEV.glob("nvidia[0-9]*")))


def count_instances(procfs: Path, minor: int | None) -> int | None:
    """The compute instances that the kernel module has, whether or not we may open them. None if it doesn't say."""
    folder = _mig_folder(procfs, minor)
    return len(list(folder.glob("gi*/ci*"))) if os.path.isdir(folder) else None


def ask_systemd_to_make_them() -> None:
    """The packaged path unit watches this file, and makes the device files as root. It removes the file when done."""
    if folder := os.environ.get("RUNTIME_DIRECTORY"):
        with contextlib.suppress(OSError):
            Path(folder, "needs-device-files").touch()
