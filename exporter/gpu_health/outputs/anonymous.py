"""Removes every job id, pod and pid from a snapshot before it is served, for the setting `owners.hide`."""

from __future__ import annotations

from dataclasses import replace

from gpu_health.history.anonymous import WITHHELD, may_name_a_process
from gpu_health.model import xids
from gpu_health.model.facts import Gpu, MigInstance, Owner, Poll, Process, SourceStatus, Usage
from gpu_health.model.snapshot import Event, Snapshot
from gpu_health.model.verdicts import Condition, GpuVerdict, Step

_SOURCES_THAT_NAME_JOBS = ("slurm_hooks", "job_mapping", "pod_resources", "container_logs")


def without_owners(snapshot: Snapshot) -> Snapshot:
    """Returns a snapshot that still shows how many processes use each GPU, and how much memory they have."""
    gpus = tuple(map(_judged_gpu, snapshot.verdict.gpus))
    sources = {
        name: SourceStatus(source.up, WITHHELD) if source.detail and name in _SOURCES_THAT_NAME_JOBS else source
        for name, source in snapshot.facts.sources.items()
    }
    changes = (
        replace(each, detail=WITHHELD) if may_name_a_process(each.summary) else each for each in snapshot.changes
    )
    return replace(
        snapshot,
        facts=replace(snapshot.facts, gpus=tuple(each.gpu for each in gpus), sources=sources),
        verdict=replace(snapshot.verdict, gpus=gpus, conditions=_conditions(snapshot.verdict.conditions)),
        changes=tuple(changes),
        recent_xids=tuple(map(_xid, snapshot.recent_xids)),
        earlier_xids=tuple(map(_xid, snapshot.earlier_xids)),
        hides_owners=True,
    )


def _xid(event: Event) -> Event:
    return replace(event, detail=f"{xids.summary(event.xid or 0)}.", owner=Owner())


def _conditions(conditions: tuple[Condition, ...]) -> tuple[Condition, ...]:
    """Gives each condition that may name a process the general message and advice of its reason."""
    return tuple(
        replace(found, message=found.traits.meaning, steps=(Step(found.traits.remedy.removesuffix(".")),))
        if found.traits.names_processes
        else found
        for found in conditions
    )


def _usage(usage: Usage) -> Usage:
    processes = (
        Process(0, each.memory, mps_server=each.mps_server, is_identified=False) for each in usage.processes or ()
    )
    return replace(usage, processes=tuple(processes)) if usage.processes else usage


def _instance(instance: MigInstance) -> MigInstance:
    return replace(instance, usage=_usage(instance.usage))


def _poll(poll: Poll | None) -> Poll | None:
    return poll and replace(poll, usage=_usage(poll.usage), instances=tuple(map(_instance, poll.instances)))


def _gpu(gpu: Gpu) -> Gpu:
    # A run of `qualify` that a job has interrupted names that job.
    qualified = {
        target: replace(result, message=WITHHELD) if result.outcome == "cant_tell" else result
        for target, result in gpu.qualified.items()
    }
    return replace(gpu, poll=_poll(gpu.poll), allocations={}, xid_hits=(), qualified=qualified)


def _judged_gpu(judged: GpuVerdict) -> GpuVerdict:
    instances = (
        replace(each, instance=_instance(each.instance), conditions=_conditions(each.conditions))
        for each in judged.instances
    )
    conditions = _conditions(judged.conditions)
    return replace(
        judged, gpu=_gpu(judged.gpu), poll=_poll(judged.poll), conditions=conditions, instances=tuple(instances)
    )
