"""Holds the entries that are not yet written. Repeats are merged, so a flood of one error takes only one row."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from gpu_health.history.entries import Entry, Gap, JobStay, WatchedPeriod
from gpu_health.model.facts import Identity

# The usual limit on the entries that wait to be written. It is reached only if the disk can't be written.
MAX_PENDING = 2000
_MAX_RUNS = 512  # the most entries that can still receive repeats
# Every this many seconds, the daemon records that it is still watching. So if the daemon is killed, the history shows
# it as stopped at most this many seconds too early.
HEARTBEAT = 60.0


@dataclass(eq=False)
class RepeatedEntry:
    """An entry and its repeats."""

    key: str
    entry: Entry
    count: int
    last_unix: float | None
    last_at: float = 0


class PendingEntries:
    """The entries, identified cards, stays and watched periods that wait to be written."""

    def __init__(self, prefix: str) -> None:
        """`prefix` starts each entry's key, so that the keys differ from those of every other process."""
        self._keys = (f"{prefix}{number}" for number in itertools.count())
        self._runs: dict[Hashable, RepeatedEntry] = {}  # the entries that can still receive repeats
        self._unwritten: dict[str, RepeatedEntry] = {}
        self._named: dict[str, Identity] = {}
        self._watches: dict[str, WatchedPeriod] = {}
        self._stays: dict[str, JobStay] = {}
        self._watch: WatchedPeriod | None = None
        self._heartbeat_at = 0.0
        self._has_lost_something = False  # whether an entry or its owners were left out since the last call of `watch`

    @property
    def is_full(self) -> bool:
        return len(self._unwritten) >= MAX_PENDING

    def __bool__(self) -> bool:
        return bool(self._unwritten or self._named or self._watches or self._stays)

    def add(self, entry: Entry, key: str = "") -> RepeatedEntry:
        """Adds an entry. If `key` is given, the entry is stored only once, however often it is added.

        When too many entries wait, only Xids and hardware faults are added. A fault then replaces a routine entry.
        """
        run = RepeatedEntry(key or next(self._keys), entry, entry.count, entry.last_unix)
        if self.is_full and entry.finding == "hardware":
            routine = (other for other in self._unwritten.values() if other.entry.kind in ("state", "probe", "kernel"))
            if spare := next(routine, None):
                del self._unwritten[spare.key]
        self._has_lost_something |= self.is_full
        if not self.is_full or (entry.kind == "xid" and len(self._unwritten) < 2 * MAX_PENDING):
            self._unwritten[run.key] = run
        return run

    def repeat(
        self, repeat_key: Hashable, within: float, at: float, unix: float, times: int = 1
    ) -> RepeatedEntry | None:
        """Adds repeats to the entry that has this `repeat_key`, and returns the entry.

        Returns None if there is no such entry, or if its last occurrence was more than `within` seconds ago.
        """
        run = self._runs.get(repeat_key)
        if run is None or abs(at - run.last_at) > within:
            return None
        run.count, run.last_unix, run.last_at = run.count + times, unix, at
        self._unwritten[run.key] = run
        return run

    def begin(self, repeat_key: Hashable, entry: Entry, at: float) -> RepeatedEntry:
        """Adds an entry that later repeats with the same `repeat_key` can be added to."""
        self._runs.pop(repeat_key, None)
        run = self._runs[repeat_key] = self.add(entry)
        run.last_at = at
        if len(self._runs) > _MAX_RUNS:
            del self._runs[next(iter(self._runs))]
        return run

    def amend(self, run: RepeatedEntry, entry: Entry, count: int) -> None:
        """Changes an entry that was added earlier. A count of 0 deletes the entry."""
        run.entry, run.count = entry, count
        self._unwritten[run.key] = run
        if not count:
            self._runs = {repeat_key: other for repeat_key, other in self._runs.items() if other is not run}

    def count(self, matches: Callable[[Entry], bool]) -> int:
        """Returns the total count of the unwritten entries that match."""
        return sum(run.count for run in self._unwritten.values() if matches(run.entry))

    def subtract(self, matches: Callable[[Entry], bool], count: int) -> None:
        """Subtracts `count` occurrences from the unwritten entries that match, starting with the oldest."""
        for run in self._unwritten.values():
            if matches(run.entry):
                taken = min(count, run.count)
                run.count, count = run.count - taken, count - taken

    def name(self, card: Identity) -> None:
        """Notes which card is in a slot, so that this boot's entries which only guessed the card are corrected."""
        self._named[card.address] = card

    def stay(self, stay: JobStay) -> None:
        """Adds or changes a stay. A job whose stay is lost gets the finding "unknown", so new stays may be left out."""
        if stay.key in self._stays or len(self._stays) < MAX_PENDING:
            self._stays[stay.key] = stay

    def stop_merging_repeats(self) -> None:
        """Stops adding repeats to the existing entries, so that the next event starts a new entry."""
        self._runs.clear()

    def forget_watches(self) -> None:
        self._watch, self._watches = None, {}

    def watch(self, gap: Gap | None, now: float, unix: float) -> None:
        """Notes that the daemon is watching now or, if `gap` is given, why it is not."""
        if self._has_lost_something or self.is_full:
            gap, self._has_lost_something = gap or "unwritten", False
        if not (watch := self._watch):
            if gap:
                return
            watch = WatchedPeriod(next(self._keys), unix, unix, began_at=now)
        elif not gap and now < self._heartbeat_at + HEARTBEAT:
            return
        self._watches[watch.key] = watch._replace(until=unix, ended_by=gap, until_at=now)
        self._watch, self._heartbeat_at = None if gap else watch, now

    def take(self) -> TakenEntries:
        """Removes and returns everything that waits, for a write."""
        taken = TakenEntries(self._unwritten, self._named, self._watches, self._stays)
        self._unwritten, self._named, self._watches, self._stays = {}, {}, {}, {}
        return taken

    def put_back(self, taken: TakenEntries) -> None:
        """Takes back what `take` returned, after the write has failed."""
        self._unwritten = taken.runs | self._unwritten
        self._named = taken.named | self._named
        self._watches = taken.watches | self._watches
        self._stays = taken.stays | self._stays


@dataclass
class TakenEntries:
    """The pending data that one write has taken."""

    runs: dict[str, RepeatedEntry]
    named: dict[str, Identity]
    watches: dict[str, WatchedPeriod]
    stays: dict[str, JobStay]

    def entries(self) -> list[tuple[str, Entry]]:
        return [(key, replace(run.entry, count=run.count, last_unix=run.last_unix)) for key, run in self.runs.items()]
