"""Recognises an NVML event and a kernel record that report the same Xid, so that the error is counted once."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

MERGE_WINDOW = 5.0  # the most seconds between two reports of the same error
# Reports that are this close together are stored as one run, so that a flood of Xids takes little memory.
_RUN = 0.05
_MAX_RUNS = 256

Channel = Literal["nvml", "kernel"]
# The seconds for which an unpaired report is kept. Kernel records are kept longer than NVML events, because the
# matching event can wait in the driver's queue for as long as the worker is delayed.
_KEPT_FOR: dict[Channel, float] = {"nvml": 2 * MERGE_WINDOW, "kernel": 600}


class Sighting(NamedTuple):
    """A report of an Xid, from NVML or from the kernel log."""

    address: str
    xid: int
    channel: Channel
    at: float
    times: int = 1
    delay: float = 0  # the error may have happened up to this many seconds before `at`


class XidMerger:
    """Pairs each report of an Xid with at most one report from the other channel: NVML or the kernel log."""

    def __init__(self) -> None:
        self._unpaired: dict[tuple[str, int, Channel], deque[Sighting]] = {}

    def is_new(self, sighting: Sighting) -> bool:
        """Takes in a report, and returns whether it is a new error that the other channel has not reported."""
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
        """Says whether an NVML event still waits for its kernel record. If not, every kernel record is a new error."""
        return bool(self._unpaired.get((address, xid, "nvml")))

    def keep(self, sighting: Sighting) -> None:
        """Stores a report, so that a later report from the other channel can be paired with it."""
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
