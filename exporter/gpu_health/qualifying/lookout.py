"""Has a job come to a GPU that we are testing?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpu_health.model.facts import MIB, Usage
from gpu_health.model.measurements import Holding
from gpu_health.verdict.qualify_guard import LARGEST_CONTEXT, described

_DRIFT = 128 * MIB  # less than a job's context, and more than ours grows by when it launches kernels
_DRIFT_BESIDE_A_LIST = 448 * MIB  # where every job is listed, memory alone needs to say more to end a run
_PAGE_TABLES = 1 / 512  # of what is allocated, with the smallest pages


class Sight(NamedTuple):
    """How much this process can see."""

    lists_every_process: bool
    pids_are_the_drivers: bool
    unified_memory: bool = False


class Footprint(NamedTuple):
    """What our own children have in one GPU's or GPU instance's memory."""

    pids: frozenset[int] = frozenset()
    contexts: int = 0
    held: int | None = 0  # bytes, besides the contexts themselves; None while that changes

    @classmethod
    def of(cls, holdings: Sequence[Holding]) -> Footprint:
        held = sum(each.bytes for each in holdings) if all(each.steady for each in holdings) else None
        return cls(frozenset(each.pid for each in holdings), len(holdings), held)

    @classmethod
    def over(cls, moments: Sequence[Footprint]) -> Footprint:
        """The most that a poll could have seen, if it was made at any of those moments."""
        return cls(
            frozenset().union(*(moment.pids for moment in moments)),
            max(moment.contexts for moment in moments),
            moments[0].held if len(set(moments)) == 1 else None,
        )


class Lookout:
    """Tells a job from our own children, by the process list and, since that can be blind, by the memory in use.

    The usages that it is given are of the targets that share one memory.
    """

    def __init__(self, idle: Usage, sight: Sight, of_its_like: dict[int, int] | None = None) -> None:
        """Like GPUs share `of_its_like`: by the number of contexts, the least that they took on any, in any round."""
        self._of_its_like = {} if of_its_like is None or idle.other_probe else of_its_like
        list_says_all = sight.lists_every_process and idle.processes is not None
        # Where the host manages the memory, its page cache comes and goes there.
        self._idle_used = idle.memory.used if idle.memory and not (list_says_all and sight.unified_memory) else None
        self._drift = _DRIFT_BESIDE_A_LIST if list_says_all else _DRIFT
        self._pids_are_the_drivers = sight.pids_are_the_drivers
        self._overheads: dict[frozenset[int], int] = {}  # the least that those children's contexts were seen to take

    def listed_newcomer(self, usages: Sequence[Usage], ours: Footprint) -> str:
        """Who has come; empty if nobody has."""
        processes = {process.pid: process for usage in usages for process in usage.processes or ()}
        strangers = [process for pid, process in processes.items() if pid not in ours.pids]
        # From another pid namespace, each of our contexts may be listed under a number that we don't know.
        unmatched = 0 if self._pids_are_the_drivers else max(0, ours.contexts - len(ours.pids & processes.keys()))
        if len(strangers) <= unmatched:
            return ""
        return "another process" if unmatched else described(strangers)

    def has_unseen_newcomer(self, usages: Sequence[Usage], ours: Footprint, is_usual: bool = False) -> bool:
        """A job that came while we allocated looks like a part of our context, but for what that takes elsewhere."""
        memory = usages[0].memory
        if self._idle_used is None or ours.held is None or not memory or any(usage.other_probe for usage in usages):
            return False
        overhead = memory.used - self._idle_used - ours.held
        if overhead < -self._drift:  # memory that counts only once it is touched, or a child that is dying
            return False
        expected = max(0, min(overhead, self._overheads.get(ours.pids, ours.contexts * LARGEST_CONTEXT)))
        least = min(expected, self._of_its_like.get(ours.contexts, expected)) if is_usual else expected
        if is_usual and ours.pids not in self._overheads:  # a later reading may be of a context that is half freed
            self._of_its_like[ours.contexts] = least
        self._overheads[ours.pids] = expected = least
        return overhead > expected + self._drift + ours.held * _PAGE_TABLES
