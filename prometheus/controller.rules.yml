# Alerts about the optional Kubernetes controller. Without a controller they never fire. Each alert fires once, however
# many replicas there are.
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
          description: "The controller has not tainted {{ $value }} node(s) with an unavailable GPU, so they still take pods."
          fix: Look for a cause that the nodes have in common. Cordon the nodes that are really broken, or raise controller.taint.limit.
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
            {{ if eq $labels.state "suspended" }}The taint was lifted from {{ $labels.node }} so that a repairing pod could start, but the pod has not started.
            {{- else }}The fault on {{ $labels.node }} is over, but nothing shows that its GPU works, so the node stays tainted.{{ end }}
          fix: The node's condition GPUUnavailable says what the controller is waiting for.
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
            The controller must lift the taint whenever one of these DaemonSets needs a new pod.
            The GPU Operator's driver upgrades wait while a node has the taint.
          fix: Give a toleration to each DaemonSet that the controller's log names.
          runbook_url: *admin

      # A controller that has left Prometheus's targets is remembered for an hour.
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
          description: No replica of the controller answers, so the nodes' conditions and taints stay as they are.
          fix: Check the controller's pod and log. If you removed it on purpose, remove its taints and conditions from the nodes.
          runbook_url: &failing >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/controller_failing.md

      # A single exporter that does not answer has its own alert.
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
            {{ if eq $labels.cause "watch" }}The controller can't read the cluster from the API server.
            {{- else if eq $labels.cause "write" }}The API server refuses or drops the controller's changes to some nodes.
            {{- else }}Most exporters don't answer the controller.{{ end }}
          fix: Read the error in the controller's log.
          runbook_url: *failing
