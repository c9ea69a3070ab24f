"""The files through which qualify reaches the rest: its results, and the announcement of a run."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from dataclasses import replace

import pytest

from gpu_health.common.errors import CannotTell
from gpu_health.model.facts import Identity
from gpu_health.model.qualification import Qualification, SpeedFactors
from gpu_health.monitor import cards as card_results
from gpu_health.monitor.cards import Cards
from gpu_health.monitor.qualify_watch import QualifyWatch
from gpu_health.monitor.state_format import Card
from gpu_health.state import pauses, qualify_results, qualify_runs
from gpu_health.state.folder import StateFolder
from gpu_health.state.qualify_runs import AnnouncedTarget, announced
from programs import ROOT

CARD, OTHER = Identity("0000:18:00.0", 0, "GPU-a"), Identity("0000:28:00.0", 1, "GPU-b")
PASSED = Qualification(CARD.uuid, CARD.address, "passed", speeds={"memory": 2e12}, setting=SpeedFactors(700, 16, 5))


@pytest.fixture
def folder(tmp_path):
    return StateFolder(tmp_path / "state")


def test_bad_runs_and_other_cards_never_push_out_a_cards_good_speeds(folder):
    qualify_results.record(folder, [PASSED, replace(PASSED, target="MIG-1"), replace(PASSED, uuid=OTHER.uuid)])
    qualify_results.record(folder, [replace(PASSED, outcome="slow", speeds={"memory": 1e12})] * 50)
    assert [(past.speeds, past.setting) for past in qualify_results.past_speeds(folder, CARD.uuid)] == [
        (PASSED.speeds, PASSED.setting)
    ]
    assert len(qualify_results.read(folder)) == 3 + 8


def test_runs_that_end_together_all_count(folder):
    results = [[replace(PASSED, uuid=f"GPU-{number}")] for number in range(6)]
    threads = [threading.Thread(target=qualify_results.record, args=(folder, each)) for each in results]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    numbers = [result.number for result in qualify_results.read(folder)]
    assert (len(numbers), numbers) == (6, sorted(set(numbers)))


def test_numbers_rise_when_the_clock_goes_back(folder, monkeypatch):
    qualify_results.record(folder, [PASSED])
    monkeypatch.setattr(time, "time", lambda: 5.0)
    qualify_results.record(folder, [PASSED])
    first, second = qualify_results.read(folder)
    assert second.number > first.number


def test_what_could_not_be_read_back_is_not_written(folder):
    odd = replace(PASSED, message="a\x1b[2J\udc80" + "b" * 5000, speeds={"memory": float("inf"), "fp32": 1.0})
    qualify_results.record(folder, [odd])
    (result,) = qualify_results.read(folder)
    assert (result.message.isprintable(), len(result.message), result.speeds) == (True, 1000, {"fp32": 1.0})


def test_clearing_a_result_ends_it_alone_also_for_a_daemon_that_had_read_it(folder):
    def standing():
        cards.take_results(QualifyWatch(folder, 30).results(), "", 0, 0)
        return [result.uuid for card in cards.saved() for result in card_results.findings(card)]

    cards, failed = Cards([Card(CARD), Card(OTHER)], 0), replace(PASSED, outcome="failed")
    qualify_results.record(folder, [failed, replace(failed, uuid=OTHER.uuid)])
    assert standing() == [CARD.uuid, OTHER.uuid]
    assert qualify_results.clear(folder, [qualify_results.read(folder)[0].number, 1]) == 1
    assert standing() == [OTHER.uuid]
    qualify_results.record(folder, [failed])
    assert standing() == [CARD.uuid, OTHER.uuid]


def test_a_damaged_file_is_reported_and_then_set_aside(folder):
    folder.path.mkdir()
    (folder.path / "qualified.json").write_text('{"version": 1, "results": [')
    watch = QualifyWatch(folder, 30)
    assert (watch.results(), qualify_results.past_speeds(folder, CARD.uuid)) == ({}, [])
    assert "damaged" in watch.trouble
    assert "qualified.damaged" in qualify_results.record(folder, [PASSED])
    assert (list(watch.results()), watch.trouble) == ([CARD.uuid], "")


def test_the_first_format_opens_whole(folder):
    folder.path.mkdir()
    stored = shutil.copy(ROOT / "tests/data/qualified-1.json", folder.path / "qualified.json")
    for read, written in zip(qualify_results.read(folder), json.loads(stored.read_text())["results"], strict=True):
        assert written.pop("setting").items() <= vars(read.setting).items()
        assert written.items() <= vars(read).items()


def test_a_daemon_that_does_not_know_the_request_loses_nothing(folder):
    """Release 0.1.0 hangs up on one."""
    folder.path.mkdir()
    with socket.socket(socket.AF_UNIX) as listener, folder.socket_path() as path:
        listener.bind(path)
        listener.listen()
        old_daemon = threading.Thread(target=lambda: listener.accept()[0].close())
        old_daemon.start()
        assert "No daemon answered. The results are kept" in qualify_results.record(folder, [PASSED])
        old_daemon.join()
    assert len(qualify_results.read(folder)) == 1


def test_a_user_who_may_not_write_is_told_so_and_still_obeys_a_pause(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the folders above it may be root's alone
    folder, is_root = StateFolder(type(tmp_path)(".")), os.geteuid() == 0
    pause = pauses.add(folder, False, 600, False).rename("later")
    tmp_path.chmod(0o555)
    os.seteuid(65534 if is_root else os.geteuid())
    try:
        told = qualify_results.record(folder, [PASSED])
        with announced(folder, [AnnouncedTarget(CARD)], 60, in_job=True) as run:
            assert (run.is_known, run.why_stop(), folder.is_announced("driver")) == (False, "", True)
            with pytest.raises(CannotTell, match="another qualify"), announced(folder, [AnnouncedTarget(CARD)], 60):
                pass
            os.seteuid(os.getuid())
            tmp_path.chmod(0o755)
            pause.rename("pause-1.json")
            assert run.why_stop() == "a pause"
    finally:
        os.seteuid(os.getuid())
    assert "not recorded" in told
    assert "as root or as the daemon's user" in told


@pytest.mark.parametrize(
    ("first", "second", "is_refused"),
    [
        (AnnouncedTarget(CARD), AnnouncedTarget(CARD), True),
        (AnnouncedTarget(CARD), AnnouncedTarget(CARD, "MIG-1"), True),
        (AnnouncedTarget(CARD, "MIG-1"), AnnouncedTarget(CARD, "MIG-1"), True),
        (AnnouncedTarget(CARD, "MIG-1"), AnnouncedTarget(CARD, "MIG-2"), False),
        (AnnouncedTarget(CARD), AnnouncedTarget(OTHER), False),
    ],
)
def test_a_second_run_is_refused_only_on_the_same_gpu(folder, first, second, is_refused):
    with announced(folder, [first], 60):
        try:
            with announced(folder, [second], 60):
                assert not is_refused
        except CannotTell as error:
            assert (is_refused, "another qualify is running" in str(error)) == (True, True)
        assert [run.targets for run in qualify_runs.current(folder)] == [(first,)]
    assert os.listdir(folder.path) == []


def test_a_full_pause_refuses_a_run_and_the_pause_that_a_prolog_leaves_does_not(folder):
    pauses.add(folder, True, 60, False)
    with announced(folder, [AnnouncedTarget(CARD)], 60) as run:
        assert run.why_stop() == ""
    pauses.add(folder, False, 60, False)
    with pytest.raises(CannotTell, match="paused"), announced(folder, [AnnouncedTarget(CARD)], 60):
        pass


@pytest.mark.parametrize(
    ("in_job", "names", "spare_jobs", "is_asked"),
    [
        (False, [], True, True),
        (False, ["0"], False, True),
        (False, ["mig-1"], False, True),
        (False, ["1", "MIG-2"], False, False),
        (True, ["GPU-a"], False, True),
        (True, ["GPU-a"], True, False),
        (True, ["0"], False, False),  # the job's GPU 0 need not be the node's
    ],
)
def test_which_runs_are_asked_to_stop(folder, in_job, names, spare_jobs, is_asked):
    with announced(folder, [AnnouncedTarget(CARD, "MIG-1")], 60, in_job) as run:
        held_by = qualify_runs.end(folder, names, "a job", 0, spare_jobs)
        assert (held_by, run.why_stop()) == (([os.getpid()], "a job") if is_asked else ([], ""))


def test_a_child_that_outlives_its_run_is_waited_for_and_soon_counts_as_any_process(folder):
    watch = QualifyWatch(folder, 30)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        with announced(folder, [AnnouncedTarget(CARD)], 60) as run:
            run.started(child.pid)
        assert qualify_runs.end(folder, [], "a job", 0) == [child.pid]
        with (
            pytest.raises(CannotTell, match=f"pid {child.pid} has not ended"),
            announced(folder, [AnnouncedTarget(CARD)], 60),
        ):
            pass
        now = time.monotonic()
        assert (list(watch.runs(now)), list(watch.runs(now + 11))) == ([CARD.uuid], [])
    assert (qualify_runs.current(folder, tidy=True), os.listdir(folder.path)) == ([], [])


def test_a_run_counts_for_the_polls_that_it_overlapped_and_not_once_it_is_overdue(folder):
    watch, now = QualifyWatch(folder, 30), time.monotonic()
    with announced(folder, [AnnouncedTarget(CARD)], 60):
        assert not QualifyWatch(folder, 30).runs(now + 400)
        assert watch.runs(now)
    assert watch.runs_during(now + 1, now + 1.5, now + 2)
    assert not watch.runs_during(now + 3, now + 3.5, now + 4)
