"""A simulated node with the daemon running on it, and a thread that checks every scrape against the truth."""

import contextlib
import gzip
import http.client
import math
import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from gpu_health.simulator.node import SimulatedNode
from gpu_health.simulator.world import FOLDER_VARIABLE
from tests.support import processes
from tests.support.daemon_process import Daemon, paths_of, until
from tools.bench.soak.page import Page, Violation
from tools.bench.soak.program import CLOCK, CLOCK_FILE
from tools.bench.soak.truth import Ban, Truth

SPEED = 50  # how many times faster than usual the daemon polls and probes
SETTLE = 60 / SPEED
SCRAPE_INTERVAL, SCRAPE_TIMEOUT = 15 / SPEED, 10
FLAGS = {
    "poll.interval": 5 / SPEED,
    "probe.interval": 300 / SPEED,
    "probe.settle": SETTLE,
    "fault.hold": 600 / SPEED,
    # The timeouts are not divided by SPEED, because a busy machine would then look like a hung driver.
    "poll.timeout": 2,
    "probe.timeout": 3,
}
_POLICY = "--condition.effect=fault_recurring=notice"
MAX_CHILDREN = 6  # one worker and two probes, and as many again that are exiting
JOB = 40001

T = TypeVar("T")


class Stage:
    """The node, the daemon and the scraper, with the actions that faults and upsets use."""

    def __init__(self, folder: Path, gpus: int, patience: float) -> None:
        self.node = SimulatedNode(folder, gpus, journal=True)
        self.node.process(JOB, "python")
        self.addresses: list[str] = [gpu["address"] for gpu in self.node.gpus]
        self.truth = Truth(self.addresses)
        self.random = random.Random()
        self.patience = patience
        self.log = folder / "exporter.log"
        self.page = Page("", is_openmetrics=False)  # the latest scrape
        self.scrapes = 0
        self.slowest_scrape = 0.0
        # This is set while NVML's events may arrive so late that the daemon would count them as new Xids.
        self.xids_in_log_only = False
        # The scraper holds this lock from connecting until it has sent its request. Until then the scraper looks like a
        # stalled client, which the daemon may drop during a flood of connections.
        self.connecting = threading.Lock()
        self._on_demand_until = 0.0
        self._killed: set[Daemon] = set()
        self._failure: Exception | None = None
        self._closing = threading.Event()
        (folder / CLOCK_FILE).write_bytes(CLOCK.pack(0))
        self.daemon = self._start()
        self._scraper = threading.Thread(target=self._keep_scraping, daemon=True)
        self._scraper.start()

    def _start(self) -> Daemon:
        flags = [f"--{flag}={value}" for flag, value in FLAGS.items()]
        arguments = ["tools.bench.soak.program", *paths_of(self.node), *flags, _POLICY]
        return Daemon(arguments, self.log, {FOLDER_VARIABLE: str(self.node.folder)})

    def kill(self) -> list[int]:
        """Kills the daemon, and returns the pids of its children."""
        self._killed.add(self.daemon)
        self.daemon.process.send_signal(signal.SIGSTOP)  # SIGSTOP keeps the daemon from starting more children.
        children = processes.children(self.daemon.pid)
        self.daemon.kill()
        return children

    def restart(self) -> None:
        self.daemon = self._start()

    def stop(self) -> None:
        """Stops the daemon with SIGTERM, as an operator would, and checks that it ends cleanly."""
        self._stop_scraping()
        family = processes.family(self.daemon.pid)
        self.daemon.process.terminate()
        self.wait(lambda: not any(map(processes.alive, family)), "SIGTERM to end the daemon and its children")
        if status := self.daemon.process.wait():
            raise Violation(f"SIGTERM ended the daemon with status {status}")

    def close(self) -> None:
        self._stop_scraping()
        self.daemon.kill()

    def child(self, role: str) -> int | None:
        """Returns the pid of the daemon's child with this role, which is "worker" or "probe"."""
        children = processes.children(self.daemon.pid)
        return next((pid for pid in children if f"import {role};" in processes.command(pid)), None)

    @contextlib.contextmanager
    def probing_on_demand(self) -> Iterator[None]:
        """Allows more children for a while, because probes on demand all run at the same time."""
        self._on_demand_until = math.inf
        yield
        self._on_demand_until = time.monotonic() + FLAGS["probe.timeout"]

    def _max_children(self) -> int:
        targets = sum(max(1, gpu["instances"]) for gpu in self.node.gpus)
        return MAX_CHILDREN + (targets if time.monotonic() < self._on_demand_until else 0)

    def xid(self, slot: int, xid: int, times: int = 1) -> None:
        """Causes an Xid on a GPU, and adds it to the truth."""
        self.truth.xids[self.addresses[slot], xid] += times
        for _ in range(0 if self.xids_in_log_only else times):
            self.node.xid_event(slot, xid)
        self.node.log(*[self.node.xid_line(slot, xid)] * times)

    def ban(self, slot: int, instance: int | None, why: str) -> None:
        """Notes that no probe may make a context on this GPU or MIG instance from now on."""
        self.truth.bans.append(Ban(slot, instance, why, time.monotonic()))

    def lift_bans(self) -> None:
        """Makes all bans end after the settling time. Call this just before removing their cause."""
        for ban in self.truth.bans:
            ban.until = min(ban.until, time.monotonic() + SETTLE)

    def wait(self, read: Callable[[], T | None], what: str) -> T:
        """Waits until `read` returns a true value. Raises Violation if the exporter takes too long."""

        def checked() -> T | None:
            if self._failure:
                raise self._failure
            return read()

        try:
            return until(checked, what, self.patience)
        except TimeoutError as error:
            raise Violation(str(error)) from None

    def wait_for_truth(self) -> float:
        """Waits for a new scrape that matches the truth, and returns the seconds that this took."""
        began, old = time.monotonic(), self.page.made_at
        try:
            self.wait(lambda: self.page.made_at != old and not self.truth.differences(self.page), "a correct scrape")
        except Violation as violation:
            if violation is self._failure:
                raise
            wrong = "; ".join(self.truth.differences(self.page)) or "the page never changed"
            raise Violation(f"after {self.patience:.0f} s, {wrong}") from None
        return time.monotonic() - began

    def _stop_scraping(self) -> None:
        self._closing.set()
        self._scraper.join()

    def _keep_scraping(self) -> None:
        try:
            while not self._closing.is_set():
                if (daemon := self.daemon) in self._killed:
                    # Check often, because a new daemon's first page is the most likely to be wrong.
                    self._closing.wait(0.005)
                elif page := self._scrape(daemon):
                    self.truth.check(page, daemon.pid)
                    if (children := len(processes.children(daemon.pid))) > self._max_children():
                        raise Violation(f"the daemon has {children} children")
                    if daemon not in self._killed:
                        self.page = page
                    self._closing.wait(SCRAPE_INTERVAL)
        except Exception as error:
            self._failure = error

    def _scrape(self, daemon: Daemon) -> Page | None:
        """Scrapes the daemon, in a different format each time. Returns None if the soak killed the daemon meanwhile."""
        wants_openmetrics, wants_gzip = divmod(self.scrapes % 4, 2)
        headers = {
            "Accept": "application/openmetrics-text;version=1.0.0" if wants_openmetrics else "text/plain",
            "Accept-Encoding": "gzip" if wants_gzip else "identity",
        }
        connection = http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=SCRAPE_TIMEOUT)
        try:
            with contextlib.closing(connection):
                with self.connecting:
                    began = time.monotonic()
                    connection.request("GET", "/metrics", headers=headers)
                response = connection.getresponse()
                body = response.read()
        except (OSError, http.client.HTTPException) as error:
            if daemon in self._killed:
                return None
            raise Violation(f"a scrape was not answered: {error!r}") from None
        self.scrapes += 1
        self.slowest_scrape = max(self.slowest_scrape, time.monotonic() - began)
        if response.status != 200:
            raise Violation(f"a scrape got status {response.status}")
        try:
            return Page((gzip.decompress(body) if wants_gzip else body).decode(), bool(wants_openmetrics))
        except (ValueError, OSError, EOFError) as error:
            raise Violation(f"a page does not parse: {error!r}") from None
