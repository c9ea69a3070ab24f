"""Runs the daemon on loopback, and holds the step `daemon`, which scrapes the daemon and times its probes."""

from __future__ import annotations

import contextlib
import http.client
import json
import math
import re
import statistics
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from gpu_health.children.channel import WORKER_NAME
from gpu_health.model.facts import MIB
from tools.realcard import process_memory, status
from tools.realcard.results import read_capped
from tools.realcard.session import Failed, Session, wait_for

# These intervals are shorter than the defaults, so that a change shows within seconds.
FAST_FLAGS = ("--poll.interval=500ms", "--probe.interval=1s", "--probe.settle=2s")


class Daemon:
    """A running daemon. The constructor returns once the daemon's first poll has ended."""

    def __init__(
        self, session: Session, *flags: str, calls: Path | None = None, variables: Mapping[str, str] = {}
    ) -> None:
        began = time.monotonic()
        command = session.exporter("--web.listen-address=127.0.0.1:0", *flags, calls=calls)
        self._process, *logs = session.start(command, variables)

        def announced() -> re.Match[str] | None:
            if self._process.poll() is not None:
                raise Failed(f"the daemon ended with status {self._process.returncode}")
            return re.search(r"http://(127\.0\.0\.1:\d+)/", "".join(map(read_capped, logs)))

        found = wait_for(announced, math.inf)  # The time limit of the step ends this wait and the next.
        assert found
        self.address = found[1]
        wait_for(lambda: self.get("/-/ready")[0] == 200, math.inf)
        self.seconds_to_ready = time.monotonic() - began

    def get(self, path: str) -> tuple[int, str]:
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=10)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def status(self) -> status.Document:
        return dict(json.loads(self.get("/status.json")[1]))

    def memory(self) -> dict[str, int]:
        """Returns the bytes (PSS) that the serving process and its NVML worker use."""
        sizes = {"serving": process_memory.size(self._process.pid, "Pss")}
        workers = process_memory.children(self._process.pid, WORKER_NAME)
        return sizes | {"worker": sum(process_memory.size(pid, "Pss") for pid in workers)}

    def stop(self) -> float:
        """Stops the daemon, and returns the seconds that stopping took."""
        began = time.monotonic()
        self._process.terminate()
        if exit_status := self._process.wait():
            raise Failed(f"the daemon ended with status {exit_status}")
        return time.monotonic() - began


def _time_probes(daemon: Daemon, count: int, seconds: float) -> list[dict[str, float]]:
    """Waits for `count` probes to pass, and returns the seconds that each spent in each phase."""
    timed: list[dict[str, float]] = []

    def enough() -> bool:
        probes = [target["probe"] or {} for target in status.targets(daemon.status()).values()]
        for probe in probes:
            if probe.get("success") and "verify" in probe["seconds"] and probe["seconds"] not in timed:
                timed.append(probe["seconds"])
        return len(timed) >= count or all(probe.get("skipped") in ("in_use", "exclusive") for probe in probes)

    wait_for(enough, seconds)
    return timed


def try_daemon(session: Session) -> None:
    """Starts the daemon, times its probes, requests its pages, and stops it."""
    daemon = Daemon(session, *FAST_FLAGS)
    notes, lines = session.notes, session.lines
    notes["seconds_to_ready"] = daemon.seconds_to_ready
    notes["probes"] = probes = _time_probes(daemon, 2 if session.quick else 10, 25)
    notes["status"] = document = daemon.status()
    began = time.monotonic()
    session.results.metrics = daemon.get("/metrics")[1]
    notes["scrape_seconds"] = time.monotonic() - began
    notes["routes"] = {path: daemon.get(path)[0] for path in ("/", "/metrics", "/-/healthy")}
    check = session.run([sys.executable, "-m", "gpu_health", "check", f"--url=http://{daemon.address}"])
    notes["check_url_status"] = check.status
    lines.append(status.verdicts(document))
    lines += [f"source {name}: {source}" for name, source in document["sources"].items() if not source["up"]]
    lines.append(f"{len(probes)} probes timed")
    for phase in probes[0] if probes else ():
        times = [1000 * probe[phase] for probe in probes]
        lines.append(f"  {phase:8} median {statistics.median(times):7.1f} ms, longest {max(times):7.1f} ms")
    notes["memory_bytes"] = memory = daemon.memory()
    lines.append("memory (PSS): " + ", ".join(f"{name} {size / MIB:.1f} MiB" for name, size in memory.items()))
    notes["seconds_to_stop"] = daemon.stop()
    lines.append(
        f"ready in {daemon.seconds_to_ready:.1f} s, a scrape in {1000 * notes['scrape_seconds']:.1f} ms, "
        f"stopped in {notes['seconds_to_stop']:.1f} s"
    )
    if set(notes["routes"].values()) != {200} or check.status:
        raise Failed(f"check --url gave exit status {check.status}, and the pages gave {notes['routes']}")
