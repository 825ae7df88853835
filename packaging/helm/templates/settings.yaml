{{- /* A running broker refuses a file that has become empty, so no settings are a comment. */ -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "ferrymq.metadata" (dict "root" .) | nindent 2 }}
data: {{- dict "ferrymq.toml" (.Values.settings | default "# There are no settings.\n") | toYaml | nindent 2 }}
