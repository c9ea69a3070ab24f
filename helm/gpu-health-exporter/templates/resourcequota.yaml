{{- if .Values.priorityClassQuota }}
{{- $classes := include "exporter.priorityClasses" . | fromYaml | keys | sortAlpha }}
{{- if not $classes }}{{ fail "priorityClassQuota needs a priorityClassName." }}{{ end }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "exporter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "exporter.labels" . | nindent 4 }}
spec:
  # GKE requires only that a quota exists, so the number is not meant as a limit.
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: {{ toJson $classes }}
{{- end }}
