"""Finds the pairs of GPUs whose copies are slow. In many machines, some pairs are slower than others by design."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpu_health.common.text import listed
from gpu_health.qualify import speed
from gpu_health.qualify.model import QualifyTarget, RunResult

# Without NVSwitches, a pair is slow at this share of the next slowest pair, or below. In a cube mesh, a pair with one
# NVLink has half the speed of a pair with two.
_SLOW_WITHOUT_SWITCHES = 0.4


class _Copy(NamedTuple):
    source: QualifyTarget
    destination: QualifyTarget
    rate: float

    @property
    def ends(self) -> set[str]:
        return {self.source.uuid, self.destination.uuid}

    @property
    def is_switched(self) -> bool:
        return self.source.is_on_switches and self.destination.is_on_switches


def why_slow(healthy: Sequence[QualifyTarget], run: RunResult) -> dict[str, str]:
    """Returns a message for each GPU that may be the cause of slow copies, by its UUID.

    If one end of a slow pair is slow with other peers too, and the other end is not, only the first end is named.
    """
    slow = list(_slow_copies(healthy, run))
    partners: dict[str, set[str]] = defaultdict(set)
    for copy, _ in slow:
        for end in copy.ends:
            partners[end] |= copy.ends - {end}
    lags: dict[str, list[str]] = defaultdict(list)
    for copy, usual in slow:
        lag = f"{1 - copy.rate / usual:.0%} from {copy.source} to {copy.destination} ({speed.shown('peer', copy.rate)})"
        for end in [end for end in copy.ends if len(partners[end]) > 1] or copy.ends:
            lags[end].append(lag)
    return {
        end: f"Copies are slower than between other pairs of GPUs, by {listed(found)}."
        + " The cause may be either GPU, or the link between them." * (len(partners[end]) == 1)
        for end, found in lags.items()
    }


def _slow_copies(healthy: Sequence[QualifyTarget], run: RunResult) -> Iterator[tuple[_Copy, float]]:
    """Yields each slow copy, with the speed that it is compared with."""
    targets = {target.uuid: target for target in healthy if not speed.why_not_comparable(target)}
    copies = [
        _Copy(target, targets[link.destination], link.transfer.rate)
        for target in targets.values()
        for link in target.measured.peers
        if link.transfer and link.destination in targets
    ]
    is_one_model = len({target.gpu.name for target in targets.values()}) == 1
    is_whole_layout = speed.all_peers_were_tested(run) and len(targets) == len(run.targets) and is_one_model
    for copy in copies:
        others = [other for other in copies if other.ends != copy.ends]
        if copy.is_switched:  # NVSwitches give every pair the same speed.
            rates = [other.rate for other in others if other.is_switched]
            if rates and copy.rate <= speed.SLOW * (usual := statistics.median_high(rates)):
                yield copy, usual
        # A layout that makes one pair slow, such as a path across CPU sockets, makes another pair as slow. That holds
        # if the whole layout was tested, and if each GPU of the pair has other peers too.
        elif is_whole_layout and all(any(end in other.ends for other in others) for end in copy.ends):
            usual = min(other.rate for other in others)
            if copy.rate <= _SLOW_WITHOUT_SWITCHES * usual:
                yield copy, usual
