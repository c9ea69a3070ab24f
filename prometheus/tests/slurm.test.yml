# The alerts about the Slurm hooks. The clock starts at 0, so a time before the start is negative.
rule_files: ["../slurm.rules.yml"]
evaluation_interval: 1m

tests:
  - name: a node that waits gets a ticket with its age, and one that comes back by itself gets none
    interval: 1m
    input_series:
      - {series: 'gpu_slurm_waiting_since_timestamp_seconds{job="j", instance="waits"}', values: 0x130}
      - {series: 'gpu_slurm_waiting_since_timestamp_seconds{job="j", instance="heals"}', values: 0x25 stale}
      - {series: 'gpu_slurm_drained_since_timestamp_seconds{job="j", instance="runs-jobs"}', values: 0x130}
      # This node was switched off for hours, and gets its first health check ten minutes after its boot.
      - {series: 'gpu_slurm_waiting_since_timestamp_seconds{job="j", instance="boots"}', values: _x20 -9000x10 stale}
    promql_expr_test:
      - expr: &firing count by (alertname, job, instance) (ALERTS{alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples: &waits
          - {labels: '{alertname="GpuSlurmNeedsAdmin", job="j", instance="waits"}', value: 1}
      - {expr: *firing, eval_time: 36m, exp_samples: *waits}
    alert_rule_test:
      - alertname: GpuSlurmNeedsAdmin
        eval_time: 125m
        exp_alerts:
          - exp_labels: {job: j, instance: waits, severity: warning}
            exp_annotations:
              summary: waits was drained by the Slurm hooks, and waits for you
              description: The node has waited for an admin for 2h 5m. It gets no jobs, and the hooks can't resume it as it is.
              fix: Run sinfo -R -o '%N %E' to see the reason. Repair the node, or resume it if the reason leaves that to you.
              runbook_url: http://waits/docs/runbooks/slurm_needs_admin.md

  - name: a ticket lasts through a reboot and ends with the drain, and a node that is down gets no new ticket
    interval: 1m
    input_series:
      - {series: 'gpu_slurm_waiting_since_timestamp_seconds{job="j", instance="waits"}', values: 0x39 stale _x19 0x9 stale}
      - {series: 'up{job="j", instance="waits"}', values: 1x39 0x19 1x10 0x20}
      - {series: 'gpu_slurm_waiting_since_timestamp_seconds{job="j", instance="off"}', values: 0x19 stale}
      - {series: 'up{job="j", instance="off"}', values: 1x19 0x70}
    promql_expr_test:
      - {expr: *firing, eval_time: 59m, exp_samples: *waits}
      - {expr: *firing, eval_time: 61m, exp_samples: *waits}
      - {expr: *firing, eval_time: 75m, exp_samples: []}

  - name: a fleet over the limit gets one page, and a dry run or a short fault gets none
    interval: 1m
    input_series:
      - {series: 'gpu_slurm_over_drain_limit{job="j", instance="a", rack="1"}', values: 1x30 stale}
      - {series: 'gpu_slurm_over_drain_limit{job="j", instance="b", rack="2"}', values: 1x30 stale}
      - {series: 'gpu_slurm_over_drain_limit{job="dry", instance="c"}', values: 1x40}
      - {series: 'gpu_slurm_dry_run{job="dry", instance="c"}', values: 1x40}
      - {series: 'gpu_slurm_over_drain_limit{job="heals", instance="d"}', values: 1x12 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 33m
        exp_samples:
          - {labels: '{alertname="GpuSlurmDrainLimit", job="j"}', value: 1}
      - {expr: *firing, eval_time: 37m, exp_samples: []}
    alert_rule_test:
      - alertname: GpuSlurmDrainLimit
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: j, severity: critical}
            exp_annotations:
              summary: The limit on drained GPU nodes is reached in job j
              description: >-
                The Slurm hooks have drained as many nodes as drain-limit allows.
                They have left 2 more unfit node(s) in service, and jobs still start there.
              fix: Look for a cause that the nodes have in common. Repair the drained nodes, drain others by hand, or raise drain-limit.
              runbook_url: docs/runbooks/slurm_drain_limit.md
