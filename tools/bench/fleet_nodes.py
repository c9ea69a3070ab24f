"""Builds a synthetic fleet by copying scrapes of the real exporter on one healthy and one faulty simulated node."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from gpu_health.simulator.node import SimulatedNode
from tests.support.daemon_process import Daemon, get, paths_of, until
from tools.bench.fleet_prometheus import Series

SCRAPE_INTERVAL = 15  # seconds, as in prometheus/prometheus.yml
# The samples reach this many seconds into the future, so that they stay current during the benchmark.
LEAD = 300
SICK_ONE_IN = 20
NAMESPACES = 40
JOB = 40001
# Prometheus adds these series to the series of each target.
SCRAPE_SERIES = (
    "up",
    "scrape_duration_seconds",
    "scrape_samples_post_metric_relabeling",
    "scrape_samples_scraped",
    "scrape_series_added",
)
# These metrics appear only some time after the daemon's start.
LATE = (
    "gpu_probe_success",
    "gpu_inforom_valid",
    "gpu_pcie_receive_bytes_per_second",
    "gpu_sm_activity_ratio",
)
CLOCKS = {"gpu_last_poll_timestamp_seconds", "gpu_exporter_snapshot_timestamp_seconds"}


class Scrape(NamedTuple):
    """The samples and the size of one scrape."""

    samples: list[tuple[dict[str, str], float]]
    size: int  # in bytes, uncompressed


def healthy(folder: Path) -> Scrape:
    """Returns a scrape of eight probed GPUs that all run a Slurm job, with one application Xid."""

    def work(node: SimulatedNode) -> None:
        for slot in range(8):
            node.run(slot, JOB, 60_000)
            node.read(slot, utilization=95, clock_events=0x4)
        node.xid(0, 13)

    return _scrape(folder, work, {"gpu_owner_processes": 8, "gpu_xid_errors_total": 1})


def sick(folder: Path) -> Scrape:
    """Returns a scrape of five GPUs that raise an alert, one GPU with seven MIG instances, and two idle GPUs."""

    def fail(node: SimulatedNode) -> None:
        node.set(0, mode="exclusive_process", processes=[(JOB, 1800, None)])
        node.set(1, mode="prohibited")
        node.fail(2, cuCtxCreate=46)
        node.xid(3, 79)
        node.read(4, ecc_uncorrected=2, remap_pending=1)
        node.set(5, mig=True, instances=7)

    return _scrape(folder, fail, {"gpu_condition": 7, "gpu_mig_sm_activity_ratio": 7})


def series(
    nodes: int, healthy_scrape: Scrape, sick_scrape: Scrape, history: Mapping[str, int], end: int
) -> Iterator[Series]:
    """Yields a copy of the series for each node.

    A metric that no query reads gets only one sample, which is enough to take its place in Prometheus's index.
    """
    for number in range(nodes):
        target = {"job": "gpu-health", "instance": f"node{number:04}:9723"}
        scrape = healthy_scrape if number % SICK_ONE_IN else sick_scrape
        # The simulated nodes have no kubelet to name their pods.
        namespace = {"__name__": "gpu_node_namespace_gpus", "pod_namespace": f"team{number % NAMESPACES}"}
        for labels, value in [
            *scrape.samples,
            (namespace, 8.0),
            *(({"__name__": name}, 1.0) for name in SCRAPE_SERIES),
        ]:
            name = labels["__name__"]
            own = {key: f"{labels[key][:-6]}{number:06}" for key in ("uuid", "serial") if labels.get(key)}
            if instance := labels.get("mig_uuid"):
                own["mig_uuid"] = f"MIG-{number:08}{instance[12:]}"
            if "demo" in labels:
                own["demo"] = "false"
            times = range(end - LEAD - history[name] if name in history else end, end + 1, SCRAPE_INTERVAL)
            yield Series(labels | own | target, None if name in CLOCKS else value, times)


def _scrape(folder: Path, change: Callable[[SimulatedNode], None], expected: Mapping[str, int]) -> Scrape:
    """Starts a daemon, changes its node, and returns the first scrape that has the expected numbers of series."""
    node = SimulatedNode(folder)
    node.process(JOB, "python", "0::/system.slice/slurmstepd.scope/job_4711/step_0/user/task_0")
    pace = ["--poll.interval=500ms", "--probe.interval=2s", "--probe.settle=500ms"]
    daemon = Daemon(["gpu_health.simulator", str(folder), *paths_of(node), *pace], folder / "exporter.log")

    def scrape_with(counts: Mapping[str, int]) -> Scrape | None:
        text = get(daemon.port, "/metrics")[1].decode()
        samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
        if any(sum(each.name == name for each in samples) < count for name, count in counts.items()):
            return None
        return Scrape([({"__name__": each.name, **each.labels}, each.value) for each in samples], len(text))

    try:
        until(lambda: scrape_with(dict.fromkeys(LATE, 8)), "the first probes and slow readings", every=0.2)
        change(node)
        return until(lambda: scrape_with(expected), "the exporter to see the changes", every=0.2)
    finally:
        daemon.kill()
