"""The snapshot that the monitor gives to the outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpu_health.model.facts import Facts, Identity, Owner
from gpu_health.model.incidents import IncidentLog
from gpu_health.model.slurm_report import SlurmReport
from gpu_health.model.verdicts import Verdict


@dataclass(frozen=True)
class Event:
    """One line in a list of events on the status page."""

    unix: float
    gpu: Identity | None  # None for the node
    summary: str
    detail: str = ""
    xid: int | None = None
    owner: Owner = field(default_factory=Owner)


@dataclass(frozen=True)
class Snapshot:
    """Everything that the outputs show, at one moment."""

    facts: Facts
    verdict: Verdict
    at: float
    unix: float
    ready: bool = True
    changes: tuple[Event, ...] = ()
    recent_xids: tuple[Event, ...] = ()
    recent_probes: tuple[Event, ...] = ()
    counters: Mapping[str, float] = field(default_factory=dict)  # the exporter's own counters, by metric name
    changes_cut_short: bool = False  # older changes were dropped
    slurm: SlurmReport | None = None  # None if the Slurm hooks have nothing to report
    incidents: IncidentLog | None = None  # None if the Slurm hooks have never run, or their log is damaged
    earlier_xids: tuple[Event, ...] = ()  # the Xids of earlier boots
    hides_owners: bool = False  # whether the jobs, pods and pids have been removed

    def unix_time(self, moment: float) -> float:
        """Converts a time on the monotonic clock to Unix time."""
        return round(self.unix - self.at + moment, 3)
