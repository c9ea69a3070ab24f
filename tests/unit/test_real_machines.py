"""Healthy machines that look broken, beside the broken ones that look like them. The figures are real machines'."""

import pytest

from gpu_health.model.facts import Access, Driver, Identity, ProbeFailure, Trouble
from gpu_health.verdict import probe_safety
from states import State, address, usage

NO_EVENTS = {"any_clock_event": 0}
BUSY = {"gpu_utilization_ratio": 0.96, "gpu_clock_max_hertz:sm": 3003e6, "gpu_clock_hertz:sm": 2400e6, **NO_EVENTS}
LOADED = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  580.65.06"
LEGACY = "NVRM: The NVIDIA GT 710 GPU installed in this system is supported through the NVIDIA 470.xx Legacy drivers."
CUINIT_FAILS = ProbeFailure("init", "CUDA_ERROR_UNKNOWN", 999, "cuInit")
DESKTOP = {1: 25, 2: 200, 3: 120}


def why_no_context(state, target=""):
    facts = state.facts()
    return probe_safety.why_no_context(facts.gpus[0], target, facts, state.policy, state.now)


@pytest.mark.parametrize(
    ("machine", "use", "verdict", "skip"),
    [
        ({}, usage(2000), "degraded memory_unaccounted", "in_use"),
        ({"name": "NVIDIA GH200 480GB"}, usage(2000), "ready", None),
        ({"name": "NVIDIA GH200 480GB", "in_container": True}, usage(2000), "ready", "in_use"),
        ({"name": "NVIDIA GB10"}, usage(None, graphics={1: 84}), "ready", None),
        ({"name": "NVIDIA GB10"}, usage(None, jobs={9: 900}), "ready", "in_use"),
        ({"name": "NVIDIA GB10", "in_container": True}, usage(None), "ready", "unavailable"),
        ({"in_container": True}, usage(2880, graphics={1: None}), "ready", "unavailable"),  # WSL2
        ({}, usage(596, jobs={1: 25}, graphics=DESKTOP), "ready", None),  # a compositor
        ({}, usage(9345, jobs={9: 9000}, graphics={**DESKTOP, 9: 9000}), "ready", "in_use"),  # a job that also draws
        ({}, usage(3000, graphics=DESKTOP), "ready", "in_use"),
        ({}, usage(3000, graphics={1: 4}), "degraded memory_unaccounted", "in_use"),  # an X server on a compute card
        ({}, usage(8000, 8192, graphics={1: 8000}), "busy memory_full", "in_use"),
    ],
)
def test_whose_memory_is_a_jobs(machine, use, verdict, skip):
    state = State(1, **machine)
    state.poll(0, use=use)
    state.wait(70, polls=14)
    assert (state.verdicts(), why_no_context(state)) == ([verdict], skip)


@pytest.mark.parametrize(
    ("total", "used", "skip"), [(4864, 36, None), (48512, 128, None), (81152, 249, None), (48512, 600, "in_use")]
)
def test_a_mig_instances_own_overhead(total, used, skip):
    state = State(1)
    state.poll(0, instances=[usage(used, total)])
    state.wait(70, polls=14)
    assert (why_no_context(state, "MIG-0"), state.verdicts() == ["ready"]) == (skip, skip is None)


def test_instances_that_we_may_not_open_are_not_missing():
    state = State(1)
    state.poll(0, instances=[])
    assert state.verdicts() == ["unavailable mig_no_instances"]
    state.see(hidden_instances={address(0): 3})
    assert state.verdicts() == ["unknown no_permission"]


