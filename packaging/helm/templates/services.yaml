apiVersion: v1
kind: Service
metadata:
  {{- include "ferrymq.metadata" (dict "root" .) | nindent 2 }}
  annotations: {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  {{- if ne .Values.service.type "ClusterIP" }}
  # This policy keeps the client's address, on which the login delays and connection limits depend.
  externalTrafficPolicy: Local
  {{- end }}
  selector: {{- include "ferrymq.selectorLabels" . | nindent 4 }}
  ports:
    {{- range $name, $port := .Values.ports }}
    - {name: {{ quote $name }}, port: {{ $port }}, targetPort: {{ quote $name }}, appProtocol: tcp}
    {{- end }}
    {{- if .Values.service.http }}
    - {name: http, port: {{ include "ferrymq.httpPort" . }}, targetPort: http, appProtocol: tcp}
    {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "ferrymq.metadata" (dict "root" . "name" (include "ferrymq.headlessName" .)) | nindent 2 }}
spec:
  clusterIP: None
  # No replica is ready until the replicas have found each other by name.
  publishNotReadyAddresses: true
  selector: {{- include "ferrymq.selectorLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ include "ferrymq.httpPort" . }}, targetPort: http, appProtocol: tcp}
    {{- if gt (int .Values.replicas) 1 }}
    - {name: replication, port: {{ include "ferrymq.replicaPort" . }}, targetPort: replication, appProtocol: tcp}
    {{- end }}
