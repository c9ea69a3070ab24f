"""Judges a run of `qualify`: each GPU by itself, the links between the GPUs, and then the run as a whole.

What may be the test's own fault is "can't tell", and a GPU passes only if it got through every part of the test.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from gpu_health.children.stress.measurements import ComputeResult, PassFailure, Stage, WrongData
from gpu_health.common.text import counted, listed, size
from gpu_health.model import xids
from gpu_health.model.qualification import Qualification, QualifyOutcome
from gpu_health.qualify import speed
from gpu_health.qualify.model import JudgedTarget, QualifyTarget, RunResult
from gpu_health.status.summary import CANNOT_TELL, FAILED, FINE
from gpu_health.verdict import probe_safety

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
_UNTRIED_LINKS = "It last failed in copies with its peers, so it must be tested with them. Run it without --gpus."
_OTHERS_CATCH_UP = 15.0  # seconds in which a fault of our own would show on the other cards too

Finding = tuple[QualifyOutcome, str, str]  # with the cause and the message


class Evidence(NamedTuple):
    """It fails the GPU, unless no other GPU fared better."""

    cause: str
    message: str
    got_through: Callable[[QualifyTarget], bool]  # whether that trial met the same test, and showed nothing
    spreads: bool = False  # a healthy GPU shows it too, after an upset elsewhere on the node


class Doubt(NamedTuple):
    cause: str
    message: str


class Blame(NamedTuple):
    """Each by UUID."""

    failed: dict[str, str]  # with the message
    doubts: dict[str, Doubt]


def judge(run: RunResult) -> list[JudgedTarget]:
    tested = [trial for trial in run.trials if not trial.refusal]
    findings = {trial.uuid: found for trial in tested if (found := _against(trial, tested, run))}
    failed = [uuid for uuid, found in findings.items() if found[0] == "failed"]
    links = blame_links(tested, failed)
    findings |= {uuid: ("failed", "peer_link", said) for uuid, said in links.failed.items() if uuid not in failed}
    for uuid, doubt in links.doubts.items():
        findings.setdefault(uuid, ("cant_tell", *doubt))
    for trial in tested:
        if run.interruption:
            findings.setdefault(trial.uuid, ("cant_tell", "interrupted", _cut_short(run)))
        elif _has_untried_links(trial, run):
            findings.setdefault(trial.uuid, ("cant_tell", "incomplete", _UNTRIED_LINKS))
    sound = [trial for trial in tested if trial.uuid not in findings]

    def result(trial: QualifyTarget) -> Qualification:
        outcome: QualifyOutcome
        if trial.refusal:
            return Qualification(trial.gpu.uuid, trial.gpu.address, "cant_tell", trial.instance, *trial.refusal)
        outcome, cause, message = findings.get(trial.uuid) or _by_speed(trial, sound, run)
        speeds = speed.speeds(trial, run)
        return Qualification(
            trial.gpu.uuid,
            trial.gpu.address,
            outcome,
            trial.instance,
            cause,
            message,
            run.seconds,
            speeds,
            trial.setting,
        )

    return [JudgedTarget(trial, result(trial)) for trial in run.trials]


def conclude(run: RunResult, judged: Sequence[JudgedTarget]) -> tuple[int, str]:
    """The exit status, and a line that can serve as a drain reason."""

    def named(outcome: QualifyOutcome) -> str:
        by_cause: dict[str, dict[str, None]] = {}
        for trial, result in judged:
            if result.outcome == outcome:
                by_cause.setdefault(result.cause, {})[str(trial.gpu).removeprefix("GPU ")] = None
        return "; ".join(f"GPU {listed(gpus, most=8)}: {cause}" for cause, gpus in by_cause.items())

    failed, unknown, slow = named("failed"), named("cant_tell"), named("slow")
    if unknown and run.interruption:
        unknown = run.interruption
    if run.stuck:
        stuck = f"pid {listed(run.stuck)} is stuck in the driver and still holds a GPU, which takes a reboot"
        unknown = "; ".join(filter(None, [unknown, stuck]))
    passed = sum(result.outcome == "passed" for _, result in judged)
    parts = {"failed": failed, "can't tell": unknown, "degraded": slow}
    said = [f"{word}: {what}" for word, what in parts.items() if what]
    if not judged:
        return CANNOT_TELL, f"can't tell: {run.refusal or 'there is no GPU to test'}"
    if not said:
        return FINE, f"ok: {passed} passed"
    return FAILED if failed else CANNOT_TELL if unknown else FINE, "; ".join(said + [f"{passed} passed"] * bool(passed))


def _against(trial: QualifyTarget, tested: Sequence[QualifyTarget], run: RunResult) -> Finding | None:
    evidence = list(find_evidence(trial))
    said = " ".join(found.message for found in evidence)
    unexcused = [found for found in evidence if not (found.spreads and trial.vitals.upset)]
    if its_own := [found for found in unexcused if not _may_be_ours(found, trial, tested, run)]:
        return "failed", its_own[0].cause, said
    if evidence and not unexcused:
        excuse = f"A sound GPU can show that too, since {trial.vitals.upset}. Test it again once that is put right."
        return "cant_tell", "node_fault", f"{said} {excuse}"
    if run.interruption:
        advice = f"{_cut_short(run)} {said} Run it again to be sure of that."
        return ("cant_tell", "interrupted", advice) if evidence else None
    doubt = find_doubt(trial)
    if evidence:
        blame = "No GPU got through that, so the fault may be this test's, the driver's or the machine's."
        doubt = Doubt("same_on_all", f"{said} {blame}")
    return ("cant_tell", *doubt) if doubt else None


def _cut_short(run: RunResult) -> str:
    return f"The run was cut short: {run.interruption}."


def _may_be_ours(evidence: Evidence, trial: QualifyTarget, tested: Sequence[QualifyTarget], run: RunResult) -> bool:
    """Whether several cards failed so, or might yet have, and none did better.

    The instances of one card can all be bad together.
    """
    if any(map(evidence.got_through, tested)):
        return False
    alike = {other.gpu.uuid for other in tested if any(found.cause == evidence.cause for found in find_evidence(other))}
    unfinished = [other for other in tested if other.gpu.uuid not in alike and not other.measured.ended_early]
    if run.interruption and unfinished:
        # A pass of a burn-in takes minutes, and stops at the first wrong word.
        return trial.faulty_for < _OTHERS_CATCH_UP or not any(other.is_at_work for other in unfinished)
    return len(alike) > 1


def _has_untried_links(trial: QualifyTarget, run: RunResult) -> bool:
    """It took two peers to fail it."""
    had_bad_links = any((result.outcome, result.cause) == ("failed", "peer_link") for result in trial.standing)
    peers = sum(bool(link.transfer) for link in trial.measured.peers)
    return had_bad_links and peers < 2 and not speed.have_all_met(run)


def _by_speed(trial: QualifyTarget, sound: Sequence[QualifyTarget], run: RunResult) -> Finding:
    vitals, slow = trial.vitals, speed.why_slow(trial, sound, run)
    unjudged = "" if slow else speed.why_not_judged(trial, sound, run)
    remarks = {
        slow: slow,
        f"Its clocks were held down by {listed(vitals.slowdowns)}.": vitals.slowdowns,
        f"ECC corrected {counted(vitals.corrected or 0, 'error')}.": vitals.corrected,
        f"The driver reported Xid {listed(seen.xid for seen in vitals.xids)}, which is not critical.": vitals.xids,
        f"Its speed is not judged: {unjudged}.": unjudged,
    }
    message = " ".join(remark for remark, holds in remarks.items() if holds)
    return ("slow", "speed", message) if slow else ("passed", "", message)


def find_evidence(trial: QualifyTarget) -> Iterator[Evidence]:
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


def _blames_gpu(failure: PassFailure, is_vgpu: bool) -> bool:
    """cuInit opens every GPU, so its error is no one's.

    "Not supported" is a known fault only for a context, and not on a vGPU, whose profile or licence may lack CUDA.
    """
    if failure.kind != "cuda" or failure.call == "cuInit" or failure.code in _NOT_THE_GPU:
        return False
    return failure.code != _NOT_SUPPORTED or (failure.call == "cuCtxCreate" and not is_vgpu)


def _was_loaded(trial: QualifyTarget) -> bool:
    return trial.measured.memory is not None


def _lacks_xids(numbers: list[str]) -> Callable[[QualifyTarget], bool]:
    return lambda other: _was_loaded(other) and not set(numbers) <= {seen.xid for seen in other.vitals.xids}


def _is_through(trial: QualifyTarget, stage: Stage) -> bool:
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


def find_doubt(trial: QualifyTarget) -> Doubt | None:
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


def blame_links(trials: Sequence[QualifyTarget], already_failed: Collection[str]) -> Blame:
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


def _describe_odd(compute: ComputeResult) -> str:
    numbers = sorted({odd.number for odd in compute.odd})
    units = listed(dict.fromkeys(_UNIT_NAMES[odd.unit] for odd in compute.odd))
    if len(numbers) >= compute.multiprocessors:
        return f"Its multiprocessors agreed on no result in {units} arithmetic."
    unsteady = ", and from one time to the next" if any(odd.unsteady for odd in compute.odd) else ""
    who = f"Multiprocessor{'s' * (len(numbers) > 1)} {listed(numbers, most=8)} of {compute.multiprocessors}"
    return f"{who} differed from the others in {units} arithmetic{unsteady}."
