"""What the hooks drain for, and what they resume on."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_health.slurm import drain_limit, drain_reason, leftovers, prolog
from gpu_health.slurm.job import Job
from gpu_health.slurm.leftovers import Baseline
from gpu_health.slurm.node import ListedNode
from gpu_health.slurm.node_state import SlurmNodeState
from gpu_health.sources import slurm_hooks
from gpu_health.status import findings, resume_rules
from gpu_health.status.devices import Device, named
from gpu_health.status.findings import LEFTOVER, Card, Finding
from gpu_health.status.resume_rules import Drain
from status_documents import MIB, condition, gpu, instance, process, status

JOB = Job("77", "sEKNKTV3WPV500", str(os.getuid()), (0,), started=1_800_000_000)


def test_faults_are_worded_as_check_words_them():
    lost, worn = ["gpu_lost"], ["pcie_degraded"]
    node = status(gpu(0, conditions=worn), gpu(1, conditions=lost), gpu(3, conditions=lost), conditions=["gpu_missing"])
    assert findings.describe(findings.faults(node, ())) == "gpu_missing; GPU 1 and 3: gpu_lost"
    first = named(node["gpus"], ["GPU-0"])
    assert findings.faults(node, (), first) == []
    assert findings.describe(findings.faults(node, ["degraded"], first)) == "GPU 0: pcie_degraded"


def test_a_failing_mig_instance_stops_only_its_own_job():
    instances = [instance("MIG-a", conditions=["probe_failed"]), instance("MIG-b")]
    node = status(gpu(0, instances=instances, conditions=[condition("probe_failed", "degraded")]))
    assert [len(findings.faults(node, (), named(node["gpus"], [name]))) for name in ("MIG-a", "MIG-b")] == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        "driver_mismatch",
        "gpu_missing; GPU 0, 1 and 3: gpu_lost, reset_required; GPU 0000:2a:00.0: driver_hung",
        "GPU 0: compute_prohibited; GPU 1: job 77 left pid 12 345; GPU 2: job 78 left 4096 MiB",
    ],
)
def test_a_released_reason_is_understood(text):
    reason = f"gpu-health: {text} (auto)"
    assert drain_reason.write(drain_reason.parse(reason)) == reason
    assert (
        drain_reason.write(
            drain_reason.parse(drain_reason.write(drain_reason.parse(reason), drain_reason.Note("x: y")))
        )
        == reason
    )


def test_a_reason_that_names_only_some_gpus_is_the_whole_nodes():
    assert drain_reason.parse("gpu-health: GPU 0, 1 and 9 more: gpu_lost (auto)") == [Finding("gpu_lost")]


def drained_for(card, cards=(0, 1)):
    return Drain((Finding("gpu_lost", card),), cards=tuple(Card.of(gpu(slot)) for slot in cards))


FIRST = drained_for(Card.of(gpu(0)))
NAMELESS = drained_for(Card("0000:0a:00.0", address="0000:0a:00.0"), cards=[1])
RELEASED = drained_for(Card("0"), cards=[])
WHOLE_NODE = drained_for(None)
RECURRING = condition("fault_recurring", "degraded", "investigate")


@pytest.mark.parametrize(
    ("drain", "gpus", "outcomes", "said"),
    [
        (FIRST, [gpu(0), gpu(1)], {"GPU-1": "in_use"}, None),
        (FIRST, [gpu(1, uuid="GPU-0"), gpu(0, uuid="GPU-1")], {"GPU-1": "failed"}, None),  # reseated
        (FIRST, [gpu(1, index=0)], {}, "the card GPU-0 is gone"),
        (FIRST, [gpu(0, uuid="GPU-new"), gpu(1)], {}, "the card GPU-0 is gone"),
        (FIRST, [gpu(0, conditions=["row_remap_pending"]), gpu(1)], {}, "needs a reset or repair"),
        (FIRST, [gpu(0, conditions=["mig_change_pending"]), gpu(1)], {}, "needs a reset or repair"),
        (FIRST, [gpu(0, conditions=["persistence_off"]), gpu(1, conditions=["mig_change_pending"])], {}, None),
        (FIRST, [gpu(0), gpu(1, conditions=["row_remap_pending"])], {}, "GPU 1 needs a reset or repair"),
        (FIRST, [gpu(0, conditions=[condition("fault_recurring", "notice")]), gpu(1)], {}, None),
        (FIRST, [gpu(0, conditions=[condition("ecc_uncorrectable", "notice")]), gpu(1)], {}, None),
        (FIRST, [gpu(0, conditions=[RECURRING]), gpu(1)], {}, "(fault_recurring)"),
        (FIRST, [gpu(0), gpu(1)], {"GPU-0": "timeout"}, "has not passed"),
        (FIRST, [gpu(0), gpu(1)], {"GPU-0": "in_use"}, "can't be probed (in_use), so an admin must decide"),
        (FIRST, [gpu(0, instances=[instance("MIG-a"), instance("MIG-b")])], {"MIG-b": "failed"}, "has not passed"),
        (NAMELESS, [gpu(0), gpu(1)], {}, None),
        (NAMELESS, [gpu(0, uuid="GPU-1")], {}, "is gone"),
        (RELEASED, [gpu(0), gpu(1)], {}, None),
        (RELEASED, [gpu(1, index=0)], {}, "shows 1 of its 2 GPUs"),
        (WHOLE_NODE, [gpu(0), gpu(1)], {}, None),
        (WHOLE_NODE, [gpu(0), gpu(1)], {"GPU-1": "failed"}, "GPU 1 has not passed"),
        (WHOLE_NODE, [gpu(0)], {}, "the card GPU-1 is gone"),
        (drained_for(None, cards=[]), [], {}, "shows 0 of"),
    ],
)
def test_the_way_back_needs_evidence(drain, gpus, outcomes, said):
    passed = dict.fromkeys(["GPU-0", "GPU-1", "GPU-new", "MIG-a", "MIG-b"], "passed")
    obstacle = resume_rules.obstacle(drain, status(*gpus), passed | outcomes, expected_gpus=2, has_jobs=False)
    assert said in obstacle.text if said else obstacle is None


@pytest.mark.parametrize(("conditions", "needs_admin"), [([], False), (["probes_unavailable"], True)])
def test_while_jobs_run_an_admin_is_called_only_if_waiting_cannot_help(conditions, needs_admin):
    node = status(gpu(0), gpu(1), conditions=conditions)
    assert resume_rules.obstacle(FIRST, node, {"GPU-0": "exclusive"}, 2, has_jobs=True).needs_admin == needs_admin


OLD_MEMORY = {"unexplained_mib": 4096, "conditions": ["memory_unaccounted"]}


@pytest.mark.parametrize(
    ("before", "after", "is_alone", "left"),
    [
        ({}, {"processes": [process(5, slurm_job="77")]}, False, "pid 5"),
        ({}, {"processes": [process(5, slurm_job="sEKNKTV3WPV500")]}, False, "pid 5"),
        ({}, {"processes": [process(5, slurm_job="78")], "unexplained_mib": 4096}, True, ""),
        ({}, {"processes": [process(5, slurm_job="77", mps_server=True)], "unexplained_mib": 4096}, True, ""),
        ({}, {"processes": [process(None)], "unexplained_mib": 4096}, True, ""),  # it can't be identified
        ({}, {"processes": [process(2**22)]}, True, ""),  # no real process has it, so it is not the user's
        pytest.param({}, {"processes": [process(os.getpid())]}, True, f"pid {os.getpid()}", id="own-pid"),
        ({}, {"processes": [process(os.getpid())]}, False, ""),
        ({}, {"processes": [process(os.getpid(), pod_uid="1")]}, True, ""),
        ({"processes": [process(os.getpid())]}, {"processes": [process(os.getpid())]}, True, ""),
        ({}, {"unexplained_mib": 4096}, True, "4096 MiB"),
        ({}, {"unexplained_mib": 4096}, False, ""),
        ({"unexplained_mib": 4096}, {"unexplained_mib": 4100}, True, ""),
        ({"unexplained_mib": 4096}, {"unexplained_mib": 5096}, True, "1000 MiB"),
        (None, {"unexplained_mib": 4096}, True, "4096 MiB"),
        (None, OLD_MEMORY, True, ""),
    ],
)
def test_what_is_a_leftover(before, after, is_alone, left):
    baseline = Baseline() if before is None else Baseline.of([gpu(0, **before)])
    gpus = [gpu(0, **after), gpu(1, unexplained_mib=9000)]
    found = leftovers.find(JOB, gpus, [Device(gpus[0])], baseline, lambda: is_alone)
    assert findings.describe(found) == (left and f"GPU 0: job 77 left {left}")


@pytest.mark.parametrize(("now_mib", "remains"), [(5096, True), (4100, False)])
def test_a_leftover_is_gone_once_memory_is_back_where_it_was(now_mib, remains):
    finding = Finding(LEFTOVER, Card.of(gpu(0)), "77", size=1000 * MIB, baseline=4096 * MIB)
    assert leftovers.remains(finding, [gpu(0, unexplained_mib=now_mib)]) == remains


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([9, 7, 5, 3], True), ([9, 8], True), ([9], False), ([9, 3, 3, 3, 3], False), ([5, 9, 7, 3], False)],
)
def test_memory_is_being_freed_while_it_only_shrinks(sizes, expected):
    assert leftovers.is_being_freed(sizes) == expected


@pytest.mark.parametrize(
    ("holder", "held", "expected"),
    [
        (process(5), "exclusive_held", "exclusive_held"),
        (process(5), "memory_full", "memory_full"),
        (process(5), "exclusive_mode", ""),
        (process(5), condition("exclusive_held", "notice"), ""),
        (process(5, mps_server=True), "memory_full", ""),
        (process(5, slurm_job="77"), "exclusive_held", ""),
    ],
)
def test_who_shuts_a_job_out(holder, held, expected):
    assert prolog.why_held(Device(gpu(0, processes=[holder], conditions=[held])), JOB) == expected


LOST = "gpu-health: GPU 1: gpu_lost (auto)"


def node_state(state, reason="none", gres="gpu:h100:2(S:0,1),shard:8"):
    return SlurmNodeState.from_sinfo(f"{state}|{gres}|{reason}\n" * 2)


@pytest.mark.parametrize(
    ("state", "reason", "is_ours"),
    [
        ("idle+drain", LOST, True),
        ("idle+drain", f"{LOST} : reboot issued", True),
        ("down+drain", f"{LOST} : reboot issued : Not responding", True),
        ("idle", LOST, False),
        ("idle", "none", False),
        ("idle+drain", "Prolog error", False),
        ("idle+drain", f"{LOST}, card | on order", False),
        ("idle+drain", f"{LOST} : card on order : reboot issued", False),
        ("down+drain", f"{LOST} : reboot issued : reboot complete", False),
        ("idle+drain", f"keep: {LOST}", False),
    ],
)
def test_a_drain_is_ours_only_if_nobody_but_slurm_has_added_to_the_reason(state, reason, is_ours):
    assert node_state(state, reason).is_drained_by_hooks == is_ours
    last = "" if reason == "none" else f"   Reason={reason} [root@2025-01-01T03:00:00]\n"
    shown = f"NodeName=n1\n   Gres=gpu:h100:2(S:0,1),shard:8\n   State={state.upper()} ThreadsPerCore=1\n{last}"
    assert SlurmNodeState.from_scontrol(shown) == node_state(state, reason)


@pytest.mark.parametrize(
    ("state", "has_booted_anew", "said"),
    [
        ("mixed+drain", False, ""),
        ("idle+drain+maintenance+reserved", False, ""),
        ("idle+drain+dynamic_future+blocked", False, ""),
        ("down+drain", True, ""),
        ("down+drain", False, "has not booted since"),
        ("down+drain+invalid_reg", True, "registration"),
        ("mixed+drain+reboot_requested", True, "cancel the reboot"),
        ("idle+drain+power_down", True, "power the node down"),
        ("idle+drain+fail", True, "the state FAIL"),
        ("idle+drain+state_of_a_later_release", True, "the state STATE_OF_A_LATER_RELEASE"),
    ],
)
def test_a_resume_never_ends_a_state_that_is_not_ours_to_end(state, has_booted_anew, said):
    why_not = node_state(state, LOST).why_not_resume(has_booted_anew)
    assert said in why_not if said else not why_not


FINDINGS = st.builds(
    Finding,
    st.sampled_from(["gpu_lost", "row_remap_pending", "memory_unrepairable", "ecc_uncorrectable"]),
    st.none() | st.integers(0, 15).map(lambda number: Card(str(number))),
)


@given(st.lists(FINDINGS, min_size=1, max_size=40), st.sampled_from(["", "x" * 120, "x" * 300]))
def test_a_reason_fits_slurms_database_and_never_hides_a_suspect_card(found, note):
    reason = drain_reason.write(found, drain_reason.Note(note, tried=("reset", "reboot")))
    assert len(f"{reason} : reboot issued : Not responding") <= 255
    assert drain_reason.is_from_hooks(reason) and note[:120] in reason
    read = Drain(tuple(drain_reason.parse(reason)))
    assert read.is_node_wide or set(read.findings) == set(found)


EFFECTS = drain_limit.usual_effects([("xid_fault", "degraded")])


@pytest.mark.parametrize(
    ("causes", "applies"),
    [
        ("GPU 0: row_remap_pending, ecc_uncorrectable; GPU 1: fault_recurring", True),
        ("GPU 0: pcie_degraded; not resumed: GPU 0 can't be probed (in_use)", True),
        ("GPU 0: xid_fault", True),  # the site has softened it
        ("GPU 0: row_remap_pending; GPU 1: gpu_lost", False),
        ("GPU 0, 1 and 9 more: row_remap_pending, gpu_lost", False),
        ("nvswitch_fault", False),
        ("GPU 0: exclusive_held", False),
        ("GPU 1: job 77 left pid 12", False),
    ],
)
def test_the_limit_applies_only_to_a_node_on_which_jobs_still_run(causes, applies):
    assert drain_limit.applies(drain_reason.parse(f"gpu-health: {causes} (auto)"), EFFECTS) == applies


def test_the_effect_that_the_node_shows_outranks_the_usual_one():
    node = status(gpu(0, conditions=["xid_fault"]), gpu(1, conditions=[condition("xid_fault", "degraded")]))
    assert not drain_limit.applies([Finding("xid_fault")], drain_limit.effects_here(EFFECTS, node))


WORN = "gpu-health: GPU 1: row_remap_pending (auto)"


def places(gpu_nodes, *drained):
    """`drained` has the name and the time of each node that the hooks have drained for a worn GPU."""
    nodes = [ListedNode(name, node_state("idle+drain", WORN), time) for name, time in drained]
    nodes += [ListedNode("lost", node_state("idle+drain", LOST), 1), ListedNode("stale", node_state("idle", WORN), 1)]
    nodes += [ListedNode("well", node_state("idle"), 0)] * (gpu_nodes - len(nodes))
    return drain_limit.places([*nodes, *[ListedNode("cpu", node_state("idle", gres="(null)"), 0)] * 50], 0.1, EFFECTS)


@pytest.mark.parametrize(("gpu_nodes", "limit"), [(3, 1), (19, 1), (20, 2), (300, 30)])
def test_the_limit_is_a_share_of_the_gpu_nodes_and_counts_only_such_drains(gpu_nodes, limit):
    counted = places(gpu_nodes, ("a", 5))
    assert (counted.limit, [node.name for node in counted.taken_by]) == (limit, ["a"])


def test_nodes_that_take_the_last_places_together_agree_on_which_stay_drained():
    before = places(30, ("z", 1))
    after = places(30, ("z", 9), ("a", 6), ("d", 5), ("c", 5), ("e", 5))  # z has only rewritten its reason
    assert [name for name in "acde" if drain_limit.keeps_its_place(name, before, after)] == ["c", "d"]


def test_a_hook_that_is_no_longer_called_stops_complaining(tmp_path):
    assert slurm_hooks.read_status(tmp_path, 0) is None
    (tmp_path / "slurm-healthcheck.trouble").touch()
    (file := tmp_path / "slurm-prolog.trouble").write_text("a mistake\n")
    written = file.stat().st_mtime
    assert slurm_hooks.read_status(tmp_path, written + 60).detail == "prolog: a mistake"
    assert slurm_hooks.read_status(tmp_path, written + 7200).up
