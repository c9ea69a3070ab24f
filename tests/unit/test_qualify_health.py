"""The limits on counters, the conditions that prevent a pass, the floor under a card's speed, and slow pairs."""

import itertools
import json
from dataclasses import replace

import pytest

from gpu_health.children.stress.measurements import (
    ComputeResult,
    Measurements,
    MemoryResult,
    PeerLink,
    TransferResult,
)
from gpu_health.config.settings import Settings
from gpu_health.model.facts import Driver, Facts, Fault, Gpu, Identity, Machine, PciDevice, Poll
from gpu_health.model.qualification import Qualification
from gpu_health.model.readings import CLOCK_EVENT_BITS, READINGS
from gpu_health.qualify import conditions, floor, health
from gpu_health.qualify.counters import LIMITS, CounterLog
from gpu_health.qualify.judge import judge
from gpu_health.qualify.model import CounterFindings, Excess, HealthReadings, QualifyTarget, RunResult
from programs import ROOT

REPLAYS, CRC = "gpu_pcie_replays_total", "gpu_nvlink_errors_total:crc_flit"
LANES, GENERATION, NVLINKS = "gpu_pcie_link_width", "gpu_pcie_link_generation", "gpu_nvlinks:up"
SM, MEMORY_CLOCK = "gpu_clock_hertz:sm", "gpu_clock_hertz:memory"
# The real H200's measured and rated memory speeds. The rating is that of NVIDIA's data sheet.
H200_MEMORY = MemoryResult(1000, 970, False, 4.51e12, 4.26e12, rated=4.8e12)


def h200(scene):
    """The readings of the real card, when it was idle ("first") or under load ("running")."""
    recorded = json.loads((ROOT / "tests/data/recordings/h200.json").read_text())["scenes"]
    seen = recorded["first"]["expected"] | recorded[scene]["expected"]
    return {key.partition(" ")[2]: value for key, value in seen.items() if " gpu_" in key}


IDLE, LOADED = h200("first"), h200("running")


def target(number=0, memory=H200_MEMORY, peers=(), **more):
    gpu, copies = Identity(f"0000:{number}0:00.0", number, f"GPU-{number}", "H200"), TransferResult(52e9)
    measured = Measurements(gpu.uuid, memory, copies, copies, ComputeResult({"fp32": 42e12}, 132, 132), peers)
    return QualifyTarget(gpu, measured=measured, **more)


def outcomes(*targets, **run):
    return [f"{result.outcome} {result.cause}".strip() for _, result in judge(RunResult(targets, 60, **run))]


# Counters and links


def followed(*polls, every=1, lost_links=None, erring=()):
    log = CounterLog(Poll(0, telemetry=polls[0], erring=frozenset(erring)), lost_links or {})
    for number, readings in enumerate(polls[1:], 1):
        log.note(Poll(number * every, telemetry=readings))
    return log.findings()


def counted(key, *values, **more):
    polls = ({} if value is None else {key: value} for value in values)
    return outcomes(target(readings=HealthReadings(counters=followed(*polls, **more))))[0]


def test_every_counter_of_errors_has_a_limit():
    not_errors = ("gpu_energy_joules_total", "gpu_clock_event_seconds_total", "_bytes_total")
    counters = {row.key for row in READINGS if row.metric.endswith("_total") and not row.metric.endswith(not_errors)}
    assert counters == LIMITS.keys() - {"gpu_row_remap_exhausted_banks"}


@pytest.mark.parametrize("key", LIMITS)
def test_only_growth_past_the_limit_fails(key):
    old, (part, most, _) = 10**6, LIMITS[key]
    assert counted(key, old, old + most) == "passed"
    assert counted(key, old, old + most + 1) == f"failed {part}"


def test_the_manual_states_every_limit():
    rows = (ROOT / "docs/qualify.md").read_text().splitlines()
    for part, most, counts in LIMITS.values():
        assert any(counts in row and f"| {most:,} | `{part}` |" in row for row in rows), counts


