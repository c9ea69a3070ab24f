"""Builds the status document, which is served as /status.json and shown by the status page, `check` and `doctor`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from gpu_health import __version__
from gpu_health.common.node_name import given_node_name
from gpu_health.common.text import iso_time
from gpu_health.model import fitness
from gpu_health.model.facts import WHOLE_GPU, Gpu, Identity, Memory, Owner, ProbeRecord, Process, Usage
from gpu_health.model.qualification import Qualification
from gpu_health.model.slurm_report import SlurmReport
from gpu_health.model.snapshot import Event, Snapshot
from gpu_health.model.status import (
    ConditionStatus,
    DeviceStatus,
    EventStatus,
    GpuNames,
    GpuStatus,
    InstanceStatus,
    MemoryStatus,
    OwnerStatus,
    ProbeStatus,
    ProcessStatus,
    QualifyStatus,
    SlurmStatus,
    Status,
    StepStatus,
    XidEventStatus,
)
from gpu_health.model.verdicts import Condition, GpuVerdict, InstanceVerdict, Step


def document(snapshot: Snapshot, demo: bool) -> Status:
    facts, verdict = snapshot.facts, snapshot.verdict
    status: Status = {
        "node": given_node_name(),
        "version": __version__,
        "demo": demo,
        "time": iso_time(snapshot.unix),
        "ready": snapshot.ready,
        "fit": fitness.of_node(snapshot),
        "driver": {"up": verdict.driver_up, "version": facts.driver.version, "cuda_version": facts.driver.cuda_version},
        "seen_by": dict(verdict.devices),
        "probes_paused": facts.pause is not None,
        "sees_host_processes": facts.sees_host_processes,
        "sources": {name: {"up": source.up, "detail": source.detail} for name, source in facts.sources.items()},
        "conditions": [_condition(found, snapshot) for found in verdict.conditions],
        "gpus": [_gpu(gpu, snapshot) for gpu in verdict.gpus],
        "history": _events(snapshot.changes),
        "history_cut_short": snapshot.changes_cut_short,
        "recent_xids": [_xid_event(event) for event in reversed(snapshot.recent_xids)],
        "recent_probes": _events(snapshot.recent_probes),
    }
    if snapshot.earlier_xids:
        status["earlier_xids"] = [_xid_event(event) for event in reversed(snapshot.earlier_xids)]
    if snapshot.hides_owners:
        status["hides_owners"] = True
    if snapshot.slurm:
        status["slurm"] = _slurm(snapshot.slurm)
    return status


def _slurm(report: SlurmReport) -> SlurmStatus:
    return {
        "drained_since": None if report.drained_since is None else iso_time(report.drained_since),
        "waiting_since": None if report.waiting_since is None else iso_time(report.waiting_since),
        "over_drain_limit": report.over_limit_at is not None,
        "dry_run": report.is_dry_run,
        "repair_stage": report.repair_stage,
    }


def _time(moment: float, snapshot: Snapshot) -> str:
    return iso_time(snapshot.unix_time(moment))


def step_status(step: Step) -> StepStatus:
    return {"text": step.text, "command": step.command} if step.command else {"text": step.text}


def _condition(found: Condition, snapshot: Snapshot) -> ConditionStatus:
    status: ConditionStatus = {
        "reason": found.reason,
        "effect": found.effect,
        "action": found.final_action,
        "makes_unfit": fitness.makes_unfit(found),
        "since": _time(snapshot.at if found.since is None else found.since, snapshot),
        "message": found.message,
        "fix": found.fix,
        "steps": list(map(step_status, found.steps)),
        "runbook": found.runbook,
    }
    if any(step.repair == "bus_reset" for step in found.steps):
        status["needs_bus_reset"] = True
    return status


def _names(gpu: Identity) -> GpuNames:
    return {"gpu": gpu.index, "uuid": gpu.uuid, "pci_bus_id": gpu.address}


def _events(events: Iterable[Event]) -> list[EventStatus]:
    """Returns the events, newest first."""
    return [
        {
            "time": iso_time(event.unix),
            **_names(event.gpu or Identity()),
            "summary": event.summary,
            "detail": event.detail,
        }
        for event in reversed(list(events))
    ]


def _xid_event(event: Event) -> XidEventStatus:
    return cast(XidEventStatus, {**_events([event])[0], "xid": event.xid, **_owner(event.owner)})


def _owner(owner: Owner) -> OwnerStatus:
    return cast(OwnerStatus, {name: value for name, value in vars(owner).items() if value})


def _process(process: Process) -> ProcessStatus:
    return {
        "pid": process.known_pid,
        "memory_bytes": process.memory,
        "mps_server": process.mps_server,
        **_owner(process.owner),
    }


def _memory(memory: Memory) -> MemoryStatus:
    return {
        "total_bytes": memory.total,
        "used_bytes": memory.used,
        "free_bytes": memory.free,
        "reserved_bytes": memory.reserved,
    }


def _probe(record: ProbeRecord, snapshot: Snapshot) -> ProbeStatus:
    failure = record.failure
    return {
        "success": record.success,
        "last_success": None if record.passed_at is None else _time(record.passed_at, snapshot),
        "error": {"phase": failure.phase, "error": failure.error} if failure else None,
        "skipped": record.last_skip,
        "seconds": {phase: round(seconds, 6) for phase, seconds in record.durations.items()},
    }


def _qualified(result: Qualification) -> QualifyStatus:
    return {
        "time": iso_time(result.unix),
        "outcome": result.outcome,
        "cause": result.cause,
        "message": result.message,
        "seconds": result.seconds,
        "speeds": dict(result.speeds),
        "power_limit_watts": result.setting.power_limit_watts,
        "pci_bus_id": result.address,
        "slot_lanes": result.setting.slot_lanes,
        "slot_generation": result.setting.slot_generation,
    }


def _device(
    verdict: GpuVerdict | InstanceVerdict, fit: bool | None, gpu: Gpu, target: str, usage: Usage, snapshot: Snapshot
) -> DeviceStatus:
    """Returns the keys that a whole GPU and a MIG instance have in common."""
    record, proof = gpu.probes.get(target), gpu.proof(target)
    status: DeviceStatus = {
        "state": verdict.state,
        "available": verdict.available,
        "fit": fit,
        "conditions": [_condition(found, snapshot) for found in verdict.conditions],
        "proof": {"time": _time(proof.at, snapshot), "by": proof.by} if proof else None,
        "qualify": _qualified(gpu.qualified[target]) if target in gpu.qualified else None,
        "compute_mode": usage.mode,
        "memory": _memory(usage.memory) if usage.memory else None,
        "unexplained_memory_bytes": usage.unexplained,
        "processes": list(map(_process, usage.processes or ())),
        "allocations": list(map(_owner, gpu.allocations.get(target, ()))),
        "probe": _probe(record, snapshot) if record else None,
    }
    if usage.drives_desktop:
        status["has_graphics_work"] = True
    return status


def _instance(verdict: InstanceVerdict, parent: GpuVerdict, snapshot: Snapshot) -> InstanceStatus:
    instance, fit = verdict.instance, fitness.of_instance(verdict, parent, snapshot.verdict)
    return {
        "mig_uuid": instance.uuid,
        "profile": instance.profile,
        "gpu_instance": instance.gpu_instance,
        "compute_instance": instance.compute_instance,
        **_device(verdict, fit, parent.gpu, instance.uuid, instance.usage, snapshot),
    }


def _gpu(verdict: GpuVerdict, snapshot: Snapshot) -> GpuStatus:
    gpu, identity, poll = verdict.gpu, verdict.gpu.identity, verdict.poll
    return {
        **_names(identity),
        "name": identity.name,
        "serial": identity.serial,
        "minor": identity.minor,
        **_device(
            verdict,
            fitness.of_gpu(verdict, snapshot.verdict),
            gpu,
            WHOLE_GPU,
            poll.usage if poll else Usage(),
            snapshot,
        ),
        "probes_paused": snapshot.facts.pause is not None or bool(gpu.probes_paused),
        "mig_enabled": poll.mig if poll else None,
        "mig_instances": [_instance(mig, verdict, snapshot) for mig in verdict.instances],
        "xids": [
            {"xid": count.xid, "severity": count.severity, "count": count.count, "last": iso_time(count.last_unix)}
            for count in gpu.xids
        ],
        "telemetry": {key: value for key, value in (poll.telemetry if poll else {}).items() if key.startswith("gpu_")},
    }
