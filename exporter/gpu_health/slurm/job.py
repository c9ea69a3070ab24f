"""The job that a Prolog or Epilog runs for, and the rules that find the job's GPUs.

Slurm names a job's GPUs by numbers, which are positions in Slurm's own list of the node's GPUs. The order of that list
is not always known. And unless Slurm confines the job to those GPUs, the job gives the numbers to CUDA, which counts in
an order of the job's choice. In both cases the hooks check every GPU that the numbers could mean, and treat none of
these GPUs as certainly the job's.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpu_health.model.facts import MAX_GPUS
from gpu_health.model.status import GpuStatus
from gpu_health.slurm.settings import NUMBERINGS, UNKNOWN_NUMBERING
from gpu_health.slurm.slurm_conf import SlurmConf, count_gpus, is_nvidia_file
from gpu_health.status.devices import Device, all_parts, named
from gpu_health.status.findings import Card

Order = Sequence[str]  # a device name for each GPU, in the order of Slurm's list
_BY_DEVICE_FILE = [f"/dev/nvidia{minor}" for minor in range(MAX_GPUS)]


@dataclass(frozen=True)
class Job:
    """A Slurm job, as the variables that Slurm passes to a hook describe it."""

    id: str
    sluid: str = ""  # the identifier that replaces the job id in cgroup paths since Slurm 26.05
    uid: str = ""
    numbers: tuple[int, ...] = ()  # positions in Slurm's own list of the node's GPUs
    uuids: tuple[str, ...] = ()  # set only if Slurm gives a UUID for every GPU, as it does for MIG instances
    uses_mps: bool = False
    started: float | None = None  # Unix time
    counts_device_files: bool = False  # True if each number is the N of /dev/nvidiaN, and not a position

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Job:
        def read(name: str) -> str:
            return environment.get(name, "")

        visible = read("CUDA_VISIBLE_DEVICES").split(",")
        given = read("SLURM_JOB_GPUS").split(",") if read("SLURM_JOB_GPUS") else visible
        return cls(
            re.sub(r"\W", "", read("SLURM_JOB_ID"))[:32],  # The id becomes part of a file name.
            read("SLURM_JOB_SLUID"),
            read("SLURM_JOB_UID"),
            tuple(int(word) for word in given if _is_number(word)),
            tuple(visible) if all(word.startswith(("GPU-", "MIG-")) for word in visible) else (),
            bool(read("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")),
            int(read("SLURM_JOB_START_TIME")) if _is_number(read("SLURM_JOB_START_TIME")) else None,
            counts_device_files=not read("SLURM_JOB_GPUS"),  # Slurm before 21.08 numbers by device file.
        )

    @property
    def has_gpus(self) -> bool:
        return bool(self.numbers or self.uuids)

    def is_named(self, name: str | None) -> bool:
        """Says whether `name` is this job's id or its SLUID."""
        return bool(name) and name in (self.id, self.sluid)


def _is_number(word: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,12}", word))


@dataclass(frozen=True)
class JobGpus:
    """The GPUs and MIG instances that belong, or may belong, to a job."""

    names: tuple[str, ...] = ()  # the names of the devices
    is_certain: bool = False  # True if `names` has all of the job's devices and no others
    likely: tuple[str, ...] = ()  # the GPUs that a job which is not confined to its own most likely gets from CUDA
    doubt: str = ""  # why the order of Slurm's list is unknown, for the warning about `numbering`; or ""


class Trial(NamedTuple):
    """One start of CUDA that the Prolog makes itself."""

    uuid: str = ""  # the only device that CUDA may see; with "", CUDA sees every device
    card: Card | None = None  # the card that a failure is blamed on; None blames the node
    makes_context: bool = False


