"""A scrape, read as Prometheus would: nothing here knows how the exporter made it."""

from collections import Counter
from typing import NamedTuple

from prometheus_client import parser
from prometheus_client.openmetrics import parser as openmetrics

Series = tuple[str, tuple[tuple[str, str], ...]]


class Violation(Exception):
    """The exporter broke a promise."""


class Seen(NamedTuple):
    """What a page says of one GPU."""

    verdict: str = "ready"  # its state, then its own and the node's reasons in alphabetical order
    processes: int = 0
    instances: int = 0


class Page:
    def __init__(self, text: str, is_openmetrics: bool) -> None:
        parse = (openmetrics if is_openmetrics else parser).text_string_to_metric_families
        self._samples: dict[str, list[tuple[dict[str, str], float]]] = {}
        self.counters: dict[Series, float] = {}
        known: set[Series] = set()
        for family in parse(text):
            for name, labels, value, *_ in family.samples:
                series = (name, tuple(sorted(labels.items())))
                if series in known:
                    raise ValueError(f"{series} is there twice")
                known.add(series)
                self._samples.setdefault(name, []).append((labels, value))
                if family.type == "counter":
                    self.counters[series] = value

    def _matching(self, name: str, wanted: dict[str, str]) -> list[tuple[dict[str, str], float]]:
        return [each for each in self._samples.get(name, ()) if wanted.items() <= each[0].items()]

    def total(self, name: str, **labels: str) -> float:
        return sum(value for _, value in self._matching(name, labels))

    def words(self, name: str, label: str, **labels: str) -> set[str]:
        """That label's values on the matching series that are not 0."""
        return {each.get(label, "") for each, value in self._matching(name, labels) if value}

    @property
    def made_at(self) -> float:
        return self.total("gpu_exporter_snapshot_timestamp_seconds")

    def reasons(self, address: str) -> set[str]:
        """Less fault_recurring, which the soak makes a notice: it stays when a step's fault has been mended."""
        own = self.words("gpu_condition", "reason", pci_bus_id=address) - {"fault_recurring"}
        return own | self.words("gpu_node_condition", "reason")

    def gpus(self) -> dict[str, Seen]:
        return {
            address: Seen(
                " ".join([*self.words("gpu_state", "state", pci_bus_id=address), *sorted(self.reasons(address))]),
                int(self.total("gpu_processes", pci_bus_id=address)),
                int(self.total("gpu_mig_instances", pci_bus_id=address)),
            )
            for address in self.words("gpu_state", "pci_bus_id")
        }

    def xids(self) -> Counter[tuple[str, int]]:
        found: Counter[tuple[str, int]] = Counter()
        for labels, value in self._matching("gpu_xid_errors_total", {}):
            found[labels["pci_bus_id"], int(labels["xid"])] += int(value)
        return found
