"""The passes of `qualify` run the real kernels in this process, on simulated GPUs with one thing broken in each."""

import pytest

from gpu_health.children.probe.cuda import CudaError
from gpu_health.children.stress import answer_kernels, compute, kernels, main
from gpu_health.children.stress.cuda import StressCuda
from gpu_health.children.stress.measurements import OddMultiprocessor
from gpu_health.simulator import device, stress_library, world

LITTLE = 4096  # bytes of memory, where the test is not about how much


@pytest.fixture
def start(node, monkeypatch):
    """start(...) changes the first GPU, and gives what a child would have once CUDA has started."""
    monkeypatch.setenv(world.FOLDER_VARIABLE, str(node.folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(main, "report", lambda fraction: None)
    monkeypatch.setattr(world.World, "hold_context", lambda *_: -1)  # it would last as long as this process
    monkeypatch.setattr(device.Device, "wait", lambda _: None)

    def start(**changes):
        node.set(0, **changes)
        call = StressCuda(stress_library.StressLibrary())
        call("cuInit", 0)
        return main.Passes(call)

    return start


@pytest.fixture
def opened(start):
    def opened(cap=LITTLE, **changes):
        passes = start(**changes)
        passes.open(cap)
        return passes

    return opened


@pytest.fixture
def link(start):
    def link(**changes):
        passes = start(**changes)
        for ordinal in (0, 1):
            passes.open_peer(ordinal, None)
        return passes.link(0, 1, 0).to_peer

    return link


def test_bad_memory_is_named_by_address_and_bit(opened):
    def wrong(**fault):
        return opened(cap=None, **{"stuck_bit": None} | fault).memory(0).memory.wrong

    (set_bit,) = wrong(stuck_bit=(30000, 3, 1)).first
    (cleared_bit,) = wrong(stuck_bit=(30000 + 2048 + 7, 7, 0)).first
    assert (set_bit.bits, set_bit.found >> 3 & 1) == ((3,), 1)
    assert (cleared_bit.bits, cleared_bit.found >> 63) == ((63,), 0)
    assert cleared_bit.address == set_bit.address + 2048
    start = 30000 - set_bit.address  # of the tested memory
    aliased = wrong(aliased=(40960, 20480, 16))  # ten allocations apart
    assert [(word.address + start, word.found + start) for word in aliased.first] == [(20480, 40960), (20488, 40968)]
    widely = wrong(aliased=(20480, 40960, 4096))
    assert (widely.count, len(widely.first)) == (4096 // 8, 16)


@pytest.mark.parametrize(("fault", "afterwards"), [((4608, 4864, 8), False), ((6656, 6912, 8), True)])
def test_memory_that_fails_only_under_load_is_caught(node, opened, monkeypatch, fault, afterwards):
    """In one turn, only the first region is read beside the arithmetic."""
    if not afterwards:
        monkeypatch.setattr(main.MemoryPass, "check", lambda *_: None)
    monkeypatch.setattr(compute, "_THREADS", 2)
    passes = opened()
    assert passes.memory(0).memory.wrong is None
    node.set(0, aliased=fault)
    answer = passes.compute(0)
    assert (answer.memory.wrong.count, answer.compute.odd) == (1, ())


@pytest.mark.parametrize(
    ("number", "unit", "every"), [(0, "fp32", 1), (3, "fp64", 1), (2, "tensor", 1), (1, "bf16", 1), (1, "fp32", 7)]
)
def test_a_multiprocessor_that_errs_in_the_last_bit_of_one_thread_is_named(opened, monkeypatch, number, unit, every):
    monkeypatch.setattr(compute, "_THREADS", 8)
    monkeypatch.setattr(compute, "_MOST_ROUNDS", 1)
    answer = opened(bad_multiprocessor=(number, unit, every)).compute(0)
    assert (answer.compute.odd, answer.memory) == ((OddMultiprocessor(number, unit, unsteady=every > 1),), None)


@pytest.fixture
def computed(opened, monkeypatch):
    """computed(...) changes the GPU, and gives the result of a compute pass whose load is slight."""
    monkeypatch.setattr(compute, "_THREADS", 8)
    monkeypatch.setattr(compute, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(compute, "_BLOCKS_PER_MULTIPROCESSOR", 1)
    return lambda **changes: opened(**changes).compute(0).compute


@pytest.mark.parametrize("unit", ["fp32", "fp64", "bf16", "tensor"])
def test_an_error_that_all_multiprocessors_make_alike_is_caught(computed, unit):
    odd = computed(bad_multiprocessor=("all", unit, 1)).odd
    assert odd == tuple(OddMultiprocessor(number, unit, unsteady=False, all_wrong=True) for number in range(4))


def test_the_known_answer_overrules_a_majority_that_is_wrong(computed, monkeypatch):
    monkeypatch.setattr(device.Device, "_faulty_units", lambda _, gpu, number: number and device.FaultyUnits("fp64"))
    assert computed().odd == tuple(OddMultiprocessor(number, "fp64", unsteady=False) for number in (1, 2, 3))


@pytest.mark.parametrize("value", [0, 1])
@pytest.mark.parametrize(("number", "place", "bit"), [(0, 0, 0), (3, device.MOST_SHARED_BYTES - 1, 7)])
def test_a_stuck_bit_at_either_end_of_shared_memory_is_named_with_its_multiprocessor(
    computed, number, place, bit, value
):
    odd = computed(stuck_shared_bit=(number, place, bit, value)).odd
    assert odd == (OddMultiprocessor(number, "shared_memory", unsteady=False),)


def test_two_addresses_that_reach_one_cell_of_shared_memory_are_caught(computed, monkeypatch):
    where = device.SharedMemory._range
    monkeypatch.setattr(device.SharedMemory, "_range", lambda cells, address, size: where(cells, address & ~256, size))
    assert {odd.unit for odd in computed().odd} == {"shared_memory"}


@pytest.mark.parametrize("label", ["written", "checked"])
def test_the_simulator_shows_that_each_barrier_is_needed(computed, monkeypatch, label):
    without = answer_kernels.SHARED_SOURCE.replace(f"{label}:\n    bar.sync 0;", f"{label}:")
    monkeypatch.setattr(answer_kernels, "SHARED_SOURCE", without)
    assert computed().doubtful_parts == {"shared_memory"}


@pytest.mark.parametrize(
    ("capability", "newest_ptx", "more_units", "shared_bytes"),
    [
        (35, 6.4, [], device.USUAL_SHARED_BYTES),
        (75, 9.0, ["tensor"], device.MOST_SHARED_BYTES),
        (80, 6.4, ["tensor"], device.MOST_SHARED_BYTES),
        (80, 7.0, ["bf16", "tensor"], device.MOST_SHARED_BYTES),
    ],
)
def test_a_card_is_asked_what_it_and_its_driver_can_do(
    node, computed, capability, newest_ptx, more_units, shared_bytes
):
    node.configure(newest_ptx=newest_ptx)
    result = computed(capability=capability)
    assert (result.odd, result.covered, result.shared_bytes) == ((), 4, shared_bytes)
    assert (
        [*result.rates, "shared_memory"] == list(result.known_answers) == ["fp32", "fp64", *more_units, "shared_memory"]
    )


def test_a_bf16_kernel_that_does_not_compile_is_not_taken_for_an_old_driver(opened, monkeypatch):
    source = kernels.bf16_source()
    monkeypatch.setattr(kernels, "bf16_source", lambda: source.replace(b"wmma.mma", b"wmma.slip"))
    with pytest.raises(CudaError) as raised:
        opened()
    assert raised.value.code in main.OUR_ERRORS


def test_the_tensor_cores_keep_meeting_new_numbers_which_is_no_disagreement(opened, monkeypatch):
    for name in ("_THREADS", "_MOST_ROUNDS", "_TOGETHER"):
        monkeypatch.setattr(compute, name, 1)
    operands, tensor = set(), device.Units.tensor
    monkeypatch.setattr(device.Units, "tensor", lambda *given: operands.add(given[3]) or tensor(*given))
    passes, turns = opened(), iter([False, False, True])
    monkeypatch.setattr(main.PassTimer, "is_over", property(lambda _: next(turns)))
    assert passes.compute(0).compute.odd == ()
    assert len(operands) == 3 * (2 + 3)  # in each turn, two for the load and three with known answers


@pytest.mark.parametrize(("bad", "sound"), [("to_gpu", "from_gpu"), ("from_gpu", "to_gpu")])
def test_a_bad_link_to_the_host_is_named_by_direction_and_memory_is_not_blamed(opened, bad, sound):
    passes = opened(bad_link=bad)
    assert passes.memory(0).memory.wrong is None
    answer = passes.host(0)
    assert getattr(answer, sound).wrong is None
    assert {tuple(bit % 8 for bit in word.bits) for word in getattr(answer, bad).wrong.first} == {(4,)}


def test_every_copy_between_peers_is_checked(link, monkeypatch):
    monkeypatch.setattr(stress_library, "_BAD_LINK_SPOILS_EVERY", 4100)  # once, in the third copy
    assert link(bad_link=1).wrong.count == 1


@pytest.mark.parametrize(
    ("slot", "fault", "path"),
    [
        (0, {"bad_link": 1}, "copy_engine"),
        (0, {"bad_peer_access": (1, "stores")}, "kernel_stores"),
        (1, {"bad_peer_access": (0, "loads")}, "kernel_loads"),
        (0, {"bad_peer_access": (1, "loads")}, None),  # these two spoil data that goes the other way
        (1, {"bad_peer_access": (0, "stores")}, None),
    ],
)
def test_wrong_data_from_a_peer_is_named_by_its_path(node, link, slot, fault, path):
    node.set(slot, **fault)
    wrong = link().wrong
    assert (wrong and wrong.path) == path


def test_stores_that_never_reach_the_peer_are_caught(link, monkeypatch):
    def only_its_own(memory, address, data):
        if (own := memory._context.device.memory).holds(address):
            own.write(address, data)

    monkeypatch.setattr(stress_library.MemoryWithPeers, "write", only_its_own)
    transfer = link()
    assert (transfer.wrong.path, transfer.wrong.count) == ("kernel_stores", transfer.kernel_bytes // 8)


@pytest.mark.parametrize(("link_speed", "tiles"), [(0.01, 1), (2, 2), (100, 4)])
def test_kernels_move_less_over_a_slow_link_and_leave_the_rate_to_the_copies(link, monkeypatch, link_speed, tiles):
    monkeypatch.setattr(device, "MEMORY_BYTES", 300_000)  # which makes a peer's buffer four tiles long
    transfer = link(link_speed=link_speed)
    assert (transfer.kernel_bytes, transfer.wrong) == (tiles * 2048, None)
    assert transfer.rate == pytest.approx(500e3 * link_speed)


def test_a_very_slow_link_between_peers_is_timed_by_one_copy(link, monkeypatch):
    monkeypatch.setattr(stress_library, "_BAD_LINK_SPOILS_EVERY", 2049)  # in the second copy
    transfer = link(bad_link=1, link_speed=0.01)
    assert (transfer.rate, transfer.wrong) == (pytest.approx(5000), None)


@pytest.mark.parametrize("changes", [{"peer_group": None}, {"faults": {"cuCtxEnablePeerAccess": 711}}])
def test_gpus_with_no_direct_way_have_no_link(link, changes):
    assert link(**changes) is None


def test_an_old_card_that_is_so_quick_that_its_launches_have_to_be_made_longer(node, opened):
    node.configure(driver="418.87.01", newest_ptx=6.4)
    usual, quick = (opened(capability=61, speed=speed).compute(0).compute.rates for speed in (1.0, 3.0))
    assert set(quick) == {"fp32", "fp64"}
    assert quick["fp32"] > 3.1 * usual["fp32"]  # a launch's start counts for less


def test_a_cap_and_memory_that_is_the_hosts_too(opened):
    capped = opened(cap=10000).memory(0).memory
    assert (capped.tested, capped.capped) == (8192, True)
    integrated = opened(cap=None, integrated=True).memory(0).memory
    assert integrated.capped
    assert 0.4 < integrated.tested / integrated.free <= 0.5
