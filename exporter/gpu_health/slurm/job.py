"""Which GPUs a job's numbers mean.

They are places in Slurm's own list. Where that list could be one of several, every GPU that they may mean is
checked, and none counts as certainly the job's.

The job that a Prolog or Epilog runs for.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpu_health.model.facts import MAX_GPUS
from gpu_health.model.status import GpuStatus
from gpu_health.slurm.slurm_conf import SlurmConf, count_gpus
from gpu_health.status.devices import Device, all_parts, named


@dataclass(frozen=True)
class Job:
    id: str
    sluid: str = ""  # stands for the id in cgroup paths from Slurm 26.05
    uid: str = ""
    numbers: tuple[int, ...] = ()  # places in Slurm's own list of the node's GPUs
    uuids: tuple[str, ...] = ()  # where Slurm gives one for each of them, as it does for MIG instances
    uses_mps: bool = False
    started: float | None = None  # Unix time
    counts_device_files: bool = False  # its numbers are not places, but the N of /dev/nvidiaN

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Job:
        def read(name: str) -> str:
            return environment.get(name, "")

        visible = read("CUDA_VISIBLE_DEVICES").split(",")
        given = read("SLURM_JOB_GPUS").split(",") if read("SLURM_JOB_GPUS") else visible
        return cls(
            re.sub(r"\W", "", read("SLURM_JOB_ID"))[:32],  # it becomes part of a file's name
            read("SLURM_JOB_SLUID"),
            read("SLURM_JOB_UID"),
            tuple(int(word) for word in given if _is_number(word)),
            tuple(visible) if all(word.startswith(("GPU-", "MIG-")) for word in visible) else (),
            bool(read("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")),
            int(read("SLURM_JOB_START_TIME")) if _is_number(read("SLURM_JOB_START_TIME")) else None,
            counts_device_files=not read("SLURM_JOB_GPUS"),  # as Slurm does before 21.08
        )

    @property
    def has_gpus(self) -> bool:
        return bool(self.numbers or self.uuids)

    def is_named(self, name: str | None) -> bool:
        return bool(name) and name in (self.id, self.sluid)


def _is_number(word: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,12}", word))


Order = Sequence[str]  # a name for each of Slurm's GPUs
_BY_DEVICE_FILE = [f"/dev/nvidia{minor}" for minor in range(MAX_GPUS)]


@dataclass(frozen=True)
class JobGpus:
    names: tuple[str, ...] = ()  # of the devices that are, or may be, the job's
    is_certain: bool = False  # they are exactly the job's
    is_short: bool = False  # Slurm gave the job a GPU that the node doesn't show
    doubt: str = ""  # why the numbering is not known, where a setting would settle it


def allot(job: Job, gpus: list[GpuStatus], numbering: Sequence[str], conf: SlurmConf) -> JobGpus:
    if job.uuids and len(found := named(gpus, job.uuids)) == len(set(job.uuids)):
        return JobGpus(_names(found), is_certain=all(device.parts == [device] for device in found))
    if job.counts_device_files and numbering[0] == "auto":
        numbering = ["device-files"]
    orders, doubt = possible_orders(gpus, numbering, conf)
    if not orders:
        return JobGpus(_names([Device(gpu) for gpu in gpus]), doubt=doubt)

    readings = [_read(job, order, gpus) for order in orders]
    devices = [device for reading in readings for device in reading]
    agree = all(_names(reading) == _names(readings[0]) for reading in readings)
    is_whole = all(len(reading) == len(set(job.numbers)) for reading in readings)
    has_all = len(set(job.numbers)) == len(gpus) == len(_names(devices))
    # A GPU with instances has other jobs on it, and one that never answered is only a guess.
    are_plain = all(device.parts == [device] and device.gpu["uuid"] for device in devices)
    is_settled = agree and (not doubt or has_all)
    return JobGpus(
        _names(devices),
        is_certain=is_settled and is_whole and are_plain,
        is_short=any(
            not _read(Job(job.id, numbers=(number,)), order, gpus) for order in orders for number in job.numbers
        ),
        doubt="" if is_settled else doubt or "the device files are not in the order of the PCI bus",
    )


def allot_inside_job(job: Job, visible: list[GpuStatus], conf: SlurmConf) -> JobGpus | None:
    """From what NVML shows inside the job's cgroup; None unless that has just the job's GPUs."""
    parts = all_parts(gpu for gpu in visible if gpu["uuid"])
    if job.uuids or conf.leaves_devices_open or not 0 < len(parts) <= len(job.numbers):
        return None
    is_short = len(parts) < len(job.numbers)
    return JobGpus(_names(parts), is_certain=not is_short, is_short=is_short)


def possible_orders(gpus: list[GpuStatus], numbering: Sequence[str], conf: SlurmConf) -> tuple[list[Order], str]:
    """What Slurm's list may be; and, if it may well be none of those, why."""
    kind = numbering[0]
    if kind in ("auto", "either") and (learnt := _from_configuration(gpus, conf)):
        return learnt, ""
    by_bus = _by_bus(gpus)
    guesses: dict[str, list[Order]] = {"device-files": [_BY_DEVICE_FILE], "pci": [by_bus]}
    guesses["auto"] = guesses["either"] = [_BY_DEVICE_FILE, by_bus]
    if kind not in guesses:
        return [numbering], ""
    if any(gpu["mig_enabled"] for gpu in gpus):
        return [], "Slurm counts MIG instances"
    if kind == "pci" and count_gpus(conf.resources) > len(gpus):
        return [], "the node shows fewer GPUs than Slurm has"
    return guesses[kind], "gres.conf does not tell" if kind == "auto" else ""


