"""What the history holds."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from gpu_health.model.facts import Identity, Owner

Kind = Literal["xid", "kernel", "fault", "state", "probe", "repair", "qualify"]
# What an entry says to a job that it is tied to. The file holds the place in this list.
Finding = Literal["nothing", "unclear", "own_code", "hardware"]
FINDINGS: tuple[Finding, ...] = get_args(Finding)
# The last of these that any of a job's entries has is the job's finding. So a job's own code is blamed only where
# nothing else may be the cause.
FINDINGS_BY_WEIGHT: tuple[Finding, ...] = ("nothing", "own_code", "unclear", "hardware")
# The column `severity` holds an Xid's severity. For a change of conditions, it holds one of these two words.
UNFIT, FIT = "unfit", "fit"
# Why the daemon was not watching.
Gap = Literal["not_started", "dropped", "stopped", "reboot", "paused", "no_source", "unwritten"]
OWNER_KEYS = ("slurm_job", "pod_uid", "pod_namespace", "pod_name")

# A name has at most 15 characters, and they may include the ones that end it.
_NAMES = re.compile(r"(?<=name=)(?:.{0,15}(?=, |$)|[^,]*)|(?<=client ').{0,15}(?=')", re.DOTALL)


def without_names(line: str) -> str:
    """A kernel line, with its process's name blanked."""
    return _NAMES.sub("", line)


@dataclass(frozen=True)
class Entry:
    kind: Kind
    unix: float
    summary: str
    gpu: Identity = field(default_factory=Identity)  # empty for the node
    is_guess: bool = False  # NVML has not named the card in this boot, so this is the last one that the slot held
    detail: str = ""
    has_names: bool = False  # the detail names a user or a process
    reason: str = ""
    makes_unfit: bool | None = None  # of the condition that `reason` names; None if the entry is not about a condition
    xid: int | None = None
    severity: str = ""
    pid: int | None = None
    line: str = ""  # the kernel's, as it wrote it
    owners: tuple[Owner, ...] = ()
    finding: Finding = "nothing"
    counters: Mapping[str, float] = field(default_factory=dict)  # the card's before a fault, or the speeds in qualify
    count: int = 1
    last_unix: float | None = None
    boot_id: str = ""  # if it is not this boot's


class WatchedPeriod(NamedTuple):
    """A stretch of time in which the daemon was watching."""

    key: str
    began: float
    until: float
    ended_by: Gap | None = None


@dataclass
class BootProgress:
    """How much of one boot is in the history. It is written with the entries, so a restart can tell what is new."""

    xids: dict[str, int] = field(default_factory=dict)  # what each of the state file's counters had come to
    kmsg_position: int = -1
    states: dict[str, tuple[str, list[str]]] = field(default_factory=dict)  # each GPU's state and reasons
    faults: dict[str, float] = field(default_factory=dict)  # when each GPU's last fault of each reason began


class Batch(NamedTuple):
    """What is written in one transaction. Writing it twice changes nothing."""

    boot_id: str
    entries: Sequence[tuple[str, Entry]] = ()  # with their keys; a count of 0 takes one back
    named: Sequence[Identity] = ()  # cards that NVML has now named
    watches: Sequence[WatchedPeriod] = ()
    progress: Mapping[str, str] = {}  # as JSON, by boot id
    cards: str = ""  # a copy of the state file's record of the cards
