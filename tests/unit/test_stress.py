"""The rules inside the passes of `qualify`, and what its kernels compute."""

import functools
import itertools
import math
import os
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_health.children.stress import kernels
from gpu_health.children.stress.compute import ChecksumComparison, fitting_reads
from gpu_health.children.stress.gpu import PassCannotRun
from gpu_health.children.stress.memory import budget
from gpu_health.qualify.children import Round, patience
from gpu_health.qualify.surroundings import move_near
from gpu_health.simulator.device import BadAddress, BadBarrier, DeviceMemory, Units, run_block
from gpu_health.simulator.ptx_translation import InvalidPtx, translate

MIB = 2**20
TILE = 256 * kernels.BYTES_PER_THREAD
KERNELS = translate(kernels.source(90).decode()) | translate(kernels.bf16_source().decode())
WORDS = st.integers(0, 2**64 - 1)


@given(st.integers(64 * MIB, 2**20 * MIB))
def test_the_budget_takes_nine_tenths_of_any_cards_memory_in_whole_pages(free):
    _, chunk, chunks, capped = budget(free, None, False, TILE)
    assert 0.9 * free <= chunk * chunks < free
    assert (chunk % MIB, chunk <= 1024 * MIB, capped) == (0, True, False)


@given(st.integers(64 * MIB, 2**18 * MIB), st.integers(MIB, 2**18 * MIB), st.booleans())
def test_the_budget_keeps_clear_of_the_hosts_share(free, cap, integrated):
    _, chunk, chunks, _ = budget(free, cap, integrated, TILE)
    assert 0 < chunk * chunks <= min(cap, free / 2 if integrated else free)


@pytest.mark.parametrize("cap", [0, -5, TILE])
def test_too_little_memory_is_our_trouble(cap):
    with pytest.raises(PassCannotRun, match="too little"):
        budget(1024 * MIB, cap, False, TILE)


@pytest.mark.parametrize(
    ("records", "odd"),
    [
        ([(0, 7), (1, 7), (2, 7)], []),
        ([(0, 7), (1, 7), (2, 8)], [(2, False)]),
        ([(0, 7), (1, 7), *[(2, 8)] * 5], [(2, False)]),  # more blocks are not more votes
        ([(0, 7), (1, 7), (1, 8)], [(1, True)]),
        ([(0, 7), (1, 8)], [(0, False), (1, False)]),
        ([(0, 7), (0, 8)], [(0, True)]),
    ],
)
def test_who_is_odd(records, odd):
    agreement = ChecksumComparison("fp32")
    agreement.add(records)
    assert [(each.number, each.unsteady) for each in agreement.odd()] == odd


def launch(name, memory, blocks, threads, *parameters, units=None):
    for block in range(blocks):
        start = functools.partial(KERNELS[name].start_thread, memory, None, units or Units(), 0, block, threads)
        run_block([start(thread, *parameters) for thread in range(threads)])


@given(origin=st.integers(0, 2**40), factor=WORDS, flip=WORDS, word=st.integers(0, 47), bit=st.integers(0, 63))
def test_fill_writes_every_word_and_check_finds_any_bit(origin, factor, flip, word, bit):
    memory = DeviceMemory(0)
    base, report = memory.allocate(48 * 8), memory.allocate(kernels.REPORT_BYTES)
    memory.write(report, bytes(8))
    launch("fill", memory, 2, 3, base, origin, factor, flip)
    expected = [(origin + 8 * each) * factor % 2**64 ^ flip for each in range(48)]
    assert list(struct.unpack("<48Q", memory.read(base, 48 * 8))) == expected

    memory.store("<Q", base + 8 * word, found := expected[word] ^ 1 << bit)
    launch("check", memory, 2, 3, base, origin, factor, flip, report)
    assert struct.unpack("<4Q", memory.read(report, 32)) == (1, origin + 8 * word, expected[word], found)


class Watched(Units):
    def __init__(self):
        super().__init__()
        self.values = []

    def fp32(self, exact):
        self.values.append(super().fp32(exact))
        return self.values[-1]

    def tensor(self, *operands):
        self.values += (totals := super().tensor(*operands))
        return totals

    def bf16(self, *operands):
        self.values += (totals := super().bf16(*operands))
        return totals


