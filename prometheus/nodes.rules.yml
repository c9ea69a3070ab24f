# Finds Kubernetes nodes that have GPUs but no exporter. Only the cluster knows whether a silent node still exists, so
# these rules read kube-state-metrics. Without kube-state-metrics they record nothing.
groups:
  - name: gpu-health-nodes
    rules:
      # Each exporter with its node's name, whether or not it answers. The chart sets the label instance to that name.
      - record: gpu_node:kubernetes
        expr: |
          group by (job, instance, node) (
            label_replace(
              gpu_exporter_build_info or gpu_node:up == 0 or gpu_node:never_up,
              "node", "$1", "instance", "(.+?)(:[0-9]+)?"
            )
            and on (node) kube_node_info
            or (gpu_exporter_build_info or gpu_node:up == 0 or gpu_node:never_up) and on (node) kube_node_info
          )

      # GPU nodes that had an exporter and lost it. With DRA, a node shows no other sign of GPUs, so the node is
      # remembered for as long as it exists.
      - record: gpu_node:left
        expr: |
          group by (node) (
            last_over_time(gpu_node:kubernetes[1h]) and on (job, instance) gpu_node:gone
            or last_over_time(gpu_node:left[15m])
          )
          and on (node) kube_node_info
          unless on (node) gpu_node:kubernetes

      # Every node with a sign of GPUs and no exporter, unless it is being removed.
      # A capacity of 0 counts: that is what a device plugin leaves when the driver breaks.
      - record: gpu_node:bare
        expr: |
          group by (node) (
            gpu_node:left
            or kube_node_status_capacity{resource=~"nvidia_com_(gpu|mig_).*"}
            or kube_node_spec_taint{key="nvidia.com/gpu"}
            or kube_node_labels{label_nvidia_com_gpu_present="true"}
            or kube_pod_info{created_by_kind="DaemonSet", created_by_name=~".*gpu-health-exporter.*"}
          )
          and on (node) kube_node_info
          unless on (node) (
            gpu_node:kubernetes
            or kube_node_deletion_timestamp
            or kube_node_spec_taint{key=~"ToBeDeletedByClusterAutoscaler|karpenter.sh/disrupt(ed|ion)"}
            or kube_node_spec_taint{key="node.cloudprovider.kubernetes.io/shutdown"}
          )

      # The alert does not fire while no exporter can be matched to a node: either there is no exporter, which has its
      # own alert, or the targets are named in another way. A cordoned node gets 2h in all, because a driver upgrade
      # cordons the node. A pod that can't be scheduled has no node, so its alert carries the pod's name.
      - alert: GpuExporterMissing
        expr: |
          label_replace(
            gpu_node:bare
            and (gpu_node:left or gpu_node:bare and on () gpu_node:kubernetes)
            unless on (node) (kube_node_spec_unschedulable == 1 unless on (node) gpu_node:bare offset 90m),
            "instance", "$1", "node", "(.*)"
          )
          or label_replace(
            group by (namespace, pod) (
              kube_pod_info{created_by_kind="DaemonSet", created_by_name=~".*gpu-health-exporter.*", node=""}
            )
            and on () gpu_node:kubernetes
            unless on () gpu_node:bare,
            "instance", "$1", "pod", "(.*)"
          )
        for: 30m  # a new node has its driver by then, and a MIG change is over
        keep_firing_for: 5m  # to last through a restart of kube-state-metrics
        labels: {severity: warning}
        annotations:
          summary: "A GPU node has no exporter: {{ $labels.instance }}"
          description: >-
            {{ if $labels.node }}{{ $labels.node }} is still in the cluster, and nothing watches its GPUs.
            The NVIDIA runtime starts no pod while the driver is broken, and a hung driver keeps the old pod from ending,
            so the GPUs may be unusable.
            {{- else }}The exporter's pod {{ $labels.namespace }}/{{ $labels.pod }} can't be scheduled,
            so nothing watches the GPUs of the node that it is for.{{ end }}
          fix: Read the events of the exporter's pod. If the node has no such pod, compare its labels with the DaemonSet's selector.
          runbook_url: >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/exporter_missing.md
