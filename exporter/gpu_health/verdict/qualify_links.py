"""Whose fault is a bad copy between two GPUs? Either end's, or that of what lies between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gpu_health.model.trials import Trial
from gpu_health.text import listed
from gpu_health.verdict.qualify_faults import Doubt, describe_failure, describe_wrong


class Blame(NamedTuple):
    """Each by UUID."""

    failed: dict[str, str]  # with the message
    doubts: dict[str, Doubt]


def blame(trials: Sequence[Trial], already_failed: Collection[str]) -> Blame:
    """An end fails only if data is wrong with two or more peers that are each sound with all their others.

    A CUDA error fails no end: it spoils its context, and so the later copies of a healthy GPU too.
    """
    names = {trial.uuid: str(trial) for trial in trials}
    wrong: dict[str, set[str]] = defaultdict(set)
    tried: dict[str, set[str]] = defaultdict(set)
    troubles: list[tuple[str, str, str]] = []
    for trial in trials:
        for link in (link for link in trial.measured.peers if link.destination in names):
            one, other = trial.uuid, link.destination
            copy = f"The copy from {names[one]} to {names[other]}"
            if link.transfer:
                tried[one].add(other)
                tried[other].add(one)
            if link.transfer and link.transfer.wrong:
                wrong[one].add(other)
                wrong[other].add(one)
                troubles.append((one, other, f"{copy} gave wrong data: {describe_wrong(link.transfer.wrong)}."))
            elif link.failure:
                troubles.append((one, other, f"{copy} failed. {describe_failure(link.failure)}"))

    failed = {}
    for end in names:
        cleared = [peer for peer in names if wrong[peer] == {end} and tried[peer] - {end}]
        if len(cleared) > 1:
            peers = listed((names[peer] for peer in cleared), most=8)
            failed[end] = f"Copies between it and {peers} gave wrong data, and their other links are sound."
    doubts: dict[str, Doubt] = {}
    for one, other, message in troubles:
        if not {one, other} & {*failed, *already_failed}:
            for end in (one, other):
                doubts.setdefault(end, Doubt("peer_link", f"{message} Nothing says which end is at fault, if either."))
    return Blame(failed, doubts)
