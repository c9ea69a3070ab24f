"""The messages between the worker and the daemon. All times are on the monotonic clock, which both processes share.

The worker gets `Options` as its only argument. It reads one `Request` per line from its standard input, as JSON. It
writes one `Message` per line, as a JSON object whose first key is "kind" and whose second is "index", if it has one.

The worker imports this module only for type checking, so that it does not have to load pydantic.
"""

from typing import Annotated, Literal

from pydantic import Field
from typing_extensions import NotRequired, TypedDict  # pydantic needs these before Python 3.12

from gpu_health.model.facts import MAX_GPUS
from gpu_health.model.reading_keys import ReadingKey

Index = Annotated[int, Field(ge=0, lt=MAX_GPUS)]
Size = Annotated[int, Field(ge=0, lt=2**64)]
Pid = Annotated[int, Field(gt=0, lt=2**32)]
# Identifies a thread's work: "node" counts the GPUs, "events" waits for Xid events, and an index reads that GPU.
Subject = Literal["node", "events"] | Index


class Options(TypedDict):
    """The settings that the daemon gives to a new worker."""

    interval: float
    timeout: float
    left_out: list[tuple[Subject, float]]  # each subject that crashed an earlier worker, and when it may run again
    suspects: list[int]  # GPUs that hung or crashed an earlier worker
    take_turns_until: float  # until this time, the threads call NVML one at a time (see `messages.QueryTurns`)
    longest_turn: float  # seconds after which the next thread stops waiting for a turn to end
    follows_scrapes: bool  # if false, every poll also takes the readings that only a scrape needs
    # If true, the polls themselves take the slow error counters, so that the first poll and each extra poll have fresh
    # values of them. The other slow readings are not taken.
    polls_slow_counters: NotRequired[bool]


# Requests


class Look(TypedDict):
    """Asks the worker for an extra poll of one GPU right now. The poll takes all readings except the slow ones."""

    kind: Literal["look"]
    index: int


class ScrapeIsDue(TypedDict):
    """Says when the next scrape is expected. The last round of polls before it takes the readings that scrapes need."""

    kind: Literal["scrape"]
    at: float


class Alarm(TypedDict):
    """Says that the driver has reported an error. The next polls of every GPU then take all their readings."""

    kind: Literal["alarm"]


Request = Look | ScrapeIsDue | Alarm


# Parts of messages


class Memory(TypedDict):
    total: Size
    used: Size
    free: Size
    reserved: Size | None


class Usage(TypedDict):
    """The processes, the memory and the compute mode of a GPU or MIG instance."""

    processes: list[tuple[Pid, Size | None]] | None  # each PID with its memory in bytes; None if there is no list
    graphics: list[tuple[Pid, Size | None]]
    memory: Memory | None
    os_managed: bool  # whether the memory is a NUMA node, which Linux uses too
    mode: int | None  # the compute mode


class Instance(TypedDict):
    """One MIG instance, as a poll found it."""

    uuid: str
    profile: str
    gpu_instance: int
    compute_instance: int
    first_slice: int | None
    telemetry: dict[ReadingKey, float]
    usage: Usage


class StuckCall(TypedDict):
    """An NVML call that has not returned within the timeout."""

    subject: Subject
    call: str
    since: float  # when the call began, plus any time for which the worker was stopped
    starting: bool  # whether this is one of the thread's first calls, which may take longer


# Messages about the driver


class Opened(TypedDict):
    """Reports that NVML was initialised, with the versions of the driver and of CUDA."""

    kind: Literal["opened"]
    version: str
    cuda_version: str


class Failed(TypedDict):
    """Reports that opening NVML or counting the GPUs gave an error."""

    kind: Literal["failed"]
    call: str
    code: int
    library: str  # the version of the NVML library if it differs from the driver's, or else empty


class Count(TypedDict):
    """Reports how many GPUs NVML lists."""

    kind: Literal["count"]
    count: Annotated[int, Field(ge=0, le=MAX_GPUS)]


class LibraryReplaced(TypedDict):
    """Reports that a new process would load a different NVML library file than this worker did."""

    kind: Literal["library_replaced"]
    path: str


# Messages about one GPU


class Identity(TypedDict):
    """Identifies the GPU at an index. It is sent before the first poll, and whenever another GPU takes that index."""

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
    """Reports the result of polling one GPU."""

    kind: Literal["poll"]
    index: Index
    began: float
    took: float
    telemetry: dict[ReadingKey, float]
    scraped_at: float  # when the readings on the schedule "scraped" were taken
    erring: list[ReadingKey]  # the readings whose calls gave an error
    mig: bool | None
    mig_pending: bool | None
    instances: list[Instance]
    usage: Usage


class Refused(TypedDict):
    """Reports that a poll ended with an NVML error."""

    kind: Literal["refused"]
    index: Index
    call: str
    code: int


class Xid(TypedDict):
    kind: Literal["xid"]
    address: str
    xid: Size
    earliest: float  # the earliest time at which the Xid can have happened; events can wait in the driver's queue


# Messages about the worker itself


class Heartbeat(TypedDict):
    """Shows that the worker is still running, and lists its stuck calls."""

    kind: Literal["heartbeat"]
    stuck: list[StuckCall]


class EventsStatus(TypedDict):
    kind: Literal["events"]
    problem: str  # why Xid events can't be received, or empty if they can


class Turn(TypedDict):
    """Reports that a thread begins or ends its turn to call NVML."""

    kind: Literal["turn"]
    subject: Subject
    begins: bool


class Bug(TypedDict):
    """Reports that the exporter's own code raised an exception. For a GPU, this message is sent instead of a poll."""

    kind: Literal["bug"]
    subject: Subject
    error: str


Message = (
    Opened | Failed | Count | LibraryReplaced | Identity | Poll | Refused | Xid | Heartbeat | EventsStatus | Turn | Bug
)
