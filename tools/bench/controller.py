"""Measures the Kubernetes controller, and exits 1 if it exceeds a budget. `make bench-controller` runs this.

The controller runs with the chart's arguments and RBAC against a real API server. Each node is an address in
127.0.0.0/8 that replays the real daemon's answers for eight simulated GPUs. The benchmark needs the same programs as
`make test-heavy`.
"""

import argparse
import importlib
import json
import re
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tests.support.daemon_process import ROOT, until
from tests.support.processes import cpu_seconds, peak_rss_mib

BUDGET_SECONDS, BUDGET_MIB = 20.0, 150.0
MAX_NODES = 2000
SILENT_ONE_IN, FAULTS, QUIET_FOR = 10, 20, 30
_TIMEOUT = 900.0
_WRITES = re.compile(r'(?m)^apiserver_request_total\{(?=.*verb="(?:POST|PUT|PATCH|APPLY|DELETE)")(.*)\} (\S+)$')
_CONTROLLER_RESOURCES = re.compile(r'resource="(nodes|events|configmaps)"')


def large_node_fields(place: int) -> dict[str, Any]:
    """Returns the fields that make a real GPU's Node object large: feature labels, and a list of 50 images."""
    features = {f"feature.node.kubernetes.io/cpu-cpuid.FEATURE{each}": "true" for each in range(110)}
    gpus = {f"nvidia.com/gpu.property-{each}": "NVIDIA-H100-80GB-HBM3" for each in range(40)}
    images = [
        {"names": [f"registry.example/team/image-{each}@sha256:{place * 50 + each:064x}", f"registry.example/i:{each}"]}
        for each in range(50)
    ]
    return {
        "labels": features | gpus | {"kubernetes.io/hostname": f"gpu-{place}"},
        "annotations": {"nfd.node.kubernetes.io/feature-labels": ",".join(name.partition("/")[2] for name in features)},
        "status": {"images": images},
    }


def writes(site: Any) -> float:
    """Returns the API server's count of writes to the kinds of object that the controller may write."""
    found = _WRITES.findall(site.cluster.call("/metrics").decode())
    return sum(float(count) for labels, count in found if _CONTROLLER_RESOURCES.search(labels))


def times_to_taint(site: Any, names: Sequence[str], fail: Callable[[str], None], taint: Any) -> list[float]:
    """Makes each node fail, and returns the seconds until each was tainted.

    Two nodes fail each second, so that faults begin at every point of the controller's cycle.
    """
    began: dict[str, float] = {}
    took: dict[str, float] = {}

    def are_all_tainted() -> bool:
        if len(began) < len(names) and time.monotonic() - max(began.values(), default=0) >= 0.5:
            fail(name := names[len(began)])
            began[name] = time.monotonic()
        for name in began.keys() - took.keys():
            if taint in site.taints(name):
                took[name] = time.monotonic() - began[name]
        return len(took) == len(names)

    until(are_all_tainted, "the taints", _TIMEOUT, every=0.5)
    return list(took.values())


def populate(site: Any, count: int) -> None:
    """Installs the chart, and adds the nodes with their exporter pods.

    The pods are made here, because Kubernetes's DaemonSet controller would check every node again for each new node.
    """
    site.install(taint={"enabled": True})
    (daemons,) = site.cluster.items(f"/apis/apps/v1/namespaces/{site.namespace}/daemonsets")
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "controller": True}
    owner |= {key: daemons["metadata"][key] for key in ("name", "uid")}
    template = daemons["spec"]["template"]

    def add(place: int) -> None:
        site.add_node(name := f"gpu-{place}", **large_node_fields(place))
        metadata = template["metadata"] | {"ownerReferences": [owner], "name": name}
        site.cluster.call(site.pods, "POST", {"metadata": metadata, "spec": template["spec"] | {"nodeName": name}})
        site.run_pod(name, site.addresses[name])

    account = f"/api/v1/namespaces/{site.namespace}/serviceaccounts/default"
    until(lambda: site.cluster.has(account), "the pods' service account", _TIMEOUT)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(count)))


