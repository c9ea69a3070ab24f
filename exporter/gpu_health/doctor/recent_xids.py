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
    nearby_warning: int | None = None  # a warning Xid that the same GPU had at about the same time

    @property
    def blame(self) -> xids.Blame:
        blame = xids.blame(self.hit.xid, self.hit.severity)
        return "either" if blame == "program" and self.nearby_warning else blame

    def __str__(self) -> str:
        owner = describe_owner(vars(self.hit.owner))
        what = f"{self.gpu} had Xid {self.hit.xid} ({xids.summary(self.hit.xid)}) {duration(max(1, self.age))} ago"
        what = f"{what}, while running {owner}" if owner else what
        return f"{what}. The GPU also had the warning Xid {self.nearby_warning}" if self.nearby_warning else what


def of(gpus: Iterable[Gpu], unix: float) -> list[RecentXid]:
    """Returns the recent Xids of these GPUs, newest first."""
    found = (
        RecentXid(gpu.identity, hit, unix - hit.unix, _nearby_warning(hit, gpu)) for gpu in gpus for hit in gpu.xid_hits
    )
    return sorted((xid for xid in found if xid.age < SHOWN_FOR), key=lambda xid: xid.age)


def _nearby_warning(hit: XidHit, gpu: Gpu) -> int | None:
    """Returns a warning Xid that casts doubt on an Xid for which the program would otherwise be blamed."""
    if xids.blame(hit.xid, hit.severity) != "program":
        return None
    nearby = (other for other in gpu.xid_hits if abs(other.unix - hit.unix) < FRESH_FOR)
    return next((other.xid for other in nearby if xids.casts_doubt(other.severity)), None)


def likeliest(recent: Iterable[RecentXid], within: float) -> RecentXid | None:
    """Returns the Xid of the last `within` seconds that most likely made a job fail."""
    found = [xid for xid in recent if xid.blame in _ORDER and xid.age < within]
    return min(found, key=lambda xid: _ORDER.index(xid.blame), default=None)