def find_job_gpus(job: Job, gpus: list[GpuStatus], numbering: Sequence[str], conf: SlurmConf) -> JobGpus:
    """Returns the job's GPUs. They are found by UUID if possible, and otherwise by Slurm's numbers."""
    if job.uuids and len(found := named(gpus, job.uuids)) == len(set(job.uuids)):
        return JobGpus(_names(found), is_certain=all(device.parts == [device] for device in found))
    if job.counts_device_files and numbering[0] == "auto" and conf.constrains_devices:
        numbering = ["device-files"]
    orders, doubt = possible_orders(gpus, numbering, conf)
    if not orders:
        every_gpu = [Device(gpu) for gpu in gpus]
        has_every_gpu = len(set(job.numbers)) == len(gpus) == count_gpus(conf.resources)
        if has_every_gpu and _are_known_and_unshared(every_gpu):
            return JobGpus(_names(every_gpu), is_certain=True)
        # CUDA usually counts equal GPUs along the PCI bus.
        likely = _devices_in_order(job, _by_bus(gpus), gpus) if conf.constrains_devices is False else []
        return JobGpus(_names(every_gpu), likely=_names(likely) if _are_known_and_unshared(likely) else (), doubt=doubt)

    candidates = [_devices_in_order(job, order, gpus) for order in orders]
    devices = [device for candidate in candidates for device in candidate]
    orders_agree = all(_names(candidate) == _names(candidates[0]) for candidate in candidates)
    found_every_number = all(len(candidate) == len(set(job.numbers)) for candidate in candidates)
    # The node has all of Slurm's GPUs, so the list is wrong. That happens when a card with a listed UUID is replaced.
    if not found_every_number and numbering[0] not in NUMBERINGS and len(all_parts(gpus)) >= count_gpus(conf.resources):
        every_gpu = [Device(gpu) for gpu in gpus]
        return JobGpus(_names(every_gpu), doubt="the list in the setting `numbering` does not match the node's GPUs")
    has_every_gpu = len(set(job.numbers)) == len(gpus) == len(_names(devices))
    is_unambiguous = orders_agree and (not doubt or has_every_gpu)
    return JobGpus(
        _names(devices),
        is_certain=is_unambiguous and found_every_number and _are_known_and_unshared(devices),
        doubt="" if is_unambiguous else doubt or "the device files are not in the order of the PCI bus",
    )


def _are_known_and_unshared(devices: list[Device]) -> bool:
    # A GPU with MIG instances may have other jobs on it. A GPU that never answered NVML is matched only by a guess.
    return all(device.parts == [device] and device.gpu["uuid"] for device in devices)


def find_gpus_inside_job(job: Job, visible: list[GpuStatus], conf: SlurmConf) -> JobGpus | None:
    """Returns the job's GPUs, given the GPUs that NVML shows inside the job's cgroup.

    Returns None if Slurm gave UUIDs, or if the cgroup may show other GPUs than the job's.
    """
    parts = all_parts(gpu for gpu in visible if gpu["uuid"])
    if job.uuids or conf.constrains_devices is False or not 0 < len(parts) <= len(job.numbers):
        return None
    return JobGpus(_names(parts), is_certain=len(parts) == len(job.numbers))


def possible_orders(gpus: list[GpuStatus], numbering: Sequence[str], conf: SlurmConf) -> tuple[list[Order], str]:
    """Returns the orders that Slurm's list of GPUs may have, and a text that says why all of them may be wrong.

    The text is "" if one of the orders must be right. If there is no order, a number may mean any GPU.
    """
    kind = numbering[0]
    if kind == UNKNOWN_NUMBERING:
        return [], "the setting `numbering` has a mistake"
    if kind in ("auto", "either") and conf.constrains_devices is None:
        return [], "slurm.conf was not found"
    if kind in ("auto", "either") and not conf.constrains_devices:
        return [], "Slurm does not confine a job to its GPUs (ConstrainDevices), so the job chooses CUDA's order"
    if kind in ("auto", "either") and (configured := _from_configuration(gpus, conf)):
        return configured, ""
    by_bus = _by_bus(gpus)
    guesses: dict[str, list[Order]] = {"device-files": [_BY_DEVICE_FILE], "pci": [by_bus]}
    guesses["auto"] = guesses["either"] = [_BY_DEVICE_FILE, by_bus]
    if kind not in guesses:
        return [numbering], ""
    if any(gpu["mig_enabled"] for gpu in gpus):
        return [], "Slurm counts MIG instances as GPUs"
    if kind == "pci" and count_gpus(conf.resources) > len(gpus):
        return [], "the node shows fewer GPUs than Slurm has"
    return guesses[kind], "gres.conf does not show the order of the GPUs" if kind == "auto" else ""


