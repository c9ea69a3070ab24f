"""Finds the recent Xids of a user's GPUs, and says whether the hardware or the program caused each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from gpu_health.common.text import describe_owner, duration
from gpu_health.model import xids
from gpu_health.model.facts import Gpu, Identity, XidHit

SHOWN_FOR = 24 * 3600.0
FRESH_FOR = 3600.0  # An Xid this recent is probably why the user runs `doctor`.
# A hardware fault also causes Xids that look like a program's bug, so hardware Xids come first.
_ORDER: tuple[xids.Blame, ...] = ("hardware", "either", "program")


class RecentXid(NamedTuple):
    gpu: Identity
    hit: XidHit
    age: float

    @property
    def blame(self) -> xids.Blame:
        return xids.blame(self.hit.xid, self.hit.severity)

    def __str__(self) -> str:
        owner = describe_owner(vars(self.hit.owner))
        what = f"{self.gpu} had Xid {self.hit.xid} ({xids.summary(self.hit.xid)}) {duration(max(1, self.age))} ago"
        return f"{what}, while running {owner}" if owner else what


def of(gpus: Iterable[Gpu], unix: float) -> list[RecentXid]:
    """Returns the recent Xids of these GPUs, newest first."""
    found = (RecentXid(gpu.identity, hit, unix - hit.unix) for gpu in gpus for hit in gpu.xid_hits)
    return sorted((xid for xid in found if xid.age < SHOWN_FOR), key=lambda xid: xid.age)


def likeliest(recent: Iterable[RecentXid], within: float) -> RecentXid | None:
    """Returns the Xid of the last `within` seconds that most likely made a job fail."""
    found = [xid for xid in recent if xid.blame in _ORDER and xid.age < within]
    return min(found, key=lambda xid: _ORDER.index(xid.blame), default=None)