def test_a_burn_in_neither_adds_up_harmless_errors_nor_hides_a_burst():
    steady = [10 * step for step in range(8 * 360)]  # 60 a minute, for eight hours
    assert counted(REPLAYS, *steady, every=10) == "passed"
    burst = [0] * 1000 + [50] + [100] * 1000
    assert counted(REPLAYS, *burst, every=10) == "failed pcie"
    assert counted(REPLAYS, 0, *[None] * 60, 700, every=10) == "passed"  # over ten minutes without a reading


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        (REPLAYS, (2**32 - 5, 7), "passed"),
        (REPLAYS, (10**6, 0, 900), "failed pcie"),
        (REPLAYS, (10**6, 900), "cant_tell unwatched"),
        (REPLAYS, (5000, 0, 5000), "passed"),
        ("gpu_ecc_lifetime_errors_total:corrected", (50_000, 49_999), "cant_tell unwatched"),
        ("gpu_row_remap_exhausted_banks", (2, 1), "cant_tell unwatched"),
        (REPLAYS, (0, 900, 0), "failed pcie"),
        (CRC, (10**6, 0), "passed"),
        (CRC, (10**6, 900_000), "cant_tell unwatched"),  # One of the links may have been reset.
        (REPLAYS, (0, None), "cant_tell unwatched"),
        (REPLAYS, (0, None, 0), "passed"),
        (REPLAYS, (None, None), "passed"),
        ("gpu_row_remap_failed", (0, None), "cant_tell unwatched"),
        (NVLINKS, (18, None), "cant_tell unwatched"),
        (NVLINKS, (18, 12, 18), "failed nvlink"),
        (NVLINKS, (12, 18), "passed"),
        (LANES, (16, 8, 16), "failed pcie"),
        (GENERATION, (5, 1), "passed"),
    ],
)
def test_readings_that_fall_or_vanish(key, values, expected):
    assert counted(key, *values) == expected


def test_a_counter_that_could_not_be_read_before_the_test_must_be_low_after_it():
    assert counted(REPLAYS, None, 3, erring=[REPLAYS]) == "passed"
    assert counted(REPLAYS, None, 900, erring=[REPLAYS]) == "cant_tell unwatched"


def test_a_counter_that_is_full_or_never_worked_is_named():
    assert followed({REPLAYS: 65535}, {REPLAYS: 65535}).unread == followed({}, erring=[REPLAYS]).unread == (REPLAYS,)


def test_a_link_that_sleeps_has_lost_no_lanes():
    dozing = LOADED | {LANES: 8, GENERATION: 1}
    asleep = dozing | {"gpu_performance_state": 8}
    assert not followed(asleep, LOADED, dozing, asleep, asleep).excesses
    assert followed(LOADED, dozing, dozing).lost_links == {LANES: 16}


def test_lost_links_are_remembered_only_for_the_same_slot():
    gpu = target().gpu
    failure = Qualification(gpu.uuid, gpu.address, "failed", lost_links={NVLINKS: 18})
    assert counted(NVLINKS, 12, lost_links=health.lost_links(Gpu(gpu, qualify_findings=(failure,)))) == "failed nvlink"
    assert not health.lost_links(Gpu(replace(gpu, address="0000:99:00.0"), qualify_findings=(failure,)))


def test_links_that_were_lost_earlier_must_be_seen_again():
    assert counted(NVLINKS, None, lost_links={NVLINKS: 18}) == "cant_tell unwatched"


@pytest.mark.parametrize(
    ("part", "expected"),
    [("memory_wear", "failed memory_wear"), ("pcie", "cant_tell same_on_all"), ("nvlink", "cant_tell same_on_all")],
)
def test_only_what_the_machine_can_cause_is_excused_when_every_card_shows_it(part, expected):
    readings = HealthReadings(counters=CounterFindings(excesses=(Excess(part, "It rose."),)))
    assert outcomes(target(0, readings=readings), target(1, readings=readings)) == [expected] * 2


def test_the_other_end_of_an_nvlink_is_a_gpu_only_without_switches():
    own, other = target(0), target(1).gpu
    assert health.other_end(own, [own.gpu, other], in_job=False) == "GPU 1"
    assert health.other_end(own, [own.gpu], in_job=False) == ""
    assert health.other_end(own, [own.gpu], in_job=True) == "a GPU outside this job"
    assert health.other_end(replace(own, is_on_switches=True), [own.gpu, other], in_job=True) == ""


# Conditions

NOW = 10_000
FAILED_BEFORE = (Qualification("GPU-0", "0000:00:00.0", "failed"),)


