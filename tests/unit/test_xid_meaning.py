"""doctor, history and explain give one answer about each Xid, at any site."""

from typing import get_args

import pytest

from gpu_health.commands import explain
from gpu_health.common.errors import BadSetting
from gpu_health.doctor import job_log
from gpu_health.doctor.conclusion import conclude
from gpu_health.doctor.diagnosis import diagnose
from gpu_health.doctor.observations import Environment, VisibleDevice
from gpu_health.history.entries import FINDINGS_BY_WEIGHT
from gpu_health.history.findings import xid_entry
from gpu_health.model import xids
from gpu_health.model.facts import Driver, Facts, Gpu, Identity, Owner, Poll, Severity, Usage, XidHit
from gpu_health.model.policy import Policy
from gpu_health.sources.kernel_lines import KernelLines
from gpu_health.state.daemon_findings import Findings

NOW, UNLISTED = 5000.0, 999
CARD, JOB = Identity("0000:1a:00.0", 0, "GPU-a"), Owner("1")
FATAL_WORDS = {
    94: "Contained: PMU. RST: Yes, D-RST: No",
    **dict.fromkeys(range(144, 151), "RLW_REMAP Fatal XC0 i0 Link 00"),
    182: "Recommendation: Perform SBR",
}
# How doctor's words about a recent Xid show whom it blames.
DOCTORS_WORDS = {
    "hardware": "the hardware ended it",
    "either": "either your program or the GPU",
    "program": "a bug in one of its kernels",
    "none": "Nothing here stops CUDA work",
}


def record(xid, words="Ch 00000008"):
    return f"NVRM: Xid (PCI:0000:1a:00): {xid}, pid=5, name=python, {words}"


def doctor(policy, hits=(), error=None):
    gpu = Gpu(CARD, Poll(NOW, Usage("default", None, (), 0)), xid_hits=hits)
    seen = Environment({}, (VisibleDevice(0, CARD.uuid, CARD, tried=True),))
    found = diagnose(Facts((gpu,), Driver(count=1, opened_at=NOW)), seen, Findings(), policy, NOW)
    return conclude(found, seen, error and job_log.from_text(error), NOW).answer.cause


def blamed_in(text, words=xids.BLAME_SENTENCES):
    (blame,) = [blame for blame, sentence in words.items() if sentence in text]
    return blame


def agreed_answer(line, policy):
    """Returns the blame and history's finding for a kernel line, after checking that all commands agree on them."""
    parsed = KernelLines().parse(line, NOW)
    xid, severity = parsed.code, xids.severity(parsed.code, parsed.fatal, policy)
    blame = blamed_in(doctor(policy, hits=(XidHit(xid, severity, NOW - 5, JOB),)), DOCTORS_WORDS)
    assert blamed_in(doctor(policy, error=line)) == blame, line
    if xid in xids.XIDS:
        explained = "\n".join(explain.describe_xid(xid, policy, line))
        assert (blamed_in(explained), f"Severity: {severity}" in explained) == (blame, True), line
    finding = xid_entry(xid, severity, NOW, CARD, False, (JOB,)).finding
    without_blame = "unclear" if severity == "warning" else "nothing"
    assert finding == {"hardware": "hardware", "either": "unclear", "program": "own_code", "none": without_blame}[blame]
    return blame, finding


@pytest.mark.parametrize(("other", "blame", "finding"), [(63, "either", "unclear"), (45, "program", "own_code")])
def test_a_warning_beside_a_programs_xid_leaves_both_commands_in_doubt(other, blame, finding):
    hits = tuple(XidHit(xid, xids.XIDS[xid].severity, NOW - 5, JOB) for xid in (other, 13))
    findings = [xid_entry(hit.xid, hit.severity, NOW, CARD, False, (JOB,)).finding for hit in hits]
    assert (blamed_in(doctor(Policy(), hits), DOCTORS_WORDS), max(findings, key=FINDINGS_BY_WEIGHT.index)) == (
        blame,
        finding,
    )


def test_every_command_follows_the_table():
    answers = {xid: agreed_answer(record(xid), Policy()) for xid in xids.XIDS}
    assert {xid: blame for xid, (blame, _) in answers.items()} == {xid: row.blame for xid, row in xids.XIDS.items()}
    assert [answers[xid][1] for xid in (79, 94, 159, 63, 31, 45)] == [
        *("hardware", "hardware", "unclear", "unclear", "own_code", "nothing")
    ]


def test_the_tables_blame_suits_its_severity():
    pairs = {(row.severity, row.blame) for xid, row in xids.XIDS.items() if xid != 94}
    of_warnings = {("warning", "either"), ("warning", "none")}
    assert pairs == {("critical", "hardware"), ("application", "program"), ("info", "none"), *of_warnings}


@pytest.mark.parametrize("severity", get_args(Severity))
def test_every_command_follows_the_sites_severity(severity):
    expected = {"critical": "hardware", "warning": "unclear", "application": "own_code", "info": "nothing"}[severity]
    for xid in (*xids.XIDS, UNLISTED):
        line, policy = record(xid, FATAL_WORDS.get(xid, "")), Policy(xid_severity={xid: severity})
        _, finding = agreed_answer(line, policy)
        assert finding == ("hardware" if (xid, severity) == (94, "warning") else expected), xid


def test_explain_promises_a_grade_exactly_where_a_record_can_give_one():
    def is_promised(xid, policy):
        return any("critical if its kernel record" in line for line in explain.describe_xid(xid, policy))

    every_word = " ".join(FATAL_WORDS.values())
    graded = {xid for xid in (*xids.XIDS, UNLISTED) if KernelLines().parse(record(xid, every_word), NOW).fatal}
    assert {xid for xid in xids.XIDS if is_promised(xid, Policy())} == graded == set(FATAL_WORDS)
    assert not is_promised(145, Policy(xid_severity={145: "warning"}))


@pytest.mark.parametrize("xid", FATAL_WORDS)
def test_a_fatal_record_blames_the_hardware_and_calls_for_a_reset(xid):
    line = record(xid, FATAL_WORDS[xid])
    assert agreed_answer(line, Policy()) == ("hardware", "hardware")
    assert "What to do: End the GPU's jobs and reset" in "\n".join(explain.describe_xid(xid, Policy(), line))


def test_an_xid_that_the_table_lacks_is_a_warning():
    assert agreed_answer(record(UNLISTED, "Fatal"), Policy()) == ("none", "unclear")
    with pytest.raises(BadSetting, match="counts as warning"):
        list(explain.describe_xid(UNLISTED, Policy()))