def _from_configuration(gpus: list[GpuStatus], conf: SlurmConf) -> list[Order]:
    """Returns the orders that slurmd may build from its configuration, or [] if the configuration is not enough."""
    files = _configured_files(conf)
    if conf.autodetect in ("", "off"):
        return [files] if files else []
    if conf.autodetect == "full":  # slurmd uses NVML if it was built with NVML, and otherwise the driver's files.
        ways = [_from_configuration(gpus, replace(conf, autodetect=way)) for way in ("nvml", "nvidia")]
        return [order for orders in ways for order in orders] if all(ways) else []
    if conf.autodetect not in ("nvml", "nvidia"):
        return []
    chosen = [gpu for gpu in gpus if not files or any(map(Device(gpu).has_name, files))]
    if len(all_parts(chosen)) != (len(files) or count_gpus(conf.resources)):
        return []  # A GPU is missing, or Slurm has chosen only some GPUs by their type.
    if conf.autodetect == "nvidia":
        minors = [gpu["minor"] for gpu in chosen]
        is_known = None not in minors and len(all_parts(chosen)) == len(chosen)
        return [[f"/dev/nvidia{minor}" for minor in sorted(minor or 0 for minor in minors)]] if is_known else []
    # A slurmd that was built without NVML ignores AutoDetect=nvml, and keeps the order of the File= entries.
    return [_by_bus(chosen), files] if files else [_by_bus(chosen)]


def _configured_files(conf: SlurmConf) -> list[str]:
    """Returns the device files of gres.conf in Slurm's order, or [] if that order is not known.

    The GPU types come in the order of the node's Gres=. Within each type, the files keep their order in gres.conf.
    """
    unused = [(line.type, file) for line in conf.gpu_lines for file in line.files]
    wanted = [entry for entry in conf.resources or () if entry.name == "gpu"]
    if not wanted:
        chosen = unused if len({kind for kind, _ in unused}) == 1 else []
    else:
        chosen = []
        for entry in wanted:
            matching = [pair for pair in unused if entry.type in ("", pair[0])][: entry.amount]
            if len(matching) < entry.amount:
                return []
            for pair in matching:
                unused.remove(pair)
            chosen += matching
    files = [file for _, file in chosen]
    return files if all(map(is_nvidia_file, files)) else []


def _by_bus(gpus: list[GpuStatus]) -> Order:
    """Returns the GPUs' PCI addresses in ascending order. A GPU with MIG instances appears once for each instance."""
    return sorted(part.gpu["pci_bus_id"] for part in all_parts(gpus))


def _devices_in_order(job: Job, order: Order, gpus: list[GpuStatus]) -> list[Device]:
    """Returns the devices that the job's numbers mean if Slurm's list has this order."""
    names = [order[number] for number in job.numbers if number < len(order)]
    # The device file of a GPU that never answered NVML is unknown. So if a name matches no GPU, every such GPU is
    # included, because the name may belong to one of them.
    is_unmatched = not all(named(gpus, [name]) for name in names)
    return named(gpus, names) + [Device(gpu) for gpu in gpus if is_unmatched and gpu["minor"] is None]


def _names(devices: list[Device]) -> tuple[str, ...]:
    return tuple(sorted({device.name for device in devices}))
