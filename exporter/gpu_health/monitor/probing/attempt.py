"""Runs one probe from its start to its result. The GPU is polled again just before the probe makes a context."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from gpu_health.children.launcher import Launcher
from gpu_health.model.facts import Claim, Facts, Gpu, ProbeFailure, Skip
from gpu_health.model.policy import Policy
from gpu_health.monitor.probing import context_lock
from gpu_health.monitor.probing.records import OwnContext, ProbeRecords, ProbeResult, TargetKey
from gpu_health.sources import device_access, host
from gpu_health.sources.cuda import Probe, pinned_environment
from gpu_health.sources.host import CpuLimit
from gpu_health.sources.stuck_processes import StuckChildren
from gpu_health.state.folder import StateFolder
from gpu_health.verdict import probe_safety

_LONGEST_WAIT_FOR_A_TURN = 10.0
# Any process can hold a device's lock, so a probe with a claim does not wait for it. On a GPU that takes only one
# context, it waits just long enough for the context of the lock's holder to show in a poll.
_CONTEXT_SHOWS_WITHIN = 0.5
_LOOK_AGAIN_AFTER = 0.1  # the seconds between two polls while another probe's context is in the way
# The errors that cuInit returns when a device file is missing: not initialised, no device, a refused system call, and
# unknown.
_WITHOUT_DEVICE_FILE = (3, 100, 304, 999)


class ProbedNode(Protocol):
    """The part of the monitor from which probes get facts and fresh polls."""

    def refresh(self) -> Facts: ...
    async def poll_now(self, address: str) -> bool: ...


class ProbeOptions(NamedTuple):
    """The settings and objects that all probes of one process share."""

    node: ProbedNode
    records: ProbeRecords
    policy: Policy
    launcher: Launcher
    folder: StateFolder
    procfs: Path
    sysfs: Path
    left_behind: StuckChildren


class Attempt:
    """One probe of one target.

    The constructor starts the child, and raises OSError if that fails. The caller must end `probe.child` afterwards,
    and then close `held`, which releases the probe's locks.
    """

    def __init__(self, setup: ProbeOptions, gpu: Gpu, target: str, claim: Claim, facts: Facts) -> None:
        self._setup, self._gpu, self._target, self._claim = setup, gpu, target, claim
        self._key = TargetKey(gpu.identity.address, target)
        self._for_context = not self._why_no_context(gpu, facts)
        self.held = contextlib.AsyncExitStack()
        self._cpu_limit = CpuLimit(setup.procfs, setup.sysfs)
        self._context_began: float | None = None
        # If NVML never gave the GPU's UUID, the probe can only test whether CUDA starts at all.
        environment = pinned_environment((target or gpu.identity.uuid) if gpu.identity.uuid else None)
        self.probe = Probe(setup.launcher, environment, setup.policy.probe_timeout, self._cpu_limit.seconds_lost)

    @property
    def made_context(self) -> bool:
        return self._context_began is not None

    @property
    def seconds_on_context(self) -> float:
        """Returns the seconds since the probe began to make its context, not counting time lost to a CPU limit."""
        return 0 if self._context_began is None else self._running_time() - self._context_began

    @property
    def _longest_wait(self) -> float:
        return min(_LONGEST_WAIT_FOR_A_TURN, self._setup.policy.probe_timeout)

    def _running_time(self) -> float:
        return time.monotonic() - self._cpu_limit.seconds_lost()

    async def run(self, may_make_context: bool) -> ProbeResult:
        """Runs the probe's steps. If `may_make_context` is false, the probe only checks that CUDA starts."""
        probe = self.probe
        self.held.enter_context(self._setup.folder.announce("driver"))
        self._for_context &= may_make_context
        listed = await probe.list_devices()
        # For a GPU that NVML can't read, only cuInit was being tested. Under MIG, CUDA would also list another UUID.
        if listed and self._gpu.trouble:
            return self._skipped("unavailable")
        ordinal = self._ordinal() if listed else None
        if ordinal is None:
            return await self._without_device(probe.failure or probe_safety.NOT_LISTED)
        if not may_make_context:
            return self._skipped("unavailable")
        await self._take_turn(ordinal)
        if skipped := await self._check_before_context(ordinal):
            return skipped
        await self._exercise(ordinal)
        if probe.killed:
            return ProbeResult(skip="killed")
        if probe.failure and probe.failure.code and (skip := await self._skip_if_job_came_first(probe.failure)):
            return self._skipped(skip)
        return ProbeResult(probe.failure, durations=probe.durations, for_context=True)

    def _why_no_context(self, gpu: Gpu, facts: Facts) -> Skip | None:
        return probe_safety.why_no_context(gpu, self._target, facts, self._setup.policy, time.monotonic(), self._claim)

    def _skipped(self, skip: Skip) -> ProbeResult:
        """Returns the result of a probe that started CUDA but made no context."""
        return ProbeResult(skip=skip, durations=self.probe.durations, cuda_started=True, owes="context")

    def _ordinal(self) -> int | None:
        """Returns the target's position in CUDA's list of devices, or None if CUDA does not list the target."""
        # Old drivers report a MIG instance under the UUID of its GPU.
        for name in filter(None, (self._target, self._gpu.identity.uuid)):
            for ordinal, device in enumerate(self.probe.devices):
                if device.has_uuid(name) or (len(self.probe.devices) == 1 and "/" in self._target):
                    return ordinal
        return None

    async def _without_device(self, failure: ProbeFailure) -> ProbeResult:
        """Returns the result when cuInit failed or did not list the device. The GPU is not always to blame."""
        if self.probe.killed:
            return ProbeResult(skip="killed")
        if failure.code in _WITHOUT_DEVICE_FILE:
            instances = self._gpu.poll.instances if self._gpu.poll else ()
            instance = next((mig for mig in instances if mig.uuid == self._target), None)
            missing = device_access.missing_for_cuda(self._setup.procfs, self._gpu.identity.minor, instance)
            failure = replace(failure, missing_file=missing)
        if failure.code and not self._gpu.trouble and not probe_safety.is_obstacle(failure):
            _, gpu, facts = await self._poll_now()
            if gpu and (gpu.trouble or (gpu.poll and self._target not in gpu.poll.targets())):
                return ProbeResult(skip="unavailable", owes="start")  # the target has gone since the last poll
            if gpu and (skip := self._skip_that_explains(failure, gpu, facts)):
                return ProbeResult(skip=skip, owes="context")
        return ProbeResult(failure, durations=self.probe.durations, for_context=self._for_context)

    async def _take_turn(self, ordinal: int) -> None:
        """Waits for the device's lock, and shows the `pause` command that this process may soon have a context."""
        setup = self._setup
        timeout = self._longest_wait
        if self._claim != "none":
            timeout = 0 if self.probe.devices[ordinal].mode == "default" else _CONTEXT_SHOWS_WITHIN
        uuid = self._target or self._gpu.identity.uuid
        await self.held.enter_async_context(context_lock.turn_on(uuid, setup.folder.path, timeout))
        # This comes before the pauses are read again. So either this probe sees a new pause, or `pause` sees this
        # probe.
        if self._claim == "none":
            self.held.enter_context(setup.folder.announce("context"))

    async def _poll_now(self) -> tuple[bool, Gpu | None, Facts]:
        """Polls the GPU at once. Returns whether the same card answered, and the GPU and the facts after the poll."""
        answered = await self._setup.node.poll_now(self._key.address)
        facts = self._setup.node.refresh()
        gpu = facts.gpu(self._key.address)
        return answered and gpu is not None and gpu.identity.uuid == self._gpu.identity.uuid, gpu, facts

    async def _check_before_context(self, ordinal: int) -> ProbeResult | None:
        """Checks with a fresh poll that a context is still allowed. Returns a skipped result if it is not.

        The check is needed because cuInit takes seconds, in which a job may have started or the mode may have changed.
        """
        answered, gpu, facts = await self._poll_when_probes_have_left()
        if not (answered and gpu and gpu.poll):
            return self._skipped("unavailable")
        if skip := self._why_no_context(gpu, facts):
            return self._skipped(skip)
        mode = self.probe.devices[ordinal].mode
        if gpu.poll.targets()[self._target].mode is not None or mode == "default":
            return None
        if mode == "exclusive_process" and probe_safety.may_open_exclusive(self._setup.policy, self._claim):
            return None
        # NVML did not report the compute mode, so no poll will show when a context is allowed again. The probe
        # therefore owes nothing, and is tried again at its usual time.
        return replace(self._skipped("exclusive" if mode == "exclusive_process" else "unavailable"), owes=None)

    async def _poll_when_probes_have_left(self) -> tuple[bool, Gpu | None, Facts]:
        """Polls as `_poll_now` does, and polls again for as long as this probe must wait for another probe."""
        give_up_at, has_waited = time.monotonic() + self._longest_wait, False
        while True:
            answered, gpu, facts = await self._poll_now()
            if not (answered and gpu and self._must_wait(gpu, facts, has_waited)) or time.monotonic() > give_up_at:
                return answered, gpu, facts
            has_waited = True
            await asyncio.sleep(_LOOK_AGAIN_AFTER)

    def _must_wait(self, gpu: Gpu, facts: Facts, has_waited: bool = False) -> bool:
        """Says whether this probe has a claim, and only the context of another command's probe is in its way."""
        usage = gpu.poll.targets().get(self._target) if gpu.poll else None
        if self._claim == "none" or not usage or self._why_no_context(gpu, facts) != "in_use":
            return False
        # A probe's memory can still show for a moment after its process has left the list.
        return probe_safety.is_taken_by_a_probe(usage) or (has_waited and not usage.processes)

    async def _exercise(self, ordinal: int) -> None:
        """Has the child make a context and run its kernel, and records for how long the context exists."""
        records, child = self._setup.records, self.probe.child
        self._context_began = self._running_time()
        records.context_began(self._key, OwnContext(child.pid, host.in_host_pid_namespace()))
        child.exited.add_done_callback(lambda _: records.context_ended(self._key, child.pid, time.monotonic()))
        await self.probe.exercise(ordinal)

    async def _skip_if_job_came_first(self, failure: ProbeFailure) -> Skip | None:
        """Polls the GPU again after a failure. Returns a reason to skip if a job took the GPU before the probe did."""
        answered, gpu, facts = await self._poll_now()
        skip = self._skip_that_explains(failure, gpu, facts) if answered and gpu else None
        # A caller's probe gets a second try after "unavailable", and that try waits for the other probe to leave.
        return "unavailable" if skip and gpu and self._must_wait(gpu, facts) else skip

    def _skip_that_explains(self, failure: ProbeFailure, gpu: Gpu, facts: Facts) -> Skip | None:
        usage = gpu.poll.targets().get(self._target) if gpu.poll else None
        return self._why_no_context(gpu, facts) if usage and probe_safety.crowded_out(failure, usage) else None