@pytest.mark.parametrize(
    ("readings", "card", "node", "settings", "expected"),
    [
        ({}, {"qualify_findings": FAILED_BEFORE, "card_faults": (1, 2, 3)}, {}, {}, "passed"),
        ({"gpu_memory_unrepairable": 1}, {}, {}, {}, "failed memory_unrepairable"),
        ({"gpu_row_remap_failed": 1}, {}, {}, {"condition_effect": {"row_remap_failed": "notice"}}, "passed"),
        ({"gpu_ecc_errors_total:uncorrected": 1}, {}, {}, {}, "cant_tell ecc_uncorrectable"),
        ({}, {"faults": (Fault("xid", 48, NOW - 60, NOW - 60),)}, {}, {}, "cant_tell xid_fault"),
        ({}, {"faults": (Fault("xid", 48, 1, 1),)}, {}, {}, "passed"),  # It waits only for a probe.
        ({}, {}, {"faults": (Fault("sxid", 20034, 1, 1, True),)}, {}, "cant_tell nvswitch_fault"),
        ({}, {}, {}, {"expect_gpus": 2}, "passed"),
        ({NVLINKS: 12}, {"best": {NVLINKS: 18}}, {}, {}, "passed"),
        ({NVLINKS: 12}, {"best": {NVLINKS: 18}}, {}, {"condition_action": {"nvlink_down": "reset"}},
         "cant_tell nvlink_down"),
    ],
)  # fmt: skip
def test_a_condition_from_before_the_run(readings, card, node, settings, expected):
    tested = target()
    poll = Poll(NOW, telemetry={"gpu_recovery_action": 0} | readings)
    facts = Facts((Gpu(tested.gpu, poll, trouble_free_since=NOW - 1, **card),), Driver(count=1), **node)
    policy = replace(Settings().policy(), **settings)
    unfit = conditions.unfit(tested, conditions.verdict_after_a_pass(facts, policy, NOW))
    assert outcomes(replace(tested, unfit_before=unfit, unfit=unfit)) == [expected]


# The floor


def event(name):
    assert name in CLOCK_EVENT_BITS
    return {f"gpu_clock_event_active:{name}": 1}


def below_floor(polls, slot=(None, None), machine=None, **more):
    """The card computes in every poll that shows a load."""
    pci = PciDevice("", slot_lanes=slot[0], slot_generation=slot[1])
    log = floor.FloorLog(Gpu(Identity(), pci=pci), Machine(**machine or {}))
    for readings in polls:
        log.note(readings, is_computing=readings.get("gpu_utilization_ratio", 1) > 0)
    readings = HealthReadings(shortfalls=tuple(log.shortfalls()), share_by_setting=log.share_by_setting)
    return floor.why_below(target(readings=readings, **more))


LOW_LIMIT = {"gpu_power_limit_watts": 200}
SLOW_MEMORY = replace(H200_MEMORY, rate=0.18 * 4.51e12, copy_rate=0.18 * 4.26e12)


@pytest.mark.parametrize(
    ("changes", "more", "words"),
    [
        ({}, {}, ""),
        (event("power_brake") | event("hw_slowdown"), {}, "The power brake"),
        (event("hw_thermal"), {}, "heat"),
        ({SM: 356e6}, {}, "clock ran at 18%"),
        ({SM: 356e6} | event("sw_thermal"), {}, "clock ran at 18%"),
        ({SM: 700e6} | event("sw_thermal"), {}, ""),
        ({SM: 356e6} | event("sw_power_cap") | LOW_LIMIT, {"memory": SLOW_MEMORY}, ""),
        ({SM: 356e6} | event("sw_power_cap"), {}, "clock ran at 18%"),
        ({SM: 450e6} | event("sw_power_cap"), {}, ""),
        ({SM: 356e6} | event("application_clocks"), {"memory": SLOW_MEMORY}, ""),
        ({SM: 1860e6} | event("sw_power_cap"), {"memory": SLOW_MEMORY}, "The memory reached 17%"),
        ({MEMORY_CLOCK: 405e6}, {}, "memory clock ran at 13%"),
        ({}, {"memory": SLOW_MEMORY, "has_whole_bus": False}, ""),
        ({}, {"memory": SLOW_MEMORY, "has_card_to_itself": False}, ""),
        ({}, {"memory": replace(SLOW_MEMORY, capped=True)}, ""),
        ({}, {"memory": replace(SLOW_MEMORY, rated=0)}, ""),
        ({LANES: 1}, {"slot": (16, 5)}, "1 lane of the 16"),
        ({LANES: 2}, {}, "2 lanes of the 16"),
        ({LANES: 4}, {}, ""),
        ({LANES: 1}, {"slot": (1, 5)}, ""),
        ({LANES: 2, "gpu_pcie_link_max_width": 8}, {"slot": (16, 5)}, ""),
        ({LANES: 1}, {"machine": {"guest": True}}, ""),
        ({LANES: 1}, {"machine": {"guest": True}, "slot": (32, 4)}, ""),
        ({LANES: 1}, {"machine": {"guest": True}, "slot": (16, 4)}, "1 lane of the 16"),
        ({LANES: 1, GENERATION: 1}, {"machine": {"unified_memory": True}}, ""),
        ({LANES: 1, SM: 356e6}, {"machine": {"vgpu": True}}, ""),
        ({GENERATION: 1}, {}, "stayed at generation 1"),
        ({GENERATION: 3}, {}, ""),
        ({GENERATION: 2}, {"slot": (16, 3)}, ""),
    ],
)
def test_the_floor_under_the_real_h200(changes, more, words):
    said = below_floor([LOADED | changes] * 5, **more)
    assert words in said and bool(said) == bool(words)


