{{- $values := include "controller.values" . | fromYaml }}
{{- if $values.enabled }}
{{- $name := include "controller.name" . }}
{{- $clusterName := printf "%s:%s" .Release.Namespace $name }}
{{- $writes := not $values.dryRun }}
{{- $taints := and $writes $values.taint.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "controller.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $clusterName | quote }}
  labels: {{- include "controller.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  # The controller reads pods to find those that a fault hit, and to check that a node's repairing pods exist.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list, watch]
  {{- if $writes }}
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- end }}
  {{- if or $taints (and $writes (include "controller.hasTaints" .)) }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "controller.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [watch]
  {{- if $taints }}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ include "exporter.name" . }}-taints]
    verbs: [get, patch]
  {{- end }}
{{- range $kind, $role := dict "ClusterRole" $clusterName "Role" $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $role | quote }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace | quote }}
  {{- end }}
  labels: {{- include "controller.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $role | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- if $taints }}
---
# The replicas count their taints in this ConfigMap. The chart creates it, so they need no permission to create one.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "exporter.name" . }}-taints
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "controller.labels" . | nindent 4 }}
{{- end }}
{{- end }}
