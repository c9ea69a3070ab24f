"""Finds the recent Xids of a user's GPUs, and says whether the hardware or the program caused each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpu_health.common.text import describe_owner, duration
from gpu_health.doctor.observations import Environment
from gpu_health.model import xids
from gpu_health.model.facts import Identity, Owner, XidHit
from gpu_health.model.verdicts import GpuVerdict, Verdict

SHOWN_FOR = 24 * 3600.0
FRESH_FOR = 3600.0  # An Xid this recent is probably why the user runs `doctor`.
# A hardware fault also causes Xids that look like a program's bug, so hardware Xids come first.
_ORDER: tuple[xids.Blame, ...] = ("hardware", "either", "program")


class RecentXid(NamedTuple):
    gpu: Identity
    hit: XidHit
    age: float
    doubt: str = ""  # a sentence that says why the program can't be blamed, although such an Xid is usually its bug
    is_of_another: bool = False  # whether it hit another job, or another user's process

    @property
    def blame(self) -> xids.Blame:
        """Returns who is to blame if the user's job failed then. A bug in someone else's program explains nothing."""
        blame = xids.blame(self.hit.xid, self.hit.severity)
        if blame != "program":
            return blame
        return "either" if self.doubt else "none" if self.is_of_another else blame

    def __str__(self) -> str:
        owner = describe_owner(vars(self.hit.owner))
        what = f"{self.gpu} had Xid {self.hit.xid} ({xids.summary(self.hit.xid)}) {duration(max(1, self.age))} ago"
        what = f"{what}, while running {owner}" if owner else what
        what = f"{what}, which is not this job" if self.is_of_another else what
        return f"{what}. {self.doubt}" if self.doubt else what


def of(verdict: Verdict, seen: Environment, unix: float) -> list[RecentXid]:
    """Returns the recent Xids of the user's GPUs, newest first."""
    found = []
    for gpu in verdict.gpus:
        for hit in gpu.gpu.xid_hits:
            doubt = next(_doubts(hit, gpu, verdict, seen), "")
            found.append(RecentXid(gpu.gpu.identity, hit, unix - hit.unix, doubt, _is_another(hit.owner, seen)))
    return sorted((xid for xid in found if xid.age < SHOWN_FOR), key=lambda xid: xid.age)


def troubles(gpu: GpuVerdict, verdict: Verdict) -> Iterator[str]:
    """Yields a sentence for each condition of the GPU or its node that can make a correct program fail."""
    for name, conditions in ((gpu.gpu.identity, gpu.conditions), ("The node", verdict.conditions)):
        for found in conditions:
            traits = found.traits
            is_of_the_machine = not (traits.users_own or traits.spares_gpus or traits.scope == "doctor")
            if found.effect in ("degraded", "unavailable") and is_of_the_machine:
                yield f"{name} also has {found.reason}"


def _is_another(owner: Owner, seen: Environment) -> bool:
    """Says whether the owner is known to be another job or another user."""
    job = seen.variables.get("SLURM_JOB_ID", "")
    if job and (owner.slurm_job or owner.pod_uid):
        return owner.slurm_job != job
    return bool(owner.user and seen.user and owner.user != seen.user)


def _doubts(hit: XidHit, gpu: GpuVerdict, verdict: Verdict, seen: Environment) -> Iterator[str]:
    """Yields the reasons not to blame the program for an Xid that is usually a program's bug."""
    if xids.blame(hit.xid, hit.severity) != "program":
        return
    nearby = [other for other in gpu.gpu.xid_hits if abs(other.unix - hit.unix) < FRESH_FOR]
    yield from (f"The GPU also had the warning Xid {other.xid}" for other in nearby if xids.casts_doubt(other.severity))
    yield from troubles(gpu, verdict)
    # A GPU that fails gives application Xids to the GPUs that use its memory.
    for peer in (peer for peer in verdict.gpus if peer is not gpu and peer.state == "unavailable"):
        yield from troubles(peer, verdict)
    processes = (gpu.poll.usage.processes or ()) if gpu.poll else ()
    if not (hit.owner.slurm_job or hit.owner.user) and any(_is_another(each.owner, seen) for each in processes):
        yield "Someone else's process uses the GPU too, and may have raised the Xid"


def likeliest(recent: Iterable[RecentXid], within: float) -> RecentXid | None:
    """Returns the Xid of the last `within` seconds that most likely made a job fail."""
    found = [xid for xid in recent if xid.blame in _ORDER and xid.age < within]
    return min(found, key=lambda xid: _ORDER.index(xid.blame), default=None)
