{{- /* Refuses values that contradict each other, or with which no pod could start. It renders nothing. */}}

{{- if not (or .Values.gpuOperatorLabel .Values.nodeSelector .Values.affinity) }}
{{- fail "Without gpuOperatorLabel, choose the GPU nodes with nodeSelector or affinity." }}
{{- end }}

{{- with include "exporter.unknownSettings" (list "" (.Values.config | default dict)) | trim }}
{{- fail (printf "config: no setting is called %s. docs/reference/settings.md lists them." (replace "\n" " or " .)) }}
{{- end }}
{{- if regexMatch ":[^/]*$" .Values.image.repository }}
{{- fail "image.repository takes only the image's name. Put the tag or digest in image.tag or image.digest." }}
{{- end }}

{{- $security := include "exporter.securityContext" . | fromYaml }}
{{- $root := eq (int $security.runAsUser) 0 }}
{{- if ne (empty $security.privileged) (empty .Values.privileged) }}
{{- fail "securityContext.privileged contradicts the value privileged. Remove securityContext.privileged, and set only privileged." }}
{{- end }}
{{- if and .Values.privileged (hasKey $security "allowPrivilegeEscalation") (not $security.allowPrivilegeEscalation) }}
{{- fail "securityContext.allowPrivilegeEscalation can't be false while privileged is true." }}
{{- end }}
{{- if and .Values.podResources.enabled (not $root) }}
{{- fail "podResources.enabled needs root, because only root can open the kubelet's socket. Remove securityContext.runAsUser." }}
{{- end }}
{{- if and $root $security.runAsNonRoot }}
{{- fail "securityContext.runAsNonRoot contradicts privileged, podResources.enabled or runAsUser, which make the container root." }}
{{- end }}
{{- if and .Values.hostDriverPath (not (or .Values.privileged (.Values.dra).enabled .Values.resourceClaims)) }}
{{- fail "hostDriverPath provides only the libraries. Set privileged=true too, so that the container gets the GPUs' devices." }}
{{- end }}
{{- range ($security.capabilities).add }}
{{- if hasPrefix "CAP_" . }}
{{- fail (printf "securityContext.capabilities.add: Kubernetes calls it %s, not %s." (trimPrefix "CAP_" .) .) }}
{{- end }}
{{- end }}

{{- $volumes := list "config" "state" "tmp" "web" "pod-resources" }}
{{- if .Values.hostDriverPath }}{{ $volumes = append $volumes "driver" }}{{ end }}
{{- if (.Values.containerLogs).enabled }}{{ $volumes = append $volumes "container-logs" }}{{ end }}
{{- range .Values.extraVolumes }}
{{- if has .name $volumes }}
{{- fail (printf "extraVolumes: the name %s is taken." .name) }}
{{- end }}
{{- $volumes = append $volumes .name }}
{{- end }}
{{- range .Values.extraVolumeMounts }}
{{- if not (has .name $volumes) }}
{{- fail (printf "extraVolumeMounts: extraVolumes has no %s." .name) }}
{{- end }}
{{- end }}

{{- range .Values.resourceClaims }}
{{- if eq (empty .resourceClaimName) (empty .resourceClaimTemplateName) }}
{{- fail (printf "resourceClaims: %s needs either resourceClaimName or resourceClaimTemplateName." .name) }}
{{- end }}
{{- end }}
