{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "exporter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "exporter.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # This gives job="gpu-health-exporter", whatever the release is called.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "exporter.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      # With compat.dcgm, the labels namespace and pod name the pod that uses the GPU, and must be kept.
      honorLabels: true
      # Series belong to the node: a new pod must not reset an alert or split a graph.
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        - action: labeldrop
          regex: pod|container
        {{- $endpoint := .Values.serviceMonitor.endpoint | default dict }}
        {{- with $endpoint.relabelings }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with omit $endpoint "relabelings" }}{{ toYaml . | nindent 6 }}{{ end }}
{{- end }}
