# Gives at most one alert for each GPU and one for its node, about the most urgent condition or symptom.
# In the comments, a "page" is an alert of severity critical, and a "ticket" is one of severity warning.
#
# These rules share a group, so each rule sees the result of the one before it, and no two alerts overlap.
# No "for" is shorter than keep_firing_for, so an alert has resolved by the time that its successor fires.
groups:
  - name: gpu-health-problems
    rules:
      # A problem of only some MIG instances makes their GPU degraded.
      - record: gpu:condition:present
        labels: {scope: gpu}
        expr: |
          gpu_condition{effect=~"unavailable|degraded|unknown"}
          or ignoring (effect, action) label_replace(
            group without (mig_uuid, effect) (gpu_mig_condition{effect=~"unavailable|degraded|unknown"}),
            "effect", "degraded", "", ""
          )
      # A node without NVIDIA hardware gives no alert, unless expect.gpus says that it should have GPUs.
      - record: gpu:condition:present
        labels: {scope: node}
        expr: |
          gpu_node_condition{effect=~"unavailable|degraded|unknown"}
          unless (
            gpu_node_condition{reason!="gpu_missing"} and ignoring (reason, effect, action) gpu_node:empty
          )

      # A condition that comes and goes would restart every "for". So a condition that has begun three times in 15
      # minutes counts as present, unless an admin or a job causes it. "offset 1ms" is the previous evaluation.
      - record: gpu:condition:onset
        expr: gpu:condition:present{action!~"none|configure"} unless gpu:condition:present offset 1ms

      # An exporter that left Prometheus's targets within the hour. A replaced pod has a new address but the same GPUs,
      # so it does not count. This rule is in this group so that the next rule sees its result without a delay.
      - record: gpu_node:gone
        expr: |
          last_over_time(gpu_node:up[1h])
          unless on (job, instance) (gpu_exporter_build_info or up == 0)
          unless on (job, instance) (
            last_over_time(gpu_info{gpu="0", uuid!=""}[1h]) and on (uuid) gpu_info{gpu="0"}
          )
      # Nodes that can't say whether a fault is over: the exporter is down, gone, starting or paused, or its first
      # driver call hangs. gpu_driver_up is absent until that call has ended or timed out, by default in 2m.
      - record: gpu_node:unwatched
        expr: |
          group by (job, instance) (
            (
              min_over_time(up[3m]) == 0
              or gpu_node:gone
              or gpu_node_gpus{state="unknown"} > 0
              or last_over_time(gpu:condition:present{reason="driver_hung"}[4m])
            )
            unless on (job, instance) gpu_driver_up
            or gpu_node_condition{reason=~"paused|driver_hung"}
          )
      # On such a node, a firing alert for a repair or for an unavailable GPU is kept: it neither resolves nor fires
      # anew. The same is true for a GPU whose state is unknown. That symptom may be one evaluation late, hence the 3m.
      - record: gpu:condition:kept
        expr: |
          group without () (
            gpu:condition:kept offset 1ms and on (job, instance) gpu_node:unwatched
            or (
              gpu:condition:holding offset 1ms and on (job, instance) gpu_node:unwatched
              or last_over_time(gpu:condition:holding{scope="gpu"}[3m])
                and ignoring (scope, reason, effect, action) gpu:symptom{reason="no_verdict"}
            )
            and on (job, instance, gpu, pci_bus_id, reason, effect, action)
              ALERTS{alertstate="firing", alertname=~"Gpu(Node)?(NeedsRepair|Unavailable)"}
          )
      - record: gpu:condition:holding
        expr: |
          group without () (
            gpu:condition:present or count_over_time(gpu:condition:onset[15m]) >= 3 or gpu:condition:kept
          )

      # Urgency depends on the action and the effect, not on the reason, because a site can change a reason's effect.
      # Pages have 1000 or more, so that a ticket never hides a page.
      - record: gpu:problem:urgency
        expr: |
          1600 * gpu:condition:holding{effect="unavailable", action="replace"}
          or 1500 * gpu:condition:holding{effect="unavailable", action="reboot"}
          or 1400 * gpu:condition:holding{effect="unavailable", action="reset"}
          or 1300 * gpu:condition:holding{effect="unavailable", action="investigate"}
          or 600 * gpu:condition:holding{action="replace"}
          or 500 * gpu:condition:holding{action="reboot"}
          or 400 * gpu:condition:holding{action="reset"}
          or 300 * gpu:condition:holding{effect="unavailable"}
          or 200 * gpu:condition:holding{effect="unknown"}
          or 100 * gpu:condition:holding{effect="degraded", reason!="fault_recurring"}
          or 0 * gpu:condition:holding{effect="degraded", reason="fault_recurring"}
          or label_replace(0 * gpu:symptom, "scope", "gpu", "", "")
      # A reason from a newer exporter has no rank, and still alerts.
      - record: gpu:problem:rank
        expr: |
          gpu:problem:urgency + on (reason) group_left () max by (reason) (gpu:reason:rank)
          or gpu:problem:urgency

      # The node's worst problem, without those that a GPU's problem explains. A lost GPU explains a missing GPU, and a
      # GPU that needs repair explains a lockup. A restarted exporter reports one GPU's hang as a hang of the whole
      # node, but the page that asks for the reboot has already been sent.
      - record: gpu:problem:worst
        labels: {scope: node}
        expr: |
          topk without (reason, effect, action) (1,
            gpu:problem:rank{scope="node"}
            unless (
              gpu:problem:rank{reason="gpu_missing"}
              and ignoring (scope, gpu, uuid, pci_bus_id, reason, effect, action)
              gpu:problem:rank{reason="gpu_lost", effect="unavailable"}
            )
            unless (
              gpu:problem:rank{reason="driver_lockup", effect!="unavailable", action="investigate"}
              and ignoring (scope, gpu, uuid, pci_bus_id, reason, effect, action)
              gpu:problem:rank{scope="gpu", action=~"reset|reboot|replace"}
            )
            unless (
              gpu:problem:rank{reason="driver_hung"}
              and ignoring (scope, gpu, uuid, pci_bus_id, reason, effect, action)
              gpu:condition:kept{scope="gpu", effect="unavailable", action="reboot"}
            )
          )
      # Each GPU's worst problem, unless a problem of its node hides it:
      #   a node's page for a repair hides all problems of its GPUs
      #   any other page hides all but their pages for a repair
      #   a ticket for a repair hides their tickets
      #   any other ticket of an unavailable or unknown node hides their tickets that are not for a repair
      # gpu_missing hides nothing, because it says nothing about the GPUs that are present. A kept alert is never hidden.
      - record: gpu:problem:worst
        labels: {scope: gpu}
        expr: |
          topk without (reason, effect, action) (1,
            gpu:problem:rank{scope="gpu"}
            unless (
              gpu:problem:rank{scope="gpu"} < ignoring (scope, gpu, uuid, pci_bus_id, reason, effect, action) group_left ()
              max without (reason, effect, action) (
                2000 + 0 * (gpu:problem:rank{scope="node", reason!="gpu_missing"} >= 1400)
                or 1400 + 0 * (gpu:problem:rank{scope="node", reason!="gpu_missing"} >= 1000)
                or 1000 + 0 * (gpu:problem:rank{scope="node", reason!="gpu_missing"} >= 400)
                or 400 + 0 * (gpu:problem:rank{scope="node", reason!="gpu_missing"} >= 200)
              )
              unless gpu:condition:kept
            )
          )

      # The fleet dashboard's "GPU-hours lost" reads this. Each unavailable GPU counts once: under its node's reason if
      # there is one, else under its own most urgent reason. gpu_missing has no number, so it counts as one GPU.
      - record: gpu:problem:unavailable
        expr: gpu:problem:rank{effect="unavailable"} and (gpu:condition:present or gpu:condition:kept)
      - record: job:gpu_unavailable:count
        expr: |
          sum by (job, reason) (
            topk without (reason, effect, action) (1, gpu:problem:unavailable{scope="node", reason!="gpu_missing"}) * 0
              + ignoring (scope, reason, effect, action, state) group_left () gpu_node_gpus{state="unavailable"}
            or ignoring (scope, gpu, uuid, pci_bus_id, reason, effect, action)
            topk without (reason, effect, action) (1, gpu:problem:unavailable{scope="gpu"}) * 0 + 1
            or gpu:problem:worst{reason="gpu_missing"} * 0 + 1
          )

      # A GPU's conditions
      #
      # A summary names no GPU and no figure, so that all alerts of one notification have the same summary.

      - alert: GpuNeedsRepair
        expr: gpu:problem:worst{scope="gpu", effect="unavailable", action=~"reset|reboot|replace"}
        for: 2m
        keep_firing_for: 2m
        labels: {severity: critical}
        annotations: &gpu_condition
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            GPU {{ $labels.effect }} on {{ $labels.instance }}: {{ $labels.reason }}
          # $read finds this GPU's series, or their last samples if the exporter has fallen silent.
          description: >-
            {{ $gpu := printf "job=%q,instance=%q,pci_bus_id=%q" $labels.job $labels.instance $labels.pci_bus_id }}
            {{- $silent := printf "gpu:condition:kept{%s} unless ignoring (scope) gpu_condition{%s}" $gpu $gpu | query }}
            {{- $read := "%s{%s}" }}{{ if $silent }}{{ $read = "last_over_time(%s{%s}[1d])" }}{{ end -}}
            GPU {{ with $labels.gpu }}{{ . }} at {{ end }}{{ $labels.pci_bus_id }} on {{ $labels.instance }}
            {{ if eq $labels.effect "unavailable" }}can't be used.
            {{- else if eq $labels.effect "degraded" }}still takes work.
            {{- else }}can't be checked.{{ end }}
            {{- range printf "topk(1, gpu:reason:rank{reason=%q})" $labels.reason | query }} {{ .Labels.cause }}{{ end }}
            {{- $severities := "" }}
            {{- if eq $labels.reason "xid_fault" "reset_required" "gpu_lost" "driver_hung" }}{{ $severities = "critical" }}
            {{- else if match "^(ecc_|row_remap_|memory_unrepairable)" $labels.reason }}{{ $severities = "critical|warning" }}{{ end }}
            {{- if $severities }}
            {{- $counts := printf $read "gpu_xid_errors_total" (printf "%s,xid_severity=~%q" $gpu $severities) }}
            {{- $times := printf $read "gpu_xid_last_timestamp_seconds" $gpu }}
            {{- range printf "sort_desc(topk(3, %s and on (xid) %s or on (xid) 0 * %s))" $times $counts $counts | query }}
            Xid {{ .Labels.xid }}{{ with .Value }} at {{ (toTime .).Format "2006-01-02 15:04 UTC" }}{{ end }}
            {{- range printf "topk(1, gpu:xid:info{xid=%q})" .Labels.xid | query }}: {{ .Labels.meaning }}{{ end }}.
            {{- $owners := printf $read "gpu_xid_owner_last_timestamp_seconds" (printf "%s,xid=%q" $gpu .Labels.xid) }}
            {{- range printf "sort_desc(topk(3, %s > %f - 3600))" $owners .Value | query }}
            {{- with .Labels }}{{ if .slurm_job }} It hit Slurm job {{ .slurm_job }}.
            {{- else if .pod_name }} It hit pod {{ .pod_namespace }}/{{ .pod_name }}.
            {{- else if .pod_uid }} It hit pod {{ .pod_uid }}.{{ end }}{{ end }}
            {{- end }}
            {{- end }}
            {{- else if eq $labels.reason "probe_failed" }}
            {{- range printf $read "gpu_probe_error_info" $gpu | query | sortByLabel "mig_uuid" }}
            The test ended with {{ .Labels.error }} in its {{ .Labels.phase }} phase
            {{- with .Labels.mig_uuid }}, on instance {{ . }}{{ end }}.
            {{- end }}
            {{- end }}
            {{- $users := printf "gpu_owner_processes{%s} or gpu_allocation_info{%s}" $gpu $gpu }}
            {{- range printf "topk(8, group by (slurm_job, pod_namespace, pod_name) (%s))" $users | query | sortByLabel "pod_name" | sortByLabel "slurm_job" }}
            {{- with .Labels }}{{ if .slurm_job }} Slurm job {{ .slurm_job }} has it now.
            {{- else if .pod_name }} Pod {{ .pod_namespace }}/{{ .pod_name }} has it now.{{ end }}{{ end }}
            {{- end }}
            {{- if $silent }} This is its last known state: the exporter is down, starting, paused or stuck in the driver.{{ end }}
          fix: &fix >-
            {{ range printf "topk(1, gpu:reason:rank{reason=%q})" $labels.reason | query }}{{ .Labels.fix }}{{ end }}
          # The link goes to the site's own base if one is set, else to the node's exporter, else to any exporter that
          # is up.
          runbook_url: &runbook >-
            {{ with $externalLabels.runbook_base }}{{ . }}{{ else }}
            {{- range printf "topk(1, gpu:runbook_base or on () gpu:runbook_server unless on () gpu_exporter_build_info{instance=%q})" $labels.instance | query }}
            {{- reReplaceAll "/+$" "" .Labels.url }}/{{ else }}{{ with $labels.instance }}http://{{ . }}/{{ end }}{{ end }}
            {{- end }}docs/runbooks/{{ $labels.reason }}.md

      - alert: GpuNeedsRepair
        expr: gpu:problem:worst{scope="gpu", effect!="unavailable", action=~"reset|reboot|replace"}
        for: 2m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations: *gpu_condition

      - alert: GpuUnavailable
        expr: gpu:problem:worst{scope="gpu", effect="unavailable", action="investigate"}
        for: 5m
        keep_firing_for: 2m
        labels: {severity: critical}
        annotations: *gpu_condition

      - alert: GpuDegraded
        expr: gpu:problem:worst{scope="gpu", effect="degraded", action="investigate", reason!="fault_recurring"}
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations: *gpu_condition

      - alert: GpuMisconfigured
        expr: gpu:problem:worst{scope="gpu", effect=~"unavailable|degraded", action=~"configure|none"}
        for: 15m  # a MIG change, a boot or Fabric Manager has finished by then
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations: *gpu_condition

      - alert: GpuUnknown
        expr: gpu:problem:worst{scope="gpu", effect="unknown", action!~"reset|reboot|replace"}
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations: *gpu_condition

      # The node's conditions

      - alert: GpuNodeNeedsRepair
        expr: gpu:problem:worst{scope="node", effect="unavailable", action=~"reset|reboot|replace"}
        for: 2m
        keep_firing_for: 2m
        labels: {severity: critical}
        annotations: &node_condition
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            GPU node {{ $labels.instance }}: {{ $labels.reason }}
          description: >-
            {{ $node := printf "job=%q,instance=%q" $labels.job $labels.instance }}
            {{- if eq $labels.reason "gpu_missing" }}{{ $labels.instance }} is missing a GPU.
            {{- else if eq $labels.effect "unavailable" }}No GPU on {{ $labels.instance }} can be used.
            {{- else if eq $labels.effect "degraded" }}The GPUs on {{ $labels.instance }} still take work.
            {{- else }}The GPUs on {{ $labels.instance }} can't be checked.{{ end }}
            {{- range printf "topk(1, gpu:reason:rank{reason=%q})" $labels.reason | query }} {{ .Labels.cause }}{{ end }}
            {{- if eq $labels.reason "gpu_missing" }}
            {{- range printf "gpu_devices{%s,seen_by='nvml'}" $node | query }} The driver lists {{ .Value }}.{{ end }}
            {{- else if eq $labels.reason "cuda_init_failed" }}
            {{- range printf "group by (error) (gpu_probe_error_info{%s})" $node | query | sortByLabel "error" }}
            The error is {{ .Labels.error }}.
            {{- end }}
            {{- end }}
            {{- if printf "gpu:condition:kept{%s,scope='node'} unless ignoring (scope) gpu_node_condition{%s}" $node $node | query }}
            This is its last known state: the exporter is down, starting, paused or stuck in the driver.
            {{- end }}
          fix: *fix
          runbook_url: *runbook

      - alert: GpuNodeNeedsRepair
        expr: gpu:problem:worst{scope="node", effect!="unavailable", action=~"reset|reboot|replace"}
        for: 2m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations: *node_condition

      - alert: GpuNodeUnavailable
        expr: gpu:problem:worst{scope="node", effect="unavailable", action="investigate"}
        for: 5m
        keep_firing_for: 2m
        labels: {severity: critical}
        annotations: *node_condition

      - alert: GpuNodeDegraded
        expr: gpu:problem:worst{scope="node", effect="degraded", action="investigate"}
        for: 5m  # driver_lockup lasts only for fault.hold, 10m by default
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations: *node_condition

      - alert: GpuNodeMisconfigured
        expr: gpu:problem:worst{scope="node", effect=~"unavailable|degraded", action="configure"}
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations: *node_condition

      - alert: GpuNodeUnknown
        expr: gpu:problem:worst{scope="node", effect="unknown", action=~"configure|investigate"}
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations: *node_condition

      - alert: GpuNodePaused
        expr: gpu:problem:worst{scope="node", action="none"}
        for: 30m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations: *node_condition

      # A GPU's symptoms. "* 0 +" gives the alert the symptom's own value.

      - alert: GpuWithoutVerdict
        expr: gpu:problem:worst{reason="no_verdict"}
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            GPU state unknown on {{ $labels.instance }}, with no error
          description: >-
            The exporter has neither a fresh reading of GPU {{ or $labels.gpu $labels.pci_bus_id }} nor an error that would say why.
          fix: Read the exporter's log and try nvidia-smi on the node; restart the exporter if that works.
          runbook_url: *runbook

      - alert: GpuRecoveryAdvised
        expr: gpu:problem:worst{reason="recovery_advised"} * 0 + ignoring (scope) group_left () gpu:symptom
        for: 5m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            The GPU driver on {{ $labels.instance }} asks for a recovery action
          description: >-
            For GPU {{ or $labels.gpu $labels.pci_bus_id }}, the driver asks for recovery action {{ $value }}:
            {{ if eq $value 3.0 }}the peer-to-peer traffic must be drained.
            {{- else if eq $value 5.0 }}the IMEX domain must be recovered.
            {{- else }}the exporter does not know this action.{{ end }}
          fix: Drain the node, and do what nvidia-smi -q shows under GPU Recovery Action.
          runbook_url: *runbook

      - alert: GpuTooHot
        expr: gpu:problem:worst{reason="too_hot"} * 0 + ignoring (scope) group_left () gpu:symptom
        for: 5m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            GPU too hot on {{ $labels.instance }}
          description: >-
            The die or memory of GPU {{ or $labels.gpu $labels.pci_bus_id }} is {{ $value }} °C above the card's own operating limit.
          fix: Check fans, airflow and the inlet temperature.
          runbook_url: *runbook

      - alert: GpuXidWarning
        expr: gpu:problem:worst{reason="xid_warning"}
        for: 2m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            GPU error logged on {{ $labels.instance }}
          description: >-
            {{ $gpu := printf "job=%q,instance=%q,pci_bus_id=%q" $labels.job $labels.instance $labels.pci_bus_id -}}
            GPU {{ or $labels.gpu $labels.pci_bus_id }} logged an error within the last hour, and still takes work.
            {{- range printf "gpu:xid_warning:recent{%s}" $gpu | query | sortByLabel "xid" }}
            Xid {{ .Labels.xid }}{{ range printf "topk(1, gpu:xid:info{xid=%q})" .Labels.xid | query }}: {{ .Labels.meaning }}{{ end }}.
            {{- range printf "sort_desc(topk(3, gpu_xid_owner_last_timestamp_seconds{%s,xid=%q} > time() - 3600))" $gpu .Labels.xid | query }}
            {{- with .Labels }}{{ if .slurm_job }} It hit Slurm job {{ .slurm_job }}.
            {{- else if .pod_name }} It hit pod {{ .pod_namespace }}/{{ .pod_name }}.
            {{- else if .pod_uid }} It hit pod {{ .pod_uid }}.{{ end }}{{ end }}
            {{- end }}
            {{- end }}
          fix: Read the Xid's line in the kernel log, and look its number up in the runbook.
          runbook_url: *runbook

      - alert: GpuNvlinkErrors
        expr: gpu:problem:worst{reason="nvlink_errors"}
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            NVLink errors on {{ $labels.instance }}
          description: >-
            A link of GPU {{ or $labels.gpu $labels.pci_bus_id }} had to recover, or its errors keep coming.
            Multi-GPU jobs may slow down or fail.
          fix: Find the link with nvidia-smi nvlink -e and reset the GPU; check the bridge or baseboard if errors return.
          runbook_url: *runbook

      - alert: GpuPcieReplays
        expr: gpu:problem:worst{reason="pcie_replays"} * 0 + ignoring (scope) group_left () gpu:symptom
        for: 10m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            PCIe errors on a GPU of {{ $labels.instance }}
          description: >-
            GPU {{ or $labels.gpu $labels.pci_bus_id }} has
            {{ if eq $value 65535.0 }}a PCIe replay counter that has stopped at its limit
            {{- else }}{{ printf "%.0f" $value }} PCIe replays a minute{{ end }}.
            The link corrupts more packets than it should. Copies slow down, and the GPU may fall off the bus.
          fix: Drain the node, and reseat the card and its riser.
          runbook_url: *runbook

      - alert: GpuProbesFlaky
        expr: gpu:problem:worst{reason="probe_flaky"}
        for: 5m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            CUDA fails now and then on {{ $labels.instance }}
          description: >-
            A small CUDA test program failed on GPU {{ or $labels.gpu $labels.pci_bus_id }}, and at least twice more within an hour.
            Jobs may fail to start in the same way.
          fix: Read the errors on the node's status page; reset the GPU if no job explains them.
          runbook_url: *runbook

      - alert: GpuXidRepeating
        expr: gpu:problem:worst{reason="xid_repeating"}
        for: 5m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            A GPU error keeps repeating on {{ $labels.instance }}
          description: >-
            {{ $gpu := printf "job=%q,instance=%q,pci_bus_id=%q" $labels.job $labels.instance $labels.pci_bus_id -}}
            GPU {{ or $labels.gpu $labels.pci_bus_id }} logged the same error five times or more within an hour.
            The cause is a bug in a job, or the card.
            {{- range printf "gpu:xid_application:changes1h{%s}" $gpu | query | sortByLabel "xid" }}
            Xid {{ .Labels.xid }}{{ range printf "topk(1, gpu:xid:info{xid=%q})" .Labels.xid | query }}: {{ .Labels.meaning }}{{ end }}.
            {{- range printf "sort_desc(topk(3, gpu_xid_owner_last_timestamp_seconds{%s,xid=%q} > time() - 3600))" $gpu .Labels.xid | query }}
            {{- with .Labels }}{{ if .slurm_job }} It hit Slurm job {{ .slurm_job }}.
            {{- else if .pod_name }} It hit pod {{ .pod_namespace }}/{{ .pod_name }}.
            {{- else if .pod_uid }} It hit pod {{ .pod_uid }}.{{ end }}{{ end }}
            {{- end }}
            {{- end }}
          fix: If the kernel log names one program, tell its owner. If it names several, test the GPU.
          runbook_url: *runbook

      # The exporter's condition and the symptom give the same labels, so the alert continues when one replaces the
      # other.
      - alert: GpuFaultRecurring
        expr: group without (effect) (gpu:problem:worst{reason="fault_recurring", effect=~"|degraded"})
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            A GPU keeps failing on {{ $labels.instance }}
          description: >-
            GPU {{ or $labels.gpu $labels.pci_bus_id }} has had at least three faults in 7 days. It works now, but resets and reboots have not cured it.
          fix: Take the GPU out of service and run the vendor's diagnostics.
          runbook_url: *runbook

      - alert: GpuMemoryWorn
        expr: gpu:problem:worst{reason="memory_worn"} * 0 + ignoring (scope) group_left () gpu:symptom
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            GPU memory wearing out on {{ $labels.instance }}
          description: >-
            GPU {{ or $labels.gpu $labels.pci_bus_id }} has stopped using {{ $value }} memory rows or pages, and is running out of spares.
          fix: Run the vendor's diagnostics, and plan to replace the card.
          runbook_url: *runbook

      - alert: GpuInforomCorrupt
        expr: gpu:problem:worst{reason="inforom_corrupt"}
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            Corrupt GPU InfoROM on {{ $labels.instance }}
          description: >-
            The record that GPU {{ or $labels.gpu $labels.pci_bus_id }} keeps of its settings and memory repairs fails its checksum.
          fix: Power-cycle the node; ask the vendor to reflash or replace the card if it stays corrupt.
          runbook_url: *runbook

      # No metric can tell a model server that waits for requests from a job that hangs, so this alert is only info.
      - alert: GpuHolderStuck
        expr: gpu:problem:worst{reason="stuck_holder"}
        for: 1h
        keep_firing_for: 2m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            GPU occupied but idle on {{ $labels.instance }}
          description: >-
            {{ $gpu := printf "job=%q,instance=%q,pci_bus_id=%q" $labels.job $labels.instance $labels.pci_bus_id -}}
            GPU {{ or $labels.gpu $labels.pci_bus_id }} has done no work for an hour.
            Other processes are refused, because the GPU is in exclusive mode or its memory is full.
            {{- range printf "gpu:busy:idle{%s,mig_uuid!=''}" $gpu | query | sortByLabel "mig_uuid" }}
            Idle instance: {{ .Labels.mig_uuid }}.
            {{- end }}
            {{- range printf "gpu_owner_processes{%s}" $gpu | query | sortByLabel "pod_name" }}
            On the GPU: {{ .Value }} process(es)
            {{- with .Labels.process }} named {{ . }}{{ end }}
            {{- with .Labels.user }} of user {{ . }}{{ end }}
            {{- with .Labels.slurm_job }} in Slurm job {{ . }}{{ end }}
            {{- if .Labels.pod_name }} in pod {{ .Labels.pod_namespace }}/{{ .Labels.pod_name }}
            {{- else if .Labels.pod_uid }} in pod {{ .Labels.pod_uid }}{{ end }}.
            {{- end }}
            {{- range printf "gpu_allocation_info{%s} and on (mig_uuid) gpu:busy:idle{%s}" $gpu $gpu | query }}
            Allocated to
            {{- with .Labels.slurm_job }} Slurm job {{ . }}{{ end }}
            {{- if .Labels.pod_name }} pod {{ .Labels.pod_namespace }}/{{ .Labels.pod_name }}{{ end }}.
            {{- end }}
          fix: Ignore a model server that waits for requests. Otherwise ask the owner, then end the job or process.
          runbook_url: *runbook

      - alert: GpuUnproven
        expr: gpu:problem:worst{reason="no_proof"}
        for: 30m  # after a long job, the next probe comes within minutes
        keep_firing_for: 2m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ if printf "gpu_node:simulated{instance=%q}" $labels.instance | query }}Simulated: {{ end -}}
            Idle GPU untested for a day on {{ $labels.instance }}
          description: >-
            GPU {{ or $labels.gpu $labels.pci_bus_id }} is idle, and for a day neither a probe nor a job has shown that CUDA works on it.
            Nothing is known to be wrong with it.
          fix: Run gpu-health-exporter check on the node to see why the GPU isn't probed.
          runbook_url: *runbook
