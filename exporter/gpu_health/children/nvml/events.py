"""The thread that waits for NVML's Xid events."""

from __future__ import annotations

import ctypes
import threading
import time
from typing import Any

import pynvml

from gpu_health.children.nvml.calls import NvmlCaller, NvmlDevice, NvmlRefused
from gpu_health.children.nvml.messages import QueryTurns, send, send_bug

# The timeouts of one wait for events, in seconds. If the worker is stopped during a wait, an event's time can be wrong
# by the length of that wait. The daemon treats an event and a kernel log record as the same error only if their times
# are close, so the long wait must be shorter than the difference that the daemon allows.
_LONG_WAIT, _SHORT_WAIT = 4.0, 0.001
_MAX_DELAY = 0.5  # seconds; a thread that is later than this must have been stopped or blocked
_PAUSE_WHEN_QUIET = 0.4  # the fewest seconds between waits that find nothing, in case a wait returns early
_PAUSE_AFTER_ERROR = 1.0  # seconds; a pause is needed because every wait fails at once while a GPU is lost
_PAUSE_BEFORE_NEW_SET = 10.0  # seconds before another try to create the event set


class QueueClock:
    """Estimates when an event happened. NVML's events carry no time, and stay in a queue until they are fetched."""

    def __init__(self, now: float) -> None:
        self._empty_at = now
        self.may_hold_more = True

    def timed_out(self, began: float, timeout: float, ended: float) -> None:
        """Records that a wait ended without an event, which shows that the queue was empty."""
        self._empty_at = min(ended, began + timeout)  # the worker may have been stopped just as the wait ended
        self.may_hold_more = False

    def earliest(self, began: float, timeout: float, ended: float) -> float:
        """Returns the earliest time at which the event that this wait fetched can have happened."""
        is_new_event = (
            not self.may_hold_more and began - self._empty_at < _MAX_DELAY and ended - began < timeout + _MAX_DELAY
        )
        if is_new_event:  # the event is new: the queue was empty, and a wait returns as soon as an event arrives
            self._empty_at = max(self._empty_at, ended - _MAX_DELAY)
        self.may_hold_more = True
        return self._empty_at


class XidEventListener:
    """Waits for Xid events on its own thread, and sends each event to the daemon."""

    def __init__(self, turns: QueryTurns) -> None:
        self._turns = turns
        self.caller = NvmlCaller("events", allowance=_LONG_WAIT)
        self._event_set: Any = None
        self._queue = QueueClock(time.monotonic())
        self._addresses: dict[bytes, str] = {}  # the PCI address of each watched GPU, by handle
        self._tried_to_create = threading.Event()
        self._watching = threading.Event()
        self._reported: str | None = None
        self._reporting = threading.Lock()

    def start(self, not_before: float) -> None:
        """Starts the thread, which does not call NVML until the time `not_before`."""
        self.caller.start(lambda: self._run(not_before))
        if not_before > time.monotonic():
            self.report("the NVML worker crashed while it waited for Xid events")
        else:
            self._tried_to_create.wait(0.5)  # each GPU's first poll needs the event set to register the GPU

    def watch(self, device: NvmlDevice, address: str) -> None:
        """Registers a GPU for Xid events, unless it is already registered.

        Each GPU's own poll calls this method, so that a hung GPU can't keep the other GPUs from being registered.
        """
        handle = bytes(device.handle)
        if self._event_set is None or self._addresses.get(handle) == address:
            return
        self._addresses[handle] = address  # stored first, because an event can come right after registering
        registered = False
        try:
            xids = ctypes.c_ulonglong(pynvml.nvmlEventTypeXidCriticalError)
            registered = device.fill("nvmlDeviceRegisterEvents", xids, self._event_set)
        finally:
            if not registered:
                del self._addresses[handle]
            # Once any GPU is registered, the listening thread reports whether events can be received.
            if not self._watching.is_set():
                self.report("" if registered else "no GPU could be registered for Xid events")
            if registered:
                self._watching.set()

    def report(self, problem: str) -> None:
        """Tells the daemon why Xid events can't be received, if that has changed. "" means that they can."""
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
        while self._event_set is None:
            self._create_set()
        self._watching.wait()
        time.sleep(0.1)  # lets the other GPUs register first; any events wait in the queue meanwhile
        symbol = "nvmlEventSetWait_v2" if hasattr(pynvml.nvmlLib, "nvmlEventSetWait_v2") else "nvmlEventSetWait"
        while True:
            self._wait(symbol)

    def _create_set(self) -> None:
        self._queue = QueueClock(time.monotonic())
        try:
            with self._turns.take(self.caller):
                self._event_set = self.caller.call("nvmlEventSetCreate")
        except NvmlRefused as refusal:
            self.report(f"{refusal.call} gives NVML error {refusal.code}")
        self._tried_to_create.set()
        if self._event_set is None:
            time.sleep(_PAUSE_BEFORE_NEW_SET)

    def _wait(self, symbol: str) -> None:
        event = pynvml.c_nvmlEventData_t()
        # The wait is short while threads take turns, so that it does not delay the other threads. It is also short
        # after an event, to find out whether the queue is empty again.
        emptying = self._queue.may_hold_more
        timeout = _SHORT_WAIT if emptying or self._turns.in_force else _LONG_WAIT
        try:
            with self._turns.take(self.caller):
                began = time.monotonic()
                self.caller.call_symbol(
                    symbol, self._event_set, ctypes.byref(event), ctypes.c_uint(round(1000 * timeout))
                )
        except NvmlRefused as refusal:
            if refusal.code == pynvml.NVML_ERROR_TIMEOUT:
                self._queue.timed_out(began, timeout, time.monotonic())
                problem, pause = "", 0 if emptying else _PAUSE_WHEN_QUIET
            else:
                problem, pause = f"{symbol} gives NVML error {refusal.code}", _PAUSE_AFTER_ERROR
            self.report(problem)
            if (rest := began + pause - time.monotonic()) > 0:
                time.sleep(rest)
            return
        earliest = self._queue.earliest(began, timeout, time.monotonic())
        self.report("")
        address = self._addresses.get(bytes(event.device))
        if address and event.eventType == pynvml.nvmlEventTypeXidCriticalError:
            send({"kind": "xid", "address": address, "xid": event.eventData, "earliest": earliest})
