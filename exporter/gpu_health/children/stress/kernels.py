"""The GPU kernels of `qualify`, in PTX. `source` joins them into one CUDA module for a given kind of GPU.

The memory kernels, `fill` and `check`, write a pattern and check it. The 64-bit word at an address holds `address *
factor ^ flip`. Addresses count from `origin`, so that no two allocations hold the same data. Each block of threads
covers one piece of memory, called a tile. Each thread makes four 16-byte accesses at once, and neighbouring threads
access neighbouring addresses.

The compute kernels, `fp32`, `fp64`, `bf16` and `tensor`, keep the floating-point units busy. Every block does the same
work, and mixes its results into a checksum as it goes. Each block writes a record of two 32-bit words: the number of
the multiprocessor that it ran on, and the sum of its threads' checksums.
"""

import random
import struct
from collections.abc import Sequence
from typing import NamedTuple

from gpu_health.children.stress.measurements import Unit

FIRST_WITH_TENSOR_CORES = 70  # compute capability 7.0
FIRST_WITH_BF16 = 80

# Each row is (lowest compute capability, PTX version, target). Driver 418 accepts PTX up to version 6.4.
# A driver can compile PTX for any later GPU too.
TARGETS = ((75, "6.3", "sm_75"), (70, "6.3", "sm_70"), (50, "6.0", "sm_50"), (0, "6.0", "sm_35"))
# BF16 needs a later version of PTX, so its kernels are in modules of their own.
BF16_HEADER = ".version 7.0\n.target sm_80\n.address_size 64\n"
# This module shows whether the driver knows that version. An old driver gives the same error for a version that it does
# not know as for a mistake in a kernel.
BF16_TRIAL = (BF16_HEADER + ".visible .entry nothing()\n{\n    ret;\n}\n").encode()

_ACCESSES = 4
BYTES_PER_THREAD = 16 * _ACCESSES

# The `check` kernel writes a report. The report holds the number of wrong words, and then the address, the expected
# value and the actual value of the first few wrong words.
KEPT_BAD_WORDS = 16
REPORT_BYTES = 8 + 24 * KEPT_BAD_WORDS

_PARAMETERS = ".param .u64 base, .param .u64 origin, .param .u64 factor, .param .u64 flip"
_WORDS = range(2 * _ACCESSES)

_PLACES = f"""
    .reg .b32 %thread, %threads, %block;
    .reg .b64 %base, %origin, %factor, %flip, %offset, %stride, %product, %next_word, %next_access;
    .reg .b64 %place<{_ACCESSES}>, %expected<{len(_WORDS)}>;

    ld.param.u64 %base, [base];
    ld.param.u64 %origin, [origin];
    ld.param.u64 %factor, [factor];
    ld.param.u64 %flip, [flip];
    cvta.to.global.u64 %base, %base;
    mov.u32 %thread, %tid.x;
    mov.u32 %threads, %ntid.x;
    mov.u32 %block, %ctaid.x;
    mul.wide.u32 %offset, %block, %threads;
    mul.lo.u64 %offset, %offset, {BYTES_PER_THREAD};
    mad.wide.u32 %offset, %thread, 16, %offset;
    mul.wide.u32 %stride, %threads, 16;
    add.u64 %place0, %base, %offset;
    add.u64 %origin, %origin, %offset;
    mul.lo.u64 %product, %origin, %factor;
    mul.lo.u64 %next_word, %factor, 8;
    mul.lo.u64 %next_access, %factor, %stride;
""" + "".join(f"    add.u64 %place{n}, %place{n - 1}, %stride;\n" for n in range(1, _ACCESSES))

_EXPECTED = "".join(
    f"""
    xor.b64 %expected{2 * n}, %product, %flip;
    add.u64 %expected{2 * n + 1}, %product, %next_word;
    xor.b64 %expected{2 * n + 1}, %expected{2 * n + 1}, %flip;
    add.u64 %product, %product, %next_access;"""
    for n in range(_ACCESSES)
)
_STORES = "".join(
    f"    st.global.v2.u64 [%place{n}], {{%expected{2 * n}, %expected{2 * n + 1}}};\n" for n in range(_ACCESSES)
)
_LOADS = "".join(f"    ld.global.v2.u64 {{%found{2 * n}, %found{2 * n + 1}}}, [%place{n}];\n" for n in range(_ACCESSES))
_COMPARISONS = "".join(
    f"""
    xor.b64 %difference, %found{word}, %expected{word};
    or.b64 %differences, %differences, %difference;"""
    for word in _WORDS
)
_REPORTS = "".join(
    f"""
    setp.eq.u64 %skip, %found{word}, %expected{word};
    @%skip bra reported{word};
    atom.global.add.u64 %slot, [%report], 1;
    setp.ge.u64 %skip, %slot, {KEPT_BAD_WORDS};
    @%skip bra reported{word};
    mad.lo.u64 %slot, %slot, 24, %report;
    mad.lo.u64 %address, %stride, {word // 2}, %origin;
    add.u64 %address, %address, {8 * (word % 2)};
    st.global.u64 [%slot+8], %address;
    st.global.u64 [%slot+16], %expected{word};
    st.global.u64 [%slot+24], %found{word};
reported{word}:"""
    for word in _WORDS
)

