{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
{{- $name := print (include "ferrymq.name" $) "-dashboard" }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "ferrymq.metadata" (dict "root" $ "name" $name "labels" .labels) | nindent 2 }}
data:
  ferrymq.json: {{ $.Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
{{- end }}
