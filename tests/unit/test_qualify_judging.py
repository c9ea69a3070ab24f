"""What `qualify` makes of its measurements, and how it tells a job from its own children."""

import asyncio
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_health.children.stress.measurements import (
    BadWord,
    ComputeResult,
    Measurements,
    MemoryResult,
    OddMultiprocessor,
    OpenContext,
    PassFailure,
    PeerLink,
    TransferResult,
    WrongData,
)
from gpu_health.common.text import with_prefix
from gpu_health.model import facts
from gpu_health.model.facts import MIB, Identity, Process, Usage
from gpu_health.model.qualification import Qualification, QualifyRun, SpeedFactors
from gpu_health.qualify import report, surroundings
from gpu_health.qualify.admission import least_of_unified_memory, memory_cap
from gpu_health.qualify.judge import conclude, judge
from gpu_health.qualify.model import CounterFindings, Excess, HealthReadings, QualifyTarget, Refusal, RunResult, SeenXid
from gpu_health.qualify.readings import HealthReadingsLog
from gpu_health.qualify.run import EarlyFailures
from gpu_health.qualify.watch import JobDetector, OwnUsage, Visibility
from gpu_health.state import qualify_results
from gpu_health.state.folder import StateFolder

GIB = 1024 * MIB
WRONG = WrongData(1, (BadWord(0x40, 0, 8),))
MEMORY, COMPUTE = MemoryResult(1000, 950, False, 100, 100), ComputeResult({"fp32": 100}, 4, 4)
SETTING = SpeedFactors(700, 16, 5)


def cuda(code, stage="compute", call="cuCtxSynchronize"):
    return {"failure": PassFailure(stage, "cuda", call, "CUDA_ERROR", code), "compute": None}


FAULTS = {
    "memory": {"memory": replace(MEMORY, wrong=WRONG), "to_gpu": None, "from_gpu": None, "compute": None},
    "host_link": {"from_gpu": TransferResult(100, WRONG), "compute": None},
    "compute": {"compute": replace(COMPUTE, odd=(OddMultiprocessor(2, "fp32", False),))},
    "cuda_error": cuda(719),
    "xid": {"readings": HealthReadings(xids=(SeenXid("79", "critical"),))},
    "ecc": {"readings": HealthReadings(counters=CounterFindings(excesses=(Excess("ecc", "It had one."),)))},
    "pcie": {"readings": HealthReadings(counters=CounterFindings(excesses=(Excess("pcie", "It had many."),)))},
    "lost": {"readings": HealthReadings(lost="it says so")},
}
DOUBTS = [
    *({"failure": PassFailure("compute", kind)} for kind in ("timeout", "crash", "killed", "ours")),
    *map(cuda, (2, 46, 218, 702, 801)),
    cuda(999, "start", "cuInit"),
    *({part: None} for part in ("memory", "to_gpu", "from_gpu", "compute")),
    {"memory": replace(MEMORY, tested=800)},
    {"memory": replace(MEMORY, tested=0, capped=True)},
    {"least_memory": 2000},
    {"compute": replace(COMPUTE, covered=3)},
    {"readings": HealthReadings(why_no_final_reading="it hangs")},
    {"refusal": Refusal("in_use", "It is in use.")},
]


def trial(number, speed=100, name="H100", **changes):
    own = {key: changes.pop(key) for key in QualifyTarget.__dataclass_fields__ if key in changes}
    uuid = own.get("instance", f"GPU-{number}")
    measured = Measurements(uuid, replace(MEMORY, rate=speed), TransferResult(100), TransferResult(100), COMPUTE)
    gpu = Identity(f"0000:{number}0:00.0", number, f"GPU-{number}", name)
    return QualifyTarget(gpu, measured=replace(measured, **changes), **{"setting": SETTING} | own)


def node(*changes, **run):
    return RunResult(tuple(trial(number, **each) for number, each in enumerate(changes)), 60, **run)


