{{- with .Values.monitoring.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "ferrymq.metadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "ferrymq.selectorLabels" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: {{ quote .interval }}
      basicAuth:
        username: {name: {{ quote .loginSecret }}, key: username}
        password: {name: {{ quote .loginSecret }}, key: password}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "ferrymq.job" $ | quote }}}
        # A pod keeps its name when it is replaced, but not its address.
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
      {{- if $.Values.tls.secret }}
      scheme: https
      tlsConfig:
        serverName: {{ .serverName | default (include "ferrymq.host" $) | quote }}
        {{- with .caSecret }}
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}
