"""Entries on their way to the disk. Repeats are folded here, so that a storm costs one row and no memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from gpu_health.history.entries import Entry, Gap, WatchedPeriod
from gpu_health.model.facts import Identity

MAX_PENDING = 2000  # only a disk that can't be written lets this many wait
_MAX_RUNS = 512
HEARTBEAT = 60.0  # so a daemon that was killed seems to have stopped at most this much earlier


@dataclass(eq=False)
class RepeatedEntry:
    """An entry and its repeats."""

    key: str
    entry: Entry
    count: int
    last_unix: float | None
    last_at: float = 0


class PendingEntries:
    def __init__(self, prefix: str) -> None:
        """The prefix makes this process's keys differ from those of every other."""
        self._keys = (f"{prefix}{number}" for number in itertools.count())
        self._runs: dict[Hashable, RepeatedEntry] = {}  # that a repeat may still join
        self._unwritten: dict[str, RepeatedEntry] = {}
        self._named: dict[str, Identity] = {}
        self._watches: dict[str, WatchedPeriod] = {}
        self._watch: WatchedPeriod | None = None
        self._heartbeat_at = 0.0

    @property
    def is_full(self) -> bool:
        return len(self._unwritten) >= MAX_PENDING

    def __bool__(self) -> bool:
        return bool(self._unwritten or self._named or self._watches)

    def add(self, entry: Entry, key: str = "") -> RepeatedEntry:
        """An entry that has a key of its own is stored once, however often it is added."""
        run = RepeatedEntry(key or next(self._keys), entry, entry.count, entry.last_unix)
        if self.is_full and entry.finding == "hardware":
            routine = (other for other in self._unwritten.values() if other.entry.kind in ("state", "probe", "kernel"))
            if spare := next(routine, None):
                del self._unwritten[spare.key]
        if not self.is_full or (entry.kind == "xid" and len(self._unwritten) < 2 * MAX_PENDING):
            self._unwritten[run.key] = run
        return run

    def repeat(self, likeness: Hashable, within: float, at: float, unix: float, times: int = 1) -> RepeatedEntry | None:
        """Counts more of an entry like that, if there was one that recently."""
        run = self._runs.get(likeness)
        if run is None or abs(at - run.last_at) > within:
            return None
        run.count, run.last_unix, run.last_at = run.count + times, unix, at
        self._unwritten[run.key] = run
        return run

    def begin(self, likeness: Hashable, entry: Entry, at: float) -> RepeatedEntry:
        """Adds an entry that repeats may join."""
        self._runs.pop(likeness, None)
        run = self._runs[likeness] = self.add(entry)
        run.last_at = at
        if len(self._runs) > _MAX_RUNS:
            del self._runs[next(iter(self._runs))]
        return run

    def amend(self, run: RepeatedEntry, entry: Entry, count: int) -> None:
        run.entry, run.count = entry, count
        self._unwritten[run.key] = run
        if not count:
            self._runs = {likeness: other for likeness, other in self._runs.items() if other is not run}

    def count(self, is_alike: Callable[[Entry], bool]) -> int:
        return sum(run.count for run in self._unwritten.values() if is_alike(run.entry))

    def discount(self, is_alike: Callable[[Entry], bool], count: int) -> None:
        """Takes the first so many off the entries that wait."""
        for run in self._unwritten.values():
            if is_alike(run.entry):
                taken = min(count, run.count)
                run.count, count = run.count - taken, count - taken

    def name(self, card: Identity) -> None:
        """This boot's entries for that slot were about this card."""
        self._named[card.address] = card

    def end_runs(self) -> None:
        self._runs.clear()

    def forget_watches(self) -> None:
        self._watch, self._watches = None, {}

    def watch(self, gap: Gap | None, now: float, unix: float) -> None:
        """Notes that we are watching, or why we are not."""
        if not (watch := self._watch):
            if gap:
                return
            watch = WatchedPeriod(next(self._keys), unix, unix)
        elif not gap and now < self._heartbeat_at + HEARTBEAT:
            return
        self._watches[watch.key] = watch._replace(until=unix, ended_by=gap)
        self._watch, self._heartbeat_at = None if gap else watch, now

    def take(self) -> TakenEntries:
        taken = TakenEntries(self._unwritten, self._named, self._watches)
        self._unwritten, self._named, self._watches = {}, {}, {}
        return taken

    def put_back(self, taken: TakenEntries) -> None:
        self._unwritten = taken.runs | self._unwritten
        self._named = taken.named | self._named
        self._watches = taken.watches | self._watches


@dataclass
class TakenEntries:
    runs: dict[str, RepeatedEntry]
    named: dict[str, Identity]
    watches: dict[str, WatchedPeriod]

    def entries(self) -> list[tuple[str, Entry]]:
        return [(key, replace(run.entry, count=run.count, last_unix=run.last_unix)) for key, run in self.runs.items()]
