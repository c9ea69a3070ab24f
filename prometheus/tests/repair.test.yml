# Every rule, while the Slurm hooks repair a node.
rule_files: ["../*.rules.yml"]
group_eval_order: [gpu-health-reasons, gpu-health-symptoms, gpu-health-slow-symptoms, gpu-health-exporter, gpu-health-problems, gpu-health-fleet, gpu-health-slurm]
evaluation_interval: 1m

tests:
  # The reset takes minutes 10 to 14 and does not help. The node is down from minute 17 to 41, and is tested until 54.
  # It is the only node, so no exporter at all answers during the reboot.
  - name: a repair that goes well sends only the page for the fault
    interval: 1m
    input_series:
      - {series: 'up{job="j", instance="n"}', values: 1x16 0x24 1x40}
      - {series: 'gpu_exporter_build_info{job="j", instance="n"}', values: 1x16 stale _x24 1x40}
      - {series: 'gpu_driver_up{job="j", instance="n"}', values: 1x9 stale _x4 1 1 stale _x24 1x40}
      - {series: 'gpu_condition{job="j", instance="n", gpu="0", reason="xid_fault", effect="unavailable", action="reset"}', values: 1x9 stale _x4 1 1 stale}
      - {series: 'gpu_node_condition{job="j", instance="n", reason="paused", effect="unknown", action="none"}', values: _x10 1x4 stale}
      - {series: 'gpu_state{job="j", instance="n", gpu="1", state="unknown"}', values: 0x9 1x4 0 0 stale _x24 0x40}
      - {series: 'gpu_condition{job="j", instance="n", gpu="0", reason="qualifying", effect="busy", action="none"}', values: _x44 1x10 stale}
      - {series: 'gpu_node_gpus_available{job="j", instance="n"}', values: 1x9 stale _x4 1 1 stale _x24 2 2 0x10 2x20}
      - {series: 'gpu_slurm_repair_stage{job="j", instance="n", stage="waiting"}', values: 1x9 stale}
      - {series: 'gpu_slurm_repair_stage{job="j", instance="n", stage="resetting"}', values: _x10 1x5 stale}
      - {series: 'gpu_slurm_repair_stage{job="j", instance="n", stage="rebooting"}', values: _x16 1 stale _x24 1 stale}
      - {series: 'gpu_slurm_repair_stage{job="j", instance="n", stage="checking"}', values: _x43 1x11 stale}
    promql_expr_test:
      - expr: group by (alertname) (count_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 70m
        exp_samples: [{labels: '{alertname="GpuNeedsRepair"}', value: 1}]
      - expr: &stages group by (instance, stage) (gpu_node:slurm:repair_stage)
        eval_time: 40m
        exp_samples: [{labels: '{instance="n", stage="rebooting"}', value: 1}]
      - {expr: *stages, eval_time: 56m, exp_samples: []}

  # Each exporter answers for the last time at minute 9.
  - name: only a repair that is under way delays the ticket for a silent exporter, and only to 30m in all
    interval: 1m
    input_series:
      - {series: 'up{job="j", instance="rebooting"}', values: &falls 1x9 0x200}
      - {series: 'gpu_exporter_build_info{job="j", instance="rebooting"}', values: &ends 1x9 stale}
      - {series: 'gpu_slurm_repair_stage{job="j", instance="rebooting", stage="rebooting"}', values: *ends}
      # The reboot began before a scrape saw that stage.
      - {series: 'up{job="j", instance="quick"}', values: *falls}
      - {series: 'gpu_exporter_build_info{job="j", instance="quick"}', values: *ends}
      - {series: 'gpu_slurm_repair_stage{job="j", instance="quick", stage="waiting"}', values: *ends}
      # Service discovery drops this target while it is down.
      - {series: 'up{job="j", instance="gone"}', values: *ends}
      - {series: 'gpu_exporter_build_info{job="j", instance="gone"}', values: *ends}
      - {series: 'gpu_slurm_repair_stage{job="j", instance="gone", stage="rebooting"}', values: *ends}
      - {series: 'up{job="j", instance="repaired"}', values: *falls}
      - {series: 'gpu_exporter_build_info{job="j", instance="repaired"}', values: *ends}
      - {series: 'gpu_slurm_repair_stage{job="j", instance="repaired", stage="checking"}', values: 1x7 stale}
      - {series: 'up{job="j", instance="needs-admin"}', values: *falls}
      - {series: 'gpu_exporter_build_info{job="j", instance="needs-admin"}', values: *ends}
      - {series: 'gpu_slurm_repair_stage{job="j", instance="needs-admin", stage="waiting"}', values: *ends}
      - {series: 'gpu_slurm_waiting_since_timestamp_seconds{job="j", instance="needs-admin"}', values: *ends}
    promql_expr_test:
      - expr: &firing group by (alertname, instance, stage) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: &usual
          - &repaired {labels: '{alertname="GpuExporterDown", instance="repaired"}', value: 1}
          - &admin {labels: '{alertname="GpuExporterDown", instance="needs-admin"}', value: 1}
      - {expr: *firing, eval_time: 39m, exp_samples: *usual}
      - expr: *firing
        eval_time: 41m
        exp_samples: &down
          - *repaired
          - *admin
          - &rebooting {labels: '{alertname="GpuExporterDown", instance="rebooting"}', value: 1}
          - &quick {labels: '{alertname="GpuExporterDown", instance="quick"}', value: 1}
      - expr: *firing
        eval_time: 46m
        exp_samples: [*repaired, *admin, *rebooting, *quick, {labels: '{alertname="GpuExporterGone", instance="gone"}', value: 1}]
      - {expr: *firing, eval_time: 100m, exp_samples: *down}
      - expr: gpu_node:slurm:repair_stage{instance="gone"}
        eval_time: 100m
        exp_samples: []

  - name: the ticket for a node that never comes back names the repair
    interval: 1m
    input_series:
      - {series: 'up{job="j", instance="n"}', values: *falls}
      - {series: 'gpu_exporter_build_info{job="j", instance="n"}', values: *ends}
      - {series: 'gpu_slurm_repair_stage{job="j", instance="n", stage="rebooting"}', values: *ends}
    alert_rule_test:
      - alertname: GpuExporterDown
        eval_time: 80m
        exp_alerts:
          - exp_labels: {job: j, instance: "n", severity: warning}
            exp_annotations:
              summary: The GPU exporter on n is down
              description: >-
                The node fell silent during a repair by the Slurm hooks, so it may not have come back from their reboot.
                Nothing watches its GPUs, and the repair can't go on.
              fix: >-
                Check that the node is up. Then check the exporter's service or pod, and its log.
                If its pod or container can't be ended, treat the driver as hung: drain the node and reboot it.
              runbook_url: http://n/docs/runbooks/exporter_down.md

  # The repair gives up at minute 10. An admin reboots the node from minute 50 to 57, and resumes it at minute 65.
  - name: a repair that gave up gets one ticket after two minutes, which lasts through a reboot
    interval: 1m
    input_series:
      - {series: 'up{job="j", instance="n"}', values: 1x49 0x7 1x20}
      - {series: 'gpu_exporter_build_info{job="j", instance="n"}', values: 1x49 stale _x7 1x20}
      - {series: 'gpu_slurm_repair_stage{job="j", instance="n", stage="checking"}', values: *ends}
      - {series: 'gpu_slurm_repair_stage{job="j", instance="n", stage="gave_up"}', values: _x10 1x39 stale _x7 1x6 stale}
      - {series: 'gpu_slurm_waiting_since_timestamp_seconds{job="j", instance="n"}', values: _x10 600x39 stale _x7 600x6 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 11m, exp_samples: []}
      - expr: *firing
        eval_time: 12m
        exp_samples: &ticket [{labels: '{alertname="GpuSlurmNeedsAdmin", instance="n", stage="gave_up"}', value: 1}]
      - {expr: *firing, eval_time: 45m, exp_samples: *ticket}
      - {expr: *firing, eval_time: 57m, exp_samples: *ticket}
      - {expr: *firing, eval_time: 68m, exp_samples: []}
    alert_rule_test:
      - alertname: GpuSlurmNeedsAdmin
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: j, instance: "n", severity: warning, stage: gave_up}
            exp_annotations:
              summary: The repair of n gave up, and the node waits for you
              description: The Slurm hooks gave up their repair, and the node has waited for an admin for 3m. It gets no jobs.
              fix: >-
                Run sinfo -R -o '%N %E' to see why, and gpu-health-exporter history on the node to see what was tried.
                Give the node a drain reason of yours, so that the hooks leave it alone. Then repair the node by hand.
              runbook_url: http://n/docs/runbooks/slurm_needs_admin.md
