"""Turns a snapshot into metric samples, grouped by the labels that they share."""

from __future__ import annotations

import math
import platform
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import get_args

from gpu_health import __version__
from gpu_health.model import fitness
from gpu_health.model.facts import (
    COMPUTE_MODES,
    DRIVER_EVENTS,
    INTERCONNECT_EVENTS,
    NEVER_PROBED,
    PHASES,
    SEVERITIES,
    SKIPS,
    WHOLE_GPU,
    Gpu,
    Memory,
    Owner,
    Poll,
    Process,
)
from gpu_health.model.incidents import RETURNS, EventKind, IncidentLog
from gpu_health.model.qualification import Speed
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.readings import READINGS
from gpu_health.model.slurm_report import SlurmReport
from gpu_health.model.snapshot import Snapshot
from gpu_health.model.verdicts import STATES, Condition, GpuVerdict, InstanceVerdict
from gpu_health.outputs.catalogue import FAMILIES, for_instance

MAX_OWNERS = 16  # the most owners named on one GPU; the rest are summed as "other"

Labels = tuple[tuple[str, str], ...]
Sample = tuple[str, Labels, float | None]  # A sample whose value is None is left out of the page.
Group = tuple[Labels, Iterable[Sample]]

_READINGS: dict[str, tuple[str, Labels]] = {
    row.key: (row.metric, (row.label,) if row.label else ()) for row in READINGS if row.metric in FAMILIES
}
_OWNER_LABELS = FAMILIES["gpu_owner_processes"].labels
_ALLOCATION_LABELS = FAMILIES["gpu_allocation_info"].labels
_HIT_LABELS = FAMILIES["gpu_xid_owner_last_timestamp_seconds"].labels[1:]
_SENSORS: dict[str, tuple[ReadingKey, ReadingKey]] = {  # each sensor's reading and limit
    "gpu": ("gpu_temperature_celsius", "gpu_temperature_limit_celsius:gpu_max"),
    "memory": ("gpu_memory_temperature_celsius", "gpu_temperature_limit_celsius:memory_max"),
}
_KERNEL_EVENTS = {"gpu_kernel_events_total": DRIVER_EVENTS, "gpu_interconnect_events_total": INTERCONNECT_EVENTS}


def _text(value: object) -> str:
    return "" if value is None else str(value)


def groups(snapshot: Snapshot, demo: bool) -> Iterator[Group]:
    """Yields a group of samples for each GPU, for each MIG instance, and for the node."""
    for each in snapshot.verdict.gpus:
        gpu, identity = each.gpu, each.gpu.identity
        labels = (("gpu", _text(identity.index)), ("uuid", identity.uuid), ("pci_bus_id", identity.address))
        yield labels, _gpu(each, snapshot)
        for instance in each.instances:
            yield (*labels, ("mig_uuid", instance.instance.uuid)), _instance(instance, gpu, bool(each.poll), snapshot)
    yield (), _node(snapshot, demo)


def _conditions(metric: str, conditions: Iterable[Condition]) -> Iterator[Sample]:
    for each in conditions:
        yield metric, (("reason", each.reason), ("effect", each.effect), ("action", each.final_action)), 1


def _gpu(verdict: GpuVerdict, snapshot: Snapshot) -> Iterator[Sample]:
    gpu, identity = verdict.gpu, verdict.gpu.identity
    about = (("name", identity.name), ("serial", identity.serial), ("vbios", identity.vbios))
    yield "gpu_info", (*about, ("minor", _text(identity.minor))), 1
    for state in STATES:
        yield "gpu_state", (("state", state),), state == verdict.state
    yield "gpu_available", (), verdict.available
    yield "gpu_fit", (), fitness.of_gpu(verdict, snapshot.verdict)
    yield from _conditions("gpu_condition", verdict.conditions)
    yield "gpu_last_poll_timestamp_seconds", (), snapshot.unix_time(gpu.poll.at) if gpu.poll else None
    # Wait until the old kernel log records are read. Before that, a count could be lower than one that was already
    # served.
    if "kmsg" in snapshot.facts.sources:
        yield from _xids(gpu)
    yield from _probes(gpu, WHOLE_GPU, snapshot)
    yield from _qualified(gpu, WHOLE_GPU)
    if (result := gpu.qualified.get(WHOLE_GPU)) and verdict.state != "unavailable":
        yield from _speeds(result.speeds)
    yield from _allocations(gpu.allocations.get(WHOLE_GPU, ()))
    if verdict.poll:
        yield from _poll(verdict.poll)


