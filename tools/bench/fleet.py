"""Times the rules and the fleet dashboard on a synthetic fleet in a real Prometheus. `make bench-fleet` runs this.

The exit status is 1 if the rules or the dashboard exceed their budgets. docs/scale.md has the method and the latest
figures.
"""

import argparse
import json
import math
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tests.support.daemon_process import ROOT, get, until
from tools.bench import fleet_nodes, fleet_queries
from tools.bench.fleet_prometheus import Prometheus, Series
from tools.bench.fleet_queries import LEAST_HISTORY, RANGE, STEP, Query

RULES_BUDGET = 2.0  # seconds for all groups together
PANEL_BUDGET = 1.0  # seconds for each query
REPEATS = 5
NODES_A_SECOND = 125  # This sets the evaluation interval, so that each timed evaluation ends well before the next.
EVALUATION_INTERVAL = 30  # seconds, as in prometheus/prometheus.yml


def main() -> int:
    parser = argparse.ArgumentParser(description="Time the rules and the fleet dashboard on a synthetic fleet.")
    parser.add_argument(
        "--nodes", type=int, default=1000, help="the number of nodes, with 8 GPUs each (default: %(default)s)"
    )
    parser.add_argument(
        "--prometheus", default="prometheus", help="the Prometheus program, from .tools/bin or the PATH"
    )
    arguments = parser.parse_args()
    places = os.pathsep.join([str(ROOT / ".tools/bin"), os.environ.get("PATH", "")])
    if not (program := shutil.which(arguments.prometheus, path=places)):
        parser.error(f"{arguments.prometheus} is not installed; .ci/tools prometheus installs it")
    if arguments.nodes < 1:
        parser.error("--nodes must be at least 1")

    with tempfile.TemporaryDirectory() as folder, Prometheus(program, Path(folder)) as server:
        server.wait()
        end = int(time.time()) + fleet_nodes.LEAD
        load(server, Path(folder), arguments.nodes, end)
        rules = time_rules(server, Path(folder), math.ceil(arguments.nodes / NODES_A_SECOND))
        panels = time_panels(server, Path(folder))
        if time.time() > end:
            raise SystemExit("the benchmark ran past the last sample's time, so the measured times are too low")
        [memory] = re.findall(r"(?m)^process_resident_memory_bytes (.*)", get(server.port, "/metrics")[1].decode())
        print(f"\nPrometheus uses {float(memory) / 2**30:.1f} GiB; load average {os.getloadavg()[0]:.1f}")
    print(f"All rule groups: {rules:.2f} s of {RULES_BUDGET} s")
    print(f"Slowest panel: {panels:.2f} s of {PANEL_BUDGET} s")
    return int(rules > RULES_BUDGET or panels > PANEL_BUDGET)


def load(server: Prometheus, folder: Path, nodes: int, end: int) -> None:
    """Fills Prometheus with the series of the whole fleet."""
    healthy, sick = fleet_nodes.healthy(folder / "healthy"), fleet_nodes.sick(folder / "sick")
    for name, scrape in {"healthy": healthy, "sick": sick}.items():
        print(f"A {name} node: {len(scrape.samples)} series, {scrape.size / 1024:.0f} KiB")
    history = fleet_queries.history()
    samples = server.write(fleet_nodes.series(nodes, healthy, sick, history, end))
    samples += backfill(server, history)
    version = server.api("status/buildinfo")["version"]
    series_count = server.api("status/tsdb")["headStats"]["numSeries"]
    print(f"Prometheus {version}: {nodes:,} nodes, {series_count:,} series, {samples:,} samples", flush=True)


def backfill(server: Prometheus, history: Mapping[str, int]) -> int:
    """Writes past samples for the recording rules, and returns the number of samples.

    A recorded series that a query reads over a time window gets samples for that window. Any other recorded series gets
    one sample, for the rules that depend on it.
    """
    samples, now = 0, int(time.time())
    for rule in fleet_queries.rules():
        if name := rule.get("record"):
            depth = history.get(name, 0)
            times = range(now - depth if depth > LEAST_HISTORY else now, now + 1, EVALUATION_INTERVAL)
            if "onset" in name:  # An onset series marks a single moment.
                times = times[:1]
            labels = {"__name__": name, **rule.get("labels", {})}
            found = server.api("query", query=rule["expr"])["result"]
            samples += server.write(Series(each["metric"] | labels, float(each["value"][1]), times) for each in found)
    return samples