@pytest.mark.parametrize(("unit", "bound", "variety"), [("fp32", 2, 500), ("tensor", 10, 24), ("bf16", 10, 24)])
@pytest.mark.parametrize("thread", [0, 127])
def test_a_long_launch_neither_overflows_nor_settles(unit, bound, variety, thread):
    """Either would draw less power, and make every multiprocessor agree whatever it did."""
    memory, units = DeviceMemory(0), Watched()
    records, matrices = memory.allocate(8), memory.allocate(kernels.OPERAND_BYTES)
    memory.write(matrices, kernels.matrices(unit, thread))
    run_block([KERNELS[unit].start_thread(memory, None, units, 0, 0, 128, thread, records, 300, matrices)])
    latest = units.values[-2000:]
    assert all(abs(value) < bound for value in latest)
    assert len({round(value, 4) for value in latest}) > variety


class WrongBit(Units):
    """In the results whose numbers are given, which count from 0."""

    def __init__(self, bit, results):
        super().__init__()
        self._bit, self._results, self._numbers = bit, results, itertools.count()

    def fp32(self, exact):
        (word,) = struct.unpack("<I", struct.pack("<f", exact))
        return struct.unpack("<f", struct.pack("<I", word ^ (next(self._numbers) in self._results) << self._bit))[0]


@pytest.mark.parametrize("bit", [0, 22, 23, 31])
def test_wrong_bits_do_not_cancel_in_the_checksum(bit):
    def checksum(wrong):
        memory = DeviceMemory(0)
        memory.write(records := memory.allocate(8), bytes(8))
        launch("fp32", memory, 1, 1, records, 1, 0, units=WrongBit(bit, wrong))
        return memory.read(records, 8)

    launch("fp32", memory := DeviceMemory(0), 1, 1, memory.allocate(8), 1, 0, units=(units := Watched()))
    folded = range(len(units.values))[-8:]
    assert checksum(()) not in {checksum(wrong) for wrong in (folded, *itertools.combinations(folded, 2))}


@pytest.mark.parametrize(("seconds_a_read", "wait"), [(0.00014, 0), (0.0005, 0), (0.001, 0.03), (0.2, 0)])
def test_reading_comes_to_last_nearly_as_long_as_the_arithmetic(seconds_a_read, wait):
    """On a small multiprocessor it has to wait until one of the other kernels has ended."""
    reads = 1
    for _ in range(20):
        reads = fitting_reads(reads, wait + reads * seconds_a_read, 0.05)
    assert 0.04 < wait + reads * seconds_a_read <= max(0.05, seconds_a_read)


@pytest.mark.parametrize(
    ("timeout", "time_left", "longest"), [(30, math.inf, 30), (30, 12, 12), (30, -1, 6), (10, 0, 5), (2, 0, 2)]
)
def test_patience_with_a_silent_pass_shrinks_as_its_time_runs_out(timeout, time_left, longest):
    assert patience(timeout, time_left) == longest


@pytest.mark.parametrize(
    ("peers", "slowest_start", "left"), [(1, 9, 0), (2, 1, 6), (2, 9, 12), (8, 1, 15), (8, 20, 20)]
)
def test_the_peers_are_left_time_to_start_on_a_node_where_that_is_slow(peers, slowest_start, left):
    assert Round(60, 1000, peers, slowest_start).peers_begin == 1000 - left


def test_the_simulator_refuses_what_it_cannot_run_and_what_a_card_would_not():
    with pytest.raises(InvalidPtx, match=r"bar\.arrive"):
        translate(".visible .entry signals()\n{\n    bar.arrive 0, 32;\n}")
    (uneven,) = translate(".visible .entry one()\n{\n setp.ne.u32 %p, %tid.x, 0;\n @%p bar.sync 0;\n ret;\n}").values()
    with pytest.raises(BadBarrier):
        run_block([uneven.start_thread(None, None, None, 0, 0, 2, thread) for thread in range(2)])
    memory = DeviceMemory(0)
    base = memory.allocate(128)
    for start, threads in ((base, 3), (base + 8, 1)):  # past the end, and not aligned
        with pytest.raises(BadAddress):
            launch("fill", memory, 1, threads, start, 0, 1, 0)


@pytest.mark.parametrize("near", ["ours", "not ours", "unknown"])
def test_a_child_moves_to_the_cpus_beside_its_card_if_it_may(tmp_path, near):
    allowed = os.sched_getaffinity(0)
    (card := tmp_path / "bus/pci/devices/0000:18:00.0").mkdir(parents=True)
    if near != "unknown":
        cpu = max(allowed) + (near == "not ours")
        (card / "local_cpus").write_text(f"00000000,{1 << cpu:08x}\n")
    with subprocess.Popen([sys.executable, "-S", "-c", "import os; os.read(0, 1)"], stdin=subprocess.PIPE) as child:
        move_near(child.pid, card.name, tmp_path)
        assert os.sched_getaffinity(child.pid) == ({max(allowed)} if near == "ours" else allowed)
