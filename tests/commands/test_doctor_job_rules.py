"""The rules of `doctor --job`: which run, which logs, which nodes, and which cause."""

import os
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_health.doctor import job_log
from gpu_health.doctor.job import inquiry, log_files, report, runs
from gpu_health.doctor.job.conclusion import conclude
from gpu_health.doctor.job.inquiry import Question
from gpu_health.doctor.job.model import JobRecord, Logs, Run, SlurmNode
from gpu_health.history.query import Query
from node_answers import ANSWERS, answer

FAILED = JobRecord(
    "7", "FAILED", node_list="n0", node_count=1, start=50, end=110, exit_status=1, name="a[b]", user="ann"
)
STEPS = "step 1 loss 0.5\n" * 50
TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n'
LOGS = {
    "none": "",
    "oom": "torch.OutOfMemoryError: CUDA out of memory.\n",
    "warned": "WARNING: CUDA out of memory.\n",
    "ecc": f"WARNING: CUDA out of memory.\n{STEPS}RuntimeError: CUDA error: uncorrectable ECC error encountered\n",
    "illegal": "RuntimeError: CUDA error: an illegal memory access was encountered\n",
    "nccl": "Watchdog caught collective operation timeout\n",
    "fabric": "RuntimeError: CUDA error: system not yet initialized\n",
    "dmesg": "[Mon Dec  7 03:12:40 2026] NVRM: Xid (PCI:0000:18:00): 79, GPU has fallen off the bus.\n",
    "nfs": f"{TRACEBACK}OSError: [Errno 116] Stale file handle\n",
    "launcher": f"NCCL WARN ncclRemoteError\n{TRACEBACK}elastic.rendezvous.api.RendezvousClosedError\n",
    "python": f"{TRACEBACK}KeyError: 3\n",
}


def inquire(kinds, log="none", state="FAILED", requeued_as=None, guesses=(), **changes):
    run = Run((replace(FAILED, state=state, **changes),), requeued_as)
    questions = [Question(SlurmNode(f"n{n}", ""), Query(), n in guesses) for n in range(len(kinds))]
    found = next(
        inquiry.ask([(run, questions)], lambda _: [answer(each) if isinstance(each, str) else each for each in kinds])
    )
    return found._replace(logs=Logs(reported=job_log.from_bytes(LOGS[log].encode())))


def said(found):
    return "\n".join(report.text(report.document([(found, conclude(found))], [found.run], [])))


