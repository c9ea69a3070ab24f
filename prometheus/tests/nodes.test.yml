# GPU nodes without an exporter must alert, and nodes that were scaled down must not.
rule_files: ["../exporter.rules.yml", "../problems.rules.yml", "../nodes.rules.yml"]
group_eval_order: [gpu-health-exporter, gpu-health-problems, gpu-health-nodes]
evaluation_interval: 150s

tests:
  - name: exporters that leave
    interval: 5m
    input_series:
      - {series: 'kube_node_info{node="well"}', values: 1x30}
      - {series: 'kube_node_status_capacity{node="well", resource="nvidia_com_gpu"}', values: 8x30}
      - {series: 'up{job="gpu", instance="well"}', values: 1x30}
      - {series: 'gpu_exporter_build_info{job="gpu", instance="well"}', values: 1x30}
      # With DRA, nothing but its exporter ever said that this node has GPUs. kube-state-metrics restarts once.
      - {series: 'kube_node_info{node="lost"}', values: 1x19 stale 1x9}
      - {series: 'up{job="gpu", instance="lost"}', values: 1 1 stale}
      - {series: 'gpu_exporter_build_info{job="gpu", instance="lost"}', values: 1 1 stale}
      - {series: 'kube_node_info{node="scaled-down"}', values: 1 1 1 stale}
      - {series: 'up{job="gpu", instance="scaled-down"}', values: 1 1 stale}
      - {series: 'gpu_exporter_build_info{job="gpu", instance="scaled-down"}', values: 1 1 stale}
      - {series: 'kube_node_info{node="slow-to-drain"}', values: 1x30}
      - {series: 'kube_node_spec_taint{node="slow-to-drain", key="ToBeDeletedByClusterAutoscaler"}', values: 1x30}
      - {series: 'up{job="gpu", instance="slow-to-drain"}', values: 1 1 stale}
      - {series: 'gpu_exporter_build_info{job="gpu", instance="slow-to-drain"}', values: 1 1 stale}
      - {series: 'kube_node_info{node="mig-change"}', values: 1x30}
      - {series: 'up{job="gpu", instance="mig-change"}', values: 1 1 stale _x4 1x23}
      - {series: 'gpu_exporter_build_info{job="gpu", instance="mig-change"}', values: 1 1 stale _x4 1x23}
      - {series: 'kube_node_info{node="stuck-upgrade"}', values: 1x30}
      - {series: 'kube_node_spec_unschedulable{node="stuck-upgrade"}', values: 0 1x29}
      - {series: 'up{job="gpu", instance="stuck-upgrade"}', values: 1 1 stale}
      - {series: 'gpu_exporter_build_info{job="gpu", instance="stuck-upgrade"}', values: 1 1 stale}
      # Each of these keeps the alert that it has without Kubernetes.
      - {series: 'kube_node_info{node="down"}', values: 1x30}
      - {series: 'kube_node_status_capacity{node="down", resource="nvidia_com_gpu"}', values: 8x30}
      - {series: 'up{job="gpu", instance="down"}', values: 1 1 0x28}
      - {series: 'gpu_exporter_build_info{job="gpu", instance="down"}', values: 1 1 stale}
      - {series: 'up{job="slurm", instance="host:9723"}', values: 1 1 stale}
      - {series: 'gpu_exporter_build_info{job="slurm", instance="host:9723"}', values: 1 1 stale}
      # The selector was too wide, and has been narrowed.
      - {series: 'kube_node_info{node="cpu"}', values: 1x30}
      - {series: 'up{job="gpu", instance="cpu"}', values: 1 1 stale}
      - {series: 'gpu_exporter_build_info{job="gpu", instance="cpu"}', values: 1 1 stale}
      - {series: 'gpu_devices{job="gpu", instance="cpu", seen_by="pci"}', values: 0 0 stale}
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - &down {labels: '{alertname="GpuExporterDown", instance="down"}', value: 1}
          - &gone {labels: '{alertname="GpuExporterGone", instance="host:9723"}', value: 1}
      - expr: *firing
        eval_time: 45m
        exp_samples:
          - *down
          - *gone
          - &lost {labels: '{alertname="GpuExporterMissing", instance="lost"}', value: 1}
      - {expr: *firing, eval_time: 100m, exp_samples: [*down, *lost]}
      - {expr: *firing, eval_time: 125m, exp_samples: [*down, *lost]}
      - expr: *firing
        eval_time: 135m
        exp_samples: [*down, *lost, {labels: '{alertname="GpuExporterMissing", instance="stuck-upgrade"}', value: 1}]

  - name: nodes that never had one, by each sign of a GPU
    interval: 5m
    input_series:
      - {series: 'kube_node_info{node="by-port"}', values: 1x8}
      - {series: 'kube_node_spec_taint{node="by-port", key="nvidia.com/gpu"}', values: 1x8}
      - {series: 'gpu_exporter_build_info{job="hosts", instance="by-port:9723"}', values: 1x8}
      - {series: 'kube_node_info{node="by-label"}', values: 1x8}
      - {series: 'kube_node_spec_taint{node="by-label", key="nvidia.com/gpu"}', values: 1x8}
      - {series: 'gpu_exporter_build_info{job="pods", instance="10.0.0.1:9723", node="by-label"}', values: 1x8}
      - {series: 'kube_node_info{node="cpu"}', values: 1x8}
      - {series: 'kube_node_status_capacity{node="cpu", resource="cpu"}', values: 8x8}
      - {series: 'kube_pod_info{node="cpu", created_by_kind="DaemonSet", created_by_name="kube-proxy"}', values: 1x8}
      - {series: 'kube_node_info{node="capacity"}', values: 1x8}
      - {series: 'kube_node_status_capacity{node="capacity", resource="nvidia_com_gpu"}', values: 0x8}
      - {series: 'kube_node_info{node="mig"}', values: 1x8}
      - {series: 'kube_node_status_capacity{node="mig", resource="nvidia_com_mig_1g_10gb"}', values: 7x8}
      - {series: 'kube_node_info{node="taint"}', values: 1x8}
      - {series: 'kube_node_spec_taint{node="taint", key="nvidia.com/gpu"}', values: 1x8}
      - {series: 'kube_node_info{node="label"}', values: 1x8}
      - {series: 'kube_node_labels{node="label", label_nvidia_com_gpu_present="true"}', values: 1x8}
      - {series: 'kube_node_info{node="pod"}', values: 1x8}
      - {series: 'kube_pod_info{node="pod", created_by_kind="DaemonSet", created_by_name="a-gpu-health-exporter"}', values: 1x8}
    promql_expr_test:
      - {expr: *firing, eval_time: 25m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="GpuExporterMissing", instance="capacity"}', value: 1}
          - {labels: '{alertname="GpuExporterMissing", instance="mig"}', value: 1}
          - {labels: '{alertname="GpuExporterMissing", instance="taint"}', value: 1}
          - {labels: '{alertname="GpuExporterMissing", instance="label"}', value: 1}
          - {labels: '{alertname="GpuExporterMissing", instance="pod"}', value: 1}

  - name: a pod that can't be scheduled
    interval: 5m
    input_series:
      - {series: 'kube_node_info{node="well"}', values: 1x8}
      - {series: 'gpu_exporter_build_info{job="gpu", instance="well"}', values: 1x8}
      - {series: 'gpu:runbook_base{url="https://example.org/"}', values: 1x8}
      - series: kube_pod_info{namespace="gpu", pod="p", created_by_kind="DaemonSet", created_by_name="gpu-health-exporter"}
        values: 1x8
    alert_rule_test:
      - eval_time: 30m
        alertname: GpuExporterMissing
        exp_alerts:
          - exp_labels: {instance: p, namespace: gpu, pod: p, severity: warning}
            exp_annotations:
              summary: "A GPU node has no exporter: p"
              description: The exporter's pod gpu/p can't be scheduled, so nothing watches the GPUs of the node that it is for.
              fix: &fix Read the events of the exporter's pod. If the node has no such pod, compare its labels with the DaemonSet's selector.
              runbook_url: &runbook https://example.org/docs/runbooks/exporter_missing.md

  - name: the only GPU node loses its exporter
    interval: 5m
    input_series:
      - {series: 'kube_node_info{node="only"}', values: 1x20}
      - {series: 'up{job="gpu", instance="only"}', values: 1 1 stale}
      - {series: 'gpu_exporter_build_info{job="gpu", instance="only"}', values: 1 1 stale}
      - {series: 'gpu:runbook_base{url="https://example.org/"}', values: 1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 35m, exp_samples: []}
      - {expr: *firing, eval_time: 100m, exp_samples: [{labels: '{alertname="GpuExporterMissing", instance="only"}', value: 1}]}
    alert_rule_test:
      - eval_time: 45m
        alertname: GpuExporterMissing
        exp_alerts:
          - exp_labels: {instance: only, node: only, severity: warning}
            exp_annotations:
              summary: "A GPU node has no exporter: only"
              description: >-
                only is still in the cluster, and nothing watches its GPUs.
                The NVIDIA runtime starts no pod while the driver is broken, and a hung driver keeps the old pod from ending,
                so the GPUs may be unusable.
              fix: *fix
              runbook_url: *runbook

  - name: scaled down to no GPU node at all
    interval: 5m
    input_series:
      - {series: 'kube_node_info{node="cpu"}', values: 1x20}
      - {series: 'kube_node_info{node="last"}', values: 1 1 stale}
      - {series: 'up{job="gpu", instance="last"}', values: 1 1 stale}
      - {series: 'gpu_exporter_build_info{job="gpu", instance="last"}', values: 1 1 stale}
      - {series: 'kube_daemonset_status_desired_number_scheduled{daemonset="gpu-health-exporter"}', values: 1 1 0x18}
    promql_expr_test:
      - {expr: *firing, eval_time: 35m, exp_samples: []}
      - {expr: *firing, eval_time: 100m, exp_samples: []}

  - name: a selector that misses every GPU node is one alert
    interval: 5m
    input_series:
      - {series: 'kube_node_info{node="a"}', values: 1x8}
      - {series: 'kube_node_spec_taint{node="a", key="nvidia.com/gpu"}', values: 1x8}
      - {series: 'kube_daemonset_status_desired_number_scheduled{daemonset="gpu-health-exporter"}', values: 0x8}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: [{labels: '{alertname="GpuExportersAbsent"}', value: 1}]}

  - name: targets that name no node accuse none
    interval: 5m
    input_series:
      - {series: 'kube_node_info{node="a"}', values: 1x8}
      - {series: 'kube_node_spec_taint{node="a", key="nvidia.com/gpu"}', values: 1x8}
      - {series: 'gpu_exporter_build_info{job="pods", instance="10.0.0.1:9723"}', values: 1x8}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: []}

  - name: without kube-state-metrics an exporter is gone, as anywhere
    interval: 5m
    input_series:
      - {series: 'kube_node_info{node="a"}', values: 1 1 stale}
      - {series: 'up{job="gpu", instance="a"}', values: 1 1 stale}
      - {series: 'gpu_exporter_build_info{job="gpu", instance="a"}', values: 1 1 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 40m, exp_samples: [{labels: '{alertname="GpuExporterGone", instance="a"}', value: 1}]}
