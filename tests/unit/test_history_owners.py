"""Whom an Xid is tied to, and what may be shown of a kernel line."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_health.history.entries import without_names
from gpu_health.model.facts import KernelRecord, Owner, Process
from gpu_health.monitor.faults import MAX_HITS, ErrorCounts, ReceivedXid
from gpu_health.monitor.tenants import JUST_LEFT, MAX_OWNERS, NOBODY, Tenants
from gpu_health.sources.nvidia_smi import without_processes

A, B, POD = Owner("1"), Owner("2"), Owner(pod_uid="u", pod_namespace="ml", pod_name="p")
STALE_AFTER = 35


def tenants(*polls):
    """Each poll is a time, its processes by pid, and perhaps its allocations."""
    made = Tenants((), STALE_AFTER, 0)
    for at, processes, *allocations in polls:
        made.update(tuple(Process(pid, owner=owner) for pid, owner in processes.items()), allocations, at)
    return made


@pytest.mark.parametrize(
    ("polls", "when", "pid", "is_critical", "hit"),
    [
        ([(0, {1: A, 2: B})], 1, 2, False, (B,)),
        ([(0, {1: A, 2: B})], 1, 2, True, (B, A)),
        ([(0, {1: A, 2: B})], 1, None, False, (A, B)),
        ([(0, {1: A}), (5, {})], 5 + JUST_LEFT, None, True, (A,)),
        ([(0, {1: A}), (5, {})], 6 + JUST_LEFT, None, True, ()),
        ([(0, {1: A}), (5, {2: B}), (100, {2: B})], 101, 1, False, (A,)),
        ([(0, {1: A}), (5, {2: B})], 7, None, True, (B,)),
        ([(0, {}), (5, {}), (10, {1: A})], 4, None, True, ()),
        ([(0, {}), (5, {1: A})], 4, None, True, (A,)),
        ([(0, {1: A})], STALE_AFTER + JUST_LEFT + 1, None, True, ()),
        ([(0, {1: A, 2: NOBODY})], 1, 2, False, ()),
        ([(0, {1: A, 2: NOBODY})], 1, 2, True, (A,)),
        ([(0, {2: NOBODY}, A)], 1, 2, False, (A,)),
        ([(0, {1: Owner("1", user="ann", process="python")})], 1, 1, False, (A,)),
        ([(0, {1: Owner(pod_uid="u")}), (5, {1: POD}, Owner(pod_namespace="ml", pod_name="p"))], 5, None, True, (POD,)),
    ],
)
def test_whom_an_xid_hit(polls, when, pid, is_critical, hit):
    known = tenants(*polls)
    assert known.hit_by(when, pid, known.owner_of(pid) if pid else None, is_critical).owners == hit


def test_job_that_ended_while_no_daemon_ran_is_known_only_by_its_pid():
    restarted = Tenants(tenants((0, {1: A, 2: B})).saved(), STALE_AFTER, 500)
    restarted.resume([B], stopped_at=10, now=500)
    assert (restarted.at(5), restarted.at(300), restarted.owner_of(1)) == ((A, B), (B,), A)


def test_owners_and_hits_are_bounded():
    crowded = tenants((0, {pid: Owner(str(pid)) for pid in range(1, 1000)}))
    errors = ErrorCounts()
    for job in range(1000):
        errors.note_hits(ReceivedXid(KernelRecord("xid", code=13, pid=1), "application", job, None, (Owner(str(job)),)))
    assert len(crowded.at(1)) == MAX_OWNERS
    assert [hit.unix for hit in errors.hits.values()] == [*range(1000 - MAX_HITS, 1000)]


def test_kernel_record_narrows_whom_its_event_hit():
    errors = ErrorCounts()
    event = ReceivedXid(KernelRecord("xid", code=13), "application", 1, errors.count(13, "application", 1), (A, B))
    errors.note_hits(event)
    errors.note_hits(ReceivedXid(KernelRecord("xid", code=13, pid=2), "application", 1, None, (B,)))
    assert [(hit.owner, hit.pid) for hit in errors.hits.values()] == [(B, 2)]


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("): 13, pid=1, name=python, Ch 00000008, intr 0", "): 13, pid=1, name=, Ch 00000008, intr 0"),
        ("): 13, pid=1, name=a-name-longer-than-a-kernels, Ch 8", "): 13, pid=1, name=, Ch 8"),
        ("): 13, pid=1, name=python", "): 13, pid=1, name="),
        ("API mismatch: the client 'it's me' (pid 7) has the", "API mismatch: the client '' (pid 7) has the"),
    ],
)
def test_names_are_blanked(line, shown):
    assert without_names(line) == shown


@given(st.text("§, =name'", max_size=15))
def test_no_name_shows_through(name):
    assert "§" not in without_names(f"NVRM: Xid (PCI:0000:18:00): 13, pid=1, name={name}, Ch 00000008")


def test_nvidia_smi_loses_its_processes_and_nothing_else():
    before, after = "GPU 00000000:18:00.0\n    Product Name  : H100\n", "    Capabilities\n        EGM  : disabled\n"
    process = "        Process ID  : 7\n            Name  : python -c\nsecret\n            Used GPU Memory  : 1 MiB\n"
    assert without_processes(f"{before}    Processes\n{process * 2}{after}") == before + after
    assert without_processes(f"{before}    Processes  : None\n{after}") == before + after
