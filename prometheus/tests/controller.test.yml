# The Kubernetes controller's alerts.
rule_files: ["../controller.rules.yml"]
evaluation_interval: 1m

tests:
  - name: two replicas give one alert, and a taint that does its work gives none
    interval: 1m
    input_series:
      - {series: 'gpu_controller_node_taint{job="c", instance="a", pod="a", node="n1", state="withheld"}', values: 1x20}
      - {series: 'gpu_controller_node_taint{job="c", instance="b", pod="b", node="n1", state="withheld"}', values: 1x20}
      - {series: 'gpu_controller_node_taint{job="c", instance="a", pod="a", node="n2", state="withheld"}', values: 1x20}
      - {series: 'gpu_controller_node_taint{job="c", instance="a", pod="a", node="n3", state="tainted"}', values: 1x20}
      - {series: 'gpu_controller_node_taint{job="c", instance="a", pod="a", node="n4", state="needs_admin"}', values: 1x20}
      - {series: 'gpu_controller_node_taint{job="c", instance="a", pod="a", node="n5", state="suspended"}', values: 1x2 stale}
      - {series: 'gpu_controller_node_taint{job="c", instance="a", pod="a", node="n6", state="overruled"}', values: 1x20}
      - {series: 'gpu_controller_intolerant_daemonsets{job="c", instance="a"}', values: 3x20}
      - {series: 'gpu_controller_tainted_nodes{job="c", instance="a"}', values: 2x20}
      - {series: 'gpu_controller_intolerant_daemonsets{job="untainted", instance="d"}', values: 3x20}
      - {series: 'gpu_controller_tainted_nodes{job="untainted", instance="d"}', values: 0x20}
    promql_expr_test:
      - expr: &firing count by (alertname, job, node, cause) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="GpuControllerTaintLimit", job="c"}', value: 1}
          - {labels: '{alertname="GpuControllerNeedsAdmin", job="c", node="n4"}', value: 1}
          - {labels: '{alertname="GpuControllerTolerationMissing", job="c"}', value: 1}
    alert_rule_test:
      - alertname: GpuControllerTaintLimit
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: c, severity: critical}
            exp_annotations:
              summary: The limit on tainted GPU nodes is reached
              description: The controller has not tainted 2 node(s) with an unavailable GPU, so they still take pods.
              fix: Look for a cause that the nodes have in common. Cordon the nodes that are really broken, or raise controller.taint.limit.
              runbook_url: docs/runbooks/controller_limit.md

  - name: gone, never up, and replaced by an upgrade
    interval: 1m
    input_series:
      - {series: 'gpu_controller_build_info{job="gone", instance="a", version="1"}', values: 1x2 stale}
      - {series: 'up{job="gpu-health-exporter-controller", instance="b"}', values: 0x80}
      - {series: 'gpu_controller_build_info{job="upgraded", instance="c", version="1"}', values: 1x2 stale}
      - {series: 'gpu_controller_build_info{job="upgraded", instance="d", version="2"}', values: _x5 1x75}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="GpuControllerDown", job="gone"}', value: 1}
          - &never {labels: '{alertname="GpuControllerDown", job="gpu-health-exporter-controller"}', value: 1}
      - expr: *firing
        eval_time: 70m
        exp_samples: [*never]

  - name: failing in each way, but not over a short outage or a few silent exporters
    interval: 1m
    input_series:
      - {series: 'gpu_controller_api_up{job="bad", instance="a"}', values: 0x20}
      - {series: 'gpu_controller_failing_nodes{job="bad", instance="a"}', values: 1x20}
      - {series: 'gpu_controller_exporters{job="bad", instance="a", state="silent"}', values: 9x20}
      - {series: 'gpu_controller_exporters{job="bad", instance="a", state="answering"}', values: 1x20}
      - {series: 'gpu_controller_api_up{job="good", instance="b"}', values: 1x5 0x4 1x10}
      - {series: 'gpu_controller_failing_nodes{job="good", instance="b"}', values: 0x20}
      - {series: 'gpu_controller_exporters{job="good", instance="b", state="silent"}', values: 1x20}
      - {series: 'gpu_controller_exporters{job="good", instance="b", state="answering"}', values: 9x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="GpuControllerFailing", job="bad", cause="watch"}', value: 1}
          - {labels: '{alertname="GpuControllerFailing", job="bad", cause="write"}', value: 1}
          - {labels: '{alertname="GpuControllerFailing", job="bad", cause="exporters"}', value: 1}
