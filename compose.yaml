# docs/deployment.md explains this file, and .env.example its settings.

x-service: &service
  restart: unless-stopped
  init: true
  # A worker takes up to 6 s to hand its jobs over, and then its engine has to close.
  stop_grace_period: 30s
  env_file:
    - path: .env
      required: false
  environment:
    UNSPOOL_REDIS_URL: ${UNSPOOL_REDIS_URL:-redis://redis:6379?password_file=/run/unspool/password}
  volumes:
    - redis-password:/run/unspool:ro
  depends_on:
    redis:
      condition: service_healthy

x-light-build: &light-build
  context: .
  args:
    BASE_IMAGE: ${BASE_IMAGE:-python:3.12-slim-bookworm}

x-generator: &generator
  <<: *service
  volumes:
    - redis-password:/run/unspool:ro
    - models:/models
  healthcheck:
    test: [CMD, unspool, health, --role, generator]
    interval: 15s
    timeout: 15s
    start_period: 30m  # the first start downloads the model

x-gpu-generator: &gpu-generator
  <<: *generator
  build:
    context: .
    args:
      BASE_IMAGE: ${GPU_BASE_IMAGE:-vllm/vllm-openai:v0.35.0}
      EXTRA: vllm
  command: generator ${GPU_MODEL:-Qwen/Qwen3-8B} --engine vllm ${VLLM_OPTIONS:-}
  shm_size: 8gb

services:
  # Makes Redis a password at the first start. On Linux, any local user can reach a container.
  redis-password:
    image: ${REDIS_IMAGE:-redis:8}
    network_mode: none
    entrypoint: [sh, -ec]
    command:
      - |
        cd /run/unspool
        [ -s password ] || od -An -N24 -tx1 /dev/urandom | tr -d ' \n' > password
        echo "requirepass $$(cat password)" > redis.conf
    volumes:
      - redis-password:/run/unspool

  redis:
    image: ${REDIS_IMAGE:-redis:8}
    user: redis
    restart: unless-stopped
    stop_grace_period: 30s
    # With `always`, a job is on disk before its submission is answered.
    command: >
      redis-server /run/unspool/redis.conf --dir /data --save ""
      --appendonly yes --appendfsync always
      --maxmemory ${REDIS_MAXMEMORY:-2gb} --maxmemory-policy noeviction
    volumes:
      - redis-password:/run/unspool:ro
      - redis:/data
    depends_on:
      redis-password:
        condition: service_completed_successfully
    healthcheck:
      test: [CMD-SHELL, REDISCLI_AUTH=$$(cat /run/unspool/password) redis-cli ping | grep -q PONG]
      interval: 2s
      timeout: 5s
      start_period: 5m  # it reads its whole log first

  # Has Redis rewrite its log, which holds the text of deleted and expired jobs until then.
  redis-rewriter:
    <<: *service
    build: *light-build
    entrypoint: [python, -m, unspool_workers.local_redis.rewriter]
    environment:
      UNSPOOL_REDIS_URL: redis://redis:6379?password_file=/run/unspool/password

  generator:
    <<: *generator
    build:
      context: .
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.12-slim-bookworm}
        EXTRA: ${GENERATOR_EXTRA-torch}
        PIP_EXTRA_INDEX_URL: ${TORCH_INDEX_URL:-}
    command: [generator, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]

  parser:
    <<: *service
    build: *light-build
    command: [parser]
    scale: ${PARSERS:-2}
    healthcheck:
      test: [CMD, unspool, health, --role, parser]
      interval: 15s
      timeout: 15s
      start_period: 1m

  gateway:
    <<: *service
    build: *light-build
    # It may go without a key only while it is published to this machine alone.
    entrypoint: [sh, -ec]
    command:
      - |
        case "${GATEWAY_ADDRESS:-127.0.0.1:8000}" in
        127.* | "[::1]:"*) export UNSPOOL_GATEWAY_ALLOW_ANONYMOUS=1 ;;
        esac
        exec unspool gateway --host 0.0.0.0 --port 8000
    ports:
      - ${GATEWAY_ADDRESS:-127.0.0.1:8000}:8000
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:8000/health")
      interval: 15s
      timeout: 15s
      start_period: 1m

  # Replicas of one service would all get the same device, so each GPU has a service.
  generator-gpu0:
    <<: *gpu-generator
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

  generator-gpu1:
    <<: *gpu-generator
    profiles: [gpu1]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["1"], capabilities: [gpu]}

volumes:
  redis:
  redis-password:
  models:
