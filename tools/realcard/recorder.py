"""Wraps a real or simulated driver library, and appends each answer to a file as a line of JSON."""

from __future__ import annotations

import ctypes
import json
import os
import threading
import time
from typing import Any

from tools.realcard.recorded_calls import ABSENT, HANDLE, HANG, Answer, Call, HandleNames, ProbeData, is_handle, to_hex

# The seconds after which a call is recorded as hung. If the call still returns, its answer is recorded too, and the
# later line counts.
_HUNG_AFTER = 5.0


def cuda_scope() -> str:
    """Returns the prefix for the keys of CUDA calls.

    It names the visible devices, because the answers depend on them.
    """
    return f"[{os.environ.get('CUDA_VISIBLE_DEVICES', 'all')}] "


class Recorder:
    """A stand-in for a driver library that passes each call on, and records the answer."""

    def __init__(self, library: object, path: str, scope: str = "") -> None:
        self._library, self._scope = library, scope
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._handles: HandleNames = {}
        self._data = ProbeData()
        self._unanswered: dict[Call, float] = {}
        threading.Thread(target=self._note_hangs, daemon=True).start()

    def __getattr__(self, symbol: str) -> Any:
        try:
            function = getattr(self._library, symbol)
        except AttributeError:
            self._write(time.time(), 0, {symbol: [ABSENT]})
            raise
        if symbol != "nvmlErrorString":  # This function returns text, and says nothing about the node.
            function = _Function(self, symbol, function)
        setattr(self, symbol, function)
        return function

    def record(self, symbol: str, function: Any, arguments: tuple[Any, ...]) -> int:
        """Makes the call, records its answer, and returns its return code."""
        call = Call(symbol, arguments, self._handles, self._scope)
        at, began = time.time(), time.perf_counter()
        self._unanswered[call] = began
        try:
            code = int(function(*arguments))
        finally:
            self._unanswered.pop(call, None)
        seconds = time.perf_counter() - began
        answers: dict[str, Answer] = {call.key: [code]}
        if not code:
            call.name_handles()
            self._data.follow(call)
            answers[call.key] += map(_read, call.outputs)
            answers |= {key: [0, to_hex(bytes(result))] for key, _, result in call.items}
            if symbol.startswith("cuMemcpyDtoH"):
                answers[call.key].append(self._data.xor_right_result(bytes(arguments[0])))
        self._write(at, seconds, answers)
        return code

    def _note_hangs(self) -> None:
        while True:
            time.sleep(1)
            for call, began in self._unanswered.copy().items():
                seconds = time.perf_counter() - began
                if seconds > _HUNG_AFTER and self._unanswered.pop(call, None) is not None:
                    self._write(time.time() - seconds, seconds, {call.key: [HANG]})

    def _write(self, at: float, seconds: float, answers: dict[str, Answer]) -> None:
        line = {"at": round(at, 6), "seconds": round(seconds, 6), "pid": os.getpid(), "answers": answers}
        os.write(self._file, json.dumps(line).encode() + b"\n")  # A single write keeps threads from mixing their lines.


class _Function:
    """A recorded function. It passes attributes such as `argtypes` on to the real C function, which needs them."""

    def __init__(self, recorder: Recorder, symbol: str, function: Any) -> None:
        vars(self).update(recorder=recorder, symbol=symbol, function=function)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(vars(self)["function"], name, value)

    def __call__(self, *arguments: Any) -> int:
        own = vars(self)
        return int(own["recorder"].record(own["symbol"], own["function"], arguments))


def _read(output: Any) -> str:
    if is_handle(output):
        return HANDLE
    return to_hex((output.value or b"") if isinstance(output, ctypes.c_char_p) else bytes(output))
