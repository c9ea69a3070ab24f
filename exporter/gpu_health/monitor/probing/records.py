"""Records how the probes of each target have gone. No other module writes these records."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from gpu_health.model.facts import NEVER_PROBED, WHOLE_GPU, Phase, Poll, ProbeFailure, ProbeRecord, Skip
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Verdict
from gpu_health.verdict import cuda_rules, probe_safety


class TargetKey(NamedTuple):
    """Identifies a target: the GPU's PCI address, and a MIG instance's UUID or WHOLE_GPU."""

    address: str
    target: str


@dataclass(frozen=True)
class ProbeResult:
    """How one probe ended. If there is neither a failure nor a skip, the probe passed."""

    failure: ProbeFailure | None = None
    skip: Skip | None = None
    durations: Mapping[Phase, float] = field(default_factory=dict)
    cuda_started: bool = False  # for a skipped probe: whether cuInit worked and listed the device
    for_context: bool = False  # for a failed probe: whether it was allowed to make a context
    # The step that the probe was not allowed to take. A new probe is due as soon as that step is allowed.
    owes: Literal["start", "context"] | None = None
    cut_short_after: float = 0  # the seconds that the probe had spent on its context when its caller gave up


class OwnContext(NamedTuple):
    """A probe of this process that was told to make a context."""

    pid: int
    # False in a container, where the driver may list the probe under its pid on the host.
    pid_is_listed: bool
    ended_at: float | None = None

    def overlaps(self, poll_began: float) -> bool:
        """Says whether a poll that began at the given time may have seen this context."""
        return self.ended_at is None or self.ended_at >= poll_began


class ProbeRecords:
    """The probe record of every target, and the contexts that the probes have made."""

    def __init__(self) -> None:
        self._records: dict[str, dict[str, ProbeRecord]] = {}  # by address, then by target
        self._contexts: dict[TargetKey, OwnContext] = {}
        # For each GPU that has a condition which explains a failed probe: when that condition was first seen.
        self._explained_since: dict[str, float] = {}

    def of(self, address: str) -> dict[str, ProbeRecord]:
        return dict(self._records.get(address, {}))

    def get(self, key: TargetKey) -> ProbeRecord:
        return self._records.get(key.address, {}).get(key.target, NEVER_PROBED)

    def contexts(self, address: str, poll_began: float) -> dict[str, OwnContext]:
        """Returns, by target, the probes' contexts that a poll may have seen."""
        return {
            key.target: own
            for key, own in self._contexts.items()
            if key.address == address and own.overlaps(poll_began)
        }

    def _put(self, key: TargetKey, record: ProbeRecord) -> None:
        self._records.setdefault(key.address, {})[key.target] = record

    # Adding and removing targets

    def restore(self, key: TargetKey, failure: ProbeFailure, failed_at: float) -> None:
        """Restores a failure that an earlier daemon had confirmed."""
        streak, visible = cuda_rules.FAILURES_FOR_A_VERDICT, failure.phase != "init"
        self._put(key, ProbeRecord(failure, streak, failed_at, failed_at, visible, failed_at=failed_at))

    def add(self, key: TargetKey) -> None:
        self._records.setdefault(key.address, {}).setdefault(key.target, NEVER_PROBED)

    def drop_missing_targets(self, address: str, poll: Poll) -> None:
        """Drops the records of targets that are gone. When MIG is turned on, the whole GPU keeps only its counters."""
        records, targets = self._records.get(address, {}), poll.targets()
        for target in records.keys() - targets.keys():
            record = records.pop(target)
            self._contexts.pop(TargetKey(address, target), None)
            if target == WHOLE_GPU:
                kept = ProbeRecord(attempts=record.attempts, failures=record.failures, skips=record.skips)
                # With MIG on and no instances, the whole GPU's probe is skipped. That skip must be remembered, or the
                # probe would be due again at once.
                was_skipped = not targets and record.owes == "start"
                skip = replace(kept, began=record.began, ended=record.ended, owes="start", last_skip=record.last_skip)
                records[target] = skip if was_skipped else kept

    def forget_card(self, address: str) -> None:
        self._records.pop(address, None)

    # The steps of a probe

    def began(self, key: TargetKey, now: float, after_xid: bool = False, is_on_demand: bool = False) -> None:
        record = self.get(key)
        after_xid_at = now if after_xid else record.after_xid_at
        record = replace(record, began=now, owes=None, wanted=False)
        self._put(key, replace(record, after_xid_at=after_xid_at, is_on_demand=is_on_demand))

    def context_began(self, key: TargetKey, context: OwnContext) -> None:
        self._contexts[key] = context

    def context_ended(self, key: TargetKey, pid: int, now: float) -> None:
        if (context := self._contexts.get(key)) and context.pid == pid:
            self._contexts[key] = context._replace(ended_at=now)

    def ended(self, key: TargetKey, result: ProbeResult, now: float) -> None:
        before = self.get(key)
        if before.began is None:  # the card or the MIG instance has gone since the probe began
            return
        after = replace(_with_result(before, result, before.began), ended=now, owes=result.owes)
        if result.skip:
            after = replace(after, cut_short_seconds=before.cut_short_seconds + result.cut_short_after)
        else:
            after = replace(after, cut_short_seconds=0)
        self._put(key, after)
        # The result of cuInit has changed for this target. All other targets are probed now, to show whether cuInit
        # fails on one GPU or on all.
        if _how_cuinit_went(before) != _how_cuinit_went(after):
            self.request_probes(lambda other: other != key)

    def confirm(self, key: TargetKey) -> None:
        """Makes the target's failure count as confirmed, because it was the failure of a second try."""
        if (record := self.get(key)).failure:
            self._put(key, replace(record, streak=max(record.streak, cuda_rules.FAILURES_FOR_A_VERDICT)))

    def cancelled(self, key: TargetKey, now: float) -> None:
        if (record := self.get(key)).began is not None:
            self._put(key, replace(record, ended=now, owes="start"))

    def got_stuck(self, key: TargetKey, pid: int) -> None:
        self._put(key, replace(self.get(key), stuck_pid=pid))

    def follow_stuck(self, alive: Collection[int]) -> None:
        """Forgets the stuck probes that have exited. If such a probe had timed out, its target is probed again."""
        freed = [
            TargetKey(address, target)
            for address, records in self._records.items()
            for target, record in records.items()
            if record.stuck_pid and record.stuck_pid not in alive
        ]
        for key in freed:
            record = self.get(key)
            self._put(key, replace(record, stuck_pid=None, wanted=record.wanted or record.has_timed_out))

    # Other events that affect the records

    def request_probes(self, is_wanted: Callable[[TargetKey], bool]) -> None:
        """Asks for a new probe of each chosen target."""
        for address, records in self._records.items():
            for target, record in records.items():
                if is_wanted(TargetKey(address, target)):
                    records[target] = replace(record, wanted=True)

    def clear_failure(self, key: TargetKey) -> None:
        self._put(key, replace(_without_failure(self.get(key)), cut_short_seconds=0))

    def job_worked(self, key: TargetKey) -> None:
        """Forgets the probes that were cut short, and lets a single timeout no longer count towards a verdict."""
        record = self.get(key)
        is_single_timeout = record.has_timed_out and record.streak == 1
        if is_single_timeout or record.cut_short_seconds:
            self._put(key, replace(record, cut_short_seconds=0, streak=0 if is_single_timeout else record.streak))

    def note_explained_failures(self, verdict: Verdict, policy: Policy, now: float) -> bool:
        """Marks the probe failures that a condition in the verdict explains.

        When such a condition ends, the failed targets are probed again. Returns whether any such condition has ended.
        """
        excuses = {gpu.gpu.identity.address: gpu.excuse for gpu in verdict.gpus if gpu.excuse}
        ended = self._explained_since.keys() - excuses.keys()
        self._explained_since = {address: self._explained_since.get(address, now) for address in excuses}
        for address, excuse in excuses.items():
            # A poll can take `stale_after` seconds to show a condition. An older failure has some other cause.
            earliest = self._explained_since[address] - policy.stale_after if excuse == "condition" else 0
            for target, record in self.of(address).items():
                if record.failure and record.excuse != excuse and (record.failing_since or 0) >= earliest:
                    self._put(TargetKey(address, target), replace(record, excuse=excuse))
        if ended:
            self.request_probes(lambda key: key.address in ended and self.get(key).failure is not None)
        return bool(ended)


