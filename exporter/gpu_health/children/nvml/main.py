"""The NVML worker. Its main thread never calls the driver, so it can always say which calls are stuck.

`protocol` says what it is given and what it writes.

The file from which this process loaded NVML.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import math
import os
import re
import select
import sys
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import pynvml

from gpu_health.children import channel
from gpu_health.children.nvml.calls import NvmlCaller, NvmlRefused, Watchdog, driver_version, optional
from gpu_health.children.nvml.events import XidEventListener
from gpu_health.children.nvml.messages import QueryTurns, batch, send, send_bug
from gpu_health.children.nvml.poller import Poller
from gpu_health.children.nvml.pool import Pool, Wakeup
from gpu_health.children.nvml.schedule import DaemonRequests

_SONAME = "libnvidia-ml.so.1"
_MAPPING = re.compile(r"(/(?:.*/)?libnvidia-ml\.so[\d.]*)(?: \(deleted\))?$", re.MULTILINE)


def loaded_path() -> str:
    """Empty if it can't be found."""
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        if found := _MAPPING.search(maps.read()):
            return found[1]
    return ""


def version_in(path: str) -> str:
    found = re.search(r"\.so\.(\d+\.[\d.]+)$", path)
    return found[1] if found else ""


class LibraryFile:
    """After an upgrade this process keeps the old library, which still works, while every new process fails."""

    def __init__(self, path: str) -> None:
        self.path = path
        # An upgrade may leave the old file in place, and only point the link at the new one.
        paths = {path, os.path.join(os.path.dirname(path), _SONAME)} if path else ()
        self._stamps = {path: stamp for path in paths if (stamp := _stamp(path)) is not None}

    def was_replaced(self) -> bool:
        return any(_stamp(path) not in (None, stamp) for path, stamp in self._stamps.items())


