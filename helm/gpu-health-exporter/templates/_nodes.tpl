{{/* Takes (list LABELS TERM). Not empty if a node with those labels may satisfy a term of node affinity. */}}
{{- define "exporter.satisfies" -}}
{{- $labels := first . }}
{{- $satisfied := true }}
{{- range (last .).matchExpressions }}
{{- $exists := hasKey $labels .key }}
{{- $listed := and $exists (has (get $labels .key) (.values | default list)) }}
{{- $answers := dict "In" $listed "NotIn" (not $listed) "Exists" $exists "DoesNotExist" (not $exists) }}
{{- $satisfied = and $satisfied (dig .operator true $answers) }}
{{- end }}
{{- if $satisfied }}true{{ end }}
{{- end }}

{{/* Takes (list . NODE). Not empty if the values select that node, now or once the GPU Operator has set its label. */}}
{{- define "exporter.chooses" -}}
{{- $values := (first .).Values }}
{{- $labels := (last .).metadata.labels | default dict }}
{{- $chosen := true }}
{{- range $key, $value := $values.nodeSelector }}
{{- $chosen = and $chosen (hasKey $labels $key) (eq (get $labels $key) $value) }}
{{- end }}
{{- with $values.gpuOperatorLabel }}
{{- $chosen = and $chosen (regexMatch "^true$|paused-for" (get $labels .)) }}
{{- end }}
{{- with ((($values.affinity).nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms }}
{{- $any := "" }}
{{- range . }}{{ $any = or $any (include "exporter.satisfies" (list $labels .)) }}{{ end }}
{{- $chosen = and $chosen $any }}
{{- end }}
{{- if $chosen }}true{{ end }}
{{- end }}

{{/* Takes a node. Not empty if it shows a sign of NVIDIA GPUs for containers. */}}
{{- define "exporter.hasGpus" -}}
{{- $labels := .metadata.labels | default dict }}
{{- $resources := keys ((.status).capacity | default dict) | join " " }}
{{- $signs := or
  (regexMatch `nvidia\.com/(gpu|mig-)` $resources)
  (eq (get $labels "nvidia.com/gpu.present") "true")
  (hasKey $labels "cloud.google.com/gke-accelerator")
}}
{{- if and $signs (not (hasKey $labels "nvidia.com/gpu.deploy.sandbox-validator")) }}true{{ end }}
{{- end }}

{{/* Takes a node. Returns the platform file that the node's labels suggest, if any. */}}
{{- define "exporter.platform" -}}
{{- $labels := .metadata.labels | default dict }}
{{- if hasKey $labels "nvidia.com/gpu.deploy.dcgm-exporter-dra" -}}
platforms/gpu-operator-dra.yaml
{{- else if hasKey $labels "nvidia.com/gpu.deploy.client" -}}
platforms/gpu-operator.yaml
{{- else if hasKey $labels "nvidia.com/gpu.deploy.dcgm-exporter" -}}
platforms/gpu-operator.yaml, with gpuOperatorLabel=nvidia.com/gpu.deploy.dcgm-exporter
{{- else if hasKey $labels "cloud.google.com/gke-accelerator" -}}
platforms/gke.yaml
{{- else if hasPrefix "aws:" ((.spec).providerID | default "") -}}
platforms/eks.yaml
{{- end }}
{{- end }}
