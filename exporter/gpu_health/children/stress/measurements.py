"""What the passes of `qualify` measured. Nothing here is a judgement."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

# In the order in which they run. "start" is cuInit, the context and loading the kernels.
Stage = Literal["start", "memory", "host", "compute", "peers"]
Unit = Literal["fp32", "fp64", "tensor"]
FailureKind = Literal[
    "cuda",  # a call returned an error
    "timeout",  # a call did not return
    "crash",  # the child died in the driver
    "killed",  # by someone else
    "ours",  # no fault of the GPU: no library, a kernel that won't load, a bug
]


@dataclass(frozen=True)
class DeviceUnderTest:
    """A whole GPU or a MIG instance that is to be tested."""

    uuid: str  # as CUDA_VISIBLE_DEVICES takes it
    pci_address: str = ""  # as sysfs spells it; host transfers then use the memory that is nearest to the card
    memory_cap: int | None = None  # in bytes, where the GPU's memory is the host's too


@dataclass(frozen=True)
class BadWord:
    """64 bits. CUDA hides physical addresses, so `address` counts bytes from the start of what was tested."""

    address: int
    expected: int
    found: int

    @property
    def bits(self) -> tuple[int, ...]:
        return tuple(bit for bit in range(64) if (self.expected ^ self.found) >> bit & 1)


@dataclass(frozen=True)
class WrongData:
    count: int  # of words, in the check that first found any
    first: tuple[BadWord, ...]


@dataclass(frozen=True)
class PassFailure:
    """Why a pass came to no end."""

    stage: Stage
    kind: FailureKind
    detail: str = ""  # the call that failed, or a sentence
    error: str = ""  # CUDA's name for `code`
    code: int = 0

    @property
    def call(self) -> str:
        """The CUDA function that gave the error, without a version such as _v2. Empty for any other failure."""
        return self.detail.partition("_v")[0] if self.kind == "cuda" else ""


@dataclass(frozen=True)
class MemoryResult:
    free: int  # bytes, once our context was made
    tested: int
    capped: bool  # it is the host's memory too, so less was taken
    rate: float  # bytes a second that the patterns were written and read at
    copy_rate: float  # bytes a second, read plus written, of the driver's own copy within the card
    wrong: WrongData | None = None


@dataclass(frozen=True)
class TransferResult:
    rate: float  # bytes a second
    wrong: WrongData | None = None


@dataclass(frozen=True)
class PeerLink:
    """Copies from a GPU to `destination`. It has either a transfer or a failure, which may be either end's."""

    destination: str
    transfer: TransferResult | None = None
    failure: PassFailure | None = None


@dataclass(frozen=True)
class OddMultiprocessor:
    number: int  # its %smid
    unit: Unit
    unsteady: bool  # it disagreed with itself too


@dataclass(frozen=True)
class ComputeResult:
    rates: Mapping[Unit, float]  # operations a second; no "tensor" where there are no tensor cores
    multiprocessors: int
    covered: int  # how many of them ran every unit's kernel
    odd: tuple[OddMultiprocessor, ...] = ()


@dataclass(frozen=True)
class Measurements:
    """Of one subject, each from the last time that its pass ran; None if it never did.

    Wrong data of its own or a failure ends a subject's run. So transfers only ever use memory that has just passed.
    """

    uuid: str
    memory: MemoryResult | None = None
    to_gpu: TransferResult | None = None
    from_gpu: TransferResult | None = None
    compute: ComputeResult | None = None
    peers: tuple[PeerLink, ...] = ()  # only those that CUDA can reach directly
    failure: PassFailure | None = None

    @property
    def ended_early(self) -> bool:
        checked = (self.memory, self.to_gpu, self.from_gpu)
        odd = self.compute and self.compute.odd
        return bool(self.failure or odd or any(each and each.wrong for each in checked))


@dataclass(frozen=True)
class Progress:
    uuid: str
    stage: Stage
    fraction: float  # of that stage


@dataclass(frozen=True)
class OpenContext:
    """A child's context on a subject."""

    pid: int
    bytes: int = 0  # allocated beside the context itself; known once it is steady
    steady: bool = False  # nothing is being allocated or freed
