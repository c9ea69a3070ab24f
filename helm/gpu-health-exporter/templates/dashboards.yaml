{{- if .Values.dashboards.enabled }}
{{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "exporter.name" $ }}-{{ base $path | trimSuffix ".json" | replace "_" "-" }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "exporter.labels" $ | nindent 4 }}
    {{- with $.Values.dashboards.labels }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with $.Values.dashboards.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- /* The sidecar puts every chart's dashboards in one folder, under these keys. */}}
  {{ $.Chart.Name }}-{{ base $path }}: | {{- $.Files.Get $path | trim | nindent 4 }}
{{- else }}
{{- fail "files/dashboards is a link into the repository. To move the chart, use helm package." }}
{{- end }}
{{- end }}
