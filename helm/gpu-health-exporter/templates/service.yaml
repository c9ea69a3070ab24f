apiVersion: v1
kind: Service
metadata:
  name: {{ include "exporter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "exporter.labels" . | nindent 4 }}
spec:
  # Each pod reports on its own node, so there is no load to balance.
  clusterIP: None
  # A pod that still waits for a slow driver is not ready, but already has metrics to scrape.
  publishNotReadyAddresses: true
  selector: {{- include "exporter.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: {{ .Values.port }}
      targetPort: metrics
