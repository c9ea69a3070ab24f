"""Reads facts about the host from procfs and sysfs: cgroups, processes, memory and the driver's kernel module.

Reading these files never accesses a GPU, so it can't hang.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gpu_health.common.files import read_text

# These patterns match anywhere in a cgroup's path, because nested cgroups and cgroup namespaces add prefixes.
_SLURM_JOB = re.compile(
    r"/slurm[^/\n]*/uid_\d+/job_(\d{1,12})(?![^/\n])"  # cgroup v1
    r"|slurmstepd[^/\n]*/job_(\d{1,12})(?![^/\n])"  # v2
    r"|slurmstepd[^/\n]*/(s[0-9A-Z]{13})(?![^/\n])"  # v2 from Slurm 26.05, which names a job by its SLUID
    r"|/\.\./job_(\d{1,12})/step_"  # v2, seen from another job's cgroup namespace
)
_POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})(?![0-9a-f])")

# A line of mountinfo begins: ID PARENT DEVICE SOURCE-WITHIN-THE-DEVICE MOUNT-POINT
_DELETED = re.compile(r"^\d+ \d+ (\S+) (\S*)/libnvidia-ml\.so\.[\d.]+//deleted ", re.MULTILINE)
_VERSION = re.compile(r"\.so\.(\d+\.[\d.]+)$")


def parse_cgroup(text: str) -> tuple[str, str]:
    """Returns the Slurm job and the pod's uid from the text of /proc/PID/cgroup. Each is empty if there is none."""
    job, pod = _SLURM_JOB.search(text), _POD.search(text)
    return job[job.lastindex or 0] if job else "", pod[1].replace("_", "-") if pod else ""


def own_slurm_job(procfs: Path) -> str:
    """Returns the Slurm job in which this process runs, or an empty string."""
    return parse_cgroup(read_text(procfs / "self/cgroup"))[0]


def in_slurm_job(procfs: Path) -> bool:
    return bool(own_slurm_job(procfs))


def running_programs(procfs: Path) -> set[str]:
    """Returns the names of all running processes. The kernel cuts each name at 15 characters."""
    with contextlib.suppress(OSError):
        return {read_text(procfs / pid / "comm").strip() for pid in os.listdir(procfs) if pid.isdecimal()}
    return set()


def replacement_version(procfs: Path) -> str:
    """Returns the version of the host's NVML, if the host has deleted the NVML file that this container uses.

    A container keeps the file that the NVIDIA runtime mounted when the container started, so only a new container gets
    the new version. The result is empty unless this process can see the host's processes and has the privilege to read
    the host's files.
    """
    mounts = read_text(procfs / "self/mountinfo")
    if "//deleted " not in mounts or not (deleted := _DELETED.search(mounts)):
        return ""
    device, folder = deleted[1], PurePosixPath(deleted[2] or "/")
    for source, place in re.findall(
        rf"(?m)^\d+ \d+ {re.escape(device)} (\S+) /(\S*) ", read_text(procfs / "1/mountinfo")
    ):
        # Skip a mount that does not contain the library's folder, or that this process is not allowed to read.
        with contextlib.suppress(OSError, ValueError):
            link = procfs / "1/root" / place / folder.relative_to(source) / "libnvidia-ml.so.1"
            if version := _VERSION.search(os.readlink(link)):
                return version[1]
    return ""


class CpuLimit:
    """Measures for how long a CPU limit, such as a pod's or a systemd unit's, has kept the exporter from running.

    The measurement starts when the object is made. The limit may be on this process's cgroup or on a parent cgroup.
    """

    def __init__(self, procfs: Path, sysfs: Path) -> None:
        self._before = {folder: _throttled_periods(folder) for folder in _own_cgroups(procfs, sysfs)}

    def seconds_lost(self) -> float:
        """Returns the seconds for which the cgroup was throttled.

        The part of each period in which the cgroup could run is not counted, so a process in an endless loop still
        reaches its timeout.
        """
        lost = (
            max(0, _throttled_periods(folder) - count) * _wait_per_period(folder)
            for folder, count in self._before.items()
        )
        return max(lost, default=0)


