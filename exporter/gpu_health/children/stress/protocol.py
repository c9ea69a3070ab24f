"""The messages between `qualify` and its child process, one JSON value per line.

The child starts CUDA and sends an empty answer. Then it reads commands, and answers each. A command is a list: first a
`Command`, and then the arguments for the method of that name in `main.Passes`. After `Failed`, the child exits.
"""

from dataclasses import dataclass
from typing import Literal

from typing_extensions import TypedDict  # pydantic needs this version of TypedDict before Python 3.12

from gpu_health.children.stress.measurements import ComputeResult, MemoryResult, TransferResult, WrongData

Command = Literal["open", "memory", "host", "compute", "open_peer", "link"]


@dataclass(frozen=True)
class Answer:
    """The result of a command. Each command sets only the fields that belong to it."""

    held: int = 0  # the bytes of GPU memory that the child has allocated
    memory: MemoryResult | None = None
    to_gpu: TransferResult | None = None
    from_gpu: TransferResult | None = None
    compute: ComputeResult | None = None
    to_peer: TransferResult | None = None
    bad_peer_buffer: WrongData | None = None


class Alive(TypedDict):
    """Shows that the child is still working."""

    kind: Literal["alive"]
    fraction: float  # how much of the current pass is done, from 0 to 1


class Answered(TypedDict):
    kind: Literal["answered"]
    answer: Answer


class Failed(TypedDict):
    kind: Literal["failed"]
    ours: bool  # true if the exporter or its environment caused the failure, and not the GPU
    detail: str
    error: str
    code: int


Message = Alive | Answered | Failed