def outcomes(run):
    return [f"{result.outcome} {result.cause}".strip() for _, result in judge(run)]


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_fails_its_gpu_unless_no_other_did_better(cause):
    fault, failed = FAULTS[cause], f"failed {cause}"
    never_ran = dict.fromkeys(("memory", "to_gpu", "from_gpu", "compute")) | {"failure": PassFailure("start", "ours")}
    assert outcomes(node(fault)) == [failed]
    assert outcomes(node(fault, fault, {})) == [failed, failed, "passed"]
    assert outcomes(node(fault, fault, never_ran)) == ["cant_tell same_on_all"] * 2 + ["cant_tell cannot_run"]
    assert outcomes(RunResult(tuple(trial(0, instance=f"MIG-{each}", **fault) for each in "ab"))) == [failed] * 2


SPREADING = [
    cuda(719),
    {"readings": HealthReadings(xids=(SeenXid("74", "critical"),))},
    {"readings": HealthReadings(needs_reset="so")},
    {"readings": HealthReadings(counters=CounterFindings(excesses=(Excess("nvlink", "It lost some."),)))},
]


@pytest.mark.parametrize("fault", [*SPREADING, *(FAULTS[cause] for cause in FAULTS if cause != "cuda_error")])
def test_an_upset_elsewhere_excuses_only_what_spreads(fault):
    upset = fault | {"readings": replace(fault.get("readings", HealthReadings()), fault_elsewhere="GPU 2 was lost")}
    alone, excused = outcomes(node(fault, {}))[0], outcomes(node(upset, {}))[0]
    assert alone.startswith("failed") and excused == ("cant_tell node_fault" if fault in SPREADING else alone)


def befell(number, kind=None, code=0, at=200, action=0, error=None):
    return facts.Gpu(
        trial(number).gpu,
        facts.Poll(at, Usage(), telemetry={"gpu_recovery_action": action}),
        error and facts.Trouble("error", since=at, call="nvmlDeviceGetMemoryInfo", code=error),
        faults=(facts.Fault(kind, code, at, at),) if kind else (),
    )


@pytest.mark.parametrize(
    ("own", "other", "more", "shown"),
    [
        ({}, {}, {}, ""),
        ({"error": 15}, {}, {}, "lost"),
        ({"kind": "xid", "code": 79}, {}, {}, "lost"),
        ({"kind": "xid", "code": 79, "at": 50}, {}, {}, ""),  # before the repair
        ({"error": 16}, {}, {}, "needs_reset"),
        ({"action": 1}, {}, {}, "needs_reset"),
        ({"kind": "recovery_action", "code": 4}, {}, {}, "needs_reset"),
        ({"action": 3}, {"action": 1}, {}, ""),
        ({"action": 2}, {}, {}, "fault_elsewhere"),
        ({"action": 2}, None, {}, ""),  # no other GPU can have caused it
        ({}, {"error": 15}, {}, "fault_elsewhere"),
        ({}, {"kind": "xid", "code": 79}, {}, "fault_elsewhere"),
        ({}, {}, {"faults": (facts.Fault("sxid", 20034, 200, 200),)}, "fault_elsewhere"),
        ({}, {}, {"notes": (facts.KernelRecord("reboot_required", 200),)}, "fault_elsewhere"),
        ({}, {}, {"notes": (facts.KernelRecord("reboot_required", 50),)}, ""),
    ],
)
def test_what_the_driver_gives_up_on_during_a_run(own, other, more, shown):
    gpus = tuple(befell(number, **each) for number, each in enumerate((own, other)) if each is not None)
    log = HealthReadingsLog(befell(0), facts.Facts((befell(0), befell(1))[: len(gpus)]), began=100)
    log.note(gpus[0], facts.Facts(gpus, **more), is_computing=True)
    assert (
        " ".join(name for name in ("lost", "needs_reset", "fault_elsewhere") if getattr(log.readings(), name)) == shown
    )


def test_a_gpu_that_was_lost_before_the_run_excuses_nothing():
    before = facts.Facts((befell(0), befell(1, error=15, at=50)))
    assert not HealthReadingsLog(befell(0), before, began=100).readings().fault_elsewhere