def _stamp(path: str) -> tuple[int, ...] | None:
    """Empty if there is no such file, and None if the file system can't say."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return ()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


if TYPE_CHECKING:
    from gpu_health.children.nvml.protocol import Options, Request, StuckCall

_MAX_GPUS = 256  # a larger count is junk, and must not start that many threads
_HEARTBEAT_WHILE_STUCK = 1.0
_BATCH = 8  # polls that run in turn, and are sent together
_QUICK_BATCH = 0.04  # seconds; once a batch takes longer, the rest of the round runs side by side
_BEFORE_A_SCRAPE = 0.5  # seconds from the start of a round until a scrape can count on its readings


class Worker:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._left_out = dict(options["left_out"])
        self._caller = NvmlCaller("node")
        self._turns = QueryTurns(options["take_turns_until"], options["longest_turn"])
        self._recount = Wakeup()
        self._events = XidEventListener(self._turns)
        self._pool = Pool()
        self._pollers: list[Poller] = []
        self._callers = [self._caller, self._events.caller]
        self._count = 0
        self._demand = DaemonRequests()
        self._scrape_due = math.inf
        self._unread = b""

    # The main thread

    def run(self) -> None:
        interval = self._options["interval"]
        watchdog = Watchdog(self._options["timeout"], time.monotonic())
        self._caller.start(self._run_node_thread)
        next_round = time.monotonic() + interval
        while True:
            stuck = self._stuck_calls(watchdog)
            with batch():  # a heartbeat with nothing to report goes with the polls
                send({"kind": "heartbeat", "stuck": stuck}, may_wait=not stuck)
                if time.monotonic() >= next_round:
                    next_round = max(next_round + interval, time.monotonic() + interval / 2)
                    if self._scrape_due < next_round + _BEFORE_A_SCRAPE:
                        self._scrape_due = math.inf
                        self._demand.scrapes += 1
                    self._recount.set()
                    self._poll_all()
            until_round = next_round - time.monotonic()
            sleep = watchdog.plan_sleep(min(until_round, _HEARTBEAT_WHILE_STUCK) if stuck else until_round)
            self._take_requests(until=time.monotonic() + sleep)

    def _take_requests(self, until: float) -> None:
        while select.select([0], [], [], max(0, until - time.monotonic()))[0]:
            if not (data := os.read(0, 4096)):
                os._exit(0)
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                self._take(json.loads(line))
            if time.monotonic() >= until:
                return

    def _take(self, request: Request) -> None:
        if request["kind"] == "look":
            self._pool.run_side_by_side([poller.poll for poller in self._runnable([request["index"]])])
        elif request["kind"] == "scrape":
            self._scrape_due = min(self._scrape_due, request["at"])
        else:
            self._demand.alarms += 1

    def _stuck_calls(self, watchdog: Watchdog) -> list[StuckCall]:
        now = time.monotonic()
        stuck: list[StuckCall] = []
        for caller, call, age in watchdog.overdue(self._callers, now):
            if caller is self._events.caller:
                self._events.report(f"{call} doesn't return")
            else:
                stuck.append({"subject": caller.subject, "call": call, "since": now - age, "starting": caller.starting})
        return stuck

    def _runnable(self, indices: Iterable[int]) -> list[Poller]:
        now, known = time.monotonic(), len(self._pollers)
        return [self._pollers[index] for index in indices if index < known and now >= self._left_out.get(index, 0)]

    def _poll_all(self) -> None:
        pollers, quick = self._runnable(range(self._count)), True
        for poller in pollers:
            poller.is_due = True
        for first in range(0, len(pollers), _BATCH):
            polls = [poller.poll for poller in pollers[first : first + _BATCH]]
            if quick:
                with batch():
                    quick = self._pool.run_in_turn(polls, within=_QUICK_BATCH)
            else:
                self._pool.run_side_by_side(polls)

    # The node's thread

    def _run_node_thread(self) -> None:
        try:
            if self._open():
                self._events.start(not_before=self._left_out.get("events", 0))
                self._keep_counting()
        except Exception as error:  # the daemon replaces this worker
            send_bug("node", error)

    def _open(self) -> bool:
        try:
            self._caller.call("nvmlInit")
            cuda = optional(self._caller.call, "nvmlSystemGetCudaDriverVersion")
        except NvmlRefused as refusal:
            self._report_failure(refusal)
            return False
        version = self._system_text("nvmlSystemGetDriverVersion")
        driver_version[:] = map(int, re.findall(r"[0-9]{1,6}", version))
        cuda_version = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else ""
        send({"kind": "opened", "version": version, "cuda_version": cuda_version})
        return True

    def _keep_counting(self) -> None:
        library = LibraryFile(loaded_path())
        reported = None
        while not library.was_replaced():
            try:
                with self._turns.take(self._caller):
                    count = self._caller.call("nvmlDeviceGetCount")
                if count > _MAX_GPUS:
                    raise NvmlRefused("nvmlDeviceGetCount", pynvml.NVML_ERROR_UNKNOWN)
            except NvmlRefused as refusal:
                reported = None
                self._report_failure(refusal)
            else:
                if count != reported:
                    reported = count
                    send({"kind": "count", "count": count})
                    self._start_pollers(count)
            self._caller.starting = False
            self._recount.wait()
        send({"kind": "library_replaced", "path": library.path})

    def _start_pollers(self, count: int) -> None:
        for index in range(len(self._pollers), count):
            poller = Poller(index, self._events, self._turns, self._options, self._demand)
            self._callers += (poller.caller, poller.slow.caller)
            self._pool.add_thread()
            self._pollers.append(poller)
        for poller in self._pollers:
            poller.needs_handle = True
        self._count = count
        self._poll_all()

    def _report_failure(self, refusal: NvmlRefused) -> None:
        mismatch = refusal.code == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
        library = self._library_version() if mismatch else ""
        send({"kind": "failed", "call": refusal.call, "code": refusal.code, "library": library})

    def _library_version(self) -> str:
        """A mismatched library can't be opened, but its file's name or this one call still tells."""
        from_name = version_in(loaded_path())
        return from_name or self._system_text("nvmlSystemGetNVMLVersion").partition(".")[2]  # 13.580.65.06

    def _system_text(self, symbol: str) -> str:
        buffer = ctypes.create_string_buffer(96)
        with contextlib.suppress(NvmlRefused):
            self._caller.call_symbol(symbol, buffer, ctypes.c_uint(80))
        return buffer.value.decode(errors="replace")


def _exit_over(failure: threading.ExceptHookArgs) -> None:
    """For a thread that could not even report its bug. The daemon starts a new worker, which has all its threads."""
    try:
        threading.__excepthook__(failure)
    finally:
        os._exit(1)


def main(library: object = None) -> None:
    channel.die_with_parent()
    channel.take_name(channel.WORKER_NAME)
    threading.excepthook = _exit_over
    pynvml.nvmlLib = library
    Worker(json.loads(sys.argv[1])).run()
