"""The rule for "should a scheduler send a job here?", as the status document and `check` give its answer."""

import pytest

from gpu_health.model.facts import Driver, Trouble
from gpu_health.model.snapshot import Snapshot
from gpu_health.outputs.status_document import document
from gpu_health.status.narrowing import narrowed
from gpu_health.status.summary import conclude
from gpu_health.verdict import history_rules
from states import State, usage

FATAL_SXID = "nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30 LTSSM Fault Up"
REMAP_PENDING = {"readings": {"gpu_row_remap_pending": 1}}
NO_DRIVER = Driver(trouble=Trouble("error", "nvmlInit", 9))


def status_of(state, ready=True):
    return document(Snapshot(state.facts(), state.judge(), state.now, 0, ready), demo=False)


def answers(status):
    """The node's fitness, each GPU's, and the exit status of `check`."""
    return status["fit"], [gpu["fit"] for gpu in status["gpus"]], conclude(status, (), complete=True)[0]


@pytest.mark.parametrize(
    ("poll", "policy", "fit"),
    [
        ({}, {}, True),
        ({"use": usage(4000, jobs={1: 4000}, mode="exclusive_process")}, {}, True),
        ({}, {"expect_mig": "enabled"}, True),
        ({"use": usage(mode="prohibited")}, {}, False),
        ({"use": usage(mode="prohibited")}, {"condition_action": {"compute_prohibited": "none"}}, False),
        (REMAP_PENDING, {}, False),
        (REMAP_PENDING, {"condition_action": {"row_remap_pending": "investigate"}}, True),
        (REMAP_PENDING, {"condition_effect": {"row_remap_pending": "notice"}}, True),
        ({"use": usage(mode="exclusive_process")}, {"condition_action": {"exclusive_mode": "reboot"}}, True),
        (
            {"use": usage(mode="exclusive_process")},
            {"expect_compute_mode": "default", "condition_action": {"config_mismatch": "reset"}},
            False,
        ),
    ],
)
def test_a_gpu_and_its_node_are_unfit_together(poll, policy, fit):
    state = State(**policy)
    state.poll(1, **poll)
    assert answers(status_of(state)) == (fit, [True, fit], 0 if fit else 1)


def test_the_document_shows_the_action_of_the_site_and_keeps_the_fix():
    state = State(condition_action={"row_remap_pending": "investigate"})
    state.poll(1, **REMAP_PENDING)
    (condition,) = status_of(state)["gpus"][1]["conditions"]
    assert (condition["action"], condition["makes_unfit"], "nvidia-smi" in condition["fix"]) == (
        "investigate",
        False,
        True,
    )


def test_the_action_of_the_site_does_not_put_a_neighbours_fault_on_a_card():
    state = State(condition_action={"reset_required": "investigate"})
    state.log("NVRM: Xid (PCI:0000:10:00): 79, GPU has fallen off the bus.")
    state.log(
        "NVRM: Xid (PCI:0000:20:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"
    )
    gpus = state.judge().gpus
    assert [history_rules.is_bystander(gpu, gpus) for gpu in gpus] == [False, True]


def test_a_fatal_nvswitch_error_makes_every_gpu_unfit():
    state = State()
    state.log(FATAL_SXID)
    status = status_of(state)
    assert (answers(status), conclude(status, (), True)[1]) == ((False, [False, False], 1), "nvswitch_fault")
    assert answers(narrowed(status, ["1"])) == (False, [False], 1)


def test_a_missing_gpu_makes_the_node_unfit_and_none_of_the_others():
    status = status_of(State(expect_gpus=3))
    assert answers(status) == (False, [True, True], 1)
    assert answers(narrowed(status, ["0"])) == (True, [True], 0)


def test_an_unknown_gpu_makes_the_node_unknown_unless_another_is_unfit():
    state = State()
    state.refuse(0, 999)
    state.wait(60, polls=12)
    assert answers(status_of(state)) == (None, [None, True], 3)
    state.poll(1, **REMAP_PENDING)
    assert answers(status_of(state)) == (False, [None, False], 1)


def test_no_node_is_fit_before_the_first_poll_has_ended():
    assert answers(status_of(State(), ready=False)) == (None, [True, True], 3)


@pytest.mark.parametrize(
    ("driver", "expect_gpus", "fit", "line"),
    [
        (Driver(count=0), None, None, "can't tell: this node has no NVIDIA GPU"),
        (Driver(count=0), 2, False, "gpu_missing"),
        (NO_DRIVER, None, None, "driver_not_loaded"),
        (NO_DRIVER, 2, False, "gpu_missing; driver_not_loaded"),
    ],
)
def test_a_node_without_gpus_is_unfit_only_where_some_are_expected(driver, expect_gpus, fit, line):
    state = State(gpus=0, expect_gpus=expect_gpus)
    state.see(driver=driver)
    status = status_of(state)
    assert (status["fit"], conclude(status, (), complete=True)[1]) == (fit, line)


def test_mig_instances_share_the_fitness_of_their_gpu():
    state = State(gpus=1)
    for readings, fit in [({}, True), (REMAP_PENDING["readings"], False)]:
        state.poll(0, instances=[usage(), usage()], readings=readings)
        assert [instance["fit"] for instance in status_of(state)["gpus"][0]["mig_instances"]] == [fit, fit]