MEMORY_SOURCE = f"""
.visible .entry fill({_PARAMETERS})
{{{_PLACES}{_EXPECTED}
{_STORES}
    ret;
}}

.visible .entry check({_PARAMETERS}, .param .u64 report)
{{
    .reg .b64 %found<{len(_WORDS)}>, %difference, %differences, %report, %slot, %address;
    .reg .pred %skip;
{_PLACES}{_LOADS}{_EXPECTED}
    mov.u64 %differences, 0;{_COMPARISONS}
    setp.eq.u64 %skip, %differences, 0;
    @%skip bra done;

    ld.param.u64 %report, [report];
    cvta.to.global.u64 %report, %report;{_REPORTS}
done:
    ret;
}}
"""


RECORD = struct.Struct("<II")
WRITE_RECORD = f"""\
    ld.param.u64 %record, [records];
    cvta.to.global.u64 %record, %record;
    mov.u32 %block, %ctaid.x;
    mad.wide.u32 %record, %block, {RECORD.size}, %record;
    mov.u32 %multiprocessor, %smid;
    st.global.u32 [%record], %multiprocessor;
    red.global.add.u32 [%record+4], %sum;
    ret;
"""

_CHAINS, _STEPS = 8, 8
SIDE = 16  # the number of rows and of columns in a matrix
MATRIX_BYTES = 2 * SIDE**2
_PRODUCTS = 8
OPERAND_BYTES = 6 * MATRIX_BYTES
WARP = 32


class MatrixForm(NamedTuple):
    """How PTX writes the matrix instructions for one type of operand."""

    kind: str  # the type of the operands
    registers: int  # the registers that hold one thread's part of an operand
    types: str  # the end of the name of the instruction that multiplies


MATRIX_FORMS: dict[Unit, MatrixForm] = {
    "bf16": MatrixForm("bf16", 4, "f32.bf16.bf16.f32"),
    "tensor": MatrixForm("f16", 8, "f32.f32"),
}

# The floating-point operations that one thread does in one round. A multiply-add counts as two operations.
OPERATIONS: dict[Unit, int] = {
    "fp32": 2 * _CHAINS * _STEPS,
    "fp64": 2 * _CHAINS * _STEPS,
    "bf16": 2 * SIDE**3 * _PRODUCTS // WARP,
    "tensor": 2 * SIDE**3 * _PRODUCTS // WARP,
}

# These instructions mix a value into the checksum. The multiplier is odd, so a difference never disappears from the
# checksum. But multiplying only moves a difference to higher bits, so the checksum is also rotated. Without the
# rotation, any two wrong sign bits would cancel each other.
_FOLD = "    shf.l.wrap.b32 %sum, %sum, %sum, 13;\n    mad.lo.u32 %sum, %sum, 2654435761, {};\n"


def _kernel(unit: Unit, preparation: str, one_round: str) -> str:
    """Returns the PTX of a compute kernel that runs `preparation`, repeats `one_round`, and writes its record."""
    return f"""
.visible .entry {unit}(.param .u64 records, .param .u32 rounds, .param .u64 matrices)
{{
    .reg .b32 %left, %sum, %low, %high, %block, %multiprocessor;
    .reg .b64 %record;
    .reg .pred %more;
{preparation}
    ld.param.u32 %left, [rounds];
    mov.u32 %sum, 0;
again:
{one_round}
    sub.u32 %left, %left, 1;
    setp.ne.u32 %more, %left, 0;
    @%more bra again;

{WRITE_RECORD}}}
"""


def _scalar(unit: Unit, kind: str, fold: str) -> str:
    """Returns the PTX of a kernel that repeats x = x*x + c in 32-bit or 64-bit floating point.

    With c just above -2, the sequence is chaotic and stays within ±2. So the bits of x keep changing, and an error in
    the last bit grows. Rounding makes every sequence repeat in the end, so each thread of a block (at most 128) has its
    own c. Each thread computes several independent sequences, so that the unit never waits for a result.
    """
    preparation = f"""
    .reg .{kind} %x<{_CHAINS}>, %c;
    .reg .b32 %thread;
    mov.u32 %thread, %tid.x;
    cvt.rn.{kind}.u32 %c, %thread;
    fma.rn.{kind} %c, %c, -0.00007, -1.99;"""
    for chain in range(_CHAINS):
        preparation += f"""
    mad.lo.u32 %low, %thread, {_CHAINS}, {chain};
    cvt.rn.{kind}.u32 %x{chain}, %low;
    fma.rn.{kind} %x{chain}, %x{chain}, 0.001, 0.1;"""
    step = "".join(f"    fma.rn.{kind} %x{chain}, %x{chain}, %x{chain}, %c;\n" for chain in range(_CHAINS))
    folds = "".join(fold.replace("%x", f"%x{chain}") for chain in range(_CHAINS))
    return _kernel(unit, preparation, step * _STEPS + folds)


