"""After a start or a driver reload, NVML's answers come one by one. No verdict in between may be wrong."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_health.model.facts import Driver, Identity, Trouble
from states import START, State, address

LOADED = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.65.06  Sun Jul 27 07:14:19 UTC 2025"
HANG = Trouble("hung", "nvmlDeviceGetComputeMode", since=START - 60)


def unopened(gpus, **options):
    """The cards are on the bus, and NVML has said nothing yet."""
    state = State(0, is_open=False, **options)
    for slot in range(gpus):
        state.card(slot, driver="nvidia")
    return state


def answers(state, slots, order):
    """NVML counts those slots' GPUs, then names and polls each in this order. Yields every verdict on the way."""
    state.see(driver=Driver(count=len(slots), opened_at=state.now), identities={}, troubles={})
    yield state.judge()
    for index in order:
        identity = Identity(address(slots[index]), index, f"GPU-{slots[index]}", state.name)
        state.see(identities={**state.seen.identities, index: identity})
        state.node.identified(identity)
        yield state.judge()
        state.now += 0.01
        state.poll(slots[index])
        yield state.judge()


@given(st.permutations(range(4)), st.sampled_from([None, 4]), st.sampled_from([0, 4, 6]))
def test_a_healthy_node_has_no_condition_during_its_first_poll(order, expected, on_bus):
    state = unopened(on_bus if expected else 4, expect_gpus=expected)
    if expected and not on_bus:
        state.see(bus=None)
    for verdict in answers(state, range(4), order):
        assert [*verdict.conditions, *(found for gpu in verdict.gpus for found in gpu.conditions)] == []
    assert state.verdicts() == ["ready"] * 4


def test_expected_gpus_keep_their_series_during_the_first_poll():
    state = unopened(4, expect_gpus=4)
    assert {len(verdict.gpus) for verdict in answers(state, range(4), range(4))} == {4}


def test_a_gpu_that_nvml_does_not_count_is_missing_at_once():
    state = unopened(3, expect_gpus=4)
    (found,) = next(answers(state, range(3), ())).conditions
    assert (found.reason, found.message) == ("gpu_missing", "The node has 3 GPUs, but 4 are expected.")


@given(st.permutations(range(3)), st.booleans(), st.integers(0, 7))
def test_no_gpu_is_usable_without_its_index_after_a_reload(order, was_paused, line_is_read_at):
    state = unopened(3)
    list(answers(state, [1, 2], [0, 1]))  # the first card failed to start at boot
    state.now += 10
    if was_paused:
        state.node.driver_closed(state.now)
    loaded_at = state.now = state.now + 1

    def read_the_line():
        now, state.now = state.now, loaded_at
        state.log(LOADED)
        state.now = now

    state.now += 1
    for step, verdict in enumerate(answers(state, range(3), order)):
        usable = [gpu.gpu.identity.index for gpu in verdict.gpus if gpu.state == "ready"]
        assert None not in usable and len(set(usable)) == len(usable)
        if step == line_is_read_at:
            read_the_line()
    if line_is_read_at > step:
        read_the_line()
    assert [(gpu.gpu.identity.index, gpu.state) for gpu in state.judge().gpus] == [(n, "ready") for n in range(3)]


def test_a_gpu_at_anothers_index_is_judged_without_a_label_if_no_reload_explains_it():
    state = State(0)
    state.list_gpus(1)
    state.list_gpus(0, 1)
    assert state.verdicts() == ["unknown", "ready"]
    state.wait(3)
    assert (state.verdicts(), state.facts().gpus[0].identity.index) == (["ready"] * 2, None)


def restarted_with_a_hang():
    state = State()
    state.refuse(1, 0)
    state.see(troubles={1: HANG})
    assert state.verdicts() == ["ready", "unavailable driver_hung"]
    return unopened(2, saved=state.saved())


@pytest.mark.parametrize("expected", [None, 2])
def test_a_hang_outlasts_a_restart_and_ends_with_an_answer(expected):
    state = unopened(2, saved=restarted_with_a_hang().saved(), expect_gpus=expected)
    seen = [verdict.gpus[1].state for verdict in answers(state, range(2), range(2))]
    assert seen == ["unavailable"] * 4 + ["ready"]
    assert state.saved().hangs == {}


def test_a_first_call_gets_no_extra_time_where_the_last_one_hung():
    state = restarted_with_a_hang()
    list(answers(state, range(2), [0]))
    assert state.facts().gpus[1].trouble.is_remembered
    state.see(troubles={1: replace(HANG, since=state.now - 30, starting=True)})
    assert state.facts().gpus[1].trouble == HANG


@pytest.mark.parametrize("end", ["reload", "error"])
def test_a_remembered_hang_ends_once_the_driver_is_another_or_answers_with_an_error(end):
    state = restarted_with_a_hang()
    if end == "reload":
        state.log(LOADED)
    else:
        state.see(driver=Driver(Trouble("error", "nvmlInit", 18)))
    assert "driver_hung" not in state.verdicts()[1]


def test_a_hang_of_the_whole_driver_outlasts_a_restart():
    state = unopened(2)
    state.see(driver=Driver(replace(HANG, call="nvmlInit")))
    state.facts()
    state = unopened(2, saved=state.saved())
    assert [found.reason for found in state.judge().conditions] == ["driver_hung"]
    assert next(answers(state, range(2), ())).conditions == ()


def test_a_slow_first_call_is_not_remembered_as_a_hang():
    state = unopened(2)
    state.see(driver=Driver(replace(HANG, starting=True)))
    assert (state.judge().conditions, state.saved().hangs) == ((), {})


def test_stuck_workers_condemn_only_what_was_seen_to_hang():
    state = restarted_with_a_hang()
    state.see(driver=Driver(Trouble("hung", pids=(41, 42))))
    (found,) = state.judge().conditions
    assert (found.reason, found.action, "41 and 42" in found.message) == ("query_failed", "reboot", True)
    assert state.verdicts() == ["unknown", "unavailable driver_hung"]
    assert list(state.saved().hangs) == [address(1)]
