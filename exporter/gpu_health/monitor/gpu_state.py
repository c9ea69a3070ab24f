"""Holds what the monitor remembers about one GPU between polls."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gpu_health.model.facts import WHOLE_GPU, Identity, MigInstance, Owner, Poll, Process, Proof, Trend, Usage
from gpu_health.model.policy import Policy
from gpu_health.model.qualification import QualifyRun
from gpu_health.model.readings import without_scraped
from gpu_health.monitor.job_starts import JobStarts
from gpu_health.monitor.probing.records import OwnContext
from gpu_health.monitor.state_format import SavedGpu
from gpu_health.monitor.usage import HostProcesses, UsageTracker
from gpu_health.sources.nvml_messages import RawInstance, RawPoll, RawUsage
from gpu_health.verdict import driver, memory, trends
from gpu_health.verdict.link_rules import BEST_LANES, BEST_LINKS

# Builds a Process from the GPU, the MIG instance (or None), the pid and the process's memory.
Describe = Callable[[Identity, RawInstance | None, int, int | None], Process]


class PollHelpers(NamedTuple):
    """The settings and look-ups that are needed to turn NVML's raw answers into a `Poll`."""

    policy: Policy
    host: HostProcesses
    describe: Describe
    # Finds the job or pod of a running process, even if the process is not on a GPU.
    owner_of: Callable[[int], Owner | None]


