"""What is said on the daemon's socket: one JSON line in, and one out."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict

from gpu_health.model.facts import Claim
from gpu_health.model.status import Outcome, Status

# A probe takes a while, so the daemon sends this line first. Without it, the caller does the work itself.
ACCEPTED = b"{}\n"


class PausesChanged(TypedDict):
    do: Literal["heed_pauses"]
    gpus: NotRequired[list[str]]  # of the new pause, to be checked


class Clear(TypedDict):
    do: Literal["clear"]
    gpus: list[str]


class Probe(TypedDict):
    do: Literal["probe"]
    gpus: list[str]
    claim: Claim
    deadline: float  # on the monotonic clock


class QualifyChanged(TypedDict):
    """A run has begun or ended, or there are new results. The state folder has the rest."""

    do: Literal["heed_qualify"]


Request = PausesChanged | Clear | Probe | QualifyChanged


class Answer(TypedDict, total=False):
    error: str
    held_by: list[int]  # our children that should have ended, and are stuck in the driver
    cleared: int
    saved: bool
    results: list[int]  # the numbers of the results of qualify among what was cleared
    outcomes: dict[str, Outcome]
    status: Status
