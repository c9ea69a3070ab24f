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

      # This fires after 30m in all. By then a fault that clears after fault.hold (10m by default) is over, and a health
      # check has resumed the node. The age is stored on the node, so a restart does not reset it. The "for" gives a node
      # that was switched off for hours the time to boot and to get a health check.
      - alert: GpuSlurmNeedsAdmin
        expr: time() - gpu_node:slurm:waiting_since >= 15 * 60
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
          runbook_url: >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/slurm_needs_admin.md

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
