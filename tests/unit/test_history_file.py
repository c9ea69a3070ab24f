"""The history file: its format, its bounds, and the answers that it gives."""

import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_health.config.values import parse_size
from gpu_health.history import database, query, reader, writer
from gpu_health.history.entries import Batch, Entry, JobStay, WatchedPeriod
from gpu_health.history.findings import xid_entry
from gpu_health.history.query import Query
from gpu_health.model.facts import Identity, Owner
from gpu_health.model.xids import XIDS
from gpu_health.outputs import history_text

VERSION_1 = Path(__file__).parents[1] / "data/history-1.sql"
DAY, ROOMY = 86400, writer.HistoryLimits(90 * 86400, 2**24)
OLD, NEW = (Identity("0000:18:00.0", 0, uuid, minor=1) for uuid in ("GPU-old", "GPU-new"))
OTHER = Identity("0000:28:00.0", 1, "GPU-other", minor=0)
A, B, POD = Owner("1"), Owner("12"), Owner(pod_uid="u", pod_namespace="ml", pod_name="p")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd ?#% name.db"


def xid(code, *owners, card=NEW, unix=1000):
    return xid_entry(code, XIDS[code].severity, unix, card, False, owners)


def write(path, *entries, boot="b", elapsed=0, bounds=ROOMY, **more):
    with database.writing(path) as db:
        writer.write(db, Batch(boot, [(os.urandom(8).hex(), entry) for entry in entries], **more), elapsed, bounds)


def read(path, names=True, now_gap=None, unix=0, **asked):
    with database.reading(path) as db:
        return reader.read(db, Query(**asked), names, now_gap, unix)


def xids(path, **asked):
    return [event["xid"] for event in read(path, **asked)["events"]]


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ({}, [79, 13, 31, 43]),
        ({"job": "1"}, [79, 43]),
        ({"job": "%"}, []),
        ({"job": "' OR 1 --"}, []),
        ({"pod": "u"}, [31]),
        ({"pod": "p"}, [31]),
        ({"pod": "ml/p"}, [31]),
        ({"pod": "ml"}, []),
        ({"gpus": ("0",)}, [13, 43]),
        ({"gpus": ("/dev/nvidia0",)}, [31]),
        ({"gpus": ("18:00.0",)}, [79, 13, 43]),
        ({"gpus": ("gpu-OLD", "1")}, [79, 31]),
        ({"gpus": ("GPU-%", "7")}, []),
        ({"gpus": ("0",), "job": "12", "since": 1500}, [43]),
        ({"limit": 2}, [31, 43]),
    ],
)
def test_narrowing(path, asked, found):
    write(path, xid(79, A, card=OLD), xid(13, B), xid(31, POD, card=OTHER), xid(43, A, B, unix=2000))
    assert xids(path, **asked) == found


@pytest.mark.parametrize(
    ("entries", "finding", "words"),
    [
        ([xid(79, B, A), xid(13, A), xid(45, A)], "hardware", "The hardware failed while job 1 was using it: Xid 79"),
        ([xid(94, A)], "hardware", "Xid 94"),
        ([xid(13, A), xid(45, A), xid(79, B)], "own_code", "Job 1's own code raised an Xid: Xid 13"),
        ([xid(13, A, B)], "unclear", "Either job 1 or another process on the same GPU"),
        ([xid(109, A)], "unclear", "may have affected it"),
        ([xid(159, A), xid(13, A)], "unclear", "Xid 159"),
        ([xid(45, A)], "nothing", "No fault was recorded for job 1, and the daemon was watching all the time"),
        ([xid(79)], "nothing", "No fault was recorded for job 1"),
    ],
)
def test_the_answer_whatever_the_limit(path, entries, finding, words):
    later = [Entry("state", 1, "", owners=(A,))] * 3 * (finding != "nothing")
    write(
        path,
        *entries,
        *later,
        watches=[WatchedPeriod("a", 60, 2000, "stopped", 60, 2000)],
        stays=[JobStay("s", A, "", 100, 1500)],
    )
    document = read(path, job="1", limit=1)
    assert document["finding"] == finding
    assert words in document["answer"]
    assert {event["slurm_job"] for event in document["events"]} <= {"1"}


