# Node "d" is the odd one out in the job "alike". The job "mixed" is split evenly, and the job "full" is full.
rule_files: [../fleet.rules.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'gpu_compute_mode{job="alike", instance="a", gpu="0", mode="exclusive_process"}', values: 1x60}
      - {series: 'gpu_compute_mode{job="alike", instance="b", gpu="0", mode="exclusive_process"}', values: 1x60}
      - {series: 'gpu_compute_mode{job="alike", instance="c", gpu="0", mode="exclusive_process"}', values: 1x60}
      - {series: 'gpu_compute_mode{job="alike", instance="d", gpu="0", mode="exclusive_process"}', values: 0x60}
      - {series: 'gpu_mig_enabled{job="alike", instance="a", gpu="0"}', values: 0x60}
      - {series: 'gpu_mig_enabled{job="alike", instance="b", gpu="0"}', values: 0x60}
      - {series: 'gpu_mig_enabled{job="alike", instance="d", gpu="0"}', values: 0x60}
      - {series: 'gpu_mig_enabled{job="alike", instance="d", gpu="1"}', values: 1x60}
      - {series: 'gpu_driver_info{job="alike", instance="a", driver_version="570.1"}', values: 1x60}
      - {series: 'gpu_driver_info{job="alike", instance="b", driver_version="570.1"}', values: 1x60}
      - {series: 'gpu_driver_info{job="alike", instance="c", driver_version="570.1"}', values: 1x60}
      - {series: 'gpu_driver_info{job="alike", instance="d", driver_version="535.2"}', values: 1x60}
      - {series: 'gpu_available{job="alike", instance="a", gpu="0"}', values: 0x60}
      - {series: 'gpu_available{job="alike", instance="a", gpu="1"}', values: 1x60}
      - {series: 'gpu_available{job="alike", instance="d", gpu="0"}', values: 0x60}
      - {series: 'gpu_mig_enabled{job="mixed", instance="e", gpu="0"}', values: 0x60}
      - {series: 'gpu_mig_enabled{job="mixed", instance="f", gpu="0"}', values: 1x60}
      - {series: 'gpu_driver_info{job="mixed", instance="e", driver_version="570.1"}', values: 1x60}
      - {series: 'gpu_driver_info{job="mixed", instance="f", driver_version="535.2"}', values: 1x60}
      - {series: 'gpu_available{job="full", instance="g", gpu="0"}', values: 0x60}
      - {series: 'gpu_available{job="full", instance="h", gpu="0"}', values: 0x60}
    promql_expr_test:
      - expr: &firing count by (alertname, job, instance, mode) (ALERTS{alertstate="firing", severity="info"})
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 59m
        exp_samples:
          - &node {labels: '{alertname="GpuNoneAvailableOnNode", job="alike", instance="d"}', value: 1}
          - &fleet {labels: '{alertname="GpuNoneAvailable", job="full"}', value: 1}
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - *node
          - *fleet
          - {labels: '{alertname="GpuModeDiffers", job="alike", instance="d", mode="exclusive_process"}', value: 1}
          - {labels: '{alertname="GpuModeDiffers", job="alike", instance="d", mode="mig"}', value: 1}
          - {labels: '{alertname="GpuDriverDiffers", job="alike", instance="d"}', value: 1}