def fragment(name: str, registers: int = 8) -> str:
    """Returns the PTX list of the registers that hold one thread's part of a matrix."""
    return "{" + ", ".join(f"%{name}_{part}" for part in range(registers)) + "}"


def _products(form: MatrixForm, *triples: str) -> str:
    """Returns PTX that adds matrix products to totals. Each triple names a total and the two matrices to multiply."""
    lines = (
        (fragment(total), fragment(left, form.registers), fragment(right, form.registers), fragment(total))
        for total, left, right in map(str.split, triples)
    )
    return "".join(f"    wmma.mma.sync.aligned.row.col.m16n16k16.{form.types} {', '.join(line)};\n" for line in lines)


def _tensor(unit: Unit) -> str:
    """Returns the PTX of a kernel for the tensor cores.

    Each round adds two matrix products to each of two totals and then subtracts them, so that the totals never grow.
    """
    form = MATRIX_FORMS[unit]
    totals = [f"%{name}_{part}" for name in ("c0", "c1") for part in range(8)]
    preparation = """
    .reg .f32 %c0_<8>, %c1_<8>;
    .reg .b64 %matrices;
    ld.param.u64 %matrices, [matrices];
    cvta.to.global.u64 %matrices, %matrices;
"""
    for place, name in enumerate(("a0", "a1", "b0", "b1", "a0_negated", "a1_negated")):
        operand, layout = ("a", "row") if name.startswith("a") else ("b", "col")
        preparation += f"""
    .reg .b32 %{name}_<{form.registers}>;
    wmma.load.{operand}.sync.aligned.{layout}.m16n16k16.global.{form.kind} {fragment(name, form.registers)},
        [%matrices+{place * MATRIX_BYTES}], {SIDE};"""
    preparation += "".join(f"\n    mov.f32 {total}, 0.0;" for total in totals)
    one_round = _products(form, "c0 a0 b0", "c1 a1 b0", "c0 a1 b1", "c1 a0 b1")
    one_round += "".join(f"    mov.b32 %low, {total};\n" + _FOLD.format("%low") for total in totals)
    one_round += _products(form, "c0 a0_negated b0", "c1 a1_negated b0", "c0 a1_negated b1", "c1 a0_negated b1")
    return _kernel(unit, preparation, one_round)


def pack_operands(unit: Unit, values: Sequence[float]) -> bytes:
    """Returns numbers in the 16-bit format of a unit. A BF16 number is the upper half of a 32-bit number."""
    if unit == "bf16":
        return b"".join(struct.pack("<f", value)[2:] for value in values)
    return struct.pack(f"<{len(values)}e", *values)


def matrices(unit: Unit, seed: int) -> bytes:
    """Returns random input matrices for a kernel of the tensor cores, in the order in which the kernel loads them.

    Random bits make the GPU draw far more power than zeros or ones do.
    """
    generator = random.Random(seed)
    values = [generator.uniform(-1, 1) for _ in range(4 * SIDE**2)]
    values += [-value for value in values[: 2 * SIDE**2]]
    return pack_operands(unit, values)


SCALAR_SOURCE = _scalar("fp32", "f32", "    mov.b32 %low, %x;\n" + _FOLD.format("%low")) + _scalar(
    "fp64", "f64", "    mov.b64 {%low, %high}, %x;\n" + _FOLD.format("%low") + _FOLD.format("%high")
)
TENSOR_SOURCE = _tensor("tensor")


def header(capability: int) -> str:
    version, target = next((version, target) for lowest, version, target in TARGETS if capability >= lowest)
    return f".version {version}\n.target {target}\n.address_size 64\n"


def source(capability: int) -> bytes:
    """Returns the PTX module with the kernels that a GPU of this compute capability can run on any driver."""
    tensor = TENSOR_SOURCE if capability >= FIRST_WITH_TENSOR_CORES else ""
    return (header(capability) + MEMORY_SOURCE + SCALAR_SOURCE + tensor).encode()


def bf16_source() -> bytes:
    return (BF16_HEADER + _tensor("bf16")).encode()
