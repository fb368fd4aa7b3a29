{{- /* A parser needs no drain: on SIGTERM any other goes on with its jobs, and nothing is lost. */}}
{{- define "unspool.parser.container" -}}
command: [unspool]
args:
  - parser
  {{- with .Values.otlpTracesEndpoint }}
  - --otlp-traces-endpoint={{ . }}
  {{- end }}
  {{- range .Values.parser.args }}
  - {{ quote . }}
  {{- end }}
{{ include "unspool.workerProbe" "parser" }}
{{- end }}

{{- $workload := dict
  "root" . "component" "parser" "role" .Values.parser
  "spec" (dict "replicas" .Values.parser.replicas)
  "container" (include "unspool.parser.container" . | fromYaml)
}}
{{ include "unspool.deployment" $workload }}
---
{{ include "unspool.budget" $workload }}