class GpuState:
    """One GPU's identity, its latest poll, and what was learnt from earlier polls."""

    def __init__(self, saved: SavedGpu) -> None:
        self.identity = saved.identity
        self.numbered_at = saved.numbered_at
        self.best = dict(saved.best)  # the most PCIe lanes and NVLinks that the GPU has had
        # For each target, when a new CUDA context was last known to work.
        self.proofs = dict(saved.proofs)
        self.poll: Poll | None = None
        # Since when the GPU has answered every poll without asking for a recovery action.
        self.trouble_free_since: float | None = None
        self._scraped_at = math.inf
        self._saved = saved
        self._modes = ""
        self._trackers: dict[str, UsageTracker] = {}
        self._job_starts: dict[str, JobStarts] = {}
        self._mig_modes: tuple[bool | None, bool | None] | None = None

    def update_identity(self, seen: Identity) -> None:
        """Merges what NVML reports into the identity. Known values are kept, so no label changes during a fault."""
        known = self.identity
        self.identity = Identity(
            known.address,
            known.index,
            known.uuid or seen.uuid,
            seen.name or known.name,
            known.serial or seen.serial,
            seen.vbios or known.vbios,
            known.minor if seen.minor is None else seen.minor,
            seen.part_number or known.part_number,
        )

    def set_index(self, index: int | None, now: float | None) -> None:
        """Sets the GPU's index. If `now` is None, the index is only a guess and may change."""
        self.identity, self.numbered_at = replace(self.identity, index=index), now

    def set_proof(self, target: str, proof: Proof) -> None:
        self.proofs[target] = proof

    def note_trouble(self) -> None:
        self.trouble_free_since = None

    def forget_poll(self) -> None:
        self.poll = self.trouble_free_since = None

    def drop_stale_readings(self, stale_before: float) -> None:
        """Drops the readings that are taken only for scrapes, if they are stale.

        Those readings are not taken at every poll. A fresh poll may carry old values of them, so their age is checked
        separately.
        """
        if (poll := self.poll) and self._scraped_at < stale_before:
            instances = tuple(replace(mig, telemetry={}) for mig in poll.instances)
            self.poll = replace(poll, telemetry=without_scraped(poll.telemetry), instances=instances)
            self._scraped_at = math.inf

    def forget_best_links(self) -> None:
        self.best.clear()

    def update(
        self,
        raw: RawPoll,
        contexts: Mapping[str, OwnContext],
        qualifying: Mapping[str, QualifyRun],
        helpers: PollHelpers,
        now: float,
    ) -> Poll:
        """Builds a `Poll` from NVML's raw answers, and stores and returns it.

        `contexts` and `qualifying` describe the exporter's own use of each target, which must not count as a job.
        """
        # The poll is dated by when it ended, because the answer may have waited in the pipe.
        at = min(now, raw.began + raw.took)
        if memory.os_manages_memory(self.identity.name):
            raw = raw._replace(usage=raw.usage._replace(os_managed=True))
        targets = [mig.uuid for mig in raw.instances] if raw.mig else [WHOLE_GPU]
        self._modes = f"{raw.usage.mode} {raw.mig} {raw.mig_pending} {len(targets)}"
        self._update_trackers(targets, (raw.mig, raw.mig_pending), helpers.host, now)
        # A new job proves that a context can be made now. But after a gap between polls, a job that looks new may have
        # started long ago, so it does not count as a proof.
        has_no_gap = self.poll is not None and at - self.poll.at <= helpers.policy.stale_after

        def usage_of(instance: RawInstance | None, usage: RawUsage) -> Usage:
            target, gpu_instance = (instance.uuid, instance.gpu_instance) if instance else (WHOLE_GPU, None)
            sharing = [mig.uuid for mig in raw.instances if mig.gpu_instance == gpu_instance] or [target]
            tracker, own = self._trackers[target], [contexts[other] for other in sharing if other in contexts]
            describe = functools.partial(helpers.describe, self.identity, instance)
            found = tracker.update(usage, own, describe, now, qualifying.get(target) or qualifying.get(WHOLE_GPU))
            if tracker.job_appeared and has_no_gap:
                self.set_proof(target, Proof(at, "job"))
            return found

        instances = []
        for mig in raw.instances if raw.mig else ():
            usage = usage_of(mig, _instance_usage(mig, raw))
            instances.append(
                MigInstance(
                    mig.uuid, mig.profile, mig.gpu_instance, mig.compute_instance, usage, mig.telemetry, mig.first_slice
                )
            )
        # The whole GPU's process list needs privileges, and adds nothing to the lists of the instances.
        if raw.mig:
            processes = tuple(process for mig in instances for process in mig.usage.processes or ())
            usage = Usage(raw.usage.mode, raw.usage.memory, processes)
        else:
            usage = usage_of(None, raw.usage)
        trend = trends.advance(
            self.poll.trend if self.poll else Trend(), raw.telemetry, helpers.policy.poll_interval, at
        )
        self.poll = Poll(
            at, usage, raw.mig, raw.mig_pending, tuple(instances), raw.telemetry, raw.took, raw.erring, trend
        )
        self._scraped_at = raw.scraped_at + raw.took
        self.trouble_free_since = None if driver.recovery_action(self.poll) else self.trouble_free_since or at
        for key, count in ((BEST_LANES, trend.lanes), (BEST_LINKS, raw.telemetry.get("gpu_nvlinks:up"))):
            if count and count > self.best.get(key, 0):
                self.best[key] = count
        return self.poll

    def follow_job_starts(self, poll: Poll, policy: Policy) -> list[str]:
        """Returns the targets on which this poll is the first to show that a new job has worked."""
        usages, utilisation = poll.targets(), None if poll.mig else poll.telemetry.get("gpu_utilization_ratio")
        self._job_starts = {
            target: self._job_starts.get(target) or JobStarts(policy.probe_timeout) for target in usages
        }
        return [
            target for target, usage in usages.items() if self._job_starts[target].update(usage, utilisation, poll.at)
        ]

    def _update_trackers(
        self, targets: list[str], mig_modes: tuple[bool | None, bool | None], host: HostProcesses, now: float
    ) -> None:
        """Keeps one usage tracker for each target, as MIG modes change and instances come and go."""
        first = self._mig_modes is None
        if not first and mig_modes == self._mig_modes and targets == list(self._trackers):
            return
        switched = not first and mig_modes != self._mig_modes
        changed_at = self._saved.changed_at if first and self._saved.modes in ("", self._modes) else now
        self._trackers = {
            target: self._trackers.get(target)
            or UsageTracker(host, target != WHOLE_GPU, first and target in self._saved.in_use, changed_at)
            for target in targets
        }
        for tracker in self._trackers.values() if switched else ():
            tracker.changed_at = now
        self._mig_modes = mig_modes
        self.proofs = {target: proof for target, proof in self.proofs.items() if target in targets}

    def saved(self, **others: Any) -> SavedGpu:
        """Returns the GPU's record for the state file.

        `others` holds the fields that other classes keep. They are passed in so that the record is copied only once,
        because this runs for every snapshot.
        """
        if self._mig_modes is not None:
            trackers = self._trackers
            others["in_use"] = tuple(target for target, tracker in trackers.items() if tracker.in_use)
            others["changed_at"] = max(filter(None, (each.changed_at for each in trackers.values())), default=None)
            others["modes"] = self._modes
        best, proofs = dict(self.best), dict(self.proofs)
        return replace(
            self._saved, identity=self.identity, numbered_at=self.numbered_at, best=best, proofs=proofs, **others
        )


def _instance_usage(instance: RawInstance, raw: RawPoll) -> RawUsage:
    """Returns a MIG instance's usage, completed with data from its GPU and from its sibling instances.

    Siblings are the other compute instances of the same GPU instance.
    """
    siblings = {
        pid: size
        for other in raw.instances
        if other is not instance and other.gpu_instance == instance.gpu_instance
        for pid, size in (other.usage.processes or {}).items()
    }
    mode = instance.usage.mode or raw.usage.mode
    return instance.usage._replace(mode=mode, os_managed=raw.usage.os_managed, siblings=siblings)
