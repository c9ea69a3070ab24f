"""Seeded fuzzing of our parsers, and rules that hold for every verdict."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpu_health.config.values import LONGEST_DURATION, parse_duration
from gpu_health.model import facts
from gpu_health.model.facts import MIB, Facts, Fault, Gpu, Identity, Memory, Poll, Process, Usage
from gpu_health.model.policy import Policy
from gpu_health.model.reasons import REASONS
from gpu_health.model.snapshot import Snapshot
from gpu_health.monitor import state_format
from gpu_health.monitor.inventory import match_indices
from gpu_health.monitor.probing.records import OwnContext
from gpu_health.monitor.usage import HostProcesses, UsageTracker
from gpu_health.monitor.xid_merger import Sighting, XidMerger
from gpu_health.outputs import catalogue, page, samples, status_document
from gpu_health.outputs.exposition import Exposition
from gpu_health.sources import nvml_messages
from gpu_health.sources.child import Lines
from gpu_health.sources.host import parse_cgroup
from gpu_health.sources.kernel_lines import KernelLines
from gpu_health.sources.kmsg import parse_record
from gpu_health.verdict import cuda_mask, probe_safety
from gpu_health.verdict.judge import judge

NOW = 1000.0
HOST = HostProcesses(lists_every_process=False, is_probe=lambda pid: False, exists=lambda pid: True)
STATE = (Path(__file__).parents[1] / "data/state-1.json").read_bytes()
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


def spliced(*pieces):
    """Text made of a grammar's own pieces and junk, which gets further into a parser than junk alone."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=12).map("".join)


@st.composite
def mutated(draw, value):
    """That JSON value with one part of it replaced."""
    if not (isinstance(value, dict | list) and value) or draw(st.integers(0, 5)) == 0:
        return draw(JSON)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = draw(mutated(value[key]))
    return copy


XID_PIECES = (
    "NVRM: ",
    "Xid (PCI:0000:3b:00): ",
    "154",
    "79",
    ", ",
    "pid=",
    "to 0x",
    "9" * 30,
    "fallen off the bus",
    "\\x",
)
STALL_PIECES = ("INFO: task ", ":7 blocked for more than 1 seconds", "f+0x1/0x2 [nvidia]")


@given(st.lists(spliced(*XID_PIECES, *STALL_PIECES)))
def test_kernel_records(texts):
    parser = KernelLines()
    for text in texts:
        _, _, at, decoded = parse_record(b"4,1,2,-;" + text.encode())
        record = parser.parse(decoded, at)
        assert record is None or record.kind != "xid" or (text.startswith("NVRM: Xid") and record.address)


@given(st.binary(max_size=60), st.lists(st.integers(0, 60)))
def test_lines_do_not_depend_on_how_the_stream_is_cut(data, cuts):
    data = data.replace(b"\0", b"\n") + b"\n"
    lines, edges = Lines(8), [0, *sorted(cuts), len(data)]
    found = [line for start, end in zip(edges, edges[1:], strict=False) for line in lines.feed(data[start:end])]  # noqa: RUF007
    assert found == [line for line in data.split(b"\n") if 0 < len(line) <= 8]


@given(spliced("/slurm", "/uid_1", "slurmstepd.scope", "/job_", "42", "/pod", "ab" * 16, "\n", "/"))
def test_cgroup_paths(text):
    job, pod = parse_cgroup(text)
    assert job in text and pod.replace("-", "") in text.replace("-", "").replace("_", "")


@given(spliced("0", "1", "7", ",", "-", " ", "GPU-a", "MIG-", "9" * 5000))
def test_visible_devices(text):
    mask = cuda_mask.parse(text, 4, ["GPU-a1", "GPU-b2"])
    assert len(set(mask.kept)) == len(mask.kept) and set(mask.kept) <= {0, 1, 2, 3, "GPU-a1", "GPU-b2"}
    assert mask.kept or mask.problem or not text


