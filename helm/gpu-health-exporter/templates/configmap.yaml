apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "exporter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "exporter.labels" . | nindent 4 }}
data:
  config.yml: | {{- toYaml .Values.config | nindent 4 }}
