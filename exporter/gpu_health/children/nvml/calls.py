"""Calling NVML so that a hung call can be named, and an unsupported one isn't asked again.

Times the NVML calls that are in progress, leaving out any time for which the worker was stopped.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import pynvml

if TYPE_CHECKING:
    pass


class Watchdog:
    """A call is charged only for the sleeps that were planned. What a sleep overruns was a freeze or a SIGSTOP."""

    def __init__(self, timeout: float, now: float) -> None:
        self._timeout = timeout
        self._checked_at = now
        self._planned_sleep = 0.0
        self._ages: dict[NvmlCaller, tuple[CallInProgress, float]] = {}

    def overdue(self, callers: Iterable[NvmlCaller], now: float) -> list[tuple[NvmlCaller, str, float]]:
        """Each call that is past the timeout: who made it, its name and its age."""
        ran_for = min(now - self._checked_at, self._planned_sleep + self._timeout / 10)  # a tenth for its own work
        earlier, self._ages, self._checked_at = self._ages, {}, now
        found = []
        for caller in callers:
            if call := caller.current:
                known, age = earlier.get(caller, (None, 0.0))
                age = age + ran_for if known is call else min(now - call[1], ran_for)
                self._ages[caller] = call, age
                if age >= self._timeout + caller.allowance:
                    caller.overdue = call
                    found.append((caller, call[0], age))
        return found

    def plan_sleep(self, longest: float) -> float:
        """How long to sleep before the next check. At most half a timeout, so no one stop can use up a call's time."""
        remaining = (self._timeout + caller.allowance - age for caller, (_, age) in self._ages.items())
        self._planned_sleep = max(0, min(longest, self._timeout / 2, *(left for left in remaining if left > 0)))
        return self._planned_sleep


if TYPE_CHECKING:
    from gpu_health.children.nvml.protocol import Subject

# No such feature, symbol or struct version here, or not for us: the answer is absent, and nothing is wrong.
UNSUPPORTED = {
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_DEPRECATED,
}
# These speak of the whole GPU, whichever call gives them.
GRAVE = {pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED}

_Text = ctypes.c_char * 256

driver_version: list[int] = []  # the worker fills it in

CallInProgress = tuple[str, float]  # its name, and when it began


class NvmlRefused(Exception):
    def __init__(self, call: str, code: int) -> None:
        self.call, self.code = call, code


def _not_found(*arguments: object) -> int:
    return int(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


class NvmlCaller:
    """A way to NVML that one thread uses at a time. The watchdog can see which call it is in."""

    def __init__(self, subject: Subject, allowance: float = 0) -> None:
        self.subject = subject
        self.allowance = allowance  # how long its calls are meant to block
        self.starting = True  # first calls set the GPU up, so they may take longer
        self.current: CallInProgress | None = None
        self.overdue: CallInProgress | None = None  # the last call that the watchdog found past the timeout

    @property
    def is_overdue(self) -> bool:
        return self.current is not None and self.current is self.overdue

    def start(self, work: Callable[[], None]) -> None:
        threading.Thread(target=work, daemon=True).start()

    def call(self, function: str, *arguments: object) -> Any:
        """Call one of pynvml's wrappers."""
        self.current = (function, time.monotonic())
        try:
            return getattr(pynvml, function)(*arguments)
        except pynvml.NVMLError as error:
            raise NvmlRefused(function, error.value) from None
        finally:
            self.current = None

    def call_symbol(self, symbol: str, *arguments: object) -> None:
        """Call the library itself, where pynvml has no wrapper or one that can't cope."""
        self.current = (symbol, time.monotonic())
        try:
            code = getattr(pynvml.nvmlLib, symbol, _not_found)(*arguments)
        finally:
            self.current = None
        if code:
            raise NvmlRefused(symbol, code)


class NvmlDevice:
    """A GPU or MIG instance. Its methods give None for what is unsupported, and raise other errors."""

    def __init__(self, caller: NvmlCaller) -> None:
        self.caller = caller
        self.handle: Any = None
        self.lacks: set[object] = set()
        self._has_answered: set[object] = set()
        self.links: list[int] = []  # the NVLinks that it has, once known
        self._number = ctypes.c_uint()
        self._number_reference = ctypes.byref(self._number)

    def forget_what_it_lacks(self) -> None:
        self.lacks.clear()
        self.links = []

    def ask(self, function: str, *arguments: int, needs_permission: bool = False) -> Any:
        """With `needs_permission`, a lack of permission is an error, and does not pass for a lack of the feature."""
        key = function, arguments
        if key in self.lacks:
            return None
        try:
            answer = self.caller.call(function, self.handle, *arguments)
        except NvmlRefused as refusal:
            if needs_permission and refusal.code == pynvml.NVML_ERROR_NO_PERMISSION:
                raise
            self._note_unsupported(key, refusal)
            return None
        self._has_answered.add(key)
        return answer

    def number(self, symbol: str, *arguments: int) -> int | None:
        """For a call whose last parameter receives an unsigned int.

        Most of a poll's calls are like that, so this does without pynvml's wrapper and `call_symbol`.
        """
        key, caller = (symbol, arguments), self.caller
        if key in self.lacks:
            return None
        caller.current = (symbol, time.monotonic())
        try:
            code = getattr(pynvml.nvmlLib, symbol, _not_found)(self.handle, *arguments, self._number_reference)
        finally:
            caller.current = None
        if code:
            self._note_unsupported(key, NvmlRefused(symbol, code))
            return None
        self._has_answered.add(key)
        return self._number.value

    def fill(self, symbol: str, *buffers: object, variant: int = 0) -> bool:
        """Have the library write into buffers; false if it can't. `variant` tells struct versions apart."""
        key = symbol, variant
        if key in self.lacks:
            return False
        try:
            self.caller.call_symbol(symbol, self.handle, *buffers)
        except NvmlRefused as refusal:
            self._note_unsupported(key, refusal)
            return False
        self._has_answered.add(key)
        return True

    def text(self, symbol: str) -> str:
        """Some drivers return bytes that are not UTF-8, on which pynvml's wrappers raise."""
        buffer = _Text()
        self.fill(symbol, buffer, ctypes.c_uint(len(buffer) - 1))
        return buffer.value.decode(errors="replace")

    def _note_unsupported(self, key: object, refusal: NvmlRefused) -> None:
        """Raises any other error."""
        if refusal.code not in UNSUPPORTED:
            raise refusal
        # A call that has answered before, or that only lacks permission, may answer next time.
        if key not in self._has_answered and refusal.code != pynvml.NVML_ERROR_NO_PERMISSION:
            self.lacks.add(key)


def optional(read: Callable[..., Any], *arguments: object) -> Any:
    """A reading whose failure costs only itself."""
    try:
        return read(*arguments)
    except NvmlRefused as refusal:
        if refusal.code in GRAVE:
            raise
        return None
