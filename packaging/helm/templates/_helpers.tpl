{{/* The name of the release's objects. It always contains "ferrymq", which the dashboard needs. */}}
{{- define "ferrymq.name" -}}
{{- ternary .Release.Name (print .Release.Name "-ferrymq") (contains "ferrymq" .Release.Name) -}}
{{- end }}

{{/* The name of the headless Service, which gives each pod its DNS name. */}}
{{- define "ferrymq.headlessName" -}}
{{ include "ferrymq.name" . }}-pods
{{- end }}

{{/* The DNS name of the Service for clients. */}}
{{- define "ferrymq.host" -}}
{{ include "ferrymq.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* The `job` label of the release's metrics. */}}
{{- define "ferrymq.job" -}}
{{ .Release.Namespace }}/{{ include "ferrymq.name" . }}
{{- end }}

{{- define "ferrymq.httpPort" }}8161{{ end }}
{{- define "ferrymq.replicaPort" }}7000{{ end }}

{{- define "ferrymq.selectorLabels" -}}
app.kubernetes.io/name: ferrymq
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* An object's metadata. It takes the `root` context, and optionally a `name` and more `labels`. */}}
{{- define "ferrymq.metadata" -}}
{{- $labels := include "ferrymq.selectorLabels" .root | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" .root.Chart.AppVersion -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" .root.Release.Service -}}
name: {{ .name | default (include "ferrymq.name" .root) | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- merge $labels (.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* The arguments of the broker. Kubernetes replaces $(POD_NAME) with that variable's value. */}}
{{- define "ferrymq.arguments" -}}
- serve
- --config=/etc/ferrymq/settings/ferrymq.toml
{{- if .Values.users.secret }}
- --users=/etc/ferrymq/users/users.toml
{{- end }}
- --data-dir=/var/lib/ferrymq
- --log={{ .Values.log.level }}
- --log-format={{ .Values.log.format }}
- --http={{ .Values.listenAddress }}:{{ include "ferrymq.httpPort" . }}
{{- range .Values.ports }}
- --listen={{ $.Values.listenAddress }}:{{ . }}
{{- end }}
{{- if .Values.tls.secret }}
- --tls-cert=/etc/ferrymq/tls/tls.crt
- --tls-key=/etc/ferrymq/tls/tls.key
{{- end }}
{{- if .Values.tls.clientCaSecret }}
- --tls-client-ca=/etc/ferrymq/client-ca/ca.crt
{{- end }}
{{- if .Values.tls.allowPlaintext }}
- --plaintext=always
{{- end }}
{{- if gt (int .Values.replicas) 1 }}
{{- $port := include "ferrymq.replicaPort" . }}
{{- $domain := printf "%s.%s.svc.%s" (include "ferrymq.headlessName" .) .Release.Namespace .Values.replication.clusterDomain }}
{{- $addresses := list }}
{{- range until (int .Values.replicas) }}
{{- $addresses = append $addresses (printf "%s-%d.%s:%s" (include "ferrymq.name" $) . $domain $port) }}
{{- end }}
- {{ print "--replicas=" (join "," $addresses) | quote }}
- {{ printf "--replica=$(POD_NAME).%s:%s" $domain $port | quote }}
- --replica-listen={{ .Values.listenAddress }}:{{ $port }}
- --replica-secret-file=/etc/ferrymq/replication/replica.secret
{{- end }}
{{- end }}

{{/* The Secrets that the pod mounts, by their directory in /etc/ferrymq. */}}
{{- define "ferrymq.secrets" -}}
{{- with .Values.users.secret }}
users: {secret: {{ quote . }}, keys: [users.toml]}
{{- end }}
{{- with .Values.users.adminSecret }}
admin: {secret: {{ quote . }}, keys: [password]}
{{- end }}
{{- with .Values.tls.secret }}
tls: {secret: {{ quote . }}, keys: [tls.crt, tls.key]}
{{- end }}
{{- with .Values.tls.clientCaSecret }}
client-ca: {secret: {{ quote . }}, keys: [ca.crt]}
{{- end }}
{{- if gt (int .Values.replicas) 1 }}
replication: {secret: {{ quote .Values.replication.secret }}, keys: [replica.secret]}
{{- end }}
{{- end }}

{{/* The request of a probe, without its path. The kubelet does not verify the certificate. */}}
{{- define "ferrymq.probeTarget" -}}
port: http, scheme: {{ if .Values.tls.secret }}HTTPS{{ else }}HTTP{{ end }}
{{- end }}
