"""Which step a repair takes, when it takes none, and how the nodes share `repair-limit`."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_health.model.incidents import IncidentEvent, IncidentLog
from gpu_health.slurm import drain_reason, settings
from gpu_health.slurm.drain_reason import Note
from gpu_health.slurm.node import ListedNode
from gpu_health.slurm.node_state import SlurmNodeState
from gpu_health.slurm.repair import limit, plan
from gpu_health.slurm.repair.plan import DAY, Need, Past
from gpu_health.sources import cuda_users
from gpu_health.status import findings
from gpu_health.status.findings import Card, Finding
from status_documents import condition, gpu, instance, process, status

BOTH, ADMIN, NOW = ("reset", "reboot"), ", so an admin must decide", 10 * DAY
WORN = gpu(1, conditions=["row_remap_pending"]) | {"memory": {}}
RESET = Need("reset", (WORN,))


def need_of(document, **keywords):
    need = plan.find_need(document, findings.faults(document, keywords.pop("fail_on", ())), {}, **keywords)
    return need and str(need)


@pytest.mark.parametrize(
    ("first", "second", "of_node", "need"),
    [
        ([], ["row_remap_pending"], [], "a reset of GPU 1"),
        (["xid_fault"], ["ecc_uncorrectable"], [], "a reset of GPU 0 and 1"),
        (["probe_failed"], ["xid_fault"], [], "a reset of GPU 1"),
        (["xid_fault"], ["gpu_lost"], [], "a reboot"),
        ([], [condition("xid_fault", action="reboot")], [], "a reboot"),
        ([], ["xid_fault"], ["nvswitch_fault"], "a reboot"),
        ([], [condition("gpu_lost", action="configure")], [], None),
        ([], [condition("row_remap_pending", effect="notice")], [], None),
        (["compute_prohibited"], ["probe_failed"], ["driver_not_loaded"], None),
    ],
)
def test_the_strongest_action_of_the_faults_is_the_need(first, second, of_node, need):
    assert need_of(status(gpu(0, conditions=first), gpu(1, conditions=second), conditions=of_node)) == need


def test_a_fault_of_a_mig_instance_counts_for_its_gpu():
    broken = instance("MIG-a", conditions=[condition("probe_failed", action="reboot")])
    document = status(gpu(0, instances=[broken]))
    assert plan.find_need(document, [Finding("probe_failed", Card.of(gpu(0)))], {}) == Need("reboot")


def test_a_gpu_that_only_slurm_misses_has_the_sites_action():
    assert plan.find_need(status(gpu(0)), [Finding("gpu_missing")], {}) == Need("reboot")
    assert plan.find_need(status(gpu(0)), [Finding("gpu_missing")], {"gpu_missing": "investigate"}) is None


@pytest.mark.parametrize(
    ("slot", "reason", "need"),
    [
        (1, "probe_failed", "a reboot"),
        (0, "probe_failed", None),
        (1, "compute_prohibited", None),
        (1, "power_brake", None),
    ],
)
def test_a_gpu_that_is_unfit_after_its_reset_needs_a_reboot(slot, reason, need):
    document = status(gpu(slot, conditions=[reason]))
    assert need_of(document, fail_on=["power_brake"], were_reset=["0000:1a:00.0"]) == need


@pytest.mark.parametrize(
    ("reason", "said"),
    [
        ("row_remap_failed", f"GPU 0 must be replaced{ADMIN}"),
        (condition("xid_fault", action="replace"), f"GPU 0 must be replaced{ADMIN}"),
        ("fault_recurring", f"GPU 0 keeps failing{ADMIN}"),
        ("qualify_failed", f"GPU 0 has failed qualify{ADMIN}"),
        (condition("row_remap_failed", effect="notice"), ""),
        ("qualify_slow", ""),
    ],
)
def test_one_card_beyond_repair_stops_the_repair_of_the_node(reason, said):
    assert plan.why_beyond_repair(status(gpu(0, conditions=[reason]), WORN), [], {}) == said


def test_a_lost_card_that_had_to_be_replaced_still_has_to_be():
    lost = gpu(0, conditions=["gpu_lost"])
    assert "must be replaced" in plan.why_beyond_repair(status(lost), [Finding("row_remap_failed", Card.of(lost))], {})


@pytest.mark.parametrize(
    ("need", "allowed", "in_this_drain", "hours_ago", "chosen"),
    [
        (RESET, BOTH, [], {}, RESET),
        (RESET, BOTH, [], {"reset": 25}, RESET),
        (RESET, BOTH, ["reset"], {"reset": 25}, Need("reboot")),
        (RESET, BOTH, [], {"reset": 23}, Need("reboot")),
        (RESET, BOTH, [], {"reset": -1}, Need("reboot")),
        (RESET, ["reboot"], [], {}, Need("reboot")),
        (RESET, BOTH, BOTH, {}, f"the fault is still there{ADMIN}"),
        (RESET, ["reset"], ["reset"], {}, f"the fault is still there and the setting repair allows no reboot{ADMIN}"),
        (Need("reboot"), ["reset"], [], {}, f"the setting repair allows no reboot{ADMIN}"),
        (Need("reboot"), BOTH, [], {"reboot": 1}, f"the hooks try no reboot until 1970-01-11T23:00Z{ADMIN}"),
    ],
)
def test_each_step_is_taken_once_in_a_drain_and_once_in_a_day(need, allowed, in_this_drain, hours_ago, chosen):
    past = Past(in_this_drain, {step: NOW - 3600 * hours for step, hours in hours_ago.items()})
    assert plan.choose(need, allowed, past, may_have_mig=False, now=NOW) == chosen


@pytest.mark.parametrize(
    ("changes", "may_have_mig", "step"),
    [
        ({"mig_enabled": True}, False, "reboot"),
        ({"conditions": [condition("mig_change_pending")]}, False, "reboot"),
        ({"mig_enabled": None, "memory": None}, True, "reboot"),
        ({"mig_enabled": None, "memory": None}, False, "reset"),
        ({"mig_enabled": None}, True, "reset"),  # The card answers, and has no MIG at all.
    ],
)
def test_no_reset_is_tried_under_mig(changes, may_have_mig, step):
    assert plan.choose(Need("reset", (WORN | changes,)), BOTH, Past([], {}), may_have_mig, NOW).step == step


@pytest.mark.parametrize(
    ("card", "said"),
    [
        (gpu(0), None),
        (gpu(0, processes=[process(7)]), "pid 7 has GPU 0"),
        (gpu(0, instances=[instance("MIG-a", processes=[process(None)])]), "a process has GPU 0"),
        (gpu(0) | {"allocations": [{"pod_name": "a"}]}, "GPU 0 is allocated to a job or a pod"),
        (gpu(0) | {"has_graphics_work": True}, "GPU 0 is in use"),
        (gpu(0, unexplained_mib=900), "GPU 0 is in use"),
        (gpu(0, unexplained_mib=900, conditions=["memory_unaccounted"]), None),
    ],
)
def test_any_sign_of_a_user_counts(card, said):
    assert next(plan.find_users(status(card, WORN)), None) == said


@pytest.mark.parametrize(
    ("name", "file", "said"),
    [
        ("python", "/dev/nvidia-uvm", ["pid 50 has CUDA open"]),
        ("nvtop", "/dev/nvidia0", []),
        ("nv-hostengine", "/dev/nvidia-uvm", []),
        ("dkms", "/dev/null", ["dkms is running"]),
    ],
)
def test_procfs_shows_who_a_reboot_would_harm(node, name, file, said):
    node.process(50, name)
    (node.procfs / "50/fd").mkdir()
    (node.procfs / "50/fd/3").symlink_to(file)
    assert list(cuda_users.find(node.procfs)) == said


# The limit


def listed(name, note, at=NOW, states="idle+drain"):
    reason = drain_reason.write([Finding("gpu_lost")], note)
    return ListedNode(name, SlurmNodeState.from_sinfo(f"{states}|gpu:8|{reason}"), at)


def test_every_node_finds_the_same_queue():
    claim, under_way = Note(limit.CLAIM, True), Note("resetting GPU 1", True, ("reset",))
    nodes = [
        listed("began", under_way),
        listed("asked-first", claim, NOW - 2),
        listed("a", claim, NOW - 1),
        listed("b", claim, NOW - 1),
        listed("gave-up", Note("no", False, BOTH)),
    ]
    for order in itertools.permutations(nodes):
        assert limit.queue(order, NOW, longest_test=3600) == ["began", "asked-first", "a", "b"]


@pytest.mark.parametrize(
    ("states", "minutes", "has_place"),
    [
        ("down+drain+reboot_issued", 30, True),
        ("down+drain+not_responding", 90, False),
        ("idle+drain+invalid_reg", 90, False),
        ("idle+drain", 90, True),
        ("idle+drain", 150, False),
    ],
)
def test_a_node_that_does_not_come_back_loses_its_place(states, minutes, has_place):
    holder = listed("a", Note("x", True), NOW - 60 * minutes, states)
    assert bool(limit.queue([holder], NOW, longest_test=3600)) == has_place


@pytest.mark.parametrize(("line", "nodes", "places"), [("", 4, 1), ("", 100, 5), ("10%", 100, 10), ("3", 100, 3)])
def test_the_number_of_places(line, nodes, places):
    read, _ = settings.parse(line and f"repair-limit = {line}")
    assert limit.count_places([listed("a", Note())] * nodes, read.repair_limit) == places


# The drain reason, the log and the settings


@given(st.text("ab ;:()", max_size=40), st.booleans(), st.sampled_from([(), ("reset",), ("reboot",), BOTH]))
def test_a_note_is_read_back_and_is_no_finding(text, is_repairing, tried):
    note, found = Note(f"x{text}", is_repairing, tried), [Finding("gpu_lost", Card("1"))]
    reason = drain_reason.write(found, note)
    assert (drain_reason.parse_note(reason), drain_reason.parse(reason)) == (note, found)


def test_an_admins_reason_has_no_note():
    assert drain_reason.parse_note("mine; repairing (reset): by hand") == Note()


def test_many_drains_do_not_push_the_last_reboot_out_of_the_log():
    log = IncidentLog().with_event(IncidentEvent("reboot_started", 1))
    for at in range(2, 200):
        log = log.with_event(IncidentEvent("returned_by_itself", at, outage_seconds=10))
    assert (log.last_starts(), log.open_events, len(log.events)) == ({"reboot": 1}, (), 51)
    assert (log.counts["returned_by_itself"], log.outage_seconds["returned_by_itself"]) == (198, 1980)


@pytest.mark.parametrize(
    ("text", "steps", "mistakes"),
    [
        ("", (), 0),
        ("repair = no", (), 0),
        ("Repair: [Reboot reset]", BOTH, 0),
        ('repair = "reset,reboot"', BOTH, 0),
        ("repair = yes", (), 1),
        ("repair = reset, rebot", (), 1),
        ("repair = reset\nrepair-limit = 0", (), 1),
        ("repair = reset\nrepair-limt = 1", (), 1),
        ("repair = reset\nreset-timeout = 0", (), 1),
    ],
)
def test_repair_is_off_unless_it_is_clearly_asked_for(text, steps, mistakes):
    read, found = settings.parse(text)
    assert (read.repair, len(found)) == (steps, mistakes)


@pytest.mark.parametrize(
    ("text", "usually", "after_a_repair"),
    [("", (), ("qualify",)), ("require-pass = burn", ("burn",), ("burn",)), ("require-pass = none", (), ())],
)
def test_a_repaired_node_must_pass_qualify_by_default(text, usually, after_a_repair):
    read, _ = settings.parse(text)
    assert (read.required_test(False), read.required_test(True)) == (usually, after_a_repair)
