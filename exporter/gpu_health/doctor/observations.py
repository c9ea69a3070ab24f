"""What `doctor` finds in one process's environment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpu_health.model.facts import Identity, ProbeFailure
from gpu_health.sources.pci import Bus

DEFAULT_MPS_PIPE = "/tmp/nvidia-mps"
LimitName = Literal["address space", "data size", "open files", "processes"]


@dataclass(frozen=True)
class VisibleDevice:
    cuda: int
    uuid: str  # of the MIG instance, if it is one
    gpu: Identity | None = None  # None if NVML doesn't list it
    target: str = ""  # as in `Gpu.probes`
    tried: bool = False
    failure: ProbeFailure | None = None
    stuck_pid: int | None = None  # of the probe that failed, if that can't be killed
    # Why it was left alone, though it was asked about: a job needs the memory, or other probes kept it busy.
    skipped: Literal["in_use", "other_probes", "qualifying", "hung"] | None = None
    works_without_mps: bool = False


@dataclass(frozen=True)
class Torch:
    version: str = ""
    cuda_version: str = ""  # empty for a build without CUDA
    count: int = 0
    available: bool = False
    problem: str = ""  # why it could not be asked
    timed_out: bool = False
    python: str = ""
    requested: bool = True  # by --python; else it is merely the first Python on the PATH

    @property
    def is_missing(self) -> bool:
        return self.problem == "ModuleNotFoundError: No module named 'torch'"


class FileProblem(NamedTuple):
    """A device file that this process can't open."""

    path: str
    exists: bool

    def __str__(self) -> str:
        return f"{self.path} {'may not be opened' if self.exists else 'is missing'}"


class Limit(NamedTuple):
    """A resource limit that is low enough to matter."""

    value: int
    can_be_lifted: bool  # its hard limit is not


@dataclass(frozen=True)
class Scheduler:
    name: str = ""  # of the one whose job we are in
    on_submit_host: bool = False  # the job is allocated, but this shell is not on its node, as after salloc
    launch_command: str = ""  # how to get a shell with a GPU, if a scheduler's client is installed here


@dataclass(frozen=True)
class Environment:
    variables: Mapping[str, str]  # those that bear on CUDA
    devices: tuple[VisibleDevice, ...] = ()
    failure: ProbeFailure | None = None  # of starting CUDA
    stuck_pid: int | None = None  # of the probe that failed to start CUDA, if that can't be killed
    library: str = ""
    file_problems: tuple[FileProblem, ...] = ()
    mps_pipe: str = ""  # the folder and its owner, if an MPS daemon has left its pipe there
    mps_is_stale: bool = False
    works_without_mps: bool = False
    torch: Torch | None = None
    asked: int | None = None  # the one device asked about
    scheduler: Scheduler = Scheduler()
    limits: Mapping[LimitName, Limit] = field(default_factory=dict)
    bus: Bus | None = None  # only to explain why CUDA fails; a job's GPUs are never counted against it

    @property
    def mask(self) -> str | None:
        return self.variables.get("CUDA_VISIBLE_DEVICES")

    @property
    def asked_devices(self) -> tuple[VisibleDevice, ...]:
        return tuple(device for device in self.devices if self.asked in (None, device.cuda))
