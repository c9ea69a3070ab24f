# The optional Kubernetes controller. Without one these are silent, and its replicas share each alert.
groups:
  - name: gpu-health-controller
    rules:
      - record: gpu_controller:taint
        expr: group without (instance, pod) (gpu_controller_node_taint)

      - alert: GpuControllerTaintLimit
        expr: count without (node, state) (gpu_controller:taint{state="withheld"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The limit on tainted GPU nodes is reached
          description: Nodes that have an unavailable GPU and still take pods, {{ $value }} in all, are left untainted.
          fix: Look for one cause on all of them. Cordon those that are really broken, or raise controller.taint.limit.
          runbook_url: >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/controller_limit.md

      - alert: GpuControllerNeedsAdmin
        expr: gpu_controller:taint{state=~"needs_admin|suspended"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A GPU node's taint waits for an admin
          description: >-
            {{ if eq $labels.state "suspended" }}The taint is off {{ $labels.node }} for a repairing pod that doesn't come.
            {{- else }}The fault on {{ $labels.node }} is over, but nothing shows that its GPU works, so it stays tainted.{{ end }}
          fix: The node's condition GPUUnavailable says what it waits for.
          runbook_url: &admin >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/controller_needs_admin.md

      - alert: GpuControllerTolerationMissing
        expr: max without (instance, pod) (gpu_controller_intolerant_daemonsets > 0 and gpu_controller_tainted_nodes > 0)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The GPU nodes' DaemonSets don't tolerate the controller's taint
          description: >-
            The taint comes off whenever one of them needs a new pod, and the GPU Operator's driver upgrades wait while a node has it.
          fix: Give a toleration to each DaemonSet that the controller's log names.
          runbook_url: *admin

      # One that has left Prometheus's targets is remembered for an hour.
      - alert: GpuControllerDown
        expr: |
          group without (instance, pod, version, dry_run) (
            last_over_time(gpu_controller_build_info[1h]) or up{job=~"(.*/)?gpu-health-exporter-controller"} == 0
          )
          unless group without (instance, pod, version, dry_run) (gpu_controller_build_info)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The GPU controller is down
          description: No replica answers, so the nodes' conditions and taints stay as they are.
          fix: Check its pod and its log. If it was removed on purpose, take its taints and conditions off the nodes.
          runbook_url: &failing >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/controller_failing.md

      # A single silent exporter has its own alert.
      - alert: GpuControllerFailing
        expr: |
          group without (instance, pod, state) (
            label_replace(gpu_controller_api_up == 0, "cause", "watch", "", "")
            or label_replace(gpu_controller_failing_nodes > 0, "cause", "write", "", "")
            or label_replace(
              gpu_controller_exporters{state="silent"} > ignoring (state) gpu_controller_exporters{state="answering"},
              "cause", "exporters", "", ""
            )
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The GPU controller can't do its work
          description: >-
            {{ if eq $labels.cause "watch" }}It can't read the cluster from the API server.
            {{- else if eq $labels.cause "write" }}The API server refuses or drops its changes to some nodes.
            {{- else }}Most exporters don't answer it.{{ end }}
          fix: Its log has the error.
          runbook_url: *failing
