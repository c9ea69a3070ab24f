"""Judges a run of `qualify`: each GPU by itself, the links between the GPUs, and then the run as a whole.

An error that the test itself may have caused gives "can't tell". A GPU passes only if it completed every part of the
test.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from gpu_health.children.stress.measurements import Part, PassFailure, Stage, WrongData
from gpu_health.common.text import counted, listed, size
from gpu_health.model import xids
from gpu_health.model.qualification import Qualification, QualifyOutcome
from gpu_health.qualify import floor, health, pairs, speed
from gpu_health.qualify.counters import LIMITS
from gpu_health.qualify.descriptions import describe_failure, describe_odd, describe_paths, describe_wrong
from gpu_health.qualify.model import Doubt, Evidence, JudgedTarget, QualifyTarget, Refusal, RunResult
from gpu_health.status.summary import CANNOT_TELL, FAILED, FINE
from gpu_health.verdict import probe_safety

LEAST_TESTED = 0.9  # the least share of the free memory that must be tested
_NVLINK_XIDS = {"74", *map(str, range(144, 151)), "155"}  # the Xids that both ends of a broken NVLink report
_OUT_OF_MEMORY, _NOT_SUPPORTED = 2, 801
# These are the CUDA errors that a healthy GPU can give too.
_NOT_THE_GPU = {
    # A bad call or kernel in the test.
    *(1, 200, 201, 209, 218, 221, 222, 223, 300, 400, 500, 701, 704, 705, 712, 713),
    # A bad installation.
    *(3, 4, 34, 35, 36, 100, 102, 302, 303, 304, 800, 802, 803, 804, *probe_safety.MPS_ERRORS),
    *(_OUT_OF_MEMORY, 46, 101, 216),  # another process took the GPU or its memory first
    *(217, 711, 702),  # the machine's layout, or a display's watchdog
}
_UNTRIED_LINKS = (
    "An earlier test found bad or slow copies between this GPU and its peers, so it must be tested with them. "
    "Run qualify without --gpus."
)
_OTHERS_CATCH_UP = 15.0  # if the test itself is at fault, the other cards show the same error within this many seconds

Finding = tuple[QualifyOutcome, str, str]  # the outcome, the cause and the message


class LinkFindings(NamedTuple):
    """What the tests of the links say about each GPU. The keys are UUIDs."""

    failed: dict[str, str]  # the message for each GPU that failed
    doubts: dict[str, Doubt]


def judge(run: RunResult) -> list[JudgedTarget]:
    """Returns the result of each target of the run."""
    tested = [target for target in run.targets if not target.refusal]
    findings = {target.uuid: found for target in tested if (found := _judge_alone(target, tested, run))}
    failed = [uuid for uuid, found in findings.items() if found[0] == "failed"]
    links = blame_links(tested, failed)
    findings |= {uuid: ("failed", "peer_link", said) for uuid, said in links.failed.items() if uuid not in failed}
    for uuid, doubt in links.doubts.items():
        findings.setdefault(uuid, ("cant_tell", *doubt))
    for target in tested:
        if run.interruption:
            findings.setdefault(target.uuid, ("cant_tell", "interrupted", _cut_short(run)))
        elif _has_untried_links(target, run):
            findings.setdefault(target.uuid, ("cant_tell", "incomplete", _UNTRIED_LINKS))
    healthy = [target for target in tested if target.uuid not in findings]

    slow_pairs = pairs.why_slow(healthy, run)

    def result(target: QualifyTarget) -> Qualification:
        uuid, address, instance = target.gpu.uuid, target.gpu.address, target.instance
        if target.refusal:
            outcome, cause, message = _judge_untested(target, target.refusal)
            return Qualification(uuid, address, outcome, instance, cause, message)
        lags = " ".join(filter(None, [speed.why_slow(target, healthy, run), slow_pairs.get(target.uuid)]))
        outcome, cause, message = findings.get(target.uuid) or _judge_speed(target, lags, healthy, run)
        return Qualification(
            uuid,
            address,
            outcome,
            instance,
            cause,
            message,
            run.seconds,
            speed.speeds(target, run),
            target.setting,
            lost_links=target.readings.counters.lost_links,
            is_only_below_floor=outcome == "slow" and not lags,
            is_in_slow_pair=target.uuid in slow_pairs,
        )

    return [JudgedTarget(target, result(target)) for target in run.targets]


def conclude(run: RunResult, judged: Sequence[JudgedTarget]) -> tuple[int, str]:
    """Returns the exit status, and a summary line that can serve as a drain reason."""

    def named(outcome: QualifyOutcome) -> str:
        by_cause: dict[str, dict[str, None]] = {}
        for target, result in judged:
            if result.outcome == outcome:
                by_cause.setdefault(result.cause, {})[str(target.gpu).removeprefix("GPU ")] = None
        return "; ".join(f"GPU {listed(gpus, most=8)}: {cause}" for cause, gpus in by_cause.items())

    failed, unknown, slow = named("failed"), named("cant_tell"), named("slow")
    if unknown and run.interruption:
        unknown = run.interruption
    if run.stuck:
        stuck = f"pid {listed(run.stuck)} is stuck in the driver and still holds a GPU; only a reboot frees it"
        unknown = "; ".join(filter(None, [unknown, stuck]))
    passed = sum(result.outcome == "passed" for _, result in judged)
    parts = {"failed": failed, "can't tell": unknown, "degraded": slow}
    said = [f"{word}: {what}" for word, what in parts.items() if what]
    if not judged:
        return CANNOT_TELL, f"can't tell: {run.refusal or 'there is no GPU to test'}"
    if not said:
        return FINE, f"ok: {passed} passed"
    return FAILED if failed else CANNOT_TELL if unknown else FINE, "; ".join(said + [f"{passed} passed"] * bool(passed))


def _judge_untested(target: QualifyTarget, refusal: Refusal) -> Finding:
    """Judges a target that was not tested. It fails only if the card itself says that it must be replaced."""
    marks = list(health.marks_of_replacement(target))
    if not marks or refusal.cause == "not_ours":
        return "cant_tell", *refusal
    return (
        "failed",
        marks[0].cause,
        " ".join([*(mark.message for mark in marks), "It was not tested.", refusal.message]),
    )


def _judge_alone(target: QualifyTarget, tested: Sequence[QualifyTarget], run: RunResult) -> Finding | None:
    """Judges the target without its links and its speed.

    Returns a "failed" or "cant_tell" finding, or None if there is no reason for either.
    """
    evidence = list(find_evidence(target))
    said = " ".join(found.message for found in evidence)
    unexplained = [found for found in evidence if not (found.spreads and target.readings.fault_elsewhere)]
    if against_this_gpu := [found for found in unexplained if not _may_be_common_cause(found, target, tested, run)]:
        return "failed", against_this_gpu[0].cause, said
    if evidence and not unexplained:
        elsewhere = target.readings.fault_elsewhere
        explanation = f"A healthy GPU can show this too, since {elsewhere}. Fix that first, then test this GPU again."
        return "cant_tell", "node_fault", f"{said} {explanation}"
    if run.interruption:
        advice = f"{_cut_short(run)} {said} Run qualify again to confirm this."
        return ("cant_tell", "interrupted", advice) if evidence else None
    doubt = find_doubt(target)
    if evidence:
        blame = "No GPU passed this part, so the cause may be the test itself, the driver or the machine."
        doubt = Doubt("same_on_all", f"{said} {blame}")
    return ("cant_tell", *doubt) if doubt else None


def _cut_short(run: RunResult) -> str:
    return f"The run was cut short: {run.interruption}."


def _may_be_common_cause(
    evidence: Evidence, target: QualifyTarget, tested: Sequence[QualifyTarget], run: RunResult
) -> bool:
    """Says whether the cause of the evidence may be common to all cards, such as a bug in the test or the driver.

    That is so if no target completed the same test without this sign, and several cards showed the sign. In an
    unfinished run, it is also so while the other cards have not had time to show the sign.

    Cards are counted, not MIG instances, because one bad card can make all of its instances fail.
    """
    if not evidence.passed_by or any(map(evidence.passed_by, tested)):
        return False
    if evidence.needs_witness:
        return True
    alike = {other.gpu.uuid for other in tested if any(found.cause == evidence.cause for found in find_evidence(other))}
    unfinished = [other for other in tested if other.gpu.uuid not in alike and not other.measured.ended_early]
    if run.interruption and unfinished:
        # Don't wait for the other cards to finish. In a burn-in, a healthy card needs minutes for a pass, while a
        # faulty card stops as soon as it reads wrong data.
        return target.faulty_for < _OTHERS_CATCH_UP or not any(other.is_at_work for other in unfinished)
    return len(alike) > 1


def _has_untried_links(target: QualifyTarget, run: RunResult) -> bool:
    """Says whether an earlier link failure or slow pair is still untested.

    A test with all GPUs of the node clears both. A test with two peers clears a link failure too.
    """
    had_bad_links = any(
        (result.outcome, result.cause) == ("failed", "peer_link") for result in target.uncleared_results
    )
    peers = sum(bool(link.transfer) for link in target.measured.peers)
    was_in_slow_pair = any(result.is_in_slow_pair for result in target.uncleared_results)
    return (was_in_slow_pair or (had_bad_links and peers < 2)) and not speed.all_peers_were_tested(run)


def _judge_speed(target: QualifyTarget, lags: str, healthy: Sequence[QualifyTarget], run: RunResult) -> Finding:
    """Returns "passed" or "slow" for a target that had no fault, with remarks on its readings.

    `lags` says how the target is slower than other GPUs or than before, or is empty.
    """
    readings, slow = target.readings, " ".join(filter(None, [floor.why_below(target), lags]))
    growth, unread = readings.counters.growth, readings.counters.unread
    corrected = growth.get("gpu_ecc_errors_total:corrected", 0)
    link_errors = [
        f"{LIMITS[key].counts} by {count:,}"
        for key, count in growth.items()
        if count and LIMITS[key].part in ("pcie", "nvlink")
    ]
    unjudged = "" if slow else speed.why_not_judged(target, healthy, run)
    remarks = {
        slow: slow,
        f"Its clocks were lowered by {listed(readings.slowdowns)}.": readings.slowdowns,
        f"ECC corrected {counted(corrected, 'error')}.": corrected,
        f"These counters rose within their limits: {listed(link_errors)}.": link_errors,
        f"These readings don't work on this GPU, and are not judged: {listed(unread)}.": unread,
        f"The driver reported Xid {listed(seen.xid for seen in readings.xids)}, which is not critical.": readings.xids,
        f"Its speed is judged only against its own ratings: {unjudged}.": unjudged,
    }
    message = " ".join(remark for remark, holds in remarks.items() if holds)
    return ("slow", "speed", message) if slow else ("passed", "", message)


def find_evidence(target: QualifyTarget) -> Iterator[Evidence]:
    """Yields each sign that the target is faulty, the strongest first."""
    measured, readings = target.measured, target.readings
    yield from health.marks_of_replacement(target)
    if measured.memory and measured.memory.wrong:
        message = f"The GPU's memory gave wrong data: {describe_wrong(measured.memory.wrong)}."
        yield Evidence("memory", message, lambda other: _completed_stage(other, "memory"))
    for way, transfer in (("from the host", measured.to_gpu), ("to the host", measured.from_gpu)):
        if transfer and transfer.wrong:
            message = f"A copy {way} gave wrong data: {describe_wrong(transfer.wrong)}."
            yield Evidence("host_link", message, lambda other: _completed_stage(other, "host"))
    if measured.compute and measured.compute.odd:
        parts = measured.compute.doubtful_parts
        yield Evidence("compute", describe_odd(measured.compute), _computes_right(parts), needs_witness=bool(parts))
    if critical := [seen.xid for seen in readings.xids if seen.severity == "critical"]:
        named = listed(f"Xid {xid} ({xids.summary(int(xid))})" for xid in critical)
        yield Evidence("xid", f"The driver reported {named}.", _lacks_xids(critical), set(critical) <= _NVLINK_XIDS)
    yield from health.find_evidence(target)
    if readings.lost:
        message = f"The GPU was lost: {readings.lost}."
        yield Evidence("lost", message, lambda other: other.was_loaded and not other.readings.lost)
    elif readings.needs_reset:
        message = f"The GPU now needs a reset: {readings.needs_reset}."
        yield Evidence("lost", message, lambda other: other.was_loaded and not other.readings.needs_reset, spreads=True)
    if (failure := measured.failure) and _blames_gpu(failure, target.is_vgpu):
        message = describe_failure(failure)
        yield Evidence("cuda_error", message, lambda other: _completed_stage(other, failure.stage), spreads=True)


def _blames_gpu(failure: PassFailure, is_vgpu: bool) -> bool:
    """Says whether a failed pass is evidence against the GPU.

    An error of cuInit is not, because cuInit opens every GPU. "Not supported" counts only when a context is created,
    and never on a vGPU, whose profile or licence may not include CUDA.
    """
    if failure.kind != "cuda" or failure.call == "cuInit" or failure.code in _NOT_THE_GPU:
        return False
    return failure.code != _NOT_SUPPORTED or (failure.call == "cuCtxCreate" and not is_vgpu)


def _lacks_xids(numbers: list[str]) -> Callable[[QualifyTarget], bool]:
    return lambda other: other.was_loaded and not set(numbers) <= {seen.xid for seen in other.readings.xids}


def _computes_right(parts: set[Part]) -> Callable[[QualifyTarget], bool]:
    """Returns a test of whether a target completed the compute pass, with these parts. An older card may lack one."""
    return lambda other: (
        _completed_stage(other, "compute")
        and bool(other.measured.compute and parts <= other.measured.compute.known_answers.keys())
    )


def _completed_stage(target: QualifyTarget, stage: Stage) -> bool:
    """Says whether the target completed this stage without an error."""
    measured = target.measured
    # The failure may be from a later round, so an earlier result can exist too.
    if measured.failure and measured.failure.stage == stage:
        return False
    return {
        "start": bool(measured.memory or measured.failure),
        "memory": bool(measured.memory and not measured.memory.wrong),
        "host": all(each and not each.wrong for each in (measured.to_gpu, measured.from_gpu)),
        "compute": bool(measured.compute and not measured.compute.odd),
        "peers": any(link.transfer for link in measured.peers),
    }[stage]


def find_doubt(target: QualifyTarget) -> Doubt | None:
    """Says why the target can't pass even without evidence of a fault, or returns None if it can pass."""
    measured = target.measured
    if failure := measured.failure:
        if failure.kind == "cuda":
            cause = "out_of_memory" if failure.code == _OUT_OF_MEMORY else "cannot_run"
            return Doubt(cause, f"{describe_failure(failure)} A healthy GPU can give this error too.")
        return Doubt("cannot_run" if failure.kind == "ours" else failure.kind, describe_failure(failure))
    memory, compute = measured.memory, measured.compute
    if not (memory and compute and measured.to_gpu and measured.from_gpu):
        return Doubt("incomplete", "Not every part of the test ran.")
    if not memory.tested or (memory.tested < LEAST_TESTED * memory.free and not memory.capped):
        return Doubt("incomplete", f"Only {size(memory.tested)} of {size(memory.free)} of free memory could be tested.")
    if memory.tested < target.least_memory:
        advice = "Free some of the host's memory, or drop the page cache with `sysctl vm.drop_caches=3`."
        needs = f"at least {size(target.least_memory)} must be tested"
        return Doubt("incomplete", f"Only {size(memory.tested)} could be tested, but {needs}. {advice}")
    if not 0 < compute.multiprocessors <= compute.covered:
        return Doubt("incomplete", f"Only {compute.covered} of {compute.multiprocessors} multiprocessors took part.")
    return health.find_doubt(target)


