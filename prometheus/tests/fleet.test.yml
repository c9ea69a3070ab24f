# Node "d" is the odd one out in the job "alike". The job "mixed" is split evenly, and the job "full" is full.
rule_files: [../fleet.rules.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'gpu_node_mode_ratio{job="alike", instance="a", mode="exclusive_process"}', values: 1x60}
      - {series: 'gpu_node_mode_ratio{job="alike", instance="b", mode="exclusive_process"}', values: 1x60}
      - {series: 'gpu_node_mode_ratio{job="alike", instance="c", mode="exclusive_process"}', values: 1x60}
      - {series: 'gpu_node_mode_ratio{job="alike", instance="d", mode="exclusive_process"}', values: 0x60}
      - {series: 'gpu_node_mode_ratio{job="alike", instance="a", mode="mig"}', values: 0x60}
      - {series: 'gpu_node_mode_ratio{job="alike", instance="b", mode="mig"}', values: 0x60}
      - {series: 'gpu_node_mode_ratio{job="alike", instance="d", mode="mig"}', values: 0.5x60}
      - {series: 'gpu_driver_info{job="alike", instance="a", driver_version="570.1"}', values: 1x60}
      - {series: 'gpu_driver_info{job="alike", instance="b", driver_version="570.1"}', values: 1x60}
      - {series: 'gpu_driver_info{job="alike", instance="c", driver_version="570.1"}', values: 1x60}
      - {series: 'gpu_driver_info{job="alike", instance="d", driver_version="535.2"}', values: 1x60}
      - {series: 'gpu_node_gpus_available{job="alike", instance="a"}', values: 1x60}
      - {series: 'gpu_node_gpus_available{job="alike", instance="d"}', values: 0x60}
      - {series: 'gpu_node_mode_ratio{job="mixed", instance="e", mode="mig"}', values: 0x60}
      - {series: 'gpu_node_mode_ratio{job="mixed", instance="f", mode="mig"}', values: 1x60}
      - {series: 'gpu_driver_info{job="mixed", instance="e", driver_version="570.1"}', values: 1x60}
      - {series: 'gpu_driver_info{job="mixed", instance="f", driver_version="535.2"}', values: 1x60}
      - {series: 'gpu_node_gpus_available{job="full", instance="g"}', values: 0x60}
      - {series: 'gpu_node_gpus_available{job="full", instance="h"}', values: 0x60}
      - {series: 'gpu_node_gpus{job="full", instance="g", state="busy"}', values: 8x60}
      - {series: 'gpu_node_gpus{job="full", instance="g", state="unavailable"}', values: 0x60}
      - {series: 'gpu_node_gpus{job="full", instance="h", state="busy"}', values: 7x60}
      - {series: 'gpu_node_gpus{job="full", instance="h", state="unavailable"}', values: 1x60}
      - {series: 'gpu_node_utilization_ratio{job="full", instance="g"}', values: 1x60}
      - {series: 'gpu_node_utilization_ratio{job="full", instance="h"}', values: 0.5x60}
      - {series: 'gpu_node_power_watts{job="full", instance="g"}', values: 5000x60}
      - {series: 'gpu_node_power_watts{job="full", instance="h"}', values: 3000x60}
      - {series: 'gpu_node_namespace_gpus{job="full", instance="g", pod_namespace="ml"}', values: 8x60}
      - {series: 'gpu_node_namespace_gpus{job="full", instance="h", pod_namespace="ml"}', values: 2x60}
    promql_expr_test:
      - expr: '{__name__=~"job:gpu_(node_utilization|power|namespace).*"}'
        eval_time: 1m
        exp_samples:
          - {labels: 'job:gpu_node_utilization_ratio:avg{job="full"}', value: 0.75}
          - {labels: 'job:gpu_power_watts:sum{job="full"}', value: 8000}
          - {labels: 'job:gpu_namespace_gpus:sum{job="full", pod_namespace="ml"}', value: 10}
      - expr: job:gpu_state:sum
        eval_time: 1m
        exp_samples:
          - {labels: 'job:gpu_state:sum{job="full", state="busy"}', value: 15}
          - {labels: 'job:gpu_state:sum{job="full", state="unavailable"}', value: 1}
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
    alert_rule_test:
      - eval_time: 60m
        alertname: GpuModeDiffers
        exp_alerts:
          - exp_labels: {job: alike, instance: d, mode: exclusive_process, severity: info}
            exp_annotations:
              summary: &summary GPU modes on d differ from the fleet's
              description: The node has exclusive_process mode on 0% of its GPUs. A job that works on the other nodes may fail on this one.
              fix: &fix Set the mode that the other nodes have. If this node is meant to differ, scrape it under a separate job.
              runbook_url: http://d/docs/runbooks/fleet_differs.md
          - exp_labels: {job: alike, instance: d, mode: mig, severity: info}
            exp_annotations:
              summary: *summary
              description: The node has mig mode on 50% of its GPUs. A job that works on the other nodes may fail on this one.
              fix: *fix
              runbook_url: http://d/docs/runbooks/fleet_differs.md
