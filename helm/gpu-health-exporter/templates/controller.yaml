{{- $values := include "controller.values" . | fromYaml }}
{{- $client := $values.client }}
{{- $files := dict "ca-file" $client.caKey "cert-file" $client.certKey "key-file" $client.keyKey "login-file" $client.loginKey }}
{{- if $values.enabled }}
{{- if and .Values.webConfigSecret (not $client.scheme) }}
{{- fail "With webConfigSecret, tell the controller how to reach the exporters: set controller.client.scheme, and its secret if it needs one." }}
{{- end }}
{{- if ne (empty $client.secret) (empty (compact (values $files))) }}
{{- fail "controller.client.secret goes with at least one of caKey, certKey, keyKey and loginKey, and they with it." }}
{{- end }}
{{- if and (or $client.caKey $client.certKey $client.serverName) (ne (toString $client.scheme) "https") }}
{{- fail "A certificate or a serverName in controller.client needs scheme: https." }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "controller.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "controller.labels" . | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels: {{- include "controller.selector" . | nindent 6 }}
  # Replicas with the same settings agree. An old one that taints and a new one that doesn't would undo each other.
  strategy:
    type: Recreate
  template:
    metadata:
      labels:
        {{- include "controller.labels" . | nindent 8 }}
        {{- with $values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "controller.name" . }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      {{- with $values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- with $values.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations:
        # On a cluster of one node, nobody else could lift the taint.
        - key: {{ $values.taint.key | quote }}
          operator: Exists
        {{- with $values.tolerations }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        fsGroup: 60723
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: controller
          {{- include "exporter.image" . | nindent 10 }}
          args:
            - kubernetes
            - --namespace={{ .Release.Namespace }}
            - --exporters.daemonset={{ include "exporter.name" . }}
            - --taint.key={{ $values.taint.key }}
            {{- if $values.taint.enabled }}
            - --taint
            - --taint.limit={{ $values.taint.limit }}
            {{- end }}
            {{- if $values.dryRun }}
            - --dry-run
            {{- end }}
            {{- with $client.scheme }}
            - --url.scheme={{ . }}
            {{- end }}
            {{- with $client.serverName }}
            - {{ printf "--url.server-name=%s" . | quote }}
            {{- end }}
            {{- range $flag, $key := $files }}
            {{- with $key }}
            - --url.{{ $flag }}=/etc/gpu-health-exporter/client/{{ . }}
            {{- end }}
            {{- end }}
            {{- with $values.args }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            # The image asks the NVIDIA runtime for every GPU, and this needs none.
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
          ports:
            - name: metrics
              containerPort: 9723
          # Neither fails over an API outage that begins later.
          livenessProbe:
            httpGet: {path: /-/healthy, port: metrics}
            initialDelaySeconds: 15
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /-/ready, port: metrics}
            timeoutSeconds: 10
          resources: {{- toYaml $values.resources | nindent 12 }}
          securityContext:
            runAsUser: 60723
            runAsGroup: 60723
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          {{- with $client.secret }}
          volumeMounts:
            - name: client
              mountPath: /etc/gpu-health-exporter/client
              readOnly: true
      volumes:
        - name: client
          secret:
            secretName: {{ . | quote }}
            defaultMode: 288 # 0440
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "controller.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "controller.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # One that can't read the cluster says so in its metrics.
  publishNotReadyAddresses: true
  selector: {{- include "controller.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: 9723
      targetPort: metrics
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "controller.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "controller.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "controller.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
{{- end }}
{{- else if $values.taint.enabled }}
{{- fail "controller.taint.enabled needs controller.enabled. To stop tainting, first turn off only that, so that the taints are lifted." }}
{{- end }}
