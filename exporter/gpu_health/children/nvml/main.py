"""The main loop of the NVML worker.

The main thread never calls the driver, so it can always report which calls are stuck. The `protocol` module describes
the worker's input and output.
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

if TYPE_CHECKING:
    from gpu_health.children.nvml.protocol import Options, Request, StuckCall

_SONAME = "libnvidia-ml.so.1"
_MAPPING = re.compile(r"(/(?:.*/)?libnvidia-ml\.so[\d.]*)(?: \(deleted\))?$", re.MULTILINE)

_MAX_GPUS = 256  # a larger count can't be true, and must not start that many threads
_HEARTBEAT_WHILE_STUCK = 1.0  # seconds between heartbeats while a call is stuck
_POLLS_PER_BATCH = 8  # the number of polls that run one after another and are sent together
_QUICK_BATCH_SECONDS = 0.04  # seconds; if a batch takes longer, the remaining polls of the round run in parallel
_SECONDS_BEFORE_SCRAPE = 0.5  # seconds that a round of polls is given to finish before a scrape


def loaded_path() -> str:
    """Returns the path of the NVML library that this process has loaded, or "" if the path can't be found."""
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        if found := _MAPPING.search(maps.read()):
            return found[1]
    return ""


def version_in(path: str) -> str:
    """Returns the version at the end of a library's file name, or "" if the name has none."""
    found = re.search(r"\.so\.(\d+\.[\d.]+)$", path)
    return found[1] if found else ""


class LibraryFile:
    """The file from which this process loaded NVML.

    After a driver upgrade, this process keeps working with the old library while every new process fails. So the worker
    has to watch the file to notice an upgrade.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        # An upgrade may leave the old file in place, and only point the symbolic link at the new file.
        paths = {path, os.path.join(os.path.dirname(path), _SONAME)} if path else ()
        self._fingerprints = {path: fingerprint for path in paths if (fingerprint := _fingerprint(path)) is not None}

    def was_replaced(self) -> bool:
        return any(_fingerprint(path) not in (None, fingerprint) for path, fingerprint in self._fingerprints.items())


def _fingerprint(path: str) -> tuple[int, ...] | None:
    """Returns values that change whenever the file changes.

    The result is empty if the file does not exist, and None if the file system gives any other error.
    """
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return ()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Worker:
    """Opens NVML, polls every GPU once in each interval, and carries out the daemon's requests."""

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
        self._requests = DaemonRequests()
        self._scrape_due = math.inf
        self._unread = b""

    # These methods run on the main thread.

    def run(self) -> None:
        interval = self._options["interval"]
        watchdog = Watchdog(self._options["timeout"], time.monotonic())
        self._caller.start(self._run_node_thread)
        next_round = time.monotonic() + interval
        while True:
            stuck = self._stuck_calls(watchdog)
            with batch():  # unless a call is stuck, the heartbeat waits and is sent with the polls' results
                send({"kind": "heartbeat", "stuck": stuck}, may_wait=not stuck)
                if time.monotonic() >= next_round:
                    next_round = max(next_round + interval, time.monotonic() + interval / 2)
                    if self._scrape_due < next_round + _SECONDS_BEFORE_SCRAPE:
                        self._scrape_due = math.inf
                        self._requests.scrapes += 1
                    self._recount.set()
                    self._poll_all()
            until_round = next_round - time.monotonic()
            sleep = watchdog.plan_sleep(min(until_round, _HEARTBEAT_WHILE_STUCK) if stuck else until_round)
            self._handle_requests(until=time.monotonic() + sleep)

    def _handle_requests(self, until: float) -> None:
        """Reads and handles the daemon's requests until the given time. Exits if the daemon closes the pipe."""
        while select.select([0], [], [], max(0, until - time.monotonic()))[0]:
            if not (data := os.read(0, 4096)):
                os._exit(0)
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                self._handle_request(json.loads(line))
            if time.monotonic() >= until:
                return

    def _handle_request(self, request: Request) -> None:
        if request["kind"] == "look":
            self._pool.run_side_by_side([poller.poll for poller in self._runnable([request["index"]])])
        elif request["kind"] == "scrape":
            self._scrape_due = min(self._scrape_due, request["at"])
        else:
            self._requests.alarms += 1

    def _stuck_calls(self, watchdog: Watchdog) -> list[StuckCall]:
        """Returns the calls that are past the timeout. A stuck call for Xid events is reported separately instead."""
        now = time.monotonic()
        stuck: list[StuckCall] = []
        for caller, call, age in watchdog.overdue(self._callers, now):
            if caller is self._events.caller:
                self._events.report(f"the call to {call} doesn't return")
            else:
                stuck.append({"subject": caller.subject, "call": call, "since": now - age, "starting": caller.starting})
        return stuck

    def _runnable(self, indices: Iterable[int]) -> list[Poller]:
        """Returns the pollers of these GPUs, except for any GPU that is left out because it crashed a worker."""
        now, known = time.monotonic(), len(self._pollers)
        return [self._pollers[index] for index in indices if index < known and now >= self._left_out.get(index, 0)]

    def _poll_all(self) -> None:
        pollers, quick = self._runnable(range(self._count)), True
        for poller in pollers:
            poller.is_due = True
        for first in range(0, len(pollers), _POLLS_PER_BATCH):
            polls = [poller.poll for poller in pollers[first : first + _POLLS_PER_BATCH]]
            if quick:
                with batch():
                    quick = self._pool.run_in_turn(polls, within=_QUICK_BATCH_SECONDS)
            else:
                self._pool.run_side_by_side(polls)

    # These methods run on the node's thread, which opens NVML and counts the GPUs.

    def _run_node_thread(self) -> None:
        try:
            if self._open():
                self._events.start(not_before=self._left_out.get("events", 0))
                self._count_gpus_repeatedly()
        except Exception as error:  # the daemon replaces this worker when it gets the report
            send_bug("node", error)

    def _open(self) -> bool:
        """Initialises NVML, sends the result to the daemon, and returns whether NVML can be used."""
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

    def _count_gpus_repeatedly(self) -> None:
        """Counts the GPUs once in each round, until the NVML library file is replaced."""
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
            poller = Poller(index, self._events, self._turns, self._options, self._requests)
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
        """Returns the version of an NVML library that does not match the driver.

        Such a library can't be initialised, but its file name or nvmlSystemGetNVMLVersion still gives the version.
        """
        from_name = version_in(loaded_path())
        # The call gives a text such as 13.580.65.06, which begins with the CUDA version.
        return from_name or self._system_text("nvmlSystemGetNVMLVersion").partition(".")[2]

    def _system_text(self, symbol: str) -> str:
        buffer = ctypes.create_string_buffer(96)
        with contextlib.suppress(NvmlRefused):
            self._caller.call_symbol(symbol, buffer, ctypes.c_uint(80))
        return buffer.value.decode(errors="replace")


def _exit_after_thread_failure(failure: threading.ExceptHookArgs) -> None:
    """Ends the worker when a thread dies without reporting its bug. The daemon then starts a complete new worker."""
    try:
        threading.__excepthook__(failure)
    finally:
        os._exit(1)


def main(library: object = None) -> None:
    """Runs the worker. If `library` is given, it is used in place of the real NVML library."""
    channel.die_with_parent()
    channel.take_name(channel.WORKER_NAME)
    threading.excepthook = _exit_after_thread_failure
    pynvml.nvmlLib = library
    Worker(json.loads(sys.argv[1])).run()