def _own_cgroups(procfs: Path, sysfs: Path) -> Iterator[Path]:
    """Yields the folders of this process's CPU cgroup and of its parents.

    Some of the folders may not exist, because a container can have its own cgroup mounted as the root.
    """
    for controllers, path in re.findall(r"^\d+:([^:\n]*):/(.*)", read_text(procfs / "self/cgroup"), re.MULTILINE):
        if not controllers or "cpu" in controllers.split(","):
            root = sysfs / "fs/cgroup" / ("cpu" if controllers else "")
            yield from (root / each for each in (Path(path), *Path(path).parents))


def _throttled_periods(folder: Path) -> int:
    found = re.search(r"^nr_throttled (\d+)", read_text(folder / "cpu.stat"), re.MULTILINE)
    return int(found[1]) if found else 0


def _wait_per_period(folder: Path) -> float:
    """Returns the seconds for which a throttled cgroup waits in each period: the period minus the quota.

    cgroup v2 has both numbers in cpu.max, and v1 has one file for each.
    """
    text = " ".join(read_text(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    found = re.fullmatch(r"\s*(\d+)\s+(\d+)\s*", text)
    return max(0, int(found[2]) - int(found[1])) / 1e6 if found else 0


def boot_id(procfs: Path = Path("/proc")) -> str:
    name = "sys/kernel/random/boot_id"
    return (read_text(procfs / name) or read_text(Path("/proc", name))).strip()


def sees_host_processes(procfs: Path) -> bool:
    """Returns whether this procfs shows the host's processes. Only the host's pid namespace has kernel threads."""
    return read_text(procfs / "2/comm").strip() == "kthreadd"


def in_host_pid_namespace() -> bool:
    """Returns whether this process is in the host's pid namespace.

    In any other namespace, the driver may list this process's children under different pids than this process sees.
    """
    try:
        return os.readlink("/proc/self/ns/pid") == "pid:[4026531836]"  # The host's namespace always has this number.
    except OSError:
        return False


def module_version(procfs: Path, sysfs: Path) -> str:
    """Returns the version of the loaded NVIDIA kernel module, or an empty string if none is loaded."""
    text = read_text(sysfs / "module/nvidia/version") or read_text(procfs / "driver/nvidia/version")
    found = re.search(r"\b\d{3,}\.\d+(\.\d+)?", text)
    return found[0] if found else ""


def lists_every_process(procfs: Path) -> bool:
    """Returns whether the driver shows this process all the processes on a GPU.

    The driver leaves out the processes of other pid namespaces. So an empty list proves that a GPU is idle only in the
    host's namespace.
    """
    return sees_host_processes(procfs) and not is_of_an_outer_namespace(procfs)


def is_of_an_outer_namespace(procfs: Path) -> bool:
    """Returns whether this procfs belongs to a pid namespace that encloses this process's namespace.

    Such a procfs shows each process under a different pid than this process sees. One example is the host's procfs when
    it is mounted in a container.
    """
    return bool(re.search(r"^NSpid:\s+\d+\s+\d+", read_text(procfs / "self/status"), re.MULTILINE))


def spare_memory(procfs: Path) -> int | None:
    """Returns the bytes of memory that programs can still use before the host has to swap."""
    return _memory_figure(procfs, "MemAvailable")


def total_memory(procfs: Path) -> int | None:
    return _memory_figure(procfs, "MemTotal")


def _memory_figure(procfs: Path, name: str) -> int | None:
    found = re.search(rf"^{name}:\s+(\d{{1,15}}) kB", read_text(procfs / "meminfo"), re.MULTILINE)
    return 1024 * int(found[1]) if found else None


def excluded_gpus(procfs: Path) -> int:
    """Returns how many GPUs the kernel module's parameters exclude."""
    found = re.search(r"^(ExcludedGpus|GpuBlacklist): (.*)", read_text(procfs / "driver/nvidia/params"), re.MULTILINE)
    return found[2].count("GPU-") if found else 0


def process_age(started: int) -> float:
    """Returns a process's age in seconds. `started` is its start time from procfs, in clock ticks since boot."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - started / os.sysconf("SC_CLK_TCK")


def process_started() -> float:
    """Returns when this process started, on the monotonic clock, so that a timeout can include Python's start."""
    fields = read_text("/proc/self/stat").rpartition(") ")[2].split()
    age = process_age(int(fields[19])) if fields else 0
    # An age of 2 s or more means that a script ran first and then called exec, so that age is ignored.
    return time.monotonic() - (age if 0 <= age < 2 else 0)
