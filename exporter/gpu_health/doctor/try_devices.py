"""Starts CUDA in the user's unchanged environment, and runs a kernel on each device that CUDA shows."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpu_health.children.launcher import Launcher
from gpu_health.doctor import daemon_knowledge, environment
from gpu_health.doctor.observations import Environment, Torch, VisibleDevice
from gpu_health.model.facts import Facts, Gpu, ProbeFailure, Usage
from gpu_health.monitor.monitor import Monitor
from gpu_health.monitor.probing import context_lock
from gpu_health.monitor.probing.plan import MAX_AT_ONCE
from gpu_health.sources.cuda import NO_MPS, CudaDevice, Probe
from gpu_health.state.daemon_findings import Findings
from gpu_health.verdict import probe_safety

_TRIES = 2  # A failed try is repeated, because a short job may have held the GPU during the first try.
_TRIES_AMONG_PROBES = 4  # the most tries when other probes keep the device busy


class DeviceCheckOptions(NamedTuple):
    monitor: Monitor
    launcher: Launcher
    variables: Mapping[str, str]
    timeout: float
    state_folder: Path
    known: Findings


class _Listing(NamedTuple):
    devices: list[CudaDevice]
    failure: ProbeFailure | None
    library: str = ""
    stuck_pid: int | None = None


def _identify(ordinal: int, device: CudaDevice, facts: Facts, mask: str) -> VisibleDevice:
    """Matches a device that CUDA lists to a GPU or MIG instance that NVML lists."""
    for gpu in facts.gpus:
        instances = [instance.uuid for instance in gpu.poll.instances] if gpu.poll else []
        target = next(filter(device.has_uuid, instances), None)
        if target is None and device.has_uuid(
            gpu.identity.uuid
        ):  # Old drivers give a MIG instance the UUID of its GPU.
            target = next((uuid for uuid in instances if uuid in mask), instances[0] if instances else "")
        if target is not None:
            return VisibleDevice(ordinal, target or gpu.identity.uuid, gpu.identity, target)
    return VisibleDevice(ordinal, device.name)


def _not_started(why: object) -> ProbeFailure:
    return ProbeFailure("init", "not_started", detail=str(why))


def _failure_of(probe: Probe) -> ProbeFailure | None:
    return _not_started("it was killed, perhaps by a memory limit") if probe.killed else probe.failure


async def _pid_if_stuck(probe: Probe) -> int | None:
    """Ends a probe that has failed, and returns its pid if it can't be killed."""
    return probe.child.pid if probe.failure and not await probe.child.ended() else None


