"""Logs each change once, and keeps the short lists of the status page.

When each condition began, also if that was before a restart.
"""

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

# A new daemon finds these again only after a timeout, a probe or a run of polls.
_SLOW_TO_SHOW: tuple[ReasonName, ...] = (
    "driver_hung", "query_failed", "gpu_lost", "probe_failed", "cuda_invisible", "cuda_init_failed", "fabric_not_ready",
    "probes_unavailable", "thermal_slowdown", "pcie_degraded", "clocks_stuck", "memory_unaccounted",
)  # fmt: skip
_LONGEST_RUN_OF_POLLS = 14
_LONGEST_WAIT = 70.0  # unexplained memory takes a minute

Began = Mapping[str, Mapping[str, float]]  # by GPU, MIG instance or NODE, then by reason


class ConditionStartTimes:
    def __init__(self, saved: Began, policy: Policy, now: float) -> None:
        self._began: dict[tuple[str, str], float] = {}
        # What held when the last daemon ended, and has not been seen again yet.
        self._earlier = {(holder, reason): at for holder, dates in saved.items() for reason, at in dates.items()}
        timeouts = policy.first_call_timeout + 2 * policy.probe_timeout
        self._earlier_until = now + max(_LONGEST_WAIT, _LONGEST_RUN_OF_POLLS * policy.poll_interval, timeouts)

    def date(self, verdict: Verdict, is_ready: bool, now: float) -> Verdict:
        """The verdict, with the time at which each condition began. Until it is ready, it may lack any of them."""
        known, self._began = self._earlier | self._began, {}

        def dated(holder: str, conditions: tuple[Condition, ...]) -> tuple[Condition, ...]:
            for found in conditions:
                key = (holder, found.reason)
                self._began[key] = known.get(key, now if found.since is None else found.since)
            return tuple(replace(found, since=self._began[holder, found.reason]) for found in conditions)

        def dated_gpu(gpu: GpuVerdict) -> GpuVerdict:
            if not (gpu.conditions or any(mig.conditions for mig in gpu.instances)):
                return gpu
            instances = (replace(mig, conditions=dated(mig.instance.uuid, mig.conditions)) for mig in gpu.instances)
            return replace(gpu, conditions=dated(gpu.gpu.key, gpu.conditions), instances=tuple(instances))

        verdict = replace(verdict, conditions=dated(NODE, verdict.conditions), gpus=tuple(map(dated_gpu, verdict.gpus)))
        self._earlier = {
            key: at
            for key, at in self._earlier.items()
            if key not in self._began and (not is_ready or (key[1] in _SLOW_TO_SHOW and now < self._earlier_until))
        }
        return verdict

    def saved(self) -> dict[str, dict[str, float]]:
        began: dict[str, dict[str, float]] = {}
        for (holder, reason), at in (self._earlier | self._began).items():
            began.setdefault(holder, {})[reason] = at
        return began


MAX_XIDS, MAX_PROBES = 32, 16
_XID_LOG_LINES, _XID_LOG_PERIOD = 20, 60.0

log = logging.getLogger("gpu_health")


def _names(gpu: Identity) -> dict[str, object]:
    return {"gpu": "" if gpu.index is None else gpu.index, "pci_bus_id": gpu.address}


class ChangeLog:
    def __init__(self) -> None:
        self._said: Known = {}
        self._sources_up: dict[str, bool] = {}
        # Failures have their own list, so that passes can't push them out.
        self._passes: deque[Event] = deque(maxlen=MAX_PROBES)
        self._failures: deque[Event] = deque(maxlen=MAX_PROBES)
        self._logged_xids: set[tuple[str, int, tuple[Owner, ...]]] = set()
        self._logged_since = 0.0

    def note(self, verdict: Verdict, sources: Mapping[str, SourceStatus]) -> None:
        for change in find_changes(verdict, self._said):
            gpu, serious = change.gpu, change.serious
            log.log(
                logging.WARNING if serious else logging.INFO,
                "a GPU changed" if gpu else "the node changed",
                extra=(_names(gpu.identity) | {"state": change.state} if gpu else {})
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
        """A storm must not fill the log: each Xid is said once a period for each job, and only so many of them."""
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
            "Xid" if xid.counted else "the kernel's record of that Xid names its owner",
            extra={"pci_bus_id": record.address, "xid": record.code, "severity": xid.severity}
            | owners
            | {"detail": xids.summary(record.code)},
        )

    def note_probe(self, gpu: Identity, target: str, failure: ProbeFailure | None) -> None:
        detail = ": ".join(filter(None, [target, cuda_rules.describe(failure) if failure else ""]))
        (self._failures if failure else self._passes).append(
            Event(time.time(), gpu, "failed" if failure else "passed", detail)
        )
        log.debug("a probe ended", extra=_names(gpu) | {"passed": not failure, "detail": detail})

    def recent_probes(self) -> tuple[Event, ...]:
        return tuple(sorted((*self._passes, *self._failures), key=lambda event: event.unix))


def recent_xids(gpus: Iterable[Gpu]) -> tuple[Event, ...]:
    """The last time that each GPU had each Xid, oldest first."""
    latest = {(gpu.key, hit.xid): (gpu, hit) for gpu in gpus for hit in gpu.xid_hits}
    return tuple(_xid_event(*pair) for pair in sorted(latest.values(), key=lambda pair: pair[1].unix)[-MAX_XIDS:])


def _xid_event(gpu: Gpu, hit: XidHit) -> Event:
    times = sum(count.count for count in gpu.xids if count.xid == str(hit.xid))
    source = describe_owner(vars(hit.owner), hit.pid or None)
    seen = f"Seen {counted(times, 'time')}" if times else "Seen"
    detail = f"{xids.summary(hit.xid)}. {seen}{f', last from {source}' if source else ''}."
    return Event(hit.unix, gpu.identity, f"Xid {hit.xid}: {hit.severity}", detail, hit.xid, hit.owner)
