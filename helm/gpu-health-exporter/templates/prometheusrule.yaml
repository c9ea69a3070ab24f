{{- if .Values.prometheusRule.enabled }}
{{- $disabled := .Values.prometheusRule.disabledAlerts | default list }}
{{- $unknown := $disabled }}
{{- $groups := list }}
{{- range $path, $_ := .Files.Glob "files/prometheus/*.rules.yml" }}
{{- $groups = concat $groups ($.Files.Get $path | fromYaml).groups }}
{{- else }}
{{- fail "files/prometheus is a link into the repository. To move the chart, use helm package." }}
{{- end }}
{{- range $groups }}
{{- $kept := list }}
{{- $ranking := dict }}
{{- range .rules }}
{{- if eq (.record | default "") "gpu:problem:rank" }}{{ $ranking = . }}{{ end }}
{{- if not (has .alert $disabled) }}
{{- $kept = append $kept . }}
{{- else }}
{{- $unknown = without $unknown .alert }}
{{- /*
Only a GPU's worst problem alerts, so a problem whose alert is off must leave the ranking, or it would hide
the rest. One that makes the GPU unavailable or unknown stays: the rest are its consequences.
*/}}
{{- if $ranking }}
{{- $problems := regexFind `\{[^}]*` .expr }}
{{- $_ := set $ranking "expr" (printf `(%s) unless gpu:problem:urgency%s, effect!~"unavailable|unknown"}` $ranking.expr $problems) }}
{{- end }}
{{- end }}
{{- end }}
{{- $_ := set . "rules" $kept }}
{{- end }}
{{- with $unknown }}
{{- fail (printf "prometheusRule.disabledAlerts: no alert is called %s. docs/reference/alerts.md lists them." (join " or " .)) }}
{{- end }}
{{- /* The links can't use instance: it is the node's name here, and the exporter does not listen on that address. */}}
{{- $scheme := ternary "https" "http" (eq (lower (dig "scheme" "http" (.Values.serviceMonitor.endpoint | default dict))) "https") }}
{{- $service := printf "%s://%s.%s.svc:%d/" $scheme (include "exporter.name" .) .Release.Namespace (int .Values.port) }}
{{- $base := dict "record" "gpu:runbook_base" "expr" "vector(1)" "labels" (dict "url" (.Values.prometheusRule.runbookBase | default $service)) }}
{{- $groups = append $groups (dict "name" "gpu-health-runbooks" "rules" (list $base)) }}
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
