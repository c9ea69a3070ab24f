"""Tracks which of the driver's device files this process can open, and asks root to create the missing files.

NVIDIA's libraries load the kernel module and create its device files on first use. They do this through a setuid
helper, nvidia-modprobe. A job can use the helper, but the service's sandbox disables setuid. So a packaged systemd path
unit does the work as root. The unit watches for a request file, and removes that file after it has tried.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from pathlib import Path

from gpu_health.common.files import read_text
from gpu_health.model.facts import Access, MigInstance
from gpu_health.sources import host
from gpu_health.sources.machine import in_own_image

_DEV = Path("/dev")
_GPU_FILES = "nvidia[0-9]*"
_HELPER = Path("/usr/bin/nvidia-modprobe")  # NVIDIA's libraries use only this path.

# The unit that runs as root waits 60 s after each try, and gives the module 30 s to load.
LONGEST_WAIT_FOR_ROOT = 100.0


def is_modprobe_blocked() -> bool:
    """Returns whether a sandbox keeps this process from using nvidia-modprobe, although jobs may use it.

    The answer is False in the exporter's container image. The jobs are then containers too, and they can't use the
    host's nvidia-modprobe either.
    """
    return not in_own_image() and "NoNewPrivs:\t1" in read_text("/proc/self/status")


def jobs_have_the_helper() -> bool:
    """Returns whether nvidia-modprobe is installed as setuid, so that a job can load the driver."""
    with contextlib.suppress(OSError):
        return bool(_HELPER.stat().st_mode & stat.S_ISUID)
    return False


def _cannot_be_made(file: Path) -> bool:
    """Returns whether the device file is missing and this process can't create it."""
    # /dev/nvidia-uvm stays after its module is unloaded. Loading the module needs nvidia-modprobe too, so the file
    # counts as missing without its module.
    devices = read_text("/proc/devices") if file.name == "nvidia-uvm" else ""
    is_there = file.exists() and (not devices or "nvidia-uvm" in devices)
    if is_there or (_DEV / "dxg").exists():  # WSL2 has /dev/dxg instead of all the other device files.
        return False
    return in_own_image() or is_modprobe_blocked()  # The exporter's image has no nvidia-modprobe.


def _may_open(file: Path) -> bool:
    """Returns whether this process may open the file.

    The check respects the device cgroup, and never calls the driver as opening the file would.
    """
    return os.access(file, os.R_OK)


def _mig_folder(procfs: Path, minor: int | None) -> Path:
    return procfs / f"driver/nvidia/capabilities/gpu{minor}/mig"


def missing_for_nvml() -> str:
    """Returns the path of the device file that NVML needs and this process can't create, or an empty string."""
    control = _DEV / "nvidiactl"
    return str(control) if _cannot_be_made(control) else ""


def missing_for_cuda(procfs: Path, minor: int | None, instance: MigInstance | None) -> str:
    """Returns the path of a device file that cuInit needs and this process can't open or create, or an empty string.

    Such a file stops only the exporter's probes. A job would be able to open the file, or to create it.
    """
    # A working NVML does not prove that these files can be opened. NVML keeps using its open files after they are
    # removed, or after a container loses access to them.
    needed = [_DEV / "nvidia-uvm", _DEV / "nvidiactl", *([] if minor is None else [_DEV / f"nvidia{minor}"])]
    if instance:
        folder = _mig_folder(procfs, minor) / f"gi{instance.gpu_instance}"
        for access in (folder / "access", folder / f"ci{instance.compute_instance}/access"):
            if number := re.search(r"DeviceFileMinor: (\d+)", read_text(access)):
                needed.append(_DEV / f"nvidia-caps/nvidia-cap{number[1]}")
    denied = [file for file in needed if file.exists() and not _may_open(file)]
    return next(map(str, (*denied, *filter(_cannot_be_made, needed))), "")


def gpu_minors() -> frozenset[int] | None:
    """Returns each N for which this process may open /dev/nvidiaN.

    Returns None if the driver has no device files at all, as under WSL2.
    """
    if not (_DEV / "nvidiactl").exists():
        return None
    numbers = (file.name.removeprefix("nvidia") for file in _DEV.glob(_GPU_FILES) if _may_open(file))
    return frozenset(int(number) for number in numbers if number.isdecimal())


