# A page ends only on evidence that the fault is over, and never because the exporter can't see the GPU.
rule_files: ["../*.rules.yml"]
group_eval_order: [gpu-health-reasons, gpu-health-symptoms, gpu-health-slow-symptoms, gpu-health-exporter, gpu-health-problems, gpu-health-fleet]
evaluation_interval: 1m

tests:
  - name: the exporter dies or leaves
    interval: 1m
    input_series:
      # The exporter never comes back: the page fires from minute 2 to the end.
      - {series: 'up{instance="dead"}', values: 1x9 0x80}
      - {series: 'gpu_exporter_build_info{instance="dead"}', values: 1x9 stale}
      - {series: 'gpu_condition{instance="dead", gpu="0", reason="gpu_lost", effect="unavailable", action="reboot"}', values: 1x9 stale}
      # A ticket that asks for no repair is not kept, nor is a fault that had not paged yet.
      - {series: 'gpu_condition{instance="dead", gpu="1", reason="compute_prohibited", effect="unavailable", action="configure"}', values: 1x9 stale}
      - {series: 'gpu_condition{instance="dead", gpu="2", reason="xid_fault", effect="unavailable", action="reset"}', values: _x9 1 stale}
      # The node is rebooted, and is well at minute 20.
      - {series: 'up{instance="mended"}', values: 1x9 0x9 1x70}
      - {series: 'gpu_exporter_build_info{instance="mended"}', values: 1x9 stale _x9 1x70}
      - {series: 'gpu_driver_up{instance="mended"}', values: 1x9 stale _x9 1x70}
      - {series: 'gpu_node_condition{instance="mended", reason="cuda_init_failed", effect="unavailable", action="investigate"}', values: 1x9 stale}
      # The fault had ended before.
      - {series: 'up{instance="over"}', values: 1x9 0x80}
      - {series: 'gpu_exporter_build_info{instance="over"}', values: 1x9 stale}
      - {series: 'gpu_condition{instance="over", gpu="0", reason="gpu_lost", effect="unavailable", action="reboot"}', values: 1x7 stale}
      # The target is removed: the page lasts as long as GpuExporterGone.
      - {series: 'up{instance="gone"}', values: 1x9 stale}
      - {series: 'gpu_exporter_build_info{instance="gone"}', values: 1x9 stale}
      - {series: 'gpu_condition{instance="gone", gpu="0", reason="gpu_lost", effect="unavailable", action="reboot"}', values: 1x9 stale}
    promql_expr_test:
      # Minutes spent firing.
      - expr: sum by (instance, scope, reason) (count_over_time(ALERTS{alertstate="firing", scope!="", instance!="gone"}[2h]))
        eval_time: 80m
        exp_samples:
          - {labels: '{instance="dead", scope="gpu", reason="gpu_lost"}', value: 79}
          - {labels: '{instance="mended", scope="node", reason="cuda_init_failed"}', value: 17}
          - {labels: '{instance="over", scope="gpu", reason="gpu_lost"}', value: 8}
      - expr: &gone count by (alertname) (ALERTS{instance="gone", alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="GpuNeedsRepair"}', value: 1}
          - {labels: '{alertname="GpuExporterGone"}', value: 1}
      - expr: *gone
        eval_time: 75m
        exp_samples: []

  - name: the exporter restarts on a hung node, between two scrapes, and each page fires without a gap
    interval: 1m
    input_series:
      # The whole driver hangs again, after a slow start.
      - {series: 'up{instance="node"}', values: 1x30}
      - {series: 'gpu_exporter_build_info{instance="node"}', values: 1x30}
      - {series: 'gpu_driver_up{instance="node"}', values: 0x9 stale _x7 0x12}
      - {series: 'gpu_node_gpus{instance="node", state="unknown"}', values: 0x9 8x7 0x12}
      - {series: 'gpu_node_condition{instance="node", reason="driver_hung", effect="unavailable", action="reboot"}', values: 1x9 stale _x7 1x12}
      # One GPU's hang now looks like the whole node's.
      - {series: 'up{instance="wider"}', values: 1x30}
      - {series: 'gpu_exporter_build_info{instance="wider"}', values: 1x30}
      - {series: 'gpu_driver_up{instance="wider"}', values: 1x9 stale _x2 0x17}
      - {series: 'gpu_condition{instance="wider", gpu="0", reason="driver_hung", effect="unavailable", action="reboot"}', values: 1x9 stale}
      - {series: 'gpu_node_condition{instance="wider", reason="driver_hung", effect="unavailable", action="reboot"}', values: _x13 1x17}
      # The others answer, and this GPU is unknown until its call times out.
      - {series: 'up{instance="one"}', values: 1x30}
      - {series: 'gpu_exporter_build_info{instance="one"}', values: 1x30}
      - {series: 'gpu_driver_up{instance="one"}', values: 1x30}
      - {series: 'gpu_condition{instance="one", gpu="0", reason="driver_hung", effect="unavailable", action="reboot"}', values: 1x9 stale _x4 1x15}
      - {series: 'gpu_state{instance="one", gpu="0", state="unknown"}', values: 0x10 1x3 0x15}
      # A hang gets its own alert if the earlier page asked only for one GPU's reset.
      - {series: 'up{instance="worse"}', values: 1x30}
      - {series: 'gpu_exporter_build_info{instance="worse"}', values: 1x30}
      - {series: 'gpu_driver_up{instance="worse"}', values: 1x9 stale _x2 0x17}
      - {series: 'gpu_condition{instance="worse", gpu="0", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x30}
      - {series: 'gpu_node_condition{instance="worse", reason="driver_hung", effect="unavailable", action="reboot"}', values: _x13 1x17}
    promql_expr_test:
      # Minutes spent firing.
      - expr: sum by (instance, scope, reason) (count_over_time(ALERTS{alertstate="firing", scope!=""}[2h]))
        eval_time: 30m
        exp_samples:
          - {labels: '{instance="node", scope="node", reason="driver_hung"}', value: 29}
          - {labels: '{instance="wider", scope="gpu", reason="driver_hung"}', value: 29}
          - {labels: '{instance="one", scope="gpu", reason="driver_hung"}', value: 29}
          - {labels: '{instance="worse", scope="gpu", reason="xid_fault"}', value: 29}
          - {labels: '{instance="worse", scope="node", reason="driver_hung"}', value: 16}

  - name: each unavailable GPU is lost to one reason
    interval: 1m
    input_series:
      - {series: 'gpu_condition{instance="a", gpu="0", reason="gpu_lost", effect="unavailable", action="reboot"}', values: 1x2}
      - {series: 'gpu_condition{instance="a", gpu="0", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x2}
      - {series: 'gpu_condition{instance="a", gpu="1", reason="gpu_lost", effect="unavailable", action="reboot"}', values: 1x2}
      - {series: 'gpu_condition{instance="a", gpu="2", reason="power_brake", effect="degraded", action="investigate"}', values: 1x2}
      - {series: 'gpu_node_condition{instance="a", reason="gpu_missing", effect="unavailable", action="reboot"}', values: 1x2}
      - {series: 'gpu_node_condition{instance="b", reason="driver_mismatch", effect="unavailable", action="reboot"}', values: 1x2}
      - {series: 'gpu_condition{instance="b", gpu="0", reason="gpu_lost", effect="unavailable", action="reboot"}', values: 1x2}
      - {series: 'gpu_node_gpus{instance="b", state="unavailable"}', values: 8x2}
      - {series: 'gpu_node_condition{instance="c", reason="gpu_missing", effect="unavailable", action="reboot"}', values: 1x2}
    promql_expr_test:
      - expr: sum by (reason) (job:gpu_unavailable:count)
        eval_time: 2m
        exp_samples:
          - {labels: '{reason="gpu_lost"}', value: 2}
          - {labels: '{reason="driver_mismatch"}', value: 8}
          - {labels: '{reason="gpu_missing"}', value: 1}
