"""Each thing that happens is one entry: in a storm, from two sources, and across a kill."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from gpu_health.history.entries import BootProgress
from gpu_health.history.pending import MAX_PENDING
from gpu_health.model.facts import Facts, Gpu, Identity, KernelLine, KernelRecord, Owner, Poll, XidCount
from gpu_health.model.snapshot import Snapshot
from gpu_health.model.verdicts import GpuVerdict, Step, Verdict, condition
from gpu_health.monitor.faults import ReceivedXid
from gpu_health.monitor.node_tenants import NodeTenants
from gpu_health.monitor.recording import MAX_CHANGES, HistoryRecorder
from gpu_health.monitor.state_format import Saved, SavedErrors

CARD, A, B = Identity("0000:18:00.0", 0, "GPU-a"), Owner("1"), Owner("2")


def recorder(saved, key_prefix):
    """Job A has the card."""
    tenants = NodeTenants(saved, 35, lambda pid: None, 0)
    tenants.of(CARD.address).hold(A, 0)
    return HistoryRecorder(
        SimpleNamespace(card_in=lambda address: (CARD, False), tenants=tenants), saved, key_prefix, 30
    )


def state(count, boot="b"):
    errors = {CARD.address: SavedErrors((XidCount("13", "application", count, 5),))} if count else {}
    return Saved(1, boot, 0, errors=errors)


def started(counted=0, after=None, earlier=None):
    """With that count in the state file, and what that recording has left in the history."""
    recording = recorder(state(counted), "k")
    stored = {boot: BootProgress(**json.loads(text)) for boot, text in (after.progress() if after else {}).items()}
    for progress in stored.values():
        progress.states = {key: tuple(value) for key, value in progress.states.items()}
    recording.resume(stored, [], earlier, 0)
    return recording


def hear(recording, number, owners=(A,), at=0, source="live"):
    """`number` is None for the second source's word of the same Xid."""
    counted = number and XidCount("13", "application", number, at)
    xid = ReceivedXid(KernelRecord("xid", at, CARD.address, 13), "application", at, counted, owners)
    recording.xid(xid, None if source == "nvml" else KernelLine("the line", 0, source == "live"))


def rows(recording):
    return [(entry.count, entry.owners, entry.line) for _, entry in recording.pending.take().entries() if entry.count]


def test_storm_is_one_entry_until_it_pauses():
    recording = started()
    for number in range(1, 5001):
        hear(recording, number, at=number)
    hear(recording, 5001, at=6000)
    assert [count for count, *_ in rows(recording)] == [5000, 1]


@pytest.mark.parametrize("guessed", [(B,), (A, B), ()])
def test_event_and_its_record_are_one_entry(guessed):
    recording = started()
    for number in (1, 2, 3):
        hear(recording, number, guessed, source="nvml")
        hear(recording, None, (B,))
    assert rows(recording) == [(3, (B,), "the line")]


@pytest.mark.parametrize(
    ("in_state_file", "in_history", "added"),
    [(3, 3, [(1, (A,), "the line")]), (1, 3, [(1, (A,), "the line")]), (0, 3, [(1, (A,), "the line")]),
     (3, 1, [(2, (), ""), (1, (A,), "the line")]), (3, 0, [(3, (), ""), (1, (A,), "the line")])],
)  # fmt: skip
def test_kill_between_the_two_files_loses_and_doubles_nothing(in_state_file, in_history, added):
    killed = started()
    for number in range(1, in_history + 1):
        hear(killed, number)
    recording = started(in_state_file, after=killed)
    for number in range(in_state_file + 1, 5):  # the kernel log, from the state file's place in it
        hear(recording, number, source="backlog")
    assert rows(recording) == added


def test_run_of_records_that_is_partly_in_the_history():
    killed = started()
    hear(killed, 3)
    recording = started(after=killed)
    xid = ReceivedXid(
        KernelRecord("xid", 0, CARD.address, 13), "application", 0, XidCount("13", "application", 10, 0), times=10
    )
    recording.xid(xid, KernelLine("the line", 0, False))
    assert rows(recording) == [(7, (), "the line")]


