"""Is a GPU slow? Only its like can say: its neighbours in this run, and its own earlier passes."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpu_health.common.text import listed, with_prefix
from gpu_health.model.qualification import ARITHMETIC, TRANSFERS, Speed
from gpu_health.qualify.model import QualifyTarget, RunResult

SLOW = 0.8  # of what it is compared with
_FASTER = 1.1  # than in its slow run: more than from one run to the next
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
    whose: str
    speeds: list[Speeds]
    usual: Callable[[list[float]], float]


def shown(speed: Speed, value: float) -> str:
    return with_prefix(value, "B/s" if speed in TRANSFERS else "FLOP/s")


def speeds(trial: QualifyTarget, run: RunResult) -> Speeds:
    measured = trial.measured
    rates = measured.compute.rates if measured.compute else {}
    peers = [link.transfer.rate for link in measured.peers if link.transfer]
    found: dict[Speed, float | None] = {
        "memory": measured.memory.rate if measured.memory else None,
        "host_to_gpu": measured.to_gpu.rate if measured.to_gpu else None,
        "gpu_to_host": measured.from_gpu.rate if measured.from_gpu else None,
        # With some GPUs left out, its nearest peer may be among them. With one peer, either may be the slow end.
        "peer": max(peers) if have_all_met(run) and len(peers) > 1 else None,
        "fp32": rates.get("fp32"),
        "tensor": rates.get("tensor"),
    }
    return {speed: value for speed, value in found.items() if value and 0 < value < math.inf}


def have_all_met(run: RunResult) -> bool:
    """A GPU that has stopped is left out of the copies, and so are the other links of one whose copy failed."""
    measured = [other.measured for other in run.trials]
    has_stopped = any(each.ended_early or any(link.failure for link in each.peers) for each in measured)
    return run.has_every_gpu and not has_stopped


def why_slow(trial: QualifyTarget, sound: Sequence[QualifyTarget], run: RunResult) -> str:
    """Empty if it is not. `sound` are the trials whose data was all right."""
    own = _comparable(trial, run)
    sentences = []
    for whose, references, middle in _references(trial, sound, run):
        lags = []
        for speed, value in own.items():
            theirs = [other[speed] for other in references if speed in other]
            if theirs and value <= SLOW * (usual := middle(theirs)):
                lags.append(f"{1 - value / usual:.0%} in {NAMES[speed]} ({shown(speed, value)})")
        if lags:
            sentences.append(f"It is slower than {whose}, by {listed(lags, most=len(NAMES))}.")
    if not sentences and _is_as_slow_as_before(trial, sound, run):
        return "It is no faster than when it was found slow, and has nothing else to be compared with."
    return " ".join(sentences)


def why_not_judged(trial: QualifyTarget, sound: Sequence[QualifyTarget], run: RunResult) -> str:
    """As a clause; empty if it is."""
    if _has_reference(trial, sound, run):
        return ""
    return _why_held_down(trial) or "it has no like neighbour in this run, and no like pass before it"


def _why_held_down(trial: QualifyTarget) -> str:
    if trial.vitals.power_limit_fell:
        return "its power limit fell during the run"
    return "" if trial.has_card_to_itself else "others may have used the same card meanwhile"


def _has_reference(trial: QualifyTarget, sound: Sequence[QualifyTarget], run: RunResult) -> bool:
    own = _comparable(trial, run).keys()
    return any(own & theirs.keys() for reference in _references(trial, sound, run) for theirs in reference.speeds)


def _is_as_slow_as_before(trial: QualifyTarget, sound: Sequence[QualifyTarget], run: RunResult) -> bool:
    """Else testing a slow card by itself would pass it, and make that speed its usual one."""
    own = speeds(trial, run)
    return not _has_reference(trial, sound, run) and any(
        (before.outcome, before.setting) == ("slow", trial.setting)
        and all(own[speed] < _FASTER * value for speed, value in before.speeds.items() if speed in own)
        for before in trial.standing
    )


def _comparable(trial: QualifyTarget, run: RunResult) -> Speeds:
    """Without those that something other than the card may have held down."""
    if _why_held_down(trial):
        return {}
    return _without(speeds(trial, run), _WITH_HOST if trial.way_to_host is None else ())


def _without(found: Speeds, unwanted: Sequence[Speed]) -> Speeds:
    return {speed: found[speed] for speed in found if speed not in unwanted}


def _references(trial: QualifyTarget, sound: Sequence[QualifyTarget], run: RunResult) -> Iterator[_Reference]:
    neighbours = []
    for other in sound:
        is_same_model = bool(trial.gpu.name) and other.gpu.name == trial.gpu.name
        if other.uuid != trial.uuid and is_same_model and other.setting == trial.setting:
            theirs = _without(_comparable(other, run), _WITH_HOST if other.way_to_host != trial.way_to_host else ())
            if not trial.nvlinks or trial.nvlinks != other.nvlinks:  # over PCIe, that goes by the machine's layout
                theirs.pop("peer", None)
            neighbours.append(theirs)
    # Of two neighbours, it is the faster that shows what the model can do.
    yield _Reference("its neighbours of the same model", neighbours, statistics.median_high)
    earlier = [
        _without(dict(past.speeds), ARITHMETIC if past.seconds < min(run.seconds / 2, _WARMS_UP_IN) else ())
        for past in trial.past
        if (past.setting, past.address) == (trial.setting, trial.gpu.address)
    ]
    # The lower of two, since its best day is no measure of a card.
    yield _Reference("in its own earlier passes", earlier, statistics.median_low)
