"""The known answers of `qualify` must be right for every healthy card, and not only for the simulator."""

import functools
import itertools
import math
import random
import struct

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpu_health.children.stress import answer_kernels, kernels, known_answers
from gpu_health.children.stress.questions import checksum, multiply_add, questions
from gpu_health.simulator import ptx_translation
from gpu_health.simulator.device import DeviceMemory, SharedMemory, Units, run_block

THREADS = known_answers._THREADS  # those of a real card; a simulated block has only one warp
KERNELS = ptx_translation.translate((answer_kernels.source(90) + answer_kernels.bf16_source()).decode())
SMALLEST_NORMAL = {"tensor": 2.0**-14, "bf16": 2.0**-126, "fp32": 2.0**-126}


def numbers(precision):
    """Short significands make ties common."""
    significands = st.integers(1 - 2**precision, 2**precision - 1) | st.integers(-(2**13), 2**13)
    return st.builds(math.ldexp, significands, st.integers(-30, 10))


@given(numbers(24), numbers(24), numbers(24))
@example(4097.0, 4097.0, 0.0)  # a tie that goes down
@example(-4097.0, 4099.0, 0.0)  # a tie that goes up
@example(4097.0, 4097.0, 2.0**-60)  # rounding to 64 bits first would make this a tie
def test_a_32_bit_answer_is_that_of_the_c_library(left, right, addend):
    assert multiply_add(left, right, addend, 24) == ptx_translation._FUNCTIONS["fmaf"](left, right, addend)


@given(numbers(53), numbers(53), numbers(53))
@example(2.0**27 + 1, 2.0**26 + 1, 0.0)
@example(2.0**27 + 1, -(2.0**26) - 3, 0.0)
def test_a_64_bit_answer_is_that_of_the_c_library(left, right, addend):
    assert multiply_add(left, right, addend, 53) == ptx_translation._FUNCTIONS["fma"](left, right, addend)


def given_by_block(name, *arguments, data=b"", shared=None, units=None):
    memory = DeviceMemory(0)
    records, buffer = memory.allocate(8), memory.allocate(kernels.OPERAND_BYTES)
    memory.write(records, bytes(8))
    memory.write(buffer, data)
    start = functools.partial(KERNELS[f"{name}_answer"].start_thread, memory, shared, units or Units(), 0, 0, THREADS)
    run_block([start(thread, records, *(arguments or [buffer])) for thread in range(THREADS)])
    return memory.load("<II", records)[1]


@pytest.mark.parametrize("unit", kernels.OPERATIONS)
def test_a_block_of_a_real_cards_size_gives_the_answer_and_each_question_is_new(unit):
    generator = random.Random(1)
    asked = [*questions(unit, THREADS, generator), *questions(unit, THREADS, generator)]
    assert [given_by_block(unit, data=data) for data, _ in asked] == [right for _, right in asked]
    assert len(set(asked)) == len(asked) > 1


def test_no_32_bit_result_is_subnormal_or_infinite():
    class Watched(Units):
        def fp32(self, exact):
            sizes.append(abs(exact))
            return exact

    sizes = []
    for seed in range(20):
        ((data, _),) = questions("fp32", THREADS, random.Random(seed))
        given_by_block("fp32", data=data, units=Watched())
    assert SMALLEST_NORMAL["fp32"] < min(filter(None, sizes)) < max(sizes) < 2.0**127


def matrices(unit, data):
    halves = [data[place : place + 2] for place in range(0, 1024, 2)]
    operands = [struct.unpack(*(("<f", b"\0\0" + half) if unit == "bf16" else ("<e", half)))[0] for half in halves]
    lines = [operands[place : place + 16] for place in range(0, 512, 16)]
    return lines[:16], lines[16:], struct.unpack("<256f", data[1024:])


def truncating_sum(terms):
    """Adds as a V100 is said to, the least exact of the cards: each term is cut to the 24 bits of the largest."""

    def cut(value, largest):
        last_bit = math.ldexp(1, math.frexp(largest)[1] - 24)
        return math.trunc(value / last_bit) * last_bit

    total = math.fsum(cut(term, max(map(abs, terms))) for term in terms)
    return cut(total, total)


@pytest.mark.parametrize("unit", kernels.MATRIX_FORMS)
@pytest.mark.parametrize("at_once", [1, 4, 16])
def test_a_matrix_answer_is_the_same_in_any_order_with_truncation_and_in_any_layout(unit, at_once):
    generator = random.Random(at_once)
    for data, right in itertools.chain(*(questions(unit, THREADS, generator) for _ in range(2))):
        rows, columns, addends = matrices(unit, data)
        results = []
        for (row, column), total in zip(itertools.product(rows, columns), addends, strict=True):
            products = [left * right for left, right in zip(row, column, strict=True)]
            products.sort(key=generator.choice([lambda value: value, lambda value: -value, abs]))
            for first in range(0, 16, at_once):
                total = truncating_sum([total, *products[first : first + at_once]])
            results.append(total)
        generator.shuffle(results)
        assert THREADS // 32 * checksum(struct.pack("<256f", *results)) % 2**32 == right
        assert min(abs(value) for line in rows + columns for value in line if value) >= SMALLEST_NORMAL[unit]
        assert min(map(abs, results)) >= SMALLEST_NORMAL["fp32"]


@pytest.mark.parametrize("unit", kernels.MATRIX_FORMS)
def test_every_bit_of_the_operands_and_of_the_results_takes_both_values(unit):
    class Watched(Units):
        def tensor(self, *operands):
            results.extend(totals := getattr(Units, unit)(self, *operands))
            return totals

        bf16 = tensor

    def varying(layout, data):
        first, *others = (word for (word,) in struct.iter_unpack(layout, data))
        return functools.reduce(int.__or__, (first ^ word for word in others))

    results, asked = [], list(questions(unit, THREADS, random.Random(0)))
    for data, _ in asked:
        given_by_block(unit, data=data, units=Watched())
    for start in (0, 512):
        assert varying("<H", b"".join(data[start : start + 512] for data, _ in asked)) == 0xFFFF
    assert varying("<I", struct.pack(f"<{len(results)}f", *results)) == 0xFFFF_FFFF


@pytest.mark.parametrize("bit", range(32))
def test_the_same_wrong_bit_in_every_result_changes_the_checksum(bit):
    generator = random.Random(bit)
    for _ in range(10):
        words = [generator.getrandbits(32) for _ in range(64)]
        wrong = [word ^ 1 << bit for word in words]
        assert checksum(struct.pack("<64I", *words)) != checksum(struct.pack("<64I", *wrong))


@pytest.mark.parametrize("size", [48 * 1024, 5008])  # the second does not divide evenly among the threads
def test_each_word_of_shared_memory_is_written_and_then_read_by_another_thread(size):
    class Watched(SharedMemory):
        def read(self, address, size):
            reads.append(address)
            return super().read(address, size)

        def write(self, address, data):
            writes.append(address)
            super().write(address, data)

    reads, writes = [], []
    assert given_by_block("shared_memory", size, 12345, 678, shared=Watched(size)) == 2 * size // 8
    every_word = range(ptx_translation.SHARED_BASE, ptx_translation.SHARED_BASE + size, 8)
    assert sorted(reads) == sorted(writes) == sorted([*every_word] * 2)
    # The simulator runs the threads in turn, and each reads as many words as it wrote.
    assert not any(read % (8 * THREADS) == write % (8 * THREADS) for read, write in zip(reads, writes, strict=True))
