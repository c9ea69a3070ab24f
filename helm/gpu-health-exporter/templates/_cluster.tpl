{{/*
Checks this install against the cluster, and returns YAML with two lists: obstacles, which keep every pod from
starting, and warnings. Both are empty where there is no cluster to ask, as under helm template.
By default nothing is looked up: the installer may lack the permission, and the Operator or the nodes may come later.
*/}}
{{- define "exporter.cluster" -}}
{{- $when := .Values.clusterChecks | default "never" }}
{{- $found := dict "obstacles" list "warnings" list }}
{{- if or (eq $when "always") (and (eq $when "install") .Release.IsInstall) }}
{{- include "set clusterChecks=never if you may not read this" (list . $found) }}
{{- else if .Release.IsInstall }}
{{- $_ := set $found "warnings" (include "exporter.withoutOperator" . | list | compact) }}
{{- end }}
{{- toYaml $found }}
{{- end }}

{{/* Returns a warning if the values need a GPU Operator that is not installed. Reading a cluster's kinds and version needs no permission. */}}
{{- define "exporter.withoutOperator" -}}
{{- if and .Values.gpuOperatorLabel (not (.Capabilities.APIVersions.Has "nvidia.com/v1")) }}
{{- $version := .Capabilities.KubeVersion.Version -}}
The GPU Operator is not installed, and a node gets a pod only once it has the label {{ .Values.gpuOperatorLabel }}.
{{- if contains "-gke" $version }} Without the Operator, use platforms/gke.yaml.
{{- else if contains "-eks" $version }} Without the Operator, use platforms/eks.yaml.
{{- else }} Without the Operator, see docs/kubernetes.md.
{{- end }}
{{- end }}
{{- end }}

{{/* A template can't catch a refused lookup. Helm's error quotes the template's name, so the name is written as advice to the user. */}}
{{- define "set clusterChecks=never if you may not read this" -}}
{{- $found := last . }}
{{- with first . }}
{{- if lookup "v1" "Namespace" "" "kube-system" }}
{{- $values := .Values }}
{{- $namespace := .Release.Namespace }}
{{- $apis := .Capabilities.APIVersions }}
{{- $obstacles := list }}
{{- $warnings := list }}

{{- /* The nodes */}}
{{- $chosen := list }}
{{- $missed := list }}
{{- $platform := "" }}
{{- $gke := false }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- $gke = or $gke (hasKey (.metadata.labels | default dict) "cloud.google.com/gke-nodepool") }}
{{- if include "exporter.chooses" (list (first $) .) }}
{{- $chosen = append $chosen .metadata.name }}
{{- else if include "exporter.hasGpus" . }}
{{- $missed = append $missed .metadata.name }}
{{- $platform = or $platform (include "exporter.platform" .) }}
{{- end }}
{{- end }}
{{- $selection := printf "gpuOperatorLabel (%s), nodeSelector and affinity" ($values.gpuOperatorLabel | default "none") }}
{{- if $missed }}
{{- $text := printf "%s leave out %d of the GPU nodes, such as %s." $selection (len $missed) (first $missed) }}
{{- with $platform }}{{ $text = printf "%s That node's labels suggest %s." $text . }}{{ end }}
{{- /* An upgrade is not refused: the release may be for one node pool that has scaled down to zero. */}}
{{- if and .Release.IsInstall (not $chosen) }}
{{- $obstacles = append $obstacles (printf "No node would get a pod: %s" $text) }}
{{- else }}
{{- $warnings = append $warnings (printf "The values %s" $text) }}
{{- end }}
{{- else if not $chosen }}
{{- $warnings = append $warnings (printf "No node matches %s yet, so there are no pods." $selection) }}
{{- end }}

{{- /* The classes and kinds that the values name */}}
{{- with $values.runtimeClassName }}
{{- if not (lookup "node.k8s.io/v1" "RuntimeClass" "" .) }}
{{- $obstacles = append $obstacles (printf `There is no RuntimeClass %s. Install the GPU Operator first, or set runtimeClassName to "" where the nodes need none.` .) }}
{{- end }}
{{- end }}
{{- range $class, $value := include "exporter.priorityClasses" . | fromYaml }}
{{- if not (lookup "scheduling.k8s.io/v1" "PriorityClass" "" $class) }}
{{- $obstacles = append $obstacles (printf "There is no PriorityClass %s, which %s names." $class $value) }}
{{- else if and $gke (hasPrefix "system-" $class) (not $values.priorityClassQuota) }}
{{- if not (contains $class (toJson (lookup "v1" "ResourceQuota" $namespace ""))) }}
{{- $obstacles = append $obstacles (printf "GKE admits %s pods only under a quota. Set priorityClassQuota=true." $class) }}
{{- end }}
{{- end }}
{{- end }}
{{- range $value, $kind := dict "serviceMonitor" "ServiceMonitor" "prometheusRule" "PrometheusRule" }}
{{- if and (get $values $value).enabled (not ($apis.Has (printf "monitoring.coreos.com/v1/%s" $kind))) }}
{{- $obstacles = append $obstacles (printf "The cluster has no kind %s. Install the Prometheus Operator first, or set %s.enabled=false." $kind $value) }}
{{- end }}
{{- end }}

{{- /* The namespace, which has no labels if Helm is about to make it */}}
{{- $labels := dig "metadata" "labels" dict (lookup "v1" "Namespace" "" $namespace) }}
{{- $level := dig "pod-security.kubernetes.io/enforce" "privileged" $labels }}
{{- if ne $level "privileged" }}
{{- $obstacles = append $obstacles (printf "Namespace %s enforces Pod Security level %s, which forbids host paths. Choose another namespace, or run: kubectl label --overwrite namespace %s pod-security.kubernetes.io/enforce=privileged" $namespace $level $namespace) }}
{{- end }}
{{- if ($values.dra).enabled }}
{{- $class := $values.dra.deviceClassName | default "gpu.nvidia.com" }}
{{- if not ($apis.Has "resource.k8s.io/v1") }}
{{- $obstacles = append $obstacles "dra.enabled needs resource.k8s.io/v1, from Kubernetes 1.34 on. Before that, use resourceClaims." }}
{{- else if not (lookup "resource.k8s.io/v1" "DeviceClass" "" $class) }}
{{- $obstacles = append $obstacles (printf "There is no DeviceClass %s. Install NVIDIA's DRA driver first." $class) }}
{{- end }}
{{- if ne (get $labels "resource.kubernetes.io/admin-access") "true" }}
{{- $obstacles = append $obstacles (printf "Namespace %s may not claim admin access to devices. Choose the GPU Operator's namespace, or run: kubectl label namespace %s resource.kubernetes.io/admin-access=true" $namespace $namespace) }}
{{- end }}
{{- end }}

{{- /* This is only a warning, because a tool such as cert-manager may be about to create the Secret. */}}
{{- with $values.webConfigSecret }}
{{- if not (dig "data" "web-config.yml" "" (lookup "v1" "Secret" $namespace .)) }}
{{- $warnings = append $warnings (printf "No pod can start until the Secret %s has the key web-config.yml." .) }}
{{- end }}
{{- end }}

{{- $_ := set $found "obstacles" $obstacles }}
{{- $_ := set $found "warnings" $warnings }}
{{- end }}
{{- end }}
{{- end }}
