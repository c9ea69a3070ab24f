"""Runs the main loop: when the facts change, it judges them, starts the probes that are due, saves and publishes."""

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
from gpu_health.history.query import Query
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
from gpu_health.sources import host
from gpu_health.sources.child import Child, malformed_messages
from gpu_health.sources.slurm_hooks import SlurmHooks
from gpu_health.state.folder import StateFolder
from gpu_health.verdict import access_rules, probe_safety
from gpu_health.verdict.judge import judge

# Faults expire and readings go stale even when no source reports anything, so snapshots never stop.
_LONGEST_TIME_WITHOUT_SNAPSHOT = 5.0
_WAIT_FOR_DISK = 0.2  # the seconds that a snapshot waits for each file to be written
# The seconds that start-up waits for the history file, which shows the kernel log records that are already recorded.
_WAIT_FOR_HISTORY = 2.0
_READ_PAUSES_EVERY = 0.25  # the seconds between two readings of the pauses
# The seconds that a command for some GPUs waits for the other GPUs. It needs them to compare the GPUs' links. The wait
# is short, because another GPU that hangs must not delay a Slurm Prolog.
_WAIT_FOR_NEIGHBOURS = 1.0

log = logging.getLogger(__name__)


class Monitor:
    """Watches the node and publishes snapshots. The daemon runs one all the time, and a command runs one briefly."""

    def __init__(
        self,
        settings: Settings,
        launcher: Launcher,
        folder: StateFolder,
        on_snapshot: Callable[[Snapshot], None],
        role: Role = DAEMON,
        names: Sequence[str] = (),
    ) -> None:
        """If `names` is given, only the named GPUs are probed and waited for."""
        # The number of GPUs expected on the node says nothing about how many a job was given.
        if not role.sees_whole_node:
            settings = settings.model_copy(update={"expect_gpus": None})
        self.policy = settings.policy()
        self.tasks = Tasks()
        self._folder, self._on_snapshot, self._role, self._names = folder, on_snapshot, role, names
        self._state_file = StateFile(folder, writable=role.is_daemon)
        last_state = self._state_file.load()
        saved = _for_this_boot(last_state, host.boot_id(settings.path_procfs))
        self._changes, self._timer = ChangeLog(), SnapshotTimer()
        self._start_times = ConditionStartTimes(saved.began, self.policy, time.monotonic())
        self._observer = observer = Observer(
            settings, launcher, folder, role, saved, self._timer, self._has_routine_probes, self._changes.note_xid
        )
        self._recording = observer.recording
        self.history = HistoryFile(folder, settings, self._recording, observer.node.cards, last_state, observer.changed)
        self.url = ""  # the URL at which the daemon listens
        self._has_begun = False
        procfs, sysfs = settings.path_procfs, settings.path_sysfs
        setup = ProbeOptions(
            observer, observer.node.records, self.policy, launcher, folder, procfs, sysfs, observer.left_behind
        )
        self._probes = Runner(
            setup, self.tasks, self._has_routine_probes, role.is_daemon, self._probe_ended, observer.changed
        )
        self.refresh, self.poll_now = observer.refresh, observer.poll_now
        self.expect_scrape = observer.nvml.expect_scrape
        self._slurm_hooks = SlurmHooks(folder.path, reads_incidents=role.is_daemon)
        self._ready = False
        # When to stop waiting for the other GPUs. It is set once the named GPUs have answered.
        self._neighbours_due = math.inf
        self._unix_offset = 0.0
        self._has_pauses_to_watch = asyncio.Event()
        self.snapshot = self._take_snapshot()

    async def run(self) -> None:
        """Runs the monitor until it is cancelled. If any of its tasks fails, that task's exception is raised."""
        if self._role.is_daemon:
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
        """Stops the tasks and the children, and saves the state.

        Children that are still alive after the timeout are killed when this process exits.
        """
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
    def is_complete(self) -> bool:
        """Says whether the latest snapshot is complete, so that more polling and probing would add nothing."""
        polled = self._ready or (self.snapshot.at >= self._neighbours_due and "kmsg" in self.snapshot.facts.sources)
        return polled and self.has_probed and self._timer.is_quiet

    @property
    def has_probed(self) -> bool:
        """Says whether every probe that the verdict needs has ended."""
        return not self._probes.is_incomplete

    # Requests from commands

    async def release_driver(self, timeout: float) -> list[int]:
        """Ends the children that the pauses forbid, and returns the pids of those still alive after the timeout."""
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
        # The processes that earlier daemons left behind are listed only if a child of this process is stuck too.
        # Otherwise the `pause` command itself waits for them.
        if held_by and facts.paused:
            held_by.update(self._observer.left_behind.alive())
        return sorted(held_by.union(of_earlier_daemons))

    async def clear(self, addresses: Sequence[str] | None, recurring: bool) -> tuple[int, bool]:
        """Clears the faults of the given GPUs, or of the whole node if `addresses` is None.

        Returns how many faults were cleared, and whether the change was saved to the state file.
        """
        cleared = self._observer.node.clear(addresses, time.monotonic(), recurring)
        self._recording.cleared(addresses, time.time(), recurring)
        log.info("faults were cleared on request", extra={"gpus": ",".join(addresses or ["all"]), "faults": cleared})
        is_saved = await self._state_file.save(self._saved(), timeout=3, force=True)
        await self.publish()
        return cleared, is_saved

    async def probe(
        self, names: Sequence[str], claim: Claim, deadline: float
    ) -> tuple[on_demand.OnDemandResult, Snapshot]:
        """Probes the named GPUs now, and returns the outcomes and a new snapshot. No names means every GPU."""
        # If the daemon has only just started, the first polls must finish first.
        while not (self._ready or self.is_complete) and time.monotonic() < deadline:
            await asyncio.sleep(AT_ONCE * 10)
        answer = await on_demand.probe(self._probes, names, claim, deadline)
        return answer, await self.publish()

    async def write_history(self) -> bool:
        """Brings the history file up to date before a query, and returns whether that has worked."""
        if self._observer.read_notices():
            await self.publish()
        return await self.history.catch_up()

    async def answer_history(self, query: Query) -> bytes:
        """Returns the history document for the query, as JSON. Raises OSError if the file can't be read."""
        return await self.history.answer(query, None if await self.write_history() else "unwritten")

    async def final_snapshot(self) -> Snapshot:
        """Publishes and returns the last snapshot of a command whose time is up, judged on what is known so far."""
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
        # The worker still has the old NVML library loaded. Only a new worker can show that the libraries were upgraded.
        if (
            failure
            and failure.code == probe_safety.DRIVER_MISMATCH
            and self._observer.node.records.get(key).streak == 1
        ):
            self._observer.nvml.restart()
        self._observer.changed()

    def _apply_pauses(self, facts: Facts) -> set[TargetKey]:
        """Stops or resumes the worker and the probes to match the pauses.

        Returns the targets that may not be probed.
        """
        if facts.paused:
            self._observer.close_driver()
        else:
            self._observer.open_driver(self.tasks)
        # A process that does not own the state folder is not told of new pauses, so it must keep reading them.
        if facts.pause or any(gpu.probes_paused for gpu in facts.gpus) or not self._folder.claimed:
            self._has_pauses_to_watch.set()
        else:
            self._has_pauses_to_watch.clear()
        return self._probes.stop(facts)

    async def _watch_pauses(self) -> None:
        while await self._has_pauses_to_watch.wait():
            await asyncio.sleep(_READ_PAUSES_EVERY)
            self._observer.read_pauses()

    def _children(self) -> list[Child]:
        return [child for child in self._observer.nvml.children if not child.exited.done()] + self._probes.children()

    def _count_stuck_children(self) -> int:
        return sum(child.stuck for child in self._children()) + len(self._observer.left_behind.alive())

    # Publishing

    async def _publish_forever(self) -> None:
        while True:
            await self._timer.until_due()
            await self.publish()

    async def publish(self) -> Snapshot:
        """Takes a snapshot, acts on it, saves the state, and then publishes and returns the snapshot."""
        timer, began = self._timer, time.process_time()
        timer.snapshot_begins()
        self._observer.new_round()
        snapshot = self._take_snapshot()
        quiet_until = snapshot.at + min(self.policy.poll_interval, _LONGEST_TIME_WITHOUT_SNAPSHOT) + 1
        timer.set_alarm(min(quiet_until, self._observer.node.next_change_at))
        self._wait_for_neighbours(snapshot)
        self._act_on(snapshot)
        # A counter is saved before it is shown, so that a restart never makes the counter go down.
        saved, status = self._saved(), self._state_file.status
        # The history is saved first, because saving the state file marks the kernel log's records as read.
        await self.history.save(_WAIT_FOR_DISK)
        await self._state_file.save(saved, _WAIT_FOR_DISK)
        if self.history.status.up:
            self._observer.tidy_notices()
        if snapshot.at >= self.snapshot.at:
            self.snapshot = snapshot
            self._on_snapshot(snapshot)
        timer.note_snapshot_cost(time.process_time() - began)
        if status != self._state_file.status or self._state_file.is_behind(saved):
            timer.changed(AT_ONCE if status != self._state_file.status else 1)
        return snapshot

    def _saved(self) -> Saved:
        saved, began = self._observer.saved(), self._start_times.saved()
        return replace(saved, began=began, url=self.url, unix_offset=self._unix_offset, saved_at=time.monotonic())

    def _disk_status(self) -> SourceStatus | None:
        """Returns one status for the state file and the history together, so that a full disk raises one alert."""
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
        if self._observer.node.records.note_explained_failures(snapshot.verdict, self.policy, snapshot.at):
            self._observer.changed()
        if self._has_begun and self._observer.node.judged(snapshot.verdict, snapshot.at):
            self._observer.changed()
        self._probes.start_due_probes(facts)
        if access_rules.root_could_help(facts):
            self._observer.access.ask_root(snapshot.at)
        elif access_rules.root_must_keep_off(facts) or snapshot.verdict.driver_up:
            self._observer.access.withdraw_request()

    def _forget_hangs(self, facts: Facts) -> None:
        """Forgets all hangs during a pause, because no call is left in the driver and the GPUs may be reset."""
        self._observer.node.hangs.forget()
        if _has_remembered_hang(facts):
            self._observer.changed()

    def _wait_for_neighbours(self, snapshot: Snapshot) -> None:
        """Sets how long to wait for the other GPUs, once all the named GPUs have answered."""
        answered = [gpu for gpu in snapshot.facts.gpus if gpu.poll]
        if self._names and all(any(selection.targets(gpu, [name]) for gpu in answered) for name in self._names):
            self._neighbours_due = min(self._neighbours_due, snapshot.at + _WAIT_FOR_NEIGHBOURS)
        if snapshot.at < self._neighbours_due < math.inf:
            self._timer.set_alarm(self._neighbours_due)

    def _take_snapshot(self) -> Snapshot:
        self._probes.follow_stuck()
        # Small changes of the offset are ignored, or timestamps would differ from scrape to scrape.
        if abs((unix_offset := time.time() - time.monotonic()) - self._unix_offset) > 0.25:
            self._unix_offset = unix_offset
            self._observer.node.cards.follow_clock(unix_offset)
        facts, now = self.refresh(), time.monotonic()
        own = {"state": self._disk_status(), "cuda": None if facts.paused else self._probes.status(facts)}
        own["slurm_hooks"], slurm_report, incidents = self._slurm_hooks.read(now)
        facts = replace(
            facts,
            stuck_probes=tuple(self._probes.stuck_pids()) if self._probes.is_stuck else (),
            sources={**facts.sources, **{name: status for name, status in own.items() if status}},
        )
        verdict = judge(facts, self.policy, now)
        self._ready |= "kmsg" in facts.sources and _first_poll_is_over(facts, verdict)
        verdict = self._start_times.add_start_times(verdict, self._ready, now)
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
                "gpu_exporter_malformed_messages_total": malformed_messages(),
                "gpu_exporter_dropped_log_lines_total": logs.dropped_lines(),
            },
            slurm=slurm_report,
            incidents=incidents,
            earlier_xids=self.history.earlier_xids,
        )
        # Changes are recorded only after `run` has read the history file, so that no change is recorded twice.
        if self._has_begun:
            self._recording.incidents_read(incidents)
            self._recording.judged(snapshot)
        changes = tuple(self._recording.changes)
        return replace(snapshot, changes=changes[-MAX_CHANGES:], changes_cut_short=len(changes) > MAX_CHANGES)


