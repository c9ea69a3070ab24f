"""Makes random inputs for the kernels in `answer_kernels`, and computes the checksums that a healthy GPU must give.

All arithmetic here uses integers, so an answer does not depend on the host's floating-point unit. Every answer follows
from what PTX guarantees:

- `fma.rn` rounds the exact result once, as IEEE 754 says.
- Tensor cores add with at least single precision, in any order and with any rounding. So all terms of a sum are whole
  multiples of one power of two, and their sizes add up to less than 2**24 times that power. Then nothing is rounded.

No input and no result is subnormal, infinite or NaN, and no result of a tensor core is a zero, whose sign is open.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from gpu_health.children.stress.answer_kernels import GENERATIONS, SCRAMBLING
from gpu_health.children.stress.kernels import SIDE, WARP, pack_operands
from gpu_health.children.stress.measurements import Unit

_SINGLE = 24  # the significant bits of a 32-bit number
_SCALARS: dict[Unit, tuple[str, int]] = {"fp32": ("f", _SINGLE), "fp64": ("d", 53)}  # `struct` code, significant bits
# With larger exponents, two generations of multiply-adds could give a subnormal number in 32 bits.
_LARGEST_EXPONENT = 5


class Question(NamedTuple):
    input: bytes
    checksum: int  # what each block of threads must give


class _Shape(NamedTuple):
    """The sizes of the integers in a matrix product. `terms` of the largest products add up to less than 2**24."""

    left_bits: int
    right_bits: int
    terms: int  # the elements in each row of the left matrix that may differ from zero


class _Operands(NamedTuple):
    precision: int  # the significant bits of an operand
    exponents: range  # the powers of two that scale a row or a column, and keep every number normal
    shapes: tuple[_Shape, ...]


# Sixteen products of two full half-precision numbers need 26 bits. So either one side is shorter, or most terms are 0.
_MATRICES: dict[Unit, _Operands] = {
    "tensor": _Operands(11, range(-14, 5), (_Shape(11, 9, 16), _Shape(9, 11, 16), _Shape(11, 11, 4))),
    "bf16": _Operands(8, range(-40, 41), (_Shape(12, 8, 16), _Shape(8, 12, 16))),
}


def questions(unit: Unit, threads: int, random: Random) -> Iterator[Question]:
    """Yields new questions for one unit, and for a block of this many threads."""
    if unit in _SCALARS:
        yield _scalar_question(*_SCALARS[unit], threads, random)
    else:
        for shape in _MATRICES[unit].shapes:
            yield _matrix_question(unit, shape, threads // WARP, random)


def checksum(results: bytes) -> int:
    total = 0
    for (word,) in struct.iter_unpack("<I", results):
        for shift, factor in SCRAMBLING:
            word = (word ^ word >> shift) * factor & 0xFFFF_FFFF
        total += word
    return total % 2**32


def multiply_add(left: float, right: float, addend: float, precision: int) -> float:
    """Returns left*right + addend, rounded once to the nearest number of `precision` bits. A tie goes to the even one.

    The result must be zero or a normal number.
    """
    (left_top, left_bottom), (right_top, right_bottom) = left.as_integer_ratio(), right.as_integer_ratio()
    addend_top, addend_bottom = addend.as_integer_ratio()
    top = left_top * right_top * addend_bottom + addend_top * left_bottom * right_bottom
    bottom = left_bottom * right_bottom * addend_bottom  # a power of two
    dropped_bits = max(0, top.bit_length() - precision)
    kept, rest = divmod(top, 1 << dropped_bits)
    if 2 * rest + kept % 2 > 1 << dropped_bits:
        kept += 1
    return math.ldexp(kept, dropped_bits - (bottom.bit_length() - 1))


def _scalar_question(code: str, precision: int, threads: int, random: Random) -> Question:
    def draw() -> float:
        significand = random.getrandbits(precision) | 1 << precision - 1
        exponent = random.randint(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        return math.ldexp(random.choice((-1, 1)) * significand, exponent - precision + 1)

    inputs: list[float] = []
    results: list[float] = []
    for thread in range(threads):
        x, y, z = draw(), draw(), draw()
        if thread % 4 == 0:  # This cancels the upper half of the product, so that the lower half shows in the result.
            z = -multiply_add(x, y, 0.0, precision)
        inputs += x, y, z
        for _ in range(GENERATIONS):
            x, y, z = (multiply_add(*operands, precision) for operands in ((x, y, z), (y, z, x), (z, x, y)))
            results += x, y, z
    return Question(_pack(code, inputs), checksum(_pack(code, results)))


def _matrix_question(unit: Unit, shape: _Shape, warps: int, random: Random) -> Question:
    precision, exponents, _ = _MATRICES[unit]

    def draw(bits: int) -> int:
        size = random.getrandbits(bits)
        dropped_bits = max(0, size.bit_length() - precision)
        return (size >> dropped_bits << dropped_bits) * (1 - 2 * random.getrandbits(1))

    def line(bits: int, terms: int) -> tuple[list[int], int]:
        """Returns the integers of a row or a column, and the exponent that scales them all."""
        used = random.sample(range(SIDE), terms)
        return [draw(bits) if place in used else 0 for place in range(SIDE)], random.choice(exponents)

    rows = [line(shape.left_bits, shape.terms) for _ in range(SIDE)]
    columns = [line(shape.right_bits, SIDE) for _ in range(SIDE)]
    addends, results = [], []
    for row, row_exponent in rows:
        for column, column_exponent in columns:
            products = list(map(operator.mul, row, column))
            # The addend takes the room that the products leave, so that many results use all 24 bits.
            room, total = 2**_SINGLE - 1 - sum(map(abs, products)), sum(products)
            while (addend := random.randint(-room, room)) == -total:
                pass
            addends.append(math.ldexp(addend, row_exponent + column_exponent))
            results.append(math.ldexp(addend + total, row_exponent + column_exponent))
    operands = [math.ldexp(value, exponent) for values, exponent in rows + columns for value in values]
    return Question(pack_operands(unit, operands) + _pack("f", addends), warps * checksum(_pack("f", results)) % 2**32)


def _pack(code: str, values: list[float]) -> bytes:
    return struct.pack(f"<{len(values)}{code}", *values)
