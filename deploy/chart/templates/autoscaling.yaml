{{- /*
A model's queued and running jobs. One that no generator has served has no figures, and its chat gets
404, so it counts as one job until a first generator has started. While no gateway is scraped there
is no result, which KEDA takes as an error, and so leaves the replicas alone.
*/}}
{{- define "unspool.demand" -}}
{{- $job := printf "job=%q" (include "unspool.job" .root) -}}
{{- $labels := printf "%s, model=%q, lane=~%q" $job .model.servedName (join "|" .model.autoscaling.lanes) -}}
sum(max by (lane) (unspool_queued_jobs{ {{- $labels -}} } + unspool_running_jobs{ {{- $labels -}} })) or group(unspool_shards_away{ {{- $job -}} })
{{- end }}

{{- range $key, $model := include "unspool.models" . | fromJson }}
{{- $scaling := $model.autoscaling }}
{{- if $scaling.enabled }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
  {{- fail (printf "models.%s.autoscaling: minReplicas is above maxReplicas." $key) }}
{{- end }}
{{- if not (or $.Values.monitoring.serviceMonitor $.Values.monitoring.job) }}
  {{- fail "Autoscaling needs the gateways' metrics. Set monitoring.serviceMonitor, or scrape them yourself and set monitoring.job." }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "unspool.metadata" (list $ (printf "generator-%s" $key)) | nindent 2 }}
spec:
  {{- $name := printf "%s-generator-%s" (include "unspool.name" $) $key }}
  {{- /* KEDA names its HorizontalPodAutoscaler keda-hpa-NAME, and refuses more than 63 characters. */}}
  {{- if gt (len $name) 54 }}
    {{- fail (printf "KEDA needs a name of at most 54 characters, not %s. Shorten the release's name or the model's key." $name) }}
  {{- end }}
  scaleTargetRef:
    name: {{ $name }}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  pollingInterval: 10
  cooldownPeriod: {{ int $scaling.cooldownSeconds }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "Autoscaling needs keda.prometheusUrl." $.Values.keda.prometheusUrl | quote }}
        query: {{ include "unspool.demand" (dict "root" $ "model" $model) | quote }}
        threshold: "{{ int $scaling.jobsPerReplica }}"
        ignoreNullValues: "false"
{{- end }}
{{- end }}
