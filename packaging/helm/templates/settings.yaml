apiVersion: v1
kind: ConfigMap
metadata: {{- include "ferrymq.metadata" (dict "root" .) | nindent 2 }}
data: {{- dict "ferrymq.toml" .Values.settings | toYaml | nindent 2 }}