def blame_links(targets: Sequence[QualifyTarget], already_failed: Collection[str]) -> LinkFindings:
    """Decides which GPUs are at fault for the bad copies between peers.

    A GPU fails only if its copies gave wrong data with two or more peers, and all other links of those peers are good.
    A CUDA error fails no GPU, because it spoils the context, and so also the later copies of a healthy GPU.
    """
    names = {target.uuid: str(target) for target in targets}
    wrong: dict[str, set[str]] = defaultdict(set)
    tried: dict[str, set[str]] = defaultdict(set)
    bad_data: dict[frozenset[str], list[WrongData]] = defaultdict(list)
    troubles: list[tuple[str, str, str]] = []
    for target in targets:
        for link in (link for link in target.measured.peers if link.destination in names):
            one, other = target.uuid, link.destination
            copy = f"The copy from {names[one]} to {names[other]}"
            if link.transfer:
                tried[one].add(other)
                tried[other].add(one)
            if link.transfer and link.transfer.wrong:
                wrong[one].add(other)
                wrong[other].add(one)
                bad_data[frozenset((one, other))].append(link.transfer.wrong)
                troubles.append((one, other, f"{copy} gave wrong data: {describe_wrong(link.transfer.wrong)}."))
            elif link.failure:
                troubles.append((one, other, f"{copy} failed. {describe_failure(link.failure)}"))

    failed = {}
    for end in names:
        cleared = [peer for peer in names if wrong[peer] == {end} and tried[peer] - {end}]
        if len(cleared) > 1:
            peers = listed((names[peer] for peer in cleared), most=8)
            how = describe_paths(data for peer in cleared for data in bad_data[frozenset((end, peer))])
            said = f"Copies between this GPU and {peers} gave wrong data{how}."
            failed[end] = f"{said} Those peers' other links are good."
    doubts: dict[str, Doubt] = {}
    for one, other, message in troubles:
        if not {one, other} & {*failed, *already_failed}:
            for end in (one, other):
                doubts.setdefault(end, Doubt("peer_link", f"{message} Either GPU, or neither, may be at fault."))
    return LinkFindings(failed, doubts)
