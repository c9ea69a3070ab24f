"""The children's protocols: what is taken, what is dropped, and what the type checker catches."""

import copy
import json
import subprocess
import sys
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_health.children.probe.main import to_json
from gpu_health.model.facts import MAX_GPUS, Driver
from gpu_health.sources.child import Lines, Malformed, malformed_messages
from gpu_health.sources.nvml_messages import DECODER
from gpu_health.sources.nvml_state import CrashIsolation, FreshPollWaiters, NvmlState
from programs import ROOT

ADDRESS = "0000:3b:00.0"
USAGE = {
    "processes": [[7, 9]],
    "graphics": [],
    "memory": {"total": 9, "used": 1, "free": 8, "reserved": None},
    "mode": 0,
    "os_managed": False,
}
INSTANCE = {"uuid": "MIG-a", "profile": "", "gpu_instance": 1, "compute_instance": 0, "usage": USAGE, "telemetry": {}}
INSTANCE |= {"first_slice": None}
POLL = {"kind": "poll", "index": 0, "began": 1, "took": 0, "usage": USAGE, "mig": True, "mig_pending": True,
        "instances": [INSTANCE], "telemetry": {"gpu_power_watts": 1}, "erring": [], "scraped_at": 1}  # fmt: skip
IDENTITY = {"kind": "identity", "index": 0, "address": ADDRESS, "uuid": "", "name": "", "serial": "", "vbios": "",
            "minor": 0}  # fmt: skip
MESSAGES = [
    {"kind": "opened", "version": "580", "cuda_version": "13.0"},
    {"kind": "count", "count": 3},
    IDENTITY,
    POLL,
    {"kind": "refused", "index": 1, "call": "x", "code": 15},
    {"kind": "heartbeat", "stuck": [{"subject": 2, "call": "x", "since": 1, "starting": False}]},
    {"kind": "xid", "address": ADDRESS, "xid": 13, "earliest": 4},
    {"kind": "events", "problem": ""},
    {"kind": "turn", "subject": "events", "begins": True},
    {"kind": "bug", "subject": "events", "error": "x"},
    {"kind": "failed", "call": "x", "code": 9, "library": ""},
    {"kind": "library_replaced", "path": "/x"},
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


def fed(messages):
    """The state after these, what its listener heard, and how many were counted as malformed."""
    listener, before = Mock(), malformed_messages()
    state = NvmlState(listener, FreshPollWaiters(), CrashIsolation(5), Driver())
    for message in messages:
        state.handle_message(DECODER.decode(json.dumps(message, separators=(",", ":")).encode()), now=10)
    return state, listener, malformed_messages() - before


def places(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, member in members:
        yield (*path, key)
        yield from places(member, (*path, key))


def test_good_messages_are_all_taken():
    state, listener, malformed = fed(MESSAGES)
    assert (malformed, state.driver.version, state.driver.count, state.events.up) == (0, "580", 3, True)
    assert {index: trouble.kind for index, trouble in state.troubles.items()} == {1: "error", 2: "hung"}
    address, poll = listener.polled.call_args.args
    assert (address, poll.usage.mode, poll.instances[0].usage.processes) == (ADDRESS, "default", {7: 9})
    listener.heard_xid.assert_called_once_with(ADDRESS, 13, 4)
    assert state.needs_new_worker


@given(st.sampled_from(list(places(MESSAGES))), JSON)
def test_childrens_messages_are_taken_or_dropped(place, junk):
    messages = holder = json.loads(json.dumps(MESSAGES))
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = junk
    state, listener, malformed = fed(messages)
    lost_poll = not listener.polled.called
    assert lost_poll <= malformed <= 1 + lost_poll  # without its identity, the poll is dropped too
    assert listener.heard_xid.called or messages[6] != MESSAGES[6]
    assert not lost_poll or messages[2:4] != MESSAGES[2:4]
    assert all(0 <= index < MAX_GPUS for index in (*state.identities, *state.troubles))
    assert 0 <= (state.driver.count or 0) <= MAX_GPUS


@pytest.mark.parametrize(
    "change",
    [
        {"telemetry": {"gpu_power_wats": 1}},
        {"telemetry": {"gpu_power_watts": float("nan")}},
        {"began": "1"},
        {"mig": 1},
        {"usage": USAGE | {"processes": [[-1, 9]]}},
        {"usage": {}},
    ],
    ids=str,
)
def test_malformed_poll_is_counted_and_its_gpu_is_in_trouble_until_a_good_one(change):
    messages = [*MESSAGES[:4], copy.deepcopy(POLL) | change]
    state, listener, malformed = fed(messages)
    assert (malformed, listener.polled.call_count, [*state.troubles]) == (1, 1, [0])
    assert fed([*messages, POLL])[0].troubles == {}


def test_polls_after_a_malformed_identity_are_not_taken_for_the_earlier_gpus():
    state, listener, _ = fed([*MESSAGES[:4], IDENTITY | {"address": None}, POLL])
    assert (listener.polled.call_count, [*state.troubles]) == (1, [0])


def test_message_that_is_too_long_is_malformed():
    starts = []
    lines = Lines(40, starts.append)
    pieces = [b'{"kind":"poll","index":3,' + b"x" * 50, b"x" * 50, b"}\nnext\n"]
    assert [line for piece in pieces for line in lines.feed(piece)] == [b"next"]
    assert list(map(DECODER.decode, starts)) == [Malformed("poll", 3)]


@given(
    st.recursive(
        st.text() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
        max_leaves=5,
    )
)
def test_the_probes_own_json_reads_back(value):
    assert json.loads(to_json(value)) == value
    assert "\n" not in to_json(value)


def test_misspelt_messages_fail_the_type_check(tmp_path):
    slips = [
        'worker.send({"kind": "cuont", "count": 1})',
        'worker.send({"kind": "count", "cuont": 1})',
        'probe.send({"kind": "pased", "at": 1})',
        'probe.send({"kind": "passed", "when": 1})',
        'if heard["kind"] == "cuont": pass',
        'if heard["kind"] == "count": heard["cuont"]',
        'if told["kind"] == "pased": pass',
        'if told["kind"] == "passed": told["when"]',
    ]
    head = [
        "from gpu_health.children.probe import main as probe, protocol as probe_protocol",
        "from gpu_health.children.nvml import messages as worker, protocol as worker_protocol",
        "heard: worker_protocol.Message",
        "told: probe_protocol.Message",
        'worker.send({"kind": "count", "count": 1}); probe.send({"kind": "passed", "at": 1})',
    ]
    (tmp_path / "slips.py").write_text("\n".join(head + slips) + "\n")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "slips.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    assert wrong == set(range(len(head) + 1, len(head + slips) + 1)), output