@pytest.mark.parametrize(
    ("readings", "card", "at_first", "in_the_end"),
    [
        ({"gpu_clock_event_active:sw_thermal": 1}, {}, "", "thermal_slowdown"),
        ({"gpu_clock_event_active:hw_thermal": 1}, {}, "thermal_slowdown", "thermal_slowdown"),
        ({"gpu_clock_hertz:sm": 799e6}, {}, "", "clocks_stuck"),
        ({"gpu_clock_hertz:sm": 799e6, "any_clock_event": 1}, {}, "", ""),
        ({"gpu_clock_hertz:sm": 210e6, "gpu_utilization_ratio": 0.3}, {}, "", ""),
        ({"gpu_pcie_link_generation": 1}, {}, "", "pcie_degraded"),
        ({"gpu_pcie_link_generation": 1, "gpu_utilization_ratio": 0}, {}, "", ""),
        ({"gpu_pcie_link_generation": 4}, {"slot_generation": 4}, "", ""),
        ({"gpu_pcie_link_generation": 3}, {"slot_generation": 4}, "", "pcie_degraded"),
        ({"gpu_pcie_link_width": 8}, {"slot_lanes": 8}, "", ""),
        ({"gpu_pcie_link_width": 4}, {"slot_lanes": 8}, "pcie_degraded", "pcie_degraded"),
        ({"gpu_pcie_link_width": 8}, {}, "pcie_degraded", "pcie_degraded"),
        ({"gpu_pcie_replays_total": 65535}, {}, "", ""),
        ({"gpu_nvlinks:up": 0}, {}, "", ""),
        ({"gpu_nvlinks:up": 0, "gpu_fabric_state": 3}, {}, "nvlink_down", "nvlink_down"),
        ({"gpu_nvlinks:up": 0, "gpu_fabric_state": 2, "gpu_fabric_ready": 0}, {}, *["fabric_not_ready"] * 2),
        ({"gpu_fabric_ready": 1, "gpu_fabric_limited": 1}, {}, "fabric_degraded", "fabric_degraded"),
    ],
)
def test_a_gpu_beside_a_healthy_one_for_eleven_polls_and_for_twelve(readings, card, at_first, in_the_end):
    healthy = {**BUSY, "gpu_pcie_link_generation": 5, "gpu_pcie_link_width": 16, "gpu_nvlinks:up": 18}
    state = State()
    state.card(1, **card)
    state.poll(0, readings=healthy)
    state.poll(1, readings=healthy | readings)
    state.wait(1, polls=30)  # a probe's extra polls don't count
    seen = []
    for polls in (11, 1):
        state.wait(5 * polls, polls)
        seen.append([verdict.partition(" ")[2] for verdict in state.verdicts()])
    assert seen == [["", at_first], ["", in_the_end]]


@pytest.mark.parametrize(("gpus", "nvswitch", "reason"), [(2, True, "nvlink_down"), (2, False, ""), (1, True, "")])
def test_no_link_up_on_any_gpu(gpus, nvswitch, reason):
    state = State(gpus)
    state.see(bus=state.seen.bus._replace(has_nvswitch=nvswitch))
    for slot in range(gpus):
        state.poll(slot, readings={"gpu_nvlinks:up": 0})
    assert [verdict.partition(" ")[2] for verdict in state.verdicts()] == [reason] * gpus


def test_basic_readings_that_err_on_one_gpu_only():
    basic = ["gpu_power_watts", "gpu_clock_hertz:sm", "gpu_fan_speed_ratio"]
    state = State()
    state.poll(1, erring=basic[2:])
    assert state.verdicts() == ["ready", "ready"]
    state.poll(1, erring=basic)
    assert state.verdicts() == ["ready", "unknown query_failed"]
    state.probe(1, ProbeFailure("context", "CUDA_ERROR_UNKNOWN", 999), times=2)
    assert state.verdicts() == ["ready", "unavailable probe_failed"]
    state.probe(1)
    state.poll(0, erring=basic)
    assert state.verdicts() == ["ready", "ready"]


@pytest.mark.parametrize(
    ("codes", "cuinit", "verdict"),
    [
        ([None, 999], CUINIT_FAILS, "unavailable gpu_lost"),
        ([16, 999], CUINIT_FAILS, "unavailable gpu_lost"),
        ([None, 999], None, "unknown query_failed"),
        ([999, 999], CUINIT_FAILS, "unknown query_failed"),  # a container that has lost its devices
        ([None, 4], CUINIT_FAILS, "unknown query_failed"),
        ([None, 3], CUINIT_FAILS, "unknown query_failed"),
    ],
)
def test_a_gpu_that_only_errs(codes, cuinit, verdict):
    state = State()
    for index, code in enumerate(codes):
        if code:
            state.refuse(index, code)
    if cuinit:
        state.probe(1, cuinit, times=2)
    assert state.verdicts()[1] == verdict


@pytest.mark.parametrize(
    ("line", "verdicts"),
    [
        ("NVRM: Check failed: GPU lost from the bus [NV_ERR_GPU_IS_LOST]", ["ready", "unavailable gpu_lost"]),
        ("NVRM: uvm encountered a fatal error, requiring os reboot", ["ready", "unavailable reset_required"]),
        (f"NVRM: GPU {address(0)}: NV_ERR_GPU_IS_LOST", ["unavailable gpu_lost", "unknown query_failed"]),
        (f"nvidia {address(0)}: AER: can't recover", ["unavailable gpu_lost", "unknown query_failed"]),
        (f"NVRM: Xid (PCI:{address(0)[:-2]}): 109, pid=1, Ch 8", ["ready", "unknown query_failed"]),
    ],
)
def test_a_line_that_names_no_gpu_counts_only_for_one_whose_calls_fail(line, verdicts):
    state = State()
    state.refuse(1, 999)
    state.log(line)
    assert state.verdicts() == verdicts
    state.log(LOADED)
    assert state.verdicts() == ["ready", "unknown query_failed"]