def time_rules(server: Prometheus, folder: Path, interval: int) -> float:
    """Returns the median time to evaluate all rules, as Prometheus reports it, including templates and storage.

    The rules run as one group. On a machine with few cores, groups that overlap would count each other's time.
    """
    members = [(name, rule) for name, rules in fleet_queries.groups().items() for rule in rules]
    path = folder / "all.rules.yml"
    path.write_text(json.dumps({"groups": [{"name": "all", "rules": [rule for _, rule in members]}]}))
    server.configure({"global": {"evaluation_interval": f"{interval}s"}, "rule_files": [str(path)]})
    runs: dict[str, Any] = {}

    def evaluated() -> bool:
        time.sleep(interval / 8)  # Listing the rules costs Prometheus time too, so it is done rarely.
        for group in server.api("rules")["groups"]:
            if group["evaluationTime"]:
                runs.setdefault(group["lastEvaluation"], group)
        return len(runs) > REPEATS

    until(evaluated, "the rules", within=120, every=0.2)
    by_group: dict[str, list[float]] = defaultdict(lambda: [0.0] * REPEATS)
    by_rule: dict[str, list[float]] = defaultdict(lambda: [0.0] * REPEATS)
    # The first run is left out, because it lacks the results that later rules record.
    measured = list(runs.values())[1:]
    for number, run in enumerate(measured):
        for (group, _), rule in zip(members, run["rules"], strict=True):
            if rule["health"] != "ok":
                raise SystemExit(f"{rule['name']} failed: {rule.get('lastError')}")
            by_group[group][number] += rule["evaluationTime"]
            by_rule[f"{rule['name']} {rule.get('labels', {}).get('reason', '')}"][number] += rule["evaluationTime"]
    together: list[float] = [run["evaluationTime"] for run in measured]
    alerts = len(server.api("alerts")["alerts"])
    report(f"Rule groups, with {alerts:,} alerts", {"together": together, **by_group})
    report("Slowest rules", by_rule, most=10)
    shares = {name: EVALUATION_INTERVAL / seconds for name, seconds in fleet_queries.own_intervals().items()}
    usual = sum(statistics.median(times) * shares.get(name, 1) for name, times in by_group.items())
    print(f"\nWith each group at its own interval, the rules take {usual:.2f} s of every {EVALUATION_INTERVAL} s")
    return statistics.median(together)


def time_panels(server: Prometheus, folder: Path) -> float:
    """Returns the median time of the slowest panel query, as a client sees it while the rules run as usual."""
    path = folder / "groups.rules.yml"
    groups = [{"name": name, "rules": rules} for name, rules in fleet_queries.groups().items()]
    path.write_text(json.dumps({"groups": groups}))
    server.configure({"global": {"evaluation_interval": f"{EVALUATION_INTERVAL}s"}, "rule_files": [str(path)]})
    times: dict[str, list[float]] = defaultdict(list)
    for query in fleet_queries.panels() * REPEATS:
        start = time.perf_counter()
        answers = ask(server, query)
        times[f"{query.title} ({answers} series)"].append(time.perf_counter() - start)
    report(f"Fleet panels over {RANGE // 3600} h", times)
    return max(statistics.median(each) for each in times.values())


def ask(server: Prometheus, query: Query) -> int:
    """Runs a panel's query, and returns the number of series in the answer."""
    now = int(time.time())
    span = {} if query.instant else {"start": now - RANGE, "end": now, "step": STEP}
    return len(server.api("query_range" if span else "query", query=query.expression, **span)["result"])


def report(title: str, times: Mapping[str, list[float]], most: int | None = None) -> None:
    print(f"\n{title:<50}    best  median   worst")
    for name, each in sorted(times.items(), key=lambda pair: -statistics.median(pair[1]))[:most]:
        print(f"  {name:<48} {min(each):5.3f} s {statistics.median(each):5.3f} s {max(each):5.3f} s", flush=True)


if __name__ == "__main__":
    sys.exit(main())
