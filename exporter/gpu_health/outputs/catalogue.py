"""The table of every metric family that /metrics can serve. The metrics reference in the docs is generated from it."""

from typing import Literal, NamedTuple

from gpu_health.model.readings import INSTANCE_READINGS, READINGS

Level = Literal["gpu", "mig", "node"]


class Family(NamedTuple):
    name: str
    help: str
    labels: tuple[str, ...] = ()  # the labels besides those that name the GPU or MIG instance
    level: Level = "gpu"
    counter: bool = False


def _table(level: Level, *rows: tuple[str, str, str]) -> list[Family]:
    return [Family(name, help, tuple(labels.split()), level, name.endswith("_total")) for name, labels, help in rows]


def for_instance(metric: str) -> str:
    """Returns the name of a GPU metric's counterpart for MIG instances.

    The names differ so that a sum does not count both an instance and its GPU.
    """
    return metric.replace("gpu_", "gpu_mig_", 1)


OWNER_LABELS = "slurm_job pod_uid pod_namespace pod_name user process"

# fmt: off
VERDICT = _table(
    "gpu",
    ("gpu_info", "name serial vbios minor", "The GPU's identity. The series is still served when the GPU is lost."),
    ("gpu_state", "state", "1 for the GPU's state: ready, busy, degraded, unknown or unavailable."),
    ("gpu_available", "", "1 if a new process can use the GPU, 0 if it is busy or unavailable; absent if unknown."),
    ("gpu_fit", "", "1 if a scheduler should send jobs to the GPU, 0 if it should not; absent if unknown."),
    ("gpu_condition", "reason effect action", "1 for each condition that the GPU has now; absent once it clears."),
    ("gpu_compute_mode", "mode", "1 for the compute mode: default, exclusive_process or prohibited."),
    ("gpu_mig_enabled", "", "1 if MIG is on."),
    ("gpu_mig_pending_enabled", "", "1 if MIG will be on after the next reset."),
    ("gpu_mig_instances", "", "The number of MIG compute instances."),
    ("gpu_temperature_excess_celsius", "sensor",
     "Degrees by which a sensor (gpu or memory) exceeds the card's operating limit; absent within the limit."),
    ("gpu_last_poll_timestamp_seconds", "", "When NVML last answered for the GPU."),
)
USE = _table(
    "gpu",
    ("gpu_processes", "", "Compute processes on the GPU, without the exporter's own probe or qualify."),
    ("gpu_mps_server_running", "", "1 if an MPS server holds the GPU."),
    ("gpu_owner_processes", OWNER_LABELS, "Compute processes of each owner (a job, a pod or a user)."),
    ("gpu_owner_memory_bytes", OWNER_LABELS, "GPU memory held by each owner."),
    ("gpu_allocation_info", "slurm_job pod_namespace pod_name",
     "1 for each job or pod that was given the GPU or instance, whether or not it has opened it."),
    ("gpu_memory_used_bytes", "", "Memory in use. Before driver 510, it includes the driver's reserved memory."),
    ("gpu_memory_free_bytes", "", "Memory that is free."),
    ("gpu_memory_total_bytes", "", "Memory installed."),
    ("gpu_memory_reserved_bytes", "", "Memory that the driver keeps for itself."),
)
XIDS = _table(
    "gpu",
    ("gpu_xid_errors_total", "xid xid_severity", "Xid errors since the node booted."),
    ("gpu_xid_last_timestamp_seconds", "xid", "When this Xid last happened."),
    ("gpu_xid_owner_last_timestamp_seconds", "xid slurm_job pod_uid pod_namespace pod_name",
     "When this Xid last hit this job or pod, since the node booted. Only the latest 16 are kept for each GPU."),
    ("gpu_xid_by_severity_total", "xid_severity",
     "Xid errors since the node booted, by severity: critical, warning, application or info. Starts at 0."),
)
PROBES = _table(
    "gpu",
    ("gpu_last_proof_timestamp_seconds", "",
     "When a probe, qualify or a job's new process last showed that a new context works; absent until then."),
    ("gpu_probe_success", "", "1 if the last probe that tried to create a context passed."),
    ("gpu_probe_last_success_timestamp_seconds", "", "When a probe last created a context and passed."),
    ("gpu_probe_last_failure_timestamp_seconds", "", "When a probe last failed; absent if none has failed."),
    ("gpu_probe_attempts_total", "", "Probes that tried to create a context, and passed or failed."),
    ("gpu_probe_failures_total", "phase", "Failed probes, by the phase that failed."),
    ("gpu_probe_duration_seconds", "phase", "How long each phase took, in the last probe that reached it."),
    ("gpu_probe_error_info", "phase error", "1 if the last probe failed. The labels give the error."),
    ("gpu_probe_skipped_total", "reason", "Probes that created no context or were interrupted, by reason."),
)
QUALIFY = _table(
    "gpu",
    ("gpu_qualify_last_timestamp_seconds", "outcome",
     "When qualify last ended on the card or instance, even before a reboot. "
     "The outcome is passed, slow, failed or cant_tell."),
    ("gpu_qualify_memory_bytes_per_second", "",
     "Memory bandwidth in the last qualify run. Absent for a MIG instance, and while the GPU is unavailable."),
    ("gpu_qualify_flops", "unit",
     "Floating-point operations per second in the last qualify run, on the tensor cores or else in fp32. "
     "Absent for a MIG instance, and while the GPU is unavailable."),
)
TELEMETRY = list({
    row.metric: Family(row.metric, row.help, row.label[:1] if row.label else (), "gpu", row.metric.endswith("_total"))
    for row in READINGS if row.metric.startswith("gpu_")
}.values())
MIG = _table(
    "mig",
    ("gpu_mig_info", "profile gpu_instance compute_instance", "The MIG instance's identity."),
    ("gpu_mig_available", "", "1 if a new process can use the instance; absent if unknown."),
    ("gpu_mig_condition", "reason effect action", "1 for each condition of the instance itself."),
    ("gpu_mig_processes", "", "Compute processes on the instance."),
    ("gpu_mig_memory_used_bytes", "", "The instance's memory in use."),
    ("gpu_mig_memory_free_bytes", "", "The instance's free memory."),
    ("gpu_mig_memory_total_bytes", "", "The instance's total memory."),
    *((for_instance(row.metric), "", row.help) for row in INSTANCE_READINGS),
)
NODE = _table(
    "node",
    ("gpu_node_fit", "", "1 if a scheduler should send jobs to the node, 0 if it should not; absent if unknown."),
    ("gpu_driver_up", "", "1 if NVML answers; absent while starting or paused."),
    ("gpu_driver_info", "driver_version cuda_version", "The driver's version and the CUDA version that it supports."),
    ("gpu_devices", "seen_by", "The number of whole GPUs, as counted by each of pci (the PCI bus), nvml and cuda."),
    ("gpu_node_gpus", "state", "GPUs in each state. On a large fleet, it is cheaper than summing gpu_state."),
    ("gpu_node_gpus_available", "", "The sum of gpu_available; absent if every GPU is unknown."),
    ("gpu_node_mode_ratio", "mode", "Of the GPUs that answer NVML, the share in a mode: exclusive_process or mig."),
    ("gpu_node_utilization_ratio", "", "The mean of gpu_utilization_ratio."),
    ("gpu_node_power_watts", "", "The sum of gpu_power_watts."),
    ("gpu_node_namespace_gpus", "pod_namespace",
     "GPUs that are given to or used by a namespace's pods. A shared GPU counts for each namespace."),
    ("gpu_node_condition", "reason effect action", "1 for each current node-wide condition; absent once it clears."),
    ("gpu_kernel_events_total", "event", "NVIDIA's kernel log records since boot, other than Xids."),
    ("gpu_interconnect_events_total", "event",
     "Kernel log records since boot about communication between GPUs: nccl_segfault, peermem_invalid_context, "
     "nic_power or nic_overheat. They do not change any GPU's state."),
)
SLURM = _table(
    "node",
    ("gpu_slurm_drained_since_timestamp_seconds", "",
     "When the Slurm hooks drained the node; absent unless the node has their drain now."),
    ("gpu_slurm_waiting_since_timestamp_seconds", "",
     "Since when the node that the Slurm hooks drained has waited for an admin: it has no job and no test left, "
     "or it can't come back by itself. Absent otherwise."),
    ("gpu_slurm_over_drain_limit", "",
     "1 while the node is unfit, and the Slurm hooks leave it in service because of drain-limit; absent otherwise."),
    ("gpu_slurm_dry_run", "", "1 while the Slurm hooks only log what they would do; absent otherwise."),
    ("gpu_slurm_repair_stage", "stage",
     "1 for the stage of the Slurm hooks' repair: waiting, resetting, rebooting, checking or gave_up; absent while "
     "the node has no repair."),
    ("gpu_slurm_repair_events_total", "event",
     "Steps of the Slurm hooks' repairs: reset_started, reset_done, reset_failed, reboot_started, reboot_done, "
     "test_started, test_passed, test_failed or gave_up. The counts outlast a reboot."),
    ("gpu_slurm_returns_total", "how",
     "Returns to service after a drain by the Slurm hooks: after_repair, by_itself (the hooks resumed the node "
     "without a repair of theirs) or by_admin."),
    ("gpu_slurm_outage_seconds_total", "how",
     "The time from fault to return, summed over the returns in gpu_slurm_returns_total."),
)
EXPORTER = _table(
    "node",
    ("gpu_exporter_build_info", "version python_version demo",
     "The exporter's version; demo is true if the GPUs are simulated."),
    ("gpu_exporter_source_up", "source",
     "1 if the data source works: nvml_events, kmsg, cuda, state, pod_resources, container_logs, job_mapping or "
     "slurm_hooks. Absent while it is turned off, paused or not yet tried."),
    ("gpu_exporter_sees_host_processes", "", "1 if the exporter can see the host's processes, and so find owners."),
    ("gpu_exporter_snapshot_timestamp_seconds", "", "When the snapshot behind these metrics was taken."),
    ("gpu_exporter_poll_duration_seconds", "", "How long the last poll took on the slowest GPU that answers."),
    ("gpu_exporter_worker_starts_total", "", "Starts of the NVML worker."),
    ("gpu_exporter_stuck_children", "", "Child processes that are stuck in the driver, even after SIGKILL."),
    ("gpu_exporter_kmsg_lost_records_total", "", "Kernel records overwritten before they were read."),
    ("gpu_exporter_state_errors_total", "", "Times that the state file was damaged or could not be written."),
    ("gpu_exporter_malformed_messages_total", "", "Messages from the NVML worker or a probe that were dropped."),
    ("gpu_exporter_dropped_log_lines_total", "", "Log lines lost because the output was blocked or not writable."),
    ("process_cpu_seconds_total", "", "CPU time of the serving process."),
    ("process_resident_memory_bytes", "", "Resident memory of the serving process."),
    ("process_virtual_memory_bytes", "", "Virtual memory of the serving process."),
    ("process_start_time_seconds", "", "When the serving process started."),
    ("process_open_fds", "", "Open file descriptors of the serving process."),
    ("process_max_fds", "", "The serving process's limit on open file descriptors."),
)
# fmt: on

SECTIONS = {
    "Verdict and modes": VERDICT,
    "Use and owners": USE,
    "Xids": XIDS,
    "Probes": PROBES,
    "Qualify": QUALIFY,
    "Telemetry": TELEMETRY,
    "MIG instances": MIG,
    "Node": NODE,
    "The Slurm hooks": SLURM,
    "The exporter itself": EXPORTER,
}
FAMILIES = {family.name: family for section in SECTIONS.values() for family in section}