@pytest.mark.parametrize(
    ("asked", "doubt"),
    [
        ({"job": "7"}, ""),
        ({"gpus": ("0",), "since": 1500}, ""),
        ({"gpus": ("9", "GPU-typo")}, " The history has no entry for GPU 9 and GPU-typo."),
        (
            {"job": "7_2"},
            " Array jobs and heterogeneous jobs are recorded under their raw id."
            " This command finds that id by itself: gpu-health-exporter doctor --job 7_2",
        ),
    ],
)
def test_finding_nothing_is_doubted_where_nothing_could_be_found(path, asked, doubt):
    write(path, xid(79, A), watches=[WatchedPeriod("a", 60, 2000, "stopped")])
    assert read(path, **asked)["answer"].partition(".")[2] == doubt


def test_the_answer_is_cant_tell_where_the_daemon_never_watched(path):
    assert list(history_text.report(read(path), [])) == [
        *("Not watching:", "  the whole time: no history was kept", ""),
        "Can't tell: no history was kept.",
    ]
    write(path, xid(79, A), watches=[WatchedPeriod("a", 60, 2000, "stopped")])
    assert read(path, since=2500)["answer"] == "Can't tell: the daemon was not running."


@pytest.mark.parametrize(
    ("given_id", "job"), [("7.0", "7"), ("7.batch", "7"), ("7_2", "7_2"), ("sEKNKTV3", "sEKNKTV3")]
)
def test_step_stands_for_its_job(given_id, job):
    assert query.from_url(f"job={given_id}", 0).job == job


def test_card_failed_even_if_no_one_job_is_known_to_have_been_hit(path):
    write(path, Entry("fault", 1, "", NEW, reason="ecc_uncorrectable", owners=(A, B), finding="unclear"), xid(13, POD))
    assert [read(path, **asked)["finding"] for asked in ({"job": "1"}, {"gpus": ("0",)})] == ["unclear", "hardware"]


def test_cards_answer_points_to_a_fault_of_the_whole_node(path):
    write(path, xid(45), Entry("fault", 1000, "", reason="driver_hung", finding="hardware"))
    assert "The node as a whole had the fault driver_hung" in read(path, gpus=("0",))["answer"]
    assert "as a whole" not in read(path, gpus=("0",), since=1500)["answer"]


def test_names_are_only_for_those_who_may_see_them(path):
    write(
        path, replace(xid(13), line="pid=1, name=secret, Ch 8"), Entry("state", 1, "", detail="secret", has_names=True)
    )
    assert (str(read(path)).count("secret"), str(read(path, names=False)).count("secret")) == (3, 0)
    assert path.stat().st_mode & 0o777 == 0o600


def test_card_is_named_once_nvml_knows_it(path):
    guess = replace(xid(13, card=OLD), is_guess=True)
    write(path, guess, boot="earlier")
    write(path, guess, named=[NEW])
    assert [event["uuid"] for event in read(path)["events"]] == ["GPU-old", "GPU-new"]


def test_when_we_were_not_watching(path):
    def gaps(**more):
        return [(gap["reason"], gap["until"] and gap["until"][-6:-1]) for gap in read(path, **more)["unwatched"]]

    assert (gaps(), path.exists()) == ([("not_started", None)], False)
    write(
        path,
        watches=[
            WatchedPeriod("a", 60, 70, "paused"),
            WatchedPeriod("b", 120, 130),
            WatchedPeriod("c", 180, 190, "stopped"),
        ],
    )
    write(path, boot="next", watches=[WatchedPeriod("d", 240, 250)])
    assert gaps(unix=260) == [("not_started", "01:00"), ("paused", "02:00"), ("stopped", "03:00"), ("reboot", "04:00")]
    assert gaps(unix=260, since=245) == []
    assert gaps(unix=260, since=245, now_gap="stopped") == [("stopped", None)]
    assert gaps(unix=900, since=245) == [("unwritten", None)]


def test_age_goes_by_running_time_and_not_by_the_wall_clock(path):
    write(path, xid(79, unix=1000), watches=[WatchedPeriod("a", 0, 1)])
    write(path, xid(13, unix=1000 + 365 * DAY), elapsed=89 * DAY, watches=[WatchedPeriod("a", 0, 1)])
    assert xids(path) == [79, 13]
    write(path, elapsed=2 * DAY)
    assert (xids(path), read(path)["unwatched"][0]["reason"]) == ([13], "dropped")