def _poll(poll: Poll) -> Iterator[Sample]:
    usage = poll.usage
    for mode in COMPUTE_MODES if usage.mode else ():
        yield "gpu_compute_mode", (("mode", mode),), mode == usage.mode
    yield "gpu_mig_enabled", (), poll.mig
    yield "gpu_mig_pending_enabled", (), poll.mig_pending
    yield "gpu_mig_instances", (), None if poll.mig is None else len(poll.instances)
    if usage.processes is not None:
        yield "gpu_processes", (), len(usage.processes)
        yield "gpu_mps_server_running", (), any(process.mps_server for process in usage.processes)
        yield from _owners(usage.processes)
    if usage.memory:
        yield from _memory("gpu_memory", usage.memory)
        yield "gpu_memory_reserved_bytes", (), usage.memory.reserved
    for key, value in poll.telemetry.items():
        if reading := _READINGS.get(key):
            yield reading[0], reading[1], value
    for sensor, (key, limit_key) in _SENSORS.items():
        limit = poll.telemetry.get(limit_key, math.inf)
        if (excess := poll.telemetry.get(key, 0) - limit) > 0:
            yield "gpu_temperature_excess_celsius", (("sensor", sensor),), excess


def _memory(prefix: str, memory: Memory) -> Iterator[Sample]:
    yield f"{prefix}_used_bytes", (), memory.used
    yield f"{prefix}_free_bytes", (), memory.free
    yield f"{prefix}_total_bytes", (), memory.total


def _instance(verdict: InstanceVerdict, gpu: Gpu, fresh: bool, snapshot: Snapshot) -> Iterator[Sample]:
    instance = verdict.instance
    numbers = (
        ("gpu_instance", _text(instance.gpu_instance)),
        ("compute_instance", _text(instance.compute_instance)),
    )
    yield "gpu_mig_info", (("profile", instance.profile), *numbers), 1
    yield "gpu_mig_available", (), verdict.available
    yield from _conditions("gpu_mig_condition", verdict.conditions)
    yield from _probes(gpu, instance.uuid, snapshot)
    yield from _qualified(gpu, instance.uuid)
    yield from _allocations(gpu.allocations.get(instance.uuid, ()))
    if fresh:
        usage = instance.usage
        yield "gpu_mig_processes", (), None if usage.processes is None else len(usage.processes)
        yield from _memory("gpu_mig_memory", usage.memory) if usage.memory else ()
        for key, value in instance.telemetry.items():
            if (metric := for_instance(key)) in FAMILIES:
                yield metric, (), value


def _owner_labels(owner: Owner, names: tuple[str, ...]) -> Labels:
    return tuple((name, value) for name in names if (value := getattr(owner, name)))


def _labels_for_other_owners(named: Iterable[Labels]) -> Labels:
    """Returns the labels for all the owners beyond MAX_OWNERS. Each label has the value "other"."""
    names = dict.fromkeys(name for labels in named for name, _ in labels) or ["slurm_job"]
    return tuple((name, "other") for name in names)


def _owners(processes: Iterable[Process]) -> Iterator[Sample]:
    owned: dict[Labels, list[int | None]] = {}
    for process in processes:
        owned.setdefault(_owner_labels(process.owner, _OWNER_LABELS), []).append(process.memory)
    if len(owned) > MAX_OWNERS:  # The owners with the most memory keep their names.
        rest = sorted(owned, key=lambda labels: (-sum(filter(None, owned[labels])), labels))[MAX_OWNERS:]
        sizes = [size for labels in rest for size in owned.pop(labels)]
        owned.setdefault(_labels_for_other_owners(rest), []).extend(sizes)
    for labels, sizes in owned.items():
        yield "gpu_owner_processes", labels, len(sizes)
        yield "gpu_owner_memory_bytes", labels, None if None in sizes else sum(filter(None, sizes))


