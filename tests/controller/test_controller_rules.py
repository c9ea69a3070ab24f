"""What becomes of a node's condition, taint and Events."""

import json

import pytest
from controller_world import ADMINS, OWN_TAINT, POLICY, START, World, device, entry, gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.json import decode, encode

from gpu_health.kubernetes.decision import TaintBudget
from gpu_health.kubernetes.objects import Taint
from gpu_health.kubernetes.record import NodeCondition, Record

SICK = gpu(0, "xid_fault"), gpu(1)
LATER = START + 15  # than the first step
PROVEN = gpu(0, passed=LATER), gpu(1)
SILENCE = NodeCondition("Unknown", "ExporterUnreachable", "No answer.")
ONE, OTHER = ({"pod_uid": f"uid-{name}", "pod_namespace": "team", "pod_name": name} for name in ("one", "other"))


def tainted(*taints):
    world = World(*taints)
    assert world.sees(*SICK) == ["GPUFault", "GPUTainted"]
    return world


def test_a_fault_taints_and_evidence_lifts_only_our_taint():
    world = tainted(ADMINS)
    assert world.node.taints == (ADMINS, OWN_TAINT)
    assert world.node.condition == NodeCondition("True", "XidFault", "GPU 0: xid_fault (GPU-0).")
    assert world.sees(gpu(0), gpu(1)) == ["GPUFaultEnded"]
    assert (world.says, world.is_tainted) == ("False AwaitingEvidence", True)
    assert world.sees(*PROVEN) == ["GPUTaintLifted"]
    assert (world.says, world.node.taints) == ("False GPUsAreUsable", (ADMINS,))


NO_VERDICT = [
    (SICK, {"demo": True}, "Unknown Demo"),
    (PROVEN, {"demo": True}, "Unknown Demo"),
    (SICK, {"reasons": ["paused"]}, "Unknown Paused"),
    (PROVEN, {"reasons": ["paused"]}, "Unknown Paused"),
    (SICK, {"ready": False}, "Unknown Starting"),
    (PROVEN, {"ready": False}, "Unknown Starting"),
    (PROVEN, {"reasons": ["no_permission"]}, "Unknown NoPermission"),
    (PROVEN, {"reasons": ["misinstalled"]}, "Unknown Misinstalled"),
    ((gpu(0, passed=LATER), gpu(1, "query_failed")), {}, "Unknown QueryFailed"),
    ((), {}, "Unknown NoGPUs"),
]


@pytest.mark.parametrize(("gpus", "more", "says"), NO_VERDICT)
def test_without_a_verdict_a_node_stays_as_it_is(gpus, more, says):
    for world, is_tainted in [(World(), False), (tainted(), True)]:
        world.sees(*gpus, **more)
        assert (world.says, world.is_tainted) == (says, is_tainted)


def test_silence_is_said_once_whatever_its_cause():
    world = tainted()
    world.step(None)
    assert not world.has_changed
    world.step(SILENCE)
    assert world.node.condition.message == "No answer. Still tainted for GPU 0: xid_fault."
    world.step(NodeCondition("Unknown", "ExporterUnreachable", "Refused."))
    assert (world.has_changed, world.is_tainted) == (False, True)


@pytest.mark.parametrize("reason", ["thermal_slowdown", "exclusive_held", "pcie_degraded"])
def test_a_gpu_that_takes_work_is_no_cause(reason):
    world = World()
    assert (world.sees(gpu(0, reason)), world.says, world.is_tainted) == ([], "False GPUsAreUsable", False)


def test_a_node_without_gpus_is_tainted_only_if_it_had_some():
    never, had = World(), World()
    had.sees(gpu(0))
    for world in (never, had):
        world.sees(reasons=["gpu_missing"])
        assert world.says == "True GPUMissing"
    assert (never.is_tainted, had.is_tainted) == (False, True)


@pytest.mark.parametrize(("gpus", "reasons"), [([gpu(0, "mig_no_instances")], []), ([gpu(0)], ["driver_not_loaded"])])
def test_a_node_that_is_being_set_up_gets_time(gpus, reasons):
    world = World()
    world.sees(*gpus, reasons=reasons, after=599)
    assert (world.node.condition.status, world.is_tainted) == ("True", False)
    world.sees(*gpus, reasons=reasons, after=1)
    assert world.is_tainted


