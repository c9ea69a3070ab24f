"""Runs the sources, and passes what they report to the node's state."""

from __future__ import annotations

import asyncio
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from gpu_health.children.channel import WORKER_NAME
from gpu_health.children.launcher import Launcher
from gpu_health.common.tasks import Tasks
from gpu_health.common.text import PROGRAM
from gpu_health.config.settings import Settings
from gpu_health.model.facts import NODE, Access, Facts, Gpu, Identity, KernelLine, KernelRecord, Pause
from gpu_health.model.incidents import IncidentEvent
from gpu_health.monitor.faults import Moment, ReceivedXid
from gpu_health.monitor.gpu_state import PollHelpers
from gpu_health.monitor.inventory import SourceData
from gpu_health.monitor.node import NodeState
from gpu_health.monitor.ownership import Ownership
from gpu_health.monitor.pace import AT_ONCE, SnapshotTimer
from gpu_health.monitor.qualify_watch import QualifyWatch
from gpu_health.monitor.recording import HistoryRecorder
from gpu_health.monitor.role import Role
from gpu_health.monitor.state_format import Saved
from gpu_health.monitor.usage import HostProcesses
from gpu_health.sources import device_access, host, owners, slurm_hooks
from gpu_health.sources.device_access import DeviceAccess
from gpu_health.sources.kmsg import KernelLog
from gpu_health.sources.machine import read_machine
from gpu_health.sources.nvml import NvmlSupervisor
from gpu_health.sources.nvml_messages import RawPoll
from gpu_health.sources.pci import Bus, PciScanner
from gpu_health.sources.stuck_processes import StuckChildren
from gpu_health.state import pauses
from gpu_health.state.folder import StateFolder
from gpu_health.state.job_notices import NoticeReader

# The PATH of sudo on Red Hat systems, which does not even include /usr/local/bin.
_SUDOS_PATH = "/sbin:/bin:/usr/sbin:/usr/bin"
# After one GPU's poll, the next snapshot waits up to this many seconds for the other GPUs, so that a round of polls is
# published once.
_REST_OF_THE_ROUND = 0.3


def own_command(folder: StateFolder, for_a_job: bool) -> str:
    """Returns the command with which root can run this program, for `Machine.own_command`.

    sudo has its own PATH, which includes no virtual environment or unpacked archive, so a full path may be needed.
    Inside a job with no daemon, the result is empty: an administrator must not be told to run a user's copy as root.
    """
    program = sys.argv[0]
    if os.path.basename(program) != PROGRAM or shutil.which(PROGRAM, path=_SUDOS_PATH):
        return PROGRAM
    try:
        if for_a_job and not folder.has_daemon():
            return ""
    # The daemon belongs to another user, so another copy of the program is installed.
    except OSError:
        return PROGRAM
    return shlex.quote(os.path.abspath(program))


def _moment() -> Moment:
    return Moment(time.monotonic(), time.time())


