"""The messages that a probe sends to its parent: one `Message` per line, as a JSON object whose first key is "kind".

After `Listed`, the probe waits for a CUDA device number on its standard input, and only then creates a context. The
probe imports this module only for type checking, so that it starts quickly.
"""

from typing import Literal

from typing_extensions import TypedDict  # pydantic needs this version of TypedDict before Python 3.12

from gpu_health.model.facts import Phase


class Device(TypedDict):
    uuid: str  # 32 hex digits
    mode: int  # the compute mode


class PhaseBegan(TypedDict):
    kind: Literal["phase"]
    at: float  # on the monotonic clock, which parent and child share
    phase: Phase


class Library(TypedDict):
    """Reports which CUDA library file the probe has loaded."""

    kind: Literal["library"]
    path: str


class Listed(TypedDict):
    """Reports the devices that CUDA lists, in CUDA's order."""

    kind: Literal["listed"]
    at: float
    devices: list[Device]


class Passed(TypedDict):
    kind: Literal["passed"]
    at: float


class Failed(TypedDict):
    """Reports that CUDA gave an error, or that the GPU computed a wrong result."""

    kind: Literal["failed"]
    at: float
    error: str
    code: int
    detail: str


class Obstacle(TypedDict):
    """Reports that the probe can't run, through no fault of the GPU."""

    kind: Literal["obstacle"]
    at: float
    error: Literal["no_library", "not_started"]
    detail: str


Message = PhaseBegan | Library | Listed | Passed | Failed | Obstacle
