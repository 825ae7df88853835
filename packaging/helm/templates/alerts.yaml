{{- with .Values.monitoring.alerts }}
{{- if .enabled }}
{{- /* Each release has its own copy of the rules, which must not fire for another release. */}}
{{- $job := printf "job=%q" (include "ferrymq.job" $) }}
{{- $rules := $.Files.Get "monitoring/alerts.yaml" | replace `job=~".*ferrymq.*"` $job | fromYaml }}
{{- $disabled := .disabled | default list }}
{{- $unknown := $disabled }}
{{- range $group := $rules.groups }}
{{- $kept := list }}
{{- range $group.rules }}
{{- $unknown = without $unknown .alert }}
{{- if not (has .alert $disabled) }}
{{- $kept = append $kept . }}
{{- end }}
{{- end }}
{{- $_ := set $group "rules" $kept }}
{{- end }}
{{- with $unknown }}
{{- fail (printf "monitoring.alerts.disabled names alerts that do not exist: %s." (join ", " .)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "ferrymq.metadata" (dict "root" $ "labels" .labels) | nindent 2 }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- end }}
