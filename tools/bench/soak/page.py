"""Parses a scrape as Prometheus would, without using any of the exporter's code."""

from collections import Counter
from typing import NamedTuple

from prometheus_client import parser
from prometheus_client.openmetrics import parser as openmetrics

Series = tuple[str, tuple[tuple[str, str], ...]]


class Violation(Exception):
    """Raised when the exporter does something that its manual rules out."""


class Seen(NamedTuple):
    """What the metrics say about one GPU."""

    verdict: str = "ready"  # the GPU's state, then the reasons of the GPU and the node in alphabetical order
    processes: int = 0
    instances: int = 0


class Page:
    """The samples of one scrape of /metrics."""

    def __init__(self, text: str, is_openmetrics: bool) -> None:
        parse = (openmetrics if is_openmetrics else parser).text_string_to_metric_families
        self._samples: dict[str, list[tuple[dict[str, str], float]]] = {}
        self.counters: dict[Series, float] = {}
        known: set[Series] = set()
        for family in parse(text):
            for name, labels, value, *_ in family.samples:
                series = (name, tuple(sorted(labels.items())))
                if series in known:
                    raise ValueError(f"{series} appears twice")
                known.add(series)
                self._samples.setdefault(name, []).append((labels, value))
                if family.type == "counter":
                    self.counters[series] = value

    def _matching(self, name: str, wanted: dict[str, str]) -> list[tuple[dict[str, str], float]]:
        return [each for each in self._samples.get(name, ()) if wanted.items() <= each[0].items()]

    def total(self, name: str, **labels: str) -> float:
        return sum(value for _, value in self._matching(name, labels))

    def label_values(self, name: str, label: str, **labels: str) -> set[str]:
        """Returns the values of this label on the matching series whose value is not 0."""
        return {each.get(label, "") for each, value in self._matching(name, labels) if value}

    @property
    def made_at(self) -> float:
        return self.total("gpu_exporter_snapshot_timestamp_seconds")

    def reasons(self, address: str) -> set[str]:
        """Returns the reasons of the GPU and the node.

        `fault_recurring` is left out, because it remains after a step's fault is repaired. The soak configures it as a
        notice.
        """
        own = self.label_values("gpu_condition", "reason", pci_bus_id=address) - {"fault_recurring"}
        return own | self.label_values("gpu_node_condition", "reason")

    def gpus(self) -> dict[str, Seen]:
        return {
            address: Seen(
                " ".join(
                    [*self.label_values("gpu_state", "state", pci_bus_id=address), *sorted(self.reasons(address))]
                ),
                int(self.total("gpu_processes", pci_bus_id=address)),
                int(self.total("gpu_mig_instances", pci_bus_id=address)),
            )
            for address in self.label_values("gpu_state", "pci_bus_id")
        }

    def xids(self) -> Counter[tuple[str, int]]:
        found: Counter[tuple[str, int]] = Counter()
        for labels, value in self._matching("gpu_xid_errors_total", {}):
            found[labels["pci_bus_id"], int(labels["xid"])] += int(value)
        return found