def _allocations(owners: Iterable[Owner]) -> Iterator[Sample]:
    given = list(dict.fromkeys(_owner_labels(owner, _ALLOCATION_LABELS) for owner in owners))
    if rest := given[MAX_OWNERS:]:
        given[MAX_OWNERS:] = [_labels_for_other_owners(rest)]
    for labels in given:
        yield "gpu_allocation_info", labels, 1


def _xids(gpu: Gpu) -> Iterator[Sample]:
    by_severity = dict.fromkeys(SEVERITIES, 0)
    latest: dict[str, float] = {}
    for each in gpu.xids:
        by_severity[each.severity] += each.count
        latest[each.xid] = max(latest.get(each.xid, 0), each.last_unix)
        yield "gpu_xid_errors_total", (("xid", each.xid), ("xid_severity", each.severity)), each.count
    for xid, unix in latest.items():
        yield "gpu_xid_last_timestamp_seconds", (("xid", xid),), unix
    owned = [(labels, hit) for hit in gpu.xid_hits if (labels := _owner_labels(hit.owner, _HIT_LABELS))]
    for labels, hit in owned[-MAX_OWNERS:]:
        yield "gpu_xid_owner_last_timestamp_seconds", (("xid", str(hit.xid)), *labels), hit.unix
    for severity, count in by_severity.items():
        yield "gpu_xid_by_severity_total", (("xid_severity", severity),), count


def _probes(gpu: Gpu, target: str, snapshot: Snapshot) -> Iterator[Sample]:
    record, proof = gpu.probes.get(target, NEVER_PROBED), gpu.proof(target)
    yield "gpu_last_proof_timestamp_seconds", (), snapshot.unix_time(proof.at) if proof else None
    yield "gpu_probe_success", (), record.success
    yield (
        "gpu_probe_last_success_timestamp_seconds",
        (),
        record.passed_at and snapshot.unix_time(record.passed_at),
    )
    yield (
        "gpu_probe_last_failure_timestamp_seconds",
        (),
        record.failed_at and snapshot.unix_time(record.failed_at),
    )
    yield "gpu_probe_attempts_total", (), record.attempts
    for phase in PHASES:
        yield "gpu_probe_failures_total", (("phase", phase),), record.failures.get(phase, 0)
    for phase, seconds in record.durations.items():
        yield "gpu_probe_duration_seconds", (("phase", phase),), round(seconds, 6)
    for skip in SKIPS:
        yield "gpu_probe_skipped_total", (("reason", skip),), record.skips.get(skip, 0)
    if record.failure:
        yield "gpu_probe_error_info", (("phase", record.failure.phase), ("error", record.failure.error)), 1


def _qualified(gpu: Gpu, target: str) -> Iterator[Sample]:
    if result := gpu.qualified.get(target):
        yield "gpu_qualify_last_timestamp_seconds", (("outcome", result.outcome),), round(result.unix, 3)


def _speeds(speeds: Mapping[Speed, float]) -> Iterator[Sample]:
    """Yields the memory speed and the arithmetic speed that qualify measured.

    The other speeds are left out, to limit the number of series for each GPU. For an unavailable GPU, the caller leaves
    out these two as well, to make room for the series of the GPU's errors and conditions.
    """
    unit: Speed = "tensor" if "tensor" in speeds else "fp32"
    yield "gpu_qualify_memory_bytes_per_second", (), speeds.get("memory")
    yield "gpu_qualify_flops", (("unit", unit),), speeds.get(unit)


def _samples_by_label(metric: str, label: str, values: Mapping[str, float]) -> Iterator[Sample]:
    return ((metric, ((label, name),), value) for name, value in values.items())