@pytest.mark.parametrize(
    ("first", "says", "text"),
    [
        (gpu(0, passed=START + 10), "AwaitingEvidence", "has not passed a probe yet (none since the fault)"),
        (gpu(0, passed=None, skipped="unavailable"), "AwaitingEvidence", "none since"),
        (gpu(0, skipped="in_use"), "AwaitingEvidence", "(in_use)"),
        (gpu(0, skipped="exclusive"), "NeedsAdmin", "can't be probed (exclusive)"),
        (gpu(0, uuid="GPU-new", passed=LATER), "NeedsAdmin", "the card GPU-0 is gone"),
        (gpu(0, "mig_change_pending", passed=LATER), "NeedsAdmin", "needs a reset"),
        (gpu(0, passed=LATER, instances=[device() | {"mig_uuid": "MIG-a"}]), "AwaitingEvidence", "has not passed"),
    ],
)
def test_without_evidence_the_taint_stays_and_says_why(first, says, text):
    world = tainted()
    events = world.sees(first, gpu(1))
    assert (world.is_tainted, world.node.condition.reason) == (True, says)
    assert text in world.node.condition.message
    assert ("GPUNeedsAdmin" in events) == (says == "NeedsAdmin")


def test_an_admin_is_called_once_when_evidence_does_not_come():
    world = tainted()
    events = [world.sees(gpu(0) | {"probe": None}, gpu(1), after=after) for after in (10, 1799, 1, 10)]
    assert events == [["GPUFaultEnded"], [], ["GPUNeedsAdmin"], []]


def test_a_probe_from_before_the_fault_came_back_is_no_evidence():
    world = tainted()
    world.sees(gpu(0), gpu(1))
    world.sees(gpu(0, "xid_fault", since=world.now + 5, passed=LATER), gpu(1))
    world.sees(*PROVEN)
    assert world.is_tainted


def test_each_gpu_that_failed_meanwhile_needs_a_probe():
    world = tainted()
    world.sees(gpu(0), gpu(1, "gpu_lost"))
    world.sees(gpu(0, passed=world.now + 5), gpu(1))
    assert "GPU 1 has not passed" in world.node.condition.message


@pytest.mark.parametrize("left", [(), (OWN_TAINT._replace(value="mine"),)])
def test_an_admin_who_removes_or_takes_over_the_taint_has_the_last_word(left):
    world = tainted()
    world.set_taints(*left)
    assert world.step(None) == ["GPUTaintOverruled"]
    for gpus in (SICK, (gpu(0, "query_failed"), gpu(1)), SICK, PROVEN):
        world.sees(*gpus)
        assert world.node.taints == left
    world.sees(*SICK)
    assert world.node.taints == (left or (OWN_TAINT,))


def test_a_new_fault_brings_an_overruled_taint_back():
    world = tainted()
    world.set_taints()
    world.sees(*SICK)
    assert world.sees(gpu(0, "xid_fault"), gpu(1, "gpu_lost")) == ["GPUFault", "GPUTainted"]


def test_a_taint_whose_record_was_lost_needs_a_probe_of_every_gpu():
    world = World(OWN_TAINT)
    world.sees(gpu(0), gpu(1))
    world.sees(*PROVEN)
    assert world.is_tainted
    world.sees(gpu(0, passed=LATER), gpu(1, passed=LATER))
    assert not world.is_tainted


def test_the_limit_is_told_once_and_a_free_place_is_taken():
    world, full = World(), TaintBudget("no_new_taint")
    events = [world.sees(*SICK, budget=budget) for budget in (full, full, TaintBudget())]
    assert events == [["GPUFault", "GPUTaintLimit"], [], ["GPUTainted"]]


@pytest.mark.parametrize(("share", "nodes", "limit"), [(0.1, 0, 1), (0.1, 19, 1), (0.1, 30, 3), (0.29, 100, 29)])
def test_the_limit_is_rounded_down_to_at_least_one(share, nodes, limit):
    assert POLICY._replace(share=share).limit(nodes) == limit


def test_stepping_aside_is_not_taken_for_an_admins_act():
    world, aside = tainted(), TaintBudget(suspend_for="ns/driver")
    assert [world.step(None, aside), world.step(None, aside), world.is_tainted] == [["GPUTaintSuspended"], [], False]
    assert [world.step(None), world.is_tainted] == [["GPUTainted"], True]


