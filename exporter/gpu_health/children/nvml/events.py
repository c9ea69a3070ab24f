"""The thread that waits for NVML's Xid events."""

from __future__ import annotations

import ctypes
import threading
import time
from typing import Any

import pynvml

from gpu_health.children.nvml.calls import NvmlCaller, NvmlDevice, NvmlRefused
from gpu_health.children.nvml.messages import QueryTurns, send, send_bug

# Seconds that one wait takes when nothing happens. A stop within a wait goes unnoticed, so it must stay below the time
# in which the daemon takes an event and a kernel record for one error.
_LONG_WAIT, _SHORT_WAIT = 4.0, 0.001
_LATE = 0.5  # a thread that is behind by more than this was stopped or blocked
_PAUSE_WHEN_QUIET = 0.4  # if a wait was cut short
_PAUSE_AFTER_ERROR = 1.0  # with a lost GPU, every wait fails at once
_PAUSE_BEFORE_NEW_SET = 10.0


class QueueClock:
    """Works out when an event happened. NVML's events carry no time, and wait in a queue until they are fetched."""

    def __init__(self, now: float) -> None:
        self._empty_at = now
        self.may_hold_more = True

    def timed_out(self, began: float, timeout: float, ended: float) -> None:
        self._empty_at = min(ended, began + timeout)  # we may have been stopped just as the wait ended
        self.may_hold_more = False

    def earliest(self, began: float, timeout: float, ended: float) -> float:
        """For the event that this wait fetched."""
        was_live = not self.may_hold_more and began - self._empty_at < _LATE and ended - began < timeout + _LATE
        if was_live:  # the queue was empty, and a wait returns as soon as an event comes
            self._empty_at = max(self._empty_at, ended - _LATE)
        self.may_hold_more = True
        return self._empty_at


class XidEventListener:
    def __init__(self, turns: QueryTurns) -> None:
        self._turns = turns
        self.caller = NvmlCaller("events", allowance=_LONG_WAIT)
        self._set: Any = None
        self._queue = QueueClock(time.monotonic())
        self._addresses: dict[bytes, str] = {}  # by handle
        self._tried_to_create = threading.Event()
        self._watching = threading.Event()
        self._reported: str | None = None
        self._reporting = threading.Lock()

    def start(self, not_before: float) -> None:
        self.caller.start(lambda: self._run(not_before))
        if not_before > time.monotonic():
            self.report("waiting for events crashed the worker")
        else:
            self._tried_to_create.wait(0.5)  # so that each GPU's first poll can register it

    def watch(self, device: NvmlDevice, address: str) -> None:
        """Called from each GPU's own poll, so that a hung GPU costs only its own events."""
        handle = bytes(device.handle)
        if self._set is None or self._addresses.get(handle) == address:
            return
        self._addresses[handle] = address  # before the first event can come
        registered = False
        try:
            xids = ctypes.c_ulonglong(pynvml.nvmlEventTypeXidCriticalError)
            registered = device.fill("nvmlDeviceRegisterEvents", xids, self._set)
        finally:
            if not registered:
                del self._addresses[handle]
            if not self._watching.is_set():  # once one GPU is watched, each wait reports the status
                self.report("" if registered else "no GPU offers Xid events")
            if registered:
                self._watching.set()

    def report(self, problem: str) -> None:
        with self._reporting:
            if problem != self._reported:
                self._reported = problem
                send({"kind": "events", "problem": problem})

    def _run(self, not_before: float) -> None:
        time.sleep(max(0, not_before - time.monotonic()))
        while True:
            try:
                self._listen()
            except Exception as error:
                send_bug("events", error)
                self.report("the exporter has a bug; see its log")
                time.sleep(_PAUSE_AFTER_ERROR)

    def _listen(self) -> None:
        while self._set is None:
            self._create_set()
        self._watching.wait()
        time.sleep(0.1)  # lets the other GPUs register first; events queue meanwhile
        symbol = "nvmlEventSetWait_v2" if hasattr(pynvml.nvmlLib, "nvmlEventSetWait_v2") else "nvmlEventSetWait"
        while True:
            self._wait(symbol)

    def _create_set(self) -> None:
        self._queue = QueueClock(time.monotonic())
        try:
            with self._turns.take(self.caller):
                self._set = self.caller.call("nvmlEventSetCreate")
        except NvmlRefused as refusal:
            self.report(f"{refusal.call} gives error {refusal.code}")
        self._tried_to_create.set()
        if self._set is None:
            time.sleep(_PAUSE_BEFORE_NEW_SET)

    def _wait(self, symbol: str) -> None:
        event = pynvml.c_nvmlEventData_t()
        # A turn must be short. After an event, a short wait shows whether the queue is empty again.
        emptying = self._queue.may_hold_more
        timeout = _SHORT_WAIT if emptying or self._turns.in_force else _LONG_WAIT
        try:
            with self._turns.take(self.caller):
                began = time.monotonic()
                self.caller.call_symbol(symbol, self._set, ctypes.byref(event), ctypes.c_uint(round(1000 * timeout)))
        except NvmlRefused as refusal:
            if refusal.code == pynvml.NVML_ERROR_TIMEOUT:
                self._queue.timed_out(began, timeout, time.monotonic())
                problem, pause = "", 0 if emptying else _PAUSE_WHEN_QUIET
            else:
                problem, pause = f"{symbol} gives error {refusal.code}", _PAUSE_AFTER_ERROR
            self.report(problem)
            if (rest := began + pause - time.monotonic()) > 0:
                time.sleep(rest)
            return
        earliest = self._queue.earliest(began, timeout, time.monotonic())
        self.report("")
        address = self._addresses.get(bytes(event.device))
        if address and event.eventType == pynvml.nvmlEventTypeXidCriticalError:
            send({"kind": "xid", "address": address, "xid": event.eventData, "earliest": earliest})
