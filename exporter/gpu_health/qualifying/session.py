"""One run of `qualify`, from asking who has the GPUs to recording what was found."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpu_health.config.settings import Settings
from gpu_health.control import qualify_results, qualify_runs
from gpu_health.control.state_folder import StateFolder
from gpu_health.errors import CannotTell
from gpu_health.launcher import Launcher
from gpu_health.model.facts import Facts
from gpu_health.model.measurements import Subject
from gpu_health.model.snapshot import Snapshot
from gpu_health.model.trials import Judged, Run, Trial
from gpu_health.monitor.monitor import Monitor
from gpu_health.outputs import status
from gpu_health.qualifying import admission, surroundings, under_slurm
from gpu_health.qualifying.early_failures import EarlyFailures
from gpu_health.qualifying.testing import Setup, Testing
from gpu_health.qualifying.under_slurm import DrainedNode, InsideJob
from gpu_health.qualifying.watch import Watch
from gpu_health.slurm.settings import HookSettings
from gpu_health.sources import host
from gpu_health.sources.files import read_text
from gpu_health.sources.process_names import running_programs
from gpu_health.threads import in_background
from gpu_health.verdict import qualify_guard, qualify_judge

# Of --for, this is kept for the children to free their memory, for the last readings and for the record.
_WINDING_UP, _WINDING_UP_SHARE = 3.0, 0.25
_NO_XIDS = "No Xid could have been heard: neither NVML's events nor the kernel log can be read."


class Request(NamedTuple):
    settings: Settings
    launcher: Launcher
    slurm: HookSettings
    slurm_job: str  # the one whose cgroup we are in
    names: Sequence[str]
    started: float
    seconds: float
    is_reserved: bool  # the user vouches that no other pod has the GPUs


async def qualify(monitor: Monitor, request: Request) -> tuple[Run, list[Judged]]:
    """Raises CannotTell if nothing on this node may be tested."""
    settings, folder = request.settings, StateFolder(request.settings.state_path)
    claim = await _claim(monitor, request)
    own_job = claim.job.id if isinstance(claim, InsideJob) else ""
    snapshot = await admission.between_probes(monitor)
    trials = admission.vetted(_wanted(snapshot, request, claim), snapshot, monitor.policy, own_job)
    free = [trial for trial in trials if not trial.refusal]
    admitted = [
        replace(trial, past=tuple(qualify_results.past_speeds(folder, trial.gpu.uuid, trial.instance)))
        for trial in surroundings.described(free, snapshot.facts, settings.path_sysfs, bool(own_job))
    ]
    if not admitted:
        run = Run(tuple(trials))
        return run, qualify_judge.judge(run)

    facts, deadline = snapshot.facts, request.started + request.seconds
    admitted, subjects = _with_memory_limits(admitted, facts, settings)
    watch = Watch(monitor, facts, admitted, settings.path_procfs, own_job)
    targets = [qualify_runs.Target(trial.gpu, trial.instance) for trial in admitted]
    with qualify_runs.announced(folder, targets, deadline - time.monotonic(), bool(own_job)) as announcement:
        drained = claim if isinstance(claim, DrainedNode) else None
        early = EarlyFailures(folder, settings.path_procfs)
        setup = Setup(settings, request.launcher, watch, announcement, drained, early, request.started, request.seconds)
        left = deadline - min(_WINDING_UP, _WINDING_UP_SHARE * request.seconds) - time.monotonic()
        run = await Testing(setup, admitted, subjects, max(0, left)).run()
        tested = {trial.uuid: trial for trial in run.trials}
        run = replace(
            run,
            trials=tuple(trial if trial.refusal else tested[trial.uuid] for trial in trials),
            has_every_gpu=not own_job and sum(not trial.instance for trial in admitted) == len(facts.gpus),
        )
        judged, news = await early.merge(qualify_judge.judge(run))
        note = qualify_results.record(folder, news, settings.path_procfs)
    hears_xids = any(facts.sources[name].up for name in ("nvml_events", "kmsg") if name in facts.sources)
    notes = ("" if hears_xids else _NO_XIDS, early.note, "" if settings.demo else note)
    return replace(run, notes=tuple(filter(None, notes))), judged


async def _claim(monitor: Monitor, request: Request) -> DrainedNode | InsideJob | None:
    """What the schedulers have to say."""
    settings = request.settings
    if monitor.refresh().paused:
        raise CannotTell("the exporter is paused, so something else needs the GPUs; `resume` ends the pause")
    if settings.demo:
        return None
    programs = running_programs(settings.path_procfs)
    seen = programs if host.sees_host_processes(settings.path_procfs) else None
    claim, _ = await asyncio.gather(
        in_background(lambda: under_slurm.claim(request.slurm, os.environ, request.slurm_job, seen)),
        admission.learn_allocations(monitor, settings),
    )
    if not (request.is_reserved or settings.owners_pod_resources):
        in_pod = bool(os.environ.get("KUBERNETES_SERVICE_HOST"))
        # Where Slurm itself runs in a pod, the GPUs are that pod's, and Slurm has spoken for them.
        if not (in_pod and claim) and (why := admission.why_pods_are_unknown(programs, in_pod)):
            raise CannotTell(why)
    return claim


def _wanted(snapshot: Snapshot, request: Request, claim: DrainedNode | InsideJob | None) -> list[Trial]:
    facts, names = snapshot.facts, request.names
    if not any(gpu.poll for gpu in facts.gpus):
        conditions = (*snapshot.verdict.conditions, *(each for gpu in snapshot.verdict.gpus for each in gpu.conditions))
        raise CannotTell(next((f"{each.reason}: {each.message}" for each in conditions), "NVML answers for no GPU"))
    if isinstance(claim, InsideJob):
        own = claim.own_devices(status.document(snapshot, request.launcher.simulated)["gpus"])
        return admission.of_the_job(admission.named(facts, names or own), own, claim.job.id)
    if not (names or request.settings.demo):
        names = admission.names_in_mask(facts, os.environ)
    return admission.named(facts, names)


def _with_memory_limits(trials: Sequence[Trial], facts: Facts, settings: Settings) -> tuple[list[Trial], list[Subject]]:
    """The least that each must test, and the most that it may take."""
    is_unified = _memory_is_the_hosts(facts, settings.path_procfs)
    spare = host.spare_memory(settings.path_procfs) if is_unified else None
    if is_unified and spare is None:
        raise CannotTell(f"the GPU's memory is the host's too, and {settings.path_procfs}/meminfo can't be read")
    limited, subjects = [], []
    for trial in trials:
        gpu = facts.gpu(trial.gpu.address)
        assert gpu and gpu.poll
        sharing = qualify_guard.sharing_memory(gpu.poll, trial.instance)
        sharers = sum(other.gpu == trial.gpu and other.instance in sharing for other in trials)
        usage, least = gpu.poll.targets()[trial.instance], 0
        cap = qualify_guard.memory_cap(usage, sharers, spare, len(trials))
        if cap and is_unified:
            least = qualify_guard.least_of_unified_memory(usage, cap, host.total_memory(settings.path_procfs) or 0)
        limited.append(replace(trial, least_memory=least))
        subjects.append(Subject(trial.uuid, trial.gpu.address, cap))
    return limited, subjects


def _memory_is_the_hosts(facts: Facts, procfs: Path) -> bool:
    """On Grace, the driver can be set to keep a GPU's memory from the operating system, if the GPU has any."""
    is_kept = 'CoherentGPUMemoryMode: "driver"' in read_text(procfs / "driver/nvidia/params")
    usages = [usage for gpu in facts.gpus if gpu.poll for usage in gpu.poll.targets().values()]
    return facts.machine.unified_memory and not (is_kept and all(usage.memory for usage in usages))
