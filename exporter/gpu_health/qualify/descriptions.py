"""Describes in words what the passes of `qualify` found."""

from __future__ import annotations

from gpu_health.children.stress.measurements import ComputeResult, PassFailure, Stage, WrongData
from gpu_health.common.text import counted, listed

_WHEN: dict[Stage, str] = {
    "start": "At the start",
    "memory": "In the memory pass",
    "host": "In the host transfers",
    "compute": "In the compute pass",
    "peers": "In the peer transfers",
}
_UNIT_NAMES = {"fp32": "32-bit", "fp64": "64-bit", "tensor": "tensor"}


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
    return counted(wrong.count, "word") + (f", first at {listed(words)}" if wrong.first else "")


def describe_odd(compute: ComputeResult) -> str:
    numbers = sorted({odd.number for odd in compute.odd})
    units = listed(dict.fromkeys(_UNIT_NAMES[odd.unit] for odd in compute.odd))
    if len(numbers) >= compute.multiprocessors:
        return f"The GPU's multiprocessors did not agree on a result in {units} arithmetic."
    unsteady = ", and the results changed from one try to the next" if any(odd.unsteady for odd in compute.odd) else ""
    who = f"Multiprocessor{'s' * (len(numbers) > 1)} {listed(numbers, most=8)} of {compute.multiprocessors}"
    return f"{who} differed from the others in {units} arithmetic{unsteady}."
