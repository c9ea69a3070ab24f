"""The name of each reading in a GPU's telemetry. A test checks this list against the table in `readings`."""

from typing import Literal

ReadingKey = Literal[
    "gpu_utilization_ratio", "gpu_memory_utilization_ratio", "gpu_encoder_utilization_ratio",
    "gpu_decoder_utilization_ratio", "gpu_graphics_activity_ratio", "gpu_sm_activity_ratio",
    "gpu_tensor_activity_ratio", "gpu_dram_activity_ratio", "gpu_bar1_used_bytes", "gpu_bar1_total_bytes",
    "gpu_temperature_celsius", "gpu_memory_temperature_celsius", "gpu_temperature_margin_celsius",
    "gpu_temperature_limit_celsius:shutdown", "gpu_temperature_limit_celsius:slowdown",
    "gpu_temperature_limit_celsius:memory_max", "gpu_temperature_limit_celsius:gpu_max", "gpu_fan_speed_ratio",
    "gpu_power_watts", "gpu_power_limit_watts", "gpu_power_default_limit_watts", "gpu_energy_joules_total",
    "gpu_clock_hertz:sm", "gpu_clock_hertz:memory", "gpu_clock_max_hertz:sm", "gpu_clock_max_hertz:memory",
    "gpu_performance_state", "gpu_clock_event_active:idle", "gpu_clock_event_active:application_clocks",
    "gpu_clock_event_active:sw_power_cap", "gpu_clock_event_active:hw_slowdown", "gpu_clock_event_active:sw_thermal",
    "gpu_clock_event_active:hw_thermal", "gpu_clock_event_active:power_brake",
    "gpu_clock_event_seconds_total:sw_power_cap", "gpu_clock_event_seconds_total:sw_thermal",
    "gpu_clock_event_seconds_total:hw_thermal", "gpu_clock_event_seconds_total:power_brake",
    "gpu_pcie_link_generation", "gpu_pcie_link_max_generation", "gpu_pcie_link_width", "gpu_pcie_link_max_width",
    "gpu_pcie_replays_total", "gpu_pcie_transmit_bytes_per_second", "gpu_pcie_receive_bytes_per_second",
    "gpm_pcie_transmit", "gpm_pcie_receive", "gpu_nvlinks:up", "gpu_nvlinks:down", "gpu_nvlink_errors_total:crc_flit",
    "gpu_nvlink_errors_total:crc_data", "gpu_nvlink_errors_total:replay", "gpu_nvlink_errors_total:recovery",
    "gpu_nvlink_errors_total:symbol", "gpu_nvlink_transmit_bytes_total", "gpu_nvlink_receive_bytes_total",
    "gpu_ecc_enabled", "gpu_ecc_errors_total:corrected", "gpu_ecc_errors_total:uncorrected",
    "gpu_ecc_sram_errors_total:corrected", "gpu_ecc_sram_errors_total:uncorrected",
    "gpu_ecc_lifetime_errors_total:corrected", "gpu_ecc_lifetime_errors_total:uncorrected",
    "gpu_remapped_rows_total:corrected", "gpu_remapped_rows_total:uncorrected", "gpu_row_remap_pending",
    "gpu_row_remap_failed", "gpu_row_remap_exhausted_banks", "gpu_retired_pages_total:corrected",
    "gpu_retired_pages_total:uncorrected", "gpu_retired_pages_pending", "gpu_sram_threshold_exceeded",
    "gpu_memory_unrepairable", "gpu_recovery_action", "gpu_fabric_state", "gpu_fabric_ready", "gpu_fabric_limited",
    "gpu_persistence_enabled", "gpu_vgpu_licensed", "gpu_inforom_valid", "nvlink_bytes_per_second",
    "virtualization_mode", "confidential_mode", "channel_repair_pending", "tpc_repair_pending", "bank_remap_pending",
    "any_clock_event", "nvlink_count",
]  # fmt: skip
