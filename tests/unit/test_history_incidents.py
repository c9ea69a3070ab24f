"""How the events of the Slurm hooks become history entries, and how their log is read."""

import json
from types import SimpleNamespace
from typing import get_args

import pytest

from gpu_health.history import database, incidents, reader, writer
from gpu_health.history.entries import Batch, Entry
from gpu_health.history.pending import MAX_PENDING
from gpu_health.history.query import Query
from gpu_health.model.facts import Identity, KernelRecord, Owner, XidCount
from gpu_health.model.incidents import EventKind, IncidentEvent, IncidentLog
from gpu_health.model.slurm_report import RepairStage
from gpu_health.monitor.faults import ReceivedXid
from gpu_health.monitor.node_tenants import NodeTenants
from gpu_health.monitor.recording import HistoryRecorder
from gpu_health.monitor.state_format import Saved
from gpu_health.outputs import phrases
from gpu_health.outputs.catalogue import FAMILIES
from gpu_health.sources.slurm_hooks import INCIDENTS_FILE, SlurmHooks, read_incidents
from slurm_incidents import add_events

SLOT, OTHER_SLOT = "0000:18:00.0", "0000:28:00.0"
NODE = SimpleNamespace(
    card_in=lambda address: (Identity(address), False), tenants=NodeTenants(Saved(1, "now", 0), 35, {}.get, 0)
)
RESET = IncidentLog().with_event(IncidentEvent("reset_done", 5, gpus=(SLOT, OTHER_SLOT)))
LIMITS = writer.HistoryLimits(1000, 2**24)


def recorder(resumed=True):
    recording = HistoryRecorder(NODE, Saved(1, "now", 0), "k", 30)
    if resumed:
        recording.resume({}, [], None, 0)
    return recording


def taken(recording):
    return [(entry.reason or entry.kind, entry.gpu.address) for _, entry in recording.pending.take().entries()]


def test_every_event_and_stage_has_its_words():
    assert set(incidents.SUMMARIES) == set(get_args(EventKind))
    assert set(phrases._REPAIR_STAGES) == set(get_args(RepairStage))
    helps = " ".join(family.help for name, family in FAMILIES.items() if name.startswith("gpu_slurm_"))
    names = [name.removeprefix("returned_") for name in (*get_args(EventKind), *get_args(RepairStage))]
    assert [name for name in names if name not in helps] == []


def test_events_wait_for_the_history_file_and_for_room():
    recording = recorder(resumed=False)
    recording.incidents_read(RESET)
    assert taken(recording) == []
    recording.resume({}, [], None, 0)
    for _ in range(MAX_PENDING):
        recording.pending.add(Entry("state", 0, "ready"))
    recording.incidents_read(RESET)
    assert set(taken(recording)) == {("state", "")}
    recording.incidents_read(RESET)
    assert taken(recording) == [("reset_done", SLOT), ("reset_done", OTHER_SLOT)]


def test_a_clock_that_was_set_back_loses_no_event_and_a_damaged_log_repeats_none():
    recording = recorder()
    recording.incidents_read(RESET)
    taken(recording)
    recording.incidents_read(None)
    recording.incidents_read(RESET.with_event(IncidentEvent("gave_up", 1)))
    assert taken(recording) == [("gave_up", "")]


def test_an_xid_after_a_reset_is_not_a_repeat():
    recording = recorder()
    for number in (1, 2):
        counted = XidCount("13", "application", number, number)
        recording.xid(ReceivedXid(KernelRecord("xid", number, SLOT, 13), "application", number, counted, ()), None)
        recording.incidents_read(RESET)
    assert [name for name, _ in taken(recording)] == ["xid", "reset_done", "reset_done", "xid"]


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("", ""),
        ("the fault is still there", "The fault is still there."),
        ("nvidia-smi said:\n  no.", "nvidia-smi said: no."),
        ("\x1b[2J", "\ufffd[2J."),
        ("9" * 5000, "9" * 400 + "."),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_text_from_the_log_is_made_safe(given, shown):
    event = IncidentEvent("gave_up", 1, "\x1b", ("\0",), given)
    [(_, entry)] = incidents.entries(event, NODE.card_in)
    assert (entry.detail, entry.boot_id, entry.gpu.address) == (shown, "\ufffd", "\ufffd")


def test_no_event_changes_the_answer_about_a_job(tmp_path):
    def answer_after(entries):
        with database.writing(tmp_path / "history.db") as db:
            writer.write(db, Batch("now", entries), 0, LIMITS)
            return reader.read(db, Query(job="77"), True, None, 9)

    before = answer_after([("xid", Entry("xid", 1, "", Identity(SLOT), owners=(Owner("77"),), finding="own_code"))])
    events = [IncidentEvent(kind, 2, gpus=(SLOT,)) for kind in get_args(EventKind)]
    assert answer_after([pair for event in events for pair in incidents.entries(event, NODE.card_in)]) == before
    assert before["finding"] == "own_code"


def test_late_events_of_many_boots_do_not_cost_this_boot_its_progress(tmp_path):
    events = [IncidentEvent("reboot_done", boot, f"boot {boot}") for boot in range(6)]
    entries = [pair for event in events for pair in incidents.entries(event, NODE.card_in)]
    with database.writing(tmp_path / "history.db") as db:
        writer.write(db, Batch("now", entries, progress={"now": '{"kmsg_position": 7}'}), LIMITS.seconds, LIMITS)
        [progress] = db.execute("SELECT progress FROM boots WHERE boot_id = 'now'").fetchone()
    assert json.loads(progress) == {"kmsg_position": 7}


def test_the_log_is_parsed_only_when_it_has_changed_and_only_for_the_daemon(tmp_path):
    hooks = SlurmHooks(tmp_path, reads_incidents=True)
    assert hooks.read(0) == (None, None, None)
    add_events(tmp_path, RESET)
    *_, first = hooks.read(10)
    assert first == RESET
    assert hooks.read(20)[2] is first
    longer = add_events(tmp_path, RESET, IncidentEvent("gave_up", 6))
    assert hooks.read(30)[2] == longer
    assert SlurmHooks(tmp_path, reads_incidents=False).read(0)[2] is None


@pytest.mark.parametrize(
    "text",
    [
        b"[]",
        b'{"events": [',
        b'{"events": [{"kind": "other", "at": 1}]}',
        b'{"events": [{"kind": "gave_up", "at": NaN}]}',
        b'{"events": [{"kind": "gave_up", "at": 1, "detail": "\\ud800"}]}',
        b'{"counts": {"gave_up": -1}}',
        b'{"outage_seconds": {"returned_by_admin": 1e999}}',
    ],
)
def test_a_damaged_log_counts_as_none(tmp_path, text):
    (tmp_path / INCIDENTS_FILE).write_bytes(text)
    assert read_incidents(tmp_path) is None