@pytest.mark.parametrize(("faulty_for", "stored"), [(0, 0), (5, 1)])
def test_an_error_that_spreads_is_stored_only_once_its_cause_could_have_shown(tmp_path, faulty_for, stored):
    async def look():
        early = EarlyFailures(StateFolder(tmp_path), tmp_path)
        early.store_certain(node(cuda(719) | {"faulty_for": faulty_for}, {}, interruption="it is still running"))
        await early.merge([])

    asyncio.run(look())
    assert len(qualify_results.read(StateFolder(tmp_path))) == stored


def test_not_supported_is_a_fault_only_for_a_context():
    assert outcomes(node(cuda(801, "start", "cuCtxCreate_v2"))) == ["failed cuda_error"]
    assert outcomes(node(cuda(801, "start", "cuCtxCreate_v2") | {"is_vgpu": True})) == ["cant_tell cannot_run"]


@settings(max_examples=100)
@given(st.lists(st.sampled_from([{}, *FAULTS.values(), *DOUBTS]), min_size=1, max_size=4), st.booleans(), st.randoms())
def test_only_a_fault_fails_and_only_a_whole_run_passes(changes, is_interrupted, random):
    run = node(*changes, interruption="a job came" if is_interrupted else "")
    judged = judge(run)
    for change, (_, result) in zip(changes, judged, strict=True):
        allowed = {"failed", "cant_tell"} if change in FAULTS.values() else {"cant_tell"} if change else {"passed"}
        assert result.outcome in (allowed - {"passed"} | {"cant_tell"} if is_interrupted else allowed)
        assert result.outcome == "passed" or result.message
    found = {result.outcome for _, result in judged}
    exit_status, headline = conclude(run, judged)
    assert exit_status == (1 if "failed" in found else 3 if "cant_tell" in found else 0)
    assert next(report.text(run, judged, exit_status, headline)) == headline
    shuffled = judge(replace(run, targets=tuple(random.sample(run.targets, len(changes)))))
    assert sorted(shuffled, key=lambda each: each.target.uuid) == judged


@pytest.mark.parametrize("cause", FAULTS)
def test_what_a_run_had_found_counts_when_it_is_cut_short(cause):
    def cut_short(*changes):
        return outcomes(node(*changes, interruption="it was stopped by SIGINT"))

    fault, failed, open_ended = FAULTS[cause], f"failed {cause}", "cant_tell interrupted"
    starting = dict.fromkeys(("memory", "to_gpu", "from_gpu", "compute"))
    working, old = starting | {"is_at_work": True}, fault | {"faulty_for": 60}
    assert cut_short(fault) == [failed]
    assert cut_short(fault, {}) == [failed, open_ended]
    assert cut_short(old, old, working) == [failed, failed, open_ended]
    # The others might have shown the same a moment later.
    assert cut_short(fault, working) == cut_short(old, starting) == cut_short(old, old) == [open_ended] * 2


def test_a_stored_failure_is_stored_once_and_stands(tmp_path):
    async def store_then_end(last):
        early = EarlyFailures(StateFolder(tmp_path), tmp_path)
        early.store_certain(node(FAULTS["memory"], {}, interruption="it is still running"))
        merged, news = await early.merge(judge(last))
        return [result.outcome for _, result in merged], [result.uuid for result in news]

    assert asyncio.run(store_then_end(node(FAULTS["memory"], {}))) == (["failed", "passed"], ["GPU-1"])
    assert [result.uuid for result in qualify_results.read(StateFolder(tmp_path))] == ["GPU-0"]
    assert asyncio.run(store_then_end(node(FAULTS["memory"], FAULTS["memory"]))) == (["failed", "cant_tell"], ["GPU-1"])


def test_a_child_that_is_stuck_is_no_success():
    run = node({}, stuck=(4242,))
    exit_status, headline = conclude(run, judge(run))
    assert exit_status == 3 and "pid 4242" in headline


def linked(count, bad, how=None):
    def link(source, destination):
        if (source, destination) not in bad:
            return PeerLink(f"GPU-{destination}", TransferResult(100))
        return PeerLink(f"GPU-{destination}", None if how else TransferResult(100, WRONG), how)

    return node(*({"peers": tuple(link(one, other) for other in range(count) if other != one)} for one in range(count)))


