"""Tracks changes for people to read: when each condition began, the log lines, and the status page's short lists."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace

from gpu_health.common.text import counted, describe_owner
from gpu_health.history.changes import Known, find_changes
from gpu_health.history.entries import OWNER_KEYS
from gpu_health.model import xids
from gpu_health.model.facts import NODE, Gpu, Identity, Owner, ProbeFailure, SourceStatus, XidHit
from gpu_health.model.policy import Policy
from gpu_health.model.reasons import ReasonName
from gpu_health.model.snapshot import Event
from gpu_health.model.verdicts import Condition, GpuVerdict, Verdict
from gpu_health.monitor.faults import ReceivedXid
from gpu_health.verdict import cuda_rules

# After a restart, the daemon detects these conditions again only after a timeout, a probe or several polls.
_SLOW_TO_DETECT: tuple[ReasonName, ...] = (
    "driver_hung", "query_failed", "gpu_lost", "probe_failed", "cuda_invisible", "cuda_init_failed", "fabric_not_ready",
    "probes_unavailable", "thermal_slowdown", "pcie_degraded", "clocks_stuck", "memory_unaccounted",
)  # fmt: skip
# The longest that a condition in `_SLOW_TO_DETECT` takes to be detected, in polls and in seconds. The slowest in
# seconds is `memory_unaccounted`, which takes a minute.
_LONGEST_RUN_OF_POLLS = 14
_LONGEST_WAIT = 70.0
MAX_XIDS, MAX_PROBES = 32, 16  # how many recent Xids and probes the status page lists
_XID_LOG_LINES, _XID_LOG_PERIOD = 20, 60.0  # at most this many Xid lines are logged in this many seconds

# Start times. The first key is a GPU, a MIG instance or NODE, and the second key is the reason.
StartTimes = Mapping[str, Mapping[str, float]]

log = logging.getLogger("gpu_health")


class ConditionStartTimes:
    """Remembers when each condition began, even if that was before the daemon restarted."""

    def __init__(self, saved: StartTimes, policy: Policy, now: float) -> None:
        self._began: dict[tuple[str, str], float] = {}
        # The conditions that were present when the previous daemon ended, and have not been seen again yet.
        self._earlier = {(subject, reason): at for subject, dates in saved.items() for reason, at in dates.items()}
        timeouts = policy.first_call_timeout + 2 * policy.probe_timeout
        self._earlier_until = now + max(_LONGEST_WAIT, _LONGEST_RUN_OF_POLLS * policy.poll_interval, timeouts)

    def add_start_times(self, verdict: Verdict, is_ready: bool, now: float) -> Verdict:
        """Returns the verdict with a start time on each condition.

        Until the verdict is ready, any condition may be missing from it, so no saved start time is forgotten.
        """
        known, self._began = self._earlier | self._began, {}

        def dated(subject: str, conditions: tuple[Condition, ...]) -> tuple[Condition, ...]:
            for found in conditions:
                key = (subject, found.reason)
                self._began[key] = known.get(key, now if found.since is None else found.since)
            return tuple(replace(found, since=self._began[subject, found.reason]) for found in conditions)

        def dated_gpu(gpu: GpuVerdict) -> GpuVerdict:
            if not (gpu.conditions or any(mig.conditions for mig in gpu.instances)):
                return gpu
            instances = (replace(mig, conditions=dated(mig.instance.uuid, mig.conditions)) for mig in gpu.instances)
            return replace(gpu, conditions=dated(gpu.gpu.key, gpu.conditions), instances=tuple(instances))

        verdict = replace(verdict, conditions=dated(NODE, verdict.conditions), gpus=tuple(map(dated_gpu, verdict.gpus)))
        self._earlier = {
            key: at
            for key, at in self._earlier.items()
            if key not in self._began and (not is_ready or (key[1] in _SLOW_TO_DETECT and now < self._earlier_until))
        }
        return verdict

    def saved(self) -> dict[str, dict[str, float]]:
        began: dict[str, dict[str, float]] = {}
        for (subject, reason), at in (self._earlier | self._began).items():
            began.setdefault(subject, {})[reason] = at
        return began


def _log_fields(gpu: Identity) -> dict[str, object]:
    """Returns the fields that identify a GPU in a log line."""
    return {"gpu": "" if gpu.index is None else gpu.index, "pci_bus_id": gpu.address}


class ChangeLog:
    """Logs each change once, and keeps the list of recent probes."""

    def __init__(self) -> None:
        self._logged: Known = {}
        self._sources_up: dict[str, bool] = {}
        # Failed probes have their own list, so that passed probes can't push them out.
        self._passes: deque[Event] = deque(maxlen=MAX_PROBES)
        self._failures: deque[Event] = deque(maxlen=MAX_PROBES)
        self._logged_xids: set[tuple[str, int, tuple[Owner, ...]]] = set()
        self._logged_since = 0.0

    def note(self, verdict: Verdict, sources: Mapping[str, SourceStatus]) -> None:
        """Logs the changes of the GPUs, of the node and of the sources since the last call."""
        for change in find_changes(verdict, self._logged):
            gpu, serious = change.gpu, change.serious
            log.log(
                logging.WARNING if serious else logging.INFO,
                "a GPU changed" if gpu else "the node changed",
                extra=(_log_fields(gpu.identity) | {"state": change.state} if gpu else {})
                | {"reasons": change.reasons, "detail": change.detail, "fix": change.new[0].fix if serious else ""},
            )
        for name, status in sources.items():
            if status.up != self._sources_up.get(name, True):
                text = "a source works again" if status.up else "a source is down"
                log.log(
                    logging.INFO if status.up else logging.WARNING,
                    text,
                    extra={"source": name, "detail": status.detail},
                )
            self._sources_up[name] = status.up

    def note_xid(self, xid: ReceivedXid) -> None:
        """Logs an Xid, within limits that keep a flood of Xids from filling the log.

        In each period, the same Xid on the same GPU and jobs is logged once, and the number of lines is limited.
        """
        record = xid.record
        if (now := time.monotonic()) - self._logged_since > _XID_LOG_PERIOD:
            self._logged_xids, self._logged_since = set(), now
        key = (record.address, record.code, xid.owners)
        if key in self._logged_xids or len(self._logged_xids) >= _XID_LOG_LINES:
            return
        self._logged_xids.add(key)
        owners = {name: ",".join(filter(None, (getattr(owner, name) for owner in xid.owners))) for name in OWNER_KEYS}
        log.log(
            logging.WARNING if xid.severity in ("critical", "warning") else logging.INFO,
            "Xid" if xid.counted else "the kernel log has more detail on an Xid that NVML already reported",
            extra={"pci_bus_id": record.address, "xid": record.code, "severity": xid.severity}
            | owners
            | {"detail": xids.summary(record.code)},
        )

    def note_probe(self, gpu: Identity, target: str, failure: ProbeFailure | None) -> None:
        detail = ": ".join(filter(None, [target, cuda_rules.describe(failure) if failure else ""]))
        (self._failures if failure else self._passes).append(
            Event(time.time(), gpu, "failed" if failure else "passed", detail)
        )
        log.debug("a probe ended", extra=_log_fields(gpu) | {"passed": not failure, "detail": detail})

    def recent_probes(self) -> tuple[Event, ...]:
        return tuple(sorted((*self._passes, *self._failures), key=lambda event: event.unix))


def recent_xids(gpus: Iterable[Gpu]) -> tuple[Event, ...]:
    """Returns the latest occurrence of each Xid on each GPU, oldest first."""
    latest = {(gpu.key, hit.xid): (gpu, hit) for gpu in gpus for hit in gpu.xid_hits}
    return tuple(_xid_event(*pair) for pair in sorted(latest.values(), key=lambda pair: pair[1].unix)[-MAX_XIDS:])


def _xid_event(gpu: Gpu, hit: XidHit) -> Event:
    times = sum(count.count for count in gpu.xids if count.xid == str(hit.xid))
    source = describe_owner(vars(hit.owner), hit.pid or None)
    seen = f"Seen {counted(times, 'time')}" if times else "Seen"
    detail = f"{xids.summary(hit.xid)}. {seen}{f', last from {source}' if source else ''}."
    return Event(hit.unix, gpu.identity, f"Xid {hit.xid}: {hit.severity}", detail, hit.xid, hit.owner)
