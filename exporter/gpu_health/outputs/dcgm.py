"""Serves the readings under dcgm-exporter's classic names, units and labels.

They match dcgm-exporter 4.2.3, plus FB_RESERVED from a later release.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from gpu_health.common.node_name import node_name
from gpu_health.model import xids
from gpu_health.model.facts import MIB, Gpu, Memory, Owner, Poll
from gpu_health.model.reading_keys import ReadingKey
from gpu_health.model.readings import NVLINK_RATE, READINGS
from gpu_health.model.snapshot import Snapshot
from gpu_health.outputs.catalogue import Family
from gpu_health.outputs.samples import MAX_OWNERS, Group, Labels, Sample

_Memory = Literal["gpu_memory_free_bytes", "gpu_memory_used_bytes", "gpu_memory_reserved_bytes"]
_Key = ReadingKey | _Memory | Literal["gpu_xid_errors_total"]


class DcgmMetric(NamedTuple):
    """One of dcgm-exporter's metrics, and how to compute it from one of this exporter's readings."""

    name: str
    reading: _Key
    factor: float
    unit: str
    counter: bool = False


XID_ERRORS = "DCGM_FI_DEV_XID_ERRORS"
CLASSIC = (
    DcgmMetric("DCGM_FI_DEV_SM_CLOCK", "gpu_clock_hertz:sm", 1e-6, "MHz"),
    DcgmMetric("DCGM_FI_DEV_MEM_CLOCK", "gpu_clock_hertz:memory", 1e-6, "MHz"),
    DcgmMetric("DCGM_FI_DEV_MEMORY_TEMP", "gpu_memory_temperature_celsius", 1, "°C"),
    DcgmMetric("DCGM_FI_DEV_GPU_TEMP", "gpu_temperature_celsius", 1, "°C"),
    DcgmMetric("DCGM_FI_DEV_POWER_USAGE", "gpu_power_watts", 1, "W"),
    DcgmMetric("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "gpu_energy_joules_total", 1000, "mJ", counter=True),
    DcgmMetric("DCGM_FI_DEV_PCIE_REPLAY_COUNTER", "gpu_pcie_replays_total", 1, "replays", counter=True),
    DcgmMetric("DCGM_FI_DEV_GPU_UTIL", "gpu_utilization_ratio", 100, "percent"),
    DcgmMetric("DCGM_FI_DEV_MEM_COPY_UTIL", "gpu_memory_utilization_ratio", 100, "percent"),
    DcgmMetric("DCGM_FI_DEV_ENC_UTIL", "gpu_encoder_utilization_ratio", 100, "percent"),
    DcgmMetric("DCGM_FI_DEV_DEC_UTIL", "gpu_decoder_utilization_ratio", 100, "percent"),
    DcgmMetric(XID_ERRORS, "gpu_xid_errors_total", 1, "the latest Xid's number"),
    DcgmMetric("DCGM_FI_DEV_FB_FREE", "gpu_memory_free_bytes", 1 / MIB, "whole MiB"),
    DcgmMetric("DCGM_FI_DEV_FB_USED", "gpu_memory_used_bytes", 1 / MIB, "whole MiB"),
    DcgmMetric("DCGM_FI_DEV_FB_RESERVED", "gpu_memory_reserved_bytes", 1 / MIB, "whole MiB"),
    DcgmMetric(
        "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS",
        "gpu_remapped_rows_total:uncorrected",
        1,
        "rows",
        counter=True,
    ),
    DcgmMetric("DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS", "gpu_remapped_rows_total:corrected", 1, "rows", counter=True),
    DcgmMetric("DCGM_FI_DEV_ROW_REMAP_FAILURE", "gpu_row_remap_failed", 1, "0 or 1"),
    DcgmMetric("DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", NVLINK_RATE, 1 / 1024 / 1000, "1000 KiB/s", counter=True),
    DcgmMetric("DCGM_FI_DEV_VGPU_LICENSE_STATUS", "gpu_vgpu_licensed", 1, "0 or 1"),
    DcgmMetric("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "gpu_graphics_activity_ratio", 1, "0 to 1"),
    DcgmMetric("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", "gpu_tensor_activity_ratio", 1, "0 to 1"),
    DcgmMetric("DCGM_FI_PROF_DRAM_ACTIVE", "gpu_dram_activity_ratio", 1, "0 to 1"),
    DcgmMetric("DCGM_FI_PROF_PCIE_TX_BYTES", "gpm_pcie_transmit", 1, "bytes/s"),
    DcgmMetric("DCGM_FI_PROF_PCIE_RX_BYTES", "gpm_pcie_receive", 1, "bytes/s"),
)
FAMILIES = {
    each.name: Family(each.name, f"As dcgm-exporter serves it ({each.unit}).", counter=each.counter) for each in CLASSIC
}
_PROFILING = {row.key for row in READINGS if row.is_profiling}
_HOSTNAME = node_name()


def groups(snapshot: Snapshot) -> Iterator[Group]:
    for verdict in snapshot.verdict.gpus:
        gpu, identity, poll = verdict.gpu, verdict.gpu.identity, verdict.poll
        if identity.index is None:
            continue
        labels = (
            ("gpu", str(identity.index)),
            ("UUID", identity.uuid),
            ("pci_bus_id", identity.address.upper().rjust(16, "0")),
            ("device", f"nvidia{identity.index}"),  # dcgm-exporter uses the index here, not the minor number.
            ("modelName", identity.name),
            ("Hostname", _HOSTNAME),
            ("DCGM_FI_DRIVER_VERSION", snapshot.facts.driver.version),
        )
        for place, values, owners in _entities(gpu, poll):
            for owner in dict.fromkeys(map(_owner_labels, owners[:MAX_OWNERS])) or [()]:
                yield (*labels, *place, *owner), _samples(values, gpu.last_xid)


def _entities(gpu: Gpu, poll: Poll | None) -> Iterator[tuple[Labels, Mapping[_Key, float], tuple[Owner, ...]]]:
    """Yields the extra labels, the values and the owners of a GPU, or of each of its MIG GPU instances.

    With MIG on, dcgm-exporter has series for each GPU instance, and they repeat the whole GPU's readings.
    """
    if not (poll and poll.instances):
        values = _values(poll.telemetry, poll.usage.memory) if poll else {}
        yield (), values, gpu.allocations.get("", ())
        return
    shared = {key: value for key, value in poll.telemetry.items() if key not in _PROFILING}
    for number in dict.fromkeys(each.gpu_instance for each in poll.instances):
        first, *others = (each for each in poll.instances if each.gpu_instance == number)
        profile = first.profile.partition("c.")[2] or first.profile  # 1c.3g.40gb is part of 3g.40gb
        owners = tuple(owner for each in (first, *others) for owner in gpu.allocations.get(each.uuid, ()))
        values = _values({**shared, **first.telemetry}, first.usage.memory)
        yield (("GPU_I_PROFILE", profile), ("GPU_I_ID", str(number))), values, owners


def _values(telemetry: Mapping[ReadingKey, float], memory: Memory | None) -> dict[_Key, float]:
    values: dict[_Key, float] = {"gpu_vgpu_licensed": 0}
    values.update(telemetry.items())
    if memory:
        values["gpu_memory_used_bytes"] = memory.used - memory.used % MIB
        values["gpu_memory_free_bytes"] = memory.free - memory.free % MIB
        if memory.reserved is not None:
            values["gpu_memory_reserved_bytes"] = memory.reserved - memory.reserved % MIB
    return values


def _owner_labels(owner: Owner) -> Labels:
    if owner.slurm_job:
        return (("hpc_job", owner.slurm_job),)
    return ("container", owner.container), ("namespace", owner.pod_namespace), ("pod", owner.pod_name)


def _samples(values: Mapping[_Key, float], last_xid: int) -> Iterator[Sample]:
    for name, reading, factor, _, _ in CLASSIC:
        if reading in values:
            yield name, (), round(values[reading] * factor, 6 if factor < 1000 else 0)
    if values or last_xid:
        message = xids.summary(last_xid) if last_xid else "No Error"
        yield XID_ERRORS, (("err_code", str(last_xid)), ("err_msg", message)), last_xid
