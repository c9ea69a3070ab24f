"""Tells when an NVML event and a kernel record are the same error."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

MERGE_WINDOW = 5.0
_RUN = 0.05  # sightings this close together are kept as one run, so a storm takes no memory
_MAX_RUNS = 256

Channel = Literal["nvml", "kernel"]
# An event can wait in the driver's queue for as long as the worker is held up, so its record waits for it.
_KEPT_FOR: dict[Channel, float] = {"nvml": 2 * MERGE_WINDOW, "kernel": 600}


class Sighting(NamedTuple):
    address: str
    xid: int
    channel: Channel
    at: float
    times: int = 1
    delay: float = 0  # it may have happened this long before we heard of it


class XidMerger:
    """Pairs each sighting with at most one from the other channel."""

    def __init__(self) -> None:
        self._unpaired: dict[tuple[str, int, Channel], deque[Sighting]] = {}

    def is_new(self, sighting: Sighting) -> bool:
        address, xid, channel, at, _, delay = sighting
        others = self._unpaired.get((address, xid, "nvml" if channel == "kernel" else "kernel"), deque())
        place = bisect.bisect_left(others, at - delay - MERGE_WINDOW, key=lambda other: other.at)
        if place == len(others) or others[place].at - others[place].delay > at + MERGE_WINDOW:
            self.keep(sighting)
            return True
        if (twin := others[place]).times > 1:
            others[place] = twin._replace(times=twin.times - 1)
        else:
            del others[place]
        return False

    def awaits_record(self, address: str, xid: int) -> bool:
        """If not, any number of records are new."""
        return bool(self._unpaired.get((address, xid, "nvml")))

    def keep(self, sighting: Sighting) -> None:
        own = self._unpaired.setdefault(sighting[:3], deque(maxlen=_MAX_RUNS))
        if own and 0 <= sighting.at - own[-1].at < _RUN:
            own[-1] = own[-1]._replace(times=own[-1].times + sighting.times)
        else:
            own.append(sighting)

    def forget_old(self, now: float) -> None:
        for (_, _, channel), runs in self._unpaired.items():
            while runs and runs[0].at < now - _KEPT_FOR[channel]:
                runs.popleft()
        self._unpaired = {key: runs for key, runs in self._unpaired.items() if runs}

    def __iter__(self) -> Iterator[Sighting]:
        return (run for runs in self._unpaired.values() for run in runs)
