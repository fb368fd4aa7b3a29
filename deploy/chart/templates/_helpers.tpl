{{/* Short enough that a StatefulSet's revision label, which adds to it, has at most 63 characters. */}}
{{- define "unspool.name" -}}
{{- $name := ternary .Release.Name (printf "%s-unspool" .Release.Name) (contains "unspool" .Release.Name) -}}
{{- if gt (len $name) 40 -}}
{{ $name | trunc 33 }}-{{ sha256sum $name | trunc 6 }}
{{- else -}}
{{ $name }}
{{- end -}}
{{- end }}

{{/* Takes a list of the root and a component. No label has a version, which would restart Redis. */}}
{{- define "unspool.labels" -}}
app.kubernetes.io/name: unspool
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the same list. */}}
{{- define "unspool.metadata" -}}
name: {{ include "unspool.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "unspool.labels" . | nindent 2 }}
{{- end }}

{{- define "unspool.keySecret" -}}
{{ .Values.gateway.existingSecret | default (printf "%s-gateway" (include "unspool.name" .)) }}
{{- end }}

{{- define "unspool.redisSecret" -}}
{{ coalesce .Values.redis.externalSecret .Values.redis.existingSecret (printf "%s-redis" (include "unspool.name" .)) }}
{{- end }}

{{- define "unspool.job" -}}
{{ .Values.monitoring.job | default (printf "%s/%s" .Release.Namespace (include "unspool.name" .)) }}
{{- end }}

{{/* `models`, with the defaults filled in. Helm's own merge would mix two sets of resources or labels. */}}
{{- define "unspool.models" -}}
{{- $models := dict -}}
{{- range $key, $own := .Values.models -}}
  {{- $model := deepCopy $.Values.generatorDefaults -}}
  {{- range $name, $value := omit $own "autoscaling" -}}
    {{- $_ := set $model $name $value -}}
  {{- end -}}
  {{- range $name, $value := $own.autoscaling -}}
    {{- $_ := set $model.autoscaling $name $value -}}
  {{- end -}}
  {{- $_ := set $model "servedName" ($model.servedName | default $model.model) -}}
  {{- $_ := set $models $key $model -}}
{{- end -}}
{{ toJson $models }}
{{- end }}

{{/* Takes a role's values, and gives the fields that every pod has. */}}
{{- define "unspool.pod" -}}
# For a Service named unspool-gateway, Kubernetes would set variables that unspool reads as options.
enableServiceLinks: false
automountServiceAccountToken: false
{{- range $name, $value := pick . "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
{{- if $value }}
{{ $name }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "unspool.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/*
A Deployment of unspool's image. Takes a dict:
  root, component, role   the chart, the end of the name, and the role's values
  spec, container         fields to add at those levels
  graceSeconds            the time that a pod has to stop
  env, volumes, mounts    lists to add to the common ones
*/}}
{{- define "unspool.deployment" -}}
{{- $values := .root.Values -}}
{{- $id := list .root .component -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "unspool.metadata" $id | nindent 2 }}
spec:
  {{- toYaml .spec | nindent 2 }}
  selector:
    matchLabels:
      {{- include "unspool.labels" $id | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "unspool.labels" $id | nindent 8 }}
      {{- with .role.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "unspool.pod" .role | nindent 6 }}
      # As process 1, a worker would ignore SIGTERM until its model had loaded.
      shareProcessNamespace: true
      terminationGracePeriodSeconds: {{ .graceSeconds | default 30 }}
      securityContext: {{ toJson $values.podSecurityContext }}
      {{- with $values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "unspool.labels" $id | nindent 14 }}
      containers:
        - name: unspool
          image: {{ .role.image | default $values.image | required "Set `image` to one that you built from unspool's Dockerfile." | quote }}
          imagePullPolicy: {{ $values.imagePullPolicy }}
          {{- toYaml .container | nindent 10 }}
          resources: {{ toJson (.role.resources | default dict) }}
          securityContext:
            {{- include "unspool.containerSecurity" . | nindent 12 }}
          # These are variables, and not options, so that probes, hooks and `kubectl exec` get them too.
          env:
            - name: UNSPOOL_REDIS_URL
              {{- if $values.redis.externalSecret }}
              valueFrom:
                secretKeyRef: {name: {{ quote $values.redis.externalSecret }}, key: url}
              {{- else }}
              value: redis://{{ include "unspool.name" .root }}-redis:6379?password_file=/run/unspool/redis/password
              {{- end }}
            - {name: UNSPOOL_PREFIX, value: {{ quote $values.prefix }}}
            - {name: UNSPOOL_LOG_FORMAT, value: {{ $values.logFormat }}}
            {{- range concat (.env | default list) (.role.env | default list) }}
            - {{ toJson . }}
            {{- end }}
          volumeMounts:
            - {name: redis, mountPath: /run/unspool/redis, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: home, mountPath: /home/unspool}
            {{- range concat (.mounts | default list) (.role.volumeMounts | default list) }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: redis, secret: {secretName: {{ include "unspool.redisSecret" .root | quote }}}}
        - {name: tmp, emptyDir: {}}
        - {name: home, emptyDir: {}}
        {{- range concat (.volumes | default list) (.role.volumes | default list) }}
        - {{ toJson . }}
        {{- end }}
{{- end }}

{{/* Takes a dict with root, component and role. */}}
{{- define "unspool.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "unspool.metadata" (list .root .component) | nindent 2 }}
spec:
  maxUnavailable: {{ dig "maxUnavailable" 1 .role }}
  # No pod is ready while Redis is away, and that must not hold up the drain of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "unspool.labels" (list .root .component) | nindent 6 }}
{{- end }}

{{/*
Takes a role's name. The check fails while Redis is away, which no restart would mend, so it is only
a readiness probe. A worker that hangs ends itself.
*/}}
{{- define "unspool.workerProbe" -}}
readinessProbe:
  exec:
    command: [unspool, health, --role, {{ . }}]
  periodSeconds: 15
  timeoutSeconds: 15
{{- end }}

{{/* Takes a list of the root, a component and a key. An upgrade keeps the value that is there. */}}
{{- define "unspool.randomSecret" -}}
{{- $root := index . 0 }}{{ $component := index . 1 }}{{ $key := index . 2 -}}
{{- $old := lookup "v1" "Secret" $root.Release.Namespace (printf "%s-%s" (include "unspool.name" $root) $component) -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "unspool.metadata" (list $root $component) | nindent 2 }}
  annotations:
    # Redis's volume outlives the release too, and its jobs belong to the key that sent them.
    helm.sh/resource-policy: keep
data:
  {{ $key }}: {{ dig "data" $key "" $old | default (randAlphaNum 48 | b64enc) }}
{{- end }}
