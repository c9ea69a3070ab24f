"""The client: the shape of a daemon's answer, and what each command does with an answer of another shape."""

import json
import threading

import pytest

import status_documents
from gpu_health.client import remote
from gpu_health.client.shape import Shape, WrongShape
from gpu_health.common import threads
from gpu_health.model.status import Status
from other_daemons import http_daemon, older_status, socket_daemon
from rig import PATIENCE, run
from whole_documents import whole

OLDER = "the daemon is older than this command"
READY = whole(status_documents.status(status_documents.gpu(0) | {"fit": True}))
(GPU,) = READY["gpus"]


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (older_status(READY), "has no 'fit'"),
        (READY | {"gpus": [older_status(GPU)]}, "has no 'gpus.0.fit'"),
        (READY | {"fit": "false"}, "wrong type of value for 'fit'"),
        (READY | {"gpus": [{}] * 100_000}, "has no 'gpus.0."),
        ([], "is not a JSON object"),
        (None, "is not a JSON object"),
    ],
)
def test_an_answer_of_another_shape_is_refused_with_what_is_wrong(answer, problem):
    with pytest.raises(WrongShape, match=f"{OLDER}.*{problem}.*Upgrade"):
        Shape(Status).check(answer)


def test_a_newer_daemons_keys_and_reasons_are_kept():
    condition = status_documents.condition("gpu_lost") | {"reason": "not_invented_yet"}
    newer = whole(READY | {"fit": False, "conditions": [condition], "new_key": 1})
    with http_daemon(newer) as url:
        done = run("check", f"--url={url}", "--format=json")
    assert (done.returncode, json.loads(done.stdout)) == (1, {"summary": "not_invented_yet", **newer})


@pytest.mark.parametrize("command", ["check", "history"])
@pytest.mark.parametrize("answer", [older_status(READY), b"<html>"], ids=["older", "another program"])
def test_a_command_cannot_tell_from_such_an_answer(command, answer):
    with http_daemon(answer) as url:
        done = run(command, f"--url={url}")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (3, "", 1)
    assert OLDER in done.stderr


def test_an_unreadable_time_is_refused_in_one_line():
    with http_daemon(READY | {"gpus": [GPU | {"proof": {"time": "yesterday", "by": "probe"}}]}) as url:
        done = run("check", f"--url={url}")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (3, "", 1)
    assert "yesterday" in done.stderr


def test_an_older_daemon_in_a_fleet_gets_a_row_that_says_so():
    with http_daemon(READY) as current, http_daemon(older_status(READY)) as older:
        done = run("check", f"--url={current}", f"--url={older}", "--format=json")
    first, second = json.loads(done.stdout)["nodes"]
    assert (done.returncode, first["url"], first["fit"], second["fit"]) == (3, older, None, True)
    assert OLDER in first["problems"]


def test_probe_cannot_tell_from_an_older_daemons_socket(node):
    with socket_daemon(node.state, {"status": older_status(READY), "outcomes": {"GPU-0": "passed"}, "held_by": []}):
        done = node.command("probe")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (3, "", 1)
    assert OLDER in done.stderr


def test_a_refusal_carries_its_http_status():
    with http_daemon(READY, http_status=404) as url, pytest.raises(remote.NoStatus) as refusal:
        remote.fetch_status(remote.Endpoint(remote.parse_url(url)), PATIENCE)
    assert refusal.value.http_status == 404


def test_a_bad_variable_stops_only_a_check_that_would_use_it():
    bad = {"GPU_HEALTH_POLL_INTERVAL": "often", "GPU_HEALTH_CONFIG_FILE": "/nonexistent"}
    with http_daemon(READY) as url:
        assert run("check", f"--url={url}", env=bad).returncode == 0
        assert run("check", f"--url={url}", "--poll.interval=often").returncode == 2
    assert run("check", "--demo", env=bad).returncode == 2


def test_a_call_that_hangs_is_left_behind():
    ending = threading.Event()
    assert threads.run_each(lambda _: ending.wait(), ["hung"], timeout=0.01) == {"hung": None}
    ending.set()


def test_calls_take_turns_and_none_starts_after_the_deadline():
    assert threads.run_each(str.upper, "abc", PATIENCE, at_once=2) == {"a": "A", "b": "B", "c": "C"}
    assert threads.run_each(str.upper, "abc", PATIENCE, deadline=0) == {}


def test_the_error_of_a_call_reaches_the_caller():
    with pytest.raises(ValueError, match="invalid literal"):
        threads.run_each(int, ["x"], PATIENCE)