def _from_configuration(gpus: list[GpuStatus], conf: SlurmConf) -> list[Order]:
    """As slurmd builds its list. Empty if the configuration doesn't settle that."""
    files = _configured_files(conf)
    if conf.autodetect in ("", "off"):
        return [files] if files else []
    if conf.autodetect not in ("nvml", "nvidia"):
        return []
    chosen = [gpu for gpu in gpus if not files or any(map(Device(gpu).has_name, files))]
    if len(all_parts(chosen)) != (len(files) or count_gpus(conf.resources)):
        return []  # a GPU is gone, or Slurm has picked some by their type
    if conf.autodetect == "nvidia":
        minors = [gpu["minor"] for gpu in chosen]
        is_known = None not in minors and len(all_parts(chosen)) == len(chosen)
        return [[f"/dev/nvidia{minor}" for minor in sorted(minor or 0 for minor in minors)]] if is_known else []
    # A slurmd that was built without NVML ignores AutoDetect=nvml, and keeps the files' order.
    return [_by_bus(chosen), files] if files else [_by_bus(chosen)]


def _configured_files(conf: SlurmConf) -> list[str]:
    """gres.conf's, in its own order within each type, and the types in the order of the node's Gres=."""
    unused = [(line.type, file) for line in conf.gpu_lines for file in line.files]
    wanted = [entry for entry in conf.resources or () if entry.name == "gpu"]
    if not wanted:
        chosen = unused if len({kind for kind, _ in unused}) == 1 else []
    else:
        chosen = []
        for entry in wanted:
            fitting = [pair for pair in unused if entry.type in ("", pair[0])][: entry.amount]
            if len(fitting) < entry.amount:
                return []
            for pair in fitting:
                unused.remove(pair)
            chosen += fitting
    names = [file.rpartition("/")[2] for _, file in chosen]
    return [f"/dev/{name}" for name in names] if all(re.fullmatch(r"nvidia[0-9]+", name) for name in names) else []


def _by_bus(gpus: list[GpuStatus]) -> Order:
    """A GPU takes one place for each of its MIG instances."""
    return sorted(part.gpu["pci_bus_id"] for part in all_parts(gpus))


def _read(job: Job, order: Order, gpus: list[GpuStatus]) -> list[Device]:
    names = [order[number] for number in job.numbers if number < len(order)]
    # A GPU that never answered has no known device file, so it may be the one that nothing matches.
    is_unmatched = not all(named(gpus, [name]) for name in names)
    return named(gpus, names) + [Device(gpu) for gpu in gpus if is_unmatched and gpu["minor"] is None]


def _names(devices: list[Device]) -> tuple[str, ...]:
    return tuple(sorted({device.name for device in devices}))
