# Each alert on a condition is silent until its wait is over, and then fires. "_" is a minute without the series.
rule_files: ["../*.rules.yml"]
group_eval_order: [gpu-health-reasons, gpu-health-symptoms, gpu-health-slow-symptoms, gpu-health-exporter, gpu-health-problems, gpu-health-fleet]
evaluation_interval: 1m

tests:
  - name: the effect and the action decide how soon and how loud
    interval: 1m
    input_series:
      - {series: 'gpu_condition{instance="a", gpu="0", reason="gpu_lost", effect="unavailable", action="reboot"}', values: 1x30}
      - {series: 'gpu_condition{instance="a", gpu="1", reason="probe_failed", effect="unavailable", action="investigate"}', values: 1x30}
      - {series: 'gpu_condition{instance="a", gpu="2", reason="power_brake", effect="degraded", action="investigate"}', values: 1x30}
      - {series: 'gpu_condition{instance="a", gpu="3", reason="mig_no_instances", effect="unavailable", action="configure"}', values: 1x30}
      - {series: 'gpu_condition{instance="a", gpu="4", reason="query_failed", effect="unknown", action="investigate"}', values: 1x30}
      - {series: 'gpu_node_condition{instance="b", reason="driver_mismatch", effect="unavailable", action="reboot"}', values: 1x30}
      - {series: 'gpu_node_condition{instance="c", reason="cuda_init_failed", effect="unavailable", action="investigate"}', values: 1x30}
      - {series: 'gpu_node_condition{instance="d", reason="driver_lockup", effect="degraded", action="investigate"}', values: 1x30}
      - {series: 'gpu_node_condition{instance="e", reason="driver_not_loaded", effect="unavailable", action="configure"}', values: 1x30}
      - {series: 'gpu_node_condition{instance="f", reason="no_permission", effect="unknown", action="configure"}', values: 1x30}
      - {series: 'gpu_node_condition{instance="g", reason="paused", effect="unknown", action="none"}', values: 1x30}
      - {series: 'gpu_exporter_build_info{instance="a"}', values: 1x30}
    promql_expr_test:
      - expr: &firing count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - &a {labels: '{alertname="GpuNeedsRepair", severity="critical"}', value: 1}
          - &b {labels: '{alertname="GpuNodeNeedsRepair", severity="critical"}', value: 1}
      - expr: *firing
        eval_time: 14m
        exp_samples:
          - *a
          - *b
          - &c {labels: '{alertname="GpuUnavailable", severity="critical"}', value: 1}
          - &d {labels: '{alertname="GpuNodeUnavailable", severity="critical"}', value: 1}
          - &e {labels: '{alertname="GpuNodeDegraded", severity="warning"}', value: 1}
      - expr: *firing
        eval_time: 29m
        exp_samples:
          - *a
          - *b
          - *c
          - *d
          - *e
          - {labels: '{alertname="GpuDegraded", severity="warning"}', value: 1}
          - {labels: '{alertname="GpuMisconfigured", severity="warning"}', value: 1}
          - {labels: '{alertname="GpuUnknown", severity="warning"}', value: 1}
          - {labels: '{alertname="GpuNodeMisconfigured", severity="warning"}', value: 1}
          - {labels: '{alertname="GpuNodeUnknown", severity="warning"}', value: 1}
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing", instance="g"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GpuNodePaused", severity="warning"}', value: 1}

  - name: an alert keeps the GPU's and the target's labels, and gives the evidence and the site's runbook link
    interval: 1m
    external_labels: {runbook_base: "https://git.example.org/gpus/"}
    input_series:
      - {series: 'gpu_condition{job="j", instance="a", rack="7", gpu="3", uuid="GPU-3", pci_bus_id="0000:23:00.0", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x15}
      - {series: 'gpu_xid_errors_total{job="j", instance="a", rack="7", gpu="3", uuid="GPU-3", pci_bus_id="0000:23:00.0", xid="119", xid_severity="critical"}', values: 2x15}
      - {series: 'gpu_xid_errors_total{job="j", instance="b", rack="7", gpu="3", uuid="GPU-b", pci_bus_id="0000:23:00.0", xid="48", xid_severity="critical"}', values: 1x15}
      - {series: 'gpu_condition{job="j", instance="a", gpu="4", pci_bus_id="0000:26:00.0", reason="probe_failed", effect="degraded", action="investigate"}', values: 1x15}
      - {series: 'gpu_probe_error_info{job="j", instance="a", gpu="4", pci_bus_id="0000:26:00.0", mig_uuid="MIG-1", phase="context", error="timeout"}', values: 1x15}
    alert_rule_test:
      - eval_time: 15m
        alertname: GpuNeedsRepair
        exp_alerts:
          - exp_labels: {job: j, instance: a, rack: "7", gpu: "3", uuid: GPU-3, pci_bus_id: "0000:23:00.0",
                         reason: xid_fault, effect: unavailable, action: reset, scope: gpu, severity: critical}
            exp_annotations:
              summary: "GPU unavailable on a: xid_fault"
              description: >-
                GPU 3 at 0000:23:00.0 on a can't be used. The driver reported a critical error, and the GPU has not
                recovered from it. Xid 119: GSP firmware did not answer in time.
              fix: End the GPU's jobs and reset the GPU. If the condition's action is reboot, reboot the node instead.
              runbook_url: https://git.example.org/gpus/docs/runbooks/xid_fault.md
      - eval_time: 15m
        alertname: GpuDegraded
        exp_alerts:
          - exp_labels: {job: j, instance: a, gpu: "4", pci_bus_id: "0000:26:00.0",
                         reason: probe_failed, effect: degraded, action: investigate, scope: gpu, severity: warning}
            exp_annotations:
              summary: "GPU degraded on a: probe_failed"
              description: >-
                GPU 4 at 0000:26:00.0 on a still takes work. A small CUDA test program failed on it, and jobs will fail
                in the same way. The test ended with timeout in its context phase, on instance MIG-1.
              fix: Run gpu-health-exporter check on the node for this error's fix, and read the kernel log.
              runbook_url: https://git.example.org/gpus/docs/runbooks/probe_failed.md

  - name: a site's own effects are followed, and so is a reason that these rules don't know
    interval: 1m
    input_series:
      - {series: 'gpu_condition{instance="a", gpu="0", reason="compute_prohibited", effect="notice", action="configure"}', values: 1x15}
      - {series: 'gpu_condition{instance="a", gpu="1", reason="row_remap_pending", effect="notice", action="reset"}', values: 1x15}
      - {series: 'gpu_condition{instance="a", gpu="2", reason="exclusive_mode", effect="degraded", action="none"}', values: 1x15}
      - {series: 'gpu_condition{instance="a", gpu="3", reason="brand_new", effect="unavailable", action="replace"}', values: 1x15}
      - {series: 'gpu_exporter_build_info{instance="a"}', values: 1x15}
    promql_expr_test:
      - expr: count by (alertname, gpu, alertstate) (ALERTS)
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="GpuMisconfigured", gpu="2", alertstate="firing"}', value: 1}
          - {labels: '{alertname="GpuNeedsRepair", gpu="3", alertstate="firing"}', value: 1}

  - name: a node without NVIDIA hardware is silent, unless it should have some
    interval: 1m
    input_series:
      - {series: 'up{instance="cpu"}', values: 1x19 0x15}
      - {series: 'gpu_exporter_build_info{instance="cpu"}', values: 1x19 stale}
      - {series: 'gpu_devices{instance="cpu", seen_by="pci"}', values: 0x19 stale}
      - {series: 'gpu_node_condition{instance="cpu", reason="driver_not_loaded", effect="unavailable", action="configure"}', values: 1x19 stale}
      - {series: 'gpu_node_condition{instance="cpu", reason="probes_unavailable", effect="notice", action="configure"}', values: 1x19 stale}
      - {series: 'gpu_exporter_source_up{instance="cpu", source="kmsg"}', values: 0x19 stale}
      - {series: 'gpu_exporter_build_info{instance="expected"}', values: 1x35}
      - {series: 'gpu_devices{instance="expected", seen_by="pci"}', values: 0x35}
      - {series: 'gpu_node_condition{instance="expected", reason="gpu_missing", effect="unavailable", action="reboot"}', values: 1x35}
      - {series: 'gpu_devices{instance="wsl", seen_by="pci"}', values: 0x35}
      - {series: 'gpu_node_gpus{instance="wsl", state="ready"}', values: 0x35}
      - {series: 'gpu_node_condition{instance="wsl", reason="driver_not_loaded", effect="unavailable", action="configure"}', values: 1x35}
    promql_expr_test:
      - expr: group by (alertname, instance) (last_over_time(ALERTS[1h]))
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="GpuNodeNeedsRepair", instance="expected"}', value: 1}
          - {labels: '{alertname="GpuNodeMisconfigured", instance="wsl"}', value: 1}
