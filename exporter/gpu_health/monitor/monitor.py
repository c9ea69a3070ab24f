"""The loop: whenever the facts change, it judges them once, starts the probes that are due, saves and publishes."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpu_health.children.launcher import Launcher
from gpu_health.common import logs
from gpu_health.common.tasks import Tasks
from gpu_health.config.settings import Settings
from gpu_health.model import selection
from gpu_health.model.facts import Claim, Facts, Gpu, SourceStatus
from gpu_health.model.snapshot import Snapshot
from gpu_health.model.verdicts import Verdict
from gpu_health.monitor import cards
from gpu_health.monitor.changes import ChangeLog, ConditionStartTimes, recent_xids
from gpu_health.monitor.faults import Moment
from gpu_health.monitor.history_file import HistoryFile
from gpu_health.monitor.observer import Observer
from gpu_health.monitor.pace import AT_ONCE, SnapshotTimer
from gpu_health.monitor.probing import on_demand
from gpu_health.monitor.probing.attempt import ProbeOptions
from gpu_health.monitor.probing.records import ProbeResult, TargetKey
from gpu_health.monitor.probing.runner import Runner
from gpu_health.monitor.recording import MAX_CHANGES
from gpu_health.monitor.role import DAEMON, Role
from gpu_health.monitor.state_file import StateFile
from gpu_health.monitor.state_format import Saved
from gpu_health.sources import child as child_messages
from gpu_health.sources import host
from gpu_health.sources.child import Child
from gpu_health.sources.slurm_hooks import SlurmHooks
from gpu_health.state.folder import StateFolder
from gpu_health.verdict import access_rules, probe_safety
from gpu_health.verdict.judge import judge

_LONGEST_QUIET = 5.0  # holds expire and readings go stale even when no source speaks
_WAIT_FOR_DISK = 0.2
_WAIT_FOR_HISTORY = 2.0  # at the start, to learn which of the kernel log's records it has
_WATCH_PAUSES = 0.25
_WAIT_FOR_NEIGHBOURS = 1.0  # links are judged against theirs, but one that hangs must not hold up a prolog

log = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self,
        settings: Settings,
        launcher: Launcher,
        folder: StateFolder,
        on_snapshot: Callable[[Snapshot], None],
        role: Role = DAEMON,
        names: Sequence[str] = (),
    ) -> None:
        """With `names`, only those GPUs are probed and waited for."""
        if not role.sees_whole_node:  # the node's count says nothing of a job's share
            settings = settings.model_copy(update={"expect_gpus": None})
        self.policy = settings.policy()
        self.tasks = Tasks()
        self._folder, self._on_snapshot, self._role, self._names = folder, on_snapshot, role, names
        self._state_file = StateFile(folder, writable=role.keeps_watch)
        last_state = self._state_file.load()
        saved = _for_this_boot(last_state, host.boot_id(settings.path_procfs))
        self._changes, self._dates, self._pace = (
            ChangeLog(),
            ConditionStartTimes(saved.began, self.policy, time.monotonic()),
            SnapshotTimer(),
        )
        self._observer = observer = Observer(
            settings, launcher, folder, role, saved, self._pace, self._has_routine_probes, self._changes.note_xid
        )
        self._recording = observer.recording
        self.history = HistoryFile(folder, settings, self._recording, observer.node.cards, last_state, observer.changed)
        self.url = ""  # the daemon's
        self._has_begun = False
        procfs, sysfs = settings.path_procfs, settings.path_sysfs
        setup = ProbeOptions(
            observer, observer.node.records, self.policy, launcher, folder, procfs, sysfs, observer.left_behind
        )
        self._probes = Runner(setup, self.tasks, self._has_routine_probes, role.keeps_watch, self._probe_ended)
        self.refresh, self.look = observer.refresh, observer.look
        self.expect_scrape = observer.nvml.expect_scrape
        self._slurm_hooks = SlurmHooks(folder.path)
        self._ready = False
        self._neighbours_due = math.inf  # until the named GPUs have answered
        self._unix_offset = 0.0
        self._has_pauses_to_watch = asyncio.Event()
        self.snapshot = self._take_snapshot()

    async def run(self) -> None:
        """Until cancelled. If any of its parts fails, it raises."""
        if self._role.keeps_watch:
            self.history.start(self.tasks)
            await self.history.save(_WAIT_FOR_HISTORY)
        self._has_begun = True
        self._observer.start(self.tasks)
        self.tasks.spawn(self._publish_forever())
        self.tasks.spawn(self._watch_pauses())
        self._apply_pauses(self.refresh())
        self._observer.changed()
        await self.tasks.failure

    async def close(self, timeout: float = 3) -> None:
        """Children that outlast the timeout are killed when we exit."""
        children = self._children()
        self.tasks.close()
        for child in children:
            child.end()
        self._recording.pending.watch("stopped", time.monotonic(), time.time())
        await self.history.close(timeout / 4)
        await self._state_file.save(self._saved(), timeout / 4, force=True)
        if children:
            await asyncio.wait([child.exited for child in children], timeout=timeout / 2)

    @property
    def settled(self) -> bool:
        """Whether the latest snapshot has all that polling and probing can add."""
        polled = self._ready or (self.snapshot.at >= self._neighbours_due and "kmsg" in self.snapshot.facts.sources)
        return polled and self.has_probed and self._pace.is_quiet

    @property
    def has_probed(self) -> bool:
        return not self._probes.is_incomplete

    # What commands ask for

    async def let_go(self, timeout: float) -> list[int]:
        """Ends what the pauses forbid, and returns the pids of the children that still live after the timeout."""
        facts = self.refresh()
        stopped = self._apply_pauses(facts)
        children = self._children() if facts.paused else self._probes.children(stopped.__contains__)
        if children:
            await asyncio.wait([child.exited for child in children], timeout=timeout)
        await self.publish()
        held_by = {child.pid for child in children if not child.exited.done()}
        of_earlier_daemons = (
            record.stuck_pid
            for gpu in self.snapshot.facts.gpus
            for target, record in gpu.probes.items()
            if record.stuck_pid and probe_safety.is_paused(gpu, target, facts, "none")
        )
        if held_by and facts.paused:  # if none of ours is stuck, `pause` waits for these by itself
            held_by.update(self._observer.left_behind.alive())
        return sorted(held_by.union(of_earlier_daemons))

    async def clear(self, addresses: Sequence[str] | None) -> tuple[int, bool]:
        """Returns how many faults were forgotten, and whether that is saved. None means the whole node."""
        cleared = self._observer.node.clear(addresses, time.monotonic())
        self._recording.cleared(addresses, time.time())
        log.info("faults were cleared on request", extra={"gpus": ",".join(addresses or ["all"]), "faults": cleared})
        is_saved = await self._state_file.save(self._saved(), timeout=3, force=True)
        await self.publish()
        return cleared, is_saved

    async def probe(
        self, names: Sequence[str], claim: Claim, deadline: float
    ) -> tuple[on_demand.OnDemandResult, Snapshot]:
        while not (self._ready or self.settled) and time.monotonic() < deadline:  # the daemon has only just started
            await asyncio.sleep(AT_ONCE * 10)
        answer = await on_demand.probe(self._probes, names, claim, deadline)
        return answer, await self.publish()

    async def last_word(self) -> Snapshot:
        """The verdict of a command that has no more time to give."""
        self.policy = replace(self.policy, out_of_time=True)
        return await self.publish()

    # Probes and pauses

    def _has_routine_probes(self, gpu: Gpu) -> bool:
        return self._role.has_routine_probes and self.policy.probes and bool(selection.targets(gpu, self._names))

    def _probe_ended(self, gpu: Gpu, target: str, result: ProbeResult) -> None:
        key, failure = TargetKey(gpu.identity.address, target), result.failure
        self._observer.node.probed(key, result, time.monotonic())
        if not (result.skip or (failure and probe_safety.is_obstacle(failure))):
            self._changes.note_probe(gpu.identity, target, failure)
            if failure:
                self._recording.probe_failed(gpu.identity, target, failure, Moment(time.monotonic(), time.time()))
        # The worker still has the old NVML mapped. If the libraries were upgraded, only a new one will say so.
        if (
            failure
            and failure.code == probe_safety.DRIVER_MISMATCH
            and self._observer.node.records.get(key).streak == 1
        ):
            self._observer.nvml.restart()
        self._observer.changed()

    def _apply_pauses(self, facts: Facts) -> set[TargetKey]:
        """Returns the targets whose probes a pause forbids."""
        if facts.paused:
            self._observer.let_go_of_driver()
        else:
            self._observer.hold_driver(self.tasks)
        # Nobody tells a process that doesn't own the folder of a new pause.
        if facts.pause or any(gpu.probes_paused for gpu in facts.gpus) or not self._folder.claimed:
            self._has_pauses_to_watch.set()
        else:
            self._has_pauses_to_watch.clear()
        return self._probes.stop(facts)

    async def _watch_pauses(self) -> None:
        while await self._has_pauses_to_watch.wait():
            await asyncio.sleep(_WATCH_PAUSES)
            self._observer.read_pauses()

    def _children(self) -> list[Child]:
        return [child for child in self._observer.nvml.children if not child.exited.done()] + self._probes.children()

    def _count_stuck_children(self) -> int:
        return sum(child.stuck for child in self._children()) + len(self._observer.left_behind.alive())

    # Publishing

    async def _publish_forever(self) -> None:
        while True:
            await self._pace.until_due()
            await self.publish()

    async def publish(self) -> Snapshot:
        pace, began = self._pace, time.process_time()
        pace.snapshot_begins()
        self._observer.new_round()
        snapshot = self._take_snapshot()
        quiet_until = snapshot.at + min(self.policy.poll_interval, _LONGEST_QUIET) + 1
        pace.set_alarm(min(quiet_until, self._observer.node.look_again_at))
        self._wait_for_neighbours(snapshot)
        self._act_on(snapshot)
        # A count is saved before it is shown, so that no restart makes it fall.
        saved, status = self._saved(), self._state_file.status
        await self.history.save(_WAIT_FOR_DISK)  # first, since the state file's place in the kernel log moves on
        await self._state_file.save(saved, _WAIT_FOR_DISK)
        if snapshot.at >= self.snapshot.at:
            self.snapshot = snapshot
            self._on_snapshot(snapshot)
        pace.snapshot_cost(time.process_time() - began)
        if status != self._state_file.status or self._state_file.is_behind(saved):
            pace.changed(AT_ONCE if status != self._state_file.status else 1)
        return snapshot

    def _saved(self) -> Saved:
        saved, began = self._observer.saved(), self._dates.saved()
        return replace(saved, began=began, url=self.url, unix_offset=self._unix_offset, saved_at=time.monotonic())

    def _disk_status(self) -> SourceStatus | None:
        """One source stands for all files, so that a full disk is one alert."""
        state, history = self._state_file.status, self.history.status
        if not state or not (state.up and history.up):
            return history if state and state.up else state
        return SourceStatus(
            True, "; ".join(filter(None, [state.detail, history.detail, self._observer.qualify.trouble]))
        )

    def _act_on(self, snapshot: Snapshot) -> None:
        facts = snapshot.facts
        self._apply_pauses(facts)
        if facts.paused and not (self._children() or self._observer.left_behind.alive()):
            self._forget_hangs(facts)
        if self._observer.node.records.note_excuses(snapshot.verdict, self.policy, snapshot.at):
            self._observer.changed()
        if self._has_begun and self._observer.node.judged(snapshot.verdict, snapshot.at):
            self._observer.changed()
        self._probes.review(facts)
        if access_rules.root_could_help(facts):
            self._observer.access.ask_root(snapshot.at)
        elif access_rules.root_must_keep_off(facts) or snapshot.verdict.driver_up:
            self._observer.access.withdraw_request()

    def _forget_hangs(self, facts: Facts) -> None:
        """No call is left in the driver, and the GPUs may be reset during the pause."""
        self._observer.node.hangs.forget()
        if _has_remembered_hang(facts):
            self._observer.changed()

    def _wait_for_neighbours(self, snapshot: Snapshot) -> None:
        heard = [gpu for gpu in snapshot.facts.gpus if gpu.poll]
        if self._names and all(any(selection.targets(gpu, [name]) for gpu in heard) for name in self._names):
            self._neighbours_due = min(self._neighbours_due, snapshot.at + _WAIT_FOR_NEIGHBOURS)
        if snapshot.at < self._neighbours_due < math.inf:
            self._pace.set_alarm(self._neighbours_due)

    def _take_snapshot(self) -> Snapshot:
        self._probes.follow_stuck()
        facts, now = self.refresh(), time.monotonic()
        if abs(time.time() - now - self._unix_offset) > 0.25:  # else timestamps would jitter from scrape to scrape
            self._unix_offset = time.time() - now
        own = {"state": self._disk_status(), "cuda": None if facts.paused else self._probes.status(facts)}
        own["slurm_hooks"] = self._slurm_hooks.read(now)
        facts = replace(
            facts,
            stuck_probes=tuple(self._probes.stuck_pids()) if self._probes.is_stuck else (),
            sources={**facts.sources, **{name: status for name, status in own.items() if status}},
        )
        verdict = judge(facts, self.policy, now)
        self._ready |= "kmsg" in facts.sources and _first_poll_is_over(facts, verdict)
        verdict = self._dates.date(verdict, self._ready, now)
        self._changes.note(verdict, facts.sources)
        snapshot = Snapshot(
            facts,
            verdict,
            now,
            now + self._unix_offset,
            self._ready,
            (),
            recent_xids(facts.gpus),
            self._changes.recent_probes(),
            {
                "gpu_exporter_worker_starts_total": self._observer.nvml.starts,
                "gpu_exporter_stuck_children": self._count_stuck_children(),
                "gpu_exporter_kmsg_lost_records_total": self._observer.kernel_log.lost,
                "gpu_exporter_state_errors_total": self._state_file.errors + self.history.errors,
                "gpu_exporter_malformed_messages_total": child_messages.malformed_messages(),
                "gpu_exporter_dropped_log_lines_total": logs.dropped_lines(),
            },
        )
        if self._has_begun:  # until then, we don't know which changes the history already has
            self._recording.judged(snapshot)
        changes = tuple(self._recording.changes)
        return replace(snapshot, changes=changes[-MAX_CHANGES:], changes_cut_short=len(changes) > MAX_CHANGES)


def _for_this_boot(saved: Saved | None, boot_id: str) -> Saved:
    if saved and saved.boot_id == boot_id:
        return saved
    now = time.monotonic()
    return Saved(1, boot_id, now, cards=cards.in_this_boot(saved, boot_id, now, time.time()) if saved else ())


def _has_remembered_hang(facts: Facts) -> bool:
    return any(trouble.is_remembered for trouble in facts.troubles)


def _first_poll_is_over(facts: Facts, verdict: Verdict) -> bool:
    """A remembered hang is shown at once, but nobody should act on it before the driver has had its chance."""
    has_failed_anew = facts.driver.trouble and not facts.driver.trouble.is_remembered and verdict.driver_up is False
    if _has_remembered_hang(facts) and not (facts.paused or has_failed_anew):
        return False
    if facts.paused or verdict.driver_up is False:
        return True
    count = facts.driver.count
    heard = sum(bool(gpu.gpu.poll or (gpu.gpu.trouble and gpu.conditions)) for gpu in verdict.gpus)
    return count is not None and heard >= max(count, len(verdict.gpus))
