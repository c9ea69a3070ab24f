"""When the next snapshot is taken: soon after a change, but never so often that snapshots crowd out scrapes."""

from __future__ import annotations

import asyncio
import time

AT_ONCE = 0.005
_SHORTEST_GAP, _LONGEST_GAP = 0.05, 0.5  # between snapshots; a large node's gap grows with their cost
_STOPPED = 2.0  # an alarm this late means that we were not running


class SnapshotTimer:
    def __init__(self) -> None:
        self.is_quiet = False  # nothing has changed since the last snapshot began
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._not_before = self._awake_since = 0.0

    def changed(self, within: float) -> None:
        self.is_quiet = False
        self.set_alarm(max(time.monotonic() + within, self._not_before))

    def set_alarm(self, when: float) -> None:
        if self._timer and self._timer.when() <= when:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_at(when, self._due.set)

    def awake_since(self) -> float:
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

    def snapshot_cost(self, seconds: float) -> None:
        self._not_before = time.monotonic() + min(_LONGEST_GAP, max(_SHORTEST_GAP, 4 * seconds))