class Observer:
    """Connects the sources (NVML, the kernel log, the PCI bus and others) to the node's state and the history."""

    def __init__(
        self,
        settings: Settings,
        launcher: Launcher,
        folder: StateFolder,
        role: Role,
        saved: Saved,
        timer: SnapshotTimer,
        is_probed: Callable[[Gpu], bool],
        on_xid: Callable[[ReceivedXid], None],
    ) -> None:
        self._settings, self._folder, self._role, self._timer, self._on_xid = settings, folder, role, timer, on_xid
        procfs, daemon_uid = settings.path_procfs, folder.owner()
        self._sees_host = host.sees_host_processes(procfs)
        command = own_command(folder, for_a_job=not role.sees_whole_node)
        self._machine = replace(read_machine(procfs, settings.path_sysfs), own_command=command)
        # Inside a job, this process runs in the job's pod. The pod is left out of the facts, so that no message advises
        # changing the exporter's Helm chart.
        if not role.sees_whole_node:
            self._machine = replace(self._machine, pod=None)
        elif role.is_daemon and (pod := self._machine.pod):
            pod = replace(pod, first_driver=host.module_version(procfs, settings.path_sysfs))
            self._machine = replace(self._machine, pod=pod)
        self._hidden_instances: dict[str, int | None] = {}
        processes = HostProcesses(
            host.lists_every_process(procfs),
            lambda pid: owners.is_probe(pid, daemon_uid),
            lambda pid: os.path.exists(f"{procfs}/{pid}"),
            lambda pid: owners.is_named_like_ours(procfs, pid),
        )
        self._ownership = Ownership(settings, self.changed)
        helpers = PollHelpers(settings.policy(), processes, self._ownership.describe, self._ownership.owner_of)
        self.node = NodeState(
            saved, helpers, not role.sees_whole_node, is_probed, self._ownership.allocations, time.monotonic()
        )
        self.recording = HistoryRecorder(self.node, saved, os.urandom(6).hex(), settings.probe_timeout)
        self._notices = NoticeReader(folder, saved.boot_id) if role.is_daemon else None
        self.left_behind = StuckChildren(procfs, daemon_uid, settings.poll_timeout, settings.probe_timeout)
        interval, timeout = settings.poll_interval, settings.poll_timeout
        self.nvml = NvmlSupervisor(
            launcher,
            interval,
            timeout,
            self,
            self._workers_left_behind,
            self.node.hangs.any,
            role.is_daemon,
            role.needs_fresh_counters,
        )
        self.kernel_log = KernelLog(
            settings.kmsg_path, saved.kmsg_position, saved.kmsg_stamp, self._on_kernel_record, self.changed
        )
        self._pci = PciScanner(settings.path_sysfs) if role.sees_whole_node else None
        # The daemon can ask a service that runs as root to load the driver. If the previous daemon already found no
        # driver, that service is assumed to have tried and failed.
        root_has_failed = "driver_not_loaded" in saved.began.get(NODE, {})
        self.access = DeviceAccess(procfs, settings.path_sysfs, role.is_daemon, root_has_failed)
        # The demo's GPUs have no device files, whatever the real machine has.
        self._has_device_files = not launcher.simulated
        self._nvml_task: asyncio.Task[None] | None = None
        self._polled_in_round: set[str] = set()  # the GPUs that were polled since the last snapshot
        self._pauses: tuple[Pause, ...] = ()
        self.qualify = QualifyWatch(folder, settings.poll_timeout)
        # The GPUs must be known before the old records of the kernel log are read.
        self.refresh()

    def start(self, tasks: Tasks) -> None:
        tasks.spawn(self.kernel_log.run())
        for source in self._ownership.sources.values():
            tasks.spawn(source.run())

    def open_driver(self, tasks: Tasks) -> None:
        """Starts the NVML worker, unless it is already running."""
        self._nvml_task = self._nvml_task or tasks.spawn(self._run_nvml())

    def close_driver(self) -> None:
        """Ends the NVML worker for a pause, and forgets its polls."""
        if self._nvml_task:
            self._close_nvml()
            self.node.driver_closed(time.monotonic())

    def _close_nvml(self) -> None:
        """Ends the NVML worker. The next snapshot starts a new worker, unless a pause forbids that."""
        if self._nvml_task:
            self._nvml_task.cancel()
            self._nvml_task = None
        for worker in self.nvml.children:
            worker.end()
        self.nvml.forget()
        self.access.reset_growth()

    def _workers_left_behind(self) -> list[int]:
        """Returns the pids of the workers that earlier processes left behind.

        A command inside a job gets an empty list and always starts a worker, because the job's GPUs may work while
        other GPUs hang.
        """
        return self.left_behind.alive(WORKER_NAME) if self._role.sees_whole_node else []

    async def _run_nvml(self) -> None:
        with self._folder.announce("driver"):
            try:
                await self.nvml.run()
            finally:
                await asyncio.gather(*(worker.ended() for worker in self.nvml.children))

    # Callbacks from the sources

    def changed(self) -> None:
        self._timer.changed(AT_ONCE)

    def identified(self, identity: Identity) -> None:
        if self.node.identified(identity):
            self.recording.card_was_swapped(identity.address)
        self.recording.identified(identity, self.node.cards.identify(identity), time.time())

    def polled(self, address: str, poll: RawPoll) -> None:
        now = time.monotonic()
        self.node.polled(address, poll, now, self.qualify.runs_during(poll.began, poll.began + poll.took, now))
        self._hidden_instances[address] = self._count_hidden_instances(address, poll)
        self._polled_in_round.add(address)
        is_complete = len(self._polled_in_round) + len(self.nvml.troubles) >= (self.nvml.driver.count or 0)
        self._timer.changed(0 if is_complete else _REST_OF_THE_ROUND)

    def _count_hidden_instances(self, address: str, poll: RawPoll) -> int | None:
        """Returns how many of the GPU's MIG instances NVML did not show, or None if that is unknown.

        This is counted right after the poll, so that an instance made later is not mistaken for a hidden instance.
        """
        # A job is meant to see only its own instances.
        if not poll.mig or (poll.instances and not self._role.sees_whole_node):
            return 0
        count = device_access.count_instances(self._settings.path_procfs, self.node.card_in(address)[0].minor)
        return count and max(0, count - len(poll.instances))

    def heard_xid(self, address: str, xid: int, earliest: float) -> None:
        self.read_notices()
        self._pass_on(self.node.nvml_xid(address, xid, earliest, _moment()), None)

    def _on_kernel_record(self, record: KernelRecord, line: KernelLine) -> None:
        self.read_notices()
        record, moment = self.node.with_full_address(record), _moment()
        if record.kind != "xid":
            self.recording.kernel_record(record, line, moment)
        left = line.times
        while left:
            times = 1 if self.node.may_match_nvml_event(record) else left
            self._pass_on(self.node.kernel_record(record, line.is_live, moment, times), line)
            left -= times

    def _pass_on(self, xid: ReceivedXid | None, line: KernelLine | None) -> None:
        if line is None or line.is_live:
            self.nvml.raise_alarm()
        if xid:
            self.recording.xid(xid, line)
            self._on_xid(xid)
        self.changed()

    # Requests from the monitor and the probes

    def new_round(self) -> None:
        self._polled_in_round.clear()

    def read_notices(self) -> bool:
        """Learns from the Slurm hooks which jobs have begun or ended. Returns whether there was any news."""
        moment = _moment()
        notices = self._notices.new_notices(moment.now) if self._notices else []
        for notice in notices:
            self.node.tenants.take(notice)
            self.recording.jobs.stopped(notice, moment)
        return bool(notices)

    def tidy_notices(self) -> None:
        """Removes the notices about jobs that have ended. The history must have recorded these jobs."""
        if self._notices:
            self._notices.tidy(lambda notice: self.node.tenants.running.get(notice.job) == notice, time.monotonic())

    def read_pauses(self) -> tuple[Pause, ...]:
        found = pauses.current(self._folder, tidy=self._folder.claimed)
        if found != self._pauses:
            self._pauses = found
            self.changed()
        return found

    def refresh(self) -> Facts:
        """Brings the node's state up to now, and returns the facts."""
        for card, result in self.node.cards.take_results(self.qualify.results(), self.recording.boot_id, *_moment()):
            self.recording.qualified(card, result)
        facts = self.node.advance(self._read_sources(), time.monotonic())
        self.read_notices()
        if any(gpu.faults for gpu in facts.gpus) and (reset := self._last_reset()):
            self.node.was_reset(reset.gpus, reset.seconds_since_boot)
            return self.node.facts()
        return facts

    def _last_reset(self) -> IncidentEvent | None:
        """Returns the last GPU reset of the Slurm hooks that has worked, if it was in this boot."""
        log = slurm_hooks.read_incidents(self._folder.path)
        reset = log.last("reset_done") if log else None
        return reset if reset and reset.boot_id == self.recording.boot_id else None

    async def poll_now(self, address: str) -> bool:
        """Polls one GPU at once, and returns whether the GPU answered."""
        index, asked_at = self.node.index_of(address), time.monotonic()
        if index is None or not await self.nvml.poll_now(index):
            return False
        # The index may belong to another GPU by now, so the address of the answer is checked.
        return any(gpu.address == address and poll.at >= asked_at for gpu, poll in self.node.polls().items())

    def saved(self) -> Saved:
        return self.node.saved(self.kernel_log.position, self.kernel_log.stamp)

    def _read_access(self, bus: Bus | None) -> Access:
        """Returns what this process can reach of the driver's module and device files.

        If NVML failed and the module or a device file has appeared since, the worker is restarted to try again.
        """
        driver = self.nvml.driver
        troubles = [trouble.kind for trouble in (driver.trouble, *self.nvml.troubles.values()) if trouble]
        lacks_something = "error" in troubles or (bus and driver.count is not None and driver.count < len(bus.gpus))
        if not (lacks_something or driver.opened_at is None or driver.count is None or self._machine.pod):
            self.access.reset_growth()
            return Access()
        access = self.access.read(time.monotonic())
        if self.access.has_grown and lacks_something and "hung" not in troubles:
            self._close_nvml()
            self.changed()
        # The daemon's sandbox may hide a driver or device files that jobs can use. A command inside a job has the same
        # access as the job, so what it can't reach is really missing for the job.
        if not self._role.sees_whole_node:
            access = replace(access, is_confined=False, driver_may_load=False)
        return access if self._has_device_files else replace(access, gpu_minors=None)

    def _read_sources(self) -> SourceData:
        procfs, nvml = self._settings.path_procfs, self.nvml
        bus = self._pci.scan() if self._pci else None
        access = self._read_access(bus)
        driver = nvml.driver
        if driver.trouble:
            driver = replace(driver, module_version=host.module_version(procfs, self._settings.path_sysfs))
        elif driver.count and self._machine.container and self._role.sees_whole_node:
            driver = replace(driver, hosts_library=host.replacement_version(procfs))
        allocations = {name: source.status for name, source in self._ownership.sources.items()}
        statuses = {"nvml_events": nvml.events, "kmsg": self.kernel_log.status, **allocations}
        return SourceData(
            driver,
            nvml.identities,
            nvml.troubles,
            bus,
            self.read_pauses(),
            {name: status for name, status in statuses.items() if status},
            self._sees_host,
            host.excluded_gpus(procfs) if bus and len(bus.gpus) != driver.count else 0,
            dict(self._hidden_instances),
            access,
            self._timer.awake_since(),
            machine=self._machine,
            qualifying=self.qualify.runs(time.monotonic()),
        )
