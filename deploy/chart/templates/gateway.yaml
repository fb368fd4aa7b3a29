{{- define "unspool.gateway.container" -}}
{{- $scalesToZero := false }}
{{- range include "unspool.models" . | fromJson }}
  {{- $scalesToZero = or $scalesToZero (and .autoscaling.enabled (not .autoscaling.minReplicas)) }}
{{- end }}
command: [unspool]
args:
  - gateway
  - "--host={{ .Values.gateway.host }}"
  - --port=8000
  {{- if $scalesToZero }}
  - --worker-wait=0  # a request must stay queued, to start a generator
  {{- end }}
  {{- if .Values.gateway.tenantsSecret }}
  - --tenants=/run/unspool/tenants/tenants.toml
  {{- end }}
  {{- with .Values.otlpTracesEndpoint }}
  - --otlp-traces-endpoint={{ . }}
  {{- end }}
  {{- range .Values.gateway.args }}
  - {{ quote . }}
  {{- end }}
ports:
  - {name: http, containerPort: 8000}
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 2
  timeoutSeconds: 10
  failureThreshold: 300
readinessProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 5
  timeoutSeconds: 10
# /health fails while Redis is away, which no restart would mend.
livenessProbe:
  tcpSocket: {port: http}
  timeoutSeconds: 10
# It stops listening on SIGTERM, so the nodes must first have stopped sending it connections.
lifecycle:
  preStop:
    exec:
      command: [sleep, "5"]
{{- end }}

{{- $gateway := .Values.gateway }}
{{- $key := dict "secretKeyRef" (dict "name" (include "unspool.keySecret" .) "key" "api-key") }}
{{- $workload := dict
  "root" . "component" "gateway" "role" $gateway
  "spec" (dict "replicas" $gateway.replicas)
  "container" (include "unspool.gateway.container" . | fromYaml)
  "env" (list (dict "name" "UNSPOOL_GATEWAY_API_KEY" "valueFrom" $key))
}}
{{- with $gateway.tenantsSecret }}
  {{- $_ := set $workload "volumes" (list (dict "name" "tenants" "secret" (dict "secretName" .))) }}
  {{- $_ := set $workload "mounts" (list (dict "name" "tenants" "mountPath" "/run/unspool/tenants" "readOnly" true)) }}
{{- end }}
{{ include "unspool.deployment" $workload }}
---
{{ include "unspool.budget" $workload }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "unspool.metadata" (list . "gateway") | nindent 2 }}
  {{- with $gateway.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $gateway.service.type }}
  ports:
    - {name: http, port: {{ $gateway.service.port }}, targetPort: http}
  selector:
    {{- include "unspool.labels" (list . "gateway") | nindent 4 }}
{{- if not $gateway.existingSecret }}
---
{{ include "unspool.randomSecret" (list . "gateway" "api-key") }}
{{- end }}
