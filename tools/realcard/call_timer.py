"""Times NVML calls from inside the exporter's own NVML worker.

The timer remembers each call that the worker makes, and repeats that call on request. The timed calls are therefore
always the worker's real calls, with the worker's arguments.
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

COMMANDS, ANSWERS = "commands", "answers"  # the file names of two named pipes
_ONLY_READS = re.compile(r"nvml((Device|System)(Get|Is)|Gpm(Query|SampleGet|MigSampleGet|MetricsGet))")
_FREES_A_SAMPLE = "nvmlGpmSampleFree"
_FEWEST_REPEATS = 3


@dataclasses.dataclass
class _KnownCall:
    """A call that the worker has made, with everything that is needed to repeat it."""

    function: Any
    arguments: Sequence[Any]
    memory: list[tuple[Any, bytes]]  # each buffer that the call may write to, and its contents before the call
    may_be_repeated: bool = False
    code: int | None = None
    first_seconds: float | None = None

    def make(self) -> float:
        """Restores the buffers and makes the call. Returns the seconds that the call took."""
        for target, before in self.memory:
            ctypes.memmove(ctypes.addressof(target), before, len(before))
        began = time.perf_counter()
        self.code = int(self.function(*self.arguments))
        return time.perf_counter() - began


def _fields(call: Call) -> list[Any]:
    return [item for _, item, _ in call.items if hasattr(item, "fieldId")]


def _name(call: Call) -> str:
    """Returns a name for the call. All batches of fields share a key, so a batch's name adds the field numbers."""
    numbers = dict.fromkeys(str(field.fieldId) for field in _fields(call))
    return f"{call.key} with {len(call.items)} of the fields {' '.join(numbers)}" if numbers else call.key


class CallTimer(Recorder):
    """A recorder that also remembers the calls, and repeats them when a command arrives through a named pipe."""

    def __init__(self, library: object, path: str, folder: str) -> None:
        super().__init__(library, path)
        self._known: dict[str, _KnownCall] = {}
        # A repeated call uses the worker's buffers, so it must never overlap with a call by the worker.
        self._call_lock = threading.Lock()
        pipes = f"{folder}/{COMMANDS}", f"{folder}/{ANSWERS}"
        threading.Thread(target=serve, args=(self, *pipes), daemon=True).start()

    def record(self, symbol: str, function: Any, arguments: tuple[Any, ...]) -> int:
        if symbol.startswith("nvmlEventSetWait"):  # This call is meant to block, so it is not timed.
            return super().record(symbol, function, arguments)
        with self._call_lock:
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
        """Adds a separate call for each field of the batch, to show how much time that field costs.

        If a field exists once for each NVLink, only the first link is timed.
        """
        for field in _fields(batch):
            name = f"{batch.key} with only the field {field.fieldId}"
            if not (field.nvmlReturn or name in self._known):
                arguments = batch.arguments[0], ctypes.c_int(1), (type(field) * 1)(field)
                self._known[name] = _KnownCall(function, arguments, [], may_be_repeated=True, code=0)

    # The kit calls the following methods through the pipe.

    def count(self) -> int:
        return len(self._known)

    def take_over(self) -> dict[str, dict[str, object]]:
        """Blocks all further calls by the worker, and returns the calls that the worker has made so far."""
        self._call_lock.acquire()
        return {
            name: {"code": call.code, "first_seconds": call.first_seconds, "repeated": call.may_be_repeated}
            for name, call in self._known.items()
        }

    def repeat(self, name: str, seconds: float) -> dict[str, object]:
        """Repeats the named call for this many seconds, and returns the timings."""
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
