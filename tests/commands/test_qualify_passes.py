"""The real children run the real kernels on simulated GPUs. `unit/test_stress_passes.py` has what each pass finds."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest

from gpu_health.children.stress.measurements import DeviceUnderTest, PassFailure, PeerLink
from gpu_health.qualify import children as stress
from gpu_health.qualify.children import StressRun
from gpu_health.simulator import device, world
from processes import alive
from rig import PATIENCE, becomes, soon

LITTLE = 4096  # bytes of memory, where the test is not about how much


def subjects(node, cap=LITTLE):
    return [
        DeviceUnderTest(world.uuid(gpu, each), "", cap) for gpu in node.gpus for each in world.instances(gpu) or [None]
    ]


def launcher(node, entry="little_work"):
    return node.launcher()._replace(stress=f"broken_stress:{entry}")


def measure(node, given=None, seconds=0, timeout=PATIENCE, children=None, **options):
    """With no time at all, each pass runs once."""
    run = StressRun(children or launcher(node), given or subjects(node), seconds, timeout, **options)
    results = asyncio.run(run.run())
    assert (run.pids, run.open_contexts, node.driver_users()) == (set(), {}, set())
    return list(results.values())


def when(stage, act):
    """A progress callback that acts as that stage first begins."""
    pending = [act]
    return lambda progress: progress.stage == stage and pending and pending.pop()()


def test_healthy_gpus_pass_in_exclusive_mode_and_a_slow_one_shows_in_every_rate(node):
    node.set(0, mode="exclusive_process")
    node.set(1, mode="exclusive_process", speed=0.6, link_speed=0.5)
    heard = []
    quick, slow = measure(node, subjects(node, cap=None), children=node.launcher(), on_progress=heard.append)

    for one, other in ((quick, slow), (slow, quick)):
        assert not one.ended_early
        assert 0.9 * one.memory.free <= one.memory.tested < one.memory.free
        assert not one.memory.capped
        assert one.compute.covered == one.compute.multiprocessors == device.MULTIPROCESSORS
        assert [(link.destination, link.transfer.wrong) for link in one.peers] == [(other.uuid, None)]
        stages = [each.stage for each in heard if each.uuid == one.uuid]
        assert list(dict.fromkeys(stages)) == ["start", "memory", "host", "compute", "peers"]
    assert all(0 <= each.fraction <= 1 for each in heard)

    def own_rates(one):
        return [
            one.memory.rate,
            one.memory.copy_rate,
            *(one.compute.rates[unit] for unit in ("fp32", "fp64", "bf16", "tensor")),
        ]

    def link_rates(one):
        return [one.to_gpu.rate, one.from_gpu.rate, one.peers[0].transfer.rate]

    assert own_rates(slow) == pytest.approx([0.6 * rate for rate in own_rates(quick)])
    assert link_rates(slow) == pytest.approx([0.5 * rate for rate in link_rates(quick)])
    assert {each["environment"]["CUDA_MPS_PIPE_DIRECTORY"] for each in node.journal("cuda_init")} == {
        "/proc/no-mps-daemon"
    }


def test_wrong_data_ends_a_gpus_run_so_that_nothing_else_is_blamed(node):
    node.set(0, stuck_bit=(6000, 3, 1))
    node.set(1, bad_link="to_gpu")
    stuck, cut_off = measure(node)
    assert (stuck.memory.wrong.count, stuck.to_gpu, stuck.from_gpu) == (1, None, None)
    assert (cut_off.memory.wrong, bool(cut_off.to_gpu.wrong)) == (None, True)
    assert {(one.compute, one.peers, one.failure) for one in (stuck, cut_off)} == {(None, (), None)}


def test_a_bad_link_between_peers_is_named_and_a_failure_there_spares_the_other_links(make_node):
    node = make_node(4)
    node.fail(0, cuMemcpyPeerAsync=719)
    node.set(2, bad_link=3)
    first, second, third, fourth = results = measure(node)
    assert not any(one.ended_early for one in results)
    failure = PassFailure("peers", "cuda", "cuMemcpyPeerAsync", "CUDA_ERROR_LAUNCH_FAILED", 719)
    assert [(link.destination, link.failure) for link in first.peers] == [(second.uuid, failure)]
    assert [(link.destination, bool(link.transfer.wrong)) for link in third.peers] == [(fourth.uuid, True)]
    assert [(link.destination, bool(link.transfer.wrong)) for link in fourth.peers] == [(third.uuid, False)]


def test_bad_memory_under_a_peers_buffer_is_not_taken_for_the_link(node):
    one, other = measure(node, on_progress=when("peers", lambda: node.set(0, stuck_bit=(1000, 0, 1))))
    assert [word.bits for word in one.memory.wrong.first] == [(0,)]
    assert (one.peers, other.peers, other.ended_early) == ((), (), False)


def test_mig_instances_take_turns_with_the_host_and_have_no_peers(make_node):
    node = make_node(1)
    node.set(0, mig=True, instances=2)
    assert [(one.ended_early, one.compute.covered, one.peers) for one in measure(node)] == [(False, 4, ())] * 2
    assert sorted(each["instance"] for each in node.journal("context")) == [0, 1]
    copiers = [each["pid"] for each in node.journal("host_copy")]
    assert len(set(copiers)) == 2
    assert copiers == sorted(copiers, key=copiers.index)


@pytest.mark.parametrize(
    ("faults", "stage", "kind", "code"),
    [
        ({"cuInit": 802}, "start", "cuda", 802),
        ({"cuModuleLoadData": 218}, "start", "ours", 218),
        ({"cuModuleLoadData": 214}, "start", "cuda", 214),
        ({"cuMemAllocHost": 2}, "start", "ours", 0),
        ({"cuEventSynchronize": 214}, "memory", "cuda", 214),
        ({"cuLaunchKernel": "crash"}, "memory", "crash", 0),
    ],
)
def test_a_failure_has_its_stage_and_says_whose_it_is(make_node, faults, stage, kind, code):
    node = make_node(1)
    node.fail(0, **faults)
    (one,) = measure(node)
    assert (one.failure.stage, one.failure.kind, one.failure.code, one.memory) == (stage, kind, code, None)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("blind_check", "missed errors"),
        ("kernel_without_results", "left no results"),
        ("bug", "KeyError('slip')"),
        ("malformed_answer", "malformed"),
        ("no_such_entry", "ImportError"),
    ],
)
def test_our_own_faults_neither_pass_a_gpu_nor_blame_it(make_node, entry, words):
    node = make_node(1)
    (one,) = measure(node, children=launcher(node, entry))
    assert (one.failure.kind, words in one.failure.detail, one.compute) == ("ours", True, None)


def test_no_context_is_made_without_leave_or_on_a_gpu_that_cuda_does_not_list(node):
    async def never(uuid):
        return False

    node.set(1, hidden_from_cuda=True)
    refused, hidden = measure(node, may_start=never)
    assert (refused.failure.kind, hidden.failure.error) == ("ours", "CUDA_ERROR_NO_DEVICE")
    assert node.journal("context") == []


def test_a_gpu_that_hangs_in_its_turn_with_the_host_holds_up_no_other_and_a_cancel_ends_it(node, monkeypatch):
    monkeypatch.setattr(stress, "_TURN_OVERRUN", 0.1)
    node.fail(0, cuMemcpyDtoHAsync="hang")
    hung, well = (gpu["uuid"] for gpu in node.gpus)

    async def until(read):
        await asyncio.to_thread(soon, read)

    async def the_hung_one_first(uuid):
        if uuid == well:
            await until(lambda: node.journal("hang"))
        return True

    async def scenario():
        run = StressRun(launcher(node), subjects(node), 0, 10 * PATIENCE, may_start=the_hung_one_first)
        task = asyncio.create_task(run.run())
        await until(lambda: run.results[well].compute and len(run.pids) == 1)
        (holding,) = run.open_contexts.values()
        assert (holding.pid, holding.steady) == (node.journal("hang")[0]["pid"], True)
        assert holding.bytes > run.results[hung].memory.tested
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        await until(lambda: not run.pids)
        assert (run.results[hung].failure, run.results[hung].to_gpu) == (None, None)

    asyncio.run(scenario())
    assert node.driver_users() == set()


def test_silence_past_its_time_is_a_timeout_of_that_pass_and_the_peers_do_not_wait_for_it(make_node, monkeypatch):
    node = make_node(3)
    node.fail(0, cuMemcpyHtoDAsync="hang")
    node.fail(1, cuMemcpyPeerAsync="hang")
    wait = stress.Child.wait

    async def waiting(child, *others, timeout):
        """A short wait passes at once for a child that has hung, and never ends for one that is only slow."""
        deadline = time.monotonic() + PATIENCE
        while not any(each.done() for each in (child.exited, *others)):
            assert time.monotonic() < deadline
            hung = child.pid in {each["pid"] for each in node.journal("hang")}
            await wait(child, *others, timeout=0.1)
            if hung and timeout <= 10:
                break

    monkeypatch.setattr(stress.Child, "wait", waiting)
    hung, sender, receiver = measure(node, timeout=30)
    assert hung.failure == PassFailure("host", "timeout", "no answer for 6 s")
    assert sender.peers == (PeerLink(receiver.uuid, failure=PassFailure("peers", "timeout", "no answer for 6 s")),)


def test_a_child_that_someone_ends_is_no_crash(make_node):
    node = make_node(1)

    def end():
        os.kill(node.journal("context")[0]["pid"], signal.SIGTERM)

    (one,) = measure(node, seconds=PATIENCE, on_progress=when("memory", end))
    assert (one.failure.stage, one.failure.kind) == ("memory", "killed")


def test_a_child_whose_memory_takes_long_to_free_is_not_taken_for_stuck(make_node, monkeypatch):
    node = make_node(1)

    async def slow_to_die(child):
        """It outlasts the usual wait for a killed child, and dies only then."""
        asyncio.get_running_loop().call_soon(child.end)
        return False

    async def scenario():
        under_way = asyncio.Event()
        run = StressRun(launcher(node), subjects(node), PATIENCE, PATIENCE, when("memory", under_way.set))
        task = asyncio.create_task(run.run())
        await under_way.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), run.pids

    monkeypatch.setattr(stress.Child, "ended", slow_to_die)
    assert asyncio.run(scenario()) == (True, set())


def test_a_burn_in_repeats_every_pass_and_a_later_round_hides_no_fault(node, monkeypatch):
    monkeypatch.setattr(stress, "LONGEST_ROUND", 0.01)
    node.set(0, bad_link=1)
    begun = Counter()

    def on_progress(progress):
        if progress.uuid == node.gpus[0]["uuid"] and progress.fraction == 0:
            begun[progress.stage] += 1
        if begun["start"] == 2 and node.gpus[0]["bad_link"]:
            node.set(0, bad_link=None)

    one, other = measure(node, seconds=0.02, on_progress=on_progress)
    assert begun == dict.fromkeys(["start", "memory", "host", "compute", "peers"], 2)
    assert [bool(link.transfer.wrong) for link in (*one.peers, *other.peers)] == [True, False]


PARENT = """
import asyncio, pathlib, sys
from gpu_health.children.stress.measurements import DeviceUnderTest
from gpu_health.simulator.node import launcher
from gpu_health.qualify.children import StressRun
asyncio.run(StressRun(launcher(pathlib.Path(sys.argv[1])), [DeviceUnderTest(sys.argv[2])], 600, 600).run())
"""


def test_a_hung_child_dies_with_its_parent(node):
    node.fail(0, cuLaunchKernel="hang")
    with subprocess.Popen([sys.executable, "-c", PARENT, node.folder, node.gpus[0]["uuid"]]) as parent:
        try:
            soon(lambda: node.journal("hang"))
        finally:
            parent.kill()
    becomes(lambda: alive(node.journal("hang")[0]["pid"]), False)