def _how_cuinit_went(record: ProbeRecord) -> tuple[str | None, bool]:
    obstacle = record.obstacle
    return cuda_rules.init_error(record), obstacle is not None and obstacle.error != "not_started"


def _with_result(record: ProbeRecord, result: ProbeResult, began: float) -> ProbeRecord:
    """Returns the record updated with a probe's result."""
    if result.skip:
        return _skipped(_started_cuda(record, result, began) if result.cuda_started else record, result.skip)
    if result.failure and probe_safety.is_obstacle(result.failure):
        return _obstructed(record, result.failure, began)
    record = replace(record, checked_at=began, obstacle=None, last_skip=None, durations=dict(result.durations))
    if not (failure := result.failure):
        return replace(
            _without_failure(record), visible=True, success=True, passed_at=began, attempts=record.attempts + 1
        )
    return replace(
        record,
        failure=failure,
        excuse=None,
        streak=record.streak + 1,
        failing_since=record.failing_since if record.failure and record.failure.error == failure.error else began,
        failed_at=began,
        visible=failure.phase != "init",
        success=False if result.for_context else record.success,
        attempts=record.attempts + result.for_context,
        failures={**record.failures, failure.phase: record.failures.get(failure.phase, 0) + 1},
    )


def _skipped(record: ProbeRecord, reason: Skip) -> ProbeRecord:
    return replace(record, last_skip=reason, skips={**record.skips, reason: record.skips.get(reason, 0) + 1})


def _without_failure(record: ProbeRecord) -> ProbeRecord:
    return replace(record, failure=None, streak=0, failing_since=None, excuse=None)


def _started_cuda(record: ProbeRecord, result: ProbeResult, began: float) -> ProbeRecord:
    """Returns the record after a probe that started CUDA but made no context.

    Only earlier problems with starting CUDA are removed from the record, because the probe tested nothing else.
    """
    if cuda_rules.init_error(record):
        record = _without_failure(record)
    obstacle = None if record.obstacle and record.obstacle.phase == "init" else record.obstacle
    durations = {**record.durations, **result.durations}
    return replace(record, checked_at=began, visible=True, obstacle=obstacle, durations=durations)


def _obstructed(record: ProbeRecord, obstacle: ProbeFailure, began: float) -> ProbeRecord:
    """Returns the record after a probe that could not run for a reason which is not the GPU's fault."""
    record = replace(_skipped(record, "unavailable"), obstacle=obstacle)
    # The probe never reached the GPU, so the earlier results are still valid.
    if obstacle.error == "not_started":
        return record
    started = obstacle.phase != "init"
    checked_at = began if started else None
    return replace(_without_failure(record), checked_at=checked_at, visible=started or None, success=None, durations={})
