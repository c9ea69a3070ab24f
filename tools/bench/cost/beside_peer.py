"""Measures the exporter and the peer, nvitop-exporter, while both run on the same GPUs."""

import random
import re
import statistics
import time
from collections.abc import Iterator

from tests.support import processes
from tests.support.daemon_process import get, until
from tools.bench.cost import nodes, peer
from tools.bench.cost.measure import Row, Subject, scrape_rows
from tools.bench.cost.nodes import Node

POLL_INTERVAL, SCRAPE_INTERVAL, PROBE_INTERVAL = 5, 15, 300
FLAGS = (f"--poll.interval={POLL_INTERVAL}", f"--probe.interval={PROBE_INTERVAL}")
SCRAPES_FOR_CPU, SCRAPES_AFTER_POLLS, SCRAPES_IN_A_ROW = 3, 8, 500
HEALTH_CHECKS, XIDS, STARTS = 7, 8, 5


def _scrapes(subjects: tuple[Subject, Subject], count: int, gap: float) -> list[list[float]]:
    """Returns the scrape times of both exporters. They take turns, so that a change of load affects both."""
    times: list[list[float]] = [[], []]
    began = time.monotonic()
    for done in range(1, count + 1):
        for place, subject in enumerate(subjects):
            # Wait before each scrape. Otherwise the second exporter would profit from an awake processor and warm
            # caches.
            if gap:
                time.sleep(max(0, began + (done - 0.5 + place / 2) * gap - time.monotonic()))
            times[place].append(subject.scrape_ms())
    return times


def _health_checks_after_rest(exporter: Subject) -> Iterator[float]:
    """Yields the time of a trivial request after a pause. No scrape after a pause can be faster than this."""
    for _ in range(HEALTH_CHECKS):
        time.sleep(POLL_INTERVAL / 2)
        yield exporter.health_check_ms()


def _wait_for_first_probes(exporter: Subject) -> None:
    no_probe_since = time.monotonic()

    def have_probes_ended() -> bool:
        nonlocal no_probe_since
        if len(processes.children(exporter.pid)) > 1:
            no_probe_since = time.monotonic()
        return time.monotonic() - no_probe_since > 2

    until(have_probes_ended, "the first probes to end", within=PROBE_INTERVAL / 2)


def _xid_seconds(node: Node, exporter: Subject) -> Iterator[float]:
    """Logs several Xids, and yields the seconds until each shows in /metrics."""
    address = next(sample.labels["pci_bus_id"] for sample in exporter.samples() if sample.name == "gpu_info")
    for count in range(1, XIDS + 1):
        time.sleep(random.Random(count).uniform(0, 0.5))  # Each Xid comes at a different point of the exporter's cycle.
        began = time.monotonic()
        with node.kmsg.open("a") as log:
            log.write(f"4,{count},{int(began * 1e6)},-;NVRM: Xid (PCI:{address[:-2]}): 13, pid=1, name=bench\n")
        # A regular expression is used, because parsing the whole page would add to the measured time.
        counted = re.compile(rb'^gpu_xid_errors_total{.*xid="13".*} %d(\.0)?$' % count, re.MULTILINE)
        until(lambda: counted.search(get(exporter.port, "/metrics")[1]), "the Xid")  # noqa: B023
        yield time.monotonic() - began
    node.kmsg.write_text("")


def _start_seconds(node: Node) -> float:
    began = time.monotonic()
    with node.exporter(*FLAGS):
        return time.monotonic() - began


def _scrapes_while_hung(node: Node) -> list[float]:
    """Returns scrape times while the driver hangs.

    This uses the simulator, since a real driver can't be made to hang.
    """
    simulator = nodes.busy(node.folder.with_name("hung"), 8)
    with nodes.on(simulator).exporter("--poll.interval=1", "--poll.timeout=2", "--probe.interval=0") as exporter:
        simulator.fail(None, nvml="hang")
        until(lambda: len(exporter.values("gpu_condition", reason="driver_hung")) == 8, "the hang", every=0.3)
        return [exporter.scrape_ms() for _ in range(SCRAPES_IN_A_ROW)]


def rows(node: Node) -> Iterator[Row]:
    with (
        peer.running(POLL_INTERVAL, node.environment, node.folder / "peer.log") as peer_exporter,
        node.exporter(*FLAGS) as exporter,
    ):
        both = (exporter, peer_exporter)
        _wait_for_first_probes(exporter)
        probes = 100 * processes.ended_children_cpu_seconds(exporter.pid) / PROBE_INTERVAL
        yield Row("GPUs", len(exporter.values("gpu_info")))
        yield Row("GPUs with a job", sum(map(bool, exporter.values("gpu_processes"))))
        yield Row("series", *(len(subject.samples()) for subject in both))

        _scrapes(both, 1, 0)
        before, began = [subject.cpu_seconds() for subject in both], time.monotonic()
        rare = _scrapes(both, SCRAPES_FOR_CPU, SCRAPE_INTERVAL)
        seconds = time.monotonic() - began
        cpu = [100 * (subject.cpu_seconds() - was) / seconds for subject, was in zip(both, before, strict=True)]
        yield Row("CPU between rounds of probes (% of a core)", cpu[0], cpu[1], cpu[1] / 3)
        yield Row("CPU with a round every 5 minutes (% of a core)", cpu[0] + probes, cpu[1], cpu[1] / 3)

        # These scrapes are more than one poll interval apart, so each is the first scrape after a poll.
        first = _scrapes(both, SCRAPES_AFTER_POLLS, POLL_INTERVAL + 0.3)
        in_a_row = _scrapes(both, SCRAPES_IN_A_ROW, 0)
        yield from scrape_rows("scrape", *in_a_row)
        yield from scrape_rows("first scrape after a poll", rare[0] + first[0], rare[1] + first[1])
        yield Row("/-/healthy after a pause, median (ms)", statistics.median(_health_checks_after_rest(exporter)))
        yield Row("memory (MiB PSS)", exporter.pss_mib(), peer_exporter.pss_mib(), 50)
        yield Row(f"Xid to /metrics, worst of {XIDS} (s)", max(_xid_seconds(node, exporter)), target=1)
    yield from scrape_rows("scrape with the driver hung *", _scrapes_while_hung(node), in_a_row[1])
    starts = [_start_seconds(node) for _ in range(STARTS)]
    yield Row("start to first verdict, median (s)", statistics.median(starts), target=1)
