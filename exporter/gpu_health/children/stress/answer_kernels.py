"""The GPU kernels whose results are known in advance, in PTX.

Every block does the same work, and writes the same kind of record as the compute kernels in `kernels` do.

The arithmetic kernels read their input from memory. Their checksum is the sum of all the 32-bit words of their results,
after each word has been scrambled. A sum has no order, so it does not matter which thread holds which element of a
matrix. PTX leaves that open. `questions` makes the inputs, and computes the same checksums on the host.
"""

from gpu_health.children.stress import kernels
from gpu_health.children.stress.kernels import MATRIX_BYTES, SIDE, WRITE_RECORD, fragment
from gpu_health.children.stress.measurements import Unit

# These are the steps of MurmurHash3's finaliser: shift and xor, then multiply. Different words stay different.
# Without scrambling, the same wrong bit in many threads could add up to nothing.
SCRAMBLING = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
GENERATIONS = 2  # how often a thread replaces its three numbers with their three multiply-adds
SHARED_WORD_BYTES = 8
SHARED_SWEEPS = 2  # the pattern, and then its complement

_ADD_WORD = (
    "".join(
        f"""
    shr.u32 %shifted, %word, {shift};
    xor.b32 %word, %word, %shifted;
    mul.lo.u32 %word, %word, {factor};"""
        for shift, factor in SCRAMBLING
    )
    + "\n    add.u32 %sum, %sum, %word;"
)


def _arithmetic(unit: Unit, body: str) -> str:
    return f"""
.visible .entry {unit}_answer(.param .u64 records, .param .u64 input)
{{
    .reg .b32 %sum, %word, %shifted, %block, %multiprocessor;
    .reg .b64 %record, %input;
    ld.param.u64 %input, [input];
    cvta.to.global.u64 %input, %input;
    mov.u32 %sum, 0;{body}
{WRITE_RECORD}}}
"""


def _scalar(unit: Unit, bits: int, add_result: str) -> str:
    """Returns the PTX of a kernel in which each thread reads three numbers, and multiplies and adds them in turn."""
    size = bits // 8
    body = f"""
    .reg .f{bits} %x<{3 * (GENERATIONS + 1)}>;
    .reg .b32 %thread, %high;
    mov.u32 %thread, %tid.x;
    mad.wide.u32 %input, %thread, {3 * size}, %input;"""
    body += "".join(f"\n    ld.global.f{bits} %x{place}, [%input+{place * size}];" for place in range(3))
    for first in range(0, 3 * GENERATIONS, 3):
        for turn in range(3):
            result = f"%x{first + 3 + turn}"
            operands = ", ".join(f"%x{first + (turn + place) % 3}" for place in range(3))
            body += f"\n    fma.rn.f{bits} {result}, {operands};" + add_result.replace("%result", result)
    return _arithmetic(unit, body)


def _matrix(unit: Unit) -> str:
    """Returns the PTX of a kernel in which each warp computes A*B + C. A and C are stored by rows, and B by columns."""
    kind, registers, types = kernels.MATRIX_FORMS[unit]
    left, right, total = fragment("a", registers), fragment("b", registers), fragment("c")
    body = f"""
    .reg .b32 %a_<{registers}>, %b_<{registers}>;
    .reg .f32 %c_<8>;
    wmma.load.a.sync.aligned.row.m16n16k16.global.{kind} {left}, [%input], {SIDE};
    wmma.load.b.sync.aligned.col.m16n16k16.global.{kind} {right}, [%input+{MATRIX_BYTES}], {SIDE};
    wmma.load.c.sync.aligned.row.m16n16k16.global.f32 {total}, [%input+{2 * MATRIX_BYTES}], {SIDE};
    wmma.mma.sync.aligned.row.col.m16n16k16.{types} {total}, {left}, {right}, {total};"""
    return _arithmetic(unit, body + "".join(f"\n    mov.b32 %word, %c_{part};{_ADD_WORD}" for part in range(8)))


SCALAR_SOURCE = _scalar("fp32", 32, "\n    mov.b32 %word, %result;" + _ADD_WORD) + _scalar(
    "fp64", 64, "\n    mov.b64 {%word, %high}, %result;" + _ADD_WORD + "\n    mov.u32 %word, %high;" + _ADD_WORD
)

_EXPECTED = """
    cvt.u64.u32 %expected, %place;
    mul.lo.u64 %expected, %expected, %factor;
    xor.b64 %expected, %expected, %flip;
    add.u32 %address, %cells, %place;"""

# This kernel fills `size` bytes of shared memory with a pattern, and counts the words that it reads back right. The
# threads write from the start and read from the end, so each word is read by another thread than the one that wrote it.
# The first barrier keeps the reads behind all writes, and the second keeps the next writes behind all reads.
SHARED_SOURCE = f"""
.extern .shared .align 16 .b8 cells[];

.visible .entry shared_memory_answer(.param .u64 records, .param .u32 size, .param .u64 factor, .param .u64 flip)
{{
    .reg .b32 %sum, %block, %multiprocessor, %left, %cells, %size, %last, %first, %stride, %offset, %place, %address;
    .reg .b64 %record, %factor, %flip, %expected, %found;
    .reg .pred %done, %right, %more;
    ld.param.u32 %size, [size];
    ld.param.u64 %factor, [factor];
    ld.param.u64 %flip, [flip];
    mov.u32 %cells, cells;
    mov.u32 %first, %tid.x;
    mul.lo.u32 %first, %first, {SHARED_WORD_BYTES};
    mov.u32 %stride, %ntid.x;
    mul.lo.u32 %stride, %stride, {SHARED_WORD_BYTES};
    sub.u32 %last, %size, {SHARED_WORD_BYTES};
    mov.u32 %sum, 0;
    mov.u32 %left, {SHARED_SWEEPS};
sweep:
    mov.u32 %place, %first;
write:
    setp.ge.u32 %done, %place, %size;
    @%done bra written;{_EXPECTED}
    st.shared.u64 [%address], %expected;
    add.u32 %place, %place, %stride;
    bra write;
written:
    bar.sync 0;
    mov.u32 %offset, %first;
read:
    setp.ge.u32 %done, %offset, %size;
    @%done bra checked;
    sub.u32 %place, %last, %offset;{_EXPECTED}
    ld.shared.u64 %found, [%address];
    setp.eq.u64 %right, %found, %expected;
    @%right add.u32 %sum, %sum, 1;
    add.u32 %offset, %offset, %stride;
    bra read;
checked:
    bar.sync 0;
    not.b64 %flip, %flip;
    sub.u32 %left, %left, 1;
    setp.ne.u32 %more, %left, 0;
    @%more bra sweep;

{WRITE_RECORD}}}
"""


def source(capability: int) -> bytes:
    """Returns the PTX module with the kernels that a GPU of this compute capability can run on any driver."""
    tensor = _matrix("tensor") if capability >= kernels.FIRST_WITH_TENSOR_CORES else ""
    return (kernels.header(capability) + SCALAR_SOURCE + SHARED_SOURCE + tensor).encode()


def bf16_source() -> bytes:
    return (kernels.BF16_HEADER + _matrix("bf16")).encode()
