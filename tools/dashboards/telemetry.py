"""The node dashboard's telemetry. A new chart is one new row; its description is the metric's help."""

from typing import NamedTuple

from grafana_foundation_sdk.models import units

from gpu_health.outputs.catalogue import FAMILIES
from tools.dashboards.board import Panel, Row
from tools.dashboards.panels import Line, chart
from tools.dashboards.promql import GPUS

UNITS = {
    "_bytes": units.BytesIEC,
    "_bytes_per_second": units.BytesPerSecondIEC,
    "_bytes_total": units.BytesPerSecondIEC,
    "_celsius": units.Celsius,
    "_hertz": units.Hertz,
    "_ratio": units.PercentUnit,
    "_seconds_total": units.PercentUnit,
    "_watts": units.Watt,
}
# Other counters count errors, which are so rare that the running total says more than a rate.
RATES = ("_bytes_total", "_seconds_total")


class Plot(NamedTuple):
    title: str
    metric: str
    note: str = ""
    only: str = ""  # one value of the metric's own label
    limit: tuple[str, str] | None = None  # a metric, and one value of its label or ""


# fmt: off
PLOTS = {
    "Work": [
        Plot("Utilisation", "gpu_utilization_ratio", "A GPU in MIG mode has none."),
        Plot("Memory used", "gpu_memory_used_bytes", limit=("gpu_memory_total_bytes", "")),
        Plot("Memory utilisation", "gpu_memory_utilization_ratio"),
        Plot("SM activity", "gpu_sm_activity_ratio", "Hopper and later."),
        Plot("Tensor activity", "gpu_tensor_activity_ratio", "Hopper and later."),
        Plot("DRAM activity", "gpu_dram_activity_ratio", "Hopper and later."),
        Plot("Encoder", "gpu_encoder_utilization_ratio"),
        Plot("Decoder", "gpu_decoder_utilization_ratio"),
        Plot("BAR1 used", "gpu_bar1_used_bytes"),
    ],
    "Work on MIG instances": [
        Plot("Instance memory used", "gpu_mig_memory_used_bytes"),
        Plot("Instance SM activity", "gpu_mig_sm_activity_ratio", "Hopper and later."),
        Plot("Instance tensor activity", "gpu_mig_tensor_activity_ratio", "Hopper and later."),
    ],
    "Heat, power and clocks": [
        Plot("Temperature", "gpu_temperature_celsius", limit=("gpu_temperature_limit_celsius", "slowdown")),
        Plot("Memory temperature", "gpu_memory_temperature_celsius",
             limit=("gpu_temperature_limit_celsius", "memory_max")),
        Plot("Fans", "gpu_fan_speed_ratio", "Most data-centre cards have no fan."),
        Plot("Power", "gpu_power_watts", limit=("gpu_power_limit_watts", "")),
        Plot("SM clock", "gpu_clock_hertz", only="sm", limit=("gpu_clock_max_hertz", "sm")),
        Plot("Memory clock", "gpu_clock_hertz", only="memory", limit=("gpu_clock_max_hertz", "memory")),
        Plot("Time at the power cap", "gpu_clock_event_seconds_total", "This is normal under load.",
             only="sw_power_cap"),
        Plot("Time slowed by heat or the power brake", "gpu_clock_event_seconds_total", "It should be 0.",
             only="sw_thermal|hw_thermal|power_brake"),
        Plot("Performance state", "gpu_performance_state"),
    ],
    "PCIe and NVLink": [
        Plot("PCIe lanes", "gpu_pcie_link_width", limit=("gpu_pcie_link_max_width", "")),
        Plot("PCIe generation", "gpu_pcie_link_generation", limit=("gpu_pcie_link_max_generation", "")),
        Plot("PCIe replays", "gpu_pcie_replays_total", "A steady climb points at the slot or riser."),
        Plot("PCIe sent", "gpu_pcie_transmit_bytes_per_second"),
        Plot("PCIe received", "gpu_pcie_receive_bytes_per_second"),
        Plot("NVLinks up", "gpu_nvlinks", only="up"),
        Plot("NVLink sent", "gpu_nvlink_transmit_bytes_total"),
        Plot("NVLink received", "gpu_nvlink_receive_bytes_total"),
        Plot("NVLink errors", "gpu_nvlink_errors_total"),
    ],
    "Memory health": [
        Plot("Uncorrected ECC errors", "gpu_ecc_errors_total", "Any of these needs a reset.", only="uncorrected"),
        Plot("Corrected ECC errors", "gpu_ecc_errors_total", "These harm no job.", only="corrected"),
        Plot("ECC errors in SRAM", "gpu_ecc_sram_errors_total"),
        Plot("Lifetime ECC errors", "gpu_ecc_lifetime_errors_total"),
        Plot("Remapped rows", "gpu_remapped_rows_total", "Ampere and later."),
        Plot("Banks without a spare row", "gpu_row_remap_exhausted_banks", "Ampere and later."),
        Plot("Repairs that await a reset", "gpu_row_remap_pending"),
        Plot("Retired pages", "gpu_retired_pages_total"),
    ],
}
# fmt: on


def rows() -> list[Row]:
    return [Row(title, [_panel(plot) for plot in plots], collapsed=True) for title, plots in PLOTS.items()]


def _panel(plot: Plot) -> Panel:
    family = FAMILIES[plot.metric]
    expression = _select(plot.metric, plot.only)
    if plot.metric.endswith(RATES):
        expression = f"rate({expression}[$__rate_interval])"
    labels = ["gpu"]
    if family.level == "mig":
        labels.append("mig_uuid")
    if not plot.only.isidentifier():
        labels += family.labels
    lines = [Line(expression, " ".join(["GPU", *("{{" + label + "}}" for label in labels)]))]
    sentences = [family.help, plot.note]
    if plot.limit:
        lines.append(Line(f"min({_select(*plot.limit)})", "limit", limit=True))
        sentences.append("The dashed line is the lowest limit among the chosen GPUs.")

    unit = next((unit for suffix, unit in UNITS.items() if plot.metric.endswith(suffix)), units.Short)
    panel = chart(plot.title, " ".join(filter(None, sentences)), unit, *lines, width=8)
    if unit == units.Short:
        panel.decimals(0).axis_soft_max(1)
    return panel.no_value("Not reported")


def _select(metric: str, only: str) -> str:
    narrowed = f', {FAMILIES[metric].labels[0]}=~"{only}"' if only else ""
    return f"{metric}{{{GPUS}{narrowed}}}"
