{{- define "unspool.generator.spec" -}}
{{- if not .autoscaling.enabled }}
replicas: {{ .replicas }}
{{- end }}
progressDeadlineSeconds: {{ add .loadSeconds .drainSeconds }}
strategy:
  rollingUpdate:
    maxSurge: {{ ternary 1 0 .surge }}
    maxUnavailable: {{ ternary 0 1 .surge }}
{{- end }}

{{- define "unspool.generator.container" -}}
command: [unspool]
args: {{ concat (list "generator" .model "--served-model-name" .servedName "--engine" .engine) .args | toJson }}
{{ include "unspool.workerProbe" "generator" }}
lifecycle:
  preStop:
    exec:
      command: [unspool, drain, --here, --wait, --timeout, "{{ int .drainSeconds }}"]
{{- end }}

{{- range $key, $model := include "unspool.models" . | fromJson }}
{{- if $model.gpus }}
  {{- $_ := set $model "resources" (merge (dict "limits" (dict $model.gpuResource $model.gpus)) $model.resources) }}
{{- end }}
{{- $cache := dict "name" "models" "emptyDir" dict }}
{{- with $model.cacheClaim }}
  {{- $cache = dict "name" "models" "persistentVolumeClaim" (dict "claimName" .) }}
{{- end }}
{{- /* The grace period leaves 30 s after the drain, in which to hand jobs back and close the engine. */}}
{{- $workload := dict
  "root" $ "component" (printf "generator-%s" $key) "role" $model
  "spec" (include "unspool.generator.spec" $model | fromYaml)
  "container" (include "unspool.generator.container" $model | fromYaml)
  "graceSeconds" (add $model.drainSeconds 30)
  "volumes" (list $cache (dict "name" "shm" "emptyDir" (dict "medium" "Memory" "sizeLimit" $model.sharedMemory)))
  "mounts" (list (dict "name" "models" "mountPath" "/models") (dict "name" "shm" "mountPath" "/dev/shm"))
}}
---
{{ include "unspool.deployment" $workload }}
---
{{ include "unspool.budget" $workload }}
{{- end }}
