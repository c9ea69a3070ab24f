"""What the child and its parent say to each other, one JSON value a line.

The child starts CUDA and answers. Then it takes commands, each a list of a `Command` and the arguments of the method
of that name in `main.Passes`, and answers each. A failure is its last word.
"""

from dataclasses import dataclass
from typing import Literal

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from gpu_health.children.stress.measurements import ComputeResult, MemoryResult, TransferResult, WrongData

Command = Literal["open", "memory", "host", "compute", "open_peer", "link"]


@dataclass(frozen=True)
class Answer:
    """Each command fills in its own part."""

    held: int = 0  # bytes
    memory: MemoryResult | None = None
    to_gpu: TransferResult | None = None
    from_gpu: TransferResult | None = None
    compute: ComputeResult | None = None
    to_peer: TransferResult | None = None
    bad_peer_buffer: WrongData | None = None


class Alive(TypedDict):
    kind: Literal["alive"]
    fraction: float


class Answered(TypedDict):
    kind: Literal["answered"]
    answer: Answer


class Failed(TypedDict):
    kind: Literal["failed"]
    ours: bool
    detail: str
    error: str
    code: int


Message = Alive | Answered | Failed