@given(spliced("1", "0", ".", "ms", "s", "m", "h", "-", "e9", " "))
def test_durations(text):
    with contextlib.suppress(ValueError):
        assert 0 <= parse_duration(text) <= LONGEST_DURATION


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99))
def test_duration_parts_add_up(hours, minutes, seconds):
    assert parse_duration(f"{hours}h{minutes}m{seconds}s") == 3600 * hours + 60 * minutes + seconds


@given(mutated(json.loads(STATE)).map(lambda value: json.dumps(value).encode()) | st.binary())
def test_state_file_is_refused_or_kept_whole(data):
    try:
        state = state_format.decode(data)
    except ValueError:
        return
    assert state_format.decode(state_format.encode(state)) == state


@given(st.lists(st.sampled_from(["nvml", "kernel"])))
def test_sightings_within_the_window_count_as_the_larger_channel(channels):
    merger = XidMerger()
    new = sum(merger.is_new(Sighting("a", 13, channel, 0.03 * place)) for place, channel in enumerate(channels[:150]))
    assert new == max(channels[:150].count("nvml"), channels[:150].count("kernel"))


@given(st.lists(st.booleans(), max_size=8))
def test_refused_indices_get_their_own_addresses(answers):
    addresses = {index: f"0000:{16 * index:02x}:00.0" for index in range(len(answers))}
    named = {index: addresses[index] for index, answered in enumerate(answers) if answered}
    assert named | match_indices(len(answers), named, addresses.values(), {}) == addresses


@given(st.booleans(), st.booleans(), st.booleans())
def test_own_probe_never_looks_like_a_job(in_list, in_memory, same_namespace):
    def raw(listed, used):
        return nvml_messages.RawUsage("default", Memory(2**35, used, 2**35 - used, 0), listed, {})

    tracker, own = UsageTracker(HOST, is_instance=False), OwnContext(5, same_namespace)
    during = raw({5 if same_namespace else 905: 500 * MIB} if in_list else {}, 500 * MIB * in_memory)
    seen = [tracker.update(*step, Process, NOW) for step in ((raw({}, 0), []), (during, [own]), (raw({}, 0), []))]
    assert [(each.in_use, each.changed_at) for each in seen] == [(False, None)] * 3


def test_memory_that_a_sibling_instance_or_the_kernel_uses_is_not_unaccounted():
    full = nvml_messages.RawUsage("exclusive_process", Memory(2**35, 2**34, 2**34, 0), {}, {})
    sibling = UsageTracker(HOST, True).update(full._replace(siblings={7: 2**34}), [], Process, NOW)
    assert (sibling.in_use, probe_safety.is_held(sibling), sibling.unexplained_since) == (True, False, None)
    assert UsageTracker(HOST, False).update(full._replace(os_managed=True), [], Process, NOW).unexplained_since is None


def test_unaccounted_memory_needs_a_minute_and_sight_of_the_host():
    def reasons(age, sees_host):
        gpu = Gpu(Identity("a"), Poll(NOW, Usage("default", None, (), 2**30, NOW - age)))
        verdict = judge(Facts((gpu,), sees_host_processes=sees_host), Policy(), NOW)
        return [each.reason for each in verdict.gpus[0].conditions]

    assert [reasons(61, True), reasons(59, True), reasons(61, False)] == [["memory_unaccounted"], [], []]


def maybe(strategy):
    return st.none() | strategy