def test_an_end_fails_only_if_its_peers_are_sound_with_others():
    doubt = "cant_tell peer_link"
    assert outcomes(linked(2, {(0, 1), (1, 0)})) == [doubt] * 2
    assert outcomes(linked(3, {(0, 1)})) == [doubt, doubt, "passed"]
    assert outcomes(linked(3, {(0, 1), (2, 0)})) == ["failed peer_link", "passed", "passed"]
    assert outcomes(linked(3, {(0, 1), (1, 2), (2, 0)})) == [doubt] * 3
    assert outcomes(linked(3, {(0, 1), (0, 2)}, PassFailure("peers", "cuda", code=719))) == [doubt] * 3


@given(st.sets(st.tuples(st.integers(0, 1), st.integers(0, 4)), max_size=8), st.booleans())
def test_no_healthy_end_fails_over_its_links_to_two_bad_gpus(links, is_reversed):
    found = outcomes(linked(5, {link[::-1] if is_reversed else link for link in links}))
    # One that is wrong with just those two, which are wrong with nothing else, can't be told from a bad GPU.
    looks_guilty = {other for one, other in links if one != other}
    for healthy in range(2, 5):
        assert found[healthy] != "failed peer_link" or looks_guilty == {healthy}
    for one, other in links:
        assert one == other or (found[one], found[other]) != ("passed", "passed")


def past(speed, of="memory", **changes):
    passed = Qualification("GPU-0", "0000:00:00.0", "passed", seconds=60, speeds={of: speed}, setting=SETTING)
    return replace(passed, **changes)


def test_a_failure_over_its_links_is_not_ended_without_its_peers():
    standing = {"uncleared_results": (past(100, outcome="failed", cause="peer_link"),)}
    assert outcomes(node(standing)) == ["cant_tell incomplete"]
    assert outcomes(node(standing, has_every_gpu=True)) == ["passed"]
    first, *others = linked(3, set()).targets
    assert outcomes(RunResult((replace(first, **standing), *others)))[0] == "passed"


def test_a_gpu_is_not_slow_for_lack_of_the_peer_that_failed():
    peers = {
        "peers": (PeerLink("GPU-1", TransferResult(20)), PeerLink("GPU-2", TransferResult(20))),
        "earlier_passes": (past(100, "peer"),),
    }
    assert outcomes(node(peers, {}, {}, {}, has_every_gpu=True))[0] == "slow speed"
    assert outcomes(node(peers, {}, {}, FAULTS["memory"], has_every_gpu=True))[0] == "passed"


@pytest.mark.parametrize(
    ("first", "others", "is_slow"),
    [
        ({"speed": 80}, [{}], True),
        ({"speed": 81}, [{}], False),
        ({"speed": 50}, [], False),
        ({"speed": 50}, [{"name": "A100"}], False),
        ({"speed": 50}, [{"setting": SpeedFactors(400, 16, 5)}], False),
        ({"speed": 50}, [{"setting": SpeedFactors(700, 8, 5)}], False),
        ({"speed": 50}, [{"setting": SpeedFactors(700, 16, 5, "3g.40gb")}], False),
        ({"speed": 50}, [FAULTS["compute"]], False),
        ({}, [{"speed": 200}, {}, {}], False),
        ({"earlier_passes": (past(130),)}, [{}], True),
        ({"earlier_passes": (past(100), past(500), past(100))}, [], False),
        ({"earlier_passes": (past(130, setting=SpeedFactors(900, 16, 5)),)}, [], False),
        ({"earlier_passes": (past(130, address="0000:99:00.0"),)}, [], False),
        ({"earlier_passes": (past(130), past(100))}, [], False),
        ({"earlier_passes": (past(130, "fp32"),)}, [], True),
        ({"earlier_passes": (past(130, "fp32", seconds=5),)}, [], False),  # it was still cold then
        ({"speed": 50, "readings": HealthReadings(power_limit_fell=True)}, [{}], False),
        ({"speed": 50, "has_card_to_itself": False}, [{}], False),
        ({"to_gpu": TransferResult(50)}, [{}], True),
        ({"to_gpu": TransferResult(50), "way_to_host": ("8",)}, [{}], False),
        ({"way_to_host": None, "earlier_passes": (past(130, "host_to_gpu"),)}, [], False),
        ({"uncleared_results": (past(95, outcome="slow"),)}, [], True),
        ({"uncleared_results": (past(70, outcome="slow"),)}, [], False),
        ({"uncleared_results": (past(95, outcome="slow"),)}, [{}], False),
    ],
)
def test_speed_is_judged_only_against_the_like(first, others, is_slow):
    assert outcomes(node(first, *others))[0] == ("slow speed" if is_slow else "passed")


