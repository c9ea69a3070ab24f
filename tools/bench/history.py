"""Measures the daemon with a full history: query times, a storm of Xids, and memory. Exits 1 if a target is missed."""

import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from gpu_health.config.settings import Settings
from gpu_health.history import database, reader, writer
from gpu_health.history.entries import Batch, JobStay
from gpu_health.history.findings import xid_entry
from gpu_health.history.query import Query
from gpu_health.model.facts import Identity, Owner
from gpu_health.simulator.node import SimulatedNode
from tests.support.daemon_process import get, paths_of, until
from tools.bench.cost import nodes
from tools.bench.cost.measure import Row, Subject, quantile

STORM, RUNS = 100_000, 5
_BATCH, _DAYS = 5000, 90
_QUERY_MS, _MEMORY_MIB = 300, 50
_SCRAPE_MS = 50  # A scrape that takes longer than this was blocked by something.
_QUERIES = {
    "by job": "job=7777",
    "by card": "gpus=3",
    "by 256 GPUs, 255 unknown": f"gpus=3,{','.join(map(str, range(8, 263)))}",
    "of everything": "limit=1000",
}
_EXPORT_MIB = 100


def _fill(simulator: SimulatedNode, path: Path) -> int:
    """Adds entries until the default size limit drops the oldest. Returns how many entries the history holds."""
    settings, pick, written = Settings(), random.Random(1), 0
    bounds = writer.HistoryLimits(settings.history_max_age, settings.history_max_size)
    cards = [Identity(gpu["address"], gpu["slot"], gpu["uuid"], serial=gpu["serial"]) for gpu in simulator.gpus]
    began = time.time() - _DAYS * 86400
    path.parent.mkdir()
    while True:
        entries = []
        for number in range(written, written + _BATCH):
            slot, owners = pick.randrange(len(cards)), (Owner(str(number // 4)),)
            entry = xid_entry(13, "application", began + 50 * number, cards[slot], False, owners)
            entries.append((f"{number:016x}", replace(entry, pid=4242, line=simulator.xid_line(slot, 13))))
        stays = [
            JobStay(f"{job}", Owner(str(job)), "", began + 200 * job, began + 200 * job + 199)
            for job in range(written // 4, (written + _BATCH) // 4)
        ]
        written += _BATCH
        with database.writing(path) as db:
            writer.write(db, Batch("earlier", entries, stays=stays), 0, bounds)
            if (kept := db.execute("SELECT count(*) FROM events").fetchone()[0]) < written:
                return int(kept)


def _median_ms(work: Callable[[], object]) -> float:
    def timed() -> float:
        time.sleep(0.3)  # The daemon waits a moment after each query before it serves the next.
        began = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - began)

    return statistics.median(timed() for _ in range(RUNS))


def _ask(exporter: Subject, parameters: str) -> None:
    status, body = get(exporter.port, f"/history.json?{parameters}")
    if status != 200 or b'"xid": 13' not in body:
        raise RuntimeError(f"/history.json?{parameters} gave {status}: {body[:200]!r}")


def _storm(simulator: SimulatedNode, exporter: Subject, path: Path) -> Iterator[Row]:
    """Logs many identical Xids at once, and measures the scrapes while the daemon stores them."""

    def stored() -> list[int]:
        with database.reading(path) as db:
            document = reader.read(db, Query(since=began_unix), names=True, now_gap=None, unix=time.time())
        return [event["count"] for event in document["events"] if event["xid"] == 31]

    began_unix, scrapes = time.time() - 1, []
    simulator.log(*[simulator.xid_line(0, 31)] * STORM)
    began = time.monotonic()
    while exporter.values("gpu_xid_errors_total", xid="31") != [STORM]:
        for _ in range(20):
            scrapes.append(exporter.scrape_ms())
            time.sleep(0.005)
    until(lambda: sum(stored()) == STORM, "the storm to be stored")
    yield Row(f"a storm of {STORM:,} Xids: until it is stored (s)", time.monotonic() - began)
    yield Row("  database rows for the storm", len(stored()), target=1)
    yield Row("  scrape meanwhile, median (ms)", statistics.median(scrapes))
    yield Row("  scrape meanwhile, p99 (ms)", quantile(scrapes, 0.99))
    yield Row(f"  scrape meanwhile, worst of {len(scrapes)} (ms)", max(scrapes), target=_SCRAPE_MS)


def _export(command: list[str]) -> tuple[float, float]:
    """Runs the command, and returns its seconds and the most memory that it had when it printed something."""
    began, peak_kib = time.monotonic(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        while process.stdout.read(2**20):
            peak = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak_kib = int(peak[1]) if peak else peak_kib
    if process.returncode:
        raise RuntimeError(f"the export ended with status {process.returncode}")
    return time.monotonic() - began, peak_kib / 1024


def rows(folder: Path) -> Iterator[Row]:
    simulator = nodes.busy(folder / "history", 8)
    path = simulator.folder / "state" / database.FILE_NAME
    yield Row("a full history: entries", _fill(simulator, path))
    yield Row("  size (MiB)", path.stat().st_size / 2**20, target=50)
    with nodes.on(simulator).exporter("--probe.interval=0") as exporter:
        yield Row("  scrape, median (ms)", statistics.median(exporter.scrape_ms() for _ in range(200)))
        yield Row("  memory (MiB PSS)", exporter.pss_mib(), target=_MEMORY_MIB)
        for name, parameters in _QUERIES.items():
            took = _median_ms(lambda: _ask(exporter, parameters))  # noqa: B023
            yield Row(f"  a query {name}, over HTTP (ms)", took, target=_QUERY_MS)
        yield from _storm(simulator, exporter, path)
        yield Row("  memory after the queries and the storm (MiB PSS)", exporter.pss_mib(), target=_MEMORY_MIB)
    command = [sys.executable, "-m", "gpu_health", "history", "--job=7777", *paths_of(simulator)]
    took = _median_ms(lambda: subprocess.run(command, check=True, capture_output=True))
    yield Row("history --job, from its start to its exit (ms)", took, target=_QUERY_MS)
    for form in ("json", "text"):
        seconds, mib = _export([*command[:4], "--limit=1000000", f"--format={form}", *paths_of(simulator)])
        yield Row(f"the whole history as {form} (s)", seconds)
        yield Row("  peak memory (MiB)", mib, target=_EXPORT_MIB)


def main() -> int:
    print(f"On the simulator, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}.")
    missed = 0
    with tempfile.TemporaryDirectory(prefix="history-") as name:
        for row in rows(Path(name)):
            target = "" if row.target is None else f"  target {row.target:g}{', missed' * row.missed}"
            print(f"{row.name:52}{round(row.value, 2):>10g}{target}", flush=True)
            missed += row.missed
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
