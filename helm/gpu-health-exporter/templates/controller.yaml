{{- $values := include "controller.values" . | fromYaml }}
{{- $client := $values.client }}
{{- $files := dict "ca-file" $client.caKey "cert-file" $client.certKey "key-file" $client.keyKey "login-file" $client.loginKey }}
{{- if $values.enabled }}
{{- if and .Values.webConfigSecret (not $client.scheme) }}
{{- fail "With webConfigSecret, tell the controller how to reach the exporters: set controller.client.scheme, and its secret if it needs one." }}
{{- end }}
{{- if ne (empty $client.secret) (empty (compact (values $files))) }}
{{- fail "Set controller.client.secret together with at least one of caKey, certKey, keyKey and loginKey, or set none of them." }}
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
  # Old and new replicas must not run together: if only one of them taints, each would undo the other's changes.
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
        # The controller tolerates its own taint, or on a cluster of one node nothing could lift the taint.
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
            # The image asks the NVIDIA runtime for every GPU, but the controller needs none.
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
          ports:
            - name: metrics
              containerPort: 9723
          # Neither probe fails because of an API outage that begins after the start.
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
  # A replica that can't read the cluster is not ready, but must be scraped, because its metrics report the problem.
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
{{- fail "controller.taint.enabled needs controller.enabled. To stop tainting, first turn off only controller.taint.enabled, so that the controller lifts its taints." }}
{{- end }}