def measure(rig: Any, site: Any) -> bool:
    """Runs the controller and prints the measurements. Returns whether the controller stayed within its budgets."""
    names, count = list(site.addresses), len(site.addresses)
    answers = rig.recorded_answers(site.folder / "recorded", gpus=8)
    replayers = site.replay(answers)
    sizes = [len(json.dumps(each)) / 1024 for each in (site.node(names[0]), answers["well"]["/status.json"])]
    print(f"{count} nodes, each with a Node of {sizes[0]:.0f} KiB and a status of {sizes[1]:.0f} KiB")

    def set_state(state: str, *names: str) -> None:
        replayers.states.update({site.addresses[name]: state for name in names})

    def wait_for(number: int, metric: str, **labels: str) -> None:
        until(lambda: rig.metric(controller, metric, **labels) == number, f"{number} of {metric}", _TIMEOUT, every=1)

    began, controller = time.monotonic(), site.start_controller()
    pid = controller.process.pid
    wait_for(count, "gpu_controller_nodes", status="False")
    print(f"every node has its condition after {time.monotonic() - began:.0f} s")

    writes_before, cpu_before = writes(site), cpu_seconds(pid)
    time.sleep(QUIET_FOR)
    idle_writes, cpu = writes(site) - writes_before, (cpu_seconds(pid) - cpu_before) / QUIET_FOR
    print(f"while nothing changes for {QUIET_FOR} s: {idle_writes:.0f} writes, {cpu:.0%} of a core")

    limit = max(1, count // 10)
    silent = names[SILENT_ONE_IN - 1 :: SILENT_ONE_IN]
    set_state("silent", *silent)
    sick = [name for name in names if name not in silent][: min(FAULTS, limit)]
    seconds = times_to_taint(site, sick, lambda name: set_state("sick", name), rig.OURS)
    median, worst = statistics.median(seconds), max(seconds)
    print(f"to a taint, {len(sick)} faults, {len(silent)} silent exporters: median {median:.1f} s, worst {worst:.1f} s")
    if writes(site) == writes_before + idle_writes:
        sys.exit("the API server did not count the taints as writes, so the count of idle writes can't be trusted")

    began = time.monotonic()
    set_state("sick", *names)
    wait_for(limit, "gpu_controller_tainted_nodes")
    filled = time.monotonic() - began
    wait_for(count - limit, "gpu_controller_node_taint", state="withheld")
    print(f"a fault on every node: {(tainted := len(site.tainted()))} tainted, the last after {filled:.0f} s")
    print(f"peak resident memory: {(peak := peak_rss_mib(pid)):.0f} MiB")
    return (
        worst <= BUDGET_SECONDS and peak <= BUDGET_MIB * max(1, count / 1000) and not idle_writes and tainted == limit
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--nodes", type=int, default=1000, help=f"The number of nodes, at most {MAX_NODES}. Default: 1000."
    )
    count = parser.parse_args().nodes
    if not 1 <= count <= MAX_NODES:
        parser.error(f"--nodes: expected 1 to {MAX_NODES}")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each node needs a listening socket.
    # The benchmark uses the tests' control plane.
    sys.path += [str(ROOT / "tests/deploy"), str(ROOT / "tests/support")]
    cluster, rig = map(importlib.import_module, ("cluster", "controlled"))
    with (
        tempfile.TemporaryDirectory() as folder,
        cluster.control_plane(Path(folder), [rig.NO_KUBELETS], places_pods=False) as plane,
        rig.Site(plane, "bench", Path(folder)) as site,
    ):
        began = time.monotonic()
        populate(site, count)
        print(f"the cluster is filled after {time.monotonic() - began:.0f} s")
        return int(not measure(rig, site))


if __name__ == "__main__":
    sys.exit(main())