def _node_totals(gpus: Sequence[GpuVerdict]) -> Iterator[Sample]:
    """Yields totals for the node, so that fleet-wide rules read a few series for each node and not for each GPU."""
    states = [each.state for each in gpus]
    yield from _samples_by_label(
        "gpu_node_gpus", "state", {state: states.count(state) for state in STATES} if gpus else {}
    )
    known = [each.available for each in gpus if each.available is not None]
    yield "gpu_node_gpus_available", (), sum(known) if known else None
    polls = [each.poll for each in gpus if each.poll]
    modes = {
        "exclusive_process": [poll.usage.mode == "exclusive_process" for poll in polls if poll.usage.mode],
        "mig": [poll.mig for poll in polls if poll.mig is not None],
    }
    yield from _samples_by_label(
        "gpu_node_mode_ratio", "mode", {mode: sum(on) / len(on) for mode, on in modes.items() if on}
    )
    loads = [poll.telemetry["gpu_utilization_ratio"] for poll in polls if "gpu_utilization_ratio" in poll.telemetry]
    yield "gpu_node_utilization_ratio", (), round(sum(loads) / len(loads), 4) if loads else None
    watts = [poll.telemetry["gpu_power_watts"] for poll in polls if "gpu_power_watts" in poll.telemetry]
    yield "gpu_node_power_watts", (), round(sum(watts), 3) if watts else None
    namespaces = Counter(name for verdict in gpus for name in _namespaces(verdict))
    yield from _samples_by_label("gpu_node_namespace_gpus", "pod_namespace", namespaces)


def _namespaces(verdict: GpuVerdict) -> list[str]:
    """Returns the namespaces whose pods run on the GPU, or were given the GPU or one of its MIG instances."""
    owners = [owner for given in verdict.gpu.allocations.values() for owner in given]
    if verdict.poll:
        owners += [process.owner for process in verdict.poll.usage.processes or ()]
    return sorted({owner.pod_namespace for owner in owners if owner.pod_namespace})[:MAX_OWNERS]


def _slurm(report: SlurmReport) -> Iterator[Sample]:
    yield "gpu_slurm_drained_since_timestamp_seconds", (), report.drained_since and round(report.drained_since, 3)
    yield "gpu_slurm_waiting_since_timestamp_seconds", (), report.waiting_since and round(report.waiting_since, 3)
    yield "gpu_slurm_over_drain_limit", (), None if report.over_limit_at is None else 1
    yield "gpu_slurm_dry_run", (), 1 if report.is_dry_run else None
    if report.repair_stage:
        yield "gpu_slurm_repair_stage", (("stage", report.repair_stage),), 1


def _incidents(log: IncidentLog) -> Iterator[Sample]:
    for kind in get_args(EventKind):
        if kind in RETURNS:
            labels = (("how", kind.removeprefix("returned_")),)
            yield "gpu_slurm_returns_total", labels, log.counts.get(kind, 0)
            yield "gpu_slurm_outage_seconds_total", labels, round(log.outage_seconds.get(kind, 0), 3)
        else:
            yield "gpu_slurm_repair_events_total", (("event", kind),), log.counts.get(kind, 0)


def _node(snapshot: Snapshot, demo: bool) -> Iterator[Sample]:
    facts, verdict, driver = snapshot.facts, snapshot.verdict, snapshot.facts.driver
    yield "gpu_node_fit", (), fitness.of_node(snapshot)
    yield "gpu_driver_up", (), verdict.driver_up
    if driver.version and not driver.trouble:
        yield (
            "gpu_driver_info",
            (("driver_version", driver.version), ("cuda_version", driver.cuda_version)),
            1,
        )
    yield from _samples_by_label("gpu_devices", "seen_by", verdict.devices)
    yield from _node_totals(verdict.gpus)
    yield from _conditions("gpu_node_condition", verdict.conditions)
    if "kmsg" in facts.sources:
        for metric, events in _KERNEL_EVENTS.items():
            yield from _samples_by_label(metric, "event", {each: facts.kernel_events.get(each, 0) for each in events})
    if snapshot.slurm:
        yield from _slurm(snapshot.slurm)
    if snapshot.incidents:
        yield from _incidents(snapshot.incidents)
    build = (
        ("version", __version__),
        ("python_version", platform.python_version()),
        ("demo", str(demo).lower()),
    )
    yield "gpu_exporter_build_info", build, 1
    yield from _samples_by_label(
        "gpu_exporter_source_up", "source", {name: each.up for name, each in facts.sources.items()}
    )
    yield "gpu_exporter_sees_host_processes", (), facts.sees_host_processes
    yield "gpu_exporter_snapshot_timestamp_seconds", (), round(snapshot.unix, 3)
    durations = (round(each.poll.took, 6) for each in verdict.gpus if each.poll)
    yield "gpu_exporter_poll_duration_seconds", (), max(durations, default=None)
    for metric, value in snapshot.counters.items():
        yield metric, (), value
