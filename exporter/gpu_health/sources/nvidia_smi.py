"""Runs nvidia-smi, to compare its readings with the exporter's and to get the report that vendors ask for."""

from __future__ import annotations

import csv
import os
import re
from typing import Any, NamedTuple

from gpu_health.sources.external_command import run_external


class ComparedField(NamedTuple):
    """One field of nvidia-smi, and how to compare it with the exporter's reading."""

    field: str
    exporter_key: str  # a key of the telemetry, or of a GPU in the status document
    factor: float = 0  # converts nvidia-smi's unit to the exporter's unit, or 0 for a text field
    tolerance: float = 0  # the allowed difference for a reading that changes, in nvidia-smi's unit


QUERIES = (
    ComparedField("index", "gpu"),
    ComparedField("name", "name"),
    ComparedField("serial", "serial"),
    ComparedField("compute_mode", "compute_mode"),
    ComparedField("memory.total", "total_bytes", 2**20, 1),
    ComparedField("memory.used", "used_bytes", 2**20, 64),
    ComparedField("utilization.gpu", "gpu_utilization_ratio", 0.01, 25),
    ComparedField("temperature.gpu", "gpu_temperature_celsius", 1, 3),
    ComparedField("temperature.memory", "gpu_memory_temperature_celsius", 1, 3),
    ComparedField("power.draw", "gpu_power_watts", 1, 50),
    ComparedField("enforced.power.limit", "gpu_power_limit_watts", 1, 0.01),
    ComparedField("clocks.max.sm", "gpu_clock_max_hertz:sm", 1e6),
    ComparedField("clocks.max.memory", "gpu_clock_max_hertz:memory", 1e6),
    ComparedField("pcie.link.width.current", "gpu_pcie_link_width", 1),
    ComparedField("pcie.link.gen.max", "gpu_pcie_link_max_generation", 1),
    ComparedField("ecc.errors.corrected.volatile.total", "gpu_ecc_errors_total:corrected", 1),
    ComparedField("ecc.errors.uncorrected.volatile.total", "gpu_ecc_errors_total:uncorrected", 1),
    ComparedField("ecc.errors.uncorrected.aggregate.total", "gpu_ecc_lifetime_errors_total:uncorrected", 1),
)
# A process's name may hold line breaks, and so imitate the next heading. All the text up to the next field is therefore
# treated as part of the name.
_PROCESS_NAME = re.compile(r"^ +Name +:.*?^(?= +Used GPU Memory +:)", re.MULTILINE | re.DOTALL)
_PROCESSES = re.compile(r"^( *)(?:Accounted )?Processes\b.*\n(?:\1[ \t].*\n)*", re.MULTILINE)


def ask(timeout: float) -> dict[str, dict[str, str]]:
    """Returns nvidia-smi's fields for each GPU, by UUID.

    Fields that have no value are left out. Raises OSError if nvidia-smi fails or times out.
    """
    fields = ["uuid", *(query.field for query in QUERIES)]
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    status, output = run_external(command, os.environ, timeout)
    text = output.decode(errors="replace")
    if status != 0:
        raise OSError("it did not answer in time" if status is None else f"exit status {status}: {text.strip()[:200]}")
    rows = (row for row in csv.reader(text.splitlines(), skipinitialspace=True) if len(row) == len(fields))
    return {
        row[0]: {field: value for field, value in zip(fields, row, strict=True) if value != "N/A" and value[:1] != "["}
        for row in rows
    }


def full_report(address: str, timeout: float) -> str:
    """Returns the output of `nvidia-smi -q` for one GPU, without its list of processes.

    Raises OSError if nvidia-smi can't be started or times out.
    """
    status, output = run_external(["nvidia-smi", "-q", "-i", address], os.environ, timeout)
    if status is None:
        raise OSError("it did not answer in time")
    text = without_processes(output.decode(errors="replace"))
    return text if status == 0 else f"{text}\n(exit status {status})\n"


def without_processes(report: str) -> str:
    return _PROCESSES.sub("", _PROCESS_NAME.sub("", report.rstrip() + "\n"))


def differences(gpu: dict[str, Any], smi_fields: dict[str, str]) -> list[dict[str, Any]]:
    """Returns the fields in which a GPU of the status document differs from the result of `ask` for that GPU."""
    exporter_fields = {**gpu, **(gpu["memory"] or {}), **gpu["telemetry"]}
    return [
        {
            "field": query.field,
            "nvidia_smi": smi_fields.get(query.field),
            "ours": exporter_fields.get(query.exporter_key),
        }
        for query in QUERIES
        if not _agrees(query, exporter_fields.get(query.exporter_key), smi_fields.get(query.field))
    ]


def _agrees(query: ComparedField, exporter_value: object, smi_value: str | None) -> bool:
    if smi_value is None or exporter_value in (None, ""):
        return smi_value is None and exporter_value in (None, "")
    try:
        if query.factor:
            return abs(float(str(exporter_value)) / query.factor - float(smi_value)) <= query.tolerance + 1e-6
    except ValueError:
        return False
    return str(exporter_value).lower() == smi_value.lower()