def test_neither_rest_nor_a_moment_is_below_the_floor():
    asleep = IDLE | {LANES: 1, GENERATION: 1, MEMORY_CLOCK: 405e6, "gpu_performance_state": 8}
    braked = LOADED | event("power_brake") | {SM: 356e6}
    assert not below_floor([IDLE] * 9) and not below_floor([asleep] * 9)
    assert not below_floor([asleep, braked, LOADED, LOADED, asleep, asleep, asleep, asleep])
    assert below_floor([IDLE | event("power_brake")] * 2)


@pytest.mark.parametrize("changes", [event("power_brake"), {SM: 356e6}, {GENERATION: 1}])
def test_a_card_is_slow_if_it_was_below_the_floor_for_most_of_a_burn_in_or_ended_there(changes):
    good, bad = [LOADED], [LOADED | changes]
    assert below_floor(good * 5000 + bad * 12)
    assert below_floor(bad * 5000 + good * 3000)
    assert not below_floor(good * 5000 + bad * 12 + good * 12)


def test_one_poll_under_a_setting_does_not_lower_the_floor_of_the_memory():
    held = LOADED | event("application_clocks") | {SM: 210e6}
    assert "The memory reached" in below_floor([held] + [LOADED] * 20, memory=SLOW_MEMORY)


def test_low_clocks_are_not_judged_if_the_driver_does_not_say_what_holds_them():
    without_events = {key: value for key, value in LOADED.items() if "clock_event" not in key}
    assert not below_floor([without_events | {SM: 356e6}] * 5, memory=SLOW_MEMORY)


def test_a_card_that_was_only_below_the_floor_passes_once_it_is_above():
    ((_, slow),) = judge(RunResult((target(readings=HealthReadings(shortfalls=("It had one lane.",))),)))
    assert (slow.outcome, outcomes(target(uncleared_results=(slow,)))) == ("slow", ["passed"])


# Pairs


def slow_gpus(count, rate, is_on_switches=False, has_every_gpu=True):
    def peers(one):
        rates = ((other, rate(one, other)) for other in range(count) if other != one)
        return tuple(PeerLink(f"GPU-{other}", TransferResult(found)) for other, found in rates if found)

    targets = (target(one, peers=peers(one), is_on_switches=is_on_switches) for one in range(count))
    return [number for number, said in enumerate(outcomes(*targets, has_every_gpu=has_every_gpu)) if said != "passed"]


def cube_mesh(one, other):
    return {1: 24, 2: 24, 3: 48, 4: 48}.get(one ^ other)


LAYOUTS = {
    "bridges": (4, lambda one, other: 250 if one // 2 == other // 2 else 25),
    "a bridge and a single card": (3, lambda one, other: 250 if one + other == 1 else 25),
    "cube mesh": (8, cube_mesh),
    "one card on the other socket": (4, lambda one, other: 25 if one and other else 2),
    "two sockets": (8, lambda one, other: 25 if one // 4 == other // 4 else 4),
}


@pytest.mark.parametrize(("count", "rate"), LAYOUTS.values(), ids=LAYOUTS)
def test_pairs_that_differ_by_design_are_not_slow_but_one_bad_pair_is(count, rate):
    assert slow_gpus(count, rate) == []
    assert slow_gpus(count, lambda *pair: 0.5 if set(pair) == {1, 2} else rate(*pair)) == [1, 2]


def test_the_only_slow_pair_may_be_slow_by_design():
    assert slow_gpus(4, lambda one, other: {1: 250, 5: 25}.get(one + other)) == []  # two pairs that don't meet
    assert slow_gpus(3, lambda one, other: 24 if one + other == 1 else 48) == []
    assert slow_gpus(3, lambda one, other: 5 if one + other == 1 else 48, has_every_gpu=False) == []


def test_behind_switches_every_pair_is_as_fast():
    def with_slow(pairs, rate=80):
        return slow_gpus(4, lambda *pair: rate if pair in pairs else 100, is_on_switches=True, has_every_gpu=False)

    assert with_slow({(0, 3)}) == [0, 3]
    assert with_slow({(0, 3)}, rate=81) == []
    assert with_slow(set(itertools.product([0], [1, 2, 3]))) == [0]
