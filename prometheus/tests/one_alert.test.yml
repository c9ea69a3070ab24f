# One fault gives one alert, pending ones included, and no fault hides behind that rule.
rule_files: ["../*.rules.yml"]
group_eval_order: [gpu-health-reasons, gpu-health-symptoms, gpu-health-slow-symptoms, gpu-health-exporter, gpu-health-problems, gpu-health-fleet]
evaluation_interval: 1m

tests:
  - name: a GPU with several problems has the most urgent, and its cause before its consequence
    interval: 1m
    input_series:
      # An uncontained memory error, with all that follows from it.
      - {series: 'gpu_condition{instance="a", gpu="0", reason="reset_required", effect="unavailable", action="reset"}', values: 1x10}
      - {series: 'gpu_condition{instance="a", gpu="0", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x10}
      - {series: 'gpu_condition{instance="a", gpu="0", reason="row_remap_pending", effect="degraded", action="reset"}', values: 1x10}
      - {series: 'gpu_condition{instance="a", gpu="0", reason="probe_failed", effect="unavailable", action="investigate"}', values: 1x10}
      - {series: 'gpu_xid_errors_total{instance="a", gpu="0", xid="63", xid_severity="warning"}', values: 1x10}
      - {series: 'gpu_xid_last_timestamp_seconds{instance="a", gpu="0", xid="63"}', values: 0x10}
      - {series: 'gpu_probe_last_failure_timestamp_seconds{instance="a", gpu="0"}', values: _ 60+60x9}
      - {series: 'gpu_recovery_action{instance="a", gpu="0"}', values: 3x10}
      - {series: 'gpu_exporter_stuck_children{instance="a"}', values: 1x10}
      # The bigger repair wins, whichever reason asks for it.
      - {series: 'gpu_condition{instance="a", gpu="1", reason="reset_required", effect="unavailable", action="reset"}', values: 1x10}
      - {series: 'gpu_condition{instance="a", gpu="1", reason="xid_fault", effect="unavailable", action="reboot"}', values: 1x10}
      # Two failed MIG instances.
      - {series: 'gpu_condition{instance="a", gpu="2", reason="probe_failed", effect="degraded", action="investigate"}', values: 1x10}
      - {series: 'gpu_mig_condition{instance="a", gpu="2", mig_uuid="MIG-1", reason="probe_failed", effect="unavailable", action="investigate"}', values: 1x10}
      - {series: 'gpu_mig_condition{instance="a", gpu="2", mig_uuid="MIG-2", reason="probe_failed", effect="unavailable", action="investigate"}', values: 1x10}
      - {series: 'gpu_probe_last_failure_timestamp_seconds{instance="a", gpu="2", mig_uuid="MIG-1"}', values: _ 60+60x9}
      - {series: 'gpu_probe_last_failure_timestamp_seconds{instance="a", gpu="2", mig_uuid="MIG-2"}', values: _ 60+60x9}
      # Instances with a condition that their GPU doesn't show.
      - {series: 'gpu_mig_condition{instance="a", gpu="3", mig_uuid="MIG-3", reason="compute_prohibited", effect="unavailable", action="configure"}', values: 1x10}
      - {series: 'gpu_mig_condition{instance="a", gpu="3", mig_uuid="MIG-4", reason="compute_prohibited", effect="unavailable", action="configure"}', values: 1x10}
      # A ticket for a repair doesn't hide a page.
      - {series: 'gpu_condition{instance="a", gpu="5", reason="ecc_uncorrectable", effect="degraded", action="reset"}', values: 1x10}
      - {series: 'gpu_condition{instance="a", gpu="5", reason="cuda_invisible", effect="unavailable", action="investigate"}', values: 1x10}
      # Two symptoms.
      - {series: 'gpu_inforom_valid{instance="a", gpu="4"}', values: 0x10}
      - {series: 'gpu_recovery_action{instance="a", gpu="4"}', values: 5x10}
      # Two GPUs that were lost before NVML named them.
      - {series: 'gpu_condition{instance="b", pci_bus_id="0000:1a:00.0", reason="gpu_lost", effect="unavailable", action="reboot"}', values: 1x10}
      - {series: 'gpu_condition{instance="b", pci_bus_id="0000:1d:00.0", reason="gpu_lost", effect="unavailable", action="reboot"}', values: 1x10}
      - {series: 'gpu_exporter_build_info{instance="a"}', values: 1x10}
    promql_expr_test:
      - expr: count by (alertname, instance, gpu, reason, effect) (ALERTS)
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="GpuNeedsRepair", instance="a", gpu="0", reason="reset_required", effect="unavailable"}', value: 1}
          - {labels: '{alertname="GpuNeedsRepair", instance="a", gpu="1", reason="xid_fault", effect="unavailable"}', value: 1}
          - {labels: '{alertname="GpuDegraded", instance="a", gpu="2", reason="probe_failed", effect="degraded"}', value: 1}
          - {labels: '{alertname="GpuMisconfigured", instance="a", gpu="3", reason="compute_prohibited", effect="degraded"}', value: 1}
          - {labels: '{alertname="GpuUnavailable", instance="a", gpu="5", reason="cuda_invisible", effect="unavailable"}', value: 1}
          - {labels: '{alertname="GpuRecoveryAdvised", instance="a", gpu="4", reason="recovery_advised"}', value: 1}
          - {labels: '{alertname="GpuNeedsRepair", instance="b", reason="gpu_lost", effect="unavailable"}', value: 2}

  - name: a node and its GPUs don't both alert on one fault
    interval: 1m
    input_series:
      # The node's page hides its GPUs' alerts, but not those of a node with the same name in another cluster.
      - {series: 'gpu_node_condition{instance="switch", cluster="x", reason="nvswitch_fault", effect="unavailable", action="reboot"}', values: 1x5}
      - {series: 'gpu_condition{instance="switch", cluster="x", gpu="0", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x5}
      - {series: 'gpu_condition{instance="switch", cluster="x", gpu="1", reason="nvlink_down", effect="degraded", action="investigate"}', values: 1x5}
      - {series: 'gpu_condition{instance="switch", cluster="y", gpu="0", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x5}
      # The node's ticket for a repair hides its GPUs' tickets, but not a page.
      - {series: 'gpu_node_condition{instance="ticket", reason="nvswitch_fault", effect="degraded", action="reboot"}', values: 1x5}
      - {series: 'gpu_condition{instance="ticket", gpu="0", reason="probe_failed", effect="unavailable", action="investigate"}', values: 1x5}
      - {series: 'gpu_condition{instance="ticket", gpu="1", reason="row_remap_pending", effect="degraded", action="reset"}', values: 1x5}
      # The node's page to investigate hides its GPUs' pages, but not a page for a repair.
      - {series: 'gpu_node_condition{instance="cuda", reason="cuda_init_failed", effect="unavailable", action="investigate"}', values: 1x5}
      - {series: 'gpu_condition{instance="cuda", gpu="0", reason="probe_failed", effect="unavailable", action="investigate"}', values: 1x5}
      - {series: 'gpu_condition{instance="cuda", gpu="1", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x5}
      # Any other ticket of the node hides its GPUs' tickets, but not a page.
      - {series: 'gpu_node_condition{instance="fabric", reason="fabric_not_ready", effect="unavailable", action="configure"}', values: 1x5}
      - {series: 'gpu_condition{instance="fabric", gpu="0", reason="fabric_not_ready", effect="unavailable", action="configure"}', values: 1x5}
      - {series: 'gpu_condition{instance="fabric", gpu="1", reason="row_remap_failed", effect="unavailable", action="replace"}', values: 1x5}
      - {series: 'gpu_node_gpus_available{instance="fabric"}', values: 0x5}
      - {series: 'gpu_node_gpus_available{instance="healthy"}', values: 1x5}
      # Two conditions of one node, and the sources that fail with the driver.
      - {series: 'gpu_node_condition{instance="hung", reason="driver_hung", effect="unavailable", action="reboot"}', values: 1x5}
      - {series: 'gpu_node_condition{instance="hung", reason="driver_lockup", effect="degraded", action="investigate"}', values: 1x5}
      - {series: 'gpu_exporter_source_up{instance="hung", source="nvml_events"}', values: 0x5}
      - {series: 'gpu_exporter_source_up{instance="hung", source="cuda"}', values: 0x5}
      # What a GPU's fault explains doesn't alert for the node.
      - {series: 'gpu_condition{instance="lost", gpu="0", reason="gpu_lost", effect="unavailable", action="reboot"}', values: 1x5}
      - {series: 'gpu_node_condition{instance="lost", reason="gpu_missing", effect="unavailable", action="reboot"}', values: 1x5}
      - {series: 'gpu_node_condition{instance="lost", reason="driver_lockup", effect="degraded", action="investigate"}', values: 1x5}
      # A missing GPU says nothing about the others.
      - {series: 'gpu_node_condition{instance="short", reason="gpu_missing", effect="unavailable", action="reboot"}', values: 1x5}
      - {series: 'gpu_condition{instance="short", gpu="0", reason="power_brake", effect="degraded", action="investigate"}', values: 1x5}
      - {series: 'gpu_exporter_build_info{instance="healthy"}', values: 1x5}
    promql_expr_test:
      - expr: count by (instance, cluster, gpu, reason) (ALERTS)
        eval_time: 5m
        exp_samples:
          - {labels: '{instance="switch", cluster="x", reason="nvswitch_fault"}', value: 1}
          - {labels: '{instance="switch", cluster="y", gpu="0", reason="xid_fault"}', value: 1}
          - {labels: '{instance="ticket", reason="nvswitch_fault"}', value: 1}
          - {labels: '{instance="ticket", gpu="0", reason="probe_failed"}', value: 1}
          - {labels: '{instance="cuda", reason="cuda_init_failed"}', value: 1}
          - {labels: '{instance="cuda", gpu="1", reason="xid_fault"}', value: 1}
          - {labels: '{instance="fabric", reason="fabric_not_ready"}', value: 1}
          - {labels: '{instance="fabric", gpu="1", reason="row_remap_failed"}', value: 1}
          - {labels: '{instance="hung", reason="driver_hung"}', value: 1}
          - {labels: '{instance="lost", gpu="0", reason="gpu_lost"}', value: 1}
          - {labels: '{instance="short", reason="gpu_missing"}', value: 1}
          - {labels: '{instance="short", gpu="0", reason="power_brake"}', value: 1}

  - name: over time
    interval: 1m
    input_series:
      # The fault gets worse.
      - {series: 'gpu_condition{instance="worse", gpu="0", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x20}
      - {series: 'gpu_condition{instance="worse", gpu="0", reason="gpu_lost", effect="unavailable", action="reboot"}', values: _x10 1x10}
      # The exporter restarts, and one scrape fails.
      - {series: 'gpu_condition{instance="restart", gpu="0", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x9 stale 1x9}
      # A long pause for the reset, in which only the logged fault shows.
      - {series: 'gpu_condition{instance="pause", gpu="0", reason="reset_required", effect="unavailable", action="reset"}', values: 1x4 stale}
      - {series: 'gpu_condition{instance="pause", gpu="0", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x12 stale}
      - {series: 'gpu_node_condition{instance="pause", reason="paused", effect="unknown", action="none"}', values: _x5 1x9 stale}
      # The driver hangs again and again, never for as long as the alert waits.
      - {series: 'gpu_condition{instance="flaps", gpu="0", reason="driver_hung", effect="unavailable", action="reboot"}', values: 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _ 1 stale _}
      # It hangs once.
      - {series: 'gpu_condition{instance="blip", gpu="0", reason="driver_hung", effect="unavailable", action="reboot"}', values: _ 1 stale}
      # MIG instances are made for each job.
      - {series: 'gpu_condition{instance="mig", gpu="0", reason="mig_no_instances", effect="unavailable", action="configure"}', values: 1 stale 1 stale 1 stale 1 stale 1 stale 1 stale 1 stale 1 stale 1 stale 1 stale 1}
      # A reset repairs it, and what came with the fault is still less than an hour old.
      - {series: 'gpu_condition{instance="repaired", gpu="0", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x7 stale}
      - {series: 'gpu_xid_errors_total{instance="repaired", gpu="0", xid="63", xid_severity="warning"}', values: 1x20}
      - {series: 'gpu_xid_last_timestamp_seconds{instance="repaired", gpu="0", xid="63"}', values: 0x20}
      - {series: 'gpu_probe_last_failure_timestamp_seconds{instance="repaired", gpu="0"}', values: _ 60+60x6 420x12}
      - {series: 'gpu_nvlink_errors_total{instance="repaired", gpu="0", error_type="recovery"}', values: 0 1x19}
      # The same after failed probes, and after Fabric Manager was late at boot.
      - {series: 'gpu_condition{instance="probes", gpu="0", reason="probe_failed", effect="unavailable", action="investigate"}', values: 1x7 stale}
      - {series: 'gpu_probe_last_failure_timestamp_seconds{instance="probes", gpu="0"}', values: _ 60+60x6 420x12}
      - {series: 'gpu_node_condition{instance="boot", reason="fabric_not_ready", effect="unavailable", action="configure"}', values: 1x7 stale}
      - {series: 'gpu_probe_last_failure_timestamp_seconds{instance="boot", gpu="0"}', values: _ 60+60x6 420x12}
      - {series: 'gpu_exporter_build_info{instance="boot"}', values: 1x20}
    promql_expr_test:
      # Minutes spent firing, of the 21. "worse" and "restart" fire from minute 2 on, with no gap or overlap.
      - expr: sum by (instance, reason) (count_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 20m
        exp_samples:
          - {labels: '{instance="worse", reason="xid_fault"}', value: 10}
          - {labels: '{instance="worse", reason="gpu_lost"}', value: 9}
          - {labels: '{instance="restart", reason="xid_fault"}', value: 19}
          - {labels: '{instance="pause", reason="reset_required"}', value: 15}
          - {labels: '{instance="flaps", reason="driver_hung"}', value: 13}
          - {labels: '{instance="repaired", reason="xid_fault"}', value: 8}
          - {labels: '{instance="probes", reason="probe_failed"}', value: 5}
