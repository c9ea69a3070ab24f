"""Watches the GPUs while they are tested: their readings, and whether someone else has come to want one."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpu_health.model.facts import Facts, Gpu, Poll, Usage
from gpu_health.model.measurements import Holding, Stage
from gpu_health.model.trials import Trial, Vitals
from gpu_health.monitor.monitor import Monitor
from gpu_health.qualifying import surroundings
from gpu_health.qualifying.lookout import Footprint, Lookout, Sight
from gpu_health.qualifying.vitals import VitalsLog
from gpu_health.sources import host
from gpu_health.verdict import qualify_guard

_REMEMBERED = 600  # of our own footprints: a minute's, which outlasts any poll that still counts
_LINGERING = 0.5  # the driver may list a child for so long after its end
_UNLISTED_WITHIN = 3.0  # at the very most
_FREED_WITHIN = 15.0  # and this is for its memory, which the driver wipes first
_LOOK_AGAIN = 0.1
_UNSEEN = "a process that can't be seen"


class _Watched(NamedTuple):
    trial: Trial
    sharing: list[str]  # the targets that have the same memory
    lookout: Lookout
    log: VitalsLog

    def usages(self, poll: Poll) -> list[Usage]:
        targets = poll.targets()
        return [targets[target] for target in self.sharing if target in targets]


class Watch:
    def __init__(self, monitor: Monitor, idle: Facts, trials: Sequence[Trial], procfs: Path, own_job: str) -> None:
        """`idle` are the facts by which the trials were let in."""
        self._monitor, self._own_job = monitor, own_job
        self._past: deque[tuple[float, Mapping[str, Holding]]] = deque([(0.0, {})], maxlen=_REMEMBERED)
        self._watched: dict[str, _Watched] = {}
        sight = Sight(host.lists_every_process(procfs), host.in_host_pid_namespace(), idle.machine.unified_memory)
        self._in_own_passes: set[str] = set()
        self.busy_cards: set[str] = set()  # the addresses of those that others have used at any time in the run
        least: dict[tuple[str, str], dict[int, int]] = {}
        for trial in trials:
            gpu = idle.gpu(trial.gpu.address)
            assert gpu and gpu.poll
            usage = gpu.poll.targets()[trial.instance]
            lookout = Lookout(usage, sight, least.setdefault((trial.gpu.name, trial.setting.mig_profile), {}))
            sharing = qualify_guard.sharing_memory(gpu.poll, trial.instance)
            self._watched[trial.uuid] = _Watched(trial, sharing, lookout, VitalsLog(gpu, idle, time.monotonic()))

    def why_give_way(self, holdings: Mapping[str, Holding], stages: Mapping[str, Stage]) -> str:
        """Takes in the latest readings. Empty while the GPUs are still ours alone."""
        now, facts = time.monotonic(), self._monitor.refresh()
        self.note(holdings)
        self._in_own_passes = {uuid for uuid, stage in stages.items() if stage != "peers"}
        self.busy_cards |= surroundings.busy_cards(facts, self._watched)
        reasons = []
        for uuid, watched in self._watched.items():
            if gpu := facts.gpu(watched.trial.gpu.address):
                watched.log.note(gpu, facts, is_computing=uuid in holdings and stages.get(uuid) == "compute")
                reasons.append(self._why_leave(watched, gpu, uuid in holdings, now))
        return next(filter(None, reasons), "")

    async def why_no_context(self, uuid: str, holdings: Callable[[], Mapping[str, Holding]]) -> str | None:
        """After a fresh poll: empty if it is still free, and None if NVML doesn't answer for it."""
        watched = self._watched[uuid]
        address, asked_at = watched.trial.gpu.address, time.monotonic()
        while await self._monitor.look(address):
            gpu, now = self._monitor.refresh().gpu(address), time.monotonic()
            if not (gpu and gpu.poll):
                break
            self.note(holdings())
            why = self._why_leave(watched, gpu, by_memory_too=True, now=now, lingering=0)
            if not why or now - asked_at > (_FREED_WITHIN if why.startswith(_UNSEEN) else _UNLISTED_WITHIN):
                return why
            await asyncio.sleep(_LOOK_AGAIN)  # it may be what our last child left
        return None

    async def last_readings(self, timeout: float) -> dict[str, Vitals]:
        """Once the children have ended, so that the errors of their last moments count too. 0 asks for none."""
        since = time.monotonic() if timeout else 0
        addresses = {watched.trial.gpu.address for watched in self._watched.values()}
        looks = [asyncio.create_task(self._monitor.look(address)) for address in addresses]
        await asyncio.wait(looks, timeout=timeout)
        for look in looks:
            look.cancel()
        self.why_give_way({}, {})
        return self.readings(since)

    def readings(self, since: float = 0) -> dict[str, Vitals]:
        return {uuid: watched.log.vitals(since) for uuid, watched in self._watched.items()}

    def note(self, holdings: Mapping[str, Holding]) -> None:
        self._past.append((time.monotonic(), holdings))

    def hottest(self) -> float | None:
        return max(filter(None, (watched.log.temperature for watched in self._watched.values())), default=None)

    def _why_leave(
        self, watched: _Watched, gpu: Gpu, by_memory_too: bool, now: float, lingering: float = _LINGERING
    ) -> str:
        trial, poll = watched.trial, gpu.poll
        if given := qualify_guard.given_to_others(gpu, trial.instance, self._own_job):
            return f"{trial} was given to {given}"
        if not poll:
            return ""
        if now - poll.at > self._monitor.policy.poll_timeout:
            # No job can start on a GPU that is lost, and the other GPUs' run should not be lost with it.
            is_blind = by_memory_too and not watched.log.has_seen_it_fail
            return f"NVML no longer says who uses {trial}" if is_blind else ""
        if not (usages := watched.usages(poll)):
            return f"the MIG instances of {trial.gpu} were changed"
        ours = self._footprint(watched, poll.at - poll.took - lingering)
        newcomer = watched.lookout.listed_newcomer(usages, ours)
        is_usual = trial.uuid in self._in_own_passes  # the child that joins the peers has other things in its contexts
        if not newcomer and by_memory_too and watched.lookout.has_unseen_newcomer(usages, ours, is_usual):
            newcomer = _UNSEEN
        return newcomer and f"{newcomer} came to {trial}"

    def _footprint(self, watched: _Watched, since: float) -> Footprint:
        uuids = [target or watched.trial.gpu.uuid for target in watched.sharing]
        moments = []
        for at, holdings in reversed(self._past):
            moments.append(Footprint.of([holdings[uuid] for uuid in uuids if uuid in holdings]))
            if at < since:
                break
        return Footprint.over(moments)
