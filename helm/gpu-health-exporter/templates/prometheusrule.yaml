{{- if .Values.prometheusRule.enabled }}
{{- $groups := list }}
{{- range $path, $_ := .Files.Glob "files/prometheus/*.rules.yml" }}
{{- $groups = concat $groups ($.Files.Get $path | fromYaml).groups }}
{{- else }}
{{- fail "files/prometheus is a link into the repository. To move the chart, use helm package." }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "exporter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "exporter.labels" . | nindent 4 }}
    {{- with .Values.prometheusRule.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups: {{- toYaml $groups | nindent 4 }}
{{- end }}