def test_daemon_that_takes_the_folder_over_adds_only_what_the_last_one_missed():
    first, second = started(), recorder(state(0), "l")
    for number in range(1, 6):
        hear(second, number)
    for number in range(1, 4):
        hear(first, number)
    second.resume({"b": BootProgress(**json.loads(first.progress()["b"]))}, [], None, 0)
    assert rows(second) == [(2, (A,), "the line")]


def test_last_boots_counts_are_carried_once():
    first = started(earlier=state(7, "earlier"))
    assert (rows(first), rows(started(after=first, earlier=state(7, "earlier")))) == ([(7, (), "")], [])


def test_disk_that_stays_full_costs_bounded_memory_and_no_count():
    recording = started()
    for number in range(1, 3 * MAX_PENDING):
        hear(recording, number, (Owner(str(number)),))
        if number % 500 == 0:
            recording.pending.put_back(recording.pending.take())
    counts = [count for count, *_ in rows(recording)]
    assert (len(counts), sum(counts)) == (MAX_PENDING + 1, 3 * MAX_PENDING - 1)


def judge(recording, *reasons, since=1, ready=True):
    conditions = tuple(replace(condition(reason, "", Step("")), since=since) for reason in reasons)
    gpu = GpuVerdict(Gpu(CARD), "unavailable" if reasons else "ready", None, conditions, None)
    recording.judged(Snapshot(Facts(), Verdict((), (gpu,), True, {}), 9, 9, ready))
    entries = (entry for _, entry in recording.pending.take().entries() if entry.kind != "job")
    return [(entry.kind, entry.finding, entry.owners) for entry in entries]


@pytest.mark.parametrize(("effect", "makes_unfit"), [("unavailable", True), ("notice", False)])
def test_an_entry_keeps_the_fitness_that_the_site_gave_its_condition(effect, makes_unfit):
    recording = started()
    conditions = (replace(condition("compute_prohibited", "", Step("")), effect=effect),)
    gpu = GpuVerdict(Gpu(CARD), "ready", None, conditions, None)
    recording.judged(Snapshot(Facts(), Verdict((), (gpu,), True, {}), 9, 9, True))
    entry = next(entry for _, entry in recording.pending.take().entries() if entry.reason)
    assert (entry.reason, entry.makes_unfit) == ("compute_prohibited", makes_unfit)


def test_restart_repeats_no_fault():
    first = started()
    assert judge(first, "xid_fault", "driver_hung") == [("fault", "hardware", (A,))]
    second = started(after=first)
    assert judge(second, "xid_fault", ready=False) == judge(second, "xid_fault", "driver_hung") == []
    assert judge(second, "xid_fault") == judge(second, "xid_fault", "driver_hung") == [("state", "nothing", ())]
    judge(second)
    assert judge(second, "xid_fault", since=8) == [("fault", "hardware", (A,))]


@pytest.mark.parametrize(("counts", "kind"), [((0, 2), "fault"), ((2,), "job"), ((None, 2), "job")])
def test_memory_errors_that_we_found_may_be_older_than_the_job(counts, kind):
    recording = started()
    for count in counts:
        gpu = Gpu(CARD, Poll(9, telemetry={} if count is None else {"gpu_ecc_errors_total:uncorrected": count}))
        conditions = (condition("ecc_uncorrectable", "", Step(""), since=9),) if count else ()
        verdict = GpuVerdict(gpu, "degraded" if count else "ready", True, conditions, gpu.poll)
        recording.judged(Snapshot(Facts((gpu,)), Verdict((), (verdict,), True, {}), 9, 9, True))
    entries = (entry for _, entry in recording.pending.take().entries() if entry.owners)
    assert [(entry.kind, entry.finding, entry.owners) for entry in entries] == [(kind, "hardware", (A,))]


def test_the_list_of_changes_is_bounded():
    recording = started()
    for number in range(2 * MAX_CHANGES):
        judge(recording, *["memory_full"] * (number % 2))
    assert len(recording.changes) == MAX_CHANGES + 1
