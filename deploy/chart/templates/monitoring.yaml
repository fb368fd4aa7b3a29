{{- $monitoring := .Values.monitoring }}
{{- define "unspool.monitoring.metadata" -}}
{{ include "unspool.metadata" . }}
  {{- with (first .).Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "unspool.monitoring.metadata" (list . "monitor") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "unspool.labels" (list . "gateway") | nindent 6 }}
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials:
          name: {{ $monitoring.keySecret | default (include "unspool.keySecret" .) | quote }}
          key: api-key
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "unspool.job" . | quote }}}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "unspool.monitoring.metadata" (list . "alerts") | nindent 2 }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | replace `job="unspool"` (printf "job=%q" (include "unspool.job" .)) | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "unspool.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  unspool.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
