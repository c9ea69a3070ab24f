"""Types for what `doctor` observes in one process's environment."""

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
    """A device that CUDA shows to this process, and the result of trying it."""

    cuda: int  # the N of cuda:N
    uuid: str  # the UUID of the GPU or of the MIG instance
    gpu: Identity | None = None  # None if NVML does not list the GPU
    target: str = ""  # the key in `Gpu.probes`: a MIG instance's UUID, or empty for a whole GPU
    tried: bool = False
    failure: ProbeFailure | None = None
    stuck_pid: int | None = None  # the pid of the failed probe, if the probe can't be killed
    # Why the device was not tried, although the user asked about it.
    skipped: Literal["in_use", "other_probes", "qualifying", "hung"] | None = None
    works_without_mps: bool = False


class TensorTry(NamedTuple):
    """What happened when PyTorch was told to compute with a tiny tensor on one device."""

    cuda: int
    result: Literal["works", "failed", "timed_out", "not_tried"]
    error: str = ""


@dataclass(frozen=True)
class Torch:
    """What the user's PyTorch reports."""

    version: str = ""
    cuda_version: str = ""  # empty for a build without CUDA
    count: int = 0
    available: bool = False
    problem: str = ""  # why PyTorch gave no answer
    timed_out: bool = False
    python: str = ""
    requested: bool = True  # True if --python named the interpreter, False if it is the first on the PATH
    start_error: str = ""  # PyTorch's own words for why CUDA is not available
    architectures: tuple[str, ...] = ()  # what the build has code for, such as sm_90 and compute_90
    capabilities: tuple[tuple[int, int], ...] = ()  # each device's compute capability; empty if unknown
    tensors: tuple[TensorTry, ...] = ()

    def capability_of(self, cuda: int) -> tuple[int, int] | None:
        return self.capabilities[cuda] if cuda < len(self.capabilities) else None

    @property
    def is_missing(self) -> bool:
        return self.problem == "ModuleNotFoundError: No module named 'torch'"


class FileProblem(NamedTuple):
    """A device file that this process can't open."""

    path: str
    exists: bool

    def __str__(self) -> str:
        return f"{self.path} {'may not be opened by this user' if self.exists else 'is missing'}"


class Limit(NamedTuple):
    """A resource limit that is low enough to matter."""

    value: int
    can_be_lifted: bool  # whether the hard limit is high enough for the user to raise the limit


@dataclass(frozen=True)
class Scheduler:
    """What is known about the batch scheduler on this machine."""

    name: str = ""  # the scheduler's name, or empty outside a job
    # The job is allocated, but this shell is not on the job's node, as happens after salloc.
    on_submit_host: bool = False
    launch_command: str = ""  # how to get a shell with a GPU, if a scheduler's client is installed here


@dataclass(frozen=True)
class Environment:
    """Everything that `doctor` has observed about this process's environment."""

    variables: Mapping[str, str]  # the environment variables that affect CUDA
    devices: tuple[VisibleDevice, ...] = ()
    failure: ProbeFailure | None = None  # why CUDA did not start
    stuck_pid: int | None = None  # the pid of the probe that failed to start CUDA, if the probe can't be killed
    library: str = ""  # the path of the libcuda that was loaded
    file_problems: tuple[FileProblem, ...] = ()
    mps_pipe: str = ""  # the folder and its owner, if an MPS daemon has left its pipe there
    mps_is_stale: bool = False
    works_without_mps: bool = False
    torch: Torch | None = None
    asked: int | None = None  # the number given with --device
    scheduler: Scheduler = Scheduler()
    limits: Mapping[LimitName, Limit] = field(default_factory=dict)
    # The PCI bus. It is used only to explain why CUDA fails, and never to count a job's GPUs as missing.
    bus: Bus | None = None
    user: str = ""  # the name of the user who runs `doctor`, if known

    @property
    def mask(self) -> str | None:
        """Returns the value of CUDA_VISIBLE_DEVICES, which the code calls the mask."""
        return self.variables.get("CUDA_VISIBLE_DEVICES")

    @property
    def asked_devices(self) -> tuple[VisibleDevice, ...]:
        return tuple(device for device in self.devices if self.asked in (None, device.cuda))