class DeviceCheck:
    """Lists the devices that CUDA shows, and tries each of them in a child process."""

    def __init__(self, options: DeviceCheckOptions, seen: Environment) -> None:
        self._options, self._seen = options, seen
        self._at_once = asyncio.Semaphore(MAX_AT_ONCE)
        # The facts of each GPU, polled while `doctor` held the lock that lets only one probe at a time create a context
        # there. A poll at any other time could see another user's `doctor` on the GPU, and mistake it for a job.
        self._gpus_while_locked: dict[str, Gpu] = {}

    async def list_devices(self, timeout: float) -> Environment:
        """Starts CUDA, and returns the environment with the visible devices or with the failure."""
        variables, seen = self._options.variables, self._seen
        listing = await self._list(variables, timeout)
        facts, failure = self.facts(), listing.failure
        if not failure:
            devices = (_identify(*listed, facts, seen.mask or "") for listed in enumerate(listing.devices))
            return replace(seen, devices=tuple(devices), library=listing.library)
        minors = (gpu.identity.minor for gpu in facts.gpus if gpu.poll and gpu.identity.minor is not None)
        return replace(
            seen,
            failure=failure,
            stuck_pid=listing.stuck_pid,
            library=listing.library,
            file_problems=environment.device_file_problems(minors),
            works_without_mps=self._may_be_mps(failure)
            and not (await self._list({**variables, **NO_MPS}, timeout)).failure,
        )

    async def try_devices(self, seen: Environment) -> Environment:
        return replace(seen, devices=tuple(await asyncio.gather(*map(self._try, seen.devices))))

    @contextlib.asynccontextmanager
    async def devices_for_a_tensor(self, seen: Environment, torch: Torch) -> AsyncIterator[Sequence[int]]:
        """Gives one device of each compute capability on which PyTorch may make a context, and holds their locks.

        Only a device on which `doctor`'s own kernel worked is given, and an idle one is preferred.
        """
        # If the counts differ, PyTorch's cuda:N may be another device than ours.
        worked = [device for device in seen.devices if device.tried and not device.failure]
        worked = worked if torch.count == len(seen.devices) else []
        worked.sort(key=lambda device: (bool((usage := self._usage(device)) and usage.in_use), device.uuid))
        chosen: dict[tuple[int, int] | None, int] = {}
        options = self._options
        async with contextlib.AsyncExitStack() as held:
            # Every `doctor` takes its locks in this order, so that two of them never wait for each other.
            for device in sorted(worked, key=lambda device: torch.capability_of(device.cuda) or ()):
                if (capability := torch.capability_of(device.cuda)) in chosen:
                    continue
                async with contextlib.AsyncExitStack() as lock:
                    await lock.enter_async_context(
                        context_lock.turn_on(device.uuid, options.state_folder, options.timeout)
                    )
                    if self._has_place_for_pytorch(device, await self._poll_now(device)):
                        chosen[capability] = device.cuda
                        held.push_async_exit(lock.pop_all())
            yield list(chosen.values())

    def _has_place_for_pytorch(self, device: VisibleDevice, usage: Usage | None) -> bool:
        if (gpu := self._gpu(device)) and gpu.qualify_run(device.target):
            return False
        if not (usage and (usage.in_use or usage.other_probe)):
            return True
        return probe_safety.has_room(usage) and usage.mode != "exclusive_process"

    def facts(self) -> Facts:
        facts = self._options.monitor.refresh()
        gpus = tuple(self._gpus_while_locked.get(gpu.key, gpu) if not gpu.trouble else gpu for gpu in facts.gpus)
        return daemon_knowledge.with_hangs(replace(facts, gpus=gpus), self._options.known)

    def _may_be_mps(self, failure: ProbeFailure) -> bool:
        has_other_cause = probe_safety.is_obstacle(failure) or failure.error == "wrong_result"
        return not has_other_cause and bool(self._seen.mps_pipe or failure.code in probe_safety.MPS_ERRORS)

    @contextlib.asynccontextmanager
    async def _probe(self, variables: Mapping[str, str], timeout: float) -> AsyncIterator[Probe]:
        probe = Probe(self._options.launcher, variables, timeout)
        try:
            yield probe
        finally:
            await probe.child.ended()

    async def _list(self, variables: Mapping[str, str], timeout: float) -> _Listing:
        try:
            async with self._probe(variables, timeout) as probe:
                await probe.list_devices()
                return _Listing(probe.devices, _failure_of(probe), probe.library, await _pid_if_stuck(probe))
        except OSError as error:
            return _Listing([], _not_started(error.strerror))

    async def _try(self, device: VisibleDevice) -> VisibleDevice:
        """Tries one device, and repeats the try after an error. If MPS may be the cause, also tries without MPS."""
        if self._seen.asked not in (None, device.cuda):
            return device
        if any(gpu.hang and gpu.identity == device.gpu for gpu in self._options.known.gpus):
            return replace(device, skipped="hung")
        async with self._at_once:
            errors = 0
            for _ in range(_TRIES_AMONG_PROBES):
                tried = await self._try_once(device, self._options.variables)
                errors += tried.tried
                is_repeatable = tried.failure and (tried.failure.code or tried.failure.error == "not_started")
                if tried.skipped != "other_probes" and (errors == _TRIES or not is_repeatable):
                    break
            usage = self._usage(device)
            if tried.failure and self._may_be_mps(tried.failure) and not (usage and usage.mode == "exclusive_process"):
                without_mps = await self._try_once(device, {**self._options.variables, **NO_MPS})
                return replace(tried, works_without_mps=without_mps.tried and not without_mps.failure)
            return tried

    async def _try_once(self, device: VisibleDevice, variables: Mapping[str, str]) -> VisibleDevice:
        options = self._options
        try:
            # The context lock is taken after the slow cuInit, and is held until the context is gone.
            async with contextlib.AsyncExitStack() as lock, self._probe(variables, options.timeout) as probe:
                if not await probe.list_devices() or len(probe.devices) <= device.cuda:
                    no_device = _failure_of(probe) or probe_safety.NOT_LISTED
                    return replace(device, tried=True, failure=no_device, stuck_pid=await _pid_if_stuck(probe))
                await lock.enter_async_context(context_lock.turn_on(device.uuid, options.state_folder, options.timeout))
                usage = await self._poll_now(device)
                # A new context would make the qualify run stop.
                if (gpu := self._gpu(device)) and gpu.qualify_run(device.target):
                    return replace(device, skipped="qualifying")
                if usage and usage.in_use and not probe_safety.has_room(usage):
                    return replace(device, skipped="in_use")
                await probe.exercise(device.cuda)
                # A job or another probe may have started meanwhile.
                if (failure := _failure_of(probe)) and failure.code:
                    await probe.child.ended()
                    for view in filter(None, (usage, await self._poll_now(device))):
                        if view.other_probe and not view.in_use and probe_safety.crowded_out(failure, view):
                            return replace(device, skipped="other_probes")
                return replace(device, tried=True, failure=failure, stuck_pid=await _pid_if_stuck(probe))
        except OSError as error:
            return replace(device, tried=True, failure=_not_started(error.strerror))

    async def _poll_now(self, device: VisibleDevice) -> Usage | None:
        """Polls the device's GPU now, remembers the result, and returns the device's usage."""
        if device.gpu:
            await self._options.monitor.poll_now(device.gpu.address)
            if gpu := self._options.monitor.refresh().gpu(device.gpu.address):
                self._gpus_while_locked[gpu.key] = gpu
        return self._usage(device)

    def _gpu(self, device: VisibleDevice) -> Gpu | None:
        return self._gpus_while_locked.get(device.gpu.address) if device.gpu else None

    def _usage(self, device: VisibleDevice) -> Usage | None:
        gpu = self._gpu(device)
        return gpu.poll.targets().get(device.target) if gpu and gpu.poll else None
