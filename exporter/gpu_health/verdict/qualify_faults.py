"""What speaks against one GPU in a run of `qualify`, taken by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpu_health.model.measurements import Compute, Failure, Stage, WrongData
from gpu_health.model.trials import Trial
from gpu_health.text import counted, listed, size
from gpu_health.verdict import probe_safety, xids

LEAST_TESTED = 0.9  # of the free memory
_WHEN: dict[Stage, str] = {
    "start": "At the start",
    "memory": "In the memory pass",
    "host": "In the host transfers",
    "compute": "In the compute pass",
    "peers": "In the peer transfers",
}
_UNIT_NAMES = {"fp32": "32-bit", "fp64": "64-bit", "tensor": "tensor"}
_NVLINK_XIDS = {"74", *map(str, range(144, 151)), "155"}  # either end of a link reports these
_OUT_OF_MEMORY, _NOT_SUPPORTED = 2, 801
# CUDA's errors that a sound GPU gives too.
_NOT_THE_GPU = {
    *(1, 200, 201, 209, 218, 221, 222, 223, 300, 400, 500, 701, 704, 705, 712, 713),  # a call or kernel of ours
    *(3, 4, 34, 35, 36, 100, 102, 302, 303, 304, 800, 802, 803, 804, *probe_safety.MPS_ERRORS),  # the installation
    *(_OUT_OF_MEMORY, 46, 101, 216),  # someone else was quicker
    *(217, 711, 702),  # the machine's layout, and a display's watchdog
}


class Evidence(NamedTuple):
    """It fails the GPU, unless no other GPU fared better."""

    cause: str
    message: str
    got_through: Callable[[Trial], bool]  # whether that trial met the same test, and showed nothing
    spreads: bool = False  # a healthy GPU shows it too, after an upset elsewhere on the node


class Doubt(NamedTuple):
    cause: str
    message: str


def _blames_gpu(failure: Failure, is_vgpu: bool) -> bool:
    """cuInit opens every GPU, so its error is no one's.

    "Not supported" is a known fault only for a context, and not on a vGPU, whose profile or licence may lack CUDA.
    """
    if failure.kind != "cuda" or failure.detail.startswith("cuInit") or failure.code in _NOT_THE_GPU:
        return False
    return failure.code != _NOT_SUPPORTED or (failure.detail.startswith("cuCtxCreate") and not is_vgpu)


def evidence(trial: Trial) -> Iterator[Evidence]:
    """The most telling comes first."""
    measured, vitals = trial.measured, trial.vitals
    if measured.memory and measured.memory.wrong:
        message = f"Its memory gave wrong data: {describe_wrong(measured.memory.wrong)}."
        yield Evidence("memory", message, lambda other: _is_through(other, "memory"))
    for way, transfer in (("from the host", measured.to_gpu), ("to the host", measured.from_gpu)):
        if transfer and transfer.wrong:
            message = f"A copy {way} gave wrong data: {describe_wrong(transfer.wrong)}."
            yield Evidence("host_link", message, lambda other: _is_through(other, "host"))
    if measured.compute and measured.compute.odd:
        yield Evidence("compute", _describe_odd(measured.compute), lambda other: _is_through(other, "compute"))
    if critical := [seen.xid for seen in vitals.xids if seen.severity == "critical"]:
        named = listed(f"Xid {xid} ({xids.summary(int(xid))})" for xid in critical)
        yield Evidence("xid", f"The driver reported {named}.", _lacks_xids(critical), set(critical) <= _NVLINK_XIDS)
    if vitals.uncorrected:
        message = f"It had {counted(vitals.uncorrected, 'uncorrected ECC error')}."
        yield Evidence("ecc", message, lambda other: _was_loaded(other) and not other.vitals.uncorrected)
    if vitals.lost:
        message = f"It was lost: {vitals.lost}."
        yield Evidence("lost", message, lambda other: _was_loaded(other) and not other.vitals.lost)
    elif vitals.needs_reset:
        message = f"It came to need a reset: {vitals.needs_reset}."
        yield Evidence("lost", message, lambda other: _was_loaded(other) and not other.vitals.needs_reset, spreads=True)
    if (failure := measured.failure) and _blames_gpu(failure, trial.is_vgpu):
        message = describe_failure(failure)
        yield Evidence("cuda_error", message, lambda other: _is_through(other, failure.stage), spreads=True)


def doubt(trial: Trial) -> Doubt | None:
    """Why it has not passed, though nothing may speak against it."""
    measured = trial.measured
    if failure := measured.failure:
        if failure.kind == "cuda":
            cause = "out_of_memory" if failure.code == _OUT_OF_MEMORY else "cannot_run"
            return Doubt(cause, f"{describe_failure(failure)} A sound GPU can give that too.")
        return Doubt("cannot_run" if failure.kind == "ours" else failure.kind, describe_failure(failure))
    memory, compute = measured.memory, measured.compute
    if not (memory and compute and measured.to_gpu and measured.from_gpu):
        return Doubt("incomplete", "Not every pass ran.")
    if not memory.tested or (memory.tested < LEAST_TESTED * memory.free and not memory.capped):
        return Doubt("incomplete", f"Only {size(memory.tested)} of {size(memory.free)} free could be tested.")
    if memory.tested < trial.least_memory:
        advice = "The host has the rest: free it, or its page cache with `sysctl vm.drop_caches=3`."
        needs = f"a pass needs {size(trial.least_memory)}"
        return Doubt("incomplete", f"Only {size(memory.tested)} could be tested, and {needs}. {advice}")
    if not 0 < compute.multiprocessors <= compute.covered:
        return Doubt("incomplete", f"Only {compute.covered} of {compute.multiprocessors} multiprocessors took part.")
    if trial.vitals.unseen:
        return Doubt("unwatched", f"Its errors could not be read afterwards: {trial.vitals.unseen}.")
    return None


def describe_failure(failure: Failure) -> str:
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


def _describe_odd(compute: Compute) -> str:
    numbers = sorted({odd.number for odd in compute.odd})
    units = listed(dict.fromkeys(_UNIT_NAMES[odd.unit] for odd in compute.odd))
    if len(numbers) >= compute.multiprocessors:
        return f"Its multiprocessors agreed on no result in {units} arithmetic."
    unsteady = ", and from one time to the next" if any(odd.unsteady for odd in compute.odd) else ""
    who = f"Multiprocessor{'s' * (len(numbers) > 1)} {listed(numbers, most=8)} of {compute.multiprocessors}"
    return f"{who} differed from the others in {units} arithmetic{unsteady}."


def _was_loaded(trial: Trial) -> bool:
    return trial.measured.memory is not None


def _lacks_xids(numbers: list[str]) -> Callable[[Trial], bool]:
    return lambda other: _was_loaded(other) and not set(numbers) <= {seen.xid for seen in other.vitals.xids}


def _is_through(trial: Trial, stage: Stage) -> bool:
    measured = trial.measured
    if measured.failure and measured.failure.stage == stage:  # in a later round, so it has a result all the same
        return False
    return {
        "start": bool(measured.memory or measured.failure),
        "memory": bool(measured.memory and not measured.memory.wrong),
        "host": all(each and not each.wrong for each in (measured.to_gpu, measured.from_gpu)),
        "compute": bool(measured.compute and not measured.compute.odd),
        "peers": any(link.transfer for link in measured.peers),
    }[stage]