@given(st.lists(st.floats(1, 10), min_size=1, max_size=4), st.sampled_from([2**-20, 2**40]))
def test_no_speed_is_slow_by_itself(speeds, scale):
    found = outcomes(node(*({"speed": speed} for speed in speeds)))
    assert found == outcomes(node(*({"speed": speed * scale} for speed in speeds)))
    assert found[speeds.index(max(speeds))] == "passed"


def test_copies_with_the_host_are_compared_only_over_like_ways_on_a_quiet_node(tmp_path):
    def described(*usages, in_job=False, **machine):
        trials = [trial(number) for number in range(len(usages))]
        gpus = tuple(facts.Gpu(each.gpu, poll=facts.Poll(0, used)) for each, used in zip(trials, usages, strict=True))
        known = facts.Facts(gpus, driver=facts.Driver(version="580.65.06"), machine=facts.Machine(**machine))
        return surroundings.with_speed_factors(trials[:2], known, tmp_path, in_job)

    (devices := tmp_path / "bus/pci/devices").mkdir(parents=True)
    for number, lanes in enumerate(("16", "8")):
        (card := tmp_path / f"root{lanes}/switch/card").mkdir(parents=True)
        (card.parent / "max_link_width").write_text("16")
        (card.parent.parent / "max_link_width").write_text(lanes)
        (devices / trial(number).gpu.address).symlink_to(card)
    idle = usage()
    first, second = described(idle, idle, idle)
    assert (first.way_to_host, second.way_to_host, first.setting.driver_branch) == (("16", "16"), ("16", "8"), "580")
    assert described(idle, idle, usage(pids=[9]))[0].way_to_host is None
    assert described(idle, in_job=True)[0].way_to_host is described(idle, guest=True)[0].way_to_host is None
    (card / "local_cpus").write_text("0")
    assert described(idle, idle)[1].way_to_host is None


@pytest.mark.parametrize(
    ("card", "machine", "is_alone"),
    [
        ({}, {}, True),
        ({"qualifying": {"MIG-a": QualifyRun(0)}}, {}, True),
        ({"qualifying": {"MIG-b": QualifyRun(0)}}, {}, False),
        ({"hidden_instances": 1}, {}, False),
        ({"hidden_instances": None}, {"masks_mig": True}, False),
        ({}, {"vgpu": True}, False),
    ],
)
def test_speed_is_not_judged_on_a_card_that_others_may_use(tmp_path, card, machine, is_alone):
    ours = trial(0, instance="MIG-a")
    instances = tuple(facts.MigInstance(f"MIG-{each}", "1g.10gb", n, 0, usage()) for n, each in enumerate("ab"))
    gpu = facts.Gpu(ours.gpu, facts.Poll(0, Usage(), mig=True, instances=instances), **card)
    (described,) = surroundings.with_speed_factors(
        [ours], facts.Facts((gpu,), machine=facts.Machine(**machine)), tmp_path, False
    )
    ((_, result),) = judge(RunResult((described,)))
    assert ("another job may have used the same card" not in result.message) == described.has_card_to_itself == is_alone


@pytest.mark.parametrize(("value", "text"), [(0, "0 B"), (999.7, "1 kB"), (2.714e12, "2.71 TB")])
def test_prefixes(value, text):
    assert with_prefix(value, "B") == text


