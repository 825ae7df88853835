{{- /* This file renders nothing. It refuses the values with which a release could not work. */ -}}
{{- if not .Values.image.repository }}
{{- fail "image.repository is not set. Build FerryMQ's Dockerfile, push the image, and name it there." }}
{{- end }}

{{- if not (or .Values.users.secret .Values.users.adminSecret) }}
{{- fail "users.secret is not set. Name a Secret whose key users.toml holds the users file, or set users.adminSecret to one whose key password holds an administrator's password." }}
{{- end }}

{{- if not (or .Values.tls.secret .Values.tls.allowPlaintext) }}
{{- fail "tls.secret is not set. Name a Secret with a certificate, or set tls.allowPlaintext to let passwords cross the network unencrypted." }}
{{- end }}

{{- if and .Values.tls.clientCaSecret (not .Values.tls.secret) }}
{{- fail "tls.clientCaSecret needs tls.secret, because client certificates are part of TLS." }}
{{- end }}

{{- if and (gt (int .Values.replicas) 1) (not .Values.replication.secret) }}
{{- fail "replication.secret is not set. A group needs a Secret whose key replica.secret holds at least 32 random characters." }}
{{- end }}

{{- with .Values.monitoring }}
{{- if and .podMonitor.enabled (not .podMonitor.loginSecret) }}
{{- fail "monitoring.podMonitor.loginSecret is not set. It must name a Secret with the keys username and password." }}
{{- end }}
{{- if and .alerts.enabled (not .podMonitor.enabled) }}
{{- fail "monitoring.alerts needs monitoring.podMonitor, because the alerts select the job that it creates." }}
{{- end }}
{{- end }}

{{- $taken := dict (include "ferrymq.httpPort" .) "the HTTP port" (include "ferrymq.replicaPort" .) "the replicas' port" }}
{{- range $name, $port := .Values.ports }}
{{- if has $name (list "http" "replication") }}
{{- fail (printf "ports.%s has a name that the chart uses for a port of its own." $name) }}
{{- end }}
{{- with get $taken (toString $port) }}
{{- fail (printf "ports.%s is %v, which is already %s." $name $port .) }}
{{- end }}
{{- $_ := set $taken (toString $port) (print "ports." $name) }}
{{- end }}

{{- /* A pod's label controller-revision-hash has this name and 11 more characters, of at most 63. */}}
{{- $name := include "ferrymq.name" . }}
{{- if gt (len $name) 52 }}
{{- fail (printf "The name %s has more than the 52 characters that a StatefulSet's name may have. Choose a shorter release name." $name) }}
{{- end }}
