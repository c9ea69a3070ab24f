"""When the setting require-pass starts its test, and when it gives up. The hooks' tests have the rest."""

import time

import pytest

from gpu_health.common.text import iso_time
from gpu_health.slurm import settings
from gpu_health.slurm.background import TIMED_OUT, BackgroundRun, BackgroundRunner
from gpu_health.slurm.required_pass import decide, has_passed_since
from gpu_health.state.folder import StateFolder
from gpu_health.status.devices import Device
from processes import alive
from rig import PATIENCE, becomes, soon
from status_documents import gpu

WANTED = BackgroundRun("qualify --for 5m", fault=100, boot_id="b", began=600, tries=1)
BEGAN = "the node must pass qualify, which began at 1970-01-01T00:10:00Z"
ADMIN = ", so an admin must decide"


@pytest.mark.parametrize(
    ("last", "note", "tries"),
    [
        (None, BEGAN, 1),
        ({"is_running": True, "fault": 50}, BEGAN, None),
        ({"status": 0}, "", None),
        ({"status": 0, "boot_id": "earlier"}, "", None),
        ({"status": 0, "fault": 50}, BEGAN, 2),
        ({"status": 0, "command": "true"}, BEGAN, 1),
        (
            {"status": 0, "fault": 50, "tries": 3},
            f"qualify ran 3 times, and the last run was followed by a fault{ADMIN}",
            None,
        ),
        ({"status": 1}, f"qualify failed with exit status 1{ADMIN}", None),
        ({"status": 1, "fault": 50}, BEGAN, 2),
        ({"status": 1, "tries": 3, "boot_id": "earlier"}, BEGAN, 1),
        ({"status": 2, "command": "qualify --fro 5m"}, BEGAN, 1),
        ({"status": TIMED_OUT}, f"qualify did not end within require-pass-timeout{ADMIN}", None),
        ({"status": 3, "tries": 2}, BEGAN, 3),
        ({"status": 3, "tries": 3}, f"qualify ran 3 times, and the last run reached no result{ADMIN}", None),
        ({}, BEGAN, 2),
        ({"status": 137, "tries": 3}, f"qualify ran 3 times, and the last run was killed{ADMIN}", None),
    ],
)
def test_what_follows_the_last_trial(last, note, tries):
    said, start, needs_admin = decide(WANTED, None if last is None else WANTED._replace(**last), has_jobs=False)
    assert (said, start and start.tries) == (note, tries)
    assert needs_admin == note.endswith(ADMIN)


@pytest.mark.parametrize(
    ("outcome", "seconds_after_the_fault", "counts"),
    [("passed", 1, True), ("slow", 1, True), ("passed", 0, False), ("passed", -3600, False), ("failed", 1, False)],
)
def test_only_a_pass_after_the_fault_counts(outcome, seconds_after_the_fault, counts):
    fault = 1_800_000_000
    result = {"outcome": outcome, "time": iso_time(fault + seconds_after_the_fault)}
    assert has_passed_since(Device(gpu(0) | {"qualify": result}), fault) == counts


def test_nothing_is_started_beside_a_job_or_another_test():
    assert decide(WANTED, None, has_jobs=True)[:2] == ("the node must pass qualify, once its jobs have ended", None)
    assert decide(WANTED, None, has_jobs=False, is_free=False)[:2] == ("the node must pass qualify", None)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("Qualify", ["qualify"]),
        ('"qualify --for 5m"', ["qualify", "--for", "5m"]),
        ("burn 'a b'", ["burn", "a b"]),
        ("no", []),
    ],
)
def test_the_setting_is_read_as_it_was_meant(value, words):
    read, mistakes = settings.parse(f"require-pass = {value}")
    assert (list(read.require_pass), mistakes) == (words, [])


def test_a_setting_that_names_no_test_is_a_mistake():
    assert settings.parse("require-pass = yes")[1] == ["1: require-pass: expected qualify, or a command"]
    read, _ = settings.parse("require-pass = no-such-test")
    assert "require-pass: there is no program 'no-such-test' on the hooks' path" in settings.with_files_checked(read)[1]


def start(tmp_path, script, timeout=600):
    trials = BackgroundRunner(StateFolder(tmp_path), "trial")
    trials.start(WANTED, ["sh", "-c", script], {"PATH": "/usr/bin:/bin"}, timeout)
    return trials


@pytest.mark.parametrize(("script", "timeout", "status"), [("echo 0; exit 7", 600, 7), ("sleep 600", 0.1, TIMED_OUT)])
def test_a_trials_end_is_noted(tmp_path, script, timeout, status):
    trials = start(tmp_path, script, timeout)
    becomes(lambda: (trials.last().is_running, trials.last().status), (False, status))


def test_a_trial_is_ended_with_its_children(tmp_path):
    trials = start(tmp_path, "sleep 600 & echo $!; wait")
    soon(trials.log.read_text)
    trials.forget()
    assert trials.end(time.monotonic() + PATIENCE)
    assert (trials.last().is_running, trials.last().status) == (False, 143)
    becomes(lambda: alive(int(trials.log.read_text().split()[0])), False)
