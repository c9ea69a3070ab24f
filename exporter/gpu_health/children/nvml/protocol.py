"""What the worker and the daemon say to each other. Times are on the monotonic clock, which they share.

The worker gets `Options` as its one argument. It reads one `Request` a line from its standard input, as JSON.
It writes one `Message` a line, as JSON that starts with the kind and then, where there is one, the index.

The worker imports this module only for type checking, so that it need not load pydantic.
"""

from typing import Annotated, Literal

from pydantic import Field
from typing_extensions import NotRequired, TypedDict  # pydantic needs these before Python 3.12

from gpu_health.model.facts import MAX_GPUS
from gpu_health.model.reading_keys import ReadingKey

Index = Annotated[int, Field(ge=0, lt=MAX_GPUS)]
Size = Annotated[int, Field(ge=0, lt=2**64)]
Pid = Annotated[int, Field(gt=0, lt=2**32)]
# Whose work a thread does: counting the GPUs, waiting for Xid events, or reading the GPU with that index.
Subject = Literal["node", "events"] | Index


class Options(TypedDict):
    interval: float
    timeout: float
    left_out: list[tuple[Subject, float]]  # what crashed an earlier worker, and when it may run again
    suspects: list[int]  # GPUs that hung or crashed an earlier worker
    take_turns_until: float
    longest_turn: float
    follows_scrapes: bool  # else each poll takes the readings that the daemon takes only for a scrape


# Requests


class Look(TypedDict):
    """Polls that GPU at once, and reads everything."""

    kind: Literal["look"]
    index: int


class ScrapeIsDue(TypedDict):
    """The last round of polls before that time takes the readings that only a scrape needs."""

    kind: Literal["scrape"]
    at: float


class Alarm(TypedDict):
    """The driver has reported an error, so the next polls of every GPU read everything."""

    kind: Literal["alarm"]


Request = Look | ScrapeIsDue | Alarm


# Parts of messages


class Memory(TypedDict):
    total: Size
    used: Size
    free: Size
    reserved: Size | None


class Usage(TypedDict):
    processes: list[tuple[Pid, Size | None]] | None  # None if the driver won't list them
    graphics: list[tuple[Pid, Size | None]]
    memory: Memory | None
    os_managed: bool
    mode: int | None


class Instance(TypedDict):
    uuid: str
    profile: str
    gpu_instance: int
    compute_instance: int
    first_slice: int | None
    telemetry: dict[ReadingKey, float]
    usage: Usage


class StuckCall(TypedDict):
    subject: Subject
    call: str
    since: float  # moved forward by any time for which the worker was stopped
    starting: bool  # a first call, which may take longer


# Messages about the driver


class Opened(TypedDict):
    kind: Literal["opened"]
    version: str
    cuda_version: str


class Failed(TypedDict):
    """Opening NVML or counting the GPUs gave an error."""

    kind: Literal["failed"]
    call: str
    code: int
    library: str  # its version, where that differs from the driver's


class Count(TypedDict):
    kind: Literal["count"]
    count: Annotated[int, Field(ge=0, le=MAX_GPUS)]


class LibraryReplaced(TypedDict):
    """The file that this worker loaded is no longer the one that a new process would load."""

    kind: Literal["library_replaced"]
    path: str


# Messages about one GPU


class Identity(TypedDict):
    """Comes before the GPU's first poll, and whenever the index comes to mean another GPU."""

    kind: Literal["identity"]
    index: Index
    address: Annotated[str, Field(min_length=1)]
    uuid: str
    name: str
    serial: str
    vbios: str
    part_number: NotRequired[str]
    minor: int | None


class Poll(TypedDict):
    kind: Literal["poll"]
    index: Index
    began: float
    took: float
    telemetry: dict[ReadingKey, float]
    scraped_at: float  # when the readings on the schedule "scraped" were taken
    erring: list[ReadingKey]
    mig: bool | None
    mig_pending: bool | None
    instances: list[Instance]
    usage: Usage


class Refused(TypedDict):
    """A poll ended in an NVML error."""

    kind: Literal["refused"]
    index: Index
    call: str
    code: int


class Xid(TypedDict):
    kind: Literal["xid"]
    address: str
    xid: Size
    earliest: float  # it happened no earlier than this; an event can wait in the driver's queue


# Messages about the worker itself


class Heartbeat(TypedDict):
    kind: Literal["heartbeat"]
    stuck: list[StuckCall]


class EventsStatus(TypedDict):
    kind: Literal["events"]
    problem: str  # empty while Xid events can be heard


class Turn(TypedDict):
    kind: Literal["turn"]
    subject: Subject
    begins: bool


class Bug(TypedDict):
    """Our own code raised an exception. A GPU's thread sends this in place of a poll."""

    kind: Literal["bug"]
    subject: Subject
    error: str


Message = (
    Opened | Failed | Count | LibraryReplaced | Identity | Poll | Refused | Xid | Heartbeat | EventsStatus | Turn | Bug
)
