"""The verdict on a run of `qualify`. What may be our own fault is "can't tell", and a pass needs every pass."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_health.model.qualification import Qualification, QualifyOutcome
from gpu_health.model.trials import Judged, Run, Trial
from gpu_health.text import counted, listed
from gpu_health.verdict import qualify_faults, qualify_links, qualify_speed
from gpu_health.verdict.qualify_faults import Doubt, Evidence
from gpu_health.verdict.summary import CANNOT_TELL, FAILED, FINE

Finding = tuple[QualifyOutcome, str, str]  # with the cause and the message

_UNTRIED_LINKS = "It last failed in copies with its peers, so it must be tested with them. Run it without --gpus."
_OTHERS_CATCH_UP = 15.0  # seconds in which a fault of our own would show on the other cards too


def judge(run: Run) -> list[Judged]:
    tested = [trial for trial in run.trials if not trial.refusal]
    findings = {trial.uuid: found for trial in tested if (found := _against(trial, tested, run))}
    failed = [uuid for uuid, found in findings.items() if found[0] == "failed"]
    links = qualify_links.blame(tested, failed)
    findings |= {uuid: ("failed", "peer_link", said) for uuid, said in links.failed.items() if uuid not in failed}
    for uuid, doubt in links.doubts.items():
        findings.setdefault(uuid, ("cant_tell", *doubt))
    for trial in tested:
        if run.interruption:
            findings.setdefault(trial.uuid, ("cant_tell", "interrupted", _cut_short(run)))
        elif _has_untried_links(trial, run):
            findings.setdefault(trial.uuid, ("cant_tell", "incomplete", _UNTRIED_LINKS))
    sound = [trial for trial in tested if trial.uuid not in findings]

    def result(trial: Trial) -> Qualification:
        outcome: QualifyOutcome
        if trial.refusal:
            return Qualification(trial.gpu.uuid, trial.gpu.address, "cant_tell", trial.instance, *trial.refusal)
        outcome, cause, message = findings.get(trial.uuid) or _by_speed(trial, sound, run)
        speeds = qualify_speed.speeds(trial, run)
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

    return [Judged(trial, result(trial)) for trial in run.trials]


def _against(trial: Trial, tested: Sequence[Trial], run: Run) -> Finding | None:
    evidence = list(qualify_faults.evidence(trial))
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
    doubt = qualify_faults.doubt(trial)
    if evidence:
        blame = "No GPU got through that, so the fault may be this test's, the driver's or the machine's."
        doubt = Doubt("same_on_all", f"{said} {blame}")
    return ("cant_tell", *doubt) if doubt else None


def _cut_short(run: Run) -> str:
    return f"The run was cut short: {run.interruption}."


def _may_be_ours(evidence: Evidence, trial: Trial, tested: Sequence[Trial], run: Run) -> bool:
    """Whether several cards failed so, or might yet have, and none did better.

    The instances of one card can all be bad together.
    """
    if any(map(evidence.got_through, tested)):
        return False
    alike = {
        other.gpu.uuid
        for other in tested
        if any(found.cause == evidence.cause for found in qualify_faults.evidence(other))
    }
    unfinished = [other for other in tested if other.gpu.uuid not in alike and not other.measured.ended_early]
    if run.interruption and unfinished:
        # A pass of a burn-in takes minutes, and stops at the first wrong word.
        return trial.faulty_for < _OTHERS_CATCH_UP or not any(other.is_at_work for other in unfinished)
    return len(alike) > 1


def _has_untried_links(trial: Trial, run: Run) -> bool:
    """It took two peers to fail it."""
    had_bad_links = any((result.outcome, result.cause) == ("failed", "peer_link") for result in trial.standing)
    peers = sum(bool(link.transfer) for link in trial.measured.peers)
    return had_bad_links and peers < 2 and not qualify_speed.have_all_met(run)


def _by_speed(trial: Trial, sound: Sequence[Trial], run: Run) -> Finding:
    vitals, slow = trial.vitals, qualify_speed.why_slow(trial, sound, run)
    unjudged = "" if slow else qualify_speed.why_not_judged(trial, sound, run)
    remarks = {
        slow: slow,
        f"Its clocks were held down by {listed(vitals.slowdowns)}.": vitals.slowdowns,
        f"ECC corrected {counted(vitals.corrected or 0, 'error')}.": vitals.corrected,
        f"The driver reported Xid {listed(seen.xid for seen in vitals.xids)}, which is not critical.": vitals.xids,
        f"Its speed is not judged: {unjudged}.": unjudged,
    }
    message = " ".join(remark for remark, holds in remarks.items() if holds)
    return ("slow", "speed", message) if slow else ("passed", "", message)


def conclude(run: Run, judged: Sequence[Judged]) -> tuple[int, str]:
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
