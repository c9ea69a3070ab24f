"""Is a GPU slow? Only its like can say: its neighbours in this run, and its own earlier passes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from gpu_health.model.qualification import TRANSFERS, Speed
from gpu_health.model.trials import Run, Trial
from gpu_health.text import listed, with_prefix

SLOW = 0.8  # of what it is compared with
NAMES: dict[Speed, str] = {
    "memory": "memory",
    "host_to_gpu": "copies from the host",
    "gpu_to_host": "copies to the host",
    "peer": "copies to its nearest peer",
    "fp32": "32-bit arithmetic",
    "tensor": "tensor arithmetic",
}


def median(values: Iterable[float]) -> float | None:
    """The higher of the middle two: of two neighbours, it is the faster that shows what the model can do."""
    ordered = sorted(values)
    return ordered[len(ordered) // 2] if ordered else None


def shown(speed: Speed, value: float) -> str:
    return with_prefix(value, "B/s" if speed in TRANSFERS else "FLOP/s")


def speeds(trial: Trial, run: Run) -> dict[Speed, float]:
    measured = trial.measured
    rates = measured.compute.rates if measured.compute else {}
    peers = [link.transfer.rate for link in measured.peers if link.transfer]
    found: dict[Speed, float | None] = {
        "memory": measured.memory.rate if measured.memory else None,
        "host_to_gpu": measured.to_gpu.rate if measured.to_gpu else None,
        "gpu_to_host": measured.from_gpu.rate if measured.from_gpu else None,
        # With some GPUs left out, its nearest peer may be among them. With one peer, either may be the slow end.
        "peer": max(peers) if run.has_every_gpu and len(peers) > 1 else None,
        "fp32": rates.get("fp32"),
        "tensor": rates.get("tensor"),
    }
    return {speed: value for speed, value in found.items() if value and 0 < value < math.inf}


def why_slow(trial: Trial, sound: Sequence[Trial], run: Run) -> str:
    """Empty if it is not. `sound` are the trials whose data was all right."""
    own = speeds(trial, run)
    sentences = []
    for whose, references in _references(trial, sound, run):
        lags = []
        for speed, value in own.items():
            usual = median(other[speed] for other in references if speed in other)
            if usual and value <= SLOW * usual:
                lags.append(f"{1 - value / usual:.0%} in {NAMES[speed]} ({shown(speed, value)})")
        if lags:
            sentences.append(f"It is slower than {whose}, by {listed(lags, most=len(NAMES))}.")
    return " ".join(sentences)


def has_reference(trial: Trial, sound: Sequence[Trial], run: Run) -> bool:
    return any(references for _, references in _references(trial, sound, run))


def _references(trial: Trial, sound: Sequence[Trial], run: Run) -> Iterator[tuple[str, list[dict[Speed, float]]]]:
    neighbours = []
    for other in sound:
        is_same_model = bool(trial.gpu.name) and other.gpu.name == trial.gpu.name
        if other.uuid != trial.uuid and is_same_model and other.setting == trial.setting:
            theirs = speeds(other, run)
            if not trial.nvlinks or trial.nvlinks != other.nvlinks:  # over PCIe, that goes by the machine's layout
                theirs.pop("peer", None)
            neighbours.append(theirs)
    yield "its neighbours of the same model", neighbours
    alike = (past for past in trial.past if (past.setting, past.address) == (trial.setting, trial.gpu.address))
    yield "in its own earlier passes", [dict(past.speeds) for past in alike]
