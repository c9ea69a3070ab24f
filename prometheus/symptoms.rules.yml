# Symptoms: problems that show in a GPU's metrics, but that the exporter does not report as a condition. Each rule
# records gpu:symptom with its own reason, and problems.rules.yml alerts on it when the GPU has no worse problem.
#
# The series that every GPU has are the expensive ones. So the rules read as few of those as they can,
# and use long ranges only on series that few GPUs have.
groups:
  - name: gpu-health-symptoms
    rules:
      # A fault causes Xids and link errors too, so those are ignored for an hour after the fault.
      - record: gpu:fault:present
        expr: |
          group without (reason, effect, action) (
            gpu_condition{effect!="notice", action=~"reset|reboot|replace"}
            or gpu_condition{effect!="notice", reason=~"probe_failed|cuda_invisible"}
          )
      - record: gpu:fault:recent
        expr: last_over_time(gpu:fault:present[1h])
      # "offset 1ms" is the evaluation before this one, whatever the interval.
      - record: gpu:fault:onset
        expr: gpu:fault:present unless gpu:fault:recent offset 1ms

      # This uses the Xid's age, because increase() misses the Xid that creates a series. The time survives a restart.
      - record: gpu:xid_warning:recent
        expr: |
          gpu_xid_errors_total{xid_severity="warning"}
          and ignoring (xid_severity) time() - gpu_xid_last_timestamp_seconds < 3600
      - record: gpu:symptom
        labels: {reason: xid_warning, action: investigate}
        expr: count without (xid, xid_severity) (gpu:xid_warning:recent) unless gpu:fault:recent

      # One crash logs a burst of Xids, so this counts the scrapes that saw new ones.
      - record: gpu:xid_application:changes1h
        expr: changes(gpu_xid_errors_total{xid_severity="application", xid!="other"}[1h]) >= 5
      - record: gpu:symptom
        labels: {reason: xid_repeating, action: investigate}
        expr: max without (xid, xid_severity) (gpu:xid_application:changes1h) unless gpu:fault:recent

      # The first failure creates this series, and two more within an hour are the symptom. A failure does not count if
      # another condition explains it, or if GpuUnavailable or GpuDegraded has reported it.
      - record: gpu:probe_failure:latest
        expr: max without (mig_uuid) (gpu_probe_last_failure_timestamp_seconds)
      - record: gpu:symptom
        labels: {reason: probe_flaky, action: investigate}
        expr: |
          changes(gpu:probe_failure:latest[1h]) >= 2
          unless ignoring (alertname, alertstate, severity, scope, reason, effect, action) (
            last_over_time(ALERTS{alertstate="firing", reason="probe_failed"}[1h])
            or last_over_time(gpu_condition{reason="probe_failed", effect="notice"}[1h])
            or last_over_time(gpu_condition{reason!="probe_failed", effect="unavailable"}[1h])
          )
          unless ignoring (gpu, uuid, pci_bus_id, reason, effect, action)
            last_over_time(gpu_node_condition{reason!="gpu_missing", effect="unavailable"}[1h])

      - record: gpu:symptom
        labels: {reason: too_hot, action: investigate}
        expr: max without (sensor) (gpu_temperature_excess_celsius)

      # A condition that explains the state outranks this. gpu_node_gpus is cheaper, but doesn't name the GPU.
      - record: gpu:symptom
        labels: {reason: no_verdict, action: investigate}
        expr: group without (state) (gpu_state{state="unknown"} == 1)

      # The actions that are excluded here are either "none" or reported as the condition reset_required.
      - record: gpu:symptom
        labels: {reason: recovery_advised, action: investigate}
        expr: gpu_recovery_action != 0 != 1 != 2 != 4 != 6 != 7

  # These rules read series of every GPU, and their alerts wait ten minutes or more, so the rules run less often.
  - name: gpu-health-slow-symptoms
    interval: 2m
    rules:
      # 31 replays a minute is DCGM's limit for Gen5 x16. DCGM's limits for slower links are lower.
      # The counter stops at 65535, after which its rate is 0 however bad the link is.
      # Most links have never replayed a packet, so they are read once and left out.
      - record: gpu:pcie_replays:nonzero
        expr: gpu_pcie_replays_total > 0
      - record: gpu:symptom
        labels: {reason: pcie_replays, action: investigate}
        expr: |
          (60 * (rate(gpu:pcie_replays:nonzero[5m]) > 31 / 60) or gpu:pcie_replays:nonzero == 65535)
          unless gpu:fault:recent

      # A link answers a CRC error with a replay, so the alert waits for replays that keep coming. A single recovery
      # means that replays were not enough, so a recovery is remembered for longer than the alert waits. NVLink 5 counts
      # symbol errors instead of replays.
      - record: gpu:nvlink_errors:increase5m
        expr: increase(gpu_nvlink_errors_total{error_type=~"replay|recovery|symbol"}[5m]) > 0
      - record: gpu:symptom
        labels: {reason: nvlink_errors, action: investigate}
        expr: |
          sum without (error_type) (
            gpu:nvlink_errors:increase5m
            or last_over_time(gpu:nvlink_errors:increase5m{error_type="recovery"}[1h])
          )
          unless gpu:fault:recent

      # MIG instances have an activity figure from Hopper on.
      - record: gpu:busy:idle
        expr: |
          group without (reason, effect, action) (
            gpu_condition{effect="busy", reason!="qualifying"}
            and ignoring (reason, effect, action) max_over_time(gpu_utilization_ratio[2m]) == 0
            or
            gpu_mig_condition{effect="busy", reason!="qualifying"}
            and ignoring (reason, effect, action) max_over_time(gpu_mig_graphics_activity_ratio[2m]) < 0.005
          )
      - record: gpu:symptom
        labels: {reason: stuck_holder, action: investigate}
        expr: count without (mig_uuid) (gpu:busy:idle)

      # Faults are counted by UUID, so the history follows the card, and a replacement starts at zero. This rule is
      # silent once the exporter has raised the condition fault_recurring, because only the exporter's count starts
      # again after clear --recurring or qualify. The rule is also silent for a week after the card has passed qualify.
      - record: gpu:symptom
        labels: {reason: fault_recurring, action: investigate}
        expr: |
          max without (name, serial, vbios, minor) (
            gpu_info * on (uuid) group_left ()
            (
              sum by (uuid) (count_over_time(gpu:fault:onset{uuid!=""}[7d])) >= 3
              unless on (uuid) last_over_time(gpu_condition{reason="fault_recurring"}[7d])
              unless on (uuid) gpu_qualify_last_timestamp_seconds{outcome="passed"} > time() - 7 * 86400
            )
          )

      # DCGM's limits: 512 rows; 63 pages; or over 15 pages for uncorrected errors, two of them this week.
      - record: gpu:symptom
        labels: {reason: memory_worn, action: investigate}
        expr: |
          sum without (error_type) (gpu_remapped_rows_total{error_type="uncorrected"} >= 512)
          or sum without (error_type) (gpu_retired_pages_total) >= 63
          or sum without (error_type) (
            gpu_retired_pages_total{error_type="uncorrected"} > 15
            > gpu_retired_pages_total{error_type="uncorrected"} offset 7d + 1
          )

      - record: gpu:symptom
        labels: {reason: inforom_corrupt, action: investigate}
        expr: gpu_inforom_valid == 0

      # Idle GPUs, or idle instances under MIG. A GPU in the state busy is not idle. If the exporter can't see the
      # host's processes, no GPU is known to be idle.
      - record: gpu:idle
        expr: |
          (gpu_processes == 0 unless ignoring (mig_uuid) gpu_mig_processes or gpu_mig_processes == 0)
          unless ignoring (mig_uuid, reason, effect, action) gpu_condition{effect="busy"}
          unless on (job, instance) gpu_exporter_sees_host_processes == 0
      # A GPU that never had a proof counts once its exporter has run for a day.
      - record: gpu:symptom
        labels: {reason: no_proof, action: investigate}
        expr: |
          count without (mig_uuid) (
            (
              gpu_last_proof_timestamp_seconds
              or (gpu:idle unless on (job, instance) process_start_time_seconds > time() - 86400) - Inf
            ) < time() - 86400
            and gpu:idle
          )
