apiVersion: v1
kind: ConfigMap
metadata: {{- include "ferrymq.metadata" (dict "root" .) | nindent 2 }}
data: {{- dict "ferrymq.toml" (.Values.settings | default "") | toYaml | nindent 2 }}
