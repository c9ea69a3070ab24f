# Alerts about the Slurm hooks. Without the hooks they never fire.
groups:
  - name: gpu-health-slurm
    rules:
      # A ticket stays while the exporter is down, so that a reboot that did not help sends no second ticket.
      # "offset 1ms" is the previous evaluation.
      - record: gpu_node:slurm:waiting_since
        expr: |
          gpu_slurm_waiting_since_timestamp_seconds
          or gpu_node:slurm:waiting_since offset 1ms
            and on (job, instance) up == 0
            and on (job, instance) ALERTS{alertname="GpuSlurmNeedsAdmin", alertstate="firing"}

      # The stage of a repair, remembered while the exporter is down, as it is during the repair's reboot. If the
      # target leaves Prometheus, the stage is remembered for an hour.
      - record: gpu_node:slurm:repair_stage
        expr: |
          gpu_slurm_repair_stage
          or gpu_node:slurm:repair_stage offset 1ms
            and on (job, instance) (up == 0 or last_over_time(gpu_slurm_repair_stage[1h]))
            unless on (job, instance) up == 1

      # Nodes whose exporter may be silent because of a repair's reboot. The alerts for a silent exporter start to count
      # only when this ends, which is 20m after the last scrape. A reboot can begin before a scrape has seen the stage
      # rebooting, so every stage counts, unless the node waits for an admin.
      - record: gpu_node:slurm:may_reboot
        expr: |
          group by (job, instance) (
            gpu_slurm_repair_stage{stage!="gave_up"} unless on (job, instance) gpu_slurm_waiting_since_timestamp_seconds
          )
          or gpu_node:slurm:may_reboot offset 1ms
            and on (job, instance) last_over_time(gpu_slurm_repair_stage[20m])
            unless on (job, instance) up == 1

      # This fires after 30m in all. By then a fault that clears after fault.hold (10m by default) is over, and a health
      # check has resumed the node. The age is stored on the node, so a restart does not reset it. The "for" gives a node
      # that was switched off for hours the time to boot and to get a health check.
      - alert: GpuSlurmNeedsAdmin
        expr: |
          time() - gpu_node:slurm:waiting_since >= 15 * 60
          unless on (job, instance) gpu_node:slurm:repair_stage{stage="gave_up"}
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            {{ $labels.instance }} was drained by the Slurm hooks, and waits for you
          description: >-
            The node has waited for an admin for {{ humanizeDuration $value | reReplaceAll " [0-9]+s$" "" }}.
            It gets no jobs, and the hooks can't resume it as it is.
          fix: Run sinfo -R -o '%N %E' to see the reason. Repair the node, or resume it if the reason leaves that to you.
          runbook_url: &needs_admin >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/slurm_needs_admin.md

      # After a repair has given up, there is nothing left to wait for.
      - alert: GpuSlurmNeedsAdmin
        expr: |
          time() - gpu_node:slurm:waiting_since
          and on (job, instance) gpu_node:slurm:repair_stage{stage="gave_up"}
        for: 2m
        keep_firing_for: 2m
        labels: {severity: warning, stage: gave_up}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            The repair of {{ $labels.instance }} gave up, and the node waits for you
          description: >-
            The Slurm hooks gave up their repair, and the node has waited for an admin for
            {{ humanizeDuration $value | reReplaceAll " [0-9]+s$" "" }}. It gets no jobs.
          fix: >-
            Run sinfo -R -o '%N %E' to see why, and gpu-health-exporter history on the node to see what was tried.
            Give the node a drain reason of yours, so that the hooks leave it alone. Then repair the node by hand.
          runbook_url: *needs_admin

      # The whole fleet gets one page, and each node has its own alert for what makes it unfit. A fault that clears
      # after fault.hold is over before this fires.
      - alert: GpuSlurmDrainLimit
        expr: count by (job) (gpu_slurm_over_drain_limit unless gpu_slurm_dry_run)
        for: 15m
        keep_firing_for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{job=%q}" $labels.job | query }}Simulated: {{ end -}}
            The limit on drained GPU nodes is reached in job {{ $labels.job }}
          description: >-
            The Slurm hooks have drained as many nodes as drain-limit allows.
            They have left {{ $value }} more unfit node(s) in service, and jobs still start there.
          fix: Look for a cause that the nodes have in common. Repair the drained nodes, drain others by hand, or raise drain-limit.
          runbook_url: >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/slurm_drain_limit.md

      - alert: GpuSlurmHooksBroken
        expr: gpu_node:source:down{source="slurm_hooks"}
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            The Slurm hooks on {{ $labels.instance }} have a problem
          description: >-
            The hooks have a mistake in their settings, or an error of their own.
            After a mistake they use that setting's default or a careful value, which may keep them from resuming or draining the node.
            After an error, jobs may start on a broken GPU.
          fix: Run gpu-health-exporter slurm check-settings on the node, and read journalctl -t gpu-health-slurm.
          runbook_url: >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/slurm_hooks_broken.md