def _for_this_boot(saved: Saved | None, boot_id: str) -> Saved:
    """Returns the saved state if it is from this boot. Otherwise returns a new state that keeps only the cards."""
    if saved and saved.boot_id == boot_id:
        return saved
    now = time.monotonic()
    return Saved(1, boot_id, now, cards=cards.in_this_boot(saved, boot_id, now, time.time()) if saved else ())


def _has_remembered_hang(facts: Facts) -> bool:
    return any(trouble.is_remembered for trouble in facts.troubles)


def _first_poll_is_over(facts: Facts, verdict: Verdict) -> bool:
    """Says whether every GPU has answered or failed, so that others may act on the verdict.

    A hang remembered from an earlier daemon is shown at once. But the first poll is not over until the driver has had a
    chance to answer again.
    """
    has_failed_anew = facts.driver.trouble and not facts.driver.trouble.is_remembered and verdict.driver_up is False
    if _has_remembered_hang(facts) and not (facts.paused or has_failed_anew):
        return False
    if facts.paused or verdict.driver_up is False:
        return True
    count = facts.driver.count
    answered = sum(bool(gpu.gpu.poll or (gpu.gpu.trouble and gpu.conditions)) for gpu in verdict.gpus)
    return count is not None and answered >= max(count, len(verdict.gpus))
