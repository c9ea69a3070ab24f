"""Follows what of the driver this process can reach, and has root make the rest.

NVIDIA's libraries load the kernel module and make its device files on first use, through a setuid helper. A job can
do that, but the service's sandbox disarms the helper. So the packaged path unit does it as root: it watches for a
request file, and removes that file once it has tried.

The device files that NVIDIA's libraries make on first use, through a setuid helper that a sandbox disarms.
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
_HELPER = Path("/usr/bin/nvidia-modprobe")  # NVIDIA's libraries look for it nowhere else


def helper_is_disarmed() -> bool:
    """Whether the host's helper is out of our reach although jobs may run it. No container can run it."""
    return not in_own_image() and "NoNewPrivs:\t1" in read_text("/proc/self/status")


def jobs_have_the_helper() -> bool:
    with contextlib.suppress(OSError):
        return bool(_HELPER.stat().st_mode & stat.S_ISUID)
    return False


def _cannot_be_made(file: Path) -> bool:
    # The file outlives its module, which the same helper would load.
    devices = read_text("/proc/devices") if file.name == "nvidia-uvm" else ""
    is_there = file.exists() and (not devices or "nvidia-uvm" in devices)
    if is_there or (_DEV / "dxg").exists():  # WSL2 has that one instead of all the others
        return False
    return in_own_image() or helper_is_disarmed()  # the image has no such helper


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
    # NVML goes on with the files that it has open, after they were removed or a container has lost the right to them.
    needed = [_DEV / "nvidia-uvm", _DEV / "nvidiactl", *([] if minor is None else [_DEV / f"nvidia{minor}"])]
    if instance:
        folder = _mig_folder(procfs, minor) / f"gi{instance.gpu_instance}"
        for access in (folder / "access", folder / f"ci{instance.compute_instance}/access"):
            if number := re.search(r"DeviceFileMinor: (\d+)", read_text(access)):
                needed.append(_DEV / f"nvidia-caps/nvidia-cap{number[1]}")
    denied = [file for file in needed if file.exists() and not _may_open(file)]
    return next(map(str, (*denied, *filter(_cannot_be_made, needed))), "")


def gpu_minors() -> frozenset[int] | None:
    """Each N for which we may open /dev/nvidiaN. None where the driver has no device files at all, as under WSL2."""
    if not (_DEV / "nvidiactl").exists():
        return None
    numbers = (file.name.removeprefix("nvidia") for file in _DEV.glob(_GPU_FILES) if _may_open(file))
    return frozenset(int(number) for number in numbers if number.isdecimal())


def any_gpu_is_denied() -> bool:
    return not all(map(_may_open, _DEV.glob(_GPU_FILES)))


def count_instances(procfs: Path, minor: int | None) -> int | None:
    """The compute instances that the kernel module has, whether or not we may open them. None if it doesn't say."""
    folder = _mig_folder(procfs, minor)
    return len(list(folder.glob("gi*/ci*"))) if os.path.isdir(folder) else None


# Root's unit rests for 60 s after each try, and gives the module 30 s to load.
LONGEST_WAIT_FOR_ROOT = 100.0


class DeviceAccess:
    def __init__(self, procfs: Path, sysfs: Path, may_ask_root: bool, root_has_tried: bool = False) -> None:
        self._procfs, self._sysfs = procfs, sysfs
        folder = os.environ.get("RUNTIME_DIRECTORY") if may_ask_root else None
        self._request = Path(folder, "needs-device-files") if folder and os.access(folder, os.W_OK) else None
        self._asked_at: float | None = None  # the first request since NVML last had all that it needs
        self._root_has_tried = root_has_tried
        self._was_unloaded = False  # since NVML last had all that it needs
        self._had_throughout: frozenset[object] | None = None  # since NVML was last opened
        self.has_grown = False  # there is something new to reach, which only a fresh NVML is sure to find

    def read(self, now: float) -> Access:
        self._look_for_roots_answer()  # first, so that the rest shows what root has done
        is_loaded = bool(host.module_version(self._procfs, self._sysfs))
        access = Access(
            missing_for_nvml() if is_loaded else "",
            gpu_minors(),
            helper_is_disarmed() or any_gpu_is_denied(),
            self._may_load(is_loaded, now),
        )
        # A module shows before it has finished loading, so the end of root's work is news too.
        self._was_unloaded |= not is_loaded
        signs = {"module": is_loaded, "root": is_loaded and self._was_unloaded and self._root_has_tried}
        signs["control file"] = is_loaded and not access.missing_control_file
        have = frozenset({*(access.gpu_minors or ()), *(sign for sign, holds in signs.items() if holds)})
        self._had_throughout = have if self._had_throughout is None else self._had_throughout & have
        self.has_grown = have != self._had_throughout
        return access

    def _may_load(self, is_loaded: bool, now: float) -> bool:
        if not helper_is_disarmed():  # then NVML has just tried what a job would
            return False
        if self._root_has_tried:
            return False
        if self._request and (self._asked_at is None or now - self._asked_at <= LONGEST_WAIT_FOR_ROOT):
            return self._asked_at is not None or not is_loaded
        return not is_loaded and jobs_have_the_helper()  # no answer from root is to be had

    def start_afresh(self) -> None:
        """What can be reached from now on is no news."""
        self._had_throughout, self.has_grown = None, False

    def ask_root(self, now: float) -> None:
        if not self._request:
            return
        self._look_for_roots_answer()  # before the new request hides it
        with contextlib.suppress(OSError):
            self._request.touch()
            self._asked_at = now if self._asked_at is None else self._asked_at

    def _look_for_roots_answer(self) -> None:
        if self._request and self._asked_at is not None and not self._request.exists():
            self._root_has_tried = True

    def withdraw_request(self) -> None:
        if self._request and self._asked_at is not None:
            with contextlib.suppress(OSError):
                self._request.unlink()
        self._asked_at, self._root_has_tried, self._was_unloaded = None, False, False
