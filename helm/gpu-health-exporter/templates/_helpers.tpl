{{- define "exporter.name" -}}
{{- $name := printf "%s-%s" .Release.Name .Chart.Name -}}
{{- ternary .Release.Name $name (contains .Chart.Name .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{- define "exporter.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "exporter.labels" -}}
{{ include "exporter.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{- define "exporter.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The image's own user, unless a feature needs root. */}}
{{- define "exporter.uid" -}}
{{- if or .Values.privileged .Values.podResources.enabled }}0{{ else }}60723{{ end -}}
{{- end }}

{{/* Takes (list . PATH). The kubelet can't log in, so behind TLS or a login the image's check asks. */}}
{{- define "exporter.probe" -}}
{{- if (first .).Values.webConfigSecret -}}
exec:
  command: [healthcheck, {{ last . }}]
{{- else -}}
httpGet:
  path: {{ last . }}
  port: metrics
{{- end }}
timeoutSeconds: 10
{{- end }}
