"""Tracks what the soak did to the node, and checks what the exporter says and does against that."""

import math
from collections import Counter
from dataclasses import dataclass

from gpu_health.simulator.node import SimulatedNode
from tools.bench.soak.page import Page, Seen, Series, Violation

# Counters with these prefixes last until the next boot. All other counters restart with the daemon.
_KEPT_ACROSS_RESTARTS = ("gpu_xid_", "gpu_kernel_events_", "gpu_interconnect_")
# These reasons may appear for a short time on a healthy GPU, and are then true. On a busy machine a call can exceed the
# short timeouts. A stopped worker's readings go stale, and a probe that is stopped at once never starts.
_TIMEOUTS = {"driver_hung", "probe_failed", "query_failed", "probes_unavailable"}


@dataclass
class Ban:
    """A period in which no context may be made on a GPU, or on one of its MIG instances."""

    slot: int
    instance: int | None
    why: str
    since: float
    until: float = math.inf


class Truth:
    """What has really happened on the simulated node."""

    def __init__(self, addresses: list[str]) -> None:
        self.gpus = dict.fromkeys(addresses, Seen())
        self.touched: set[str] = set()  # the GPUs of the current fault, which may have other verdicts for a while
        self.xids: Counter[tuple[str, int]] = Counter()
        self.hardware_faults: Counter[str] = Counter()  # by address
        self.xid_faults: Counter[str] = Counter()  # by address, since the history was last removed
        self.bans: list[Ban] = []
        self._counters: dict[Series, float] = {}
        self._daemon = 0

    def check(self, page: Page, daemon: int) -> None:
        """Raises Violation if the page breaks a rule that must hold for every scrape."""
        for series, value in page.counters.items():
            comparable = daemon == self._daemon or series[0].startswith(_KEPT_ACROSS_RESTARTS)
            if comparable and value < self._counters.get(series, 0):
                raise Violation(f"{series} fell from {self._counters[series]} to {value}")
        lasting = {key: value for key, value in self._counters.items() if key[0].startswith(_KEPT_ACROSS_RESTARTS)}
        self._counters, self._daemon = lasting | page.counters, daemon

        for key, count in page.xids().items():
            if count > self.xids[key]:
                raise Violation(
                    f"Xid {key[1]} on {key[0]} happened {self.xids[key]} times, but the exporter counts {count}"
                )
        for address in page.gpus().keys() - self.touched:
            if false := page.reasons(address) - _TIMEOUTS:
                raise Violation(f"nothing is wrong with {address}, but it has {sorted(false)}")

    def differences(self, page: Page) -> list[str]:
        """Returns how the page differs from the truth. Differences are allowed only for a short time after a change."""
        seen, counts = page.gpus(), page.xids()
        wrong = [
            f"{address} is {seen.get(address)}, not {self.gpus.get(address)}"
            for address in sorted(seen.keys() | self.gpus.keys())
            if seen.get(address) != self.gpus.get(address)
        ]
        return wrong + [
            f"Xid {xid} on {address} is counted {counts[address, xid]} times, not {count}"
            for (address, xid), count in self.xids.items()
            if address in self.gpus and counts[address, xid] != count
        ]

    def check_contexts(self, node: SimulatedNode) -> int:
        """Raises Violation if a probe made a context during a ban. Returns the number of contexts.

        A probe must check its GPU after CUDA has started. It must therefore obey any ban that began before that moment,
        however slow the machine is. A ban that began later may be missed.
        """
        started: dict[int, list[float]] = {}
        for entry in node.journal("cuda_started"):
            started.setdefault(entry["pid"], []).append(entry["at"])
        contexts = node.journal("context")
        for context in contexts:
            could_know = max(at for at in started[context["pid"]] if at <= context["at"])
            for ban in self.bans:
                here = ban.slot == context["gpu"] and ban.instance in (None, context["instance"])
                if here and ban.since <= could_know and context["at"] <= ban.until:
                    raise Violation(f"a probe made a context on GPU {ban.slot} during or just after {ban.why}")
        return len(contexts)