@pytest.mark.parametrize(
    ("kinds", "log", "state", "blame", "nodes", "words"),
    [
        ("xid43 xid79", "nccl", "FAILED", "hardware", "n1", "Xid 79"),
        ("xid43 xid79", "illegal", "TIMEOUT", "hardware", "n1", "--exclude=n1"),
        ("xid79", "none", "RUNNING", "hardware", "n0", "If the job has stopped working"),
        ("old_ecc", "none", "FAILED", "hardware", "n0", "ecc_uncorrectable"),
        ("old_ecc", "oom", "FAILED", "unclear", "n0", "smaller batch"),
        ("old_loss", "oom", "FAILED", "hardware", "n0", "gpu_lost"),
        ("silent", "ecc", "FAILED", "hardware", "n0", "n0 did not answer"),
        ("xid43 silent", "ecc", "FAILED", "hardware", "n1", "probably on n1"),
        ("fine fine", "ecc", "FAILED", "hardware", "", "No node's history"),
        ("fine hidden", "ecc", "FAILED", "hardware", "n1", "ecc_uncorrectable"),
        ("xid43 silent", "nccl", "NODE_FAIL", "node", "n1", "a node failed"),
        ("fine rebooted", "none", "NODE_FAIL", "node", "n1", "probably n1"),
        ("silent silent", "none", "NODE_FAIL", "node", "", "a node failed"),
        ("fine stopped", "none", "FAILED", "node", "n1", "The Prolog did not let the job start"),
        ("no_mig", "python", "FAILED", "node", "n0", "mig_no_instances"),
        ("leaked", "oom", "FAILED", "node", "n0", "memory_unaccounted"),
        ("hidden", "none", "FAILED", "unclear", "n0", "ecc_uncorrectable"),
        ("fine", "fabric", "FAILED", "node", "n0", "fabric"),
        ("links silent", "oom", "FAILED", "program", "", "Also recorded on n0"),
        ("fine", "nccl", "OUT_OF_MEMORY", "program", "", "--mem"),
        ("links xid43", "illegal", "FAILED", "unclear", "n0", "nvlink_down"),
        ("xid43 silent", "illegal", "FAILED", "unclear", "n1", "so would a failure of n1"),
        ("shared43", "illegal", "FAILED", "unclear", "n0", "Another process"),
        ("xid43 fine", "nccl", "FAILED", "program", "", "Xid 43"),
        ("fine", "illegal", "FAILED", "program", "", "No GPU fault was recorded"),
        ("unseen", "illegal", "FAILED", "unclear", "", "can't rule one out"),
        ("fine fine", "nccl", "FAILED", "unclear", "", "NCCL_DEBUG"),
        ("fine fine", "python", "FAILED", "program", "", "exception"),
        ("fine silent", "python", "FAILED", "unclear", "", "n1 did not answer"),
        ("fine", "warned", "TIMEOUT", "scheduler", "", "time limit"),
        ("fine", "warned", "COMPLETED", "none", "", "shows no failure"),
        ("fine", "none", "CANCELLED", "scheduler", "", "cancelled"),
        ("fine", "none", "FAILED", "unknown", "", "No GPU fault was recorded"),
        ("unseen", "none", "FAILED", "unknown", "", "never seen on a GPU"),
        ("silent", "python", "FAILED", "unclear", "", "can't rule out"),
        ("fine", "nfs", "FAILED", "unclear", "", "about a file"),
        ("fine fine", "launcher", "FAILED", "unclear", "", "NCCL"),
        ("links silent", "ecc", "FAILED", "hardware", "n1", "probably on n1"),
        ("fine", "dmesg", "FAILED", "unclear", "", "may be older"),
        ("silent", "dmesg", "FAILED", "hardware", "n0", "probably on n0"),
        ("crowded", "oom", "FAILED", "unclear", "n0", "memory_full"),
        ("fine", "python", "CANCELLED", "scheduler", "", "also has an exception"),
        ("fine", "illegal", "TIMEOUT", "scheduler", "", "time limit"),
        ("fine", "oom", "TIMEOUT", "program", "", "smaller batch"),
        ("xid43", "illegal", "TIMEOUT", "program", "", "Xid 43"),
        ("links", "none", "RUNNING", "none", "", "Also recorded on n0"),
        ("old_ecc", "none", "COMPLETED", "none", "", "Also recorded on n0"),
        ("fine", "oom", "COMPLETED", "unknown", "", "If the work has failed, use a smaller batch"),
        ("fine unseen", "none", "FAILED", "unknown", "", "On n1, the job or pod was never seen"),
    ],
)
def test_the_cause_and_whose_fault_it_was(kinds, log, state, blame, nodes, words):
    found = inquire(kinds.split(), log, state)
    assert (conclude(found).blame, " ".join(conclude(found).nodes)) == (blame, nodes)
    assert words in said(found)


@given(
    st.lists(st.sampled_from(sorted(ANSWERS)), min_size=1, max_size=4),
    st.sampled_from(sorted(LOGS)),
    st.sampled_from(["FAILED", "TIMEOUT", "NODE_FAIL", "COMPLETED", "RUNNING", "COMPLETING", "NEW_STATE", ""]),
)
def test_no_answer_is_long_or_more_confident_than_its_evidence(kinds, log, state):
    found = inquire(kinds, log, state)
    conclusion, text = conclude(found), said(found)
    assert len(text.splitlines()) <= 12
    assert ("xid79" in kinds) <= (conclusion.blame == "hardware" and "Xid 79" in conclusion.cause)
    if "silent" in kinds:
        assert f"n{kinds.index('silent')}" in text
        assert "No GPU fault was recorded" not in text
        assert "No node recorded" not in text


def test_an_xid_from_the_kill_at_the_time_limit_is_not_the_cause():
    assert conclude(inquire([answer("xid43", FAILED.end + 2)], "illegal", "TIMEOUT")).blame == "scheduler"


def test_a_node_that_missed_a_part_of_the_job_does_not_clear_it():
    def finding(since, until):
        gap = {"since": f"1970-01-01T00:{since}Z", "until": until and f"1970-01-01T00:{until}Z", "reason": "stopped"}
        return inquire([answer("fine") | {"unwatched": [gap]}]).history["finding"]

    gaps = [("00:10", "00:50"), ("00:10", "00:55"), ("01:40", None), ("01:55", None), ("00:10", "59:00")]
    assert [finding(*gap) for gap in gaps] == ["nothing", "unknown", "unknown", "nothing", "nothing"]


def test_a_search_of_the_partition_keeps_only_the_nodes_that_know_the_job():
    held = replace(FAILED, state="PENDING", reason="launch failed requeued held", start=None)
    search = {"state": "REQUEUED", "requeued_as": held, "guesses": range(3), "start": None, "end": None}
    found = inquire(["unseen", "stopped", "silent"], **search)
    assert ([node.name for node in found.nodes], found.may_lack_nodes) == (["n1"], False)
    assert said(found).endswith("Release the job: scontrol release 7")
    assert conclude(inquire(["unseen", "fine", "silent"], node_count=2, **search)).blame == "unknown"


