"""What a probe says to its parent: one `Message` a line, as JSON that starts with the kind.

After `Listed` it waits for a CUDA ordinal on its standard input, and only then makes a context.
The probe imports this module only for type checking, so that it starts quickly.
"""

from typing import Literal

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from gpu_health.model.facts import Phase


class Device(TypedDict):
    uuid: str  # 32 hex digits
    mode: int


class PhaseBegan(TypedDict):
    kind: Literal["phase"]
    at: float  # on the monotonic clock, which parent and child share
    phase: Phase


class Library(TypedDict):
    kind: Literal["library"]
    path: str


class Listed(TypedDict):
    kind: Literal["listed"]
    at: float
    devices: list[Device]


class Passed(TypedDict):
    kind: Literal["passed"]
    at: float


class Failed(TypedDict):
    """CUDA gave an error, or the GPU a wrong result."""

    kind: Literal["failed"]
    at: float
    error: str
    code: int
    detail: str


class Obstacle(TypedDict):
    """The probe can't do its work, through no fault of the GPU."""

    kind: Literal["obstacle"]
    at: float
    error: Literal["no_library", "not_started"]
    detail: str


Message = PhaseBegan | Library | Listed | Passed | Failed | Obstacle
