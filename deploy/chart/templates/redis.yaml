{{- $redis := .Values.redis }}
{{- $id := list . "redis" }}
{{- if not $redis.externalSecret }}
{{- /* It has no disruption budget: with one pod, that could only block the drain of its node. */}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "unspool.metadata" $id | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "unspool.name" . }}-redis
  selector:
    matchLabels:
      {{- include "unspool.labels" $id | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "unspool.labels" $id | nindent 8 }}
      {{- with $redis.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "unspool.pod" $redis | nindent 6 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: redis
          image: {{ quote $redis.image }}
          command: [sh, -ec]
          # The password stays off the command line, and is escaped so that it may hold anything.
          args:
            - |
              password=$(cat /run/unspool/redis/password)
              [ -n "$password" ] || { echo "The Secret's password is empty."; exit 1; }
              escaped=$(printf %s "$password" | od -An -v -tx1 | tr -d '\n' | sed 's/ /\\x/g')
              exec redis-server - <<END
              bind * -::*
              port 6379
              requirepass "$escaped"
              dir /data
              save ""
              appendonly yes
              appendfsync {{ $redis.appendfsync }}
              maxmemory {{ $redis.maxmemory }}
              maxmemory-policy noeviction
              END
          ports:
            - {name: redis, containerPort: 6379}
          # It has no liveness probe, which could end it while it reads a long log.
          readinessProbe:
            exec:
              command:
                - sh
                - -c
                - REDISCLI_AUTH=$(cat /run/unspool/redis/password) redis-cli -p 6379 ping | grep -q PONG
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson ($redis.resources | default dict) }}
          securityContext:
            {{- include "unspool.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: redis, mountPath: /run/unspool/redis, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /data}
      volumes:
        - {name: redis, secret: {secretName: {{ include "unspool.redisSecret" . | quote }}}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $redis.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $redis.storage }}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "unspool.metadata" $id | nindent 2 }}
spec:
  ports:
    - {name: redis, port: 6379, targetPort: redis}
  selector:
    {{- include "unspool.labels" $id | nindent 4 }}
---
{{- /* Removes deleted text from Redis's disk. As a sidecar, each new image would restart Redis. */}}
{{ include "unspool.deployment" (dict
  "root" . "component" "rewriter"
  "role" (merge (dict "resources" (dict "requests" (dict "cpu" "10m" "memory" "64Mi"))) (pick $redis "nodeSelector" "tolerations"))
  "spec" (dict "replicas" 1 "strategy" (dict "type" "Recreate"))
  "container" (dict "command" (list "python" "-m" "unspool_workers.local_redis.rewriter"))
) }}
{{- if not $redis.existingSecret }}
---
{{ include "unspool.randomSecret" (list . "redis" "password") }}
{{- end }}
{{- end }}
