# Alerts about the exporter itself: it is down, it is gone, or it can't see some faults. The rules recognise an exporter
# by its metrics, so any job name works.
groups:
  - name: gpu-health-exporter
    rules:
      # Nodes without NVIDIA hardware: no GPU is on the PCI bus, and none is known from this boot (WSL2 has GPUs but no
      # bus). A node that knows any GPU serves gpu_node_gpus for every state, even at 0.
      - record: gpu_node:empty
        expr: |
          group without (seen_by) (gpu_devices{seen_by="pci"} == 0)
          unless ignoring (state) gpu_node_gpus{state="ready"}

      # The up series of the exporters on GPU nodes. An exporter is remembered for as long as it stays down.
      - record: gpu_node:up
        expr: |
          up and on (job, instance) (gpu_exporter_build_info unless on (job, instance) gpu_node:empty)
          or
          up == 0 and last_over_time(gpu_node:up[15m])

      # The other targets of the jobs that scrape exporters. Most jobs have none, which makes the next two rules cheap.
      - record: job:gpu_node:count
        expr: count by (job) (gpu_node:up)
      - record: gpu_job:rest:up
        expr: (up unless gpu_node:up) and on (job) job:gpu_node:count
      # The targets that have answered as another program, or from a node without GPUs.
      - record: gpu_job:other_target
        expr: gpu_job:rest:up == 1 or gpu_job:rest:up and last_over_time(gpu_job:other_target[15m])
      # A target that has never answered counts as a GPU exporter if at least half of its job's targets are GPU
      # exporters, and these outnumber the targets that are known to be something else.
      - record: gpu_node:never_up
        expr: |
          (gpu_job:rest:up unless gpu_job:other_target)
          and on (job) (
            job:gpu_node:count >= count by (job) (gpu_job:rest:up)
            unless job:gpu_node:count <= count by (job) (gpu_job:other_target)
          )

      # Exporters in demo mode, remembered while they are down. Their alerts say that they are simulated.
      - record: gpu_node:simulated
        expr: |
          group by (job, instance) (gpu_exporter_build_info{demo="true"})
          or gpu_node:simulated offset 1ms
            and on (job, instance) (last_over_time(gpu_node:up[3m]) or gpu_node:gone)
            unless on (job, instance) gpu_node:up == 1

      # An exporter that is down can't serve its runbooks, so its alerts link to an exporter that is up. If the site
      # records gpu:runbook_base, that address is used instead: see docs/alerts.md.
      - record: gpu:runbook_server
        expr: group by (url) (label_replace(topk(1, gpu_node:up == 1), "url", "http://$1/", "instance", "(.*)"))

      # A node that the Slurm hooks reboot gets 30m in all: see slurm.rules.yml.
      - alert: GpuExporterDown
        expr: (gpu_node:up == 0 or gpu_node:never_up) unless on (job, instance) gpu_node:slurm:may_reboot
        for: 10m  # longer than most reboots
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            The GPU exporter on {{ $labels.instance }} is down
          description: >-
            {{ if printf "gpu_node:never_up{job=%q,instance=%q}" $labels.job $labels.instance | query -}}
            This target has never answered, and most other targets of its job are GPU exporters. Nothing watches its GPUs.
            {{- else if printf "gpu_node:slurm:repair_stage{job=%q,instance=%q,stage!='gave_up'}" $labels.job $labels.instance | query -}}
            The node fell silent during a repair by the Slurm hooks, so it may not have come back from their reboot.
            Nothing watches its GPUs, and the repair can't go on.
            {{- else }}Prometheus can't scrape the exporter, so nothing watches this node's GPUs.
            A hung NVIDIA driver can cause this, by keeping the exporter's container from being replaced.{{ end }}
          fix: >-
            Check that the node is up. Then check the exporter's service or pod, and its log.
            If its pod or container can't be ended, treat the driver as hung: drain the node and reboot it.
          runbook_url: &down >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/exporter_down.md

      # On Kubernetes, the rules in nodes.rules.yml are used instead, because they know whether the node left too.
      - alert: GpuExporterGone
        expr: |
          gpu_node:gone
          unless on (job, instance) (last_over_time(gpu_node:kubernetes[1h]) and on () kube_node_info)
          unless on (job, instance) gpu_node:slurm:may_reboot
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            The GPU exporter on {{ $labels.instance }} is gone
          description: >-
            The exporter has left Prometheus's targets, and no other exporter reports its GPUs. This alert ends after an hour.
            A hung NVIDIA driver can cause this, by keeping the exporter's pod from being replaced.
          fix: If the node was retired, do nothing. Otherwise check service discovery and the exporter's pod.
          runbook_url: *down

      # A cluster that has scaled its GPU nodes down to none needs no exporter.
      - alert: GpuExportersAbsent
        expr: |
          absent(gpu_exporter_build_info)
          unless on () ALERTS{alertname=~"GpuExporterDown|GpuExporterGone|GpuExporterMissing"}
          unless on () gpu_node:slurm:may_reboot
          unless on () (
            max(kube_daemonset_status_desired_number_scheduled{daemonset=~".*gpu-health-exporter.*"}) == 0
            unless on () gpu_node:bare
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus has no GPU exporter
          description: The GPU alert rules are loaded, but no target serves their metrics, so no GPU alert can fire.
          fix: Check the scrape config and Prometheus's list of targets.
          runbook_url: *down

      # The sources that need the driver are down whenever the driver is down, and the driver has its own alert.
      - record: gpu_node:source:down
        expr: |
          (
            gpu_exporter_source_up{source!~"cuda|nvml_events"} == 0
            or (
              gpu_exporter_source_up{source=~"cuda|nvml_events"} == 0
              or label_replace(
                0 * group without (reason, effect, action) (gpu_node_condition{reason="probes_unavailable"}),
                "source", "cuda", "", ""
              )
            )
            unless ignoring (source, scope, gpu, uuid, pci_bus_id, reason, effect, action) (
              gpu:problem:worst{scope="node"} or gpu:problem:worst{action=~"reset|reboot|replace"}
            )
          )
          unless ignoring (source) gpu_node:empty

      - alert: GpuExporterBlind
        expr: gpu_node:source:down{source=~"kmsg|cuda|state"}
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            The GPU exporter on {{ $labels.instance }} can't see some faults
          description: >-
            {{ if eq $labels.source "kmsg" }}The exporter can't read the kernel log, so it misses lockups, NVSwitch faults and some Xids.
            {{- else if eq $labels.source "cuda" }}The exporter can't run probes, so a GPU that fails only in CUDA looks ready.
            {{- else }}The exporter can't write its state file, so a restart may forget faults or count Xids twice.{{ end }}
          fix: >-
            {{ if eq $labels.source "kmsg" }}Give the exporter /dev/kmsg and CAP_SYSLOG.
            {{- else if eq $labels.source "cuda" }}Install the driver's CUDA libraries. In a container, enable the driver capability compute.
            {{- else }}Make state.dir writable for the exporter, and check for a full disk.{{ end }}
          runbook_url: &source >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/source_down.md

      - alert: GpuExporterSourceDown
        expr: gpu_node:source:down{source!~"kmsg|cuda|state|slurm_hooks"}
        for: 15m
        keep_firing_for: 2m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            The GPU exporter on {{ $labels.instance }} can't read one of its sources
          description: >-
            The source {{ $labels.source }} does not work.
            {{ if eq $labels.source "nvml_events" }}Xids come only from the kernel log.
            {{- else }}The exporter may not know which jobs and pods have the GPUs.{{ end }}
          fix: The exporter's log says why the source failed.
          runbook_url: *source

      # Child processes get stuck on a GPU that is hung or fails its probes, and such a GPU has its own alert.
      - alert: GpuExporterChildrenStuck
        expr: |
          gpu_exporter_stuck_children > 0
          unless ignoring (scope, gpu, uuid, pci_bus_id, reason, effect, action) (
            gpu:problem:worst{action=~"reset|reboot|replace"}
            or gpu:problem:worst{reason=~"probe_failed|cuda_init_failed|driver_lockup|query_failed"}
          )
        for: 10m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            Processes are stuck in the GPU driver on {{ $labels.instance }}
          description: >-
            {{ $value }} of the exporter's child processes can't be killed, even with SIGKILL.
            They block a GPU reset, and jobs may hang in the same call.
          fix: Drain the node and reboot it.
          runbook_url: >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/children_stuck.md
