"""The measurements that the passes of `qualify` produce. Whether a GPU passes is decided elsewhere."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# The stages, in the order in which they run. "start" covers cuInit, creating the context and loading the kernels.
Stage = Literal["start", "memory", "host", "compute", "peers"]
Unit = Literal["fp32", "fp64", "bf16", "tensor"]  # the last two are the tensor cores, with BF16 and with half precision
Part = Literal[Unit, "shared_memory"]  # what is tested in each multiprocessor
# The ways in which data gets from one GPU to another: by the driver's copy, by the stores of a kernel on the sender,
# and by the loads of a kernel on the receiver.
PeerPath = Literal["copy_engine", "kernel_stores", "kernel_loads"]
FailureKind = Literal[
    "cuda",  # a call returned an error
    "timeout",  # a call did not return
    "crash",  # the child died in the driver
    "killed",  # another process killed the child
    "ours",  # the GPU is not at fault: the library is missing, a kernel does not load, or the exporter has a bug
]


@dataclass(frozen=True)
class DeviceUnderTest:
    """A whole GPU or a MIG instance that is to be tested."""

    uuid: str  # in the form that CUDA_VISIBLE_DEVICES accepts
    pci_address: str = ""  # in the form that sysfs uses; it lets host transfers use the memory nearest to the card
    memory_cap: int | None = None  # the most bytes to test; set if the GPU shares its memory with the host


@dataclass(frozen=True)
class BadWord:
    """A 64-bit word that held a wrong value.

    CUDA hides physical addresses, so `address` counts bytes from the start of the tested memory.
    """

    address: int
    expected: int
    found: int

    @property
    def bits(self) -> tuple[int, ...]:
        """Returns the positions of the bits that are wrong."""
        return tuple(bit for bit in range(64) if (self.expected ^ self.found) >> bit & 1)


@dataclass(frozen=True)
class WrongData:
    """The wrong words that a check of memory found."""

    count: int  # the number of wrong words in the first check that found any
    first: tuple[BadWord, ...]  # the details of the first few wrong words
    path: PeerPath | None = None  # set only for data that went from one GPU to another


@dataclass(frozen=True)
class PassFailure:
    """The reason why a pass could not finish."""

    stage: Stage
    kind: FailureKind
    detail: str = ""  # the call that failed, or a sentence
    error: str = ""  # CUDA's name for `code`
    code: int = 0

    @property
    def call(self) -> str:
        """Returns the name of the CUDA function that failed, without a suffix such as _v2, or "" for other failures."""
        return self.detail.partition("_v")[0] if self.kind == "cuda" else ""


@dataclass(frozen=True)
class MemoryResult:
    free: int  # the bytes that were free after the test had created its context
    tested: int  # the bytes that were tested
    capped: bool  # whether less memory was tested because the GPU shares it with the host
    rate: float  # the speed of writing and reading the patterns, in bytes per second
    copy_rate: float  # the speed of the driver's copies within the GPU, in bytes read plus written per second
    wrong: WrongData | None = None
    rated: float = 0  # the most bytes per second that the memory's bus carries; 0 if CUDA does not say


@dataclass(frozen=True)
class TransferResult:
    rate: float  # the speed of the copies, in bytes per second
    wrong: WrongData | None = None
    kernel_bytes: int = 0  # between GPUs: the bytes that kernels stored over the link, and also loaded over it


@dataclass(frozen=True)
class PeerLink:
    """The result of copying from one GPU to the GPU `destination`.

    Either `transfer` or `failure` is set. A failure may have been caused by either of the two GPUs.
    """

    destination: str
    transfer: TransferResult | None = None
    failure: PassFailure | None = None


@dataclass(frozen=True)
class OddMultiprocessor:
    """A multiprocessor whose results differ from a known answer, or from those of the other multiprocessors."""

    number: int  # the multiprocessor's number, from the PTX register %smid
    unit: Part
    unsteady: bool  # whether its own results also differed from each other
    all_wrong: bool = False  # whether every multiprocessor that ran the kernel missed the known answer


@dataclass(frozen=True)
class ComputeResult:
    rates: Mapping[Unit, float]  # operations per second for each unit that the GPU and its driver have
    multiprocessors: int
    covered: int  # the number of multiprocessors that ran the kernel of every unit, and that of shared memory
    odd: tuple[OddMultiprocessor, ...] = ()
    known_answers: Mapping[Part, int] = field(default_factory=dict)  # how many were checked for each part
    shared_bytes: int = 0  # the shared memory that each block of threads tested

    @property
    def doubtful_parts(self) -> set[Part]:
        """Returns the wrong parts if a mistake in the test could explain all wrong results, and otherwise nothing.

        Such a mistake makes every multiprocessor wrong. IEEE 754 fixes each bit of the answers of fp32 and fp64. The
        other answers rest on how cards are said to behave, and no real card has confirmed them yet.
        """
        is_doubtful = all(odd.all_wrong and odd.unit not in ("fp32", "fp64") for odd in self.odd)
        return {odd.unit for odd in self.odd} if is_doubtful else set()


@dataclass(frozen=True)
class Measurements:
    """The latest result of each pass on one device. A result is None if its pass never ran.

    Testing of a device stops at the first failure or wrong data, so the transfer passes only use memory that has just
    passed its test. Wrong data in a copy between two GPUs is the exception, and does not stop the testing.
    """

    uuid: str
    memory: MemoryResult | None = None
    to_gpu: TransferResult | None = None
    from_gpu: TransferResult | None = None
    compute: ComputeResult | None = None
    peers: tuple[PeerLink, ...] = ()  # only the GPUs that CUDA can reach directly from this device
    failure: PassFailure | None = None

    @property
    def ended_early(self) -> bool:
        """Says whether a failure or a wrong result stopped the testing of this device."""
        checked = (self.memory, self.to_gpu, self.from_gpu)
        odd = self.compute and self.compute.odd
        return bool(self.failure or odd or any(each and each.wrong for each in checked))


@dataclass(frozen=True)
class Progress:
    uuid: str
    stage: Stage
    fraction: float  # how much of the stage is done, from 0 to 1


@dataclass(frozen=True)
class OpenContext:
    """A CUDA context that a child process has open on a device under test."""

    pid: int
    bytes: int = 0  # the memory allocated in addition to the context itself; known only once `steady` is true
    steady: bool = False  # true while the child is neither allocating nor freeing memory
