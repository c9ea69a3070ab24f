"""Defines the entries and the other records that the history holds."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from gpu_health.model.facts import Identity, Owner

Kind = Literal["xid", "kernel", "fault", "state", "probe", "repair", "qualify", "job", "prolog"]
# Entries of these kinds tell one job what it met. They say nothing new about a card, so only a job's query shows them.
KINDS_FOR_JOBS: tuple[Kind, ...] = ("job", "prolog")
# What an entry means for a job that it is tied to. The file stores the finding's position in this list.
Finding = Literal["nothing", "unclear", "own_code", "hardware", "unknown"]
FINDINGS: tuple[Finding, ...] = get_args(Finding)
# The findings from the weakest to the strongest. A job's finding is the strongest finding among its entries, so the
# job's own code is blamed only if nothing else can be the cause.
FINDINGS_BY_WEIGHT: tuple[Finding, ...] = ("nothing", "unknown", "own_code", "unclear", "hardware")
# The column `severity` holds an Xid's severity. For a change of conditions, it holds one of these two words.
UNFIT, FIT = "unfit", "fit"
# The reasons why the daemon was not watching for a time.
Gap = Literal["not_started", "damaged", "dropped", "stopped", "reboot", "paused", "no_source", "unwritten"]
# The reasons why a finding is "unknown". The last is given by a command that asks many nodes.
UnknownReason = Literal[Gap, "never_seen", "unseen_gpu", "hidden", "no_answer"]
OWNER_KEYS = ("slurm_job", "pod_uid", "pod_namespace", "pod_name")

# Matches a process name in a kernel line. A name has at most 15 characters, and may itself contain the comma or the
# quote that normally ends the name.
_NAMES = re.compile(r"(?<=name=)(?:.{0,15}(?=, |$)|[^,]*)|(?<=client ').{0,15}(?=')", re.DOTALL)


def without_names(line: str) -> str:
    """Returns a kernel line with the process name removed."""
    return _NAMES.sub("", line)


@dataclass(frozen=True)
class Entry:
    """One event in the history, with its repeats."""

    kind: Kind
    unix: float
    summary: str
    gpu: Identity = field(default_factory=Identity)  # empty for the node
    # True if NVML has not identified the card in this boot, so `gpu` is the last card that was seen in the slot.
    is_guess: bool = False
    detail: str = ""
    has_names: bool = False  # whether `detail` names a user or a process
    reason: str = ""
    # Whether the condition in `reason` makes the GPU or node unfit. It is None if the entry is not about a condition.
    makes_unfit: bool | None = None
    xid: int | None = None
    severity: str = ""
    pid: int | None = None
    line: str = ""  # the unchanged line from the kernel log
    owners: tuple[Owner, ...] = ()
    finding: Finding = "nothing"
    # The card's error counters just before a fault, or the speeds that `qualify` measured.
    counters: Mapping[str, float] = field(default_factory=dict)
    count: int = 1
    last_unix: float | None = None
    boot_id: str = ""  # empty for the current boot


class WatchedPeriod(NamedTuple):
    """A period in which the daemon was watching the node."""

    key: str
    began: float
    until: float
    ended_by: Gap | None = None
    began_at: float = 0  # the same times on the monotonic clock
    until_at: float = 0


class JobStay(NamedTuple):
    """The time that a job or pod spent on the node's GPUs."""

    key: str
    owner: Owner
    sluid: str
    began: float
    until: float | None  # None if the end has not been seen
    unix_offset: float = 0  # the wall clock minus the monotonic clock


@dataclass
class BootProgress:
    """How far the history has got in recording the events of one boot.

    This is written in the same transaction as the entries, so that a restarted daemon can tell which events are new.
    """

    # For each Xid counter in the state file, how many of the counted Xids the history already has.
    xids: dict[str, int] = field(default_factory=dict)
    kmsg_position: int = -1
    states: dict[str, tuple[str, list[str]]] = field(default_factory=dict)  # each GPU's state and reasons
    faults: dict[str, float] = field(default_factory=dict)  # for each GPU and reason, when the last fault began
    # The names of the events in the Slurm hooks' log that are recorded. The log outlasts a boot, so each boot takes
    # this list over from the boots before it.
    incidents: list[str] = field(default_factory=list)


class Batch(NamedTuple):
    """The data that one transaction writes. Writing the same batch again changes nothing."""

    boot_id: str
    # Each entry comes with its key. An entry with a count of 0 deletes the stored entry that has the same key.
    entries: Sequence[tuple[str, Entry]] = ()
    named: Sequence[Identity] = ()  # the cards that NVML has identified since the last batch
    watches: Sequence[WatchedPeriod] = ()
    progress: Mapping[str, str] = {}  # as JSON, by boot id
    cards: str = ""  # a copy of the state file's record of the cards
    stays: Sequence[JobStay] = ()
    follows_damage: bool = False  # whether the file replaces a damaged file that was set aside
