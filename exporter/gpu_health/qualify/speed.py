"""Decides whether a GPU is slow, compared with identical GPUs in this run and with earlier runs that it passed."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpu_health.common.text import listed, with_prefix
from gpu_health.model.qualification import ARITHMETIC, TRANSFERS, Speed
from gpu_health.qualify.model import QualifyTarget, RunResult

SLOW = 0.8  # A GPU is slow at this share of the speed that it is compared with, or below.
# A GPU that was found slow counts as faster only if its speed rose by this factor, which is more than the usual change
# between runs.
_FASTER = 1.1
_WARMS_UP_IN = 150.0  # seconds; a card that has run for less may still have the clocks of a cold one
_WITH_HOST: tuple[Speed, ...] = ("host_to_gpu", "gpu_to_host")
NAMES: dict[Speed, str] = {
    "memory": "memory",
    "host_to_gpu": "copies from the host",
    "gpu_to_host": "copies to the host",
    "peer": "copies to its nearest peer",
    "fp32": "32-bit arithmetic",
    "tensor": "tensor arithmetic",
}


Speeds = dict[Speed, float]


class _Reference(NamedTuple):
    """A set of speeds to compare with, and the function that picks the usual value among them."""

    whose: str
    speeds: list[Speeds]
    usual: Callable[[list[float]], float]


def shown(speed: Speed, value: float) -> str:
    return with_prefix(value, "B/s" if speed in TRANSFERS else "FLOP/s")


def speeds(target: QualifyTarget, run: RunResult) -> Speeds:
    """Returns each speed that was measured for the target and can be judged."""
    measured = target.measured
    rates = measured.compute.rates if measured.compute else {}
    peers = [link.transfer.rate for link in measured.peers if link.transfer]
    found: dict[Speed, float | None] = {
        "memory": measured.memory.rate if measured.memory else None,
        "host_to_gpu": measured.to_gpu.rate if measured.to_gpu else None,
        "gpu_to_host": measured.from_gpu.rate if measured.from_gpu else None,
        # The peer speed is that of the fastest link. It is judged only if every GPU took part, because otherwise the
        # nearest peer may be missing. It also needs several peers, because with one peer either GPU may be the slow
        # one.
        "peer": max(peers) if all_peers_were_tested(run) and len(peers) > 1 else None,
        "fp32": rates.get("fp32"),
        "tensor": rates.get("tensor"),
    }
    return {speed: value for speed, value in found.items() if value and 0 < value < math.inf}


def all_peers_were_tested(run: RunResult) -> bool:
    """Says whether every GPU of the node was tested with all of its peers.

    That is not so if a GPU's test ended early, because that GPU is left out of the peer copies. Nor is it so after a
    failed copy, because the remaining links of both GPUs are then skipped.
    """
    measured = [other.measured for other in run.targets]
    has_stopped = any(each.ended_early or any(link.failure for link in each.peers) for each in measured)
    return run.has_every_gpu and not has_stopped


def why_slow(target: QualifyTarget, healthy: Sequence[QualifyTarget], run: RunResult) -> str:
    """Says how the target is slow, or returns "" if it is not. `healthy` are the targets that had no fault."""
    own = _comparable(target, run)
    sentences = []
    for whose, references, middle in _references(target, healthy, run):
        lags = []
        for speed, value in own.items():
            other_speeds = [other[speed] for other in references if speed in other]
            if other_speeds and value <= SLOW * (usual := middle(other_speeds)):
                lags.append(f"{1 - value / usual:.0%} in {NAMES[speed]} ({shown(speed, value)})")
        if lags:
            sentences.append(f"The GPU is slower than {whose}, by {listed(lags, most=len(NAMES))}.")
    if not sentences and _is_as_slow_as_before(target, healthy, run):
        return "The GPU is no faster than when it was found slow, and there is nothing else to compare it with."
    return " ".join(sentences)


def why_not_judged(target: QualifyTarget, healthy: Sequence[QualifyTarget], run: RunResult) -> str:
    """Returns a clause that says why the target's speed can't be judged, or "" if it can be."""
    if _has_reference(target, healthy, run):
        return ""
    return why_not_comparable(target) or "there is no identical GPU or earlier good run to compare with"


def why_not_comparable(target: QualifyTarget) -> str:
    if target.readings.power_limit_fell:
        return "its power limit fell during the run"
    return "" if target.has_card_to_itself else "another job may have used the same card during the run"


def _has_reference(target: QualifyTarget, healthy: Sequence[QualifyTarget], run: RunResult) -> bool:
    own = _comparable(target, run).keys()
    return any(
        own & other_speeds.keys()
        for reference in _references(target, healthy, run)
        for other_speeds in reference.speeds
    )


def _is_as_slow_as_before(target: QualifyTarget, healthy: Sequence[QualifyTarget], run: RunResult) -> bool:
    """Says whether a GPU that was found slow is no faster now, and has nothing else to be compared with.

    Without this rule, a slow card would pass when tested alone, and its low speed would become its usual speed. A card
    that was only below the floor needs no such rule, because the floor judges a card that is alone too.
    """
    own = speeds(target, run)
    return not _has_reference(target, healthy, run) and any(
        (before.outcome, before.setting) == ("slow", target.setting)
        and not before.is_only_below_floor
        and all(own[speed] < _FASTER * value for speed, value in before.speeds.items() if speed in own)
        for before in target.uncleared_results
    )


def _comparable(target: QualifyTarget, run: RunResult) -> Speeds:
    """Returns the target's speeds that can be compared.

    A speed is left out if other work or a lower power limit may have reduced it.
    """
    if why_not_comparable(target):
        return {}
    return _without(speeds(target, run), _WITH_HOST if target.way_to_host is None else ())


def _without(found: Speeds, unwanted: Sequence[Speed]) -> Speeds:
    return {speed: found[speed] for speed in found if speed not in unwanted}


def _references(target: QualifyTarget, healthy: Sequence[QualifyTarget], run: RunResult) -> Iterator[_Reference]:
    """Yields the speeds to compare the target with: those of identical GPUs in this run, then its own earlier ones."""
    neighbours = []
    for other in healthy:
        is_same_model = bool(target.gpu.name) and other.gpu.name == target.gpu.name
        if other.uuid != target.uuid and is_same_model and other.setting == target.setting:
            other_speeds = _without(
                _comparable(other, run), _WITH_HOST if other.way_to_host != target.way_to_host else ()
            )
            # Over PCIe, the peer speed depends on the machine's layout.
            if not target.nvlinks or target.nvlinks != other.nvlinks:
                other_speeds.pop("peer", None)
            neighbours.append(other_speeds)
    # The median of the neighbours counts. With two middle values the faster is taken, because it shows what the model
    # can do.
    yield _Reference("its neighbours of the same model", neighbours, statistics.median_high)
    earlier = [
        _without(dict(past.speeds), ARITHMETIC if past.seconds < min(run.seconds / 2, _WARMS_UP_IN) else ())
        for past in target.earlier_passes
        if (past.setting, past.address) == (target.setting, target.gpu.address)
    ]
    # The median of the earlier runs counts. With two middle values the slower is taken, because a card's best result is
    # not a fair standard.
    yield _Reference("in its own earlier runs", earlier, statistics.median_low)
