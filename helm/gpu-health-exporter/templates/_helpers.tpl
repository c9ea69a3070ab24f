{{/*
helm upgrade --reuse-values does not add the defaults that are newer than the installed release.
So the templates must work when any value that was added after 0.1.0 is absent.
*/}}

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
{{- $repository := required "No image is published. Build the Dockerfile, push it to a registry that your nodes can reach, and set image.repository." .Values.image.repository -}}
image: "{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "exporter.nodeSelector" -}}
{{- $labels := deepCopy (.Values.nodeSelector | default dict) }}
{{- with .Values.gpuOperatorLabel }}{{ $_ := set $labels . "true" }}{{ end }}
{{- toYaml $labels }}
{{- end }}

{{/* Returns a YAML map from each priority class that a pod uses to the chart value that names the class. */}}
{{- define "exporter.priorityClasses" -}}
{{- $classes := dict }}
{{- if (.Values.controller).enabled }}
{{- with .Values.controller.priorityClassName }}{{ $_ := set $classes . "controller.priorityClassName" }}{{ end }}
{{- end }}
{{- with .Values.priorityClassName }}{{ $_ := set $classes . "priorityClassName" }}{{ end }}
{{- toYaml $classes }}
{{- end }}

{{/* The container runs as the image's own user, unless a feature needs root. */}}
{{- define "exporter.securityContext" -}}
{{- $given := deepCopy (.Values.securityContext | default dict) }}
{{- $uid := int (dig "runAsUser" (ternary 0 60723 (or .Values.privileged .Values.podResources.enabled | empty | not)) $given) }}
{{- $own := dict "runAsUser" $uid "runAsGroup" $uid "runAsNonRoot" (ne $uid 0) "readOnlyRootFilesystem" true }}
{{- if .Values.privileged }}
{{- $_ := set $own "privileged" true }}
{{- else }}
{{- $_ := set $own "allowPrivilegeEscalation" false }}
{{- $_ := set $own "capabilities" (dict "drop" (list "ALL")) }}
{{- end }}
{{- toYaml (mergeOverwrite $own $given) }}
{{- end }}

{{/* Not empty if the NVIDIA runtime treats the container as privileged, which it does if the container has SYS_ADMIN. */}}
{{- define "exporter.sysAdmin" -}}
{{- $added := dig "capabilities" "add" list (.Values.securityContext | default dict) }}
{{- if or .Values.privileged (has "SYS_ADMIN" $added) (has "ALL" $added) }}true{{ end }}
{{- end }}

{{- define "exporter.env" -}}
{{- /* The address is not a flag, because the image's health check reads it too. */}}
{{- $own := list
  (dict "name" "GPU_HEALTH_WEB_LISTEN_ADDRESS" "value" (printf ":%d" (int .Values.port)))
  (dict "name" "NODE_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "spec.nodeName")))
  (dict "name" "POD_NAME" "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.name")))
  (dict "name" "POD_NAMESPACE" "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.namespace")))
}}
{{- /* The NVIDIA runtime refuses to start any other container that sets this. */}}
{{- if include "exporter.sysAdmin" . }}
{{- $own = append $own (dict "name" "NVIDIA_MIG_MONITOR_DEVICES" "value" "all") }}
{{- end }}
{{- if .Values.hostDriverPath }}
{{- $own = append $own (dict "name" "LD_LIBRARY_PATH" "value" "/usr/local/nvidia/lib64") }}
{{- end }}
{{- $given := .Values.env | default list }}
{{- /* If the pod asks for all GPUs, a GPU that the pod did not get is a GPU that the node has lost. */}}
{{- $narrowed := regexMatch `nvidia\.com/|NVIDIA_VISIBLE_DEVICES` (toJson (list .Values.resources $given)) }}
{{- if not (or $narrowed (.Values.dra).enabled .Values.resourceClaims) }}
{{- $own = append $own (dict "name" "POD_GPUS" "value" "all") }}
{{- end }}
{{- $replaced := dict }}
{{- range $given }}{{ $_ := set $replaced .name true }}{{ end }}
{{- $kept := list }}
{{- range $own }}{{ if not (hasKey $replaced .name) }}{{ $kept = append $kept . }}{{ end }}{{ end }}
{{- toYaml (concat $kept $given) }}
{{- end }}

{{/* A claim's template can't be changed, so its name changes whenever its contents do. */}}
{{- define "exporter.claimName" -}}
{{ include "exporter.name" . }}-{{ include "exporter.claim" . | sha256sum | trunc 8 }}
{{- end }}

{{- define "exporter.claim" -}}
devices:
  requests:
    - name: gpus
      exactly:
        deviceClassName: {{ .Values.dra.deviceClassName | default "gpu.nvidia.com" | quote }}
        allocationMode: All
        adminAccess: true
        # A GPU that was tainted for a fault most needs to be watched.
        tolerations:
          - operator: Exists
{{- end }}

{{/* Takes (list . PATH). The kubelet can't log in, so with TLS or a login the probe runs the image's own health check. */}}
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