MOMENTS = st.sampled_from([NOW - 700, NOW - 40, NOW - 1])
USAGES = st.builds(
    Usage,
    maybe(st.sampled_from(facts.COMPUTE_MODES)),
    maybe(st.sampled_from([Memory(2**35, 2**35 - free, free) for free in (0, 2**30, 2**35)])),
    maybe(
        st.lists(st.builds(Process, st.just(7), maybe(st.just(MIB)), mps_server=st.booleans()), max_size=2).map(tuple)
    ),
    maybe(st.sampled_from([0, 2**30])),
    maybe(MOMENTS),
    maybe(MOMENTS),
)
READINGS = st.dictionaries(
    st.sampled_from(
        ["gpu_recovery_action", "gpu_fabric_ready", "gpu_row_remap_pending", "gpu_vgpu_licensed", "gpu_nvlinks:up"]
    ),
    st.sampled_from([0, 1, 2, 3]),
)
INSTANCES = st.lists(
    st.builds(facts.MigInstance, st.sampled_from(["MIG-a", "MIG-b"]), usage=USAGES), unique_by=lambda each: each.uuid
)
POLLS = st.builds(Poll, MOMENTS, USAGES, maybe(st.booleans()), maybe(st.booleans()), INSTANCES.map(tuple), READINGS)
TROUBLES = maybe(
    st.builds(facts.Trouble, st.just("error"), code=st.sampled_from([4, 9, 15, 16, 18, 999]))
    | st.builds(facts.Trouble, st.sampled_from(["hung", "crash", "unlisted"]), since=MOMENTS, starting=st.booleans())
)
FAILURES = st.builds(
    facts.ProbeFailure, st.sampled_from(facts.PHASES), st.just("E"), st.sampled_from([0, 2, 46, 100, 802])
)
RECORDS = st.builds(facts.ProbeRecord, maybe(FAILURES), st.integers(0, 2), maybe(MOMENTS), maybe(MOMENTS))
FAULTS = st.builds(
    Fault, st.sampled_from(["xid", "recovery_action", "wrong_result"]), st.sampled_from([1, 79, 95]), MOMENTS, MOMENTS
)
GPUS = st.builds(
    Gpu,
    st.none(),
    maybe(POLLS),
    TROUBLES,
    faults=st.lists(FAULTS, max_size=2).map(tuple),
    probes=st.dictionaries(st.sampled_from(["", "MIG-a", "MIG-b"]), RECORDS),
)
NODES = st.builds(
    Facts,
    st.lists(GPUS, max_size=3).map(
        lambda gpus: tuple(replace(gpu, identity=Identity(f"a{n}", n, f"GPU-{n}", "m")) for n, gpu in enumerate(gpus))
    ),
    st.builds(facts.Driver, TROUBLES, maybe(st.integers(0, 3)), opened_at=maybe(MOMENTS)),
    pause=maybe(st.builds(facts.Pause, st.booleans(), st.none())),
    sees_host_processes=st.booleans(),
)


@settings(max_examples=300)
@given(NODES)
@example(Facts((facts.Gpu(Identity("a", 0, "GPU-0"), facts.Poll(NOW, facts.Usage(), None, False)),), facts.Driver()))
def test_every_verdict_is_consistent_and_can_be_shown(node):
    verdict = judge(node, Policy(), NOW)
    shared = [each for each in verdict.conditions if each.reason not in ("gpu_missing", "probes_unavailable")]
    for each in verdict.gpus:
        reasons = [found.reason for found in (*shared, *each.conditions)]
        effects = {found.effect for found in (*shared, *each.conditions)}
        assert len(set(reasons)) == len(reasons)
        assert all(found.message and found.fix and REASONS[found.reason].scope != "node" for found in each.conditions)
        assert (each.state == "unavailable") == ("unavailable" in effects)
        assert (each.available is None) == (each.state == "unknown")
        assert not (each.available and effects & {"busy", "unavailable"})
        assert not (each.available and (node.paused or each.gpu.poll is None))
    snapshot = Snapshot(node, verdict, NOW, NOW)
    Exposition(catalogue.FAMILIES).update(samples.groups(snapshot, demo=False))
    assert page.render(json.loads(json.dumps(status_document.document(snapshot, demo=False))))


@settings(max_examples=300)
@given(USAGES, TROUBLES, st.booleans(), st.booleans())
def test_a_context_is_allowed_only_where_it_can_do_no_harm(usage, trouble, exclusive, in_use):
    gpu = Gpu(Identity("a", 0, "GPU-a"), Poll(NOW, usage), trouble)
    policy = Policy(probe_exclusive=exclusive, probe_in_use=in_use)
    if probe_safety.why_no_context(gpu, "", Facts((gpu,)), policy, NOW) is None:
        idle = not usage.processes and usage.unexplained == 0
        assert trouble is None and usage.mode != "prohibited"
        assert usage.mode != "exclusive_process" or (exclusive and idle)
        assert idle or (in_use and usage.memory.free >= 2**31)
        assert usage.changed_at is None or NOW - usage.changed_at >= 60
