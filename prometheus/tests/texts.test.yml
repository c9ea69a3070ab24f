# What the person paged reads, and where the link leads.
rule_files: ["../*.rules.yml"]
group_eval_order: [gpu-health-reasons, gpu-health-symptoms, gpu-health-slow-symptoms, gpu-health-exporter, gpu-health-problems, gpu-health-fleet]
evaluation_interval: 1m

tests:
  - name: a demo's page names the Xid and whom it hit, also once the exporter has died
    interval: 1m
    input_series:
      - {series: 'up{job="j", instance="a:9723"}', values: 1x9 0x20}
      - {series: 'gpu_exporter_build_info{job="j", instance="a:9723", demo="true"}', values: 1x9 stale}
      - {series: 'up{job="j", instance="b:9723"}', values: 1x30}
      - {series: 'gpu_exporter_build_info{job="j", instance="b:9723", demo="false"}', values: 1x30}
      - {series: 'gpu_condition{job="j", instance="a:9723", gpu="3", pci_bus_id="p3", reason="gpu_lost", effect="unavailable", action="reboot"}', values: 1x9 stale}
      - {series: 'gpu_xid_errors_total{job="j", instance="a:9723", gpu="3", pci_bus_id="p3", xid="79", xid_severity="critical"}', values: 1x9 stale}
      - {series: 'gpu_xid_last_timestamp_seconds{job="j", instance="a:9723", gpu="3", pci_bus_id="p3", xid="79"}', values: 60x9 stale}
      - {series: 'gpu_xid_owner_last_timestamp_seconds{job="j", instance="a:9723", gpu="3", pci_bus_id="p3", xid="79", slurm_job="77"}', values: 60x9 stale}
      - {series: 'gpu_allocation_info{job="j", instance="a:9723", gpu="3", pci_bus_id="p3", slurm_job="78"}', values: 1x9 stale}
      # Neither of these has to do with the fault.
      - {series: 'gpu_xid_owner_last_timestamp_seconds{job="j", instance="a:9723", gpu="3", pci_bus_id="p3", xid="79", slurm_job="5"}', values: -9000x9 stale}
      - {series: 'gpu_xid_errors_total{job="j", instance="a:9723", gpu="3", pci_bus_id="p3", xid="13", xid_severity="application"}', values: 1x9 stale}
      - {series: 'gpu_xid_last_timestamp_seconds{job="j", instance="a:9723", gpu="3", pci_bus_id="p3", xid="13"}', values: 30x9 stale}
    alert_rule_test:
      - eval_time: 5m
        alertname: GpuNeedsRepair
        exp_alerts:
          - exp_labels: &lost {job: j, instance: "a:9723", gpu: "3", pci_bus_id: p3, reason: gpu_lost, effect: unavailable, action: reboot, scope: gpu, severity: critical}
            exp_annotations:
              summary: "Simulated: GPU unavailable on a:9723: gpu_lost"
              description: >-
                GPU 3 at p3 on a:9723 can't be used. It has dropped off the PCIe bus, or the driver can't reach it.
                Any work on it is lost. Xid 79 at 1970-01-01 00:01 UTC: GPU no longer reachable over PCIe. It hit Slurm job 77.
                Slurm job 78 has it now.
              fix: &fix Drain and power-cycle the node. If the action is configure, run gpu-health-exporter check instead.
              runbook_url: http://a:9723/docs/runbooks/gpu_lost.md
      - eval_time: 30m
        alertname: GpuNeedsRepair
        exp_alerts:
          - exp_labels: *lost
            exp_annotations:
              summary: "Simulated: GPU unavailable on a:9723: gpu_lost"
              description: >-
                GPU 3 at p3 on a:9723 can't be used. It has dropped off the PCIe bus, or the driver can't reach it.
                Any work on it is lost. Xid 79 at 1970-01-01 00:01 UTC: GPU no longer reachable over PCIe. It hit Slurm job 77.
                This is its last known state: the exporter is down, starting, paused or stuck in the driver.
              fix: *fix
              runbook_url: http://b:9723/docs/runbooks/gpu_lost.md
      - eval_time: 30m
        alertname: GpuExporterDown
        exp_alerts:
          - exp_labels: {job: j, instance: "a:9723", severity: warning}
            exp_annotations:
              summary: "Simulated: The GPU exporter on a:9723 is down"
              description: >-
                Prometheus can't scrape the exporter, so nothing watches this node's GPUs.
                A hung NVIDIA driver can cause this, by keeping the exporter's container from being replaced.
              fix: >-
                Check that the node is up. Then check the exporter's service or pod, and its log.
                If its pod or container can't be ended, treat the driver as hung: drain the node and reboot it.
              runbook_url: http://b:9723/docs/runbooks/exporter_down.md

  - name: a real exporter at the demo's address is not simulated, and a site's base comes first
    interval: 1m
    input_series:
      - {series: 'up{job="j", instance="a"}', values: 1 1 0 1x7}
      - {series: 'gpu_exporter_build_info{job="j", instance="a", demo="true"}', values: 1 1 stale}
      - {series: 'gpu_exporter_build_info{job="j", instance="a", demo="false"}', values: _x3 1x7}
      - {series: 'gpu_node_condition{job="j", instance="a", reason="cuda_init_failed", effect="unavailable", action="investigate"}', values: _x3 1x7}
      - {series: 'gpu_probe_error_info{job="j", instance="a", gpu="0", phase="init", error="CUDA_ERROR_UNKNOWN"}', values: _x3 1x7}
      - {series: 'gpu_probe_error_info{job="j", instance="a", gpu="1", phase="init", error="CUDA_ERROR_UNKNOWN"}', values: _x3 1x7}
      - {series: 'gpu:runbook_base{url="https://wiki.example.org/gpus"}', values: 1x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: GpuNodeUnavailable
        exp_alerts:
          - exp_labels: {job: j, instance: a, reason: cuda_init_failed, effect: unavailable, action: investigate, scope: node, severity: critical}
            exp_annotations:
              summary: "GPU node a: cuda_init_failed"
              description: >-
                No GPU on a can be used. CUDA fails to start on every GPU, although nvidia-smi works.
                The error is CUDA_ERROR_UNKNOWN.
              fix: "Run gpu-health-exporter check on the node: each CUDA error has its own fix."
              runbook_url: https://wiki.example.org/gpus/docs/runbooks/cuda_init_failed.md
