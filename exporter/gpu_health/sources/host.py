"""What procfs and sysfs say of the node. None of these files reaches into a GPU, so none can hang.

Which Slurm job or pod a cgroup belongs to.

Which programs run on the host.

Which NVML a new container would get. Ours keeps the file that the NVIDIA runtime mounted at its start.

For how long a limit on CPU, such as a pod's or a unit's, has kept our processes from running.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gpu_health.common.files import read_text

# Matched anywhere in a path: nesting and cgroup namespaces add prefixes.
_SLURM_JOB = re.compile(
    r"/slurm[^/\n]*/uid_\d+/job_(\d{1,12})(?![^/\n])"  # cgroup v1
    r"|slurmstepd[^/\n]*/job_(\d{1,12})(?![^/\n])"  # v2
    r"|slurmstepd[^/\n]*/(s[0-9A-Z]{13})(?![^/\n])"  # v2 from 26.05, where a SLUID stands for the job
    r"|/\.\./job_(\d{1,12})/step_"  # v2, seen from another job's cgroup namespace
)
_POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?![0-9a-f])")


def parse_cgroup(text: str) -> tuple[str, str]:
    """The Slurm job and the pod's uid, each empty if there is none."""
    job, pod = _SLURM_JOB.search(text), _POD.search(text)
    return job[job.lastindex or 0] if job else "", pod[1].replace("_", "-") if pod else ""


def own_slurm_job(procfs: Path) -> str:
    """The one that we ourselves run in; empty if there is none."""
    return parse_cgroup(read_text(procfs / "self/cgroup"))[0]


def in_slurm_job(procfs: Path) -> bool:
    return bool(own_slurm_job(procfs))


def running_programs(procfs: Path) -> set[str]:
    """By the names that the kernel keeps, of at most 15 characters."""
    with contextlib.suppress(OSError):
        return {read_text(procfs / pid / "comm").strip() for pid in os.listdir(procfs) if pid.isdecimal()}
    return set()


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


class CpuLimit:
    """Counts from when it is made. The limit may be that of our own cgroup, or of one above it."""

    def __init__(self, procfs: Path, sysfs: Path) -> None:
        self._before = {folder: _throttled_periods(folder) for folder in _own_cgroups(procfs, sysfs)}

    def seconds_lost(self) -> float:
        """The quota's part of a throttled period is not lost, so a process that spins for ever still uses up time."""
        lost = (max(0, _throttled_periods(folder) - count) * _wait(folder) for folder, count in self._before.items())
        return max(lost, default=0)


def _own_cgroups(procfs: Path, sysfs: Path) -> Iterator[Path]:
    """A container may have its own cgroup mounted as the root, so that the others don't exist."""
    for controllers, path in re.findall(r"^\d+:([^:\n]*):/(.*)", read_text(procfs / "self/cgroup"), re.MULTILINE):
        if not controllers or "cpu" in controllers.split(","):
            root = sysfs / "fs/cgroup" / ("cpu" if controllers else "")
            yield from (root / each for each in (Path(path), *Path(path).parents))


def _throttled_periods(folder: Path) -> int:
    found = re.search(r"^nr_throttled (\d+)", read_text(folder / "cpu.stat"), re.MULTILINE)
    return int(found[1]) if found else 0


def _wait(folder: Path) -> float:
    """The seconds of a period that are beyond its quota. The first file is cgroup v2's, and the others v1's."""
    text = " ".join(read_text(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    found = re.fullmatch(r"\s*(\d+)\s+(\d+)\s*", text)
    return max(0, int(found[2]) - int(found[1])) / 1e6 if found else 0


def boot_id(procfs: Path = Path("/proc")) -> str:
    name = "sys/kernel/random/boot_id"
    return (read_text(procfs / name) or read_text(Path("/proc", name))).strip()


def sees_host_processes(procfs: Path) -> bool:
    """Kernel threads exist only in the host's pid namespace."""
    return read_text(procfs / "2/comm").strip() == "kthreadd"


def in_host_pid_namespace() -> bool:
    """Whether our children have the pids by which the driver knows them."""
    try:
        return os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"  # the kernel's fixed number for it
    except OSError:
        return False


def module_version(procfs: Path, sysfs: Path) -> str:
    """Of the loaded kernel module; empty if none is."""
    text = read_text(sysfs / "module/nvidia/version") or read_text(procfs / "driver/nvidia/version")
    found = re.search(r"\b\d{3,}\.\d+(\.\d+)?", text)
    return found[0] if found else ""


def lists_every_process(procfs: Path) -> bool:
    """The driver leaves out the processes of other pid namespaces, so an empty list means idle only in the host's."""
    return sees_host_processes(procfs) and not is_of_an_outer_namespace(procfs)


def is_of_an_outer_namespace(procfs: Path) -> bool:
    """Whether it numbers processes differently from us, as the host's does when it is mounted in a container."""
    return bool(re.search(r"^NSpid:\s+\d+\s+\d+", read_text(procfs / "self/status"), re.MULTILINE))


def spare_memory(procfs: Path) -> int | None:
    """In bytes: what programs could take before the host has to swap."""
    return _memory_figure(procfs, "MemAvailable")


def total_memory(procfs: Path) -> int | None:
    return _memory_figure(procfs, "MemTotal")


def _memory_figure(procfs: Path, name: str) -> int | None:
    found = re.search(rf"^{name}:\s+(\d{{1,15}}) kB", read_text(procfs / "meminfo"), re.MULTILINE)
    return 1024 * int(found[1]) if found else None


def excluded_gpus(procfs: Path) -> int:
    """How many GPUs the module was told to hide."""
    found = re.search(r"^(ExcludedGpus|GpuBlacklist): (.*)", read_text(procfs / "driver/nvidia/params"), re.MULTILINE)
    return found[2].count("GPU-") if found else 0


def process_age(started: int) -> float:
    """In seconds, from the start time that procfs gives in clock ticks since the boot."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started / os.sysconf("SC_CLK_TCK")


def process_started() -> float:
    """When this process began, on the monotonic clock: a timeout includes the interpreter's start."""
    fields = read_text("/proc/self/stat").rpartition(") ")[2].split()
    age = process_age(int(fields[19])) if fields else 0
    return time.monotonic() - (age if 0 <= age < 2 else 0)  # any older, and it was a script that exec'd us
