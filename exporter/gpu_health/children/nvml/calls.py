"""Calls NVML in such a way that a hung call can be detected and named, and an unsupported call is not repeated."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import pynvml

if TYPE_CHECKING:
    from gpu_health.children.nvml.protocol import Subject

# These errors mean that a feature, function or struct version is missing, or that the exporter may not use it. The
# reading is then absent, but nothing is wrong with the GPU.
UNSUPPORTED = {
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_DEPRECATED,
}
# These errors are about the whole GPU, whichever call gives them.
WHOLE_GPU_ERRORS = {pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED}

_Text = ctypes.c_char * 256

driver_version: list[int] = []  # the parts of the version number, set when the worker opens NVML

CallInProgress = tuple[str, float]  # the call's name and its start time


class Watchdog:
    """Finds the NVML calls that have run for longer than the timeout.

    The main thread sleeps between two checks, and a call ages only by the time that the thread meant to sleep. If a
    sleep took longer, the worker was frozen or stopped by SIGSTOP, and the extra time is not the driver's fault.
    """

    def __init__(self, timeout: float, now: float) -> None:
        self._timeout = timeout
        self._checked_at = now
        self._planned_sleep = 0.0
        self._ages: dict[NvmlCaller, tuple[CallInProgress, float]] = {}

    def overdue(self, callers: Iterable[NvmlCaller], now: float) -> list[tuple[NvmlCaller, str, float]]:
        """Returns the caller, the name and the age of each call that is past the timeout."""
        # A tenth of the timeout is added for the main thread's own work between sleeps.
        ran_for = min(now - self._checked_at, self._planned_sleep + self._timeout / 10)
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
        """Returns how many seconds to sleep before the next check, and remembers that plan.

        The sleep is at most half the timeout, so that a single stop of the worker can't make a call overdue.
        """
        remaining = (self._timeout + caller.allowance - age for caller, (_, age) in self._ages.items())
        self._planned_sleep = max(0, min(longest, self._timeout / 2, *(left for left in remaining if left > 0)))
        return self._planned_sleep


class NvmlRefused(Exception):
    """An NVML call returned an error code."""

    def __init__(self, call: str, code: int) -> None:
        self.call, self.code = call, code


def _not_found(*arguments: object) -> int:
    return int(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


class NvmlCaller:
    """Makes NVML calls for one thread at a time, and records the call in progress for the watchdog."""

    def __init__(self, subject: Subject, allowance: float = 0) -> None:
        self.subject = subject
        self.allowance = allowance  # seconds added to the timeout, for calls that are meant to block
        self.starting = True  # true during the first calls, which set the GPU up and so may take longer
        self.current: CallInProgress | None = None
        self.overdue: CallInProgress | None = None  # the last call that the watchdog found past the timeout

    @property
    def is_overdue(self) -> bool:
        return self.current is not None and self.current is self.overdue

    def start(self, work: Callable[[], None]) -> None:
        """Runs `work` on a new thread."""
        threading.Thread(target=work, daemon=True).start()

    def call(self, function: str, *arguments: object) -> Any:
        """Calls one of pynvml's wrapper functions, and returns its result."""
        self.current = (function, time.monotonic())
        try:
            return getattr(pynvml, function)(*arguments)
        except pynvml.NVMLError as error:
            raise NvmlRefused(function, error.value) from None
        finally:
            self.current = None

    def call_symbol(self, symbol: str, *arguments: object) -> None:
        """Calls a function of the NVML library directly. Use this where pynvml's wrapper is missing or unsuitable."""
        self.current = (symbol, time.monotonic())
        try:
            code = getattr(pynvml.nvmlLib, symbol, _not_found)(*arguments)
        finally:
            self.current = None
        if code:
            raise NvmlRefused(symbol, code)


class NvmlDevice:
    """A GPU or MIG instance. An unsupported call gives an empty result, and any other error raises `NvmlRefused`."""

    def __init__(self, caller: NvmlCaller) -> None:
        self.caller = caller
        self.handle: Any = None
        self._unsupported: set[object] = set()
        self._has_answered: set[object] = set()
        self.links: list[int] = []  # the numbers of the device's NVLinks, once they are known
        self._number = ctypes.c_uint()
        self._number_reference = ctypes.byref(self._number)

    def forget_unsupported(self) -> None:
        """Forgets which calls and NVLinks were unsupported, so that they are tried again."""
        self._unsupported.clear()
        self.links = []

    def ask(self, function: str, *arguments: int, needs_permission: bool = False) -> Any:
        """Calls a pynvml function on this device, and returns its result, or None if the call is unsupported.

        With `needs_permission`, a lack of permission raises an error instead of counting as unsupported.
        """
        key = function, arguments
        if key in self._unsupported:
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
        """Returns the unsigned int that a call writes to its last parameter, or None if the call is unsupported.

        Most calls of a poll have this form, so for speed this method uses neither pynvml's wrapper nor `call_symbol`.
        """
        key, caller = (symbol, arguments), self.caller
        if key in self._unsupported:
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
        """Makes a call that writes into the buffers, and returns whether the call is supported.

        `variant` distinguishes struct versions, because a driver may support the call with only some of them.
        """
        key = symbol, variant
        if key in self._unsupported:
            return False
        try:
            self.caller.call_symbol(symbol, self.handle, *buffers)
        except NvmlRefused as refusal:
            self._note_unsupported(key, refusal)
            return False
        self._has_answered.add(key)
        return True

    def text(self, symbol: str) -> str:
        """Returns the text that a call gives, or "" if the call is unsupported.

        pynvml's wrappers are not used, because they raise an error when a driver returns bytes that are not UTF-8.
        """
        buffer = _Text()
        self.fill(symbol, buffer, ctypes.c_uint(len(buffer) - 1))
        return buffer.value.decode(errors="replace")

    def _note_unsupported(self, key: object, refusal: NvmlRefused) -> None:
        """Remembers that a call is unsupported. If the error means anything else, raises the error."""
        if refusal.code not in UNSUPPORTED:
            raise refusal
        # A call that has answered before, or that only lacks permission, may answer next time.
        if key not in self._has_answered and refusal.code != pynvml.NVML_ERROR_NO_PERMISSION:
            self._unsupported.add(key)


def optional(read: Callable[..., Any], *arguments: object) -> Any:
    """Returns the result of `read`, or None if NVML gives an error. An error about the whole GPU is still raised."""
    try:
        return read(*arguments)
    except NvmlRefused as refusal:
        if refusal.code in WHOLE_GPU_ERRORS:
            raise
        return None
