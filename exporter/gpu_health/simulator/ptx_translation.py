"""Translates PTX into Python, so that the simulator runs the same kernels as a real card.

Only the instructions that those kernels use are supported. Each kernel becomes a generator that runs one thread, and
that pauses at each barrier.
"""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

_ENTRY = re.compile(r"\.visible \.entry (\w+)\((.*?)\)\s*\{(.*?)\n\}", re.DOTALL)
_STATEMENT = re.compile(r"\s*(?:(\w+):|(?:@%(\w+) )?([\w.]+)\s*([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s]+")
_SPECIAL = {"%tid.x": "tid", "%ntid.x": "ntid", "%ctaid.x": "ctaid", "%smid": "smid"}
_SHARED_ARRAY = re.compile(r"\.extern \.shared [^;]* (\w+)\[\];")
SHARED_BASE = 1024  # the address of a kernel's shared memory; real cards also keep the first KiB for the driver
_32, _64 = "& 0xFFFFFFFF", "& 0xFFFFFFFFFFFFFFFF"

# The Python code for each PTX opcode. `memory` is a `device.Memory`, `shared` is a `device.SharedMemory`, and `units`
# is a `device.Units`.
_INSTRUCTIONS = {
    "ld.param.u32": "{0} = {1}",
    "ld.param.u64": "{0} = {1}",
    "cvta.to.global.u64": "{0} = {1}",
    "mov.u32": "{0} = {1}",
    "mov.u64": "{0} = {1}",
    "mov.f32": "{0} = {1}",
    "mov.b32": "{0}, = one_word(from_f32({1}))",
    "mov.b64": "{0} = two_words(from_f64({1}))",
    "cvt.u64.u32": "{0} = {1}",
    "add.u32": f"{{0}} = ({{1}} + {{2}}) {_32}",
    "add.u64": f"{{0}} = ({{1}} + {{2}}) {_64}",
    "sub.u32": f"{{0}} = ({{1}} - {{2}}) {_32}",
    "mul.lo.u32": f"{{0}} = ({{1}} * {{2}}) {_32}",
    "mul.lo.u64": f"{{0}} = ({{1}} * {{2}}) {_64}",
    "mul.wide.u32": "{0} = {1} * {2}",
    "mad.lo.u32": f"{{0}} = ({{1}} * {{2}} + {{3}}) {_32}",
    "mad.lo.u64": f"{{0}} = ({{1}} * {{2}} + {{3}}) {_64}",
    "mad.wide.u32": f"{{0}} = ({{1}} * {{2}} + {{3}}) {_64}",
    "shf.l.wrap.b32": f"{{0}} = ({{2}} << 32 | {{1}}) << {{3}} % 32 >> 32 {_32}",
    "shr.u32": "{0} = {1} >> {2}",
    "not.b64": f"{{0}} = ~{{1}} {_64}",
    "xor.b32": "{0} = {1} ^ {2}",
    "xor.b64": "{0} = {1} ^ {2}",
    "or.b64": "{0} = {1} | {2}",
    "setp.eq.u64": "{0} = {1} == {2}",
    "setp.ge.u32": "{0} = {1} >= {2}",
    "setp.ge.u64": "{0} = {1} >= {2}",
    "setp.ne.u32": "{0} = {1} != {2}",
    "cvt.rn.f32.u32": "{0} = units.fp32({1})",
    "cvt.rn.f64.u32": "{0} = units.fp64({1})",
    "fma.rn.f32": "{0} = units.fp32(fmaf({1}, {2}, {3}))",
    "fma.rn.f64": "{0} = units.fp64(fma({1}, {2}, {3}))",
    "bar.sync": "yield",
    "ld.shared.u64": "{0}, = shared.load('<Q', {1})",
    "st.shared.u64": "shared.store('<Q', {0}, {1})",
    "ld.global.f32": "{0}, = memory.load('<f', {1})",
    "ld.global.f64": "{0}, = memory.load('<d', {1})",
    "ld.global.v2.u64": "{0} = memory.load('<2Q', {1})",
    "st.global.v2.u64": "memory.store('<2Q', {0}, *{1})",
    "st.global.u64": "memory.store('<Q', {0}, {1})",
    "st.global.u32": "memory.store('<I', {0}, {1})",
    "atom.global.add.u64": f"{{0}}, = memory.load('<Q', {{1}}); memory.store('<Q', {{1}}, ({{0}} + {{2}}) {_64})",
    "red.global.add.u32": f"memory.store('<I', {{0}}, (memory.load('<I', {{0}})[0] + {{1}}) {_32})",
    # PTX does not define how a matrix is spread over registers. Here, every register of an operand holds the whole
    # matrix, and each lane has eight neighbouring elements of a total.
    "wmma.load.a.sync.aligned.row.m16n16k16.global.f16": "{0} = (memory.matrix({1}, {2}),) * 8",
    "wmma.load.b.sync.aligned.col.m16n16k16.global.f16": "{0} = (memory.matrix({1}, {2}),) * 8",
    "wmma.load.a.sync.aligned.row.m16n16k16.global.bf16": "{0} = (memory.matrix({1}, {2}),) * 4",
    "wmma.load.b.sync.aligned.col.m16n16k16.global.bf16": "{0} = (memory.matrix({1}, {2}),) * 4",
    "wmma.load.c.sync.aligned.row.m16n16k16.global.f32": (
        "{0} = memory.load('<8f', {1} + tid % 32 // 2 * 4 * {2} + tid % 2 * 32)"
    ),
    "wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32": "{0} = units.tensor(tid % 32, {1}[0], {2}[0], {3})",
    "wmma.mma.sync.aligned.row.col.m16n16k16.f32.bf16.bf16.f32": "{0} = units.bf16(tid % 32, {1}[0], {2}[0], {3})",
}
# The C library multiplies and adds with one rounding, as a GPU does. It shares no code with the known answers.
_LIBM = ctypes.CDLL("libm.so.6")
_FUNCTIONS = {
    "fmaf": ctypes.CFUNCTYPE(*[ctypes.c_float] * 4)(("fmaf", _LIBM)),
    "fma": ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", _LIBM)),
    "from_f32": struct.Struct("<f").pack,
    "from_f64": struct.Struct("<d").pack,
    "one_word": struct.Struct("<I").unpack,
    "two_words": struct.Struct("<II").unpack,
}


