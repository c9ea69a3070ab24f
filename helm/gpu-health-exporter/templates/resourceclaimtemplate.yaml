{{- if (.Values.dra).enabled }}
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: {{ include "exporter.claimName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "exporter.labels" . | nindent 4 }}
spec:
  spec: {{- include "exporter.claim" . | nindent 4 }}
{{- end }}
