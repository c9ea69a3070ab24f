"""Decides when the next snapshot is taken: soon after a change, but never so often that scrapes have to wait."""

from __future__ import annotations

import asyncio
import time

AT_ONCE = 0.005
# The limits of the time between snapshots. Between these limits, the time grows with the cost of a snapshot.
_SHORTEST_GAP, _LONGEST_GAP = 0.05, 0.5
# If a snapshot is overdue by this many seconds, this process must have been stopped for a while, as by SIGSTOP.
_STOPPED = 2.0


class SnapshotTimer:
    """A timer that says when the next snapshot is due."""

    def __init__(self) -> None:
        self.is_quiet = False  # whether nothing has changed since the last snapshot began
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._not_before = self._awake_since = 0.0

    def changed(self, within: float) -> None:
        """Asks for a snapshot in `within` seconds, or later if the last snapshot was too recent."""
        self.is_quiet = False
        self.set_alarm(max(time.monotonic() + within, self._not_before))

    def set_alarm(self, when: float) -> None:
        """Makes a snapshot due at `when`, unless a snapshot is already due earlier."""
        if self._timer and self._timer.when() <= when:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_at(when, self._due.set)

    def awake_since(self) -> float:
        """Returns when this process last resumed after being stopped, or 0 if it was never stopped."""
        now = time.monotonic()
        return now if self._timer and now - self._timer.when() > _STOPPED else self._awake_since

    async def until_due(self) -> None:
        await self._due.wait()

    def snapshot_begins(self) -> None:
        self._awake_since = self.awake_since()
        if self._timer:
            self._timer.cancel()
        self._timer, self.is_quiet = None, True
        self._due.clear()

    def note_snapshot_cost(self, seconds: float) -> None:
        """Sets the least time until the next snapshot, from the CPU time that the last snapshot took."""
        self._not_before = time.monotonic() + min(_LONGEST_GAP, max(_SHORTEST_GAP, 4 * seconds))
