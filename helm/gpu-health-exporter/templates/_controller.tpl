{{- define "controller.name" -}}
{{ include "exporter.name" . | trunc 52 | trimSuffix "-" }}-controller
{{- end }}

{{/* The controller has a different name from the exporters, so that their Service and DaemonSet do not select its pods. */}}
{{- define "controller.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}-controller
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "controller.labels" -}}
{{ merge (include "controller.selector" . | fromYaml) (include "exporter.labels" . | fromYaml) | toYaml }}
{{- end }}

{{/* Returns the controller's values, with the defaults that --reuse-values leaves out. A test compares these with values.yaml. */}}
{{- define "controller.values" -}}
{{- $given := deepCopy (.Values.controller | default dict) }}
{{- $taint := dict "limit" "10%" "key" "gpu-health-exporter/unavailable" }}
{{- $values := mergeOverwrite (dict "replicas" 1 "taint" $taint "client" dict) $given }}
{{- if not (hasKey $given "resources") }}
{{- $_ := set $values "resources" (dict "requests" (dict "cpu" "250m" "memory" "160Mi")) }}
{{- end }}
{{- toYaml $values }}
{{- end }}

{{/* Not empty if a node has this release's taint. The controller then keeps the permission to lift taints, even if tainting is off. */}}
{{- define "controller.hasTaints" -}}
{{- $owner := printf "\"owner\":\"%s/%s\"" .Release.Namespace (include "exporter.name" .) }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- $record := dig "metadata" "annotations" "gpu-health-exporter/record" "" . }}
{{- if and (contains $owner $record) (contains "\"hold\":" $record) }}true{{ end }}
{{- end }}
{{- end }}
