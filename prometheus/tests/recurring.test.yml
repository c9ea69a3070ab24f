# A fault that keeps coming back. Only the groups that it needs run, to keep the hours quick.
rule_files: [../symptoms.rules.yml, ../problems.rules.yml]
group_eval_order: [gpu-health-symptoms, gpu-health-slow-symptoms, gpu-health-problems]
evaluation_interval: 4m

tests:
  - name: a fault that keeps coming back
    interval: 4m
    input_series:
      - {series: 'gpu_info{instance="a", gpu="0", uuid="GPU-sick", name="A100"}', values: 1x50}
      - {series: 'gpu_condition{instance="a", gpu="0", uuid="GPU-sick", reason="xid_fault", effect="unavailable", action="reset"}', values: &thrice 1 stale _x18 1 stale _x18 1 stale}
      # One long fault, across reboots.
      - {series: 'gpu_info{instance="a", gpu="1", uuid="GPU-long"}', values: 1x50}
      - {series: 'gpu_condition{instance="a", gpu="1", uuid="GPU-long", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x9 stale _x3 1x9 stale _x3 1x9 stale}
      # Reconfigured three times.
      - {series: 'gpu_info{instance="a", gpu="2", uuid="GPU-mig"}', values: 1x50}
      - {series: 'gpu_condition{instance="a", gpu="2", uuid="GPU-mig", reason="mig_no_instances", effect="unavailable", action="configure"}', values: *thrice}
      # Passed qualify after the second of three.
      - {series: 'gpu_info{instance="a", gpu="4", uuid="GPU-mended"}', values: 1x50}
      - {series: 'gpu_condition{instance="a", gpu="4", uuid="GPU-mended", reason="xid_fault", effect="unavailable", action="reset"}', values: *thrice}
      - {series: 'gpu_qualify_last_timestamp_seconds{instance="a", gpu="4", uuid="GPU-mended", outcome="passed"}', values: _x25 6000x25}
      # Failed three times, and was replaced.
      - {series: 'gpu_condition{instance="a", gpu="3", uuid="GPU-old", reason="xid_fault", effect="unavailable", action="reset"}', values: *thrice}
      - {series: 'gpu_info{instance="a", gpu="3", uuid="GPU-new"}', values: _x42 1x8}
    promql_expr_test:
      - expr: ALERTS{reason="fault_recurring"}
        eval_time: 156m
        exp_samples: []
      - expr: count by (alertname, uuid) (ALERTS{alertstate="firing"})
        eval_time: 200m
        exp_samples:
          - {labels: '{alertname="GpuFaultRecurring", uuid="GPU-sick"}', value: 1}

  - name: the exporter's condition takes over from the symptom unnoticed, and clear ends both
    interval: 4m
    input_series:
      - {series: 'gpu_info{instance="a", gpu="0", uuid="GPU-sick"}', values: 1x60}
      - {series: 'gpu_condition{instance="a", gpu="0", uuid="GPU-sick", reason="xid_fault", effect="unavailable", action="reset"}', values: *thrice}
      - {series: 'gpu_condition{instance="a", gpu="0", uuid="GPU-sick", reason="fault_recurring", effect="degraded", action="investigate"}', values: _x48 1x6 stale}
    promql_expr_test:
      # One series, from four evaluations after the third fault until the condition ends.
      - expr: count_over_time(ALERTS{alertstate="firing", reason="fault_recurring"}[4h])
        eval_time: 240m
        exp_samples:
          - {labels: '{alertname="GpuFaultRecurring", alertstate="firing", severity="warning", scope="gpu", instance="a", gpu="0", uuid="GPU-sick", reason="fault_recurring", action="investigate"}', value: 11}
