"""Serves the controller's own metrics, and its health routes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpu_health import __version__
from gpu_health.kubernetes.controller import Controller
from gpu_health.kubernetes.record import Record
from gpu_health.web.messages import Request, Response

# The labels and the help text of each metric. Tests compare the docs and the alerts with this table.
METRICS = {
    "gpu_controller_build_info": ("version dry_run", "Always 1. The labels give the version and the mode."),
    "gpu_controller_api_up": ("", "1 while the nodes, pods and DaemonSets are all being watched."),
    "gpu_controller_api_writes_total": ("kind", "Writes sent to the API server: condition, taint, event or ledger."),
    "gpu_controller_failing_nodes": ("", "Nodes whose last update was refused or got no answer."),
    "gpu_controller_exporters": ("state", "Exporter pods that are answering or silent."),
    "gpu_controller_nodes": ("status", "Nodes by the status of their condition: True, False or Unknown."),
    "gpu_controller_gpu_nodes": ("", "Nodes on which a GPU has been seen. The limit is a share of these."),
    "gpu_controller_taint_limit": ("", "The most nodes that may be tainted. Absent while tainting is off."),
    "gpu_controller_tainted_nodes": ("", "Nodes that count towards the limit."),
    "gpu_controller_node_taint": (
        "node state",
        "1 for a node whose state is tainted, needs_admin, suspended, withheld (by the limit) or overruled.",
    ),
    "gpu_controller_intolerant_daemonsets": ("", "Repairing DaemonSets that don't tolerate the taint."),
}

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_Sample = tuple[str, tuple[str, ...], float]


def _taint_state(record: Record) -> str:
    if taint := record.taint:
        waits_for_admin = taint.needs_admin and not record.faults
        return "suspended" if taint.suspended_for else "needs_admin" if waits_for_admin else "tainted"
    return "withheld" if record.withheld else "overruled" if record.overruled else ""


def _samples(controller: Controller) -> Iterator[_Sample]:
    cluster, options = controller.cluster, controller.cluster.options
    yield "gpu_controller_build_info", (__version__, str(options.dry_run).lower()), 1
    yield "gpu_controller_api_up", (), all(cache.is_current for cache in cluster.caches)
    yield from (("gpu_controller_api_writes_total", (kind,), count) for kind, count in cluster.api.writes.items())
    if not controller.is_ready:
        return
    managed = [
        (cluster.nodes.by_uid[uid], each) for uid, each in controller.reconcilers.items() if uid in cluster.nodes.by_uid
    ]
    silent = Counter(reconciler.poller.is_silent for node, reconciler in managed if node.name in cluster.exporter_pods)
    statuses, count = Counter(node.condition.status for node, _ in managed if node.condition), cluster.count_taints()
    yield "gpu_controller_failing_nodes", (), sum(bool(reconciler.error) for _, reconciler in managed)
    yield "gpu_controller_exporters", ("answering",), silent[False]
    yield "gpu_controller_exporters", ("silent",), silent[True]
    yield from (("gpu_controller_nodes", (status,), statuses[status]) for status in ("True", "False", "Unknown"))
    yield "gpu_controller_gpu_nodes", (), count.gpu_nodes
    yield "gpu_controller_tainted_nodes", (), len(count.tainted)
    if options.taint_policy.enabled:
        yield "gpu_controller_taint_limit", (), count.limit
        yield "gpu_controller_intolerant_daemonsets", (), len(cluster.intolerant_repairers)
    for node, _ in managed:
        if node.record and (state := _taint_state(node.record)):
            yield "gpu_controller_node_taint", (node.name, state), 1


class Routes(Collector):
    def __init__(self, controller: Controller) -> None:
        self._controller, self._registry = controller, CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def collect(self) -> Iterator[Metric]:
        families = {
            name: (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
                name, help, labels=labels.split()
            )
            for name, (labels, help) in METRICS.items()
        }
        for name, values, value in _samples(self._controller):
            families[name].add_metric(values, value)
        yield from families.values()

    async def answer(self, request: Request) -> Response:
        if request.method not in ("GET", "HEAD"):
            return Response(405, b"This server is read-only.\n", headers=(("Allow", "GET, HEAD"),))
        if request.path == "/metrics":
            return Response(200, generate_latest(self._registry), _CONTENT_TYPE)
        if request.path == "/-/healthy":
            return Response(200, b"Healthy.\n")
        if request.path == "/-/ready":
            is_ready = self._controller.is_ready
            return (
                Response(200, b"Ready.\n")
                if is_ready
                else Response(503, b"The controller has not read the cluster yet.\n")
            )
        return Response(404, b"Not found. Try /metrics.\n")