def test_users_xids_do_not_push_a_fault_out_of_a_full_file(path):
    bounds = ROOMY._replace(size=2**18)
    write(path, xid(79, A))
    for _ in range(8):
        write(path, *[replace(xid(13, B), line="x" * 500)] * 200, bounds=bounds)
    assert bounds.size / 2 < path.stat().st_size <= bounds.size
    assert xids(path, job="1") == [79]


def test_a_wrong_clock_neither_makes_a_gap_nor_hides_one(path):
    def boot(name, offset, job, *watched):
        watches = [WatchedPeriod(f"{name}{a}", a + offset, b + offset, "paused", a, b) for a, b in watched]
        write(path, boot=name, watches=watches, stays=[JobStay(name, Owner(job), "", 20 + offset, 80 + offset, offset)])

    boot("right", 1000, "1", (10, 90))
    boot("ahead", 30 * DAY, "2", (10, 40), (50, 90))
    boot("right again", 2000, "3", (10, 90))
    assert [read(path, job=job)["unknown_reason"] for job in "123"] == ["", "paused", ""]


def test_a_job_whose_events_were_dropped_stays_unknown_when_an_older_fault_is_dropped(path):
    watch = WatchedPeriod("a", 0, 9000, None, 0, 9000)
    write(path, xid(79, B, unix=10), watches=[watch], elapsed=1)
    write(path, *[replace(xid(13, A), line="x" * 500)] * 10, stays=[JobStay("s", A, "", 900, 1100)], elapsed=DAY)
    write(path, *[replace(xid(13, B, unix=2000), line="x" * 500)] * 600, bounds=ROOMY._replace(size=2**18))
    write(path, watches=[watch], elapsed=89.5 * DAY)
    assert (79 in xids(path), read(path, job="1")["unknown_reason"]) == (False, "dropped")


def test_a_run_that_a_crash_ended_is_not_mixed_with_the_next_run(path):
    for boot, began, until in (("crashed", 100, None), ("next", 5000, 5100)):
        watch = WatchedPeriod(boot, began - 50, began + 500, None, began - 50, began + 500)
        write(path, boot=boot, watches=[watch], stays=[JobStay(boot, A, "", began, until)])
    asked = ({"since": 40, "until": 700}, {"since": 4900, "until": 5200})
    assert [read(path, job="1", **times)["unknown_reason"] for times in asked] == ["reboot", ""]


def test_stays_and_entries_for_jobs_do_not_fill_the_file_or_push_a_fault_out(path):
    bounds = ROOMY._replace(size=2**18)
    write(path, xid(79, A))
    for first in range(0, 4000, 200):
        jobs = [Owner(f"9{number}") for number in range(first, first + 200)]
        entries = [Entry("job", 1, "", NEW, owners=(job,), finding="hardware") for job in jobs]
        write(path, *entries, stays=[JobStay(job.slurm_job, job, "", 1, 2) for job in jobs], bounds=bounds)
    assert path.stat().st_size <= bounds.size
    assert (xids(path), read(path, job="93999")["was_seen"], read(path, job="90")["was_seen"]) == ([79], True, False)


def test_the_file_is_searched_once_however_many_gpus_are_named(path):
    write(path, xid(79, A), xid(13, card=OTHER))

    def statements(names):
        with database.reading(path) as db:
            db.set_trace_callback((seen := []).append)
            assert len(reader.read(db, Query(gpus=("0", *names)), True, None, 0)["events"]) == 1
        return len(seen)

    many = [name for number in range(2, 66) for name in (f"{number}", f"/dev/nvidia{number}", f"GPU-{number}")]
    assert statements(many) == statements([])


def test_a_slow_reader_of_an_export_does_not_lock_the_writer_out(path, monkeypatch):
    monkeypatch.setattr(database, "_WAIT_FOR_LOCK", 0)
    write(path, *[xid(13)] * 2500)
    with database.reading(path) as db:
        events = reader.stream(db, reader.select(db, Query(limit=9999), True, None, 0).ids, Query(), True)
        next(events)
        write(path, xid(79))
        assert sum(1 for _ in events) == 2499


