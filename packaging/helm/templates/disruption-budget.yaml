{{- /* A single broker has no budget, because one that kept it running would block every drain. */ -}}
{{- if gt (int .Values.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "ferrymq.metadata" (dict "root" .) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "ferrymq.selectorLabels" . | nindent 6 }}
{{- end }}