def any_gpu_is_denied() -> bool:
    return not all(map(_may_open, _DEV.glob(_GPU_FILES)))


def count_instances(procfs: Path, minor: int | None) -> int | None:
    """Returns how many MIG compute instances the kernel module lists for a GPU, or None if it has no list.

    The count includes instances that this process may not open.
    """
    folder = _mig_folder(procfs, minor)
    return len(list(folder.glob("gi*/ci*"))) if os.path.isdir(folder) else None


class DeviceAccess:
    """Reports which device files this process can use, and manages the file that asks root to create missing ones."""

    def __init__(self, procfs: Path, sysfs: Path, may_ask_root: bool, root_has_tried: bool = False) -> None:
        self._procfs, self._sysfs = procfs, sysfs
        folder = os.environ.get("RUNTIME_DIRECTORY") if may_ask_root else None
        self._request = Path(folder, "needs-device-files") if folder and os.access(folder, os.W_OK) else None
        self._asked_at: float | None = None  # when root was first asked since the last `withdraw_request`
        self._root_has_tried = root_has_tried
        self._was_unloaded = False  # whether the kernel module was seen unloaded since the last `withdraw_request`
        # The GPUs' minor numbers, and the signs of a loaded driver, that every `read` has found since NVML was opened.
        self._always_accessible: frozenset[object] | None = None
        self.has_grown = False  # True if something new is accessible. NVML must be opened again to be sure to find it.

    def read(self, now: float) -> Access:
        self._check_whether_root_has_tried()  # This comes first, so that the checks below see what root has done.
        is_loaded = bool(host.module_version(self._procfs, self._sysfs))
        access = Access(
            missing_for_nvml() if is_loaded else "",
            gpu_minors(),
            is_modprobe_blocked() or any_gpu_is_denied(),
            self._may_load(is_loaded, now),
        )
        # The kernel shows a module's version before the module has finished loading. So NVML must also be opened again
        # when root's unit finishes, and the "root" sign causes that.
        self._was_unloaded |= not is_loaded
        signs = {"module": is_loaded, "root": is_loaded and self._was_unloaded and self._root_has_tried}
        signs["control file"] = is_loaded and not access.missing_control_file
        accessible = frozenset({*(access.gpu_minors or ()), *(sign for sign, holds in signs.items() if holds)})
        self._always_accessible = (
            accessible if self._always_accessible is None else self._always_accessible & accessible
        )
        self.has_grown = accessible != self._always_accessible
        return access

    def _may_load(self, is_loaded: bool, now: float) -> bool:
        """Returns whether root or a job may still load the driver, so that NVML's failure is not final."""
        if not is_modprobe_blocked():  # NVML could use nvidia-modprobe, so it has already tried all that a job could.
            return False
        if self._root_has_tried:
            return False
        if self._request and (self._asked_at is None or now - self._asked_at <= LONGEST_WAIT_FOR_ROOT):
            return self._asked_at is not None or not is_loaded
        return not is_loaded and jobs_have_the_helper()  # Root can't be asked, or did not answer in time.

    def reset_growth(self) -> None:
        """Resets `has_grown`. Call this when NVML is opened again, because NVML then finds all that is accessible."""
        self._always_accessible, self.has_grown = None, False

    def ask_root(self, now: float) -> None:
        if not self._request:
            return
        # Root answers by removing the request file, so check for that before the file is created again.
        self._check_whether_root_has_tried()
        with contextlib.suppress(OSError):
            self._request.touch()
            self._asked_at = now if self._asked_at is None else self._asked_at

    def _check_whether_root_has_tried(self) -> None:
        if self._request and self._asked_at is not None and not self._request.exists():
            self._root_has_tried = True

    def withdraw_request(self) -> None:
        if self._request and self._asked_at is not None:
            with contextlib.suppress(OSError):
                self._request.unlink()
        self._asked_at, self._root_has_tried, self._was_unloaded = None, False, False