def record(raw_id="7", state="FAILED", start=100, **more):
    return JobRecord(raw_id, state, start=start, end=start and start + 5, node_list="n1" if start else "", **more)


@pytest.mark.parametrize(
    ("current", "stored", "expected"),
    [
        ([record()], [], [("7", "FAILED", 100, False)]),
        ([], [record(start=1), record(state="COMPLETED")], [("7", "COMPLETED", 100, False)]),
        ([], [record(state="NODE_FAIL", start=1), record(state="COMPLETED")], [("7", "NODE_FAIL", 1, True)]),
        ([], [record(state="REQUEUED", start=1), record()], [("7", "FAILED", 100, False)]),
        ([record(state="PENDING", start=None, restarts=1)], [], [("7", "REQUEUED", None, True)]),
        ([record(state="PENDING", start=None, restarts=1)], [record(state="REQUEUED")], [("7", "REQUEUED", 100, True)]),
        ([record(state="COMPLETING")], [record(state="TIMEOUT")], [("7", "TIMEOUT", 100, False)]),
        ([record("8", "CANCELLED", het_id="8"), record("9", het_id="8")], [], [("8", "FAILED", 100, False)]),
        (
            [record("7", array_id="7", task="3"), record("9", "COMPLETED", array_id="7", task="2")],
            [record("8", start=1, array_id="7", task="1")],
            [("7_1", "FAILED", 1, False), ("7_3", "FAILED", 100, False)],
        ),
    ],
)
def test_the_runs_that_are_explained(current, stored, expected):
    chosen = runs.to_examine(runs.of_records(current, stored))
    assert [(run.main.id, run.main.state, run.main.start, bool(run.requeued_as)) for run in chosen] == expected


@pytest.mark.parametrize(
    ("patterns", "changes", "expected"),
    [
        (("", ""), {}, ["slurm-7.out"]),
        (("", ""), {"array_id": "5", "task": "2"}, ["slurm-5_2.out"]),
        (("n0.out", ""), {"array_id": "5", "task": "2"}, []),
        (("%x-%u-%4j.out", "logs/%j.err"), {}, ["a[b]-ann-0007.out", "logs/7.err"]),
        (("rank-%j-%t.out", ""), {}, ["rank-7-0.out", "rank-7-1.out"]),
        (("%N.out", ""), {}, ["n0.out"]),
        (("100%%\\%j.out",), {}, ["100%%%j.out"]),
        (None, {}, ["slurm-7.out", "rank-7-0.out", "rank-7-1.out", "logs/7.err"]),
        ((), {}, []),
    ],
)
def test_the_logs_of_a_job_are_found(tmp_path, patterns, changes, expected):
    (folder := tmp_path / "work [1]").joinpath("logs").mkdir(parents=True)
    names = "slurm-7.out slurm-77.out slurm-5_7.out slurm-7_1.out slurm-5_2.out a[b]-ann-0007.out logs/7.err"
    for name in [*names.split(), "rank-7-0.out", "rank-7-1.out", "n0.out", "n1.out", "100%%%j.out"]:
        (folder / name).write_text(LOGS["oom"])
    logs = log_files.read(Run((replace(FAILED, work_dir=str(folder), log_patterns=patterns, end=None, **changes),)))
    assert sorted(os.path.relpath(path, folder) for path in logs.paths) == sorted(expected)
    assert bool(logs.reported.errors) == bool(expected) != bool(logs.problems)


@pytest.mark.parametrize(
    ("name", "changed_at", "problem"),
    [
        ("train.out", 10_050, ""),
        ("train.out", 100, "older than the job"),
        ("train.out", 20_000, "changed after the job"),
        ("train-2027.out", 20_000, "changed after the job"),
        ("train-007.out", 20_000, ""),
        ("train.out", None, "not a plain file"),
    ],
)
def test_another_jobs_log_is_not_read(tmp_path, name, changed_at, problem):
    (folder := tmp_path / "run-7").mkdir()  # The job's id in the working directory's name does not make a log its own.
    if changed_at:
        (folder / name).write_text(LOGS["oom"])
        os.utime(folder / name, (changed_at, changed_at))
    else:
        os.mkfifo(folder / name)
    job = replace(FAILED, work_dir=str(folder), log_patterns=(name,), start=10_000, end=10_050)
    logs = log_files.read(Run((job,)))
    assert (bool(logs.paths), problem in " ".join(logs.problems)) == (not problem, True)
