{{- /* Refuses an install whose pods couldn't start on this cluster. It renders nothing. */}}
{{- with (include "exporter.cluster" . | fromYaml).obstacles }}
{{- fail (printf "This can't work on this cluster:\n- %s\nTo install anyway, set clusterChecks=never." (join "\n- " .)) }}
{{- end }}
