"""Describes in words what the passes of `qualify` found."""

from __future__ import annotations

from collections.abc import Iterable

from gpu_health.children.stress.measurements import (
    ComputeResult,
    OddMultiprocessor,
    Part,
    PassFailure,
    PeerPath,
    Stage,
    WrongData,
)
from gpu_health.common.text import counted, listed

_WHEN: dict[Stage, str] = {
    "start": "At the start",
    "memory": "In the memory pass",
    "host": "In the host transfers",
    "compute": "In the compute pass",
    "peers": "In the peer transfers",
}
_UNIT_NAMES: dict[Part, str] = {"fp32": "32-bit", "fp64": "64-bit", "bf16": "BF16", "tensor": "tensor"}
_PATHS: dict[PeerPath, str] = {
    "copy_engine": "when the copy engine moved the data",
    "kernel_stores": "when a kernel on the sender wrote to the receiver's memory",
    "kernel_loads": "when a kernel on the receiver read the sender's memory",
}


def describe_failure(failure: PassFailure) -> str:
    where, detail = _WHEN[failure.stage], failure.detail.removesuffix(".")
    what = {
        "cuda": f"{detail} gave {failure.error} ({failure.code})",
        "timeout": "the driver did not answer in time",
        "crash": "the test crashed in the driver",
        "killed": "something else killed the test",
        "ours": "the test could not run, through no fault of the GPU",
    }[failure.kind]
    particulars = "" if failure.kind == "cuda" else ", ".join(filter(None, [detail, failure.error]))
    return f"{where}, {what}{particulars and ': '}{particulars}."


def describe_wrong(wrong: WrongData) -> str:
    words = (
        f"{word.address:#x} ({'bit' if len(word.bits) == 1 else 'bits'} {listed(word.bits)})"
        for word in wrong.first[:3]
    )
    return (
        counted(wrong.count, "word") + (f", first at {listed(words)}" if wrong.first else "") + describe_paths([wrong])
    )


def describe_paths(wrong: Iterable[WrongData]) -> str:
    """Returns the end of a sentence, which says how the wrong data went between two GPUs, or "" if it did not."""
    paths = dict.fromkeys(_PATHS[each.path] for each in wrong if each.path)
    return f", {listed(paths)}" if paths else ""


def describe_odd(compute: ComputeResult) -> str:
    arithmetic = [odd for odd in compute.odd if odd.unit != "shared_memory"]
    sentences = []
    if on_all := [odd for odd in arithmetic if odd.all_wrong]:
        sentences.append(f"Every multiprocessor missed the known answer in {_units(on_all)}{_unsteady(on_all)}.")
    if on_some := [odd for odd in arithmetic if not odd.all_wrong]:
        if len({odd.number for odd in on_some}) >= compute.multiprocessors:
            sentences.append(f"The GPU's multiprocessors did not agree on a result in {_units(on_some)}.")
        else:
            who = _who(on_some, compute)
            sentences.append(f"{who} differed from the others in {_units(on_some)}{_unsteady(on_some)}.")
    if shared := [odd for odd in compute.odd if odd.unit == "shared_memory"]:
        who = "Every multiprocessor" if shared[0].all_wrong else _who(shared, compute)
        sentences.append(f"{who} read wrong data from shared memory{_unsteady(shared)}.")
    return " ".join(sentences)


def _who(odd: list[OddMultiprocessor], compute: ComputeResult) -> str:
    numbers = sorted({each.number for each in odd})
    return f"Multiprocessor{'s' * (len(numbers) > 1)} {listed(numbers, most=8)} of {compute.multiprocessors}"


def _units(odd: list[OddMultiprocessor]) -> str:
    return f"{listed(dict.fromkeys(_UNIT_NAMES[each.unit] for each in odd), most=len(_UNIT_NAMES))} arithmetic"


def _unsteady(odd: list[OddMultiprocessor]) -> str:
    return ", and the results changed from one try to the next" if any(each.unsteady for each in odd) else ""