# Telling a job from ourselves

BLIND = Visibility(lists_every_process=False, pids_are_the_drivers=False)
HELD = 72 * GIB
OURS = OwnUsage.of([OpenContext(10, HELD, steady=True)])


def usage(used=0, pids=()):
    return Usage("default", facts.Memory(80 * GIB, used, 80 * GIB - used), tuple(map(Process, pids)))


@pytest.mark.parametrize(
    ("pids_are_the_drivers", "listed", "is_job"),
    [
        (True, [10], False),
        (True, [11], True),
        (False, [900], False),
        (False, [900, 901], True),
        (False, [10, 11], True),
    ],
)
def test_a_job_in_the_list(pids_are_the_drivers, listed, is_job):
    detector = JobDetector(usage(), Visibility(True, pids_are_the_drivers))
    assert bool(detector.listed_newcomer([usage(pids=listed)], OURS)) == is_job


@given(st.integers(0, 1000), st.integers(0, 100), st.integers(300, 6000))
def test_a_job_that_only_the_memory_shows_while_we_hold_most_of_it(context, drift, job):
    detector, idle = JobDetector(usage(5 * MIB), BLIND), 5 * MIB
    allocating = OwnUsage.over([OURS, OwnUsage.of([OpenContext(10)])])
    assert not detector.has_unseen_newcomer([usage(idle + HELD // 2)], allocating)
    assert not detector.has_unseen_newcomer([usage(idle + HELD + context * MIB)], OURS)
    assert not detector.has_unseen_newcomer([usage(idle + HELD + (context + drift) * MIB)], OURS)
    assert detector.has_unseen_newcomer([usage(idle + HELD + (context + job) * MIB)], OURS)


def test_a_large_job_that_came_while_we_allocated_is_not_taken_for_our_context():
    assert JobDetector(usage(), BLIND).has_unseen_newcomer([usage(HELD + 2 * GIB)], OURS)


@pytest.mark.parametrize(("more", "is_job"), [(100, False), (400, True)])
def test_a_small_one_shows_against_what_our_context_takes_on_a_like_gpu(more, is_job):
    shared = {}
    first, second = (JobDetector(usage(), BLIND, shared) for _ in range(2))
    assert not first.has_unseen_newcomer([usage(HELD + 500 * MIB)], OURS, is_usual=True)
    assert not first.has_unseen_newcomer([usage(HELD)], OURS, is_usual=True)  # its child is dying
    assert second.has_unseen_newcomer([usage(HELD + (500 + more) * MIB)], OURS, is_usual=True) == is_job


def test_memory_that_counts_only_once_we_touch_it_is_no_job():
    detector = JobDetector(usage(), BLIND)
    assert not any(detector.has_unseen_newcomer([usage(touched + 600 * MIB)], OURS) for touched in (0, HELD // 2, HELD))


@pytest.mark.parametrize(("is_listed", "is_job"), [(True, False), (False, True)])
def test_the_page_cache_in_unified_memory_is_no_job_where_the_list_says_all(is_listed, is_job):
    detector = JobDetector(usage(), Visibility(is_listed, is_listed, unified_memory=True))
    assert detector.has_unseen_newcomer([usage(HELD + 4 * GIB)], OURS) == is_job


def test_a_pass_needs_a_fair_share_of_unified_memory():
    assert least_of_unified_memory(usage(), cap=240 * GIB, host_total=560 * GIB) == 40 * GIB
    assert least_of_unified_memory(Usage(), cap=58 * GIB, host_total=120 * GIB) == 29 * GIB
    assert least_of_unified_memory(Usage(), cap=GIB, host_total=120 * GIB) == 12 * GIB


def test_memory_is_capped_only_where_it_is_shared():
    assert memory_cap(usage(), sharers=1, host_spare=None, device_count=8) is None
    assert memory_cap(usage(), sharers=1, host_spare=100 * GIB, device_count=2) == 25 * GIB
    assert 35 * GIB < memory_cap(usage(), sharers=2, host_spare=None, device_count=2) < 39 * GIB
