"""Runs inside the exporter's own NVML worker. It learns the worker's calls, and then repeats each one on request.

So the calls that are timed are always the ones that the worker makes, with its own arguments.
"""

from __future__ import annotations

import ctypes
import dataclasses
import re
import statistics
import threading
import time
from collections.abc import Sequence
from typing import Any

from tools.realcard.recorded_calls import Call
from tools.realcard.recorder import Recorder
from tools.realcard.serving import serve

COMMANDS, ANSWERS = "commands", "answers"  # two named pipes
_ONLY_READS = re.compile(r"nvml((Device|System)(Get|Is)|Gpm(Query|SampleGet|MigSampleGet|MetricsGet))")
_FREES_A_SAMPLE = "nvmlGpmSampleFree"
_FEWEST_REPEATS = 3


@dataclasses.dataclass
class _KnownCall:
    function: Any
    arguments: Sequence[Any]
    memory: list[tuple[Any, bytes]]  # what the call may write to, and what that held before
    may_be_repeated: bool = False
    code: int | None = None
    first_seconds: float | None = None

    def make(self) -> float:
        """Returns the seconds that it took."""
        for target, before in self.memory:
            ctypes.memmove(ctypes.addressof(target), before, len(before))
        began = time.perf_counter()
        self.code = int(self.function(*self.arguments))
        return time.perf_counter() - began


def _fields(call: Call) -> list[Any]:
    return [item for _, item, _ in call.items if hasattr(item, "fieldId")]


def _name(call: Call) -> str:
    """Batches of fields have one key, so their names add the fields' numbers."""
    numbers = dict.fromkeys(str(field.fieldId) for field in _fields(call))
    return f"{call.key} with {len(call.items)} of the fields {' '.join(numbers)}" if numbers else call.key


class CallTimer(Recorder):
    def __init__(self, library: object, path: str, folder: str) -> None:
        super().__init__(library, path)
        self._known: dict[str, _KnownCall] = {}
        self._turn = threading.Lock()  # a repeat uses the worker's own buffers, so the two must never overlap
        pipes = f"{folder}/{COMMANDS}", f"{folder}/{ANSWERS}"
        threading.Thread(target=serve, args=(self, *pipes), daemon=True).start()

    def record(self, symbol: str, function: Any, arguments: tuple[Any, ...]) -> int:
        if symbol.startswith("nvmlEventSetWait"):  # it is meant to block
            return super().record(symbol, function, arguments)
        with self._turn:
            call = Call(symbol, arguments, self._handles)
            known = _KnownCall(function, arguments, [(target, bytes(target)) for target in call.outputs])
            first = self._known.get(_name(call), known)
            began = time.perf_counter()
            known.code = super().record(symbol, function, arguments)
            known.first_seconds = first.first_seconds or time.perf_counter() - began
            known.may_be_repeated = bool(_ONLY_READS.match(symbol)) and not known.code
            self._known[_name(call)] = known
            if not known.code:
                self._add_each_field(call, function)
            if symbol == _FREES_A_SAMPLE:
                self._known = {name: kept for name, kept in self._known.items() if not name.startswith("nvmlGpm")}
            return known.code

    def _add_each_field(self, batch: Call, function: Any) -> None:
        """Alone, a field shows what it adds to its batch. Of a field that each link has, the first link will do."""
        for field in _fields(batch):
            name = f"{batch.key} with only the field {field.fieldId}"
            if not (field.nvmlReturn or name in self._known):
                arguments = batch.arguments[0], ctypes.c_int(1), (type(field) * 1)(field)
                self._known[name] = _KnownCall(function, arguments, [], may_be_repeated=True, code=0)

    # The commands

    def count(self) -> int:
        return len(self._known)

    def take_over(self) -> dict[str, dict[str, object]]:
        """From now on the worker's own calls wait for ever. Returns those that it has made."""
        self._turn.acquire()
        return {
            name: {"code": call.code, "first_seconds": call.first_seconds, "repeated": call.may_be_repeated}
            for name, call in self._known.items()
        }

    def repeat(self, name: str, seconds: float) -> dict[str, object]:
        call, end = self._known[name], time.monotonic() + seconds
        if not call.may_be_repeated:
            raise RuntimeError(f"{name} may not be repeated")
        times: list[float] = []
        errors = 0
        while len(times) < _FEWEST_REPEATS or time.monotonic() < end:
            times.append(call.make())
            errors += bool(call.code)
        median = statistics.median(times)
        return {"calls": len(times), "errors": errors, "median_seconds": median, "longest_seconds": max(times)}
