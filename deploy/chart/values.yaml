# docs/kubernetes.md explains this chart.

# Required: the Dockerfile built without an EXTRA, with its tag. Gateways and parsers run it.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []  # such as [{name: registry}]

prefix: unspool  # stands before every Redis key
logFormat: json
otlpTracesEndpoint: ""  # such as http://collector:4318

# A Deployment of generators for each entry. An entry has a `model`, and any of `generatorDefaults`.
models: {}
#  qwen:
#    model: Qwen/Qwen3-8B  # a name on the Hugging Face hub, or a folder in the pod
#    servedName: qwen      # what requests call it; by default, `model`
#    image: registry.example.com/unspool-vllm:1
#    args: [--max-model-len, "32768"]

# A model's own value replaces the one here. Only `autoscaling` is merged, key by key.
generatorDefaults:
  image: ""  # built with the engine's EXTRA; by default, `image`
  engine: vllm
  gpus: 1  # for each pod. With several, add --tensor-parallel-size to `args`.
  gpuResource: nvidia.com/gpu
  replicas: 1
  # A stopping generator has this long to finish its jobs. It then hands the rest back.
  drainSeconds: 600
  # A rollout is reported as failed if a pod takes longer than this to pull its image and load.
  loadSeconds: 1800
  # True starts a new pod before an old one stops, which needs spare GPUs. False stops one first.
  surge: true
  # A PersistentVolumeClaim for /models. Without one, each pod downloads anew. It must be
  # ReadWriteMany for pods on two nodes, as with `surge` or several replicas.
  cacheClaim: ""
  sharedMemory: 8Gi
  autoscaling:  # needs KEDA, and `keda.prometheusUrl`
    enabled: false
    minReplicas: 1  # may be 0
    maxReplicas: 4
    jobsPerReplica: 200  # queued and running; about 80% of --max-num-seqs
    lanes: [interactive, batch]  # those whose jobs count
    cooldownSeconds: 600  # without a job, before the last replica stops
  # Every role has the keys from here on.
  args: []
  env: []  # such as HF_TOKEN, from a Secret
  resources: {}
  maxUnavailable: 1  # in its disruption budget
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""
  volumes: []
  volumeMounts: []

parser:
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 256Mi}

gateway:
  replicas: 2
  host: 0.0.0.0  # "::" in an IPv6 cluster
  existingSecret: ""  # with the key `api-key`; by default the chart makes one
  tenantsSecret: ""  # with the key `tenants.toml`
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  resources:
    requests: {cpu: 500m, memory: 256Mi}

redis:
  # A Secret with the key `url`. If it is set, the chart runs no Redis and ignores the rest here.
  # Its other keys are files in /run/unspool/redis, for the URL's TLS options.
  externalSecret: ""
  existingSecret: ""  # with the key `password`; by default the chart makes one
  image: redis:8
  maxmemory: 2gb
  appendfsync: always
  storage: 10Gi  # Kubernetes lets no upgrade change this or the class
  storageClassName: ""
  resources:
    requests: {cpu: 500m, memory: 4Gi}  # accepted jobs go on writing past `maxmemory`

monitoring:
  serviceMonitor: false  # this and `alerts` need the Prometheus Operator
  alerts: false
  dashboard: false  # a ConfigMap for Grafana's sidecar
  labels: {}  # by which your Prometheus selects the first two
  job: ""  # the gateways' `job` label in Prometheus; by default, NAMESPACE/NAME
  keySecret: ""  # with an operator's key as `api-key`; by default, the gateway's own

keda:
  prometheusUrl: ""  # of a Prometheus that scrapes the gateways

# For unspool's own pods. Redis's has the user of Redis's image instead.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
