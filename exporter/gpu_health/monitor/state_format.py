"""Defines the format of the state file.

A release must be able to open the files of all earlier releases, so give each new field a default value.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

from gpu_health.model.facts import (
    Fault,
    Identity,
    KernelEvent,
    KernelRecord,
    Owner,
    ProbeFailure,
    Proof,
    Trouble,
    XidCount,
    XidHit,
)
from gpu_health.model.qualification import Qualification
from gpu_health.monitor.xid_merger import Sighting

VERSION = 1


@dataclass(frozen=True)
class SavedTenant:
    """A job or pod that was on a GPU when the state was saved."""

    owner: Owner
    since: float
    pids: tuple[int, ...] = ()


@dataclass(frozen=True)
class SavedGpu:
    """What is saved about one GPU for the rest of the boot."""

    identity: Identity
    best: dict[str, float] = field(default_factory=dict)  # the most PCIe lanes and NVLinks that the GPU has had
    # The targets that were in use. If such a target is idle at the next start, its probe waits for `probe.settle`.
    in_use: tuple[str, ...] = ()
    changed_at: float | None = None  # when a process last left the GPU, or a mode last changed
    # The compute and MIG modes as text. It is used only to see whether the modes changed while no daemon ran.
    modes: str = ""
    failing: dict[str, ProbeFailure] = field(default_factory=dict)  # confirmed failures, by target
    failed_at: dict[str, float] = field(default_factory=dict)
    proofs: dict[str, Proof] = field(default_factory=dict)
    numbered_at: float | None = None  # when the GPU was given its index
    tenants: tuple[SavedTenant, ...] = ()
    # The pid of each probe that survived SIGKILL, by target.
    stuck_probes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class SavedErrors:
    """The saved Xid counts and faults of one GPU, or of the node."""

    xids: tuple[XidCount, ...] = ()
    last_xid: int = 0
    faults: tuple[Fault, ...] = ()
    hits: tuple[XidHit, ...] = ()


@dataclass(frozen=True)
class FaultDate:
    """What two clocks say about when a fault of an earlier boot began."""

    unix: float
    latest: float  # the time on this boot's clock if the node had never been down; the fault can't be more recent


@dataclass(frozen=True)
class Card:
    """What is saved about one physical card.

    Unlike the rest of the state, this record survives a reboot. Its times are then moved to the new boot's clock.
    """

    identity: Identity  # the card's identity when it was last seen
    is_seated: bool = True  # whether this is still the last card seen in its slot
    faults: tuple[float, ...] = ()  # when each of the card's recent hardware faults began
    failing_since: float | None = None  # when the latest fault began; None once that fault is over
    is_repaired: bool = False  # whether the card may have been repaired since the latest fault began
    had_fault: bool = False  # whether the card had a fault in this boot
    is_awaited: bool = False  # whether the card had a fault in an earlier boot, and has not been seen since
    # The last `qualify` result of each target. If that result is "can't tell", the last definite result is kept too.
    qualified: tuple[Qualification, ...] = ()
    cleared_through: int = 0  # `clear` has ended the `qualify` results up to this number
    has_recurred: bool = False  # whether `faults` raised `fault_recurring`; they then count however old they are
    fault_dates: tuple[FaultDate, ...] = ()  # for the first of `faults`, which are those of earlier boots


@dataclass(frozen=True)
class Saved:
    """The whole content of the state file."""

    __pydantic_config__ = ConfigDict(allow_inf_nan=False)

    version: Literal[1]
    boot_id: str
    first_start: float
    gpus: tuple[SavedGpu, ...] = ()
    errors: dict[str, SavedErrors] = field(default_factory=dict)  # by PCI address; "" is the node
    kernel_events: dict[KernelEvent, int] = field(default_factory=dict)
    last_kernel_event: dict[KernelEvent, KernelRecord] = field(default_factory=dict)
    notes: tuple[KernelRecord, ...] = ()
    driver_loaded_at: float = 0
    cards: tuple[Card, ...] = ()
    unix_offset: float = 0  # the wall clock minus the monotonic clock
    driver_version: str = ""  # saved so that `bundle` knows the version even while the driver hangs
    url: str = ""  # the daemon's URL, for users who have no permission to read the history file
    # When each condition began. The first key is the GPU, MIG instance or node, and the second key is the reason.
    began: dict[str, dict[str, float]] = field(default_factory=dict)
    hangs: dict[str, Trouble] = field(default_factory=dict)  # by PCI address; "" is the node
    # The fields below are saved along with any other change, but a change in them alone does not cause a write.
    saved_at: float = field(default=0, compare=False)
    kmsg_position: int = field(default=-1, compare=False)
    kmsg_stamp: float | None = field(default=None, compare=False)
    unpaired: tuple[Sighting, ...] = field(default=(), compare=False)


_FORMAT = TypeAdapter(Saved)


def encode(saved: Saved) -> bytes:
    return _FORMAT.dump_json(saved) + b"\n"


def decode(data: bytes) -> Saved:
    """Parses a state file. Raises ValueError, with the reason, if the content is not valid."""
    try:
        return _FORMAT.validate_json(data)
    except ValidationError as errors:
        first = errors.errors()[0]
        if first["loc"] == ("version",) and first["type"] == "literal_error":
            raise ValueError(f"the file's format version is {json.dumps(first['input'])[:20]}, not {VERSION}") from None
        raise ValueError(": ".join([*map(str, first["loc"]), first["msg"]])) from None
