# The exporter's own alerts.
rule_files: ["../*.rules.yml"]
group_eval_order: [gpu-health-reasons, gpu-health-symptoms, gpu-health-slow-symptoms, gpu-health-exporter, gpu-health-problems, gpu-health-fleet, gpu-health-slurm]
evaluation_interval: 1m

tests:
  - name: down and gone, under any job name and among other targets
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="down", version="blue"}', values: 1x2 0x77}
      - {series: 'gpu_exporter_build_info{job="pods", instance="down", version="blue"}', values: 1x2 stale}
      - {series: 'up{job="other", instance="gone"}', values: 1x2 stale}
      - {series: 'gpu_exporter_build_info{job="other", instance="gone", version="1"}', values: 1x2 stale}
      - {series: 'gpu_info{job="other", instance="gone", gpu="0", uuid="GPU-gone"}', values: 1x2 stale}
      # Someone else's target, a reboot with an upgrade, and a pod that is replaced.
      - {series: 'up{job="pods", instance="web"}', values: 1x2 0x77}
      - {series: 'up{job="pods", instance="reboot"}', values: 1x2 0x7 1x69}
      - {series: 'gpu_exporter_build_info{job="pods", instance="reboot", version="1"}', values: 1x2 stale}
      - {series: 'gpu_exporter_build_info{job="pods", instance="reboot", version="2"}', values: _x11 1x69}
      - {series: 'up{job="pods", instance="old"}', values: 1x2 stale}
      - {series: 'gpu_exporter_build_info{job="pods", instance="old"}', values: 1x2 stale}
      - {series: 'gpu_info{job="pods", instance="old", gpu="0", uuid="GPU-pod"}', values: 1x2 stale}
      - {series: 'gpu_info{job="pods", instance="new", gpu="0", uuid="GPU-pod"}', values: _x4 1x76}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, source, severity) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - &down {labels: '{alertname="GpuExporterDown", instance="down", severity="warning"}', value: 1}
          - {labels: '{alertname="GpuExporterGone", instance="gone", severity="warning"}', value: 1}
      - expr: *firing
        eval_time: 80m
        exp_samples: [*down]

  - name: a target that never came up, where most of the job is ours and where it isn't
    interval: 1m
    input_series:
      - {series: 'up{job="ours", instance="a"}', values: 1x20}
      - {series: 'up{job="ours", instance="b"}', values: 1x20}
      - {series: 'gpu_exporter_build_info{job="ours", instance="a"}', values: 1x20}
      - {series: 'gpu_exporter_build_info{job="ours", instance="b"}', values: 1x20}
      - {series: 'up{job="ours", instance="never"}', values: 0x20}
      - {series: 'up{job="ours", instance="web"}', values: 1x2 0x17}
      - {series: 'up{job="mixed", instance="c"}', values: 1x20}
      - {series: 'gpu_exporter_build_info{job="mixed", instance="c"}', values: 1x20}
      - {series: 'up{job="mixed", instance="db"}', values: 1x20}
      - {series: 'up{job="mixed", instance="unknown"}', values: 0x20}
      - {series: 'up{job="theirs", instance="unknown"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GpuExporterDown", instance="never", severity="warning"}', value: 1}

  - name: never scraped
    interval: 1m
    input_series:
      - {series: 'up{job="gpus", instance="typo"}', values: 0x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="GpuExportersAbsent", severity="warning"}', value: 1}

  - name: sources and children
    interval: 1m
    input_series:
      - {series: 'gpu_exporter_source_up{instance="a", source="kmsg"}', values: 0x15}
      - {series: 'gpu_exporter_source_up{instance="a", source="state"}', values: 0x15}
      - {series: 'gpu_exporter_source_up{instance="b", source="cuda"}', values: 0x15}
      - {series: 'gpu_node_condition{instance="b", reason="probes_unavailable", effect="notice", action="configure"}', values: 1x15}
      - {series: 'gpu_node_condition{instance="c", reason="probes_unavailable", effect="notice", action="configure"}', values: 1x15}
      - {series: 'gpu_exporter_source_up{instance="d", source="nvml_events"}', values: 0x15}
      - {series: 'gpu_exporter_source_up{instance="d", source="slurm_hooks"}', values: 0x15}
      - {series: 'gpu_exporter_source_up{instance="well", source="slurm_hooks"}', values: 0x5 1x9}
      - {series: 'gpu_exporter_stuck_children{instance="e"}', values: 1x15}
      - {series: 'gpu_exporter_source_up{instance="well", source="kmsg"}', values: 0x5 1x9}
      - {series: 'gpu_exporter_stuck_children{instance="well"}', values: 1x5 0x9}
      - {series: 'gpu_exporter_build_info{instance="well"}', values: 1x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="GpuExporterBlind", instance="a", source="kmsg", severity="warning"}', value: 1}
          - {labels: '{alertname="GpuExporterBlind", instance="a", source="state", severity="warning"}', value: 1}
          - {labels: '{alertname="GpuExporterBlind", instance="b", source="cuda", severity="warning"}', value: 1}
          - {labels: '{alertname="GpuExporterBlind", instance="c", source="cuda", severity="warning"}', value: 1}
          - {labels: '{alertname="GpuExporterSourceDown", instance="d", source="nvml_events", severity="info"}', value: 1}
          - {labels: '{alertname="GpuSlurmHooksBroken", instance="d", source="slurm_hooks", severity="warning"}', value: 1}
          - {labels: '{alertname="GpuExporterChildrenStuck", instance="e", severity="warning"}', value: 1}
