"""Wraps a driver library, real or simulated, and appends each of its answers to a file, one JSON line each."""

from __future__ import annotations

import ctypes
import json
import os
import threading
import time
from typing import Any

from tools.realcard.recorded_calls import ABSENT, HANDLE, HANG, Answer, Call, HandleNames, ProbeData, is_handle, to_hex

_HUNG_AFTER = 5.0  # seconds; an answer that comes after all is written too, and the later line counts


def cuda_scope() -> str:
    """CUDA's answers depend on which devices the process was given, so its keys begin with those."""
    return f"[{os.environ.get('CUDA_VISIBLE_DEVICES', 'all')}] "


class Recorder:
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
        if symbol != "nvmlErrorString":  # it returns text, and is no answer about the node
            function = _Function(self, symbol, function)
        setattr(self, symbol, function)
        return function

    def record(self, symbol: str, function: Any, arguments: tuple[Any, ...]) -> int:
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
        os.write(self._file, json.dumps(line).encode() + b"\n")  # one write, so that threads don't mix their lines


class _Function:
    """Callers set `argtypes` on what they take for a C function, and the real one must get those."""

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