@pytest.mark.parametrize(
    ("card", "lines", "excluded", "is_ours"),
    [
        ({"model": "a"}, [], 0, True),
        ({"model": "b", "is_vga": True}, [], 0, False),  # its line has left the log
        ({"model": "b"}, [LEGACY, LOADED], 0, False),
        ({"model": "b"}, [f"NVRM: The NVIDIA GPU {address(2)} is not supported by open nvidia.ko", LOADED], 0, False),
        ({"model": "b", "is_vga": True}, [f"NVRM: GPU {address(2)}: RmInitAdapter failed! (0x24)"], 0, True),
        ({"model": "a", "driver": "nvidia"}, [], 1, False),
        ({"model": "a", "driver": "nvidia"}, [LEGACY], 0, True),
    ],
)
def test_a_card_that_nvml_never_listed(card, lines, excluded, is_ours):
    state = State()
    state.card(2, **card)
    state.see(excluded_gpus=excluded)
    state.log(*lines)
    assert state.verdicts() == ["ready", "ready", *["unavailable gpu_lost"] * is_ours]


@pytest.mark.parametrize(
    ("view", "count"), [({}, 3), ({"expect_gpus": 1}, 1), ({"expect_gpus": 2}, 3), ({"in_job": True}, 1)]
)
def test_the_gpus_that_a_job_or_container_was_not_given_are_not_lost(view, count):
    state = State(1, saved=State(3).saved(), **view)
    assert state.verdicts() == ["ready", *["unavailable gpu_lost"] * (count - 1)]


def test_a_gpu_that_seems_left_out_while_nvml_renumbers_is_not_lost_at_once():
    state = State(3)
    state.list_gpus(0, 1)
    assert (state.verdicts(), state.node.next_change_at) == (["ready"] * 3, state.now + 2)
    state.list_gpus(0, 2)
    state.wait(2)
    assert state.verdicts() == ["ready", "unavailable gpu_lost", "ready"]


@pytest.mark.parametrize("has_met_them", [True, False], ids=["after a pause", "at a start"])
def test_a_lost_gpu_is_not_shown_twice_while_another_has_yet_to_answer(has_met_them):
    state = State(3)
    if not has_met_them:
        state = State(0)
        for slot in range(3):
            state.card(slot, driver="nvidia")
    first, lost = Identity(address(0), 0, "GPU-0"), Trouble("error", "nvmlDeviceGetHandleByIndex", 15)
    state.node.identified(first)
    state.see(driver=Driver(count=3, opened_at=state.now), identities={0: first}, troubles={2: lost})
    assert [gpu.identity.address for gpu in state.facts().gpus] == [address(slot) for slot in range(3)]
    state.see(troubles={1: Trouble("hung", "nvmlDeviceGetHandleByIndex"), 2: lost})
    assert state.verdicts()[1:] == ["unavailable driver_hung", "unavailable gpu_lost"]


def test_a_refused_index_that_no_known_gpu_can_be_is_shown_at_once():
    state = State(0, in_job=True)
    state.see(
        driver=Driver(count=2, opened_at=state.now), troubles={1: Trouble("error", "nvmlDeviceGetHandleByIndex", 15)}
    )
    assert state.verdicts() == ["unavailable gpu_lost"]


def test_a_worker_of_ours_that_ends_is_not_put_down_to_a_container():
    state = State(1)
    state.see(driver=Driver(trouble=Trouble("crash", detail="it could not be started")), identities={})
    state.wait(60, polls=0)
    [found] = state.judge().conditions
    assert (found.reason, found.message) == ("query_failed", "The NVML worker keeps exiting (it could not be started).")


def test_only_a_reload_renumbers_and_no_two_gpus_share_an_index():
    def indices():
        return [gpu.identity.index for gpu in state.facts().gpus]

    state = State(0)
    state.list_gpus(1, 2)
    state.list_gpus(2)
    assert indices() == [0, 1]
    state.list_gpus(0, 2)
    assert indices() == [None, 0, 1]
    state.wait(1)
    state.log(LOADED)
    state.wait(1)
    assert indices() == [0, None, 1]
    state.list_gpus(0, 1, 2)
    state.wait(1)
    state.log(LOADED)
    state.wait(1)
    assert indices() == [0, 1, 2]


def test_device_files_that_our_sandbox_cannot_make_blame_no_gpu():
    state = State()
    for slot in range(2):
        state.probe(slot, ProbeFailure("init", "CUDA_ERROR_UNKNOWN", 999, missing_file="/dev/nvidia-uvm"), times=2)
    assert (state.verdicts(), [one.reason for one in state.judge().conditions]) == (
        ["ready"] * 2,
        ["probes_unavailable"],
    )
    state.see(driver=Driver(Trouble("error", "nvmlInit", 9)), access=Access("/dev/nvidiactl"))
    assert (state.verdicts(), [one.reason for one in state.judge().conditions]) == (["unknown"] * 2, ["no_permission"])
