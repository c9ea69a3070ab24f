{{- $security := include "exporter.securityContext" . | fromYaml }}
{{- $claims := .Values.resourceClaims | default list }}
{{- if (.Values.dra).enabled }}
{{- $claims = append $claims (dict "name" "admin-access" "resourceClaimTemplateName" (include "exporter.claimName" .)) }}
{{- end }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- range $claims }}
{{- $_ := set $resources "claims" (append ($resources.claims | default list) (pick . "name") | uniq) }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "exporter.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "exporter.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "exporter.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # A large cluster updates several pods at once, because a pod on a hung driver may never finish terminating.
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        {{- include "exporter.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        kubectl.kubernetes.io/default-container: exporter
        checksum/config: {{ toYaml .Values.config | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      # A Service's variables could begin with GPU_HEALTH_, like the exporter's settings.
      enableServiceLinks: false
      hostPID: {{ .Values.hostPID }}
      terminationGracePeriodSeconds: 10
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- with include "exporter.nodeSelector" . | fromYaml }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $claims }}
      resourceClaims: {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        fsGroup: 60723
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        # The kubelet makes a host folder as root, and fsGroup doesn't apply to it.
        - name: own-state
          {{- include "exporter.image" . | nindent 10 }}
          command: [chown, -R, "{{ int $security.runAsUser }}:{{ int $security.runAsGroup }}", /var/lib/gpu-health-exporter]
          env:
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # DAC_OVERRIDE is needed to enter a private folder, such as a volume's lost+found, once root no longer
              # owns it.
              add: [CHOWN, DAC_OVERRIDE]
          volumeMounts:
            - name: state
              mountPath: /var/lib/gpu-health-exporter
      containers:
        # The container requests no nvidia.com/gpu, because that would take a GPU away from the jobs. The image asks the
        # NVIDIA runtime for all GPUs instead.
        - name: exporter
          {{- include "exporter.image" . | nindent 10 }}
          args:
            - --config.file=/etc/gpu-health-exporter/config/config.yml
            - --state.dir=/var/lib/gpu-health-exporter
            {{- if .Values.webConfigSecret }}
            - --web.config.file=/etc/gpu-health-exporter/web/web-config.yml
            {{- end }}
            {{- if .Values.podResources.enabled }}
            - --owners.pod-resources=/run/pod-resources/kubelet.sock
            {{- end }}
            {{- if (.Values.containerLogs).enabled }}
            - --owners.container-logs=/var/log/containers
            {{- end }}
          env: {{- include "exporter.env" . | nindent 12 }}
          ports:
            - name: metrics
              containerPort: {{ .Values.port }}
              {{- with .Values.hostPort }}
              hostPort: {{ . }}
              hostIP: 127.0.0.1
              {{- end }}
          # Neither probe fails because a GPU is faulty.
          livenessProbe:
            {{- include "exporter.probe" (list . "/-/healthy") | nindent 12 }}
            initialDelaySeconds: 15
            periodSeconds: 30
          readinessProbe:
            {{- include "exporter.probe" (list . "/-/ready") | nindent 12 }}
            periodSeconds: 15
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext: {{- toYaml $security | nindent 12 }}
          volumeMounts:
            - name: config
              mountPath: /etc/gpu-health-exporter/config
              readOnly: true
            - name: state
              mountPath: /var/lib/gpu-health-exporter
            - name: tmp
              mountPath: /tmp
            {{- if .Values.webConfigSecret }}
            - name: web
              mountPath: /etc/gpu-health-exporter/web
              readOnly: true
            {{- end }}
            {{- if .Values.podResources.enabled }}
            # The whole folder is mounted, because the kubelet creates a new socket when it restarts.
            - name: pod-resources
              mountPath: /run/pod-resources
              readOnly: true
            {{- end }}
            {{- if (.Values.containerLogs).enabled }}
            - name: container-logs
              mountPath: /var/log/containers
              readOnly: true
            {{- end }}
            {{- if .Values.hostDriverPath }}
            - name: driver
              mountPath: /usr/local/nvidia
              readOnly: true
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "exporter.name" . }}
        - name: state
          hostPath:
            path: {{ .Values.stateHostPath | quote }}
            type: DirectoryOrCreate
        - name: tmp
          emptyDir: {}
        {{- with .Values.webConfigSecret }}
        - name: web
          secret:
            secretName: {{ . | quote }}
            defaultMode: 288 # 0440
        {{- end }}
        {{- if .Values.podResources.enabled }}
        - name: pod-resources
          hostPath:
            path: {{ .Values.podResources.hostPath | quote }}
            type: Directory
        {{- end }}
        {{- if (.Values.containerLogs).enabled }}
        - name: container-logs
          hostPath:
            path: {{ .Values.containerLogs.hostPath | default "/var/log/containers" | quote }}
            type: DirectoryOrCreate
        {{- end }}
        {{- with .Values.hostDriverPath }}
        - name: driver
          hostPath:
            path: {{ . | quote }}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
