{{/* The exporter's settings; a * stands for the keys of a table. A test compares these with the program's settings. */}}
{{- define "exporter.settings" -}}
web_listen_address web_config_file poll_interval poll_timeout probe_interval probe_timeout probe_settle
probe_exclusive probe_in_use fault_hold xid_severity_* condition_effect_* condition_action_*
expect_gpus expect_nvlinks expect_compute_mode expect_mig owners_names owners_hide owners_pod_resources owners_container_logs owners_job_mapping_dir
compat_dcgm kmsg_path path_procfs path_sysfs state_dir history_max_age history_max_size log_level log_format
demo
{{- end }}

{{/*
Takes (list SECTION MAP). Returns the keys that are not settings, one on each line. As in the exporter's config
file, keys may be nested or dotted, and written with - or _.
*/}}
{{- define "exporter.unknownSettings" -}}
{{- $section := first . }}
{{- $settings := include "exporter.settings" . | replace "\n" " " }}
{{- $known := printf "^(%s)$" ($settings | replace "_*" "(_.*)?" | replace " " "|") }}
{{- range $key, $value := last . }}
{{- $typed := printf "%s%s" $section (trim $key | trimPrefix "--") }}
{{- $name := regexReplaceAll "[-._ ]+" (lower $typed) "_" | trimPrefix "gpu_health_" }}
{{- $isSection := contains (printf " %s_" $name) (print " " $settings) }}
{{- if regexMatch $known $name }}
{{- else if and $value (kindIs "map" $value) }}
{{- include "exporter.unknownSettings" (list (print $typed ".") $value) }}
{{- else if not (and $isSection (or (kindIs "map" $value) (kindIs "invalid" $value))) }}
{{- println $typed }}
{{- end }}
{{- end }}
{{- end }}