def test_a_bundle_has_a_fault_that_is_older_than_its_limit(path):
    write(path, xid(79, A), *[xid(13, B)] * 5)
    with database.reading(path) as db:
        assert [event["xid"] for event in reader.with_old_faults(db, Query(limit=2), 0)["events"]] == [79, 13, 13]


def test_write_that_a_kill_cut_short_is_not_read(path, tmp_path):
    write(path, xid(79))
    killed = tmp_path / "killed"
    killed.mkdir()
    with database.writing(path) as db:  # more than the cache holds, so that the file itself is changed
        writer.write(db, Batch("b", [(str(key), replace(xid(13), line="x" * 900)) for key in range(900)]), 0, ROOMY)
        copies = [Path(shutil.copy(file, killed)) for file in sorted(tmp_path.glob("*.db*"))]
    before = [copy.read_bytes() for copy in copies]
    assert (len(copies), xids(copies[0])) == (2, [79])
    assert [copy.read_bytes() for copy in copies] == before


@pytest.mark.parametrize(
    ("script", "cause"),
    [("PRAGMA user_version = 2", "version is 2"), ("PRAGMA application_id = 1", "another program"),
     ("DROP TABLE boots", "no such table"), ("UPDATE events SET time = 'noon'", "unsupported operand")],
)  # fmt: skip
def test_damage_is_told_from_passing_trouble(path, script, cause):
    write(path, xid(79))
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)
    with pytest.raises(database.Damaged, match=cause):
        read(path)


def test_a_second_damaged_file_does_not_replace_the_first(path):
    for content in ("first", "second"):
        path.write_text(content)
        database.set_aside(path)
    assert sorted(file.read_text() for file in path.parent.iterdir()) == ["first", "second"]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be two users")
def test_another_users_file_is_one_to_set_aside(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.chdir(tmp_path)  # the other user can't get there from the root
    write(tmp_path / "history.db", xid(31))
    os.seteuid(65534)
    try:
        with pytest.raises(database.Damaged, match="belongs to user 0"):
            write(Path("history.db"), xid(13))
    finally:
        os.seteuid(0)
    assert xids(tmp_path / "history.db") == [31]


def test_version_1_opens_and_takes_more(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(VERSION_1.read_text())
    assert [read(path, job=job)["finding"] for job in ("77", "78")] == ["hardware", "unknown"]
    write(path, xid(31), stays=[JobStay("s", A, "", 100, 1500)])
    assert read(path, job="1")["was_seen"]
    [cause, fault] = read(path, job="77")["events"]
    assert (cause["xid"], cause["serial"], fault["reason"]) == (79, "1654000000001", "gpu_lost")
    assert cause["line"].endswith("name=python, Ch 00000008")
    assert [code for code in xids(path) if code] == [13, 79, 31]


@pytest.mark.parametrize(
    "text", ["job=", "job=1&job=2", "user=ann", "gpus=all", "since=noon", "since=9999-99-99", "limit=1001", "pod=%00"]
)
def test_bad_query_names_its_parameter(text):
    with pytest.raises(ValueError, match=f"^{text.partition('=')[0]}: expected"):
        query.from_url(text, 0)


@given(st.from_regex(r"[a-z0-9&=/%+#?]{1,20}", fullmatch=True), st.integers(0, 2**31), st.integers(1, 1000))
def test_query_survives_the_url(name, since, limit):
    asked = Query(name, name, ("0", "0000:18:00.0"), since, limit, since + 5, name)
    assert query.from_url(asked.as_url(), 0) == asked


@pytest.mark.parametrize(("text", "size"), [("50MiB", 50 * 2**20), ("1.5 gb", 1_500_000_000), ("2097152", 2**21)])
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("reason", "stored", "expected"),
    [
        ("compute_prohibited", False, False),
        ("thermal_slowdown", True, True),
        # Earlier releases stored no answer.
        ("compute_prohibited", None, True),
        ("row_remap_pending", None, True),
        ("thermal_slowdown", None, False),
        ("", None, False),
    ],
)
def test_an_event_says_whether_its_condition_made_the_gpu_unfit(path, reason, stored, expected):
    write(path, Entry("state", 1, "", NEW, reason=reason, makes_unfit=stored), xid(79))
    events = [(event["makes_unfit"], event["severity"]) for event in read(path)["events"]]
    assert events == [(expected, ""), (False, "critical")]