ASIDE = TaintBudget(suspend_for="ns/driver")
ENDINGS = {
    "the pod comes": lambda world: world.step(None),
    "the GPU is proven": lambda world: world.sees(*PROVEN, budget=ASIDE),
    "tainting is turned off": lambda world: (
        setattr(world, "policy", POLICY._replace(enabled=False)),
        world.step(None),
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("was_cordoned", [False, True])
def test_a_cordon_stands_in_for_the_taint_and_only_ours_is_lifted(ending, was_cordoned):
    world = tainted()
    world.set_cordon(was_cordoned)
    for _ in range(2):
        world.sees(*SICK, budget=ASIDE)
        assert (world.is_tainted, world.node.is_cordoned) == (False, True)
    assert not world.has_changed
    assert ("has cordoned" in world.node.condition.message) != was_cordoned
    ENDINGS[ending](world)
    assert world.node.is_cordoned == was_cordoned


def test_a_cordon_is_not_fought_over():
    world = tainted()
    world.set_cordon(True)
    seen = []
    for by_others in (True, False, False, True):
        world.set_cordon(by_others)
        world.step(None, ASIDE)
        seen.append(world.node.is_cordoned)
    assert seen == [True, True, False, True]  # theirs, ours in its place, ours removed, theirs again
    world.step(None)
    assert (world.is_tainted, world.node.is_cordoned) == (True, True)


@pytest.mark.parametrize("reason", ["row_remap_pending", "ecc_uncorrectable", "fault_recurring"])
def test_an_unfit_gpu_taints_its_node_though_it_still_starts_a_process(reason):
    world = World()
    world.sees(gpu(0), gpu(1, reason))
    assert (world.node.condition.status, world.is_tainted) == ("True", True)


@pytest.mark.parametrize(
    ("change", "taints"), [({"enabled": False}, ()), ({"key": "a/b"}, (Taint("a/b", "auto", "NoSchedule"),))]
)
def test_other_settings_strand_no_taint(change, taints):
    world = tainted(ADMINS)
    world.policy = POLICY._replace(**change)
    world.step(None)
    assert world.node.taints == (ADMINS, *taints)


def heard(world):
    return [(event.on_node, [str(pod) for pod in event.pods]) for event in world.events if event.reason == "GPUFault"]


@pytest.mark.parametrize("reason", ["xid_fault", "row_remap_pending", "ecc_uncorrectable", "fault_recurring"])
def test_the_pods_on_a_gpu_that_becomes_unfit_get_one_event(reason):
    world, gpus = World(), (gpu(0, reason, processes=[ONE]), gpu(1, processes=[OTHER]))
    world.sees(*gpus)
    assert heard(world) == [(True, ["team/one"])]
    world.sees(*gpus)
    assert heard(world) == []


@pytest.mark.parametrize(("reason", "pods"), [("driver_mismatch", ["team/one"]), ("gpu_missing", [])])
def test_a_fault_of_the_node_reaches_the_pods_unless_it_is_about_an_absent_gpu(reason, pods):
    world = World()
    world.sees(gpu(0, processes=[ONE]), reasons=[reason])
    assert heard(world) == [(True, pods)]


def test_only_the_exporter_decides_which_conditions_make_a_gpu_unfit():
    world, excused, condemned = World(), gpu(0, "xid_fault"), gpu(0, "thermal_slowdown")
    excused["conditions"][0]["makes_unfit"], condemned["conditions"][0]["makes_unfit"] = False, True
    assert (world.sees(excused), world.says) == ([], "False GPUsAreUsable")
    assert (world.sees(condemned), world.says) == (["GPUFault", "GPUTainted"], "True ThermalSlowdown")


def test_status_and_history_tell_each_pod_once():
    world, sick = World(), gpu(0, "xid_fault", processes=[ONE])
    world.sees(sick, gpu(1, allocations=[{"pod_namespace": "team", "pod_name": "spared"}]))
    assert heard(world) == [(True, ["team/one"])]
    owners = [{"pod_uid": "uid-one"}, OTHER]
    history = [
        entry(0, "", START, owners, kind="xid", xid=95, severity="critical"),
        entry(0, "xid_fault", START + 1, owners),
    ]
    world.sees(sick, gpu(1), history=history)
    assert heard(world) == [(False, ["team/other"])]
    again = [*history, entry(0, "xid_fault", world.now, kind="state")]  # as after a pause
    for gpus in [(sick, gpu(1)), (gpu(0), gpu(1)), (gpu(0), gpu(1))]:
        world.sees(*gpus, history=again)
        assert heard(world) == []


@pytest.mark.parametrize(
    ("past", "expected"),
    [
        (entry(0, "gpu_lost", START + 100, [ONE]), [(True, ["team/one"])]),
        (entry(0, "", START + 100, [ONE], kind="xid", xid=94, severity="warning"), [(False, ["team/one"])]),
        (entry(0, "", START + 100, [ONE], kind="xid", xid=31, severity="application"), []),
        (entry(0, "compute_prohibited", START + 100, kind="state", makes_unfit=False), []),
        (entry(0, "gpu_lost", START - 3600, [ONE]), []),
    ],
)
def test_what_came_and_went_while_nobody_looked(past, expected):
    world = World()
    world.sees(gpu(0))
    world.sees(gpu(0), history=[past], after=7200)
    assert heard(world) == expected


def test_one_mig_instances_fault_is_told_to_its_own_pod():
    instances = [device("probe_failed", processes=[ONE]), device(processes=[OTHER])]
    sick = gpu(0, instances=[each | {"mig_uuid": f"MIG-{place}"} for place, each in enumerate(instances)])
    world = World()
    world.sees(sick)
    assert (heard(world), world.is_tainted) == ([(True, ["team/one"])], False)
    world.sees(sick)
    assert not world.has_changed


def test_a_storm_is_not_told_twice_though_the_record_is_bounded():
    world = World()
    world.sees(gpu(0))
    history = [entry(0, "gpu_lost", START + 100 * place, [ONE]) for place in range(1, 300)]
    world.sees(gpu(0), history=history, after=40000)
    assert len(world.node.record.sent_events) == 400
    assert (world.sees(gpu(0), history=history), world.has_changed) == ([], False)


def test_the_first_form_of_the_record_stays_readable():
    card = '{"label":"0","uuid":"GPU-0","address":"0000:0a:00.0"}'
    faults = f'[{{"reason":"xid_fault","card":{card}}}]'
    hold = f'{{"key":"{POLICY.key}","faults":{faults},"cards":[{card}],"since":{START}}}'
    text = f'{{"owner":"ns/exporters","has_gpus":true,"faults":{faults},"hold":{hold},"told":[["a",1,2]],"later":1}}'
    world = World(OWN_TAINT)
    world.node = world.node._replace(record=decode(text, type=Record))
    assert world.sees(*PROVEN) == ["GPUFaultEnded", "GPUTaintLifted"]


def test_the_record_is_written_with_the_keys_that_earlier_releases_read():
    card = {"label": "0", "uuid": "GPU-0", "address": "0000:0a:00.0"}
    faults = [{"reason": "xid_fault", "card": card}]
    taint = {"key": "a/b", "faults": faults, "cards": [card], "since": 1, "mended_at": 2, "obstacle": "So."}
    event = {"reason": "GPUFault", "message": "So.", "is_warning": False, "on_node": False, "node_prefix": "Pods."}
    stored = {
        "owner": "ns/exporters",
        "summary": {"status": "True", "reason": "XidFault", "message": "So."},
        "has_gpus": True,
        "faults": faults,
        "hold": taint | {"needs_admin": True, "suspended_for": "ns/driver"},
        "cordon": "ours",
        "withheld": True,
        "overruled": faults,
        "told": [["a", 1, 2]],
        "told_until": 3,
        "outbox": [event | {"pods": [{"uid": "u", "namespace": "team", "name": "one"}], "time": 4, "id": "i"}],
    }
    assert json.loads(encode(decode(json.dumps(stored), type=Record))) == stored


REASONS = st.lists(st.sampled_from(["xid_fault", "gpu_lost", "query_failed", "row_remap_pending"]), max_size=1)
STEP = st.tuples(REASONS, REASONS, st.booleans(), st.sampled_from([[], ["paused"], ["driver_mismatch"]]))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(STEP, max_size=6))
def test_whatever_happens_the_same_answer_changes_nothing(steps):
    world = World(ADMINS)
    for first, second, has_passed, reasons in steps:
        passed, was_tainted = world.now + 5 if has_passed else None, world.is_tainted
        gpus = [gpu(slot, *own, since=world.now, passed=passed) for slot, own in enumerate((first, second))]
        world.sees(*gpus, reasons=reasons)
        assert world.node.taints[0] == ADMINS
        assert has_passed or world.is_tainted or not was_tainted
        world.sees(*gpus, reasons=reasons)
        assert not world.has_changed
