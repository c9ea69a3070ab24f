"""Which NVML a new container would get. Ours keeps the file that the NVIDIA runtime mounted at its start."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path, PurePosixPath

from gpu_health.sources.files import read_text

# A line of mountinfo begins: ID PARENT DEVICE SOURCE-WITHIN-THE-DEVICE MOUNT-POINT
_DELETED = re.compile(r"^\d+ \d+ (\S+) (\S*)/libnvidia-ml\.so\.[\d.]+//deleted ", re.MULTILINE)
_VERSION = re.compile(r"\.so\.(\d+\.[\d.]+)$")


def replacement_version(procfs: Path) -> str:
    """Of the host's NVML, once ours is deleted there. Empty without the host's processes, and privilege to look."""
    mounts = read_text(procfs / "self/mountinfo")
    if "//deleted " not in mounts or not (ours := _DELETED.search(mounts)):
        return ""
    device, folder = ours[1], PurePosixPath(ours[2] or "/")
    for source, place in re.findall(
        rf"(?m)^\d+ \d+ {re.escape(device)} (\S+) /(\S*) ", read_text(procfs / "1/mountinfo")
    ):
        with contextlib.suppress(OSError, ValueError):  # this mount has another part of the device, or is not for us
            link = procfs / "1/root" / place / folder.relative_to(source) / "libnvidia-ml.so.1"
            if version := _VERSION.search(os.readlink(link)):
                return version[1]
    return ""
