# Info alerts about the fleet: nodes that differ from the rest, and running out of GPUs. A fleet is one Prometheus job.
groups:
  - name: gpu-health-fleet
    rules:
      # The fleet dashboard's charts read these sums, because summing hours of every node's series takes seconds.
      - record: job:gpu_state:sum
        expr: sum by (job, state) (gpu_node_gpus)

      - record: job:gpu_node_utilization_ratio:avg
        expr: avg by (job) (gpu_node_utilization_ratio)
      - record: job:gpu_power_watts:sum
        expr: sum by (job) (gpu_node_power_watts)
      - record: job:gpu_namespace_gpus:sum
        expr: sum by (job, pod_namespace) (gpu_node_namespace_gpus)

      # The modes are exclusive-process and MIG. Prohibited mode has its own alert.
      - record: job:gpu_node_mode_ratio:avg
        expr: avg by (job, mode) (gpu_node_mode_ratio)

      # The fleet's share of GPUs in a mode is rounded to 0 or 1, and each node should have that value. A fleet that is
      # split more evenly than three to one is assumed to be mixed on purpose.
      - alert: GpuModeDiffers
        expr: |
          gpu_node_mode_ratio != on (job, mode) group_left ()
          round(job:gpu_node_mode_ratio:avg <= 0.25 or job:gpu_node_mode_ratio:avg >= 0.75)
        for: 1h
        labels: {severity: info}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            GPU modes on {{ $labels.instance }} differ from the fleet's
          description: >-
            The node has {{ $labels.mode }} mode on {{ humanizePercentage $value }} of its GPUs.
            A job that works on the other nodes may fail on this one.
          fix: Set the mode that the other nodes have. If this node is meant to differ, scrape it under a separate job.
          runbook_url: &differs >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/fleet_differs.md

      - record: job:gpu_driver_version:count
        expr: count by (job, driver_version) (gpu_driver_info)
      - record: job:gpu_driver_version:ratio
        expr: job:gpu_driver_version:count / on (job) group_left () sum by (job) (job:gpu_driver_version:count)

      - alert: GpuDriverDiffers
        expr: |
          gpu_driver_info
          and on (job) job:gpu_driver_version:ratio >= 0.75
          unless on (job, driver_version) job:gpu_driver_version:ratio >= 0.75
        for: 1h
        labels: {severity: info}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            {{ $labels.instance }} runs driver {{ $labels.driver_version }}, unlike the fleet
          description: A job that works on the other nodes may fail on this one.
          fix: Install the driver that the other nodes have, or finish the upgrade.
          runbook_url: *differs

      - record: job:gpu_available:sum
        expr: sum by (job) (gpu_node_gpus_available)

      # This alert does not fire if an alert about the node or the whole fleet already covers it.
      - alert: GpuNoneAvailableOnNode
        expr: |
          gpu_node_gpus_available == 0
          unless ignoring (scope, reason, effect, action) gpu:problem:worst{scope="node"}
          unless on (job) job:gpu_available:sum == 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            No GPU on {{ $labels.instance }} is available
          description: Every GPU is busy or unavailable, so a new process would be refused.
          fix: If jobs are using the GPUs, do nothing. Otherwise run gpu-health-exporter check on the node.
          runbook_url: &none >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/none_available.md

      - alert: GpuNoneAvailable
        expr: job:gpu_available:sum == 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{job=%q}" $labels.job | query }}Simulated: {{ end -}}
            No GPU in job {{ $labels.job }} is available
          description: Every GPU is busy or unavailable, so a new process would be refused on every node.
          fix: If jobs are using the GPUs, do nothing. The fleet dashboard shows how many are busy and how many are broken.
          runbook_url: *none