class InvalidPtx(Exception):
    """The PTX has an instruction that the simulator does not support."""


class Kernel(NamedTuple):
    parameter_sizes: list[int]
    # This function takes memory, shared, units, smid, ctaid, ntid, tid and the kernel's parameters. Its generator
    # returns the number of instructions that the thread ran.
    start_thread: Callable[..., Generator[None, None, int]]


@functools.cache
def translate(source: str) -> dict[str, Kernel]:
    """Returns the kernels of a PTX module, by name."""
    kernels = {}
    for name, signature, body in _ENTRY.findall(source):
        parameters = re.findall(r"\.param \.u(\d+) (\w+)", signature)
        names = ", ".join(f"parameter_{parameter}" for _, parameter in parameters)
        lines = [f"def start_thread(memory, shared, units, smid, ctaid, ntid, tid, {names}):", *_body(body)]
        scope: dict[str, Any] = _FUNCTIONS | dict.fromkeys(_SHARED_ARRAY.findall(source), SHARED_BASE)
        exec("\n".join(lines), scope)
        kernels[name] = Kernel([int(bits) // 8 for bits, _ in parameters], scope["start_thread"])
    return kernels


def _body(text: str) -> Iterator[str]:
    """Yields the Python lines for the body of a kernel.

    Python has no goto. So each label begins an `if` inside a loop, and a branch sets the label and restarts the loop.
    """
    yield " yield from ()"  # This makes a generator of a kernel without barriers too.
    yield from (" label, ran = '', 0", " while True:", "  if label == '':")
    uncounted = 0
    for label, predicate, opcode, operands in _STATEMENT.findall(text):
        if opcode == ".reg":
            continue
        uncounted += bool(opcode)
        if label or opcode in ("bra", "ret"):
            yield f"   ran += {uncounted}"
            uncounted = 0
        if label:
            yield from (f"   label = {label!r}", f"  if label == {label!r}:")
        else:
            yield f"   {f'if register_{predicate}: ' if predicate else ''}{_instruction(opcode, operands)}"


def _instruction(opcode: str, operands: str) -> str:
    if opcode == "ret":
        return "return ran"
    if opcode == "bra":
        return f"label = {operands!r}; continue"
    if opcode not in _INSTRUCTIONS:
        raise InvalidPtx(opcode)
    return _INSTRUCTIONS[opcode].format(*map(_operand, _OPERAND.findall(operands)))


def _operand(text: str) -> str:
    if text in _SPECIAL:
        return _SPECIAL[text]
    if parameter := re.fullmatch(r"\[(\w+)\]", text):
        return f"parameter_{parameter[1]}"
    return text.replace("%", "register_").translate(str.maketrans("{}[]", "()()"))
